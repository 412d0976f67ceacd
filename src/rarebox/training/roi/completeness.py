"""How completely each class is marked in each view: as the labels state it, or else as the evidence suggests.

V: views. C: classes. A *doubt* runs from 0, where whatever is unmarked is not of the class, to 1, where it may well be.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from rarebox.training.augment.views import PRESUMED, UNLABELLED, TargetEncoder, View

PRIOR_UNMARKED = 3.0  # objects of each class that are assumed to be unmarked before any is seen
UNLABELLED_ODDS = 3.0  # log: where a class is not labelled, it is far commoner than its few boxes say
MISSED_ODDS = -1.0  # log: anywhere, an object may have been overlooked
# The fraction of unmarked objects that a detector's false positives alone suggest, and that which leaves no doubt.
NOISE_FRACTION, PARTLY_MARKED_FRACTION = 0.05, 0.25


@dataclass(frozen=True)
class Completeness:
    """What is known of the objects that have no box."""

    marking: Tensor  # (V, C) UNLABELLED, PRESUMED or COMPLETE
    box_counts: Tensor  # (C,)
    found_ratio: Tensor  # (C,) likely objects without a box for each one with a box, in the views that are PRESUMED

    @classmethod
    def stated(cls, views: Sequence[View], encoder: TargetEncoder) -> "Completeness":
        """Return what the labels of the views state, with no evidence of unmarked objects."""
        none = torch.zeros(0, len(encoder.box_counts), dtype=torch.int8)
        return cls(
            torch.cat([none, *(encoder.marking(view)[None] for view in views)]),
            encoder.box_counts,
            0 * encoder.box_counts,
        )

    def to(self, device: torch.device) -> "Completeness":
        """Return the same on that device."""
        return Completeness(self.marking.to(device), self.box_counts.to(device), self.found_ratio.to(device))

    def before_search(self) -> "Completeness":
        """Return the state before there is evidence, in which only a statement makes a class complete."""
        return replace(self, found_ratio=torch.ones_like(self.found_ratio))

    def unmarked_fraction(self, index: int) -> float:
        """Return the fraction of a class's objects that the evidence says have no box, where the class is PRESUMED."""
        return round(float(self.found_ratio[index] / (1 + self.found_ratio[index])), 2)

    def is_mostly_unmarked(self, view: int) -> bool:
        """Say whether the view labels a class of which the search found more objects without a box than with one."""
        return bool(((self.marking[view] == PRESUMED) & (self.found_ratio > 1)).any())

    @cached_property
    def _unmarked_ratio(self) -> Tensor:
        return self.found_ratio + PRIOR_UNMARKED / self.box_counts.clamp(min=1)

    def log_odds(self, views: Tensor) -> Tensor:
        """Return (..., C): the log-odds that an unmarked object in those views is of each class, against its prior.

        The evidence understates how much of a class is unmarked, so the doubt sets the odds. But beside a class that is
        not labelled, the evidence may be that class's objects, and is taken as it is.
        """
        marking = self.marking[views]
        has_unlabelled = ((marking == UNLABELLED) & (self.box_counts > 0)).any(dim=-1, keepdim=True)
        by_evidence = self._unmarked_ratio.log().clamp(MISSED_ODDS, UNLABELLED_ODDS)
        by_doubt = MISSED_ODDS + self._doubt_by_class * (UNLABELLED_ODDS - MISSED_ODDS)
        presumed = torch.where(has_unlabelled, by_evidence, by_doubt)
        odds = torch.where(
            marking == UNLABELLED, UNLABELLED_ODDS, torch.where(marking == PRESUMED, presumed, MISSED_ODDS)
        )
        return odds.masked_fill(self.box_counts == 0, MISSED_ODDS)

    @cached_property
    def _doubt_by_class(self) -> Tensor:
        fraction = self._unmarked_ratio / (1 + self._unmarked_ratio)
        return ((fraction - NOISE_FRACTION) / (PARTLY_MARKED_FRACTION - NOISE_FRACTION)).clamp(0, 1)

    def doubt(self, views: Tensor | int) -> Tensor:
        """Return the (..., C) doubts of the views with those indices. A class without boxes cannot be looked for."""
        marking = self.marking[views]
        return ((marking == UNLABELLED) + (marking == PRESUMED) * self._doubt_by_class) * (self.box_counts > 0)

    @cached_property
    def doubt_by_view(self) -> Tensor:
        """The (V,) largest doubt of any class."""
        return torch.cat([self.doubt(some).amax(dim=1) for some in torch.arange(len(self.marking)).split(4096)])

    @cached_property
    def background_weights(self) -> Tensor:
        """The (V,) weight of background far from any box. It is low where common classes are not labelled at all.

        The weights are relative to the better views, since some background is needed even if every view is like that.
        """
        shares = self.box_counts / self.box_counts.sum().clamp(min=1)
        labelled = 1.05 - torch.cat([(some == UNLABELLED).float() @ shares for some in self.marking.split(4096)])
        return (labelled / labelled.quantile(0.75)).clamp(max=1).square()
