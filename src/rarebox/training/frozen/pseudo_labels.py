"""Self-training: a half-trained detector looks for the objects that nobody marked. P: pseudo-labels. C: classes."""

import copy
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import batched_nms

from rarebox.config.methods import Stage
from rarebox.model.box_ops import pairwise_ioa
from rarebox.model.build import ViTDetector
from rarebox.model.detector import Detector
from rarebox.model.device import seeded_init
from rarebox.model.roi_head import Classifier, RoIHead, mlp_trunk
from rarebox.model.vit.dense_proposer import DenseProposer
from rarebox.training.augment.views import COMPLETE, PRESUMED, Targets
from rarebox.training.engine import distributed
from rarebox.training.engine.checkpoints import MemoryStore
from rarebox.training.frozen.extract_rois import extract_rois
from rarebox.training.frozen.view_dataset import ViewDataset
from rarebox.training.roi.criterion import ClassCounts, HeadCriterion
from rarebox.training.roi.table import FAR_IOA, FAR_IOU, NOT_REJECTED, RoITable, best_match, largest_ioa
from rarebox.training.roi.train_head import RoISampler, head_steps, train_head

STAGE = Stage("pseudo-labels", margins="prior")
TEACHER_VIEWS, TEACHER_DIM, TEACHER_EFFORT = 150, 128, 0.3
MIN_OBJECTNESS = 0.05
# Scores as fractions of the median marked object's: from which a box is a pseudo-label, from which it is spared from
# being background, and from which it counts as evidence that its class is partly marked.
SURE, POSSIBLE, EVIDENT = 0.75, 0.35, 0.6


class PseudoLabels(NamedTuple):
    """Likely objects without a box, and the evidence that they give of how completely each class is marked."""

    view: Tensor  # (P,)
    boxes: Tensor  # (P, 4)
    labels: Tensor  # (P,)
    is_sure: Tensor  # (P,) whether it is trained as an object. The others are only spared from being background.
    found_ratio: Tensor  # (C,) see `Completeness`


def split_by_image(table: RoITable, box_counts: Tensor) -> list[RoITable]:
    """Return two halves that share no image and divide each rare class evenly, or the table if it is one image."""
    images, place = table.image.unique(return_inverse=True)
    counts = (
        F.pad(box_counts, (0, 1), value=torch.inf).to(place.device)
        + torch.arange(len(box_counts) + 1, device=place.device) / 1e4
    )
    rarest = counts.new_full((len(images),), torch.inf).scatter_reduce(0, place, counts[table.labels], "amin")
    is_odd = (rarest.argsort(stable=True).argsort() % 2 == 1)[place]
    return [table[is_odd], table[~is_odd]] if len(images) > 1 else [table]


def _teachers(detector: ViTDetector, views: ViewDataset, effort: float) -> list[ViTDetector]:
    """Return the detector with each of two quick heads, trained on different images (cross-fitting).

    For these heads all that is unmarked is background. An unmarked object then scores as a marked one does with the
    head that has not seen it (Elkan and Noto, 2008), while mere look-alikes score low with both.
    """
    pooler, counts, run = copy.deepcopy(detector.pooler), views.encoder.box_counts, views.run
    some = views.select(views.subsample(range(len(views.views)), max(TEACHER_VIEWS, 4 * len(counts))))
    parts, teachers = (detector.backbone, detector.proposer, pooler), []
    table = extract_rois(
        STAGE.name,
        Detector(*parts, detector.head, detector.postprocess),
        replace(some, run=replace(run, store=MemoryStore())),
    ).reliable()
    boxes = torch.cat([counts, counts.sum()[None]])
    as_complete = replace(some.completeness, marking=torch.full_like(some.completeness.marking, COMPLETE))
    for half in split_by_image(table, counts):
        with seeded_init(run.seed):
            head = RoIHead(
                mlp_trunk(pooler.whitening.out_dim, TEACHER_DIM),
                TEACHER_DIM,
                Classifier(TEACHER_DIM, len(counts), "etf"),
            )
        own_run = replace(run, store=MemoryStore())
        criterion = HeadCriterion(head.to(run.device), STAGE, ClassCounts(boxes, boxes), own_run.generator)
        sampler = RoISampler.of(half, counts.sqrt(), as_complete, infer=False)
        train_head(STAGE.name, criterion, sampler, head_steps(len(counts), TEACHER_EFFORT * effort), own_run)
        teachers.append(Detector(*parts, head, detector.postprocess))
    return teachers


@torch.no_grad()
def _detect(teachers: list[ViTDetector], networks: list[DenseProposer], features: Tensor, targets: Targets) -> Tensor:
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
    # One head has seen each RoI: as background if it is unmarked, and else as an object, which flatters it.
    tempered = by_head.mean(dim=0).gather(1, labels[:, None])[:, 0].maximum(0.7 * highest)
    rows = torch.column_stack([boxes, labels, torch.where(is_unmarked, highest, tempered), objectness, is_unmarked])
    rows = rows[(is_unmarked & (highest > MIN_OBJECTNESS)) | (gt_labels == labels)]
    return rows[batched_nms(rows[:, :4], rows[:, 5] * rows[:, 6], rows[:, 4].long(), FAR_IOU)].cpu()


def choose_pseudo_labels(rows: Tensor, marking: Tensor) -> PseudoLabels:
    """Judge unmarked detections by how they score beside the marked objects of their class.

    A row is: view, xyxy, class, probability, objectness, and 1 if it is unmarked. `marking` is (V, C).
    """
    view, labels, is_unmarked, classes = rows[:, 0].long(), rows[:, 5].long(), rows[:, 8] > 0, marking.shape[1]

    def relative(scores: Tensor) -> Tensor:
        usual = torch.stack([scores[~is_unmarked & (labels == index)].nanmedian() for index in range(classes)])
        return scores / usual.nan_to_num(1.0).clamp(min=0.1)[labels]

    # The class counts for more than the objectness, which is low on just those objects that the proposer is losing.
    score, class_score = relative(rows[:, 6] * rows[:, 7]), relative(rows[:, 6] * rows[:, 7] ** 0.3)
    is_evidence = (score > EVIDENT) & (marking[view, labels] == PRESUMED)
    unmarked, marked = (
        torch.bincount(labels[is_evidence & side], minlength=classes) for side in (is_unmarked, ~is_unmarked)
    )
    kept = is_unmarked & (marking[view, labels] != COMPLETE) & ((score > POSSIBLE) | (class_score > SURE))
    return PseudoLabels(
        view[kept], rows[kept, 1:5], labels[kept], class_score[kept] > SURE, unmarked / marked.clamp(min=1)
    )


def find_pseudo_labels(
    detector: ViTDetector, networks: list[DenseProposer], views: ViewDataset, indices: list[int], effort: float
) -> PseudoLabels:
    """Search those views with the proposals of all the `networks`, and return what all processes found."""
    teachers, rows = _teachers(detector, views, effort), []
    for index, features in views.iter_features(indices, "Looking for unmarked objects"):
        found = _detect(teachers, networks, features, views.encoder(views.views[index]).to(views.run.device))
        rows.append(F.pad(found, (1, 0), value=index))
    return choose_pseudo_labels(distributed.gather(torch.cat(rows)), views.completeness.marking)
