"""`rarebox predict`."""

import hashlib
import json
import shutil
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import get_args

from rarebox.commands.load import as_loaded
from rarebox.config.choices import OutputFormat
from rarebox.config.out_dir import MANIFEST_FILE, OutDir, file_stamp, refusal
from rarebox.data.class_names import resolve_names
from rarebox.data.loading.media_list import ImageList, ListedImage, list_all
from rarebox.detections import MinScore
from rarebox.errors import RareboxError
from rarebox.evaluation.coco_results import RESULTS_FILE, complete_ids
from rarebox.extras import require_extra
from rarebox.files.atomic import StrPath, atomic_file, flattened
from rarebox.files.staging import discard_staging, files_under
from rarebox.inference.predictor import Model
from rarebox.output.journal import JOURNAL_FILE, open_journal
from rarebox.output.prediction_files import Predictions, PredictSummary
from rarebox.output.prediction_writer import DRAWN_FOLDER, Input, PredictionWriter
from rarebox.progress import log


def _listed(sources: Sequence[StrPath], images: StrPath | None, format: OutputFormat | None) -> ImageList:
    if format not in (None, *get_args(OutputFormat)):
        raise RareboxError(f"--format is {format!r}, but must be one of {', '.join(get_args(OutputFormat))}.")
    listed = list_all(sources, images=images, videos=True)
    if listed.videos:
        require_extra("video", f"{listed.videos[0].path}: a video", "av")
        if format not in (None, "csv") and not listed.entries:
            raise RareboxError(f"--format labels images, and {listed.videos[0].path} is a video. Use csv, or none.")
        if format not in (None, "csv"):
            log.warning(f"--format labels only the images. The boxes of videos are in {RESULTS_FILE}.")
    return listed


def _category_ids(listed: ImageList, classes: list[str]) -> dict[str, int | str]:
    """Give each class an id, which is the source's own even where that spells the name in another way."""
    own = {spelled: listed.category_ids[name] for name, spelled in resolve_names(listed.category_ids, classes).items()}
    return complete_ids(own, classes)


def _inputs(entries: Iterable[ListedImage], output: OutDir) -> list[Input]:
    """Stamp the files, less the copies that an --out inside a source folder holds by the second run."""
    folder = output.folder.resolve()
    own = {str(folder / name) for name in output.files}
    return [one for entry in entries if (one := Input(entry, *file_stamp(entry.path))).key not in own]


def _start_over_if_inputs_are_gone(output: OutDir, inputs: Collection[Input], overwrite: bool) -> None:
    """A run may grow. Dropping the results of files that it no longer has takes --overwrite."""
    if output.is_same_run and (output.folder / JOURNAL_FILE).is_file():
        with open_journal(output.folder, (), read_only=True) as journal:
            gone = sorted(journal.records.keys() - {one.key for one in inputs})
        if gone and not overwrite:
            raise refusal(output.folder, f"results for files that are not in the sources, such as {gone[0]}")
        output.is_same_run = not gone


def _prepare_draft(output: OutDir, draft: Path) -> None:
    """Clear what a killed run left half written. Without a journal of its own, start from the earlier output's."""
    for name in files_under(draft):
        if not name.startswith((JOURNAL_FILE, f"{DRAWN_FOLDER}/")) and name != MANIFEST_FILE:
            (draft / name).unlink()
    if output.is_same_run and (output.folder / JOURNAL_FILE).is_file() and not (draft / JOURNAL_FILE).exists():
        with atomic_file(draft / JOURNAL_FILE) as copy:
            shutil.copyfile(output.folder / JOURNAL_FILE, copy)


def _drop_stray_copies(output: OutDir, draft: Path, copy_names: Collection[str]) -> None:
    """Leave out of the output the copies and labels of files that are no longer in the journal."""
    for path in (draft / DRAWN_FOLDER).glob("*"):
        if path.name not in copy_names:
            path.unlink()
    output.keep &= {*files_under(draft), *(f"{DRAWN_FOLDER}/{name}" for name in copy_names)}


def _warned(summary: PredictSummary) -> PredictSummary:
    if capped := summary.capped:
        log.warning(f"Counts may be too low in the files at the limit of boxes: {len(capped):,}, such as {capped[0]}.")
    return summary


def predict(
    model: StrPath | Model,
    *sources: StrPath | Sequence[StrPath],
    out: StrPath,
    min_score: MinScore | None = None,
    draw: bool = True,
    format: OutputFormat | None = None,
    tile: int | None = None,
    images: StrPath | None = None,
    overwrite: bool = False,
) -> PredictSummary:
    """Detect in images, videos, folders and any DATA. Write `detections.json`, `counts.csv` and drawn copies to `out`.

    Boxes under the model's own thresholds are left out, unless `min_score` replaces those. `format` also writes the
    boxes as a table, or as labels with copies of the images. A file that cannot be read is listed in the result, and
    the rest go on. The same call again does only the files that are new, changed or were not reached.
    """
    listed, loaded = _listed(flattened(sources), images, format), as_loaded(model)
    (thresholds, _), classes = loaded.resolve_options(min_score, tile), loaded.classes
    run = {
        "model": loaded.card.digest,
        "min_score": thresholds,
        "draw": draw,
        "format": format,
        "tile": tile and int(tile),
    }
    output, category_ids = OutDir(Path(out), "predict", run, overwrite=overwrite), _category_ids(listed, classes)
    stills, videos = _inputs(listed.entries, output), _inputs(listed.videos, output)
    if not (inputs := [*stills, *videos]):
        raise RareboxError(f"{out}: the sources are the files that an earlier run wrote here. Choose another --out.")
    _start_over_if_inputs_are_gone(output, inputs, overwrite)
    described = [category_ids, *((one.entry.name, one.entry.id, one.key, one.stamp) for one in inputs)]
    digest = hashlib.sha256(json.dumps(described).encode()).hexdigest()
    if output.result.get("inputs") == digest and output.is_finished():
        with open_journal(output.folder, classes, read_only=True) as journal:
            return _warned(Predictions(journal, stills, videos, classes).summary({}))

    if output.is_same_run:  # drawn copies, and labels that the user may have corrected
        output.keep = {name for name in output.files if "/" in name}
    with output.staging(resumable=True) as draft:
        _prepare_draft(output, draft)
        with open_journal(draft, classes) as journal:
            stream = partial(loaded.stream_with_errors, min_score=thresholds, tile=tile)
            writer = PredictionWriter(stream, journal, draft, draw=draw)
            writer.update(stills, videos, output.folder if output.is_same_run else None)
            predictions = Predictions(journal, stills, videos, classes)
            summary = predictions.summary(writer.failures)
            predictions.write(draft, category_ids, format)
        if not summary.images and not summary.frames:
            discard_staging(output.folder)
            raise RareboxError(f"Nothing could be read. {summary.failures[0]}")
        _drop_stray_copies(output, draft, {record.copy_name for record in journal.records.values()})
        output.result = {} if summary.failures else {"inputs": digest}  # files that failed are tried again
    return _warned(summary)
