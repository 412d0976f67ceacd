"""The regions of a bounded share of the images, as the paper's detector describes them. K: proposals."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor

from rarebox.data.dataset import Dataset, Sample
from rarebox.data.transforms import ResizeSpec
from rarebox.model.box_ops import clip_boxes, pairwise_iou
from rarebox.model.detector import Detector
from rarebox.prefetch import prefetched
from rarebox.progress import track
from rarebox.training.augment.plan import ViewBudget, plan_views
from rarebox.training.augment.views import TargetEncoder, Targets, View
from rarebox.training.engine import distributed
from rarebox.training.roi.table import MOST_ROWS, OBJECT_IOU, RoIFeatures, RoITable, label_regions, with_labelled_boxes

MOST_IMAGES = 1000
BUDGET = ViewBudget(views=0, novel_views=4, collages=0, tiles=0)
BEST_PROPOSALS, OTHER_PROPOSALS = 32, 32  # a view, beside those on an object
MOST_ALARMS = 200
REGIONS_AT_ONCE = 1000


def select_images(dataset: Dataset, novel: Collection[str], most: int = MOST_IMAGES) -> list[Sample]:
    """Return images of novel classes and one of every class, and then others, so that the classes fill up evenly."""
    seen: Counter[str | None] = Counter()

    def turn(sample: Sample) -> tuple[bool, int]:
        names: set[str | None] = {name for name, _, crowd, hard in sample.objects() if not crowd and not hard} or {None}
        earlier = min(seen[name] for name in names)
        seen.update(names)
        return earlier > 0 and names.isdisjoint(novel), earlier

    return sorted(dataset.samples, key=turn)[:most]


def _worth_describing(proposals: Tensor, marks: Targets, generator: torch.Generator) -> Tensor:
    """Return (K,) flags. Some poor proposals are among them, because in use the head must judge them all."""
    kept = torch.rand(len(proposals), generator=generator) < OTHER_PROPOSALS / len(proposals)
    kept[:BEST_PROPOSALS] = True
    return kept.to(proposals.device) | (pairwise_iou(proposals, marks.boxes) >= OBJECT_IOU).any(dim=1)


@torch.no_grad()
def extract_rois(
    detector: Detector, dataset: Dataset, labeller: TargetEncoder, size: ResizeSpec, seed: int
) -> RoIFeatures:
    """Return the labelled regions of all processes' views. The detector does not change."""
    device = detector.eval().head.box.weight.device
    groups, _ = plan_views(
        replace(dataset, samples=select_images(dataset, labeller.novel)), labeller.novel, size, None, BUDGET
    )
    views = [view for group in groups for view in group]
    generator, is_novel = torch.Generator().manual_seed(seed), labeller.is_novel.to(device)

    def regions(number: int, pixels: Tensor) -> RoITable:
        view, pyramid = views[number], detector.backbone(pixels[None].to(device))
        marks, size_wh = labeller(view).to(device), torch.tensor([view.size_wh], device=device).float()
        proposals, logits = (part[0] for part in detector.proposer.propose(pyramid, size_wh))
        kept = _worth_describing(proposals, marks, generator)
        if not len(marks.labels):  # then what the head likes best is a false alarm, which `add` is to correct
            scores = detector.head.probabilities(detector.head(detector.pooler(pyramid, proposals[None])[0]).logits)
            kept[(scores.amax(dim=1) * proposals.any(dim=1)).topk(MOST_ALARMS).indices] = True
        boxes, objectness = with_labelled_boxes(proposals[kept], logits[kept].sigmoid(), marks, is_novel, generator)
        boxes = clip_boxes(boxes, *view.size_wh)
        parts = [
            detector.head.describe(detector.pooler(pyramid, some[None])[0]) for some in boxes.split(REGIONS_AT_ONCE)
        ]
        return label_regions(torch.cat(parts), boxes, objectness, marks, number)

    # With fewer views than processes, the idle ones look at a view only to learn the table's columns.
    own, tables, most = distributed.shard(range(len(views))), [], MOST_ROWS // distributed.world_size()
    rendered = track(prefetched(View.render, [views[n] for n in own or [0]]), "Summarising the data", len(own) or 1)
    for pixels, number in zip(rendered, own or [0], strict=True):
        tables.append(regions(number, torch.from_numpy(pixels)))
        if sum(map(len, tables)) > 1.5 * most:
            tables = [RoITable.joined(tables).capped(most, generator)]
    table = RoITable.joined(tables)
    table = table if own else table[table.view < 0]
    return RoIFeatures(
        table.gathered().to(device), torch.stack([labeller.not_exhaustive_classes(view) for view in views])
    )
