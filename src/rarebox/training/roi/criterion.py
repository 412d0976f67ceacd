"""The RoI head's losses, for every preset and method. R: RoIs. N: classes plus background."""

import copy
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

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
EXCLUDED_BELOW = 0.1  # the probability under which an unmarked RoI is trained not to be a class
PSEUDO_LABEL_CONFIDENCE = 0.85  # the probability from which an unmarked RoI trains its class


class RoIBatch(NamedTuple):
    """The RoIs of one training step."""

    features: Tensor  # (R, ...) as the pooler gives them
    labels: Tensor  # (R,)
    deltas: Tensor  # (R, 4) that lead to the labelled box
    regress: Tensor  # (R,) 1 where those count, else 0
    # (R, N) log-weights of what each RoI may be: above 0 for a class left unmarked, -inf for what it cannot be.
    label_log_prior: Tensor | None = None
    clean_features: Tensor | None = None  # the features before augmentation, by which pseudo-labels are chosen


@dataclass(frozen=True)
class ClassCounts:
    """How common each class is in a stage's data, before any resampling."""

    boxes: Tensor  # (N,) with background's pseudo-count
    images: Tensor  # (N,) with all the images for background

    @classmethod
    def of(cls, dataset: Dataset, background_count: float) -> "ClassCounts":
        """Count a dataset's boxes and images."""
        images = Counter(name for sample in dataset.samples for name in set(sample.labels))
        return cls(
            torch.tensor([*dataset.box_counts().values(), background_count], dtype=torch.float),
            torch.tensor([*(images[name] for name in dataset.classes), len(dataset.samples)]),
        )

    @property
    def margins(self) -> Tensor:
        """DiGeo's prior margins (Eq. 2)."""
        return prior_margins(self.boxes.clamp(min=1e-3))


class HeadCriterion(nn.Module):
    """The class and box losses of one stage. Constructing it also freezes the layers that the stage leaves alone."""

    prior: Tensor
    background_rates: Tensor

    def __init__(
        self,
        head: RoIHead,
        stage: Stage,
        counts: ClassCounts,
        generator: torch.Generator | None = None,
        base_head: RoIHead | None = None,
    ) -> None:
        super().__init__()
        self.head, self.stage, self.generator = head, stage, generator
        self.teacher = copy.deepcopy(head).requires_grad_(False) if stage.distil else None
        self.base_head = base_head.requires_grad_(False) if base_head else None
        self.theta = nn.Parameter(torch.zeros(len(counts.boxes))) if stage.margins == "learned" else None
        self.register_buffer("prior", counts.margins * (stage.margins != "none"))
        # LVIS's groups: rare up to 10 images, common up to 100.
        self.register_buffer("background_rates", 0.1 ** ((counts.images <= 10).float() + (counts.images <= 100)))
        self.to(head.box.weight.device)

        head.requires_grad_(stage.trains in ("everything", "head"))
        head.classifier.requires_grad_(True)
        head.classifier.learned.requires_grad_(head.classifier.learned.numel() > 0)
        head.box.requires_grad_(stage.trains != "classifier")
        head.classifier.unseen_mask.copy_((counts.boxes == 0) & (stage.data == "base"))
        self.base_columns = (~base_head.classifier.unseen_mask[:-1]).nonzero()[:, 0] if base_head else None

    @property
    def margins(self) -> Tensor:
        """The (N,) margins: the prior's, or those that the student learns."""
        return self.prior if self.theta is None else adapted_margins(self.prior, self.theta)

    @torch.no_grad()
    def _targets(self, rois: RoIBatch) -> tuple[Tensor, Tensor | None]:
        """Return (R, N) soft targets, and (R, N) flags of the classes that unmarked and rejected RoIs are not.

        The targets are the labels, confident pseudo-labels, and in distillation the teacher's probabilities too.
        """
        targets, log_prior = F.one_hot(rois.labels, len(self.prior)).float(), rois.label_log_prior
        if log_prior is None and self.teacher is None:
            return targets, None
        features = rois.features if rois.clean_features is None else rois.clean_features
        logits, counted, excluded = (self.teacher or self.head)(features).logits, torch.ones_like(targets[:, :1]), None
        if log_prior is not None:
            targets, favoured = (logits - self.prior + log_prior).softmax(dim=1), log_prior > 0
            is_sure = (targets * favoured).amax(dim=1, keepdim=True) > PSEUDO_LABEL_CONFIDENCE
            counted = is_sure | ~favoured.any(dim=1, keepdim=True)
            # Only a teacher has had the time to learn from the unmarked objects which of them are of a rare class.
            unlikely = (targets < EXCLUDED_BELOW) & favoured if self.teacher else torch.zeros_like(favoured)
            excluded = (unlikely | log_prior.isinf()) & (log_prior.isfinite().sum(dim=1, keepdim=True) > 1)
        return counted * (
            losses.distillation_targets(targets, logits, self.prior) if self.teacher else targets
        ), excluded

    def class_loss(self, output: HeadOutput, targets: Tensor) -> Tensor:
        """Return the stage's classification loss against (R, N) soft targets."""
        classifier = self.head.classifier
        if self.stage.loss == "acsl":
            return losses.acsl_loss(output.logits, targets, self.background_rates, self.generator)
        if self.stage.loss == "cross-entropy":
            return losses.margin_loss(output.logits, targets, self.margins)
        closeness = classifier.merge_backgrounds(cosines(output.projected.float(), classifier.centres))
        # The logits' term is zero. It keeps a bias and learned margins in the graph, as DDP requires.
        return losses.dot_regression_loss(closeness, targets) + 0 * (output.logits - self.margins).mean()

    def forward(self, rois: RoIBatch) -> dict[str, Tensor]:
        """Return the losses by name."""
        with mixed_precision(rois.features.device):
            return self._losses(rois)

    def _losses(self, rois: RoIBatch) -> dict[str, Tensor]:
        features = rois.features
        output = self.head(features, self.stage.dropout, self.generator)
        column = rois.labels.clamp(max=output.deltas.shape[1] - 1)
        deltas = output.deltas.gather(1, column[:, None, None].expand(-1, 1, 4))[:, 0]
        targets, excluded = self._targets(rois)
        terms = {
            "class": self.class_loss(output, targets),
            "box": ((deltas - rois.deltas).abs().sum(dim=1) * rois.regress).mean(),
        }
        if excluded is not None:
            terms["exclusion"] = losses.exclusion_loss(output.logits, excluded)
        if self.head.classifier.kind == "online":
            terms["separation"] = -separation(self.head.classifier.centres)
        if self.base_head is not None:
            before, now = self.base_head(features).logits[:, self.base_columns], output.logits[:, self.base_columns]
            terms["consistency"] = CONSISTENCY_WEIGHT * losses.consistency_loss(now, before)
        return terms
