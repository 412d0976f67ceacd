"""`rarebox train`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rarebox.commands.findings import report_findings
from rarebox.commands.load import load
from rarebox.config.methods import stages_of
from rarebox.config.out_dir import fingerprint_run, model_out
from rarebox.config.settings import read_config, settings_from
from rarebox.data.dataset import Dataset
from rarebox.data.loading.load import load_dataset
from rarebox.data.loading.training_data import load_training_data, log_classes
from rarebox.errors import RareboxError
from rarebox.extras import require_extra
from rarebox.files.atomic import StrPath, flattened
from rarebox.inference.predictor import Model
from rarebox.progress import log


def _held_out(val: StrPath, images: StrPath | None, training: Dataset) -> Dataset:
    """Return the validation data, less any image that is also trained on."""
    held_out = load_dataset(val, images=images, purpose="val", known_classes=training.classes)
    seen = {sample.digest for sample in training.samples}
    unseen = [sample for sample in held_out.samples if sample.digest not in seen]
    if not any(sample.labels for sample in unseen):
        raise RareboxError(f"{val}: has no boxes outside the training images, so it cannot serve as --val.")
    if shared := len(held_out.samples) - len(unseen):
        log.warning(f"{val}: {shared} of its images are also trained on, and are left out of validation.")
    held_out.samples[:] = unseen
    return held_out


def train(
    *data: StrPath | Sequence[StrPath],
    out: StrPath,
    val: StrPath | None = None,
    preset: str | None = None,
    method: str | None = None,
    backbone: str | None = None,
    image_size: int | None = None,
    effort: float | None = None,
    seed: int | None = None,
    config: StrPath | Mapping[str, Any] | None = None,
    images: StrPath | None = None,
    tensorboard: bool = False,
    overwrite: bool = False,
) -> Model:
    """Train a detector on the merged sources, save it as the folder `out`, and return it.

    An argument that is given wins over `config`, which is a TOML file or a mapping of `Settings` fields. The same
    call again continues an unfinished run, or returns the finished model. With `overwrite`, another model in `out`
    is replaced once this one is complete.
    """
    given: dict[str, Any] = {"preset": preset, "method": method, "effort": effort, "seed": seed}
    given |= {"image_size": image_size, "backbone": backbone and str(backbone)}
    settings = settings_from(read_config(config) | {k: v for k, v in given.items() if v is not None}, "train")
    stages_of(settings)
    if tensorboard:
        require_extra("tensorboard", "--tensorboard", "tensorboard")
    dataset = load_training_data(data, images)
    if not dataset.classes:
        raise RareboxError(f"{', '.join(map(str, flattened(data)))}: no boxes, so there is nothing to learn.")
    log_classes(dataset.box_counts(), len(dataset.samples))
    held_out = None if val is None else _held_out(val, images, dataset)
    fingerprint = fingerprint_run(settings.overrides(), data=dataset, val=held_out)
    with model_out(Path(out), fingerprint, overwrite=overwrite) as folder:
        if folder is not None:
            from rarebox.training.pipeline import train_model  # bad input is refused before torch is loaded

            train_model(dataset, held_out, settings, folder, fingerprint, tensorboard=tensorboard)
    model = load(out)
    if os.environ.get("RANK", "0") == "0":
        report_findings(model.card, model.classes, settings.effort)
    return model
