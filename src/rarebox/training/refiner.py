"""Trains the box refiner to undo random shifts of the labelled boxes' sides. N: boxes. S: a crop's side in pixels."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor, nn
from torchvision.ops import roi_align

from rarebox.config.architecture import ViTArchitecture
from rarebox.config.model_card import ModelCard
from rarebox.config.presets import PRESETS
from rarebox.data.dataset import Sample
from rarebox.data.images import open_image
from rarebox.data.transforms import box_crops
from rarebox.model.box_ops import box_wh
from rarebox.model.build import build_refiner
from rarebox.model.detector import Detector
from rarebox.model.device import seeded_init
from rarebox.model.pretrained import describe_backbone, weights_path
from rarebox.model.refiner import BoxRefiner
from rarebox.prefetch import prefetched
from rarebox.progress import track
from rarebox.training.engine import distributed
from rarebox.training.engine.loop import Schedule, fit
from rarebox.training.engine.run import Run, seed_of
from rarebox.training.frozen.train_proposer import optimisers_for
from rarebox.training.roi.table import balanced_subsample

DEFAULT_NETWORK = "resnet18.a1_in1k"
MAX_BOXES = 3000
STORED_CONTEXT = 2.4  # of a box's sides: enough for a crop around any shifted copy of it
JITTER = 0.02, 0.11  # the range of a box's standard deviation, in box sizes
COLOUR_JITTER, GREY = 0.2, 128
BATCH, LR = 24, 2e-3
FROZEN = 1
FLIPS = 1
BALANCE = 0.5
CLASS_DECAY = 0.02
CLASS_STEPS = 40  # in `add`


def init_refiner(card: ModelCard, detector: Detector) -> ModelCard:
    """Give a new detector the untrained refiner that its settings ask for, and return the card that says so."""
    settings, spec = card.resolved_settings, PRESETS[card.settings["preset"]].refiner
    if spec is None or settings.refiner == "none":
        return card
    assert isinstance(card.architecture, ViTArchitecture)
    description = describe_backbone(DEFAULT_NETWORK if settings.refiner == "auto" else settings.refiner)
    # Whoever gives a folder as the backbone may have no network, and then gets a refiner without pretrained weights.
    is_offline = settings.refiner == "auto" and Path(settings.backbone).is_dir()
    spec = msgspec.structs.replace(spec, network=description["architecture"])
    weights = None if is_offline else weights_path(description["name"])
    with seeded_init(settings.seed):
        detector.refiner = build_refiner(spec, len(card.classes), description, weights)
    return replace(card, architecture=msgspec.structs.replace(card.architecture, refiner=spec))


class Crops(NamedTuple):
    """Labelled boxes, each in the middle of its own crop."""

    pixels: Tensor  # (N, 2S, 2S, 3) bytes
    labels: Tensor  # (N,)


def _stored_crops(samples: Sequence[Sample], index: dict[str, int], side: int, run: Run) -> Crops:
    """Crop a class-balanced sample of the boxes of the classes in `index`."""
    places = torch.tensor(
        [
            (number, box, index[name])
            for number, sample in enumerate(samples)
            for box, name in enumerate(sample.labels)
            if name in index and not sample.ignored[box]
        ]
    ).view(-1, 3)
    places = places[balanced_subsample(places[:, 2], MAX_BOXES, torch.Generator().manual_seed(0))]
    groups = places.split(places[:, 0].unique(return_counts=True)[1].tolist())

    def cropped(group: Tensor) -> Tensor:
        run.check_cancelled()
        sample = samples[group[0, 0]]
        boxes = sample.boxes[group[:, 1].tolist()]
        return torch.from_numpy(box_crops(open_image(sample.path), boxes, STORED_CONTEXT, 2 * side))

    crops = list(track(prefetched(cropped, groups), "Cropping boxes", len(groups)))
    return Crops(torch.cat(crops).to(run.device), places[:, 2].to(run.device))


def _jittered(refiner: BoxRefiner, pixels: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return the refiner's input for randomly mirrored, shifted and recoloured boxes, and the shifts that undo it."""
    count, stored, device = len(pixels), pixels.shape[1], pixels.device
    chance = torch.rand(4, count, 1, 1, 1, device=device, generator=generator)
    noise = torch.randn(9, count, device=device, generator=generator).clamp(-2.2, 2.2).T
    pixels = torch.where(chance[0] < 0.5, pixels.flip(2), pixels)
    if FLIPS > 1:
        pixels = torch.where(chance[2] < 0.5, pixels.flip(1), pixels)
        pixels = torch.where(chance[3] < 0.5, pixels.transpose(1, 2), pixels)
    side = stored / STORED_CONTEXT
    truth = (stored - side) / 2 + side * (torch.arange(4, device=device) // 2)
    boxes = truth + side * noise[:, :4] * (JITTER[0] + (JITTER[1] - JITTER[0]) * chance[1].view(-1, 1))
    margins = box_wh(boxes) * ((refiner.spec.context - 1) / 2)
    rois = torch.column_stack([torch.arange(count, device=device), boxes[:, :2] - margins, boxes[:, 2:] + margins])
    planes = pixels.permute(0, 3, 1, 2).contiguous().float()
    crops = (
        roi_align(planes, rois, refiner.spec.crop_side, sampling_ratio=1, aligned=True).permute(0, 2, 3, 1).contiguous()
    )
    contrast, brightness, tint = (COLOUR_JITTER * noise[:, None, None, 4:]).split([1, 1, 3], dim=-1)
    crops = (crops - GREY) * (1 + contrast + tint / 4) + GREY * (1 + brightness / 2)
    return crops, (truth - boxes) / box_wh(boxes).repeat(1, 2)


class RefinerCriterion(nn.Module):
    """The L1 loss of the sides, and weight decay on each class's own weights."""

    def __init__(self, refiner: BoxRefiner, generator: torch.Generator) -> None:
        super().__init__()
        self.refiner, self.generator = refiner, generator

    def forward(self, batch: Crops) -> dict[str, Tensor]:
        """Return the losses by name."""
        crops, shifts = _jittered(self.refiner, batch.pixels, self.generator)
        own = self.refiner.class_sides.index_select(1, batch.labels)
        return {
            "sides": (self.refiner(crops, batch.labels) - shifts).abs().mean(),
            "class weights": CLASS_DECAY * own.square().sum(dim=(0, 2)).mean(),
        }


def _fit(name: str, refiner: BoxRefiner, crops: Crops, steps: int, run: Run) -> None:
    labels, size = crops.labels.cpu(), math.ceil(BATCH / distributed.world_size())
    generator = torch.Generator().manual_seed(seed_of(run.seed, name, distributed.rank()))
    rows = torch.multinomial(torch.bincount(labels)[labels] ** -BALANCE, steps * size, True, generator=generator)

    def batches(first: int) -> Iterator[list[Crops]]:
        return ([Crops(crops.pixels[some], crops.labels[some])] for some in rows.to(run.device).split(size)[first:])

    schedule = Schedule(steps, LR, min(10, steps // 4))
    fit(name, RefinerCriterion(refiner, run.generator), batches, optimisers_for(refiner, LR), schedule, run)
    refiner.requires_grad_(False)


def train_refiner(refiner: BoxRefiner, card: ModelCard, samples: Sequence[Sample], run: Run) -> None:
    """Train all but the ResNet's stem."""
    crops = _stored_crops(samples, {name: n for n, name in enumerate(card.classes)}, refiner.spec.crop_side, run)
    for layers in [refiner.requires_grad_(True).resnet.stem, *refiner.resnet.stages][:FROZEN]:
        layers.requires_grad_(False)
    steps = PRESETS[card.settings["preset"]].refiner_steps * card.settings["effort"]
    _fit("refiner", refiner, crops, max(1, round(steps)), run)


def tune_refiner(
    refiner: BoxRefiner, card: ModelCard, samples: Sequence[Sample], names: Collection[str], run: Run
) -> None:
    """Train only the named classes' own weights, which leaves every other class's boxes as they are."""
    known = refiner.class_sides.shape[1]
    refiner.select_classes([index if index < known else -1 for index in range(len(card.classes))])
    if names:
        crops = _stored_crops(samples, {name: card.classes.index(name) for name in names}, refiner.spec.crop_side, run)
        refiner.requires_grad_(False).class_sides.requires_grad_(True)
        _fit("refiner classes", refiner, crops, CLASS_STEPS, run)
