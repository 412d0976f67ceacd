"""Trains the box refiner to undo random shifts of the labelled boxes' sides. N: boxes. S: a crop's side in pixels."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from rarebox.config.architecture import RefinerArchitecture, ViTArchitecture
from rarebox.config.model_card import ModelCard
from rarebox.config.presets import PRESETS
from rarebox.data.dataset import Sample
from rarebox.data.images import open_image
from rarebox.data.transforms import box_crops, padded_crop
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
from rarebox.training.roi.table import balanced_subsample

DEFAULT_NETWORK = "resnet18.a1_in1k"
MAX_BOXES = 2000
# A box is kept with enough surroundings for a crop around any shifted copy, in up to so many times a crop's side.
PATCH_CONTEXT, PATCH_SIDE = 2.4, 3
JITTER = 0.02, 0.11  # the range of a box's standard deviation, in box sizes
COLOUR_JITTER, GREY = 0.2, 128
BATCH, LR = 24, 2e-3
NORM_BATCHES = 12  # from which batch norm gets its final statistics
CLASS_DECAY = 0.02
CLASS_STEPS = 20  # in `add`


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


class Patch(NamedTuple):
    """A labelled box with its surroundings. Unless it is large, it keeps the image's resolution."""

    image: Image.Image
    box: NDArray[np.float64]
    label: int

    @classmethod
    def around(cls, image: Image.Image, box: NDArray[np.float64], label: int, max_side: int) -> "Patch":
        """Cut the patch of a box out of its image."""
        margin = (box[2:] - box[:2]) * ((PATCH_CONTEXT - 1) / 2) + 2
        window = np.concatenate([box[:2] - margin, box[2:] + margin]).round().astype(int)
        size = np.minimum(extent := window[2:] - window[:2], max_side)
        patch = padded_crop(image, tuple(window.tolist())).resize(tuple(size.tolist()), reducing_gap=3)
        return cls(patch, (box - np.tile(window[:2], 2)) * np.tile(size / extent, 2), label)

    def jittered(self, spec: RefinerArchitecture, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return the crop of a randomly shifted box, perhaps mirrored, and the shifts that lead back to the box."""
        noise = rng.standard_normal(4).clip(-2.2, 2.2) * rng.uniform(*JITTER)
        rough = self.box + noise * np.tile(self.box[2:] - self.box[:2], 2)
        crop = box_crops(self.image, rough[None], spec.context, spec.crop_side)[0]
        shifts = (self.box - rough) / np.tile(rough[2:] - rough[:2], 2)
        return (crop[:, ::-1], shifts[[2, 1, 0, 3]] * [-1, 1, -1, 1]) if rng.random() < 0.5 else (crop, shifts)


def _patches(samples: Sequence[Sample], index: dict[str, int], side: int, run: Run) -> list[Patch]:
    """Return the patches of a class-balanced sample of the boxes of the classes in `index`."""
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

    def of_image(group: Tensor) -> list[Patch]:
        run.check_cancelled()
        image = open_image((sample := samples[int(group[0, 0])]).path)
        return [Patch.around(image, sample.boxes[box], label, PATCH_SIDE * side) for _, box, label in group.tolist()]

    return [patch for some in track(prefetched(of_image, groups), "Cropping boxes", len(groups)) for patch in some]


class RefinerBatch(NamedTuple):
    """The crops of one training step."""

    crops: Tensor  # (N, S, S, 3) bytes
    shifts: Tensor  # (N, 4)
    labels: Tensor  # (N,)


class RefinerCriterion(nn.Module):
    """The L1 loss of the sides under colour jitter, and weight decay on each class's own weights."""

    def __init__(self, refiner: BoxRefiner, generator: torch.Generator) -> None:
        super().__init__()
        self.refiner, self.generator = refiner, generator

    def forward(self, batch: RefinerBatch) -> dict[str, Tensor]:
        """Return the losses by name."""
        self.refiner.train(self.refiner.sides.requires_grad)  # frozen layers keep their batch norm's statistics
        noise = torch.randn(len(batch.crops), 1, 1, 5, device=batch.crops.device, generator=self.generator)
        contrast, brightness, tint = (COLOUR_JITTER * noise.clamp(-2, 2)).split([1, 1, 3], dim=-1)
        crops = (batch.crops.float() - GREY) * (1 + contrast + tint / 4) + GREY * (1 + brightness / 2)
        own = self.refiner.class_sides.index_select(1, batch.labels)
        return {
            "sides": (self.refiner.shifts(crops, batch.labels) - batch.shifts).abs().mean(),
            "class weights": CLASS_DECAY * own.square().sum(dim=(0, 2)).mean(),
        }


def _batches(
    refiner: BoxRefiner, patches: list[Patch], size: int, seeds: Iterable[int], run: Run
) -> Iterator[list[RefinerBatch]]:
    """Yield a batch for each seed. A class is drawn in proportion to the square root of its boxes."""
    labels = np.array([patch.label for patch in patches])
    chances = np.bincount(labels)[labels] ** -0.5
    for rng in map(np.random.default_rng, seeds):
        drawn = rng.choice(len(patches), size, p=chances / chances.sum())
        crops, shifts = zip(*(patches[number].jittered(refiner.spec, rng) for number in drawn), strict=True)
        columns = np.array(crops), np.array(shifts, dtype=np.float32), labels[drawn]
        yield [RefinerBatch(*(torch.from_numpy(column).to(run.device) for column in columns))]


def _fit(name: str, criterion: RefinerCriterion, patches: list[Patch], steps: int, run: Run) -> None:
    def batches(first: int) -> Iterator[list[RefinerBatch]]:
        seeds = (seed_of(run.seed, name, step, distributed.rank()) for step in range(first, steps))
        return _batches(criterion.refiner, patches, math.ceil(BATCH / distributed.world_size()), seeds, run)

    weights = [weight for weight in criterion.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(weights, betas=(0.9, 0.99), weight_decay=0, fused=True)
    fit(name, criterion, batches, [optimiser], Schedule(steps, LR, min(10, steps // 4)), run)


def train_refiner(refiner: BoxRefiner, card: ModelCard, samples: Sequence[Sample], run: Run) -> None:
    """Train all but the ResNet's stem."""
    patches = _patches(samples, {name: n for n, name in enumerate(card.classes)}, refiner.spec.crop_side, run)
    steps = max(1, round(PRESETS[card.settings["preset"]].refiner_steps * card.settings["effort"]))
    refiner.requires_grad_(True).stem.requires_grad_(False)
    _fit("refiner", criterion := RefinerCriterion(refiner, run.generator), patches, steps, run)
    # Checkpoints hold no running statistics, and each process has its own, so they are measured anew.
    run.generator.manual_seed(run.seed)
    update_bn(_batches(refiner, patches, BATCH, range(min(steps, NORM_BATCHES)), run), criterion)
    refiner.requires_grad_(False).eval()


def tune_refiner(
    refiner: BoxRefiner, card: ModelCard, samples: Sequence[Sample], names: Collection[str], run: Run
) -> None:
    """Train only the named classes' own weights, which leaves every other class's boxes as they are."""
    known = refiner.class_sides.shape[1]
    refiner.select_classes([index if index < known else -1 for index in range(len(card.classes))])
    if names:
        patches = _patches(samples, {name: card.classes.index(name) for name in names}, refiner.spec.crop_side, run)
        refiner.requires_grad_(False).class_sides.requires_grad_(True)
        _fit("refiner classes", RefinerCriterion(refiner, run.generator), patches, CLASS_STEPS, run)
        refiner.requires_grad_(False)
