"""Ranks likely mistakes in labels: wrong classes, missing boxes and loose boxes. G: boxes. C: the model's classes.

A model may have learned a wrong class by heart from these very labels. So each box's class is also predicted by ridge
regression, leaving out the box's own image. On an image that the model has trained on, that alone counts.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rarebox.config.model_card import DIGEST_LENGTH, ModelCard
from rarebox.config.presets import PRESETS
from rarebox.data.dataset import Dataset
from rarebox.data.statistics import Finding
from rarebox.model.box_ops import pairwise_iou
from rarebox.model.detector import Detector
from rarebox.model.device import choose_device, default_torch_state
from rarebox.model.serialization import load_detector
from rarebox.progress import track
from rarebox.training.augment.plan import ViewBudget, ViewPlanner
from rarebox.training.augment.views import TargetEncoder, Targets, View, image_id
from rarebox.training.frozen.feature_cache import DiskFeatureCache
from rarebox.training.roi.table import FAR_IOA, FAR_IOU, largest_ioa

LOOSE_IOU = 0.55
RIDGE, TEMPERATURE = 5.0, 0.2
BALANCE = 0.75  # of the classes' weights: 0 weighs every box alike, and 1 every class
MIN_MARGIN = 1 / 3  # of a wrong class: the other is twice as likely
DOUBTFUL_BOXES = 2  # a class with so few other boxes is so poorly known that findings against it count half
# A missing or loose box is only as sure as one detection, so those rank below a class that is clearly wrong.
MISSING_WEIGHT, LOOSE_WEIGHT = 0.5, 0.5


class _Boxes(NamedTuple):
    embeddings: Tensor  # (G, D)
    labels: Tensor  # (G,)
    scores: Tensor  # (G, C) of the model's detections on each box
    images: Tensor  # (G,) the `image_id`
    was_seen: Tensor  # (G,) whether the model has trained on the image


def held_out_probabilities(embeddings: Tensor, labels: Tensor, images: Tensor, classes: int) -> Tensor:
    """Return (G, C) probabilities, each row's from a regression that leaves out that row's image."""
    x = F.pad(F.normalize(embeddings - embeddings.mean(dim=0)), (0, 1), value=1.0)
    members = F.one_hot(labels, classes).float()
    counts, outputs = members.sum(dim=0), torch.zeros_like(members)
    weighted = x.T * (counts[labels] / counts[counts > 0].mean()) ** -BALANCE
    gram, moments = weighted @ x + RIDGE * torch.eye(len(weighted)), weighted @ members
    for own in images.argsort().split(images.unique(return_counts=True)[1].tolist()):
        solution = torch.linalg.solve(gram - weighted[:, own] @ x[own], moments - weighted[:, own] @ members[own])
        # A class that only this image has cannot be judged, so its own boxes pass.
        outputs[own] = torch.where(counts > members[own].sum(dim=0), x[own] @ solution, 2 * members[own] - 1)
    return (outputs / TEMPERATURE).softmax(dim=1)


def _on_image(box: Tensor, view: View) -> list[float]:
    x0, y0, x1, y1 = view.crops[0].window
    placed = box.numpy() / np.tile(view.size_wh, 2) * np.tile([x1 - x0, y1 - y0], 2) + [x0, y0, x0, y0]
    return placed.round(1).tolist()


def _box_findings(view: View, targets: Targets, found: tuple[Tensor, ...], card: ModelCard) -> Iterator[Finding]:
    """Yield the confident detections that have no box, or that fit the box of their class badly."""
    sample, (boxes, scores, classes) = view.crops[0].sample, found
    everything = torch.cat([targets.boxes, targets.ignored, targets.rejected])
    is_tile = view.crops[0].window != (0, 0, *sample.size_wh)
    kept = scores >= torch.tensor([card.thresholds[name] for name in card.classes])[classes].clamp(min=1e-3)
    for box, score, index in zip(boxes[kept], scores[kept].tolist(), classes[kept].tolist(), strict=True):
        name, overlaps = card.classes[index], F.pad(pairwise_iou(box[None], everything)[0], (0, 1))
        nearest, iou = int(overlaps.argmax()), float(overlaps.max())
        if is_tile and (name in card.untiled or box.min() < 2 or (box[2:] > torch.tensor(view.size_wh) - 2).any()):
            continue
        if iou < FAR_IOU and largest_ioa(box[None], everything) < FAR_IOA and name in sample.labelled:
            yield Finding(
                "missing-box", str(sample.path), None, None, name, _on_image(box, view), MISSING_WEIGHT * score
            )
        elif FAR_IOU <= iou < LOOSE_IOU and nearest < len(targets.labels) and targets.labels[nearest] == index:
            given = targets.boxes[nearest]
            if pairwise_iou(given[None], boxes[kept]).max() < LOOSE_IOU:
                given_box, better = _on_image(given, view), _on_image(box, view)
                yield Finding(
                    "loose-box", str(sample.path), name, given_box, name, better, LOOSE_WEIGHT * score * (1 - iou)
                )


def _features(detector: Detector, card: ModelCard, views: list[View]) -> Iterator:
    if PRESETS[card.settings["preset"]].frozen:
        return (one[None].float() for one in DiskFeatureCache(detector.backbone, detector.device).read(views))
    return (detector.backbone(torch.from_numpy(view.render())[None].to(detector.device)) for view in views)


@default_torch_state()
@torch.no_grad()
def audit_labels(model: Path, dataset: Dataset) -> list[Finding]:
    """Return the likely mistakes in the boxes of the model's classes, most likely first."""
    card, detector = load_detector(model)
    detector, encoder, seen = detector.to(choose_device()), TargetEncoder(card.counts), set(card.image_digests)
    planner = ViewPlanner(
        card.working_size, card.settings["tile"] or None, dict.fromkeys(card.classes, 1.0), card.untiled
    )
    views = [group[0] for group in planner.views(dataset, ViewBudget(0, 1, 0, 0))]
    findings: list[Finding] = []
    parts, places = [], []
    for features, view in zip(
        track(_features(detector, card, views), "Checking labels", len(views)), views, strict=True
    ):
        sample, targets = view.crops[0].sample, encoder(view)
        boxes, scores, classes = found = tuple(part[0].cpu() for part in detector.detect(features, view.size_wh[::-1]))
        findings += _box_findings(view, targets, found, card)
        if count := len(targets.labels):
            embeddings = detector.head.embed(
                detector.pooler(features, targets.boxes[None].to(detector.device))[0]
            ).cpu()
            on_box = scores * (pairwise_iou(targets.boxes, boxes) > LOOSE_IOU)
            by_class = torch.zeros(count, len(card.classes)).scatter_reduce(
                1, classes.expand(count, -1), on_box, "amax"
            )
            origin = (
                torch.full((count,), value)
                for value in (image_id(sample), (sample.digest or "")[:DIGEST_LENGTH] in seen)
            )
            parts.append(_Boxes(embeddings, targets.labels, by_class, *origin))
            places += [(str(sample.path), _on_image(box, view)) for box in targets.boxes]
    if parts:
        given = _Boxes(*map(torch.cat, zip(*parts, strict=True)))
        probabilities = held_out_probabilities(given.embeddings, given.labels, given.images, len(card.classes))
        by_model = given.scores / given.scores.sum(dim=1, keepdim=True).clamp(min=0.3)
        probabilities = torch.where(given.was_seen[:, None], probabilities, (probabilities + by_model) / 2)
        (best, likelier), own = probabilities.max(dim=1), probabilities.gather(1, given.labels[:, None])[:, 0]
        others = torch.bincount(given.labels)[given.labels] - 1
        margins = (best - own) / (best + own) * others / (others + DOUBTFUL_BOXES)
        for row in (margins > MIN_MARGIN).nonzero()[:, 0].tolist():
            (path, box), names = places[row], [card.classes[labels[row]] for labels in (given.labels, likelier)]
            findings.append(Finding("wrong-class", path, names[0], box, names[1], box, float(margins[row])))
    # Tiles overlap, so one box may be in several.
    distinct = {(f.kind, f.image, str(f.box or f.suggested_box)): f for f in sorted(findings, key=lambda f: f.score)}
    return sorted(distinct.values(), key=lambda finding: -finding.score)
