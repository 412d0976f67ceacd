"""The bounded summary of its training that a model keeps for `add`. It holds features, never pixels."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rarebox.training import cluster
from rarebox.training.regions import RegionTable, fair_sample

OBJECTS, NEAR_MISSES, OTHERS = 5000, 2000, 3000  # regions
BACKGROUND_PATCHES, OBJECT_PATCHES = 5000, 4000

# Labels from 0 are the outcomes of `Addition`, which keep their numbers as classes come.
FALSE_ALARM, DENIED, BACKGROUND = -3, -2, -1


@dataclass(frozen=True)
class Patches:
    """What teaches the finder of added classes. P: patches, of four cells each."""

    summaries: Tensor  # (P, D) in half precision
    qualities: Tensor  # (P, 4) the objectness to predict
    weights: Tensor  # (P, 4)
    labels: Tensor  # (P,) of the object, or BACKGROUND

    def __getitem__(self, rows: Tensor) -> "Patches":
        return Patches(*(column[rows] for column in vars(self).values()))

    @staticmethod
    def joined(parts: list["Patches"]) -> "Patches":
        return Patches(*(torch.cat(columns) for columns in zip(*(vars(part).values() for part in parts), strict=True)))

    def gathered(self) -> "Patches":
        return Patches(*map(cluster.gather, vars(self).values()))


@dataclass(frozen=True)
class Memory:
    regions: RegionTable
    patches: Patches | None  # None where the proposer is not dense

    def tensors(self) -> dict[str, Tensor]:
        parts = {"regions": vars(self.regions), "patches": vars(self.patches) if self.patches else {}}
        return {f"{part}.{name}": column for part, columns in parts.items() for name, column in columns.items()}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "Memory":
        regions, patches = (
            {name.removeprefix(part): column for name, column in tensors.items() if name.startswith(part)}
            for part in ("regions.", "patches.")
        )
        return cls(RegionTable(**regions), Patches(**patches) if patches else None)

    def bounded(self) -> "Memory":
        """Keep rare classes whole, a fair sample of the others, and the background that looks most like an object."""
        table, generator = self.regions.to("cpu"), torch.Generator().manual_seed(0)
        is_background = table.labels == BACKGROUND
        kept = [table[~is_background][fair_sample(table.labels[~is_background], OBJECTS, generator)]]
        for part, most in (
            (table[is_background & ~table.apart], NEAR_MISSES),
            (table[is_background & table.apart], OTHERS),
        ):
            urgency = part.objectness.square() / torch.empty(len(part)).exponential_(generator=generator)
            kept.append(part[urgency.topk(min(most, len(part))).indices])
        regions, patches = RegionTable.joined(kept), self.patches
        if patches is not None:
            parts = (
                (patches[patches.labels == BACKGROUND], BACKGROUND_PATCHES),
                (patches[patches.labels >= 0], OBJECT_PATCHES),
            )
            patches = Patches.joined([part[fair_sample(part.labels, most, generator)] for part, most in parts])
        return Memory(replace(regions, view=torch.zeros_like(regions.view)), patches)


def relabelled(table: RegionTable, outcomes: Tensor) -> RegionTable:
    """Return the table with each label looked up."""
    return replace(table, labels=outcomes.to(table.labels.device)[table.labels])
