"""The report's pictures, as data URLs."""

import base64
import io
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from rarebox.data.images import open_image
from rarebox.drawing import DrawnBox, draw_boxes
from rarebox.evaluation.error_analysis import Mistake
from rarebox.output import figures

GALLERY_SIZE = 12
MAX_LOOKED_FOR = 2000  # image files, for a gallery
CROP_SIDE = 360
MIN_SOURCE_SIDE = 64
GT_COLOUR, DT_COLOUR = (0, 200, 255), (255, 130, 0)


@dataclass(frozen=True)
class Picture:
    """An image that is embedded in the page."""

    url: str
    caption: str
    detail: str = ""


def _data_url(kind: str, save: Callable[[io.BytesIO], object]) -> str:
    encoded = io.BytesIO()
    save(encoded)
    return f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}"


def _plot(figure: Figure) -> Picture:
    return Picture(_data_url("png", lambda file: figure.savefig(file, format="png", dpi=150)), figure.get_suptitle())


def training_plots(model: Path) -> list[Picture]:
    """Plot the losses and validation scores that a model folder has logged."""
    stages = figures.read_log(model) if (model / figures.LOG_FILE).exists() else []
    losses = [figures.loss_curves(stage) for stage in stages if stage.losses]
    return [*map(_plot, losses), *(_plot(figures.validation_curves(stage)) for stage in stages if stage.validation)]


def geometry_plots(model: Path) -> list[Picture]:
    """Plot a model folder's class centres, mean features and margins."""
    if not (model / figures.GEOMETRY_FILE).exists():
        return []
    geometry = figures.read_geometry(model)
    plots = figures.centre_cosines, figures.feature_cosines, figures.proposals_per_instance, figures.margins
    return [_plot(plot(geometry)) for plot in plots]


def _close_up(mistake: Mistake) -> Image.Image:
    """Return the mistake with some of its surroundings. Other true boxes are outlined, since they often explain it."""
    sample = mistake.sample
    marks: list[DrawnBox] = [(box, "", GT_COLOUR) for box in sample.boxes.tolist()]
    if mistake.detection is not None:
        marks.insert(0, (mistake.detection.box, f"{mistake.detection.label}\t{mistake.detection.score:.2f}", DT_COLOUR))
    elif mistake.gt_row is not None:
        marks.insert(0, (marks[mistake.gt_row][0], sample.labels[mistake.gt_row], GT_COLOUR))
    image = open_image(sample.path)
    corners, size = np.reshape(marks[0][0], (2, 2)), np.array(image.size)
    sides = np.minimum(max(1.7 * np.ptp(corners, axis=0).max(), MIN_SOURCE_SIDE), size)
    origin = (corners.mean(axis=0) - sides / 2).clip(0, size - sides)
    scale = CROP_SIDE / sides.max()
    width, height = np.ceil(sides * scale).astype(int).tolist()
    crop = image.resize((width, height), box=(*origin.tolist(), *np.minimum(origin + sides, size).tolist()))
    moved = [(((np.array(box) - np.tile(origin, 2)) * scale).tolist(), text, colour) for box, text, colour in marks]
    return draw_boxes(crop, moved, text_size=18)


def _tile(mistake: Mistake) -> Picture:
    true, found = mistake.labels
    if found is None:
        caption = f"{true}, not found"
    else:
        caption = f"{found}, with no true box to match" if true is None else f"{true}, taken for {found}"
    close_up = _close_up(mistake)
    return Picture(
        _data_url("jpeg", lambda file: close_up.save(file, "JPEG", quality=82)), caption, mistake.sample.name
    )


def gallery(ranked: Iterable[Mistake]) -> list[Picture]:
    """Show the first mistakes whose images are at hand: a detections file can be scored without any."""
    at_hand = (mistake for mistake in islice(ranked, MAX_LOOKED_FOR) if mistake.sample.path.is_file())
    return [_tile(mistake) for mistake in islice(at_hand, GALLERY_SIZE)]
