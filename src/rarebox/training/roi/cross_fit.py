"""Cross-fitting: two quick heads, each trained on half of the images, so that every RoI has one that never saw it."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from rarebox.config.methods import Stage
from rarebox.model.device import seeded_init
from rarebox.model.roi_head import Classifier, RoIHead, mlp_trunk
from rarebox.training.engine.checkpoints import MemoryStore
from rarebox.training.engine.run import Run
from rarebox.training.roi.completeness import Completeness
from rarebox.training.roi.criterion import ClassCounts, HeadCriterion
from rarebox.training.roi.table import RoITable
from rarebox.training.roi.train_head import RoISampler, head_steps, train_head

STAGE = Stage("cross-fitting", margins="prior")
QUICK_DIM = 128


def split_by_image(table: RoITable, box_counts: Tensor) -> list[Tensor]:
    """Return the row masks of two halves that share no image and divide each rare class evenly.

    A table of one image cannot be split, and gives one mask.
    """
    images, place = table.image.unique(return_inverse=True)
    order = (F.pad(box_counts, (0, 1), value=torch.inf) + torch.arange(len(box_counts) + 1) / 1e4).to(place.device)
    rarest = order.new_full((len(images),), torch.inf).scatter_reduce(0, place, order[table.labels], "amin")
    is_odd = (rarest.argsort(stable=True).argsort() % 2 == 1)[place]
    return [is_odd, ~is_odd] if len(images) > 1 else [~is_odd]


def quick_head(table: RoITable, completeness: Completeness, effort: float, run: Run) -> RoIHead:
    """Return a small ETF head after a few seconds of training on the table, without pseudo-labels or checkpoints."""
    counts, run = completeness.box_counts, replace(run, store=MemoryStore())
    with seeded_init(run.seed):
        trunk = mlp_trunk(table.features.shape[1], QUICK_DIM)
        head = RoIHead(trunk, QUICK_DIM, Classifier(QUICK_DIM, len(counts), "etf"))
    boxes = torch.cat([counts, counts.sum()[None]])
    criterion = HeadCriterion(head.to(run.device), STAGE, ClassCounts(boxes, boxes), run.generator)
    sampler = RoISampler.of(table, counts.sqrt(), completeness, infer=False)
    train_head(STAGE.name, criterion, sampler, head_steps(len(counts), effort), run)
    return head
