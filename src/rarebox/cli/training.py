"""The commands that make a model: `demo`, `train` and `add`, and `cache`, which they fill."""

import os
import time
from pathlib import Path
from typing import Literal

import rarebox
from rarebox.cli.evaluation import show_scores
from rarebox.cli.options import Flag
from rarebox.cli.terminal import say, show


def demo(*, out: Path = Path("rarebox-demo")) -> None:
    """Train and test on drawn scenes, with one class of five boxes. It needs no data.

    Args:
        out: The folder for the scenes, the model and the pictures.
    """
    result = rarebox.demo(out=out)
    show_scores(result.scores)
    show(f"These scores are on scenes that it did not train on. The pictures are in {result.pictures}")


def train(
    *data: Path,
    out: Path,
    val: Path | None = None,
    preset: Literal["fast", "accurate", "paper"] | None = None,
    method: Literal["digeo", "prior", "joint", "tfa", "retentive", "defrcn", "acsl", "mpsr"] | None = None,
    backbone: str | None = None,
    image_size: int | None = None,
    effort: float | None = None,
    seed: int | None = None,
    config: Path | None = None,
    images: Path | None = None,
    tensorboard: Flag = False,
) -> None:
    """Train a detector. The same command again continues an unfinished run.

    Args:
        data: Annotation files or folders: COCO, LVIS, VOC, YOLO, LabelMe or CVAT.
        out: The folder for the model.
        val: Held-out data, to be scored and to choose the thresholds by.
        preset: The detector. By default, fast.
        method: How to train it. By default, digeo.
        backbone: A timm name, or a folder with a timm model's config.json and model.safetensors.
        image_size: The long side at which images are seen. By default it follows from the box sizes.
        effort: Multiplies the length of every stage. By default, 1.
        seed: By default, 0.
        config: A TOML file of further settings.
        images: The folder of the images, if they are elsewhere.
        tensorboard: Also log to TensorBoard, in the model's folder.
    """
    started = time.monotonic()
    rarebox.train(
        *data,
        out=out,
        val=val,
        preset=preset,
        method=method,
        backbone=backbone,
        image_size=image_size,
        effort=effort,
        seed=seed,
        config=config,
        images=images,
        tensorboard=tensorboard,
    )
    if os.environ.get("RANK", "0") == "0":
        say(f"The model is in {out} ({time.monotonic() - started:.0f} s).")


def cache(*, clear: Flag = False) -> None:
    """Show where the feature cache is and how full.

    Args:
        clear: Empty it first.
    """
    usage = rarebox.cache(clear=clear)
    show(f"{usage.folder}: {usage.entries:,} entries, {usage.bytes / 1e9:.2f} GB of {usage.limit_bytes / 1e9:g} GB")
