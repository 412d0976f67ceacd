"""Fine-tunes the detectors that Rarebox is compared with, on the same labels and at the same image size.

Each is scored half way and at the end, which shows how near it is to convergence. The end is its result.
"""

import random
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from tasks import ACCURACY, Ledger, Task, find_tasks, parser
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops import box_convert

from rarebox.config.settings import settings_from
from rarebox.data.dataset import Dataset, Sample
from rarebox.data.images import open_image
from rarebox.data.loading.training_data import load_training_data
from rarebox.data.sampling import default_threshold, endless_indices, repeat_factors
from rarebox.data.transforms import ResizeSpec, resized
from rarebox.detections import Detections
from rarebox.model.device import choose_device, mixed_precision
from rarebox.model.pretrained import weights_path
from rarebox.prefetch import batched, prefetched
from rarebox.training.auto_config import auto_image_size

DEVICE = choose_device()
ZOOMS = (0.7, 0.85, 1.0, 1.15, 1.3)  # scale jitter: one is drawn for each batch
PATCH = 14  # of the `fast` preset's backbone


class Example(NamedTuple):
    pixels: Tensor  # (3, H, W)
    boxes: Tensor  # (B, 4)
    labels: Tensor  # (B,)

    @classmethod
    def of(cls, sample: Sample, size: int, classes: tuple[str, ...]) -> "Example":
        """Decode an image onto the device, with its boxes as fractions of its sides."""
        pixels = resized(open_image(sample.path), (0, 0, *sample.size_wh), ResizeSpec(size).of(sample.size_wh))
        sample = sample.select(~sample.ignored)
        boxes = torch.tensor(sample.boxes / (sample.size_wh * 2)).float()
        labels = torch.tensor([classes.index(name) for name in sample.labels], dtype=torch.long)
        return cls(torch.from_numpy(pixels).permute(2, 0, 1).to(DEVICE), boxes.to(DEVICE), labels.to(DEVICE))

    def augmented(self, zoom: float, mirrored: bool) -> "Example":
        """Return it rescaled and perhaps mirrored, with pixels from 0 to 1."""
        pixels = nn.functional.interpolate(self.pixels[None] / 255, scale_factor=zoom, mode="bilinear", antialias=True)
        x0, y0, x1, y1 = self.boxes.unbind(1)
        if mirrored:
            return Example(pixels[0].flip(2), torch.stack([1 - x1, y0, 1 - x0, y1], 1), self.labels)
        return self._replace(pixels=pixels[0])

    def boxes_in_pixels(self) -> Tensor:
        _, height, width = self.pixels.shape
        return torch.stack([side * column for side, column in zip([width, height] * 2, self.boxes.T, strict=True)], 1)


def return_float32(*modules: nn.Module) -> None:
    """Boxes take the type of these modules' outputs, and bfloat16 would round them by several pixels."""
    for module in modules:
        module.register_forward_hook(lambda _module, _inputs, output: tree_map_only(Tensor, Tensor.float, output))


def faster_rcnn(classes: int, frozen: bool, **options: float) -> FasterRCNN:
    backbone = resnet_fpn_backbone(backbone_name="resnet50", weights=None, trainable_layers=0 if frozen else 3)
    backbone.body.load_state_dict(load_file(weights_path("resnet50.a1_in1k")), strict=False)
    return FasterRCNN(backbone, classes + 1, **options).to(DEVICE)


class Rcnn(nn.Module):
    """torchvision's Faster R-CNN, with a backbone from ImageNet."""

    title, steps, batch_size = "Faster R-CNN R50-FPN", 1500, 8

    def __init__(self, classes: int, size: int, frozen: bool) -> None:
        super().__init__()
        options = {"min_size": size, "max_size": size, "_skip_resize": True, "box_score_thresh": 0.001}
        if frozen:  # fewer regions than torchvision's defaults
            options |= {"rpn_post_nms_top_n_train": 500, "box_batch_size_per_image": 128}
        self.network = faster_rcnn(classes, frozen, **options)
        return_float32(self.network.backbone, self.network.rpn.head, self.network.roi_heads.box_predictor)

    def rate(self, name: str) -> float:
        return 3e-4

    def loss(self, batch: list[Example]) -> Tensor:
        targets = [{"boxes": one.boxes_in_pixels(), "labels": one.labels + 1} for one in batch]
        return sum(self.network([one.pixels for one in batch], targets).values())

    def detect(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (found,) = self.network([pixels])
        sides = found["boxes"].new_tensor([pixels.shape[2], pixels.shape[1]] * 2)
        return found["boxes"] / sides, found["scores"], found["labels"] - 1


class Detr(nn.Module):
    """DETR as trained on COCO, with a new classifier."""

    title, steps, batch_size = "DETR-R50", 1500, 16

    def __init__(self, classes: int, size: int, frozen: bool) -> None:
        from transformers import DetrForObjectDetection

        super().__init__()
        self.network = DetrForObjectDetection.from_pretrained(
            "facebook/detr-resnet-50",
            num_labels=classes,
            ignore_mismatched_sizes=True,
            use_safetensors=True,
            dtype=torch.float32,
        ).to(DEVICE)
        for name, weight in self.network.model.backbone.named_parameters():
            weight.requires_grad_(not frozen and any(f"layer{number}" in name for number in (2, 3, 4)))
        return_float32(self.network.bbox_predictor, self.network.class_labels_classifier)
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406], device=DEVICE)[:, None, None])
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225], device=DEVICE)[:, None, None])

    def rate(self, name: str) -> float:
        return 1e-5 if "backbone" in name else 1e-3 if "class_labels" in name else 1e-4

    def loss(self, batch: list[Example]) -> Tensor:
        height, width = (max(one.pixels.shape[axis] for one in batch) for axis in (1, 2))
        pixels = torch.zeros(len(batch), 3, height, width, device=DEVICE)
        mask = torch.zeros(len(batch), height, width, dtype=torch.long, device=DEVICE)
        for row, one in enumerate(batch):
            _, height, width = one.pixels.shape
            pixels[row, :, :height, :width] = (one.pixels - self.mean) / self.std
            mask[row, :height, :width].fill_(1)
        labels = [{"class_labels": one.labels, "boxes": box_convert(one.boxes, "xyxy", "cxcywh")} for one in batch]
        return self.network(pixel_values=pixels, pixel_mask=mask, labels=labels).loss

    def detect(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        output = self.network(pixel_values=((pixels - self.mean) / self.std)[None])
        chances = output.logits[0].softmax(dim=1)[:, :-1]
        scores, pairs = chances.flatten().topk(100)
        boxes = box_convert(output.pred_boxes[0], "cxcywh", "xyxy")
        return boxes[pairs // chances.shape[1]], scores, pairs % chances.shape[1]


PEERS = {"rcnn": Rcnn, "detr": Detr}


def batches(data: Dataset, size: int, batch_size: int, seed: int) -> Iterator[list[Example]]:
    """Decode every image once, and return augmented batches in which the shots repeat as Rarebox repeats them."""
    examples = list(prefetched(lambda sample: Example.of(sample, round(size * max(ZOOMS)), data.classes), data.samples))
    labels, rng = [sample.labels for sample in data.samples], random.Random(seed)

    def batch(indices: list[int]) -> list[Example]:
        zoom = rng.choice(ZOOMS) / max(ZOOMS)
        return [examples[index].augmented(zoom, rng.random() < 0.5) for index in indices]

    return map(batch, batched(endless_indices(repeat_factors(labels, default_threshold(labels)), seed), batch_size))


def fine_tune(
    peer: Rcnn | Detr, stream: Iterator[list[Example]], steps: int, seconds: float
) -> Iterator[tuple[str, int, float]]:
    """Train with AdamW for the steps or the seconds, whichever end first, and pause half way and at the end.

    Each pause yields its name, and the steps and seconds so far. The rate falls to 0 over the second half.
    """
    by_rate: dict[float, list[Tensor]] = {}
    for name, weight in peer.named_parameters():
        if weight.requires_grad:
            by_rate.setdefault(peer.rate(name), []).append(weight)
    optimiser = torch.optim.AdamW([{"params": some} for some in by_rate.values()], weight_decay=1e-4, fused=True)
    step, spent = 0, 0.0
    for pause, until in (("half way", 0.5), ("end", 1.0)):
        peer.train()
        while (progress := max(step / steps, spent / seconds)) < until:
            started = time.monotonic()
            for group, rate in zip(optimiser.param_groups, by_rate, strict=True):
                group["lr"] = rate * min(0.02 + progress / 0.05, 1, (1 - progress) / 0.5)
            with mixed_precision(DEVICE):
                loss = peer.loss(next(stream))
            optimiser.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_([weight for some in by_rate.values() for weight in some], 1.0)
            optimiser.step()
            step, spent = step + 1, spent + time.monotonic() - started
            if step % 100 == 0:
                print(f"{peer.title}: step {step}, {spent:.0f} s, loss {loss.item():.3f}", flush=True)
        yield pause, step, spent


@torch.no_grad()
def detect_all(peer: Rcnn | Detr, test: Dataset, classes: tuple[str, ...], size: int) -> list[Detections]:
    found, examples = [], prefetched(lambda sample: Example.of(sample, size, test.classes), test.samples)
    peer.eval()
    for sample, example in zip(test.samples, examples, strict=True):
        boxes, scores, numbers = (part.cpu().numpy() for part in peer.detect(example.pixels / 255))
        found.append(Detections(boxes * (sample.size_wh * 2), scores, tuple(classes[n] for n in numbers), classes))
    return found


def training_data(task: Task, shots: int, seed: int) -> tuple[Dataset, int]:
    """Return a task's labels, and the image size that Rarebox picks for them."""
    data = load_training_data([task.base, task.shots(shots, seed)], None)
    return data, auto_image_size(settings_from({}), data, PATCH)[0]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    arguments.add_argument("--shots", type=int, default=5)
    arguments.add_argument("--size", type=int, help="the long side, in place of Rarebox's")
    arguments.add_argument("--steps", type=int, help="in place of each peer's own")
    arguments.add_argument("--seconds", type=float, default=float("inf"), help="a limit on the time of training")
    arguments.add_argument("--quick", action="store_true", help="for minutes on a CPU: a frozen ResNet, batches of 2")
    options = arguments.parse_args()
    ledger = Ledger(options.out / "peers.jsonl")
    for seed in options.seeds:
        for task in find_tasks(options.tasks):
            data, size = training_data(task, options.shots, seed)
            size = options.size or size
            for kind in (PEERS[name] for name in options.peers):
                if ledger.get(f"{kind.title}, end", task, seed):
                    continue
                torch.manual_seed(seed)
                peer = kind(len(data.classes), size, options.quick)
                stream = batches(data, size, 2 if options.quick else kind.batch_size, seed)
                for pause, steps, spent in fine_tune(peer, stream, options.steps or kind.steps, options.seconds):
                    figures = task.accuracy(detect_all(peer, task.test, data.classes, size))
                    figures |= {"steps": steps, "train s": spent, "size": size}
                    ledger.measure(f"{kind.title}, {pause}", task, seed, dict, figures)
    ledger.show((*ACCURACY, "steps", "train s"))


if __name__ == "__main__":
    main()
