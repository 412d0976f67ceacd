"""The commands that use a model."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import rarebox
from rarebox.cli.options import Overwrite
from rarebox.cli.terminal import print_out, show_table
from rarebox.config.choices import OutputFormat
from rarebox.errors import RareboxError


def _counted(number: int, one: str, many: str) -> str:
    return f"{number:,} {one if number == 1 else many}"


def _thresholds(options: list[str]) -> tuple[float | None, dict[str, float]]:
    """Return the threshold that the options give all classes, and those that they give by name."""
    common, by_class = None, {}
    for option in options:
        name, has_name, number = option.rpartition("=")
        try:
            value = float(number)
        except ValueError:
            raise RareboxError(f"--min-score {option}: expected a number, or CLASS=NUMBER.") from None
        if has_name:
            by_class[name] = value
        else:
            common = value
    return common, by_class


def predict(
    model: Path,
    /,
    *sources: Path,
    out: Path,
    min_score: Annotated[list[str] | None, Parameter(negative=(), json_list=False)] = None,
    draw: bool = True,
    format: OutputFormat | None = None,
    tile: int | None = None,
    images: Path | None = None,
    overwrite: Overwrite = False,
) -> None:
    """Detect objects, and write detections.json, counts.csv and drawn pictures and videos.

    Args:
        model: A model folder or an ONNX file.
        sources: Images, folders, videos or annotation files.
        out: A folder for the results. The same command again does only new and changed files.
        min_score: Replaces the model's thresholds: a number for all classes, or CLASS=NUMBER for one. It may be
            repeated. 0 keeps every box, as computing AP requires.
        draw: Draw the boxes on copies of the images and videos.
        format: Also write the boxes as a table (csv), or as labels with copies of the images.
        tile: Look at large images in overlapping squares of this many pixels. 0 looks at them whole.
        images: The folder of an annotation file's images, if they are elsewhere.
    """
    common, by_class = _thresholds(min_score or [])
    loaded = rarebox.load(model) if by_class and common is not None else None
    if loaded:
        from rarebox.detections import thresholds_by_class

        by_class = thresholds_by_class(common, loaded.classes) | thresholds_by_class(by_class, loaded.classes)
    result = rarebox.predict(
        loaded or model,
        *sources,
        out=out,
        min_score=by_class or common,
        draw=draw,
        format=format,
        tile=tile,
        images=images,
        overwrite=overwrite,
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


def export(model: Path, /, *, out: Path, overwrite: Overwrite = False) -> None:
    """Write a model as one ONNX file, and check that it finds the same boxes.

    Args:
        model: A model folder.
        out: The file, whose name ends in .onnx.
    """
    file = rarebox.export(model, out=out, overwrite=overwrite)
    print_out(f"The exported model is {file} ({file.stat().st_size / 1e6:,.1f} MB)")
