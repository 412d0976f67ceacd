"""Bootstrap confidence intervals of AP over the test images. S: draws."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from rarebox.config.choices import Metric
from rarebox.evaluation.matching import FP, TP, precision_at_recalls, ranked_flags, recall_levels
from rarebox.evaluation.metrics import IOU_THRESHOLDS, THRESHOLDS_OF
from rarebox.evaluation.per_class import ClassEvalInputs

DRAWS = 400
PERCENTILES = (2.5, 97.5)


def weighted_ap(
    boxes: ClassEvalInputs, metric: Metric, weights: NDArray[np.float64], unseen: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return (thresholds, S) AP in percent, given (S, images) weights and (2, S) pseudo-counts of a TP and a miss."""
    flags, images = ranked_flags(boxes, IOU_THRESHOLDS, metric)
    counts = weights[:, boxes.gt_images[~boxes.gt_ignore]].sum(axis=1) + unseen.sum(axis=0)
    seen, first_column = weights[:, images].cumsum(axis=1), ((0, 0), (1, 0))
    ap = []
    for row in flags:
        # Precision peaks only at true positives, so the many false ones are needed only as totals.
        matched = np.flatnonzero(row != FP)
        own = weights[:, images[matched]]
        tp = np.pad((own * (row[matched] == TP)).cumsum(axis=1), first_column) + unseen[0, :, None]
        fp = np.pad(seen[:, matched] - own.cumsum(axis=1), first_column)
        ap.append(precision_at_recalls(tp, fp, counts, recall_levels(metric)).mean(axis=1))
    return 100 * np.array(ap)


class Intervals:
    """95% intervals from a Bayesian bootstrap over images, since boxes of one image fail together.

    A plain bootstrap would be certain of a class whose three boxes were all found. So each class also gets half a
    hit and half a miss, which makes this the Jeffreys interval where AP is simply the recall.
    """

    def __init__(self, by_class: dict[str, ClassEvalInputs], images: int, metric: Metric) -> None:
        random = np.random.default_rng(0)
        weights = random.exponential(size=(DRAWS, images))
        self._draws = {
            name: weighted_ap(boxes, metric, weights, random.gamma(0.5, size=(2, DRAWS)))
            for name, boxes in by_class.items()
            if boxes.count
        }

    def around(self, estimate: float, classes: Iterable[str], key: str) -> tuple[float, float]:
        """Return the interval of the mean `key` (AP, AP50 or AP75) of the classes, whose estimate is given."""
        measured = [name for name in classes if name in self._draws]
        draws = np.mean([self._draws[name][THRESHOLDS_OF[key]] for name in measured], axis=(0, 1))
        if len(measured) > 1:
            # The halves pull each class towards 50, and that would add up over classes while their spread cancels.
            draws += estimate - np.median(draws)
        low, high = np.percentile(draws, PERCENTILES).clip(0, 100).tolist()
        return min(low, estimate), max(high, estimate)
