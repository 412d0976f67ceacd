"""What a preset's trainer must do, and which preset has which."""

from collections.abc import Collection, Sequence
from typing import Protocol

from rarebox.config.methods import Stage
from rarebox.config.settings import Settings
from rarebox.data.dataset import Dataset
from rarebox.model.detector import Detector
from rarebox.training.engine.run_dir import Run
from rarebox.training.frozen.trainer import FrozenTrainer
from rarebox.training.rcnn.trainer import PaperTrainer
from rarebox.training.roi.criterion import Census, HeadObjective
from rarebox.training.roi.table import Survey


class Trainer(Protocol):
    background_share: float  # background's usual pseudo-count, as a share of the boxes

    def train(self, stage: Stage, dataset: Dataset, census: Census) -> HeadObjective:
        """Run one stage on that part of the data."""

    def survey(self, dataset: Dataset) -> Survey:
        """Return regions of the data as `RegionHead.describe` gives them, the same in every process."""


def trainer_for(
    detector: Detector, settings: Settings, classes: Sequence[str], novel: Collection[str], run: Run
) -> Trainer:
    trainer = PaperTrainer if settings.preset == "paper" else FrozenTrainer
    return trainer(detector, settings, classes, novel, run)
