"""Pools the RoI features of all views once, in bounded memory and in chunks that are checkpointed."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rarebox.model.build import ViTDetector
from rarebox.model.cuda_graphs import Graphed
from rarebox.training.engine import distributed
from rarebox.training.engine.run import seed_of
from rarebox.training.frozen.view_dataset import ViewDataset
from rarebox.training.frozen.whitening import fit_roi_whitening
from rarebox.training.roi.table import (
    MAX_ROWS,
    NOT_REJECTED,
    RoIFeatures,
    RoITable,
    balanced_subsample,
    jittered_copies,
    label_rois,
    with_gt_boxes,
)

PROPOSALS_KEPT = 24  # a view, and two more for each object in it
VIEWS_PER_CHUNK = 128
WHITENING_ROWS = 12_000


def keep_rates(expected: Tensor, max_rows: float) -> Tensor:
    """Return the fraction of each group's rows to keep, for `max_rows` in all. Only the largest groups lose any."""
    ordered = expected.sort().values
    caps = (max_rows - ordered.cumsum(0) + ordered) / torch.arange(len(ordered), 0, -1)
    return (caps.max() / expected.clamp(min=1)).clamp(max=1)


def _keep_probabilities(views: ViewDataset) -> Tensor:
    """Return the (C + 1,) chance that an RoI of each class, or of background, is kept."""
    copies = jittered_copies(views.encoder)
    boxes = torch.bincount(torch.cat([views.encoder(view).labels for view in views.views]), minlength=len(copies))
    objects = boxes * (2.0 + copies)
    background = PROPOSALS_KEPT * len(views.views) + boxes.sum()[None].float()
    return torch.cat([keep_rates(objects, 0.6 * MAX_ROWS), keep_rates(background, 0.4 * MAX_ROWS)])


@torch.no_grad()
def extract_rois(name: str, detector: ViTDetector, views: ViewDataset) -> RoIFeatures:
    """Return the RoIs of all views: the best proposals, the labelled boxes and jittered copies of those."""
    run, keep_probabilities, local = views.run, _keep_probabilities(views), views.shard_indices()
    device = run.device
    copies, most = jittered_copies(views.encoder), detector.eval().postprocess.proposals
    propose = Graphed(detector.proposer.propose)

    def view_rois(index: int, features: Tensor) -> RoITable:
        view, generator = views.views[index], torch.Generator().manual_seed(seed_of(run.seed, name, index))
        targets, features = views.encoder(view), features[None].float()
        # The boxes are few, so the host handles them faster than a GPU would.
        proposals, objectness = (part[0].cpu() for part in propose(features, view.size_wh[::-1], most, most)[:2])
        is_best = torch.arange(len(proposals)) % most < PROPOSALS_KEPT + 2 * len(targets.labels)
        boxes, objectness = with_gt_boxes(proposals[is_best], objectness[is_best], targets, copies, generator)
        means = detector.pooler.means(features, boxes[None].to(device))[0].half().cpu()
        table = label_rois(means, boxes, objectness, targets, len(copies), view, index)
        kept = torch.rand(len(table), generator=generator) < keep_probabilities[table.labels]
        return table[kept | (table.rejected != NOT_REJECTED)]

    def chunk(indices: list[int]) -> dict[str, Tensor]:
        found = views.iter_features(indices, "Pooling RoIs", len(local), local.index(indices[0]))
        return vars(RoITable.concat([view_rois(index, features) for index, features in found]).gathered())

    chunks = np.array_split(local, math.ceil(max(1, len(views.views) // distributed.world_size()) / VIEWS_PER_CHUNK))
    table = RoITable.concat(
        [
            RoITable(
                **run.load_or_compute(
                    f"{name} regions {place} of {distributed.world_size()}", partial(chunk, indices.tolist())
                )
            )
            for place, indices in enumerate(chunks)
        ]
    )
    if not detector.pooler.whitening.is_fitted:
        clear = (table.gt_iou >= 0.6).nonzero()[:, 0]
        clear = clear[balanced_subsample(table.labels[clear], WHITENING_ROWS, torch.Generator().manual_seed(0))]
        fit_roi_whitening(detector.pooler.whitening, table.features[clear].float(), table.labels[clear], len(copies))
    whitened = [detector.pooler.whitened(some.to(device)).half() for some in table.features.split(8192)]
    return RoIFeatures(replace(table, features=torch.cat(whitened)).to(device), views.completeness)
