"""What a model found in one image. D: detections."""

import io
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rarebox.data.class_names import resolve_names
from rarebox.data.images import open_image
from rarebox.drawing import class_colour, draw_boxes
from rarebox.errors import RareboxError
from rarebox.files.atomic import StrPath
from rarebox.files.spreadsheet import write_csv

if TYPE_CHECKING:
    import supervision

ROWS_SHOWN = 10
NOTEBOOK_SIDE = 960
BOX_COLUMNS = ("file_name", "class", "score", "xmin", "ymin", "xmax", "ymax")

MinScore = float | Mapping[str, float]  # one threshold for all classes, or thresholds by class name


def _require_score(value: object, what: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise RareboxError(f"{what} is {value!r}, but must be a number between 0 and 1.")
    return float(value)


def thresholds_by_class(min_score: MinScore | None, classes: Collection[str]) -> dict[str, float]:
    """Return the thresholds that `min_score` sets, by class. Refuse a bad number or an unknown class."""
    if not isinstance(min_score, Mapping):
        return {} if min_score is None else dict.fromkeys(classes, _require_score(min_score, "--min-score"))
    spelled = resolve_names(list(map(str, min_score)), classes)
    if unknown := [name for name in spelled.values() if name not in classes]:
        raise RareboxError(f"--min-score: no class is named {unknown[0]!r}. The classes are: {', '.join(classes)}.")
    return {spelled[str(name)]: _require_score(value, f"--min-score of {name}") for name, value in min_score.items()}


class Detection(NamedTuple):
    """One xyxy box with its score and class name."""

    box: tuple[float, float, float, float]
    score: float
    label: str


@dataclass(frozen=True, eq=False, repr=False)
class Detections:
    """The boxes found in one image, in float xyxy pixels on the upright image."""

    boxes: NDArray[np.float64]  # (D, 4)
    scores: NDArray[np.float64]  # (D,)
    labels: tuple[str, ...]  # (D,) class names
    classes: tuple[str, ...] = ()  # all that the model knows, and any other among the labels
    image: Path | str | Image.Image | None = None
    is_capped: bool = False  # whether the model's limit of boxes was reached, so that some may be missing

    def __post_init__(self) -> None:
        object.__setattr__(self, "boxes", np.asarray(self.boxes, dtype=np.float64).reshape(-1, 4))
        object.__setattr__(self, "scores", np.asarray(self.scores, dtype=np.float64).reshape(-1))
        object.__setattr__(self, "labels", tuple(self.labels))
        object.__setattr__(self, "classes", (*self.classes, *sorted(set(self.labels).difference(self.classes))))
        if not len(self.boxes) == len(self.scores) == len(self.labels):
            raise RareboxError(f"{len(self.boxes)} boxes, {len(self.scores)} scores and {len(self.labels)} labels")

    def __len__(self) -> int:
        return len(self.labels)

    def __iter__(self) -> Iterator[Detection]:
        return map(Detection, map(tuple, self.boxes.tolist()), self.scores.tolist(), self.labels)

    def __getitem__(self, rows: int | slice | list[int] | NDArray[np.bool_ | np.integer]) -> "Detections":
        """Return the detections that a slice, a mask or indices pick."""
        kept = np.atleast_1d(np.arange(len(self))[rows])
        labels = tuple(self.labels[row] for row in kept.tolist())
        return replace(self, boxes=self.boxes[kept], scores=self.scores[kept], labels=labels)

    @property
    def counts(self) -> dict[str, int]:
        """The number of boxes of each class, zeros included."""
        return dict.fromkeys(self.classes, 0) | Counter(self.labels)

    def best(self, count: int | None = None) -> "Detections":
        """Return the `count` highest-scoring detections, or all of them, best first."""
        return self[np.argsort(-self.scores, kind="stable")[:count]]

    def filter(self, classes: str | Collection[str] | None = None, min_score: MinScore | None = None) -> "Detections":
        """Keep the named classes, and the scores from `min_score`: one threshold, or thresholds for some classes."""
        kept = np.ones(len(self), dtype=bool)
        if classes is not None:
            wanted = {classes} if isinstance(classes, str) else set(classes)
            if unknown := sorted(wanted.difference(self.classes)):
                raise RareboxError(f"No class is named {unknown[0]!r}. The classes are: {', '.join(self.classes)}.")
            kept &= np.array([label in wanted for label in self.labels], dtype=bool)
        if isinstance(min_score, Mapping):
            kept &= self.scores >= [min_score.get(label, -np.inf) for label in self.labels]
        elif min_score is not None:
            kept &= self.scores >= _require_score(min_score, "min_score")
        return self[kept]

    def draw(self, image: Path | str | Image.Image | None = None) -> Image.Image:
        """Return a copy of the image with the boxes on it. By default it is the image that they were found in."""
        source = self.image if image is None else image
        if source is None:
            raise RareboxError("These detections have no image. Give `draw` one.")
        colours = {label: class_colour(self.classes.index(label)) for label in set(self.labels)}
        boxes = [(box, f"{label}\t{score:.2f}", colours[label]) for box, score, label in self.best()]
        return draw_boxes(source if isinstance(source, Image.Image) else open_image(Path(source)), boxes)

    def csv_rows(self, file_name: str) -> Iterator[list[object]]:
        """Yield each box as the cells of `BOX_COLUMNS`."""
        for box, score, label in self:
            yield [file_name, label, round(score, 6), *(round(value, 2) for value in box)]

    def to_csv(self, path: StrPath) -> None:
        """Write the boxes as `predict --format csv` does."""
        write_csv(path, BOX_COLUMNS, self.csv_rows(Path(self.image).name if isinstance(self.image, str | Path) else ""))

    def to_supervision(self) -> "supervision.Detections":
        """Return a `supervision.Detections`, whose class ids are positions in `classes`."""
        try:
            import supervision
        except ImportError as error:
            raise RareboxError("`to_supervision` needs another package: pip install supervision") from error
        ids = {name: number for number, name in enumerate(self.classes)}
        return supervision.Detections(
            xyxy=self.boxes.copy(),
            confidence=self.scores.copy(),
            class_id=np.array([ids[label] for label in self.labels], dtype=int),
            data={"class_name": np.array(self.labels, dtype=str)},
        )

    def __repr__(self) -> str:
        where = f" in {Path(self.image).name}" if isinstance(self.image, str | Path) else ""
        counts = ", ".join(f"{count} {label}" for label, count in Counter(self.labels).most_common())
        lines = [f"Detections{where}: {counts or 'none'}"]
        shown = self.best(ROWS_SHOWN)
        width = max(map(len, shown.labels), default=0)
        for box, score, label in shown:
            lines.append(f"  {label:<{width}}  {score:.2f}  [{', '.join(f'{value:.0f}' for value in box)}]")
        if len(self) > ROWS_SHOWN:
            lines.append(f"  and {len(self) - ROWS_SHOWN} more")
        return "\n".join(lines)

    def _repr_jpeg_(self) -> bytes | None:
        if self.image is None:
            return None
        picture, encoded = self.draw(), io.BytesIO()
        picture.thumbnail((NOTEBOOK_SIDE, NOTEBOOK_SIDE))
        picture.save(encoded, "JPEG", quality=90)
        return encoded.getvalue()
