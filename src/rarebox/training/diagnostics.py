"""`geometry.json`: the class centres, mean features and margins that the paper's figures plot."""

from collections.abc import Sequence
from typing import Any

import torch

from rarebox.geometry.statistics import class_means, cosines
from rarebox.training.roi.criterion import ClassCounts, HeadCriterion
from rarebox.training.roi.table import RoITable

MAX_CLASSES = 40


@torch.no_grad()
def geometry_of(
    criterion: HeadCriterion, table: RoITable, counts: ClassCounts, classes: Sequence[str]
) -> dict[str, Any]:
    """Return `geometry.json`. Of many classes it takes some from the commonest to the rarest."""
    count, head = len(classes), criterion.head.eval()
    by_size = counts.boxes[:-1].argsort(descending=True, stable=True)
    shown = by_size[torch.linspace(0, count - 1, min(count, MAX_CLASSES)).round().long()]
    rows = torch.cat([shown, torch.tensor([count])])
    centres = head.classifier.centres.cpu()[rows]
    table = table.capped(20_000, torch.Generator().manual_seed(0))
    projected = head.project(table.features.to(head.box.weight.device).float()).cpu()
    labels, proposed = table.labels.cpu(), table.objectness.cpu() >= 0
    proposals = torch.bincount(labels[proposed], minlength=count + 1)
    instances = torch.bincount(labels[~proposed & (table.gt_iou.cpu() > 0.999)], minlength=count + 1)
    figures = {
        "centre_cosines": cosines(centres, centres),
        "feature_cosines": cosines(class_means(projected, labels, count + 1)[rows], centres),
        "proposals_per_instance": (proposals / instances.clamp(min=1))[shown],
        "prior_margins": counts.margins[rows],
        "learned_margins": criterion.margins.cpu()[rows],
    }
    names = [*(classes[number] for number in shown.tolist()), "background"]
    return {"names": names} | {key: values.double().round(decimals=4).tolist() for key, values in figures.items()}
