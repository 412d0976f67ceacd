"""The commands that make a model: `demo`, `train` and `add`, and the two that serve them."""

import os
import time
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import rarebox
from rarebox.cli.evaluation import show_scores
from rarebox.cli.options import Flag, Overwrite, Several
from rarebox.cli.terminal import print_err, print_out, show_table
from rarebox.config.presets import PresetName
from rarebox.config.settings import Method
from rarebox.errors import RareboxError

if TYPE_CHECKING:
    from rarebox.config.model_card import ModelCard

MAX_CLASSES_SHOWN = 40


def _fail_for(lost: list[str], out: Path) -> None:
    """End with an error if a training of the usual length has not learned some classes. A shorter one only warns."""
    if lost:
        raise RareboxError(f"{out}: the model is saved, but cannot find: {', '.join(lost)}. The warnings say why.")


def _show_estimates(card: "ModelCard", names: Collection[str]) -> None:
    from rarebox.commands.findings import advice
    from rarebox.evaluation.metrics import as_text

    checks = {name: card.checks[name] for name in names if name in card.checks}
    weakest = sorted(checks, key=lambda name: checks[name].estimated_ap50 or 0)[:MAX_CLASSES_SHOWN]
    if any(check.estimated_ap50 is not None for check in checks.values()):
        rows = [[name, card.counts[name], as_text(checks[name].estimated_ap50), advice(card, name)] for name in weakest]
        show_table(["class", "boxes", "estimated AP50", "what would help most"], rows)
        print_out("These are rough estimates from the training images. `rarebox eval` on other images measures.")


def demo(*, out: Path = Path("rarebox-demo"), overwrite: Overwrite = False) -> None:
    """Train and test on drawn scenes, with one class of five boxes. It needs no data.

    Args:
        out: The folder for the scenes, the model and the pictures.
    """
    result = rarebox.demo(out=out, overwrite=overwrite)
    show_scores(result.scores)
    print_out(f"These scores are on scenes that it did not train on. The pictures are in {result.pictures}")


def train(
    *data: Path,
    out: Path,
    val: Path | None = None,
    preset: PresetName | None = None,
    method: Method | None = None,
    backbone: str | None = None,
    refiner: str | None = None,
    image_size: int | None = None,
    effort: float | None = None,
    seed: int | None = None,
    config: Path | None = None,
    images: Path | None = None,
    tensorboard: Flag = False,
    overwrite: Overwrite = False,
) -> None:
    """Train a detector. The same command again continues an unfinished run.

    Args:
        data: Annotation files or folders: COCO, LVIS, VOC, YOLO, LabelMe, CVAT, Label Studio or CSV.
        out: The folder for the model.
        val: Held-out data, to be scored and to choose the thresholds by.
        preset: The detector. By default, fast.
        method: How to train it. By default, digeo.
        backbone: A timm name, or a folder with a timm model's config.json and model.safetensors.
        refiner: The timm ResNet, or its folder, from which the box refiner starts; or none.
        image_size: The long side at which images are seen. By default it follows from the box sizes.
        effort: Multiplies the length of the training. By default, 1.
        seed: By default, 0.
        config: A TOML file of further settings.
        images: The folder of the images, if they are elsewhere.
        tensorboard: Also log to TensorBoard, in the model's folder.
    """
    started = time.monotonic()
    model = rarebox.train(
        *data,
        out=out,
        val=val,
        preset=preset,
        method=method,
        backbone=backbone,
        refiner=refiner,
        image_size=image_size,
        effort=effort,
        seed=seed,
        config=config,
        images=images,
        tensorboard=tensorboard,
        overwrite=overwrite,
    )
    if os.environ.get("RANK", "0") == "0":
        _show_estimates(model.card, model.classes)
        print_err(f"The model is in {out} ({time.monotonic() - started:.0f} s).")
    if model.card.settings["effort"] >= 1 and model.card.settings["steps"] == "auto":
        _fail_for([name for name, check in model.card.checks.items() if not check.found], out)


def add(
    model: Path,
    /,
    *data: Path,
    out: Path,
    val: Path | None = None,
    images: Path | None = None,
    effort: float = 1.0,
    seed: int = 0,
    overwrite: Overwrite = False,
) -> None:
    """Teach a model new classes, more boxes of old ones, or images on which it was wrong.

    Args:
        model: A model folder. It is left as it is, and its training images are not needed.
        data: Annotation files or folders. An image without boxes corrects the false alarms on it.
        out: The folder for the new model.
        val: Held-out data, to be scored and to choose the thresholds by.
        images: The folder of the images, if they are elsewhere.
        effort: Multiplies the length of the training.
        seed: Seeds the training.
    """
    added = rarebox.add(model, *data, out=out, val=val, images=images, effort=effort, seed=seed, overwrite=overwrite)
    for name, learned in added.classes.items():
        known = f"it had {learned.earlier_boxes:,}" if learned.earlier_boxes else "a new class"
        nearest = f" It is most likely to be confused with {learned.nearest}." if learned.nearest else ""
        if learned.failure:
            print_out(f"FAILED on {name}: the model finds none of its {learned.boxes:,} boxes. {learned.failure}")
        elif learned.total_boxes == learned.earlier_boxes:
            print_out(f"The model had {learned.earlier_boxes:,} boxes of {name}, and has no more now.")
        else:
            print_out(f"Learned {name} from {learned.boxes:,} boxes ({known}).{nearest}")
    if added.corrections:
        print_out(f"Images without boxes, taken as corrections: {added.corrections:,}")
    if added.rejections:
        print_out(f"Rejected boxes, each a correction of its own class: {added.rejections:,}")
    print_out(f"The new model is in {out}")
    if effort >= 1:
        _fail_for([name for name, learned in added.classes.items() if learned.failure], out)


def edit(
    model: Path,
    /,
    *,
    out: Path,
    rename: Annotated[list[str] | None, Several] = None,
    remove: Annotated[list[str] | None, Several] = None,
    overwrite: Overwrite = False,
) -> None:
    """Rename, merge or remove a model's classes, without training.

    Args:
        model: A model folder.
        out: The folder for the new model.
        rename: Pairs of the form OLD=NEW. Renaming to the name of another class merges the two.
        remove: The classes to remove.
    """
    from rarebox.config.model_card import read_card

    edited = rarebox.edit(model, out=out, rename=rename or (), remove=remove or (), overwrite=overwrite)
    print_out(f"The new model is in {out}. Its classes are: {', '.join(read_card(edited).classes)}")


def suggest(
    model: Path,
    /,
    *sources: Path,
    out: Path,
    classes: Annotated[list[str] | None, Several] = None,
    top: int = 20,
    images: Path | None = None,
    overwrite: Overwrite = False,
) -> None:
    """Find likely boxes of the novel classes that no label covers yet, for a person to confirm.

    Args:
        model: A model folder or an ONNX file.
        sources: Images, folders or annotation files.
        out: A new folder for the contact sheet and the files to correct.
        classes: The classes to look for. By default, the novel ones.
        top: The most boxes to suggest for each class.
        images: The folder of an annotation file's images, if they are elsewhere.
    """
    suggestions = rarebox.suggest(
        model, *sources, out=out, classes=classes, top=top, images=images, overwrite=overwrite
    )
    if not suggestions:
        print_out("Nothing unmarked looks like these classes.")
        return
    show_table(["class", "suggested"], Counter(suggestion.label for suggestion in suggestions).items())
    print_out(f"Look at {out / 'sheet.jpg'}. Then delete the wrong boxes, in LabelMe ({out / 'images'}) or in CVAT")
    print_out(f"({out / 'cvat.zip'}), and give the corrected files to `rarebox add` or `rarebox train`.")


def cache(*, clear: Flag = False) -> None:
    """Show where the feature cache is and how full.

    Args:
        clear: Empty it first.
    """
    usage = rarebox.cache(clear=clear)
    print_out(
        f"{usage.folder}: {usage.entries:,} entries, {usage.bytes / 1e9:.2f} GB of {usage.limit_bytes / 1e9:g} GB"
    )
