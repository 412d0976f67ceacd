"""A `Model` whose network runs in torch."""

import math
from collections.abc import Callable
from typing import TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from rarebox.config.model_card import ModelCard
from rarebox.config.presets import PRESETS
from rarebox.inference.predictor import Model
from rarebox.inference.refining import Refiner
from rarebox.model.cuda_graphs import Graphed, uses_graphs
from rarebox.model.detector import Detector
from rarebox.model.device import choose_device, default_torch_state

T = TypeVar("T")

CUDA_BATCH = 8
CUDA_CROP_MULTIPLE = 16  # crops are repeated up to a multiple of this, so that a few CUDA graphs serve every image


def _call(network: Callable[..., T], device: torch.device, *arrays: np.ndarray) -> T:
    with default_torch_state(), torch.no_grad():
        return network(*(torch.from_numpy(array).to(device) for array in arrays))


def _as_refiner(network: nn.Module, device: torch.device) -> Refiner:
    graphed, multiple = Graphed(network), CUDA_CROP_MULTIPLE if uses_graphs(device) else 1

    def refine(crops: NDArray[np.uint8], classes: NDArray[np.int64]) -> np.ndarray:
        rows = np.arange(math.ceil(len(crops) / multiple) * multiple) % len(crops)
        return _call(graphed, device, crops[rows], classes[rows]).cpu().numpy()[: len(crops)]

    return refine


def as_model(card: ModelCard, detector: nn.Module, device: torch.device | None = None) -> Model:
    """Return a `Model` that runs the detector on that device, or on the best one."""
    device = device or choose_device()
    detector.to(device).eval()
    # Faster R-CNN's inputs have too many shapes for CUDA graphs, and its kernels are large enough without.
    is_small = isinstance(detector, Detector) and PRESETS[card.settings["preset"]].frozen
    detect = Graphed(detector) if is_small else detector

    def network(pixels: NDArray[np.uint8]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        boxes, scores, classes = (part.cpu().numpy() for part in _call(detect, device, pixels))
        return boxes, scores, classes

    model = Model(card, network, batch_size=CUDA_BATCH if device.type == "cuda" else 1)
    model.refiner = _as_refiner(cast(nn.Module, detector.refiner), device) if card.architecture.refiner else None
    return model
