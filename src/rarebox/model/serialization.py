"""A model's folder: `model.json`, its weights, and the summary of its training that `add` needs."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rarebox.config.model_card import CARD_FILE, ModelCard, read_card
from rarebox.config.settings import settings_from
from rarebox.errors import RareboxError
from rarebox.files.atomic import atomic_file
from rarebox.inference.predictor import Model
from rarebox.model.build import build_detector, build_incremental_head
from rarebox.model.detector import Detector
from rarebox.model.device import choose_device
from rarebox.model.tensor_file import read_tensors, stored_checksum, write_tensors

WEIGHTS_FILE = "weights.safetensors"
REPLAY_FILE = "memory.safetensors"


def _card_checksum(card: ModelCard) -> int:
    """Return a CRC of what gives the weights their meaning. Thresholds are left out: users may tune them."""
    parts = card.classes, card.added, card.trained_classes, card.settings, card.size, card.backbone
    return zlib.crc32(json.dumps(parts, sort_keys=True).encode())


def save_model(folder: Path, card: ModelCard, detector: Detector, memory: Mapping[str, Tensor]) -> None:
    """Write the card last: a folder is a model only once it has one."""
    checksums = {CARD_FILE: _card_checksum(card)}
    for name, tensors in ((WEIGHTS_FILE, detector.state_dict()), (REPLAY_FILE, memory)):
        write_tensors(folder / name, tensors, durable=True)
        checksums[name] = stored_checksum(folder / name)
    with atomic_file(folder / CARD_FILE, durable=True) as draft:
        draft.write_text(replace(card, checksums=checksums).to_json(), encoding="utf-8")


def read_checked(folder: Path, card: ModelCard, name: str) -> dict[str, Tensor]:
    tensors = read_tensors(folder / name)
    if stored_checksum(folder / name) != card.checksums.get(name):
        raise RareboxError(f"{folder / name}: belongs to another model than {CARD_FILE}. Restore it from a copy.")
    return tensors


def load_detector(folder: Path) -> tuple[ModelCard, Detector]:
    """Return a folder's card and its detector, on the CPU. Nothing is downloaded."""
    card = read_card(folder)
    if _card_checksum(card) != card.checksums.get(CARD_FILE):
        raise RareboxError(f"{folder / CARD_FILE}: was edited, and only its thresholds may be. Restore it from a copy.")
    weights, settings = read_checked(folder, card, WEIGHTS_FILE), settings_from(card.settings, str(folder / CARD_FILE))
    with torch.random.fork_rng(devices=[]):
        detector = build_detector(settings, card.trained_classes, card.backbone, None)
        if settings.method == "retentive":
            detector.retain()
        if "addition.centre" in weights:
            detector.addition = build_incremental_head(
                detector, card.trained_classes, [*map(card.classes.index, card.added)]
            )
    detector.load_state_dict(weights)
    return card, detector.requires_grad_(False).eval()


def as_model(card: ModelCard, detector: nn.Module, device: torch.device | None = None) -> Model:
    """Return the detector ready for images, on the best device."""
    device = device or choose_device()
    detector.to(device).eval()

    def network(pixels: NDArray[np.uint8]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        with torch.inference_mode():
            boxes, scores, classes = (part.cpu().numpy() for part in detector(torch.from_numpy(pixels).to(device)))
        return boxes, scores, classes

    return Model(card, network, batch_size=8 if device.type == "cuda" else 1)
