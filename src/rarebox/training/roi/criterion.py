"""What a stage asks of the region head, for every preset. R: regions. N: classes plus background."""

import copy
from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rarebox.config.methods import Stage
from rarebox.data.dataset import Dataset
from rarebox.geometry import losses
from rarebox.geometry.centres import separation
from rarebox.geometry.margins import adapted_margins, prior_margins
from rarebox.geometry.statistics import cosines
from rarebox.model.device import mixed_precision
from rarebox.model.roi_head import HeadOutput, RoIHead

CONSISTENCY_WEIGHT = 0.1
SURE = 0.85  # the belief from which an unmarked region teaches its class


@dataclass(frozen=True)
class RoIBatch:
    features: Tensor  # (R, ...) as the pooler gives them
    labels: Tensor  # (R,)
    deltas: Tensor  # (R, 4) that lead to the labelled box
    regress: Tensor  # (R,) 1 where those count, else 0
    # (R, N) log-weights of what each region may be: above 0 for a class left unmarked, -inf for what it cannot be.
    possible: Tensor | None = None
    unvaried: Tensor | None = None  # the features before augmentation, by which those regions are judged


@dataclass(frozen=True)
class ClassCounts:
    """How common each class is in a stage's data, before any resampling."""

    boxes: Tensor  # (N,) with background's pseudo-count
    images: Tensor  # (N,) with all the images for background

    @classmethod
    def of(cls, dataset: Dataset, background_count: float) -> "ClassCounts":
        images = Counter(name for sample in dataset.samples for name in set(sample.labels))
        return cls(
            torch.tensor([*dataset.box_counts().values(), background_count], dtype=torch.float),
            torch.tensor([*(images[name] for name in dataset.classes), len(dataset.samples)]),
        )

    @property
    def margins(self) -> Tensor:
        return prior_margins(self.boxes.clamp(min=1e-3))


class HeadCriterion(nn.Module):
    """Maps regions to the head's losses. Making one sets which of the head's parameters learn."""

    prior: Tensor
    background_rates: Tensor

    def __init__(self, head: RoIHead, stage: Stage, counts: ClassCounts, retained: RoIHead | None = None) -> None:
        super().__init__()
        self.head, self.stage = head, stage
        self.teacher = copy.deepcopy(head).requires_grad_(False) if stage.distil else None
        self.retained = retained.requires_grad_(False) if retained else None
        self.theta = nn.Parameter(torch.zeros(len(counts.boxes))) if stage.margins == "learned" else None
        self.register_buffer("prior", counts.margins * (stage.margins != "none"))
        # LVIS's groups: rare up to 10 images, common up to 100.
        self.register_buffer("background_rates", 0.1 ** ((counts.images <= 10).float() + (counts.images <= 100)))
        self.to(head.box.weight.device)

        head.dropout.p = stage.dropout
        head.requires_grad_(stage.trains in ("everything", "head"))
        head.classifier.requires_grad_(True)
        head.classifier.learned.requires_grad_(head.classifier.learned.numel() > 0)
        head.box.requires_grad_(stage.trains != "classifier")
        head.classifier.unknown.copy_((counts.boxes == 0) & (stage.data == "base"))
        self.base_columns = (~retained.classifier.unknown[:-1]).nonzero()[:, 0] if retained else None

    @property
    def margins(self) -> Tensor:
        return self.prior if self.theta is None else adapted_margins(self.prior, self.theta)

    @torch.no_grad()
    def _targets(self, regions: RoIBatch) -> Tensor:
        """Return (R, N) shares. What the labels leave open goes by the head's own belief, or by its teacher's."""
        targets = F.one_hot(regions.labels, len(self.prior)).float()
        if regions.possible is None and self.teacher is None:
            return targets
        logits = (self.teacher or self.head)(regions.features if regions.unvaried is None else regions.unvaried).logits
        counted = torch.ones_like(targets[:, :1])
        if regions.possible is not None:
            targets, favoured = (logits - self.prior + regions.possible).softmax(dim=1), regions.possible > 0
            counted = ((targets * favoured).amax(dim=1, keepdim=True) > SURE) | ~favoured.any(dim=1, keepdim=True)
        return counted * (losses.distillation_targets(targets, logits, self.prior) if self.teacher else targets)

    def class_loss(self, output: HeadOutput, targets: Tensor) -> Tensor:
        classifier = self.head.classifier
        if self.stage.loss == "acsl":
            return losses.acsl_loss(output.logits, targets, self.background_rates)
        if self.stage.loss == "cross-entropy":
            return losses.margin_loss(output.logits, targets, self.margins)
        closeness = classifier.one_background(cosines(output.projected.float(), classifier.centres))
        # The logits' term is zero. It keeps a bias and learned margins in the graph, as DDP requires.
        return losses.dot_regression_loss(closeness, targets) + 0 * (output.logits - self.margins).mean()

    def forward(self, regions: RoIBatch) -> dict[str, Tensor]:
        with mixed_precision(regions.features.device):
            return self._losses(regions)

    def _losses(self, regions: RoIBatch) -> dict[str, Tensor]:
        features = regions.features
        output = self.head(features)
        column = regions.labels.clamp(max=output.deltas.shape[1] - 1)
        deltas = output.deltas.gather(1, column[:, None, None].expand(-1, 1, 4))[:, 0]
        found = {
            "class": self.class_loss(output, self._targets(regions)),
            "box": ((deltas - regions.deltas).abs().sum(dim=1) * regions.regress).mean(),
        }
        if self.head.classifier.kind == "online":
            found["separation"] = -separation(self.head.classifier.centres)
        if self.retained is not None:
            before, now = self.retained(features).logits[:, self.base_columns], output.logits[:, self.base_columns]
            found["consistency"] = CONSISTENCY_WEIGHT * losses.consistency_loss(now, before)
        return found
