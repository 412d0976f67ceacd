"""Augmentation in feature space: zooms, crops and flips of a view's tokens, which need no pass of the backbone.

h, w: patches down and across. T: a token's dimensions.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rarebox.model.box_ops import area, box_wh, clip_boxes
from rarebox.training.augment.views import MIN_VISIBLE_FRACTION, Targets

CROP_PATCHES = 20
MAX_ZOOM = 1.35
ZOOMED_SHARE, ON_OBJECT_SHARE = 0.7, 0.7


def random_crop(tokens: Tensor, targets: Targets, patch: int, rng: np.random.Generator) -> tuple[Tensor, Targets]:
    """Return a random part of (h, w, T) tokens, mostly around one of the objects, with the boxes that lie in it."""
    size = np.array([tokens.shape[1], tokens.shape[0]])
    zoom = MAX_ZOOM ** rng.uniform(-1, 1) if rng.random() < ZOOMED_SHARE else 1.0
    zoomed = np.maximum(2, (size * zoom).round().astype(int))
    maps = tokens.permute(2, 0, 1)[None].float()
    if zoom != 1:
        maps = F.interpolate(maps, zoomed[::-1].tolist(), mode="bilinear")
    scale = targets.boxes.new_tensor(np.tile(zoomed / size, 2))

    side, centre = CROP_PATCHES, rng.uniform(0, zoomed)
    if len(targets.boxes) and rng.random() < ON_OBJECT_SHARE:
        box = targets.boxes[int(rng.integers(len(targets.boxes)))] * scale / patch
        extent = float(box_wh(box).max())
        side = max(side, math.ceil(1.3 * extent))
        centre = (box[:2] + box[2:]).cpu().numpy() / 2 + rng.uniform(-0.4, 0.4, 2) * (side - extent)
    left, top = np.clip(centre - side / 2, 0, np.maximum(0, zoomed - side)).astype(int).tolist()
    crop = maps[0, :, top : top + side, left : left + side].permute(1, 2, 0)
    width, height, is_flipped = crop.shape[1] * patch, crop.shape[0] * patch, rng.random() < 0.5

    def placed(boxes: Tensor) -> tuple[Tensor, Tensor]:
        whole = boxes * scale - patch * scale.new_tensor([left, top] * 2)
        shown = clip_boxes(whole, width, height)
        if is_flipped:
            shown[:, [0, 2]] = width - shown[:, [2, 0]]
        return shown, area(shown) / area(whole)

    (boxes, visible), (ignored, _) = placed(targets.boxes), placed(targets.ignored)
    kept = visible >= MIN_VISIBLE_FRACTION
    ignored = torch.cat([ignored, boxes[~kept]])
    targets = targets._replace(boxes=boxes[kept], labels=targets.labels[kept], ignored=ignored[area(ignored) > 0])
    return crop.flip(1) if is_flipped else crop, targets
