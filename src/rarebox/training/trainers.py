"""What a preset's trainer must do, and which preset has which."""

from collections.abc import Collection, Sequence
from typing import Protocol

from rarebox.data.records import Dataset
from rarebox.methods import Stage
from rarebox.model.detector import Detector
from rarebox.settings import Settings
from rarebox.training.frozen import FrozenTrainer
from rarebox.training.objective import Census, HeadObjective
from rarebox.training.rcnn.trainer import PaperTrainer
from rarebox.training.regions import Survey
from rarebox.training.run import Run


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
