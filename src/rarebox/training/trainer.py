"""What a preset's trainer must do, and which preset has which."""

from collections.abc import Collection, Sequence
from typing import Protocol

from rarebox.config.methods import Stage
from rarebox.config.settings import Settings
from rarebox.data.dataset import Dataset
from rarebox.model.detector import Detector
from rarebox.training.engine.run_dir import RunDir
from rarebox.training.frozen.trainer import FrozenTrainer
from rarebox.training.rcnn.trainer import PaperTrainer
from rarebox.training.roi.criterion import ClassCounts, HeadCriterion
from rarebox.training.roi.table import RoIFeatures


class Trainer(Protocol):
    background_share: float  # background's usual pseudo-count, as a share of the boxes

    def train(self, stage: Stage, dataset: Dataset, counts: ClassCounts) -> HeadCriterion:
        """Run one stage on that part of the data."""

    def survey(self, dataset: Dataset) -> RoIFeatures:
        """Return regions of the data as `RoIHead.describe` gives them, the same in every process."""


def trainer_for(
    detector: Detector, settings: Settings, classes: Sequence[str], novel: Collection[str], run: RunDir
) -> Trainer:
    trainer = PaperTrainer if settings.preset == "paper" else FrozenTrainer
    return trainer(detector, settings, classes, novel, run)
