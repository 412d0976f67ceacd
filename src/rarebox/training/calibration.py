"""Runs a new model on its own training boxes, to set the thresholds and to notice a class that it cannot find."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from rarebox.config.model_card import ClassCheck, ModelCard
from rarebox.config.presets import PRESETS
from rarebox.data.dataset import Dataset
from rarebox.data.sampling import rarity
from rarebox.model.box_ops import box_wh, pairwise_iou
from rarebox.model.detector import Detector
from rarebox.model.nms import PaddedDetections
from rarebox.progress import track
from rarebox.training.augment.plan import ViewBudget, ViewPlanner
from rarebox.training.augment.views import TargetEncoder, View
from rarebox.training.estimates import Estimate
from rarebox.training.frozen.view_dataset import ViewDataset
from rarebox.training.roi.table import OBJECT_IOU

COMMON_THRESHOLD, RARE_THRESHOLD = 0.4, 0.45
ONE_BOX_THRESHOLD = 0.21  # and in step with the square root of the boxes: a class of one or two scores its others low
USUAL_SCORE = 0.62  # that a class can expect on unseen objects if its default threshold is to stay as it is
# A class's own figures are shrunk towards these, by as much as that many boxes weigh.
PRIOR_RATIO, PRIOR_BOXES = 0.5, 10
# The more of a class is unmarked beyond this fraction, the lower it scores the objects unlike its marked ones.
HARMLESS_UNMARKED, UNMARKED_SLOPE = 0.3, 2.0
MIN_THRESHOLD = 0.1
BOXES_CHECKED = 30  # of each class
MIN_BOXES_ESTIMATED = 20  # the cross-validated AP50 of five boxes can be wrong by 70 points


def default_threshold(boxes: int, preset: str) -> float:
    """Return the score threshold that suits a well-learned class with that many boxes."""
    usual = min(
        COMMON_THRESHOLD + rarity(boxes) * (RARE_THRESHOLD - COMMON_THRESHOLD), ONE_BOX_THRESHOLD * max(boxes, 1) ** 0.5
    )
    return PRESETS[preset].threshold or round(usual, 2)


def calibrated_threshold(
    default: float, boxes: int, score: float, held_out_ratio: float | None, unmarked: float
) -> float:
    """Scale a default threshold by the score that the class can expect on unseen objects. See `ClassCheck`."""
    weight = boxes / (boxes + PRIOR_BOXES)
    ratio = PRIOR_RATIO if held_out_ratio is None else PRIOR_RATIO + weight * (held_out_ratio - PRIOR_RATIO)
    # The root, because the cross-validated heads had only half of the boxes.
    expected = score * ratio**0.5 * (1 - UNMARKED_SLOPE * weight * max(0.0, unmarked - HARMLESS_UNMARKED))
    return round(max(MIN_THRESHOLD, default * expected / USUAL_SCORE), 2)


def _views_to_check(views: Sequence[View], encoder: TargetEncoder, wanted: Collection[int]) -> list[View]:
    """Return unaugmented views, enough to show BOXES_CHECKED boxes of each wanted class."""
    seen: Counter[int] = Counter()
    windows, chosen = set(), []
    for view in views:
        crop = view.crops[0]
        if len(view.crops) == 1 and not crop.colour and (crop.sample.path, crop.window) not in windows:
            windows.add((crop.sample.path, crop.window))
            labels = encoder(view).labels.tolist()
            if any(label in wanted and seen[label] < BOXES_CHECKED for label in labels):
                seen.update(labels)
                chosen.append(view)
    return chosen


@torch.no_grad()
def _detect(detector: Detector, chosen: list[View], views: ViewDataset | None) -> Iterator[PaddedDetections]:
    if views is None:
        return (detector(torch.from_numpy(view.render())[None].to(detector.device)) for view in chosen)
    features = views.features.read(chosen)
    return (detector.detect(f[None].float(), view.size_wh[::-1]) for f, view in zip(features, chosen, strict=True))


@torch.no_grad()
def _own_boxes(
    detector: Detector, card: ModelCard, dataset: Dataset, views: ViewDataset | None, names: Collection[str]
) -> Tensor:
    """Return a row for each checked box: its class, its side in pixels, its score, and the best class on it or -1."""
    encoder, rows = TargetEncoder(card.counts), [torch.zeros(0, 4)]
    planner = ViewPlanner(card.working_size, None, encoder.rarity)
    every = views.views if views else [group[0] for group in planner.views(dataset, ViewBudget(0, 1, 0, 0))]
    samples = set(dataset.samples)  # which leaves out the exemplars
    chosen = _views_to_check(
        [v for v in every if v.crops[0].sample in samples], encoder, {encoder.class_index[name] for name in names}
    )
    for found, view in zip(
        track(_detect(detector.eval(), chosen, views), "Checking each class", len(chosen)), chosen, strict=True
    ):
        (boxes, scores, classes), targets = (part[0].cpu() for part in found), encoder(view)
        on_box = scores * (pairwise_iou(targets.boxes, boxes) >= OBJECT_IOU)
        own, (best, which) = (on_box * (targets.labels[:, None] == classes)).amax(dim=1), on_box.max(dim=1)
        winner = torch.where(best > MIN_THRESHOLD, classes[which], -1)
        rows.append(torch.stack([targets.labels, box_wh(targets.boxes).prod(dim=1).sqrt(), own, winner], dim=1))
    return torch.cat(rows)


def calibrated(
    card: ModelCard,
    detector: Detector,
    dataset: Dataset,
    views: ViewDataset | None,
    names: Collection[str],
    estimates: Mapping[int, Estimate],
    before: ModelCard | None = None,
) -> ModelCard:
    """Return the card with a threshold and a `ClassCheck` for each of the named classes.

    `views` are those that a frozen preset trained on. A threshold of `before` that --val or the user chose stays.
    """
    rows, thresholds, checks = (
        _own_boxes(detector, card, dataset, views, names),
        dict(card.thresholds),
        dict(card.checks),
    )
    preset = card.settings["preset"]
    for name in names:
        index = card.classes.index(name)
        _, sides, scores, winners = rows[rows[:, 0] == index].T
        usual, estimate = default_threshold(card.counts[name], preset), estimates.get(index)
        typical = round(float(scores.quantile(0.6)), 3) if len(scores) else 0.0
        ratio = (
            round(estimate.held_out_ratio, 3) if estimate else checks[name].held_out_ratio if name in checks else None
        )
        unmarked = views.completeness.unmarked_fraction(index) if views else 0.0
        if len(scores) and not PRESETS[preset].threshold:
            is_unchanged = before is not None and index < card.trained_classes  # `add` leaves the trained head alone
            usual = calibrated_threshold(usual, card.counts[name], typical, ratio, 0.0 if is_unchanged else unmarked)
        if before is None or name not in before.classes or before.thresholds[name] == _automatic(before, name):
            thresholds[name] = usual
        rivals = [card.classes[int(winner)] for winner in winners if winner >= 0 and winner != index]
        checks[name] = ClassCheck(
            boxes=len(scores),
            found=int((scores >= thresholds[name]).sum()),
            threshold=usual,
            side=round(float(sides.median()), 1) if len(sides) else 0.0,
            taken_for=Counter(rivals).most_common(1)[0][0] if 2 * len(rivals) > len(scores) else None,
            unmarked=unmarked,
            score=typical,
            estimated_ap50=estimate.ap50 if estimate and card.counts[name] >= MIN_BOXES_ESTIMATED else None,
            held_out_ratio=ratio,
            confused_with=card.classes[estimate.confused_with]
            if estimate and estimate.confused_with is not None
            else None,
        )
    return replace(card, thresholds={name: thresholds[name] for name in card.classes}, checks=checks)


def _automatic(card: ModelCard, name: str) -> float:
    return (
        card.checks[name].threshold
        if name in card.checks
        else default_threshold(card.counts[name], card.settings["preset"])
    )
