"""`rarebox predict`."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import starmap
from pathlib import Path

import numpy as np

from rarebox.commands.load import as_loaded
from rarebox.config.out_dir import earlier_result, fingerprint_files, write_manifest
from rarebox.data.class_names import resolve_names
from rarebox.data.dataset import Sample
from rarebox.data.formats.raw import Format
from rarebox.data.formats.write import write_labels
from rarebox.data.loading.media_list import ImageList, ListedImage, list_all
from rarebox.detections import Detections
from rarebox.errors import RareboxError
from rarebox.evaluation.coco_results import RESULTS_FILE, complete_ids, write_results
from rarebox.extras import require_extra
from rarebox.files.atomic import StrPath, atomic_folder, flattened
from rarebox.inference.predictor import Model, require_options
from rarebox.output.prediction_writer import PredictionWriter, PredictSummary
from rarebox.progress import log

DRAWN_FOLDER = "drawn"


def _as_sample(entry: ListedImage, found: Detections, size_wh: tuple[int, int]) -> Sample:
    plain, labelled = np.zeros(len(found), dtype=bool), frozenset(found.classes)
    return Sample(entry.path, entry.name, size_wh, found.boxes, found.labels, plain, plain, labelled, entry.id)


def _listed(sources: Sequence[StrPath], images: StrPath | None, format: Format | None) -> ImageList:
    listed = list_all(sources, images=images, videos=True)
    if listed.videos:
        require_extra("video", f"{listed.videos[0].path}: a video", "av")
        if format and not listed.entries:
            raise RareboxError(f"--format labels images, and {listed.videos[0].path} is a video. Leave --format out.")
        if format:
            log.warning(f"--format labels only the images. The boxes of videos are in {RESULTS_FILE}.")
    return listed


def _with_model_classes(listed: ImageList, classes: list[str]) -> ImageList:
    """Give each class an id, which is the source's own even where that spells the name in another way."""
    own = {spelled: listed.category_ids[name] for name, spelled in resolve_names(listed.category_ids, classes).items()}
    return replace(listed, category_ids=complete_ids(own, classes))


def _describe_inputs(sources: Sequence[StrPath], listed: ImageList, out: Path) -> str:
    """An `out` inside a source folder holds copies of the images by the second run, and those do not count."""
    files = [*filter(Path.is_file, map(Path, sources)), *(entry.path for entry in (*listed.entries, *listed.videos))]
    return fingerprint_files(file for file in files if not file.is_relative_to(out))


def predict(
    model: StrPath | Model,
    *sources: StrPath | Sequence[StrPath],
    out: StrPath,
    min_score: float | None = None,
    draw: bool = True,
    format: Format | None = None,
    tile: int | None = None,
    images: StrPath | None = None,
) -> PredictSummary:
    """Detect in images, videos, folders and any DATA, and write `detections.json` and drawn copies into `out`.

    Boxes under the model's own thresholds are left out, unless `min_score` replaces those. With `format`, labels and
    copies of the images are written too. A file that cannot be read is listed in the result, and the rest go on.
    """
    require_options(min_score, tile)
    paths = flattened(sources)
    listed, loaded = _listed(paths, images, format), as_loaded(model)
    listed = _with_model_classes(listed, loaded.classes)
    options = {"model": loaded.card.digest, "min_score": min_score, "draw": draw, "format": format, "tile": tile}
    run = options | {"images": _describe_inputs(paths, listed, Path(out).resolve())}
    if (earlier := earlier_result(Path(out), run)) is not None:
        log.info(f"{out}: this run is finished already.")
        return PredictSummary(**earlier)
    with atomic_folder(Path(out)) as folder, write_results(folder / RESULTS_FILE) as results:
        stream = partial(loaded.stream_with_errors, min_score=min_score, tile=tile)
        writer = PredictionWriter(stream, listed, results, folder / DRAWN_FOLDER if draw else None)
        samples = starmap(_as_sample, writer.images())
        if format:
            write_labels(samples, loaded.classes, format, folder, category_ids=listed.category_ids)
        else:
            for _ in samples:
                pass
        for video in listed.videos:
            writer.video(video)
        summary = writer.summary
        if not summary.images and not summary.frames:
            raise RareboxError(f"Nothing could be read. {summary.failures[0]}")
        write_manifest(folder, run, asdict(summary))
    return summary
