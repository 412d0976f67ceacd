"""The commands that use a model."""

from pathlib import Path
from typing import Literal

import rarebox
from rarebox.cli.terminal import print_out, show_table
from rarebox.errors import RareboxError


def _counted(number: int, one: str, many: str) -> str:
    return f"{number:,} {one if number == 1 else many}"


def predict(
    model: Path,
    /,
    *sources: Path,
    out: Path,
    min_score: float | None = None,
    draw: bool = True,
    format: Literal["coco", "yolo", "voc", "labelme", "cvat"] | None = None,
    tile: int | None = None,
    images: Path | None = None,
) -> None:
    """Detect objects, and write detections.json and drawn pictures and videos.

    Args:
        model: A model folder or an ONNX file.
        sources: Images, folders, videos or annotation files.
        out: A new folder for the results.
        min_score: Replaces the model's own thresholds. 0 keeps every box, as computing AP requires.
        draw: Draw the boxes on copies of the images and videos.
        format: Also write the boxes as labels, with copies of the images.
        tile: Look at large images in overlapping squares of this many pixels. 0 looks at them whole.
        images: The folder of an annotation file's images, if they are elsewhere.
    """
    result = rarebox.predict(
        model, *sources, out=out, min_score=min_score, draw=draw, format=format, tile=tile, images=images
    )
    if result.boxes:
        show_table(["class", "boxes"], sorted(result.boxes.items(), key=lambda item: -item[1]))
    seen = [_counted(n, word, f"{word}s") for n, word in ((result.images, "image"), (result.frames, "frame")) if n]
    print_out(
        f"{_counted(sum(result.boxes.values()), 'box', 'boxes')} in {' and '.join(seen)}. The results are in {out}"
    )
    if result.failures:
        raise RareboxError(
            f"{_counted(len(result.failures), 'file', 'files')} could not be read. The first: {result.failures[0]}"
        )


def export(model: Path, /, *, out: Path) -> None:
    """Write a model as one ONNX file, and check that it finds the same boxes.

    Args:
        model: A model folder.
        out: The new file, whose name ends in .onnx.
    """
    file = rarebox.export(model, out=out)
    print_out(f"The exported model is {file} ({file.stat().st_size / 1e6:,.1f} MB)")
