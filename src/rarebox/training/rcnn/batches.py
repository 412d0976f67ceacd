"""The paper preset's data loader: images sampled, flipped, resized, sharded and cut into micro-batches.

B: images of a micro-batch. G: objects. I: ignored boxes. Empty boxes pad G and I.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rarebox.data.dataset import Sample
from rarebox.data.sampling import endless_indices
from rarebox.data.transforms import ResizeSpec
from rarebox.prefetch import batched, prefetched
from rarebox.training.augment.views import Crop, TargetEncoder, Targets, View
from rarebox.training.engine import distributed
from rarebox.training.engine.run import seed_of
from rarebox.training.rcnn.mpsr import ObjectPyramids, object_pyramids_of

FULL_SIZE = 1333
SHORT_SIDE_STEP = 32  # at the full size


class MicroBatch(NamedTuple):
    """The images that go through the network at once. Gradients accumulate over those of a batch."""

    pixels: Tensor  # (B, H, W, 3)
    sizes_wh: Tensor  # (B, 2) of each image, without its padding
    boxes: Tensor  # (B, G, 4)
    labels: Tensor  # (B, G)
    ignored: Tensor  # (B, I, 4)
    weight: float = 1.0  # of its losses, so that every image of the batch counts the same
    object_pyramids: ObjectPyramids | None = None

    @classmethod
    def of(cls, pixels: Tensor, sizes_wh: Sequence[tuple[int, int]], targets: Sequence[Targets]) -> "MicroBatch":
        """Return the micro-batch of padded pixels and each image's targets."""

        def padded(rows: list[Tensor], least: int) -> Tensor:
            return pad_sequence([*rows, rows[0].new_zeros(least, *rows[0].shape[1:])], batch_first=True)[:-1]

        boxes, labels = padded([own.boxes for own in targets], 1), padded([own.labels for own in targets], 1)
        return cls(pixels, torch.tensor(sizes_wh).float(), boxes, labels, padded([own.ignored for own in targets], 0))

    def to(self, device: torch.device) -> "MicroBatch":
        """Return the micro-batch on that device, without waiting for the copy."""

        def sent(tensor: Tensor) -> Tensor:
            # Only a copy from pinned memory lets the host go on.
            return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)

        object_pyramids = self.object_pyramids and ObjectPyramids(
            [*map(sent, self.object_pyramids.pixels)], sent(self.object_pyramids.labels)
        )
        pixels, sizes_wh, boxes, labels, ignored = map(sent, self[:5])
        return MicroBatch(pixels, sizes_wh, boxes, labels, ignored, self.weight, object_pyramids)


def training_sizes(image_size: int, short_sides: tuple[int, int]) -> list[ResizeSpec]:
    """Return the sizes among which each image's is drawn."""
    sides = [*range(min(short_sides), max(short_sides), SHORT_SIDE_STEP), max(short_sides)]
    return [ResizeSpec(image_size, max(1, round(side * image_size / FULL_SIZE))) for side in sides]


@dataclass(frozen=True)
class Batches:
    """A stage's batches. They depend on the seed and the step alone, and not on the number of processes."""

    samples: Sequence[Sample]
    repeats: NDArray[np.float64]
    sizes: Sequence[ResizeSpec]
    batch_size: int  # at least the number of processes
    micro_batch_size: int
    pyramid_sides: Sequence[int]
    encoder: TargetEncoder
    seed: int

    def _aspect_grouped(self) -> Iterator[list[Sample]]:
        """Yield batches of wide images and batches of upright ones, since padding one to the other wastes a third."""
        waiting: dict[bool, list[Sample]] = {False: [], True: []}
        for index in endless_indices(self.repeats, self.seed):
            sample = self.samples[index]
            wide = sample.size_wh[0] > sample.size_wh[1]
            waiting[wide].append(sample)
            if len(waiting[wide]) == self.batch_size:
                yield waiting[wide]
                waiting[wide] = []

    def crops(self, first: int) -> Iterator[list[Crop]]:
        """Yield this process's images of each step from `first` on, with those of like size side by side."""
        for step, samples in enumerate(islice(self._aspect_grouped(), first, None), first):
            rng = random.Random(seed_of(self.seed, step))
            crops = [
                Crop(s, (0, 0, *s.size_wh), rng.choice(self.sizes).of(s.size_wh), mirrored=rng.random() < 0.5)
                for s in samples
            ]
            yield sorted(distributed.shard(crops), key=lambda crop: min(crop.size_wh))

    def _micro_batch(self, job: tuple[list[Crop], float, int]) -> MicroBatch:
        crops, weight, seed = job
        sizes = [crop.size_wh for crop in crops]
        canvas = max(width for width, _ in sizes), max(height for _, height in sizes)
        views = [View((crop,), canvas) for crop in crops]
        pixels = torch.from_numpy(np.stack([view.render() for view in views]))
        object_pyramids = object_pyramids_of(crops, self.pyramid_sides, self.encoder.class_index, random.Random(seed))
        return MicroBatch.of(pixels, sizes, [*map(self.encoder, views)])._replace(
            weight=weight, object_pyramids=object_pyramids
        )

    def from_step(self, first: int) -> Iterator[list[MicroBatch]]:
        """Yield this process's micro-batches of each step. Other threads decode those of the next steps meanwhile."""
        own = len(distributed.shard(range(self.batch_size)))
        count = -(-own // self.micro_batch_size)

        def jobs() -> Iterator[tuple[list[Crop], float, int]]:
            for step, crops in enumerate(self.crops(first), first):
                for number in range(count):
                    some = crops[own * number // count : own * (number + 1) // count]
                    weight = len(some) * count * distributed.world_size() / self.batch_size
                    yield some, weight, seed_of(self.seed, step, distributed.rank(), number)

        return batched(prefetched(self._micro_batch, jobs()), count)
