"""One training step of the paper preset beside torchvision's Faster R-CNN of the same shape in float32.

It downloads nothing: weights and images are random. It runs on the GPU if there is one, or where RAREBOX_DEVICE says.
"""

import argparse
import platform
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict

import torch
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops import FrozenBatchNorm2d

from rarebox.cli.terminal import show_table
from rarebox.config.architecture import RCNNArchitecture
from rarebox.config.methods import stages_of
from rarebox.config.model_card import ModelCard
from rarebox.config.settings import settings_from
from rarebox.model.build import build_backbone, build_detector
from rarebox.model.device import choose_device, has_bf16
from rarebox.training.augment.views import Targets
from rarebox.training.rcnn.batches import MicroBatch
from rarebox.training.rcnn.criterion import DetectorCriterion
from rarebox.training.rcnn.trainer import MOMENTUM, WEIGHT_DECAY, optimiser_of
from rarebox.training.roi.criterion import ClassCounts

SPEC = RCNNArchitecture()
CLASSES, OBJECTS = 20, 7
RATE = 1e-6  # the optimisers do all their work, and the random weights stay finite
FACTS = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def random_batch(images: int, width: int, height: int) -> MicroBatch:
    size, targets = torch.tensor([width, height]), []
    for _ in range(images):
        corners, sides = 0.5 * size * torch.rand(OBJECTS, 2), size * (0.05 + 0.45 * torch.rand(OBJECTS, 2))
        boxes, labels = torch.cat([corners, corners + sides], dim=1), torch.randint(CLASSES, (OBJECTS,))
        targets.append(Targets(boxes, labels, boxes[:0], boxes[:0], labels[:0]))
    pixels = torch.randint(256, (images, height, width, 3), dtype=torch.uint8)
    return MicroBatch.of(pixels, [(width, height)] * images, targets)


def stepper(losses: Callable[[], dict], optimiser: torch.optim.Optimizer) -> Callable[[], torch.Tensor]:
    optimiser.param_groups[0]["lr"] = RATE

    def step() -> torch.Tensor:
        optimiser.zero_grad()
        total = sum(losses().values())
        total.backward()
        optimiser.step()
        return total.detach()

    return step


def ours(architecture: str, part: MicroBatch, device: torch.device) -> Callable[[], torch.Tensor]:
    settings = settings_from({"preset": "paper", "centres": "etf"})
    facts = FACTS | {"name": architecture, "architecture": architecture}
    card = ModelCard([], {}, {}, asdict(settings), facts, trained_classes=CLASSES, architecture=SPEC)
    detector = build_detector(card, build_backbone(SPEC, facts, None))
    counts = torch.full((CLASSES + 1,), 100.0)
    criterion = DetectorCriterion(
        detector.to(device), stages_of(settings)[0], ClassCounts(counts, counts), settings.regions_per_image
    ).train()
    return stepper(lambda: criterion(part), optimiser_of(criterion))


def theirs(architecture: str, part: MicroBatch, device: torch.device) -> Callable[[], torch.Tensor]:
    backbone = resnet_fpn_backbone(backbone_name=architecture, weights=None, norm_layer=FrozenBatchNorm2d)
    for block in backbone.modules():
        # As timm starts its blocks. Else a hundred unnormalised random layers overflow, and no proposal is left.
        if hasattr(block, "bn2"):
            getattr(block, "bn3", block.bn2).weight.zero_()
    sides = part.pixels.shape[1:3]
    model = FasterRCNN(backbone, CLASSES + 1, min(sides), max(sides), rpn_post_nms_top_n_train=SPEC.proposals).to(
        device
    )

    def losses() -> dict:
        sent = part.to(device)
        targets = [
            {"boxes": boxes, "labels": labels + 1} for boxes, labels in zip(sent.boxes, sent.labels, strict=True)
        ]
        return model([image.permute(2, 0, 1).contiguous() / 255 for image in sent.pixels], targets)

    learning = [weight for weight in model.train().parameters() if weight.requires_grad]
    return stepper(losses, torch.optim.SGD(learning, momentum=MOMENTUM, weight_decay=WEIGHT_DECAY))


def timed(step: Callable[[], torch.Tensor]) -> tuple[float, float]:
    """Return a step's seconds on the clock and of the processor."""
    start, used = time.perf_counter(), time.process_time()
    if not step().isfinite().item():  # this also waits for the device
        raise SystemExit("A loss is not finite, so the times would mean nothing.")
    return time.perf_counter() - start, time.process_time() - used


def main() -> None:
    device = choose_device()
    on_cpu = device.type == "cpu"
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--backbone", default="resnet101", choices=[f"resnet{n}" for n in (18, 34, 50, 101, 152)])
    arguments.add_argument("--size", type=int, nargs=2, default=(1216, 800), metavar=("WIDTH", "HEIGHT"))
    arguments.add_argument("--images", type=int, default=1 if on_cpu else 4, help="in a step")
    arguments.add_argument("--steps", type=int, default=3 if on_cpu else 20, help="timed, after those that warm up")
    options = arguments.parse_args()

    torch.manual_seed(0)
    part = random_batch(options.images, *options.size)
    precision = "bfloat16" if has_bf16(device) else "float32"
    steps = {
        "torchvision, float32": theirs(options.backbone, part, device),
        f"rarebox, {precision}": ours(options.backbone, part, device),
    }
    # The two take turns, so that whatever else the machine does slows both alike.
    rounds = [[timed(step) for step in steps.values()] for _ in range((1 if on_cpu else 5) + options.steps)]
    medians = [
        [statistics.median(column) for column in zip(*own, strict=True)]
        for own in zip(*rounds[-options.steps :], strict=True)
    ]
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} {device.type}"
    print(f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    print(
        f"{options.backbone}, {options.images} × {options.size[0]}×{options.size[1]}, median of {options.steps} steps"
    )
    rows = [
        [name, f"{wall:.3f}", f"{used:.3f}", f"{medians[0][0] / wall:.2f}"]
        for name, (wall, used) in zip(steps, medians, strict=True)
    ]
    show_table(["detector", "seconds a step", "processor seconds", "speed"], rows)


if __name__ == "__main__":
    main()
