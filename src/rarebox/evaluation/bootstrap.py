"""Bootstrap confidence intervals of AP over the test images. S: draws. T: IoU thresholds.

The cost does not grow with the test set. Many images are weighted in random groups, which leaves the variance as it
is, and a long ranking is followed in steps of several true positives.
"""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from rarebox.config.choices import Metric
from rarebox.evaluation.matching import FP, TP, interpolated_precision, rank, recall_levels
from rarebox.evaluation.metrics import IOU_THRESHOLDS, THRESHOLDS_OF
from rarebox.evaluation.per_class import EvalInputs

DRAWS = 400
PERCENTILES = (2.5, 97.5)
MAX_GROUPS = 256
MAX_STEPS = 100


def weighted_ap(
    boxes: EvalInputs,
    metric: Metric,
    weights: NDArray[np.float64],
    groups: NDArray[np.int64],
    unseen: NDArray[np.float64],
) -> NDArray[np.float64]:
    """Return (T, S) AP in percent.

    `groups` is each image's group, `weights` is (S, groups), and `unseen` has (2, S) pseudo-counts of a TP and a miss.
    """
    ranking, size, levels = rank(boxes, metric, IOU_THRESHOLDS), weights.shape[1], recall_levels(metric)
    to_find = weights @ np.bincount(groups[boxes.gt_images[~boxes.gt_ignore]], minlength=size) + unseen.sum(axis=0)
    of_detection, ap = groups[ranking.images], []
    for flags in ranking.flags:
        is_tp = flags == TP
        found = int(is_tp.sum())
        steps = min(found, MAX_STEPS)
        # A step ends at a true positive, where precision peaks. Step 0 is empty, and the last one follows them all.
        cells = (1 + (is_tp.cumsum() - is_tp) * steps // max(found, 1)) * size + of_detection
        tp, fp = (
            weights @ np.bincount(cells[chosen], minlength=(steps + 2) * size).reshape(-1, size)[:-1].cumsum(axis=0).T
            for chosen in (is_tp, flags == FP)
        )
        tp += unseen[0, :, None]
        reached = np.searchsorted(levels, tp / to_find[:, None], side="right")
        reached[tp == 0] = 0
        ap.append((interpolated_precision(tp, fp) * np.diff(reached, prepend=0)).sum(axis=1) / len(levels))
    return 100 * np.array(ap)


class Intervals:
    """95% intervals from a Bayesian bootstrap over images, since boxes of one image fail together.

    A plain bootstrap would be certain of a class whose three boxes were all found. So each class also gets half a
    hit and half a miss, which makes this the Jeffreys interval where AP is simply the recall.
    """

    def __init__(self, by_class: Mapping[str, EvalInputs], images: int, metric: Metric) -> None:
        random = np.random.default_rng(0)
        weights = random.exponential(size=(DRAWS, min(images, MAX_GROUPS)))
        groups = random.permutation(images) % MAX_GROUPS
        self._counts = {name: boxes.count for name, boxes in by_class.items() if boxes.count}
        self._draws = {
            name: weighted_ap(by_class[name], metric, weights, groups, random.gamma(0.5, size=(2, DRAWS)))
            for name in self._counts
        }

    def around(self, estimate: float, classes: Iterable[str], key: str) -> tuple[float, float]:
        """Return the interval of the mean `key` (AP, AP50 or AP75) of the classes, whose estimate is given."""
        measured = [name for name in classes if name in self._draws]
        draws = np.mean([self._draws[name][THRESHOLDS_OF[key]] for name in measured], axis=(0, 1))
        # The halves pull each class towards 50, which adds up over classes, and long steps pull it down a little.
        if len(measured) > 1 or self._counts[measured[0]] > MAX_STEPS:
            draws += estimate - np.median(draws)
        low, high = np.percentile(draws, PERCENTILES).clip(0, 100).tolist()
        return min(low, estimate), max(high, estimate)
