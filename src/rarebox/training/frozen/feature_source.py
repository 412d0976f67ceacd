"""Where training gets a frozen backbone's features from. h, w: patches down and across. L: blocks. D: dimensions."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Protocol

import torch
from torch import Tensor

from rarebox.model.vit.backbone import FrozenViT
from rarebox.prefetch import batched, prefetched
from rarebox.training.augment.views import View

CUDA_BATCH = 16
CUDA_LOOK_AHEAD = 64  # the views among which batches of one shape are formed


class FeatureSource(Protocol):
    """Gives the features of views: from the backbone, from memory or from the disk cache."""

    backbone: FrozenViT

    def read(self, views: Iterable[View]) -> Iterator[Tensor]:
        """Yield each view's (h, w, L, D) features in half precision, on the backbone's device."""


def run_backbone(backbone: FrozenViT, items: Iterable[Tensor]) -> Iterator[tuple[Tensor, bool]]:
    """Yield features for items that are features already or (H, W, 3) uint8 pixels, and whether each was computed."""
    device = backbone.normalise.mean.device
    for some in batched(items, CUDA_LOOK_AHEAD if device.type == "cuda" else 1):
        places_by_shape: dict[torch.Size, list[int]] = defaultdict(list)
        computed: dict[int, Tensor] = {}
        for place, item in enumerate(some):
            if item.dtype == torch.uint8:
                places_by_shape[item.shape].append(place)
        for batch in (batch for places in places_by_shape.values() for batch in batched(places, CUDA_BATCH)):
            with torch.no_grad():
                features = backbone(torch.stack([some[place] for place in batch]).to(device)).half()
            computed |= zip(batch, features, strict=True)
        yield from ((computed.get(place, item).to(device), place in computed) for place, item in enumerate(some))


class BackboneFeatures:
    """A `FeatureSource` that computes the features every time."""

    def __init__(self, backbone: FrozenViT) -> None:
        self.backbone = backbone

    def read(self, views: Iterable[View]) -> Iterator[Tensor]:
        pixels = map(torch.from_numpy, prefetched(View.render, views))
        return (features for features, _ in run_backbone(self.backbone, pixels))


class MemoryFeatureCache:
    """A `FeatureSource` that keeps the features of another on the device, and evicts the least recently used."""

    def __init__(self, source: FeatureSource, max_bytes: float) -> None:
        self.source, self.backbone, self.free_bytes = source, source.backbone, max_bytes
        self.kept: OrderedDict[tuple, Tensor] = OrderedDict()

    def read(self, views: Iterable[View]) -> Iterator[Tensor]:
        for is_kept, group in groupby([(view, self.kept.get(view.key)) for view in views], lambda p: p[1] is not None):
            some, held = zip(*group, strict=True)
            for view, features in zip(some, held if is_kept else self.source.read(some), strict=True):
                self.free_bytes += self.kept.pop(view.key, features[:0]).nbytes - features.nbytes
                self.kept[view.key] = features
                while self.free_bytes < 0:
                    self.free_bytes += self.kept.popitem(last=False)[1].nbytes
                yield features
