"""A `Model` whose network runs in torch."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from rarebox.config.model_card import ModelCard
from rarebox.inference.predictor import Model
from rarebox.model.device import choose_device, default_torch_state


def as_model(card: ModelCard, detector: nn.Module, device: torch.device | None = None) -> Model:
    """Return a `Model` that runs the detector on that device, or on the best one."""
    device = device or choose_device()
    detector.to(device).eval()

    def network(pixels: NDArray[np.uint8]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        with default_torch_state(), torch.inference_mode():
            boxes, scores, classes = (part.cpu().numpy() for part in detector(torch.from_numpy(pixels).to(device)))
        return boxes, scores, classes

    return Model(card, network, batch_size=8 if device.type == "cuda" else 1)
