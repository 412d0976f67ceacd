"""What a model says of itself: `model.json`, which can be read without torch."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rarebox.data.dataset import NOVEL_MAX_BOXES, Dataset
from rarebox.data.transforms import ResizeSpec
from rarebox.errors import RareboxError
from rarebox.files.parsing import read_json

FORMAT = 1
CARD_FILE = "model.json"
LOG_FILE = "log.jsonl"
GEOMETRY_FILE = "geometry.json"
UNFINISHED = "unfinished"  # the folder of a run's checkpoints
DIGEST_LENGTH = 16


@dataclass(frozen=True)
class ModelCard:
    classes: list[str]
    counts: dict[str, int]  # training boxes by class
    thresholds: dict[str, float]  # the score from which `predict` reports a class
    settings: dict[str, Any]
    backbone: dict[str, Any]  # name, licence and preprocessing
    size: dict[str, Any] = field(default_factory=dict)  # the fields of WorkingSize
    added: list[str] = field(default_factory=list)  # the classes to which `add` gave boxes
    nearest: dict[str, str | None] = field(default_factory=dict)  # the earlier class most like each of those
    trained_classes: int = 0  # how many of the classes, from the first, `train` knew
    run: dict[str, Any] = field(default_factory=dict)  # what was asked for, to recognise the same command again
    checksums: dict[str, int] = field(default_factory=dict)  # of each tensor file, and of the classes' order
    image_digests: list[str] = field(default_factory=list)  # of the training images, to notice them in test data
    format: int = FORMAT

    @property
    def novel(self) -> list[str]:
        return [name for name in self.classes if self.counts[name] <= NOVEL_MAX_BOXES]

    @property
    def working_size(self) -> ResizeSpec:
        return ResizeSpec(**self.size)

    @property
    def digest(self) -> str:
        """Differs between any two models that could detect differently."""
        return hashlib.sha256(self.to_json().encode()).hexdigest()

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1)


def digests_of(dataset: Dataset) -> list[str]:
    return sorted({sample.digest[:DIGEST_LENGTH] for sample in dataset.samples if sample.digest})


def parse_card(content: object, where: Path) -> ModelCard:
    """Return the card that some JSON describes, or say what is wrong with it."""
    version = content.get("format") if isinstance(content, dict) else None
    if type(version) is int and version > FORMAT:
        raise RareboxError(f"{where}: is of format {version}, and this release reads up to {FORMAT}. Upgrade rarebox.")
    try:
        if not isinstance(content, dict) or version != FORMAT:
            raise ValueError("it has no known format number")
        card = ModelCard(**content)
        if not all(isinstance(name, str) for name in card.classes) or len(set(card.classes)) != len(card.classes):
            raise ValueError("its classes are not distinct names")
        for part in (card.counts, card.thresholds):
            if set(part) != set(card.classes) or not all(0 <= value < 1e12 for value in part.values()):
                raise ValueError("it needs a count and a threshold for each class")
        if not all(isinstance(part, dict) for part in (card.settings, card.backbone, card.run, card.checksums)):
            raise ValueError("one of its parts is not an object")
    except (ValueError, TypeError, AttributeError) as error:
        raise RareboxError(f"{where}: damaged: {error}. Restore it from a copy.") from error
    return card


def read_card(model: Path) -> ModelCard:
    if (model / CARD_FILE).is_file():
        return parse_card(read_json(model / CARD_FILE), model / CARD_FILE)
    if (model / UNFINISHED).is_dir():
        raise RareboxError(f"{model}: its training has not finished. Run the same command again to continue it.")
    cause = f"it has no {CARD_FILE}" if model.is_dir() else "it is a file" if model.exists() else "it does not exist"
    raise RareboxError(f"{model}: is not a model folder: {cause}.")
