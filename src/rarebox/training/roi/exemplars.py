"""Exemplars: a few views that a model keeps as 4-bit backbone features, for `add` to train on again.

h, w: patches down and across. L: blocks. D: their dimensions. C: the model's classes when the exemplar was made.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rarebox.data.dataset import Sample
from rarebox.training.augment.views import COMPLETE, PRESUMED, Crop, TargetEncoder, View, image_id

STEP = 0.335  # in standard deviations: the spacing of 16 levels that suits a Gaussian best


class Exemplar(NamedTuple):
    """One view's quantised features, followed by the fields of its `Targets`."""

    codes: Tensor  # (h, w, L, D / 2) bytes of two values each, or (h, w, L, D) floats in a migrated model
    patch_scale: Tensor  # (h, w, L, 1)
    channel_scale: Tensor  # (L, D)
    channel_mean: Tensor  # (L, D)
    images: Tensor  # the `image_id` of each crop in it
    marking: Tensor  # (C,)
    boxes: Tensor
    labels: Tensor
    ignored: Tensor
    rejected: Tensor
    rejected_labels: Tensor

    @classmethod
    def of(cls, view: View, features: Tensor, encoder: TargetEncoder) -> "Exemplar":
        """Quantise a view's (h, w, L, D) features, after standardising each channel and then each patch."""
        features = features.float().cpu()
        mean, spread = features.mean(dim=(0, 1)), features.std(dim=(0, 1)) + 1e-4
        standard = (features - mean) / spread
        scale = (STEP * standard.square().mean(dim=-1, keepdim=True).sqrt() + 1e-4).half()
        low, high = (standard / scale + 7.5).round().clamp(0, 15).byte().chunk(2, dim=-1)
        images = torch.tensor([image_id(crop.sample) for crop in view.crops])
        return cls(low + 16 * high, scale, spread, mean, images, encoder.marking(view), *encoder(view))

    def features(self) -> Tensor:
        """Return the (h, w, L, D) features in half precision."""
        codes = (
            self.codes if self.codes.is_floating_point() else torch.cat([self.codes % 16, self.codes // 16], -1) - 7.5
        )
        return (codes.float() * self.patch_scale * self.channel_scale + self.channel_mean).half()

    def as_view(self, name: str, classes: Sequence[str], patch: int) -> View:
        """Return a view with the exemplar's labels. It has no pixels, and its key is known by the name."""
        size, objects = (self.codes.shape[1] * patch, self.codes.shape[0] * patch), len(self.labels)
        boxes, marking = torch.cat([self.boxes, self.ignored]).double().numpy(), self.marking.tolist()
        labels = (*(classes[index] for index in self.labels), *[""] * len(self.ignored))
        is_ignored = np.arange(len(boxes)) >= objects
        labelled, complete = (
            frozenset(classes[n] for n, m in enumerate(marking) if m >= least) for least in (PRESUMED, COMPLETE)
        )
        rejected = zip(
            (classes[index] for index in self.rejected_labels), map(tuple, self.rejected.tolist()), strict=True
        )
        sample = Sample(
            Path(name),
            name,
            size,
            boxes,
            labels,
            is_ignored,
            is_ignored,
            labelled,
            complete=complete,
            rejected=tuple(rejected),
        )
        return View.of(Crop(sample, (0, 0, *size), size))
