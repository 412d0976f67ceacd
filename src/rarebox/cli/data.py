"""The `check` and `split` commands."""

from collections import Counter
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import rarebox
from rarebox.cli.options import Flag, Overwrite, Several
from rarebox.cli.terminal import print_out, show_table

if TYPE_CHECKING:
    from rarebox.data.statistics import Summary

MAX_LISTED_OF_A_KIND = 20


def check(
    *data: Path,
    images: Path | None = None,
    sheet: Path | None = None,
    model: Path | None = None,
    open_images: bool = True,
    json: Flag = False,
) -> None:
    """Show what training would see: classes, box sizes, repairs and problems.

    Args:
        data: Annotation files or folders: COCO, LVIS, VOC, YOLO, LabelMe, CVAT, Label Studio or CSV.
        images: The folder of the images, if they are elsewhere.
        sheet: Write the novel classes' boxes, or with --model the likely mistakes, to this new .png or .jpg file.
        model: A model folder, by which to rank likely wrong classes, missing boxes and loose boxes.
        open_images: Decode every image. Without this, only the labels are checked.
        json: Print JSON, with every problem.
    """
    from rarebox.data.loading.problems import raise_if_fatal

    summary = rarebox.check(*data, images=images, sheet=sheet, open_images=open_images, model=model)
    if json:
        print(dumps(summary.to_dict(), indent=2))
    else:
        _show_classes(summary)
        _show_problems(summary)
        if model:
            _show_findings(summary)
    raise_if_fatal(summary.problems)


def _show_classes(summary: "Summary") -> None:
    boxes = sum(stats.boxes for stats in summary.classes.values())
    print_out(f"images: {summary.images:,}, boxes: {boxes:,}, classes: {len(summary.classes):,}")
    rows = [
        [
            name,
            "novel" if c.novel else "base",
            c.boxes,
            c.images,
            c.ignored,
            *map(round, (c.smallest, c.median, c.largest)),
        ]
        for name, c in summary.classes.items()
    ]
    if rows:
        show_table(["class", "kind", "boxes", "images", "ignored", "min px", "median px", "max px"], rows)


def _show_findings(summary: "Summary") -> None:
    print_out(f"Likely mistakes in the labels: {len(summary.findings):,}. --json lists all, and --sheet shows them.")
    rows = [
        [
            Path(one.image).name,
            one.kind,
            one.label or "",
            one.suggested_label,
            " ".join(f"{v:.0f}" for v in one.box or one.suggested_box),
        ]
        for one in summary.findings[:MAX_LISTED_OF_A_KIND]
    ]
    if rows:
        show_table(["image", "kind", "label", "likely", "box"], rows)


def _show_problems(summary: "Summary") -> None:
    from rarebox.data.loading.problems import KINDS, describe

    if not summary.problems:
        print_out("No repairs and no problems.")
    for kind, count in Counter(problem.kind for problem in summary.problems).items():
        print_out("")
        print_out(f"{KINDS[kind]}: {count:,}")
        for problem in [problem for problem in summary.problems if problem.kind == kind][:MAX_LISTED_OF_A_KIND]:
            print_out(f"  {describe(problem)}")
        if count > MAX_LISTED_OF_A_KIND:
            print_out(f"  and {count - MAX_LISTED_OF_A_KIND:,} more, which --json lists")


def split(
    data: Path,
    /,
    *,
    novel: Annotated[list[str], Several],
    shots: int,
    out: Path,
    seed: int = 0,
    images: Path | None = None,
    test_share: float | None = None,
    overwrite: Overwrite = False,
) -> None:
    """Make a few-shot task (base, shots and test files) from fully labelled data.

    Args:
        data: An annotation file or folder in which every object is labelled.
        novel: The classes that keep only a few boxes.
        shots: How many boxes each of them keeps.
        out: A new folder, or one that holds this task with other shots.
        seed: Picks the shots.
        images: The folder of the images, if they are elsewhere.
        test_share: The fraction of images to test on, if the data has no held-out split. A quarter by default.
    """
    from rarebox.commands.split import TEST_SHARE

    share = TEST_SHARE if test_share is None else test_share
    task = rarebox.split(
        data, novel=novel, shots=shots, out=out, seed=seed, images=images, test_share=share, overwrite=overwrite
    )
    for path in (task.base, task.shots, task.test):
        print_out(str(path))
