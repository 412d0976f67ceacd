"""What a preset's trainer does, and which architecture has which."""

from collections.abc import Callable
from typing import Protocol

from rarebox.config.architecture import RCNNArchitecture, ViTArchitecture
from rarebox.config.methods import Stage
from rarebox.config.model_card import ModelCard
from rarebox.data.dataset import Dataset
from rarebox.model.detector import Detector
from rarebox.training.engine.run import Run
from rarebox.training.frozen.trainer import FrozenTrainer
from rarebox.training.frozen.view_dataset import ViewDataset
from rarebox.training.rcnn.trainer import PaperTrainer
from rarebox.training.roi.criterion import ClassCounts, HeadCriterion
from rarebox.training.roi.table import RoIFeatures


class Trainer(Protocol):
    """Runs the stages of a method on one detector."""

    @property
    def views(self) -> ViewDataset | None:
        """The views of the latest RoIs, if their features are cached."""

    def train(self, stage: Stage, dataset: Dataset, counts: ClassCounts) -> HeadCriterion:
        """Run one stage on its subset of the data, and return the criterion, which holds the margins."""

    def extract_rois(self, dataset: Dataset) -> RoIFeatures:
        """Return labelled RoIs of the data as `RoIHead.embed` gives them, the same in every process."""


_TRAINERS: dict[type, Callable[..., Trainer]] = {ViTArchitecture: FrozenTrainer, RCNNArchitecture: PaperTrainer}


def trainer_for(detector: Detector, card: ModelCard, run: Run) -> Trainer:
    """Return the trainer of the card's architecture."""
    return _TRAINERS[type(card.architecture)](detector, card, run)
