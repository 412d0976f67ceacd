"""One-shot detection by template matching on tokens, which needs no training and so answers a class's first boxes.

A template is the mean token in each cell of a 3×3 grid on a box. A window scores by its cosine similarity to those,
less that of its surroundings to the box's core, which keeps it from settling on a part of an object or between two.
h, w: patches down and across. T: a token's dimensions. K: boxes. Boxes here are in patches.
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import nms

from rarebox.model.box_ops import box_wh, clip_boxes, pairwise_ioa
from rarebox.model.vit.roi_pool import mean_weights

SCALES, STRIDE = (0.6, 0.78, 1.0, 1.3, 1.65), 0.5
THIRDS = ((-1 / 2, -1 / 6), (-1 / 6, 1 / 6), (1 / 6, 1 / 2))
CORE, SURROUNDINGS = 0.7, 1.5  # of a box's sides
SURROUNDINGS_WEIGHT, SCALE_PENALTY = 0.9, 0.05
NMS_IOU, MAX_INSIDE, CANDIDATES, MAX_MATCHES = 0.25, 0.6, 3000, 100
THRESHOLD = 0.14  # of a template's score on its own box, from which about half of the matches are right
VETO = 0.5  # the factor on a match that is more like a counter-example than like any example


class Template(NamedTuple):
    """One example box."""

    parts: Tensor  # (9, T) unit vectors
    core: Tensor  # (T,)
    size_wh: tuple[float, float]
    own_score: float = 1.0


def _cores(unit_tokens: Tensor, boxes: Tensor, scale: float = CORE) -> Tensor:
    return F.normalize(mean_weights(boxes, unit_tokens.shape[:2], scale) @ unit_tokens.flatten(0, 1), dim=-1)


def _window_means(values: Tensor, xs: Tensor, ys: Tensor, x_span: Sequence[float], y_span: Sequence[float]) -> Tensor:
    """Return the means of (h, w) values in a window that spans those offsets from every pair of x and y."""

    def weights(centres: Tensor, span: Sequence[float], count: int) -> Tensor:
        strips = torch.stack([centres + span[0], 0 * centres, centres + span[1], 0 * centres + 1], dim=1)
        return mean_weights(strips, torch.Size((1, count)), 1.0)

    return weights(ys, y_span, values.shape[0]) @ values @ weights(xs, x_span, values.shape[1]).T


def _scores(unit_tokens: Tensor, template: Template, xs: Tensor, ys: Tensor, scales: Sequence[float]) -> Tensor:
    """Return (K, 5) rows of a box and its score, for windows of each scale at every pair of x and y."""
    by_part, by_core, rows = unit_tokens @ template.parts.T, unit_tokens @ template.core, []
    for scale in scales:
        width, height = (scale * side for side in template.size_wh)
        cells = [([width * x for x in across], [height * y for y in down]) for across, down in product(THIRDS, THIRDS)]
        similarity = torch.stack([_window_means(by_part[..., n], xs, ys, *cell) for n, cell in enumerate(cells)]).mean(
            0
        )
        inner, outer = (
            _window_means(by_core, xs, ys, (-half * width, half * width), (-half * height, half * height))
            for half in (0.5, SURROUNDINGS / 2)
        )
        ring = (SURROUNDINGS**2 * outer - inner) / (SURROUNDINGS**2 - 1)
        score = similarity - SURROUNDINGS_WEIGHT * ring - SCALE_PENALTY * math.log(scale) ** 2
        x, y = torch.meshgrid(xs, ys, indexing="xy")
        columns = x - width / 2, y - height / 2, x + width / 2, y + height / 2, score / template.own_score
        rows.append(torch.stack(columns, dim=-1).flatten(0, 1))
    return torch.cat(rows)


def template_of(tokens: Tensor, box: Tensor) -> Template:
    """Return the template of a (4,) box on (h, w, T) tokens."""
    unit_tokens, centre, size = F.normalize(tokens.float(), dim=-1), (box[:2] + box[2:]) / 2, box_wh(box)
    offsets = box.new_tensor([[x[0], y[0], x[1], y[1]] for x, y in product(THIRDS, THIRDS)])
    parts = _cores(unit_tokens, centre.repeat(2) + offsets * size.repeat(2), 1.0)
    template = Template(parts, _cores(unit_tokens, box[None])[0], (float(size[0]), float(size[1])))
    return template._replace(
        own_score=max(0.3, float(_scores(unit_tokens, template, centre[:1], centre[1:], [1])[0, 4]))
    )


def match(tokens: Tensor, examples: Sequence[Template], counter_examples: Sequence[Template]) -> tuple[Tensor, Tensor]:
    """Return the (K, 4) boxes in (h, w, T) tokens that look most like the examples, and their (K,) scores up to 1."""
    unit_tokens, (rows, columns) = F.normalize(tokens.float(), dim=-1), tokens.shape[:2]
    xs, ys = (torch.arange(STRIDE, count, STRIDE, device=tokens.device) for count in (columns, rows))
    table = torch.cat([_scores(unit_tokens, template, xs, ys, SCALES) for template in examples])
    table = table[table[:, 4].topk(min(CANDIDATES * len(examples), len(table))).indices]
    boxes = clip_boxes(table[:, :4], columns, rows)
    kept = nms(boxes, table[:, 4], NMS_IOU)[:MAX_MATCHES]
    boxes, scores = boxes[kept], table[kept, 4].clamp(0, 1)
    if counter_examples:
        cores = _cores(unit_tokens, boxes)
        alike, unlike = ((cores @ torch.stack([t.core for t in own]).T).amax(1) for own in (examples, counter_examples))
        scores = torch.where(unlike > alike, VETO * scores, scores)
    # Soft NMS on what is left, since a window beside an object still scores by the part that it covers.
    return boxes, scores * (1 - pairwise_ioa(boxes, boxes).tril(-1).amax(dim=1) / MAX_INSIDE).clamp(min=0).sqrt()
