"""A `Model` whose network runs in torch."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from rarebox.config.model_card import ModelCard
from rarebox.config.presets import PRESETS
from rarebox.inference.predictor import Model
from rarebox.model.cuda_graphs import Graphed
from rarebox.model.detector import Detector
from rarebox.model.device import choose_device, default_torch_state


def as_model(card: ModelCard, detector: nn.Module, device: torch.device | None = None) -> Model:
    """Return a `Model` that runs the detector on that device, or on the best one."""
    device = device or choose_device()
    detector.to(device).eval()
    # Faster R-CNN's inputs have too many shapes for CUDA graphs, and its kernels are large enough without.
    is_small = isinstance(detector, Detector) and PRESETS[card.settings["preset"]].frozen
    detect = Graphed(detector) if is_small else detector

    def network(pixels: NDArray[np.uint8]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        with default_torch_state(), torch.no_grad():
            boxes, scores, classes = (part.cpu().numpy() for part in detect(torch.from_numpy(pixels).to(device)))
        return boxes, scores, classes

    def refine(crops: NDArray[np.uint8], classes: NDArray[np.int64]) -> np.ndarray:
        with default_torch_state(), torch.inference_mode():
            return detector.refiner(*(torch.from_numpy(part).to(device) for part in (crops, classes))).cpu().numpy()  # type: ignore[operator]

    model = Model(card, network, batch_size=8 if device.type == "cuda" else 1)
    model.refiner = refine if card.architecture.refiner else None
    return model
