"""`rarebox split`: a few-shot task from fully labelled data."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rarebox.config.out_dir import OutDir, fingerprint_run, read_manifest
from rarebox.data.class_names import resolve_names
from rarebox.data.dataset import Dataset, Sample
from rarebox.data.few_shot import base_samples, hold_out, identity, shot_samples
from rarebox.data.formats import coco
from rarebox.data.loading.load import discover_all, read_dataset, read_held_out
from rarebox.data.loading.problems import log_problems, raise_if_fatal
from rarebox.errors import RareboxError
from rarebox.files.atomic import StrPath, require_writable
from rarebox.progress import log

TEST_SHARE = 0.25


@dataclass(frozen=True)
class SplitFiles:
    """Three COCO files: train on the first two, and score on the third."""

    base: Path
    shots: Path
    test: Path


def split(
    data: StrPath | Sequence[StrPath],
    *,
    novel: str | Sequence[str],
    shots: int,
    out: StrPath,
    seed: int = 0,
    images: StrPath | None = None,
    test_share: float = TEST_SHARE,
    overwrite: bool = False,
) -> SplitFiles:
    """Write base.json, shots-K-seedS.json and test.json, whose image paths are relative to `out`.

    The test images are the data's held-out splits or, if it has none, `test_share` of each class's images. Only the
    shots depend on `shots` and `seed`, so a folder that holds the same task can take more shot files.
    """
    if shots < 1 or not 0 < test_share < 1:
        raise RareboxError("--shots must be 1 or more, and --test-share must be between 0 and 1.")
    folder = Path(out)
    task = SplitFiles(folder / "base.json", folder / f"shots-{shots}-seed{seed}.json", folder / "test.json")
    if read_manifest(folder, "split") is None:
        require_writable(folder)
    dataset, training, test = _divide(data, images, test_share)
    names = _spelled([novel] if isinstance(novel, str) else novel, dataset.classes)
    in_test = {label for sample in test for label in sample.labels}
    if unmeasured := [name for name in names if name not in in_test]:
        log.warning(f"The test images have no box of {', '.join(map(repr, unmeasured))}, which cannot be scored.")
    ids = {name: number for number, name in enumerate(sorted(in_test.union(dataset.classes)), 1)}
    files = {
        task.base.name: (base_samples(training, set(names)), [name for name in ids if name not in names]),
        task.shots.name: (shot_samples(training, names, shots, seed), [name for name in ids if name in names]),
        task.test.name: (test, list(ids)),
    }
    home = folder.resolve()
    paths = repr([_relative(sample.path, home) for sample in (*training, *test)])
    settings = {"novel": names, "paths": hashlib.sha256(paths.encode()).hexdigest()}
    run = fingerprint_run(settings, data=Dataset(training, ()), test=Dataset(test, ()))
    output = OutDir(folder, "split", run, overwrite=overwrite)
    if task.shots.name not in output.files or not output.is_finished():
        output.keep = output.files.keys() - files.keys() if output.is_same_run else set()
        with output.staging() as draft:
            for name, (samples, classes) in files.items():
                located = (replace(sample, name=_relative(sample.path, home)) for sample in samples)
                coco.write(draft / name, located, {name: ids[name] for name in classes})
    for name, (samples, _) in files.items():
        log.info(f"{name}: {sum(len(sample.labels) for sample in samples):,} boxes in {len(samples):,} images")
    return task


def _divide(
    data: StrPath | Sequence[StrPath], images: StrPath | None, test_share: float
) -> tuple[Dataset, list[Sample], list[Sample]]:
    """Return the training split as read, the samples to train on, and the samples to test on."""
    sources = discover_all(data)
    dataset = read_dataset(sources, images=images, purpose="train", open_images=True)
    held_out = read_held_out(sources, images=images, open_images=True, known_classes=dataset.classes)
    splits = {name: subset for name, subset in held_out.items() if subset.classes}
    for subset in (dataset, *splits.values()):
        raise_if_fatal(subset.problems)
        log_problems(subset)
    test = list({sample.path: sample for subset in splits.values() for sample in subset.samples}.values())
    log.info(f"Testing on {' and '.join(splits) or f'{test_share:.0%} of the images'}.")
    test = test or hold_out(dataset.samples, test_share)
    unseen = set(map(identity, test))
    training = [sample for sample in dataset.samples if identity(sample) not in unseen]
    if splits and len(training) < len(dataset.samples):
        log.warning(f"{len(dataset.samples) - len(training):,} training images are test images too, and are left out.")
    return dataset, training, test


def _spelled(wanted: Sequence[str], classes: Sequence[str]) -> list[str]:
    names = [resolve_names([name], classes)[name] for name in wanted]
    if (unknown := [name for name in names if name not in classes]) or not wanted:
        fault = f"{unknown[0]!r} has no box in the training data" if unknown else "No class is named"
        more = ", ..." if classes[40:] else ""
        raise RareboxError(f"--novel: {fault}. The classes are {', '.join(classes[:40])}{more}.")
    return sorted(set(names))


def _relative(image: Path, home: Path) -> str:
    # On Windows there is no relative path to another drive.
    return (Path(os.path.relpath(image, home)) if image.anchor == home.anchor else image).as_posix()
