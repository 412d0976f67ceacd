"""Self-training: a half-trained detector looks for the objects that nobody marked. P: pseudo-labels. C: classes."""

import copy
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import batched_nms

from rarebox.model.box_ops import pairwise_ioa
from rarebox.model.build import ViTDetector
from rarebox.model.detector import Detector
from rarebox.model.vit.dense_proposer import DenseProposer
from rarebox.training.augment.views import COMPLETE, PRESUMED, Targets
from rarebox.training.engine import distributed
from rarebox.training.engine.checkpoints import MemoryStore
from rarebox.training.frozen.extract_rois import extract_rois
from rarebox.training.frozen.view_dataset import ViewDataset
from rarebox.training.roi.cross_fit import quick_head, split_by_image
from rarebox.training.roi.table import FAR_IOA, FAR_IOU, NOT_REJECTED, best_match, largest_ioa

TEACHER_VIEWS, TEACHER_EFFORT = 150, 0.3
MIN_OBJECTNESS = 0.05
# Scores as fractions of the median marked object's: from which a box is a pseudo-label, from which it is spared from
# being background, and from which it counts as evidence that its class is partly marked.
SURE, POSSIBLE, EVIDENT = 0.8, 0.5, 0.6


class PseudoLabels(NamedTuple):
    """Likely objects without a box, and the evidence that they give of how completely each class is marked."""

    view: Tensor  # (P,)
    boxes: Tensor  # (P, 4)
    labels: Tensor  # (P,)
    is_sure: Tensor  # (P,) whether it is trained as an object. The others are only spared from being background.
    found_ratio: Tensor  # (C,) see `Completeness`


def _teachers(detector: ViTDetector, views: ViewDataset, effort: float) -> list[ViTDetector]:
    """Return the detector with each of two quick heads, trained on different images (cross-fitting).

    For these heads all that is unmarked is background. An unmarked object then scores as a marked one does with the
    head that has not seen it (Elkan and Noto, 2008), while mere look-alikes score low with both.
    """
    pooler, counts = copy.deepcopy(detector.pooler), views.encoder.box_counts
    some = views.select(views.subsample(range(len(views.views)), max(TEACHER_VIEWS, 4 * len(counts))))
    parts, unsaved = (
        (detector.backbone, detector.proposer, pooler),
        replace(some, run=replace(some.run, store=MemoryStore())),
    )
    table = extract_rois("pseudo-labels", Detector(*parts, detector.head, detector.postprocess), unsaved).reliable()
    as_complete = replace(some.completeness, marking=torch.full_like(some.completeness.marking, COMPLETE))
    heads = [
        quick_head(table[half], as_complete, TEACHER_EFFORT * effort, views.run)
        for half in split_by_image(table, counts)
    ]
    return [Detector(*parts, head, detector.postprocess) for head in heads]


@torch.no_grad()
def _detect(
    teachers: list[ViTDetector], networks: list[DenseProposer], features: Tensor, targets: Targets, rarities: Tensor
) -> Tensor:
    """Return a view's detections that are on a box of their class or on none, as rows for `choose_pseudo_labels`."""
    features, first = features[None].float(), teachers[0]
    tokens = first.proposer.tokens(features)
    decoded = [network.decode(network(tokens), first.postprocess.proposals) for network in networks]
    boxes, objectness = (torch.cat(parts, dim=1)[0] for parts in zip(*decoded, strict=True))
    boxes, objectness = boxes[objectness > MIN_OBJECTNESS], objectness[objectness > MIN_OBJECTNESS]
    pooled = first.pooler(features, boxes[None])[0]
    by_head = torch.stack([teacher.head.probabilities(teacher.head(pooled).logits) for teacher in teachers])
    highest, labels = by_head.amax(dim=0).max(dim=1)
    gt_iou, _, gt_labels = best_match(boxes, targets.boxes, targets.labels, -1)
    # Inside a box of its own class it is a fragment. Inside one of another class it may be a smaller object.
    is_fragment = ((pairwise_ioa(boxes, targets.boxes) > FAR_IOA) & (labels[:, None] == targets.labels)).any(dim=1)
    is_unmarked = (gt_iou < FAR_IOU) & ~is_fragment & (largest_ioa(boxes, targets.ignored) < FAR_IOA)
    is_unmarked &= best_match(boxes, targets.rejected, targets.rejected_labels, NOT_REJECTED)[2] != labels
    # One head has seen each RoI: as background if it is unmarked, and else as an object, which flatters it. A rare
    # class is held to the flattered score, since the other head knows it from two or three boxes.
    tempered = (
        by_head.mean(dim=0).gather(1, labels[:, None])[:, 0].maximum(0.7 * highest).lerp(highest, rarities[labels])
    )
    rows = torch.column_stack([boxes, labels, objectness * torch.where(is_unmarked, highest, tempered), is_unmarked])
    rows = rows[(is_unmarked & (highest > MIN_OBJECTNESS)) | (gt_labels == labels)]
    return rows[batched_nms(rows[:, :4], rows[:, 5], rows[:, 4].long(), FAR_IOU)].cpu()


def choose_pseudo_labels(rows: Tensor, marking: Tensor) -> PseudoLabels:
    """Judge unmarked detections by how they score beside the marked objects of their class.

    A row is: view, xyxy, class, score, and 1 if it is unmarked. `marking` is (V, C).
    """
    view, labels, is_unmarked, classes = rows[:, 0].long(), rows[:, 5].long(), rows[:, 7] > 0, marking.shape[1]
    usual = torch.stack([rows[~is_unmarked & (labels == index), 6].nanmedian() for index in range(classes)])
    score = rows[:, 6] / usual.nan_to_num(1.0).clamp(min=0.1)[labels]
    is_evidence = (score > EVIDENT) & (marking[view, labels] == PRESUMED)
    unmarked, marked = (
        torch.bincount(labels[is_evidence & side], minlength=classes) for side in (is_unmarked, ~is_unmarked)
    )
    kept = is_unmarked & (marking[view, labels] != COMPLETE) & (score > POSSIBLE)
    return PseudoLabels(view[kept], rows[kept, 1:5], labels[kept], score[kept] > SURE, unmarked / marked.clamp(min=1))


def find_pseudo_labels(
    detector: ViTDetector, networks: list[DenseProposer], views: ViewDataset, indices: list[int], effort: float
) -> PseudoLabels:
    """Search those views with the proposals of all the `networks`, and return what all processes found."""
    teachers, rows = _teachers(detector, views, effort), []
    rarities = torch.tensor([*views.encoder.rarity.values()], device=views.run.device)
    for index, features in views.iter_features(indices, "Looking for unmarked objects"):
        found = _detect(teachers, networks, features, views.encoder(views.views[index]).to(views.run.device), rarities)
        rows.append(F.pad(found, (1, 0), value=index))
    return choose_pseudo_labels(distributed.gather(torch.cat(rows)), views.completeness.marking)
