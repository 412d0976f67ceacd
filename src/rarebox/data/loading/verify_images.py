"""Holding each entry against its image, so that sizes are known and boxes are pixels on the upright image."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rarebox.data.dataset import Problem
from rarebox.data.formats.raw import ImageRecord, RawAnnotations
from rarebox.data.images import ImageInfo, inspect_image
from rarebox.errors import RareboxError
from rarebox.progress import track

Inspections = dict[str, ImageInfo | RareboxError]
BATCH = 256  # bounds the futures in flight, and the wait after Ctrl-C


def inspect_all(paths: Iterable[str], *, verify: bool) -> Inspections:
    def inspect(path: str) -> ImageInfo | RareboxError:
        try:
            return inspect_image(Path(path), verify=verify)
        except RareboxError as error:
            return RareboxError(str(error))  # without the traceback, which holds the image

    unique = list(dict.fromkeys(paths))
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        # Decoders and hashes let go of the interpreter's lock. Reading headers does not.
        spread = pool.map if verify else map
        results = (r for start in range(0, len(unique), BATCH) for r in spread(inspect, unique[start : start + BATCH]))
        return dict(zip(unique, track(results, "Checking images", len(unique)), strict=True))


def turn_boxes(xyxy: NDArray[np.float64], facts: ImageInfo) -> NDArray[np.float64]:
    """Move boxes from an image's stored pixels to its upright ones."""
    turned = xyxy[:, [1, 0, 3, 2]] if facts.orientation >= 5 else xyxy.copy()
    width, height = facts.upright_wh
    if facts.orientation in (2, 3, 6, 7):
        turned[:, [0, 2]] = width - turned[:, [2, 0]]
    if facts.orientation in (3, 4, 7, 8):
        turned[:, [1, 3]] = height - turned[:, [3, 1]]
    return turned


def fit_to_images(reading: RawAnnotations, inspections: Inspections, *, need_images: bool, need_all: bool) -> None:
    """Settle each entry's size and digest. An entry that cannot be used is left with no size."""
    boxes = reading.boxes = reading.boxes[np.argsort(reading.boxes.owner, kind="stable")]
    starts = np.searchsorted(boxes.owner, np.arange(len(reading.entries) + 1)).tolist()
    for index, entry in enumerate(reading.entries):
        facts = inspections.get(entry.path) if entry.found else None
        rows = slice(starts[index], starts[index + 1])
        if isinstance(facts, ImageInfo):
            _fit(reading, entry, facts, boxes.xyxy[rows], need_images)
        elif need_images or entry.size_wh is None:
            entry.size_wh = None
            lost = tuple(reading.names[label] for label in boxes.label[rows])
            if facts is None:
                outcome = "Put it back, or give --images." if need_all else "Its labels are left out."
                reading.report("missing-image", entry, f"the image is not found. {outcome}", lost, fatal=need_all)
            else:
                cause = str(facts).removeprefix(f"{Path(entry.path)}: ")
                reading.problems.append(Problem("bad-image", str(Path(entry.path)), cause, lost, fatal=True))


def _fit(
    reading: RawAnnotations, entry: ImageRecord, facts: ImageInfo, xyxy: NDArray[np.float64], strict: bool
) -> None:
    declared, upright = entry.size_wh, facts.upright_wh
    entry.digest, entry.size_wh = facts.digest, upright
    if reading.format == "yolo":
        xyxy *= upright * 2
    elif declared is None:
        reading.report("size-from-image", entry, "declares no size, so the image's own is used.")
    elif declared == upright:
        if facts.orientation > 1 and upright == facts.stored_wh and len(xyxy):
            message = "EXIF turns the image without changing its size. The boxes are taken to be on the upright image."
            reading.report("exif-assumed", entry, message)
    elif declared == facts.stored_wh:
        xyxy[:] = turn_boxes(xyxy, facts)
        reading.report("exif-turned", entry, "the boxes were on the stored pixels, and are turned upright with them.")
    else:
        entry.size_wh = declared
        message = (
            f"declares {declared[0]}x{declared[1]}, but {entry.path} is {upright[0]}x{upright[1]}. "
            "Use the image that was labelled, or scale the boxes and the declared size."
        )
        reading.report("wrong-size", entry, message, fatal=strict)
