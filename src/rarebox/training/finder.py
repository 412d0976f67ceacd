"""Where added classes are: a small network over what the frozen proposer knows at each patch."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from rarebox.geometry.statistics import class_means
from rarebox.model.boxes import iou
from rarebox.model.dense import DenseProposer, patch_summaries, to_patches
from rarebox.training.cells import LIKENESS, quality_focal_loss
from rarebox.training.loop import Schedule, fit, seed_of
from rarebox.training.memory import BACKGROUND, Patches
from rarebox.training.run import Run
from rarebox.training.whitening import likeness_probes

STEPS, BATCH, RATE = 400, 256, 3e-3
OBJECT_SHARE = 0.25  # of a batch
NOISE = 0.3
EACH_VIEW = 150  # patches on and around its objects


@torch.no_grad()
def _patches(proposer: DenseProposer, features: Tensor, targets: Tensor) -> tuple[Patches, Tensor]:
    """Return all of a view's patches as background, and the proposer's own objectness at each."""
    tokens = proposer.tokens(features[None])
    cells = proposer(tokens)
    by_cell = iou(cells.boxes, targets[..., :4]) * targets[..., 6], targets[None, ..., 5], cells.logits.sigmoid()
    qualities, weights, objectness = (to_patches(values[..., None]).flatten(0, 2).cpu() for values in by_cell)
    summaries = patch_summaries(tokens, cells).flatten(0, 2).half().cpu()
    return Patches(summaries, qualities, (weights > 0).float(), torch.full((len(weights),), BACKGROUND)), objectness


def _draw(chances: Tensor, count: int) -> Tensor:
    keys = chances / torch.empty(len(chances)).exponential_(generator=torch.Generator().manual_seed(len(chances)))
    return keys.topk(min(count, int((chances > 0).sum()))).indices


def background_patches(proposer: DenseProposer, features: Tensor, targets: Tensor, count: int) -> Patches:
    """Return some of a view's background, most often what looks like an object."""
    patches, objectness = _patches(proposer, features, targets)
    is_background = (to_patches(targets[None, ..., 4:5]).flatten(0, 2).cpu() == 0).all(dim=1) & patches.weights.all(1)
    return patches[_draw(is_background * (0.05 + objectness.amax(dim=1)), count)]


def object_patches(proposer: DenseProposer, features: Tensor, targets: Tensor, labels: Tensor) -> Patches:
    """Return patches on and around a view's objects. `labels` gives each patch its nearest object's."""
    patches, _ = _patches(proposer, features, targets)
    weights = to_patches(targets[None, ..., 5:6]).flatten(0, 2).cpu()
    patches = Patches(patches.summaries, patches.qualities, patches.weights, labels.cpu())
    return patches[_draw(weights.amax(dim=1).sqrt(), EACH_VIEW)]


class _Objective(nn.Module):
    def __init__(self, finder: nn.Module) -> None:
        super().__init__()
        self.finder = finder

    def forward(self, patches: Patches) -> dict[str, Tensor]:
        inputs = patches.summaries.float()
        logits = self.finder(inputs + NOISE * torch.randn_like(inputs))
        return {"objectness": (quality_focal_loss(logits, patches.qualities) * patches.weights).mean()}


def train_finder(finder: nn.Module, patches: Patches, effort: float, run: Run) -> None:
    """Teach the finder every added class at once, whenever each came."""
    is_object, summaries = patches.labels >= 0, patches.summaries.float()
    _, labels = patches.labels[is_object].unique(return_inverse=True)
    chances = torch.zeros(len(summaries))
    chances[is_object] = OBJECT_SHARE / torch.bincount(labels)[labels] / (labels.max() + 1)
    if (~is_object).sum() > 1:
        # The remembered background may hold these classes, unmarked.
        central = patches.qualities[is_object].amax(dim=1) > 0.3
        means = class_means(summaries[is_object][central], labels[central], int(labels.max()) + 1)
        probes = likeness_probes(summaries[~is_object], means)[:, labels[central].unique()]
        likeness = torch.nn.functional.pad(summaries @ probes[:-1] + probes[-1], (0, 1)).amax(dim=1)
        clear = ~is_object & (likeness < LIKENESS)
        chances[clear] = (1 - OBJECT_SHARE) / clear.sum()
    steps, device = max(1, round(STEPS * effort)), next(finder.parameters()).device
    generator = torch.Generator().manual_seed(seed_of(run.seed, "finder"))
    draws = torch.multinomial(chances, steps * BATCH, True, generator=generator).view(steps, BATCH).to(device)
    on_device = Patches(*(column.to(device) for column in vars(patches).values()))

    def batches(first: int) -> Iterator[list[Patches]]:
        return ([on_device[rows]] for rows in draws[first:])

    optimiser = torch.optim.AdamW(finder.requires_grad_(True).parameters(), weight_decay=0.5, fused=True)
    fit("finder", _Objective(finder), batches, [optimiser], Schedule(steps, RATE, min(20, steps // 4)), run)
