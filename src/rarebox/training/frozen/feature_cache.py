"""A frozen backbone's features, computed once a view and kept on disk."""

import hashlib
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rarebox.config.model_card import ModelCard
from rarebox.errors import RareboxError
from rarebox.files import cache_dir
from rarebox.inference.predictor import Model
from rarebox.model.detector import Detector
from rarebox.model.device import choose_device, has_bf16
from rarebox.model.nms import PaddedDetections
from rarebox.model.serialization import as_model
from rarebox.model.tensor_file import checksum, read_tensors, write_tensors
from rarebox.model.vit.backbone import FrozenViT
from rarebox.prefetch import batched, prefetched
from rarebox.progress import log
from rarebox.training.augment.views import View


class FeatureCache:
    """Entries are named by the very pixels that the backbone saw, by its weights and by its precision."""

    def __init__(self, backbone: FrozenViT, device: torch.device) -> None:
        self.backbone, self.device = backbone, device
        self.salt = f"{checksum(backbone.state_dict())} {backbone.blocks} {has_bf16(device)}"
        self.folder, self.limit = cache_dir.cache_folder(), cache_dir.limit_bytes()
        self.started = time.time() - 1
        self.room = 0  # bytes that may be written before the folder is measured again
        self.full = False
        self.paths: dict[View, Path] = {}

    def read(self, views: Iterable[View]) -> Iterator[tuple[View, Tensor]]:
        """Yield each view with its (h, w, L, D) features on the device."""
        for _, alike in groupby(prefetched(self._look_up, views), key=lambda entry: entry[0].size_wh):
            for batch in batched(alike, 16 if self.device.type == "cuda" else 1):
                missing = [found for _, found in batch if found.dtype == torch.uint8]
                with torch.no_grad():
                    fresh = iter(self.backbone(torch.stack(missing).to(self.device)).half() if missing else ())
                for view, found in batch:
                    if found.dtype == torch.uint8:
                        self._store(self.paths[view], found := next(fresh))
                    yield view, found.to(self.device)

    def of_pixels(self, pixels: Tensor) -> Tensor:
        """Return what the backbone would for (B, H, W, 3) pixels."""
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

    def _look_up(self, view: View) -> tuple[View, Tensor]:
        """Return the view's features, or its pixels if the cache has no sound entry."""
        pixels = None
        if view not in self.paths:
            self.paths[view] = self._path(pixels := view.render())
        if (features := self._load(self.paths[view])) is not None:
            return view, features
        return view, torch.from_numpy(view.render() if pixels is None else pixels)

    def _store(self, path: Path, features: Tensor) -> None:
        if self.full:
            return
        try:
            if self.room < features.nbytes:
                # This run's own entries stay: it reads them in order, so trading one for another would lose them all.
                allowance = max(self.limit // 50, features.nbytes + 1024)
                self.room = min(allowance, self.limit - cache_dir.trim(self.limit - allowance, self.started))
                if self.room < features.nbytes + 1024:
                    raise RareboxError(f"{self.folder}: at its limit of {self.limit / 1e9:g} GB (RAREBOX_CACHE_GB).")
            write_tensors(path, {"features": features})
            self.room -= features.nbytes + 1024
        except RareboxError as error:
            self.full = True
            log.warning("Features that the cache cannot take are computed again when needed. %s", error)


class _FromCache(nn.Module):
    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector, self.cache = detector, FeatureCache(detector.backbone, choose_device())

    def forward(self, pixels: Tensor) -> PaddedDetections:
        return self.detector.detect(self.cache.of_pixels(pixels), (pixels.shape[1], pixels.shape[2]))


def cached_model(card: ModelCard, detector: Detector) -> Model:
    """As `as_model`, for images that training has seen or may see: a frozen backbone's features are shared with it."""
    return as_model(card, _FromCache(detector) if isinstance(detector.backbone, FrozenViT) else detector)
