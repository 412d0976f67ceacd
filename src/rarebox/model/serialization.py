"""Saving and loading a model folder: `model.json`, the weights, and the replay buffer that `add` needs."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from rarebox.config.migrations import migrate_replay, migrate_weights
from rarebox.config.model_card import CARD_FILE, ModelCard, read_card
from rarebox.errors import RareboxError
from rarebox.files.atomic import atomic_file
from rarebox.files.parsing import read_json
from rarebox.model.build import build_backbone, build_detector
from rarebox.model.detector import Detector
from rarebox.model.device import default_torch_state, seeded_init
from rarebox.model.tensor_file import read_tensors, stored_checksum, write_tensors

TENSOR_FILES = {"weights": "weights.safetensors", "replay": "memory.safetensors"}
# What gives the weights their meaning. Thresholds are left out, since users may edit them.
_GUARDED_KEYS = "classes", "added", "trained_classes", "settings", "size", "backbone", "architecture", "untiled"


def _card_checksum(content: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps([content[key] for key in _GUARDED_KEYS if key in content], sort_keys=True).encode())


def save_model(folder: Path, card: ModelCard, detector: Detector, replay: Mapping[str, Tensor]) -> None:
    """Write a model's files into a folder. The card comes last: a folder is a model only once it has one."""
    checksums = {CARD_FILE: _card_checksum(json.loads(card.to_json()))}
    for name, tensors in zip(TENSOR_FILES.values(), (detector.state_dict(), replay), strict=True):
        write_tensors(folder / name, tensors, durable=True)
        checksums[name] = stored_checksum(folder / name)
    with atomic_file(folder / CARD_FILE, durable=True) as draft:
        draft.write_text(replace(card, checksums=checksums).to_json(), encoding="utf-8")


def read_checked(folder: Path, kind: Literal["weights", "replay"]) -> dict[str, Tensor]:
    """Return one of a model's tensor files, checked against its card and then migrated to today's format."""
    content, path = read_json(folder / CARD_FILE), folder / TENSOR_FILES[kind]
    checksums = content.get("checksums", {})
    if _card_checksum(content) != checksums.get(CARD_FILE):
        raise RareboxError(f"{folder / CARD_FILE}: was edited, and only its thresholds may be. Restore it from a copy.")
    tensors = read_tensors(path)
    if stored_checksum(path) != checksums.get(path.name):
        raise RareboxError(f"{path}: belongs to another model than {CARD_FILE}. Restore it from a copy.")
    if kind == "weights":
        return migrate_weights(tensors, content)
    return migrate_replay(tensors, content, lambda: read_checked(folder, "weights"))


@default_torch_state()
def load_detector(folder: Path) -> tuple[ModelCard, Detector]:
    """Return a folder's card and its detector, on the CPU. Nothing is downloaded."""
    card, weights = read_card(folder), read_checked(folder, "weights")
    with seeded_init(0):
        detector = build_detector(card, build_backbone(card.architecture, card.backbone, None))
    detector.load_state_dict(weights)
    return card, detector.requires_grad_(False).eval()
