"""The detectors that Rarebox is compared with, fine-tuned for a given time. `side_by_side.py` runs this."""

import argparse
import json
import random
import time
from pathlib import Path

import numpy as np
import torch
import torchvision
from safetensors.torch import load_file
from tasks import Task
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from rarebox.data.dataset import Dataset, Sample
from rarebox.data.images import open_image
from rarebox.data.loading.load import load_dataset
from rarebox.data.sampling import default_threshold, endless_indices, repeat_factors
from rarebox.data.transforms import ResizeSpec
from rarebox.detections import Detections
from rarebox.model.device import choose_device, mixed_precision
from rarebox.model.pretrained import weights_path
from rarebox.prefetch import batched, prefetched
from rarebox.training.augment.views import Crop, TargetEncoder, View

DEVICE = choose_device()
# On a CPU a frozen body buys more steps than training it is worth. A GPU has time for both.
FROZEN, BATCH = (True, 2) if DEVICE.type == "cpu" else (False, 8)


def faster_rcnn(classes: int, frozen: bool, **options: int) -> FasterRCNN:
    backbone = resnet_fpn_backbone(backbone_name="resnet50", weights=None, trainable_layers=0 if frozen else 3)
    backbone.body.load_state_dict(load_file(weights_path("resnet50.a1_in1k")), strict=False)
    return FasterRCNN(backbone, classes + 1, **options).to(DEVICE)


class Rcnn(nn.Module):
    rate = 3e-4

    def __init__(self, classes: int, size: int) -> None:
        super().__init__()
        # Fewer regions than torchvision's defaults, for more steps in the time.
        regions = {"rpn_post_nms_top_n_train": 500, "box_batch_size_per_image": 128, "rpn_post_nms_top_n_test": 300}
        self.network = faster_rcnn(classes, FROZEN, min_size=size, max_size=size, box_score_thresh=0.001, **regions)

    def loss(self, images: list[Tensor], truths: list[tuple[Tensor, Tensor]]) -> Tensor:
        return sum(self.network(images, [{"boxes": b, "labels": n + 1} for b, n in truths]).values())

    def detect(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (found,) = self.network([image])
        return found["boxes"], found["scores"], found["labels"] - 1


class Detr(nn.Module):
    rate = 1e-4

    def __init__(self, classes: int, size: int) -> None:
        from transformers import DetrForObjectDetection

        super().__init__()
        self.network = DetrForObjectDetection.from_pretrained(
            "facebook/detr-resnet-50",
            num_labels=classes,
            ignore_mismatched_sizes=True,
            use_safetensors=True,
            dtype=torch.float32,
        ).to(DEVICE)
        self.network.model.backbone.requires_grad_(False)
        self.normalise = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))

    def loss(self, images: list[Tensor], truths: list[tuple[Tensor, Tensor]]) -> Tensor:
        shape = np.max([image.shape for image in images], axis=0)
        pixels, mask, labels = torch.zeros(len(images), *shape, device=DEVICE), [], []
        for canvas, image, (boxes, numbers) in zip(pixels, images, truths, strict=True):
            _, height, width = image.shape
            canvas[:, :height, :width] = self.normalise(image)
            mask.append(nn.functional.pad(torch.ones_like(image[0]), (0, shape[2] - width, 0, shape[1] - height)))
            shares = torchvision.ops.box_convert(boxes, "xyxy", "cxcywh") / boxes.new_tensor([width, height] * 2)
            labels.append({"class_labels": numbers, "boxes": shares})
        return self.network(pixel_values=pixels, pixel_mask=torch.stack(mask).long(), labels=labels).loss

    def detect(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        output = self.network(pixel_values=self.normalise(image)[None])
        chances = output.logits[0].float().softmax(dim=1)[:, :-1]
        scores, pairs = chances.flatten().topk(100)
        boxes = torchvision.ops.box_convert(output.pred_boxes[0].float(), "cxcywh", "xyxy")[pairs // chances.shape[1]]
        return boxes * boxes.new_tensor([image.shape[2], image.shape[1]] * 2), scores, pairs % chances.shape[1]


def example(sample: Sample, size: int, labeller: TargetEncoder, mirrored: bool) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    view = View.of(Crop(sample, (0, 0, *sample.size_wh), ResizeSpec(size).of(sample.size_wh), mirrored))
    marks = labeller(view).to(DEVICE)
    return torch.from_numpy(view.render()).to(DEVICE).permute(2, 0, 1) / 255, (marks.boxes, marks.labels)


def fine_tune(peer: Rcnn | Detr, data: Dataset, size: int, seconds: float, seed: int) -> int:
    """Train until the time is up, with the shots repeated as Rarebox repeats them. Return the steps taken."""
    labels, labeller = [sample.labels for sample in data.samples], TargetEncoder(data.classes, ())
    order = endless_indices(repeat_factors(labels, default_threshold(labels)), seed)
    examples = prefetched(lambda index: example(data.samples[index], size, labeller, random.random() < 0.5), order)
    weights = [weight for weight in peer.train().parameters() if weight.requires_grad]
    optimiser, started = torch.optim.AdamW(weights, weight_decay=1e-4, fused=True), time.monotonic()
    for step, batch in enumerate(batched(examples, BATCH)):
        if (spent := (time.monotonic() - started) / seconds) >= 1:
            break
        optimiser.param_groups[0]["lr"] = peer.rate * min((step + 1) / 10, 1, (1 - spent) / 0.5)
        with mixed_precision(DEVICE):
            loss = peer.loss(*map(list, zip(*batch, strict=True)))
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimiser.step()
    return step


@torch.no_grad()
def detect_all(peer: Rcnn | Detr, task: Task, classes: tuple[str, ...], size: int) -> list[Detections]:
    found, labeller = [], TargetEncoder(classes, ())
    for sample in task.test.samples:
        image, _ = example(sample, size, labeller, False)
        with mixed_precision(DEVICE):
            boxes, scores, numbers = (part.float().cpu().numpy() for part in peer.eval().detect(image))
        boxes = boxes * np.tile(np.divide(sample.size_wh, (image.shape[2], image.shape[1])), 2)
        found.append(Detections(boxes, scores, tuple(classes[int(number)] for number in numbers), classes))
    return found


def yardsticks(task: Task, data: Dataset, size: int, count: int) -> dict[str, float]:
    """Time Faster R-CNN in fp32 on some images, and scale up: an epoch at our size, and prediction at its defaults."""
    labeller, generator = TargetEncoder(data.classes, ()), random.Random(0)
    network = faster_rcnn(len(data.classes), True, min_size=size, max_size=size).train()
    optimiser = torch.optim.SGD([weight for weight in network.parameters() if weight.requires_grad], 1e-6, 0.9)

    def step(sample: Sample) -> None:
        image, (boxes, numbers) = example(sample, size, labeller, False)
        optimiser.zero_grad()
        loss = sum(network([image], [{"boxes": boxes, "labels": numbers + 1}]).values())
        loss.backward()
        optimiser.step()
        loss.item()

    @torch.no_grad()
    def predict(sample: Sample) -> None:
        default([torchvision.transforms.functional.to_tensor(open_image(sample.path)).to(DEVICE)])[0]["boxes"].cpu()

    def whole(work, samples: list[Sample]) -> float:
        work(samples[0])
        started, some = time.monotonic(), generator.sample(samples, min(count, len(samples)))
        for sample in some:
            work(sample)
        return (time.monotonic() - started) * len(samples) / len(some)

    default = faster_rcnn(len(data.classes), True).eval()
    return {"train s": whole(step, data.samples), "predict s": whole(predict, task.test.samples)}


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("job", choices=["rcnn", "detr", "yardsticks"])
    arguments.add_argument("shots", type=Path)
    for name in ("size", "amount", "seed"):
        arguments.add_argument(name, type=int)
    options = arguments.parse_args()
    task = Task(options.shots.parent)
    data = load_dataset([task.base, options.shots])
    torch.manual_seed(options.seed)
    if options.job == "yardsticks":
        print(json.dumps(yardsticks(task, data, options.size, options.amount)))
        return
    peer = {"rcnn": Rcnn, "detr": Detr}[options.job](len(data.classes), options.size)
    steps = fine_tune(peer, data, options.size, options.amount, options.seed)
    figures = task.accuracy(detect_all(peer, task, data.classes, options.size))
    print(json.dumps(figures | {"train s": options.amount, "steps": steps}))


if __name__ == "__main__":
    main()
