"""Training and prediction beside the backbone alone and beside Faster R-CNN, on a CPU or a GPU.

It needs no download and no data: the weights are random and the scenes are drawn, which does not change the speed.
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import timm
import torch
import torchvision
from safetensors.torch import save_file

import rarebox
from rarebox.cli.terminal import show_table
from rarebox.data.images import open_image
from rarebox.data.synthetic import write_task
from rarebox.model.device import choose_device
from rarebox.model.serialization import load_detector

ARCHITECTURE = "vit_small_patch14_reg4_dinov2"
DEVICE = choose_device()


def seconds(work: Callable[[], object]) -> float:
    started = time.monotonic()
    work()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.monotonic() - started


def each(work: Callable[[list[Path]], object], images: list[Path]) -> float:
    """Return the seconds an image, after a start that is not timed."""
    with torch.no_grad():
        work(images[: 16 if DEVICE.type == "cuda" else 1])
        return seconds(lambda: work(images)) / len(images)


def measure(folder: Path, scenes: int, tests: int, size: int) -> list[tuple[str, float]]:
    os.environ["RAREBOX_CACHE"] = str(folder / "cache")
    save_file(timm.create_model(ARCHITECTURE).state_dict(), folder / "model.safetensors")
    facts = {"mean": [0.5] * 3, "std": [0.25] * 3}
    (folder / "config.json").write_text(json.dumps({"architecture": ARCHITECTURE, "pretrained_cfg": facts}))
    *data, test = write_task(folder / "data", ["disc", "square"], "star", scenes=scenes, tests=tests, side=size)
    images = sorted(test.with_suffix("").iterdir())

    def train(name: str) -> float:
        return seconds(lambda: rarebox.train(data, out=folder / name, backbone=str(folder), image_size=size))

    cold, warm = train("cold"), train("warm")
    model, backbone = rarebox.load(folder / "cold"), load_detector(folder / "cold")[1].backbone.to(DEVICE)
    pixels = torch.zeros(model.batch_size, size, size, 3, dtype=torch.uint8, device=DEVICE)
    alone = each(lambda some: [backbone(pixels) for _ in some[:: model.batch_size]], images)
    peer = torchvision.models.detection.fasterrcnn_resnet50_fpn(weights=None, weights_backbone=None).to(DEVICE).eval()
    as_tensor = torchvision.transforms.functional.to_tensor
    theirs = each(lambda some: [peer([as_tensor(open_image(p)).to(DEVICE)])[0]["boxes"].cpu() for p in some], images)
    return [
        (f"train, {scenes} images, empty cache", cold),
        ("train again, warm cache", warm),
        ("the backbone alone on the same views", alone * rarebox.cache().entries),
        ("detect, an image", each(model.detect, images)),
        ("the backbone alone, an image", alone),
        ("Faster R-CNN R50-FPN at torchvision's defaults, an image", theirs),
    ]


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--scenes", type=int, default=400)
    arguments.add_argument("--tests", type=int, default=256 if DEVICE.type == "cuda" else 16)
    arguments.add_argument("--image-size", type=int, default=448)
    options = arguments.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rows = measure(Path(folder), options.scenes, options.tests, options.image_size)
    name = torch.cuda.get_device_name(DEVICE) if DEVICE.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    show_table([name, "seconds"], [(title, f"{value:.4g}") for title, value in rows])


if __name__ == "__main__":
    main()
