"""Average precision by the COCO, VOC07 and LVIS rules, in percent. T: IoU thresholds. R: recall levels."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster
from numpy.typing import NDArray

from rarebox.config.choices import Metric
from rarebox.data.dataset import Dataset
from rarebox.detections import Detections
from rarebox.errors import RareboxError
from rarebox.evaluation.matching import precision_at_recalls, rank
from rarebox.evaluation.operating_point import CURVE_SCORES, OperatingPoints
from rarebox.evaluation.per_class import MAX_DETECTIONS, EvalInputs, PairedDataset, box_areas, pair

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
THRESHOLDS_OF = {"AP": slice(None), "AP50": slice(0, 1), "AP75": slice(5, 6)}
SIZES = ("APs", "APm", "APl")

APValues = dict[str, float | None]


def mean_percent(fractions: Sequence[float]) -> float | None:
    """Return the mean in percent, or None if there are no values."""
    return round(100 * float(np.mean(fractions)), 6) if fractions else None


def ap_values(curves: Sequence[NDArray[np.float64]]) -> APValues:
    """Return the mean AP, AP50 and AP75 of (T, R) precision curves."""
    return {key: mean_percent([curve[rows].mean() for curve in curves]) for key, rows in THRESHOLDS_OF.items()}


def as_text(value: float | None, decimals: int = 1) -> str:
    """Format a metric, or give a dash if it was not measured."""
    return "–" if value is None else f"{value:.{decimals}f}"


@dataclass(frozen=True, eq=False, repr=False)
class Metrics:
    """The result of `eval`. `metrics["novel"]["AP50"]` reads it as `to_dict` lays it out."""

    metric: Metric
    box_counts: dict[str, int]  # of every class, 0 where it was not measured
    precision: dict[str, NDArray[np.float64]]  # (T, R) of each measured class
    novel: frozenset[str] | None  # None where nothing says which classes are novel
    by_size: APValues = field(default_factory=dict)
    frequencies: dict[str, str] = field(default_factory=dict)  # LVIS: "r", "c" or "f" by class
    shared_images: list[str] | None = None  # those that the model was trained on; None without a model
    operating: OperatingPoints | None = None  # precision, recall and counts at the thresholds
    uncapped: dict[str, APValues] = field(default_factory=dict)  # of the classes that the metric's limit lowers
    before: "Metrics | None" = None  # of the model that this one was compared with

    @property
    def groups(self) -> dict[str, list[str]]:
        """The classes that are base, those that are novel, and all."""
        known = [] if self.novel is None else list(self.box_counts)
        novel = self.novel or frozenset()
        return {
            "all": list(self.box_counts),
            "base": [name for name in known if name not in novel],
            "novel": [name for name in known if name in novel],
        }

    def mean(self, classes: Iterable[str]) -> APValues:
        """Return AP, AP50 and AP75 over those of the classes that were measured."""
        return ap_values([self.precision[name] for name in classes if name in self.precision])

    def summary(self, classes: Sequence[str]) -> APValues:
        """Return the classes' AP, and their precision, recall, F1 and count error at the thresholds."""
        return self.mean(classes) | (self.operating.summary(classes) if self.operating else {})

    def to_dict(self) -> dict[str, Any]:
        """Return what `eval --json` prints, with None for what was not measured."""
        result: dict[str, Any] = {group: self.summary(classes) for group, classes in self.groups.items()}
        result["classes"] = {name: self.summary([name]) for name in self.box_counts}
        if self.operating:
            curves = {group: self.operating.f1_by_score(classes) for group, classes in self.groups.items()}
            result["f1_by_score"] = {"score": CURVE_SCORES.tolist(), **curves}
        if self.uncapped:
            result["uncapped"] = self.uncapped
        if self.by_size:
            result["sizes"] = self.by_size
        if self.frequencies:
            result["frequencies"] = {
                f"AP{group}": self.mean(name for name, own in self.frequencies.items() if own == group)["AP"]
                for group in "rcf"
            }
        if self.shared_images is not None:
            result["shared_images"] = len(self.shared_images)
        if self.before is not None:
            result["before"] = self.before.to_dict()
        return result

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]

    def __repr__(self) -> str:
        texts = (
            f"{group} " + " ".join(f"{key}={as_text(value)}" for key, value in self.mean(classes).items())
            for group, classes in self.groups.items()
            if classes
        )
        return f"Metrics({self.metric}: {'; '.join(texts)})"


def _as_coco(
    images: list[dict[str, Any]], owners: NDArray[np.int64], boxes: NDArray[np.float64], **columns: NDArray[Any]
) -> COCO:
    # Ids start at 1 because COCO evaluators read a match with id 0 as a miss.
    columns |= {
        "id": np.arange(len(boxes)) + 1,
        "image_id": owners + 1,
        "category_id": np.ones(len(boxes), dtype=int),
        "bbox": np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]),
    }
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    annotations = [dict(zip(columns, row, strict=True)) for row in rows]
    return COCO({"images": images, "categories": [{"id": 1, "frequency": "f"}], "annotations": annotations})


def _coco_precision(boxes: EvalInputs) -> NDArray[np.float64]:
    """Return (T, R, 4) precision for all, small, medium and large objects, and -1 for a size that has none.

    One class at a time, since the evaluator makes a table of all images by all classes: gigabytes on LVIS.
    The pairing has already dropped what a metric does not count, so COCO and LVIS differ only in `dt_ignore`.
    """
    dt_ignore = set(boxes.dt_images[boxes.dt_ignore].tolist())
    images = [
        {"id": image + 1, "neg_category_ids": [1], "not_exhaustive_category_ids": [1] if image in dt_ignore else []}
        for image in np.union1d(boxes.gt_images, boxes.dt_images).tolist()
    ]
    gt = _as_coco(images, boxes.gt_images, boxes.gt, area=boxes.gt_areas, iscrowd=boxes.gt_ignore.astype(int))
    dt = _as_coco(images, boxes.dt_images, boxes.dt, area=box_areas(boxes.dt), score=boxes.dt_scores)
    evaluation = COCOeval_faster(gt, dt, "bbox", lvis_style=True, print_function=lambda *_: None)
    evaluation.params.maxDets = [max(MAX_DETECTIONS.values())]
    evaluation.evaluate()
    evaluation.accumulate()
    return np.array(evaluation.eval["precision"][:, :, 0, :, 0])


def _voc07_precision(boxes: EvalInputs) -> NDArray[np.float64]:
    """Return (T, R, 1) precision: the VOC metric knows no sizes."""
    return precision_at_recalls(rank(boxes, "voc07", IOU_THRESHOLDS), "voc07")[..., None]


def require_metric(dataset: Dataset, metric: Metric) -> None:
    """Refuse a metric that does not exist, or that this data cannot give."""
    if metric not in get_args(Metric):
        raise RareboxError(f"No metric is named {metric!r}. Choose from: {', '.join(get_args(Metric))}.")
    if metric == "lvis" and all(sample.absent is None for sample in dataset.samples):
        raise RareboxError("The lvis metric needs each image's `neg_category_ids`, and this data has none. Use coco.")


def evaluate(
    dataset: Dataset, detections: Sequence[Detections], *, novel: Collection[str] | None, metric: Metric = "coco"
) -> Metrics:
    """Score the detections, one for each sample and in the same order. Classes without a true box are not measured."""
    require_metric(dataset, metric)
    return average_precision(dataset, pair(dataset, detections, metric), known_classes(detections), novel)


def known_classes(detections: Iterable[Detections]) -> list[str]:
    """Return the classes that the detections' source knows."""
    return [name for classes in dict.fromkeys(one.classes for one in detections) for name in classes]


def average_precision(
    dataset: Dataset, paired: PairedDataset, known: Sequence[str], novel: Collection[str] | None
) -> Metrics:
    """Return the AP of each class. Those that are `known` and have no box are listed as not measured."""
    metric, by_class = paired.metric, paired.by_class()
    measure = _voc07_precision if metric == "voc07" else _coco_precision
    precision = {name: measure(boxes) for name, boxes in by_class.items() if boxes.count}
    by_size = {
        size: mean_percent([p[..., column].mean() for p in precision.values() if p[0, 0, column] >= 0])
        for column, size in enumerate(() if metric == "voc07" else SIZES, 1)
    }
    return Metrics(
        metric=metric,
        box_counts={name: by_class[name].count if name in by_class else 0 for name in (*dataset.classes, *known)},
        precision={name: curves[..., 0] for name, curves in precision.items()},
        novel=None if novel is None else frozenset(novel),
        by_size=by_size,
        frequencies=dataset.frequencies if metric == "lvis" else {},
    )
