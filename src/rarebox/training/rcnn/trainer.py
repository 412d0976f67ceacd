"""The paper's schedule: SGD on whole images, for every stage of every method."""

from collections.abc import Collection, Sequence

import torch
from torch import nn

from rarebox.config.methods import Stage, repeat_threshold_of
from rarebox.config.settings import Settings
from rarebox.data.dataset import Dataset
from rarebox.data.sampling import repeat_factors
from rarebox.model.build import working_size
from rarebox.model.detector import Detector
from rarebox.training.augment.views import TargetEncoder
from rarebox.training.engine import distributed
from rarebox.training.engine.loop import Schedule, fit, seed_of
from rarebox.training.engine.run_dir import RunDir
from rarebox.training.rcnn.batches import Batches, training_sizes
from rarebox.training.rcnn.criterion import DetectorCriterion
from rarebox.training.rcnn.mpsr import pyramid_sides
from rarebox.training.rcnn.summarise import extract_rois
from rarebox.training.roi.criterion import ClassCounts, HeadCriterion
from rarebox.training.roi.table import RoIFeatures

MOMENTUM, DECAY = 0.9, 1e-4
HOST_BYTES = 4e9  # for the activations of a part, where the device has no memory of its own
PYRAMID_ACTIVATIONS = 300  # a pixel
BYTES_BESIDE_MAPS = 2e8  # an image: its regions and its tables of overlaps


def schedule_of(settings: Settings, stage: Stage) -> Schedule:
    assert settings.steps is not None and settings.rate is not None
    length = settings.effort * stage.length
    steps, warmup_steps = max(1, round(settings.steps * length)), round(settings.warmup_steps * length)
    return Schedule(steps, settings.rate * stage.rate, warmup_steps, settings.rate_drops)


def optimiser_of(objective: nn.Module) -> torch.optim.SGD:
    learning = [weight for weight in objective.parameters() if weight.requires_grad]
    return torch.optim.SGD(learning, momentum=MOMENTUM, weight_decay=DECAY, fused=True)


def micro_batch_size(detector: Detector, pixels: int) -> int:
    """Return how many images of that many pixels go through the network at once.

    It goes by the device's whole memory and never by what is free, so that a resumed run adds up the same parts.
    """
    device = detector.head.box.weight.device
    budget = torch.cuda.get_device_properties(device).total_memory / 2 if device.type == "cuda" else HOST_BYTES
    values = pixels * (detector.backbone.resnet.activations_per_pixel() + PYRAMID_ACTIVATIONS)
    return max(1, int(budget / (4 * values + BYTES_BESIDE_MAPS)))


class PaperTrainer:
    background_share = 7_000 / 41_084  # the authors' pseudo-count, against the base boxes of VOC's first split

    def __init__(
        self, detector: Detector, settings: Settings, classes: Sequence[str], novel: Collection[str], run: RunDir
    ) -> None:
        self.detector, self.settings, self.run = detector, settings, run
        self.labeller = TargetEncoder(classes, novel)

    def batches(self, stage: Stage, dataset: Dataset) -> Batches:
        settings, labels = self.settings, [sample.labels for sample in dataset.samples]
        assert settings.image_size is not None and settings.batch_size is not None
        sizes = training_sizes(settings.image_size, settings.short_sides)
        largest = sizes[-1]
        assert largest.short_side is not None
        sides = pyramid_sides(largest.short_side) if stage.object_pyramids else []
        pixels = largest.long_side * largest.short_side + sum(side**2 for side in sides)
        return Batches(
            dataset.samples,
            repeat_factors(labels, repeat_threshold_of(settings, stage, labels)),
            sizes,
            max(settings.batch_size, distributed.world_size()),
            micro_batch_size(self.detector, pixels),
            sides,
            self.labeller,
            seed_of(self.run.seed, stage.name),
        )

    def train(self, stage: Stage, dataset: Dataset, counts: ClassCounts) -> HeadCriterion:
        objective = DetectorCriterion(self.detector, stage, counts, self.settings.regions_per_image)
        batches, schedule = self.batches(stage, dataset), schedule_of(self.settings, stage)
        fit(stage.name, objective, batches.from_step, [optimiser_of(objective)], schedule, self.run)
        return objective.of_head

    def survey(self, dataset: Dataset) -> RoIFeatures:
        size, seed = (
            working_size(self.settings, self.detector),
            seed_of(self.settings.seed, "regions", distributed.rank()),
        )
        return extract_rois(self.detector, dataset, self.labeller, size, seed)
