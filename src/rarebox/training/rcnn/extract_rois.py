"""Extracts Faster R-CNN's RoI embeddings from a sample of the images, for the replay buffer. K: proposals."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from rarebox.data.dataset import Dataset, Sample
from rarebox.data.transforms import ResizeSpec
from rarebox.model.box_ops import clip_boxes, pairwise_iou
from rarebox.model.build import FasterRCNN
from rarebox.prefetch import prefetched
from rarebox.progress import track
from rarebox.training.augment.plan import ViewBudget, ViewPlanner
from rarebox.training.augment.views import TargetEncoder, Targets, View
from rarebox.training.engine import distributed
from rarebox.training.roi.completeness import Completeness
from rarebox.training.roi.table import (
    MAX_ROWS,
    OBJECT_IOU,
    RoIFeatures,
    RoITable,
    jittered_copies,
    label_rois,
    with_gt_boxes,
)

MAX_IMAGES = 1000
BUDGET = ViewBudget(views=0, rare_views=4, mosaics=0, tiles=0)
BEST_PROPOSALS, OTHER_PROPOSALS = 32, 32  # a view, beside those on an object
MAX_HARD_NEGATIVES = 200
ROIS_AT_ONCE = 1000


def select_images(dataset: Dataset, rarity: Mapping[str, float], max_count: int = MAX_IMAGES) -> list[Sample]:
    """Return an image of every class, those of rare classes, and then others, so that the classes fill up evenly."""
    seen: Counter[str | None] = Counter()

    def turn(sample: Sample) -> tuple[bool, float]:
        names: set[str | None] = {name for name, _, crowd, hard in sample.objects() if not crowd and not hard} or {None}
        earlier = min(seen[name] for name in names)
        seen.update(names)
        return earlier > 0, earlier * (1 - max(rarity.get(name or "", 0) for name in names))

    return sorted(dataset.samples, key=turn)[:max_count]


def _select_proposals(proposals: Tensor, targets: Targets, generator: torch.Generator) -> Tensor:
    """Return (K,) flags. Some poor proposals are among them, because in use the head must judge them all."""
    kept = torch.rand(len(proposals), generator=generator) < OTHER_PROPOSALS / len(proposals)
    kept[:BEST_PROPOSALS] = True
    return kept.to(proposals.device) | (pairwise_iou(proposals, targets.boxes) >= OBJECT_IOU).any(dim=1)


@torch.no_grad()
def extract_rois(
    detector: FasterRCNN, dataset: Dataset, encoder: TargetEncoder, size: ResizeSpec, seed: int
) -> RoIFeatures:
    """Return the labelled RoIs of all processes' views. The detector does not change."""
    device = detector.eval().device
    some = replace(dataset, samples=select_images(dataset, encoder.rarity))
    groups = ViewPlanner(size, None, encoder.rarity).views(some, BUDGET)
    views = [view for group in groups for view in group]
    generator, copies = torch.Generator().manual_seed(seed), jittered_copies(encoder).to(device)

    def view_rois(index: int, pixels: Tensor) -> RoITable:
        view, pyramid = views[index], detector.backbone(pixels[None].to(device))
        targets, size_wh = encoder(view).to(device), torch.tensor([view.size_wh], device=device).float()
        proposals, logits = (part[0] for part in detector.proposer.top_proposals(pyramid, size_wh))
        kept = _select_proposals(proposals, targets, generator)
        if not len(targets.labels):  # then what the head likes best is a false alarm, which `add` is to correct
            scores = detector.head.probabilities(detector.head(detector.pooler(pyramid, proposals[None])[0]).logits)
            kept[(scores.amax(dim=1) * proposals.any(dim=1)).topk(MAX_HARD_NEGATIVES).indices] = True
        boxes, objectness = with_gt_boxes(proposals[kept], logits[kept].sigmoid(), targets, copies, generator)
        boxes = clip_boxes(boxes, *view.size_wh)
        parts = [detector.head.embed(detector.pooler(pyramid, some[None])[0]) for some in boxes.split(ROIS_AT_ONCE)]
        return label_rois(torch.cat(parts), boxes, objectness, targets, len(copies), view, index)

    # With fewer views than processes, the idle ones look at a view only to learn the table's columns.
    local, tables, max_count = distributed.shard(range(len(views))), [], MAX_ROWS // distributed.world_size()
    rendered = track(prefetched(View.render, [views[n] for n in local or [0]]), "Summarising the data", len(local) or 1)
    for pixels, index in zip(rendered, local or [0], strict=True):
        tables.append(view_rois(index, torch.from_numpy(pixels)))
        if sum(map(len, tables)) > 1.5 * max_count:
            tables = [RoITable.concat(tables).capped(max_count, generator)]
    table = RoITable.concat(tables)
    table = table if local else table[table.view < 0]
    return RoIFeatures(table.gathered().to(device), Completeness.stated(views, encoder))
