"""The paper's schedule: SGD on whole images, for every stage of every method."""

import torch
from torch import nn

from rarebox.config.methods import Stage, repeat_threshold_of
from rarebox.config.model_card import ModelCard
from rarebox.config.settings import ResolvedSettings
from rarebox.data.dataset import Dataset
from rarebox.data.sampling import repeat_factors
from rarebox.model.build import FasterRCNN
from rarebox.training.augment.views import TargetEncoder
from rarebox.training.engine import distributed
from rarebox.training.engine.loop import Schedule, fit
from rarebox.training.engine.run import Run, seed_of
from rarebox.training.rcnn.batches import Batches, training_sizes
from rarebox.training.rcnn.criterion import DetectorCriterion
from rarebox.training.rcnn.extract_rois import extract_rois
from rarebox.training.rcnn.mpsr import pyramid_sides
from rarebox.training.roi.criterion import ClassCounts, HeadCriterion
from rarebox.training.roi.table import RoIFeatures

MOMENTUM, WEIGHT_DECAY = 0.9, 1e-4
HOST_BYTES = 4e9  # for the activations of a micro-batch, where the device has no memory of its own
PYRAMID_ACTIVATIONS = 300  # a pixel
BYTES_BESIDE_MAPS = 2e8  # an image: its regions and its tables of overlaps


def schedule_of(settings: ResolvedSettings, stage: Stage) -> Schedule:
    """Return a stage's step-decay schedule, scaled by the effort."""
    length = settings.effort * stage.length
    steps, warmup_steps = max(1, round(settings.base_steps() * length)), round(settings.warmup_steps * length)
    return Schedule(steps, settings.rate * stage.rate, warmup_steps, settings.rate_drops)


def optimiser_of(criterion: nn.Module) -> torch.optim.SGD:
    """Return SGD with momentum for the parameters that learn."""
    learning = [weight for weight in criterion.parameters() if weight.requires_grad]
    return torch.optim.SGD(learning, momentum=MOMENTUM, weight_decay=WEIGHT_DECAY, fused=True)


def micro_batch_size(detector: FasterRCNN, pixels: int) -> int:
    """Return how many images of that many pixels go through the network at once.

    It goes by the device's whole memory, not by what is free, so that a resumed run adds up the same micro-batches.
    """
    device = detector.device
    budget = torch.cuda.get_device_properties(device).total_memory / 2 if device.type == "cuda" else HOST_BYTES
    values = pixels * (detector.backbone.resnet.activations_per_pixel() + PYRAMID_ACTIVATIONS)
    return max(1, int(budget / (4 * values + BYTES_BESIDE_MAPS)))


class PaperTrainer:
    """The `Trainer` of Faster R-CNN, which learns end to end."""

    views = None

    def __init__(self, detector: FasterRCNN, card: ModelCard, run: Run) -> None:
        self.detector, self.settings, self.size, self.run = detector, card.resolved_settings, card.working_size, run
        self.encoder = TargetEncoder(card.counts)

    def batches(self, stage: Stage, dataset: Dataset) -> Batches:
        """Return the stage's data loader."""
        settings, labels = self.settings, [sample.labels for sample in dataset.samples]
        sizes = training_sizes(settings.image_size, settings.short_sides)
        short_side = sizes[-1].short_side or settings.image_size
        sides = pyramid_sides(short_side) if stage.object_pyramids else []
        pixels = settings.image_size * short_side + sum(side**2 for side in sides)
        return Batches(
            dataset.samples,
            repeat_factors(labels, repeat_threshold_of(settings, stage, labels)),
            sizes,
            max(settings.batch_size, distributed.world_size()),
            micro_batch_size(self.detector, pixels),
            sides,
            self.encoder,
            seed_of(self.run.seed, stage.name),
        )

    def train(self, stage: Stage, dataset: Dataset, counts: ClassCounts) -> HeadCriterion:
        """Run one stage."""
        criterion = DetectorCriterion(self.detector, stage, counts, self.settings.regions_per_image, self.run.generator)
        batches, schedule = self.batches(stage, dataset), schedule_of(self.settings, stage)
        fit(stage.name, criterion, batches.from_step, [optimiser_of(criterion)], schedule, self.run)
        return criterion.head_criterion

    def extract_rois(self, dataset: Dataset) -> RoIFeatures:
        """Return the RoI embeddings of a sample of the images."""
        seed = seed_of(self.settings.seed, "regions", distributed.rank())
        return extract_rois(self.detector, dataset, self.encoder, self.size, seed)
