"""Box arithmetic that broadcasts over leading dimensions. Boxes are xyxy."""

import math

import torch
from torch import Tensor

MAX_LOG_SCALE = math.log(1000 / 16)


def box_wh(boxes: Tensor) -> Tensor:
    """Return each box's width and height, never negative."""
    return (boxes[..., 2:] - boxes[..., :2]).clamp(min=0)


def area(boxes: Tensor) -> Tensor:
    """Return each box's area."""
    width, height = box_wh(boxes).unbind(-1)
    return width * height


def intersection(one: Tensor, other: Tensor) -> Tensor:
    """Return the area of the intersection of boxes at the same index."""
    # A contiguous side at a time: pairwise tables of strided ones are several times slower on a CPU.
    (ax0, ay0, ax1, ay1), (bx0, by0, bx1, by1) = (boxes.movedim(-1, 0).contiguous().unbind() for boxes in (one, other))
    width = torch.minimum(ax1, bx1) - torch.maximum(ax0, bx0)
    height = torch.minimum(ay1, by1) - torch.maximum(ay0, by0)
    return width.clamp(min=0) * height.clamp(min=0)


def iou(one: Tensor, other: Tensor) -> Tensor:
    """Return the intersection over union of boxes at the same index."""
    shared = intersection(one, other)
    return shared / (area(one) + area(other) - shared + 1e-6)


def pairwise_iou(rows: Tensor, columns: Tensor) -> Tensor:
    """Return the IoU of every row's box with every column's."""
    return iou(rows.unsqueeze(-2), columns.unsqueeze(-3))


def pairwise_ioa(rows: Tensor, columns: Tensor) -> Tensor:
    """Return the intersection over area: how much of each row's box lies in each column's."""
    return intersection(rows.unsqueeze(-2), columns.unsqueeze(-3)) / (area(rows)[..., None] + 1e-6)


def generalised_iou(one: Tensor, other: Tensor) -> Tensor:
    """Return the generalised IoU (GIoU) of boxes at the same index."""
    shared = intersection(one, other)
    union = area(one) + area(other) - shared + 1e-6
    corners = torch.minimum(one[..., :2], other[..., :2]), torch.maximum(one[..., 2:], other[..., 2:])
    return shared / union - 1 + union / (area(torch.cat(corners, dim=-1)) + 1e-6)


def clip_boxes(boxes: Tensor, width: int, height: int) -> Tensor:
    """Return the boxes cut to an image of that size."""
    x0, y0, x1, y1 = boxes.clamp(min=0).unbind(-1)
    return torch.stack([x0.clamp(max=width), y0.clamp(max=height), x1.clamp(max=width), y1.clamp(max=height)], dim=-1)


def encode_deltas(start: Tensor, end: Tensor, weights: tuple[float, float] = (10, 5)) -> Tensor:
    """Return Faster R-CNN's regression targets: the centre's shift in box sizes, and the log of the scaling."""
    size = box_wh(start).clamp(min=1e-3)
    shift = (end[..., :2] + end[..., 2:] - start[..., :2] - start[..., 2:]) / 2 / size
    return torch.cat([shift * weights[0], (box_wh(end).clamp(min=1e-3) / size).log() * weights[1]], dim=-1)


def apply_deltas(start: Tensor, deltas: Tensor, weights: tuple[float, float] = (10, 5)) -> Tensor:
    """Undo `encode_deltas`."""
    size = box_wh(start)
    centre = start[..., :2] + size * (0.5 + deltas[..., :2] / weights[0])
    half = size * (deltas[..., 2:] / weights[1]).clamp(max=MAX_LOG_SCALE).exp() / 2
    return torch.cat([centre - half, centre + half], dim=-1)


def batched_gather(rows: Tensor, indices: Tensor) -> Tensor:
    """Return (B, M, D) of (B, K, D) rows, at (B, M) indices."""
    return rows.gather(1, indices[..., None].expand(-1, -1, rows.shape[-1]))
