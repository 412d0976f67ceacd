"""What a model says of itself: `model.json`, which can be read without torch."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rarebox.data.records import NOVEL_MAX_BOXES
from rarebox.errors import RareboxError

FORMAT = 1
CARD_FILE = "model.json"


@dataclass(frozen=True)
class Card:
    classes: list[str]
    counts: dict[str, int]  # training boxes by class
    thresholds: dict[str, float]  # the score from which `predict` reports a class
    settings: dict[str, Any]
    backbone: dict[str, Any]  # name, licence and preprocessing
    image_digests: list[str] = field(default_factory=list)  # of the training images, to notice them in test data
    format: int = FORMAT

    @property
    def novel(self) -> list[str]:
        return [name for name in self.classes if self.counts[name] <= NOVEL_MAX_BOXES]

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1)


def read_card(model: Path) -> Card:
    try:
        return Card(**json.loads((model / CARD_FILE).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise RareboxError(f"{model}: not a model: {error}") from error
