"""`model.json`: a model's classes, thresholds, settings and architecture, which can be read without torch."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from rarebox.config.architecture import Architecture, ViTArchitecture
from rarebox.config.migrations import FORMAT, migrate_card
from rarebox.config.settings import ResolvedSettings
from rarebox.data.dataset import Dataset, is_novel
from rarebox.data.transforms import ResizeSpec
from rarebox.errors import RareboxError
from rarebox.files.parsing import read_json
from rarebox.files.staging import finish_publishing

CARD_FILE = "model.json"
LOG_FILE = "log.jsonl"
GEOMETRY_FILE = "geometry.json"
UNFINISHED = "unfinished"  # the folder of a run's checkpoints
DIGEST_LENGTH = 16


@dataclass(frozen=True)
class ClassCheck:
    """How a model did on one class's own training boxes, and in cross-validation."""

    boxes: int  # that were checked
    found: int  # of those, at the class's threshold
    threshold: float  # that training chose, which tells whether --val or the user has set another
    side: float  # of the median box, in pixels at the working size
    taken_for: str | None  # another class that scores higher on most of them
    unmarked: float  # the estimated fraction of its objects that have no box, in the images that label it
    score: float = 0.0  # a typical one of those boxes
    estimated_ap50: float | None = None  # by cross-validation, in percent
    held_out_ratio: float | None = None  # how much of its probability is left on an image that was not trained on
    confused_with: str | None = None  # in cross-validation


@dataclass(frozen=True)
class ModelCard:
    """The content of `model.json`."""

    classes: list[str]
    counts: dict[str, Annotated[int, Meta(ge=0, le=10**12)]]  # training boxes by class
    thresholds: dict[str, Annotated[float, Meta(ge=0, le=1e12)]]  # the score from which `predict` reports a class
    settings: dict[str, Any]  # the fields of ResolvedSettings
    backbone: dict[str, Any]  # name, licence and preprocessing
    size: dict[str, Any] = field(default_factory=dict)  # the fields of ResizeSpec
    added: list[str] = field(default_factory=list)  # the classes to which `add` gave boxes
    nearest: dict[str, str | None] = field(default_factory=dict)  # the earlier class most like each of those
    trained_classes: int = 0  # how many of the classes, from the first, `train` knew
    run: dict[str, Any] = field(default_factory=dict)  # the command's fingerprint, to recognise it when it is repeated
    checksums: dict[str, int] = field(default_factory=dict)  # of each tensor file, and of this card
    image_digests: list[str] = field(default_factory=list)  # of the training images, to notice them in test data
    checks: dict[str, ClassCheck] = field(default_factory=dict)
    may_tile: bool = True  # false if the user asked for no tiles, which `add` then leaves so
    untiled: list[str] = field(default_factory=list)  # the classes too large to be looked for in the model's tiles
    architecture: Architecture = field(default_factory=ViTArchitecture)
    format: int = FORMAT

    @property
    def novel(self) -> list[str]:
        """The classes with few boxes, which reports average separately."""
        return [name for name in self.classes if is_novel(self.counts[name])]

    @property
    def working_size(self) -> ResizeSpec:
        """How images are resized for the network."""
        return ResizeSpec(**self.size)

    @property
    def resolved_settings(self) -> ResolvedSettings:
        """The settings as a typed record. One that is newer than the model has its default."""
        return msgspec.convert(self.settings, ResolvedSettings)

    @property
    def digest(self) -> str:
        """A hash that differs between any two models that could detect differently."""
        return hashlib.sha256(self.to_json().encode()).hexdigest()

    def to_json(self) -> str:
        """Return the text of `model.json`."""
        return json.dumps(msgspec.to_builtins(self), indent=1)


def digests_of(dataset: Dataset) -> list[str]:
    """Return the short hashes by which a card lists its training images."""
    return sorted({sample.digest[:DIGEST_LENGTH] for sample in dataset.samples if sample.digest})


def parse_card(content: object, where: Path) -> ModelCard:
    """Return the card that parsed JSON of any released format describes, or say what is wrong with it."""
    version = content.get("format") if isinstance(content, dict) else None
    if type(version) is int and version > FORMAT:
        raise RareboxError(f"{where}: is of format {version}, and this release reads up to {FORMAT}. Upgrade rarebox.")
    try:
        if not isinstance(content, dict) or type(version) is not int or version < 1:
            raise ValueError("it has no known format number")
        card = msgspec.convert(migrate_card(content), ModelCard)
        if not sorted(card.classes) == sorted(card.counts) == sorted(card.thresholds):
            raise ValueError("it needs distinct classes, and a count and a threshold for each")
    except (msgspec.ValidationError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise RareboxError(f"{where}: damaged: {error}. Restore it from a copy.") from error
    return card


def read_card(model: Path) -> ModelCard:
    """Return the card of a model folder, or say why the path is not one."""
    finish_publishing(model)
    if (model / CARD_FILE).is_file():
        return parse_card(read_json(model / CARD_FILE), model / CARD_FILE)
    if (model / UNFINISHED).is_dir():
        raise RareboxError(f"{model}: its training has not finished. Run the same command again to continue it.")
    cause = f"it has no {CARD_FILE}" if model.is_dir() else "it is a file" if model.exists() else "it does not exist"
    raise RareboxError(f"{model}: is not a model folder: {cause}.")
