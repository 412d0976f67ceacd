"""The disk cache of a frozen backbone's features, which all runs share."""

import hashlib
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import tee
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rarebox.config.model_card import ModelCard
from rarebox.config.presets import PRESETS
from rarebox.errors import RareboxError
from rarebox.files import cache_dir
from rarebox.inference.predictor import Model
from rarebox.inference.torch_backend import as_model
from rarebox.model.detector import Detector
from rarebox.model.device import choose_device, has_bf16
from rarebox.model.nms import PaddedDetections
from rarebox.model.tensor_file import checksum, read_tensors, write_tensors
from rarebox.model.vit.backbone import FrozenViT
from rarebox.prefetch import prefetched
from rarebox.progress import log
from rarebox.training.augment.views import View
from rarebox.training.frozen.feature_source import run_backbone

GPU_MEMORY_FRACTION = 0.4  # of what is free


class DiskFeatureCache:
    """A `FeatureSource` whose files are named by a hash of the pixels, the backbone's weights and the precision.

    A GPU computes features faster than a disk stores them, so there only those that do not fit in its memory get files.
    """

    def __init__(self, backbone: FrozenViT, device: torch.device) -> None:
        self.backbone, self.device = backbone, device
        self.folder, self.limit = cache_dir.cache_folder(), cache_dir.limit_bytes()
        self.started = time.time() - 1
        self.free_bytes = 0  # bytes that may be written before the folder is measured again
        self.read_only = False
        self.paths: dict[tuple, Path] = {}
        self.on_gpu: dict[tuple, Tensor] = {}
        self.free_gpu_bytes = GPU_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0

    @cached_property
    def salt(self) -> str:
        """All that features depend on, apart from the pixels."""
        return f"{checksum(self.backbone.state_dict())} {self.backbone.blocks} {has_bf16(self.device)}"

    def read(self, views: Iterable[View]) -> Iterator[Tensor]:
        views, ahead = tee(views)
        looked_up = run_backbone(self.backbone, prefetched(self._look_up, ahead))
        for (features, is_new), view in zip(looked_up, views, strict=True):
            if is_new and view.key in self.paths:
                self._store(self.paths[view.key], features)
            elif is_new:
                self.on_gpu[view.key] = features
                self.free_gpu_bytes -= features.nbytes
            yield features

    def of_pixels(self, pixels: Tensor) -> Tensor:
        """Return the features of (B, H, W, 3) pixels."""
        paths = [self._path(one) for one in pixels.cpu().numpy()]
        if len(kept := [found for path in paths if (found := self._load(path)) is not None]) == len(paths):
            return torch.stack(kept).to(self.device)
        features = self.backbone(pixels).half()
        for path, one in zip(paths, features, strict=True):
            self._store(path, one)
        return features

    def _path(self, pixels: NDArray[np.uint8]) -> Path:
        digest = hashlib.sha256(f"{self.salt} {pixels.shape[1::-1]}".encode())
        digest.update(pixels.data)
        return self.folder / (digest.hexdigest()[:40] + cache_dir.ENTRY_SUFFIX)

    def _load(self, path: Path) -> Tensor | None:
        try:
            features = read_tensors(path)["features"]
        except RareboxError:
            return None
        with suppress(OSError):  # the cache may be another user's
            os.utime(path)
        return features

    def _look_up(self, view: View) -> Tensor:
        """Return the view's features, or its pixels if the cache has no sound entry."""
        if view.key in self.on_gpu:
            return self.on_gpu[view.key]
        if self.free_gpu_bytes > 0:
            return torch.from_numpy(view.render())
        pixels = None
        if view.key not in self.paths:
            self.paths[view.key] = self._path(pixels := view.render())
        if (features := self._load(self.paths[view.key])) is not None:
            return features
        return torch.from_numpy(view.render() if pixels is None else pixels)

    def _store(self, path: Path, features: Tensor) -> None:
        if self.read_only:
            return
        try:
            if self.free_bytes < features.nbytes:
                # This run's own entries stay: it reads them in order, so trading one for another would lose them all.
                allowance = max(self.limit // 50, features.nbytes + 1024)
                self.free_bytes = min(allowance, self.limit - cache_dir.trim(self.limit - allowance, self.started))
                if self.free_bytes < features.nbytes + 1024:
                    raise RareboxError(f"{self.folder}: at its limit of {self.limit / 1e9:g} GB (RAREBOX_CACHE_GB).")
            write_tensors(path, {"features": features})
            self.free_bytes -= features.nbytes + 1024
        except RareboxError as error:
            self.read_only = True
            log.warning("Features that the cache cannot take are computed again when needed. %s", error)


class _FromCache(nn.Module):
    def __init__(self, detector: Detector, store: bool) -> None:
        super().__init__()
        self.detector, self.cache = detector, DiskFeatureCache(detector.backbone, choose_device())
        self.cache.read_only, self.refiner = not store, detector.refiner

    def forward(self, pixels: Tensor) -> PaddedDetections:
        return self.detector.detect(self.cache.of_pixels(pixels), (pixels.shape[1], pixels.shape[2]))


def cached_model(card: ModelCard, detector: Detector, *, store: bool = True) -> Model:
    """As `as_model`, but a frozen backbone's features are read from the cache, and with `store` written to it."""
    return as_model(card, _FromCache(detector, store) if PRESETS[card.settings["preset"]].frozen else detector)
