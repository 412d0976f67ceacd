"""Pooling the regions of a frozen preset's views once, in bounded memory and in parts that outlast a kill."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from rarebox.model.detector import Detector
from rarebox.training.engine import distributed
from rarebox.training.engine.loop import seed_of
from rarebox.training.engine.run_dir import RunDir
from rarebox.training.frozen.view_dataset import ViewDataset
from rarebox.training.frozen.whitening import fit_regions
from rarebox.training.roi.table import (
    JITTERED_COPIES,
    MOST_ROWS,
    RoIFeatures,
    RoITable,
    balanced_subsample,
    label_regions,
    with_labelled_boxes,
)

PROPOSALS_KEPT = 24  # a view, and two more for each object in it
VIEWS_A_PART = 128
WHITENING_ROWS = 12_000


def keep_rates(expected: Tensor, most: float) -> Tensor:
    """Return the share of each group's expected rows to keep, for `most` in all. Only the largest groups lose any."""
    ordered = expected.sort().values
    caps = (most - ordered.cumsum(0) + ordered) / torch.arange(len(ordered), 0, -1)
    return (caps.max() / expected.clamp(min=1)).clamp(max=1)


def _chances(course: ViewDataset) -> Tensor:
    """Return the (C + 1,) chance that a region of each class, or of background, is kept."""
    is_novel = course.labeller.is_novel
    boxes = torch.bincount(torch.cat([course.labeller(view).labels for view in course.views]), minlength=len(is_novel))
    objects = boxes * (2.0 + torch.where(is_novel, JITTERED_COPIES["novel"], JITTERED_COPIES["base"]))
    background = PROPOSALS_KEPT * len(course.views) + boxes.sum()[None].float()
    return torch.cat([keep_rates(objects, 0.6 * MOST_ROWS), keep_rates(background, 0.4 * MOST_ROWS)])


@torch.no_grad()
def pool(
    name: str, detector: Detector, course: ViewDataset, run: RunDir, finder: nn.Module | None = None
) -> RoIFeatures:
    """Return the regions of all views: the best proposals, the labelled boxes and jittered copies of those."""
    device, chances, own = course.cache.device, _chances(course), course.share()
    is_novel = course.labeller.is_novel.to(device)
    detector.eval()

    def regions(number: int, features: Tensor) -> RoITable:
        view, generator = course.views[number], torch.Generator().manual_seed(seed_of(run.seed, name, number))
        marks, features = course.labeller(view).to(device), features[None].float()
        count = min(PROPOSALS_KEPT + 2 * len(marks.labels), detector.selection.proposals)
        proposals, objectness = detector.proposer.find(features, view.size_wh[::-1], count, finder)
        boxes, objectness = with_labelled_boxes(proposals[0], objectness[0], marks, is_novel, generator)
        means = detector.pooler.means(features, boxes[None])[0]
        table = label_regions(means, boxes, objectness, marks, number).to("cpu")
        return table[torch.rand(len(table), generator=generator) < chances[table.labels]]

    def part(numbers: list[int]) -> dict[str, Tensor]:
        found = course.read(numbers, "Pooling regions", len(own), own.index(numbers[0]))
        return vars(RoITable.joined([regions(number, features) for number, features in found]).gathered())

    parts = np.array_split(own, math.ceil(max(1, len(course.views) // distributed.world_size()) / VIEWS_A_PART))
    table = RoITable.joined(
        [
            RoITable(
                **run.load_or_compute(
                    f"{name} regions {place} of {distributed.world_size()}", partial(part, numbers.tolist())
                )
            )
            for place, numbers in enumerate(parts)
        ]
    )
    if not detector.pooler.whitening.is_fitted:
        clear = (table.overlap >= 0.6).nonzero()[:, 0]
        clear = clear[balanced_subsample(table.labels[clear], WHITENING_ROWS, torch.Generator().manual_seed(0))]
        fit_regions(detector.pooler.whitening, table.features[clear].float(), table.labels[clear], len(is_novel))
    whitened = [detector.pooler.whitened(some.to(device)).half() for some in table.features.split(8192)]
    return RoIFeatures(replace(table, features=torch.cat(whitened)).to(device), course.not_exhaustive)
