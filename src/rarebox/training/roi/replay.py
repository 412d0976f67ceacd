"""The bounded summary of its training that a model keeps for `add`. It holds features, never pixels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from rarebox.training.roi.table import RoITable, balanced_subsample

OBJECTS, NEAR_MISSES, OTHERS = 5000, 2000, 3000  # regions
EXAMPLES = 48  # or one of each added class, if that is more

# Labels from 0 are the outcomes of `IncrementalHead`, which keep their numbers as classes come.
HARD_NEGATIVE, NOT_ADDED_CLASS, BACKGROUND = -3, -2, -1


class Exemplar(NamedTuple):
    """A view that was given to `add`, as the proposer reads it. Without boxes it is a correction."""

    tokens: Tensor  # (h, w, T) in half precision
    boxes: Tensor  # (G, 4)
    labels: Tensor  # (G,)
    ignored: Tensor  # (I, 4)


def groups_of(examples: Sequence[Exemplar]) -> Tensor:
    """Return the class that each example stands for, which is its commonest, or BACKGROUND."""
    return torch.tensor([e.labels.mode().values if len(e.labels) else BACKGROUND for e in examples], dtype=torch.long)


@dataclass(frozen=True)
class ReplayBuffer:
    regions: RoITable
    examples: Sequence[Exemplar] = ()

    def tensors(self) -> dict[str, Tensor]:
        parts = {"regions": vars(self.regions)} | {f"example{n}": e._asdict() for n, e in enumerate(self.examples)}
        return {f"{part}.{name}": column for part, columns in parts.items() for name, column in columns.items()}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "ReplayBuffer":
        parts: dict[str, dict[str, Tensor]] = {}
        for key, column in tensors.items():
            part, name = key.split(".")
            parts.setdefault(part, {})[name] = column
        return cls(RoITable(**parts["regions"]), [Exemplar(**parts[f"example{n}"]) for n in range(len(parts) - 1)])

    def bounded(self) -> "ReplayBuffer":
        """Keep rare classes whole, a fair sample of the others, and the background that looks most like an object."""
        table, generator = self.regions.to("cpu"), torch.Generator().manual_seed(0)
        is_background = table.labels == BACKGROUND
        kept = [table[~is_background][balanced_subsample(table.labels[~is_background], OBJECTS, generator)]]
        for rows, most in ((is_background & ~table.apart, NEAR_MISSES), (is_background & table.apart, OTHERS)):
            part = table[rows]
            urgency = part.objectness.square() / torch.empty(len(part)).exponential_(generator=generator)
            kept.append(part[urgency.topk(min(most, len(part))).indices])
        regions, groups = RoITable.joined(kept), groups_of(self.examples)
        chosen = balanced_subsample(groups, max(EXAMPLES, len(groups.unique())), generator)
        return ReplayBuffer(
            replace(regions, view=torch.zeros_like(regions.view)), [self.examples[n] for n in chosen.tolist()]
        )


def relabelled(table: RoITable, outcomes: Tensor) -> RoITable:
    """Return the table with each label looked up."""
    return replace(table, labels=outcomes.to(table.labels.device)[table.labels])
