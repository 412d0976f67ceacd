"""Checks declared sizes against the images, and converts boxes to pixels on the upright (EXIF-rotated) image."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rarebox.data.dataset import Problem
from rarebox.data.formats.raw import ImageRecord, RawAnnotations
from rarebox.data.images import SEVERAL_PAGES, ImageInfo, inspect_image
from rarebox.errors import RareboxError
from rarebox.progress import track

Inspections = dict[str, ImageInfo | RareboxError]
BATCH_SIZE = 256  # bounds the futures in flight, and the wait after Ctrl-C


def inspect_all(paths: Iterable[str], *, verify: bool) -> Inspections:
    """Read each image's header, or with `verify` decode and hash it. A bad image maps to its error."""

    def inspect(path: str) -> ImageInfo | RareboxError:
        try:
            return inspect_image(Path(path), verify=verify)
        except RareboxError as error:
            return RareboxError(str(error))  # without the traceback, which holds the image

    unique = list(dict.fromkeys(paths))
    starts = range(0, len(unique), BATCH_SIZE)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        # Decoders and hashes let go of the interpreter's lock. Reading headers does not.
        run = pool.map if verify else map
        results = (result for start in starts for result in run(inspect, unique[start : start + BATCH_SIZE]))
        return dict(zip(unique, track(results, "Checking images", len(unique)), strict=True))


def apply_orientation(xyxy: NDArray[np.float64], info: ImageInfo) -> NDArray[np.float64]:
    """Move boxes from an image's stored pixels to its upright ones."""
    turned = xyxy[:, [1, 0, 3, 2]] if info.orientation >= 5 else xyxy.copy()
    width, height = info.upright_wh
    if info.orientation in (2, 3, 6, 7):
        turned[:, [0, 2]] = width - turned[:, [2, 0]]
    if info.orientation in (3, 4, 7, 8):
        turned[:, [1, 3]] = height - turned[:, [3, 1]]
    return turned


def fit_to_images(raw: RawAnnotations, inspections: Inspections, *, need_images: bool, need_all: bool) -> None:
    """Settle each record's size and digest. A record that cannot be used is left with no size."""
    boxes = raw.boxes = raw.boxes[np.argsort(raw.boxes.image_index, kind="stable")]
    starts = np.searchsorted(boxes.image_index, np.arange(len(raw.records) + 1)).tolist()
    for index, record in enumerate(raw.records):
        info = inspections.get(record.path) if record.found else None
        rows = slice(starts[index], starts[index + 1])
        if isinstance(info, ImageInfo):
            _fit(raw, record, info, boxes.xyxy[rows], need_images)
        elif need_images or record.size_wh is None:
            record.size_wh = None
            lost = tuple(raw.names[label] for label in boxes.label[rows])
            if info is None:
                outcome = "Put it back, or correct its path." if need_all else "Its labels are left out."
                raw.report("missing-image", record, f"the image is not found. {outcome}", lost, fatal=need_all)
            else:
                cause = str(info).removeprefix(f"{Path(record.path)}: ")
                raw.problems.append(Problem("bad-image", str(Path(record.path)), cause, lost, fatal=True))


def _fit(raw: RawAnnotations, record: ImageRecord, info: ImageInfo, xyxy: NDArray[np.float64], strict: bool) -> None:
    declared, upright = record.size_wh, info.upright_wh
    record.digest, record.size_wh = info.digest, upright
    all_boxes = [xyxy, *(statement.proposed for statement in record.statements)]
    if info.has_several_pages:
        raw.problems.append(Problem("several-pages", record.path, SEVERAL_PAGES))
    if raw.format == "yolo":
        for boxes in all_boxes:
            boxes *= upright * 2
    elif declared is None:
        if raw.format not in ("csv", "label-studio"):  # where a size is not expected
            raw.report("size-from-image", record, "declares no size, so the image's own is used.")
    elif declared == upright:
        if info.orientation > 1 and upright == info.stored_wh and len(xyxy):
            message = "EXIF turns the image without changing its size. The boxes are taken to be on the upright image."
            raw.report("exif-assumed", record, message)
    elif declared == info.stored_wh:
        for boxes in all_boxes:
            boxes[:] = apply_orientation(boxes, info)
        raw.report("exif-turned", record, "the boxes were on the stored pixels, and are turned upright with them.")
    else:
        record.size_wh = declared
        message = (
            f"declares {declared[0]}x{declared[1]}, but {record.path} is {upright[0]}x{upright[1]}. "
            "Use the image that was labelled, or scale the boxes and the declared size."
        )
        raw.report("wrong-size", record, message, fatal=strict)
