"""Self-training: a half-trained detector looks for the objects that nobody marked. P: pseudo-labels. C: classes.

Quick heads judge the proposals. Where only a small part of a class is marked, heads learn those few objects by heart
and reject the rest, so the similarity to the class's prototype judges too. It learns nothing from the background.
"""

import copy
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import batched_nms

from rarebox.geometry.statistics import class_means, cosines
from rarebox.model.box_ops import pairwise_ioa
from rarebox.model.build import ViTDetector
from rarebox.model.cuda_graphs import Graphed
from rarebox.model.detector import Detector
from rarebox.model.roi_head import RoIHead
from rarebox.model.vit.dense_proposer import DenseProposer
from rarebox.model.vit.roi_pool import MeanRoIPooler
from rarebox.training.augment.views import COMPLETE, PRESUMED, Targets, image_id
from rarebox.training.engine import distributed
from rarebox.training.engine.checkpoints import MemoryStore
from rarebox.training.frozen.extract_rois import extract_rois
from rarebox.training.frozen.spill_buffer import SpillBuffer
from rarebox.training.frozen.view_dataset import ViewDataset
from rarebox.training.roi.cross_fit import quick_head, split_by_image
from rarebox.training.roi.table import FAR_IOA, FAR_IOU, NOT_REJECTED, RoITable, best_match, largest_ioa

TEACHER_VIEWS, TEACHER_EFFORT = 150, 0.3
MIN_OBJECTNESS = 0.05
# Scores as fractions of the median marked object's: from which a box is a pseudo-label, from which it is spared from
# being background, and from which it counts as evidence that its class is partly marked.
SURE, POSSIBLE, EVIDENT = 0.8, 0.5, 0.6
# The unmarked objects for each marked one, by their similarity, from which similar boxes are pseudo-labels too.
# Heads learn many boxes less by heart, so the ratio that is needed doubles at that many.
MOSTLY_UNMARKED_RATIO, DOUBLING_BOXES = 1.0, 100
MIN_PROTOTYPE_BOXES = 6  # of a class that is marked in one image
OWN_SHARE = 0.8  # about how much of an RoI's feature is common to all views of its object
MIN_SIMILARITY = 0.4  # of the median marked object. Under it, the prototype says too little of the class.
# Such a box is sure from this quantile of the marked objects' similarity, and possible from this part of its median.
SURE_QUANTILE, POSSIBLE_SIMILARITY = 0.25, 0.8


class PseudoLabels(NamedTuple):
    """Likely objects without a box, and the evidence that they give of how completely each class is marked."""

    view: Tensor  # (P,)
    boxes: Tensor  # (P, 4)
    labels: Tensor  # (P,)
    is_sure: Tensor  # (P,) whether it is trained as an object. The others are only spared from being background.
    found_ratio: Tensor  # (C,) see `Completeness`


def _teachers(
    detector: ViTDetector, views: ViewDataset, effort: float
) -> tuple[MeanRoIPooler, list[RoIHead], RoITable]:
    """Return a fitted pooler, two quick heads on it that are trained on different images, and the labelled RoIs.

    For these heads all that is unmarked is background. An unmarked object then scores as a marked one does with the
    head that has not seen it (Elkan and Noto, 2008), while mere look-alikes score low with both.
    """
    pooler, counts = copy.deepcopy(detector.pooler), views.encoder.box_counts
    some = views.select(views.subsample(range(len(views.views)), max(TEACHER_VIEWS, 4 * len(counts))))
    pooling = Detector(detector.backbone, detector.proposer, pooler, detector.head, detector.postprocess)
    table = extract_rois("pseudo-labels", pooling, replace(some, run=replace(some.run, store=MemoryStore()))).reliable()
    as_complete = replace(some.completeness, marking=torch.full_like(some.completeness.marking, COMPLETE))
    heads = [
        quick_head(table[half], as_complete, TEACHER_EFFORT * effort, views.run)
        for half in split_by_image(table, counts)
    ]
    objects = table[table.gt_iou > 0.999].to("cpu")
    return pooler, heads, replace(objects, features=objects.features.float())


def prototype_similarities(pooled: Tensor, marked: Tensor, objects: RoITable, images: Tensor, counts: Tensor) -> Tensor:
    """Return the (K, C) cosines of RoIs in those `images` with each class's prototype: its mean in all other images.

    Of a class that is marked nowhere else, it is the mean of the other objects here. `marked` holds classes, or -1.
    """
    others, features = ~torch.isin(objects.image, images), objects.features
    means = class_means(features[others], objects.labels[others], len(counts))
    similarities = cosines(pooled, means)
    for index in (~means.any(dim=1) & (counts >= MIN_PROTOTYPE_BOXES)).nonzero()[:, 0].tolist():
        total = counts[index] * features[objects.labels == index].mean(dim=0).nan_to_num()
        similarities[:, index] = F.cosine_similarity(pooled, total - OWN_SHARE * pooled * (marked == index)[:, None])
    return similarities


def _candidates(
    boxes: Tensor, objectness: Tensor, by_head: Tensor, similarities: Tensor, targets: Targets, rarities: Tensor
) -> Tensor:
    """Return a view's proposals that are on a box of their class or on none, as rows for `choose_pseudo_labels`."""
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
    scores = objectness * torch.where(is_unmarked, highest, tempered)
    best, nearest = similarities.max(dim=1)
    similarity = best * (nearest == labels)
    rows = torch.column_stack([boxes, labels, scores, is_unmarked, similarity])
    rows = rows[(is_unmarked & ((highest > MIN_OBJECTNESS) | (similarity > 0))) | (gt_labels == labels)]
    return rows[batched_nms(rows[:, :4], rows[:, 5], rows[:, 4].long(), FAR_IOU)]


def choose_pseudo_labels(rows: Tensor, marking: Tensor, is_mosaic: Tensor, box_counts: Tensor) -> PseudoLabels:
    """Judge unmarked detections by how they score beside the marked objects of their class.

    A row is: view, xyxy, class, score, 1 if it is unmarked, and similarity. `marking` is (V, C), and `is_mosaic` (V,).
    """
    view, labels, is_unmarked, classes = rows[:, 0].long(), rows[:, 5].long(), rows[:, 7] > 0, marking.shape[1]
    is_presumed = marking[view, labels] == PRESUMED

    def of_marked(column: int, quantile: float) -> Tensor:
        """Return, for each row, that quantile of the column among the marked objects of its class."""
        values = [F.pad(rows[~is_unmarked & (labels == n), column], (0, 1), value=torch.nan) for n in range(classes)]
        return torch.stack([some.nanquantile(quantile) for some in values]).nan_to_num(1.0).clamp(min=0.1)[labels]

    def ratio(is_evidence: Tensor) -> Tensor:
        unmarked, marked = (
            torch.bincount(labels[is_evidence & is_presumed & side], minlength=classes)
            for side in (is_unmarked, ~is_unmarked)
        )
        return unmarked / marked.clamp(min=1)

    score, similarity, typical = rows[:, 6] / of_marked(6, 0.5), rows[:, 8], of_marked(8, 0.5)
    # A mosaic is cut around marked objects, so it understates how many others there are.
    similar_ratio = ratio((similarity >= typical) & (typical > MIN_SIMILARITY) & ~is_mosaic[view])
    similar_ratio = similar_ratio * (similar_ratio > MOSTLY_UNMARKED_RATIO * (1 + box_counts / DOUBLING_BOXES))
    similarity = similarity * ((similar_ratio[labels] > 0) & is_presumed)
    is_sure = (score > SURE) | (similarity > of_marked(8, SURE_QUANTILE).maximum(POSSIBLE_SIMILARITY * typical))
    kept = (score > POSSIBLE) | (similarity > POSSIBLE_SIMILARITY * typical)
    kept &= is_unmarked & (marking[view, labels] != COMPLETE)
    found_ratio = ratio(score > EVIDENT).maximum(similar_ratio)
    return PseudoLabels(view[kept], rows[kept, 1:5], labels[kept], is_sure[kept], found_ratio)


def find_pseudo_labels(
    detector: ViTDetector,
    networks: list[DenseProposer],
    views: ViewDataset,
    indices: list[int],
    tokens: SpillBuffer,
    effort: float,
) -> PseudoLabels:
    """Search those views, whose `tokens` are given, with all the `networks`, and return what all processes found."""
    (pooler, heads, objects), rows = _teachers(detector, views, effort), []
    rarities = torch.tensor([*views.encoder.rarity.values()])

    @Graphed
    def propose(own: Tensor) -> list[Tensor]:
        decoded = [network.decode(network(own[None].float()), detector.postprocess.proposals) for network in networks]
        return [torch.cat(parts, dim=1)[0] for parts in zip(*decoded, strict=True)]

    for place, (index, features) in enumerate(views.iter_features(indices, "Looking for unmarked objects")):
        view = views.views[index]
        with torch.no_grad():
            boxes, objectness = (part.cpu() for part in propose(tokens[place]["tokens"]))
            boxes, objectness = boxes[objectness > MIN_OBJECTNESS], objectness[objectness > MIN_OBJECTNESS]
            pooled = pooler(features[None], boxes[None].to(features.device))[0]
            by_head = torch.stack([head.probabilities(head(pooled).logits) for head in heads]).cpu()
        targets, images = views.encoder(view), torch.tensor([image_id(crop.sample) for crop in view.crops])
        marked = best_match(boxes, targets.boxes, targets.labels, -1)[2]
        similarities = prototype_similarities(pooled.cpu(), marked, objects, images, views.encoder.box_counts)
        found = _candidates(boxes, objectness, by_head, similarities, targets, rarities)
        rows.append(F.pad(found, (1, 0), value=index))
    is_mosaic = torch.tensor([len(view.crops) > 1 for view in views.views])
    return choose_pseudo_labels(
        distributed.gather(torch.cat(rows)), views.completeness.marking, is_mosaic, views.encoder.box_counts
    )
