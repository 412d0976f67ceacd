"""YOLO label files. Their boxes stay fractions of the image until its size is known."""

import json
import math
import os
import re
from collections.abc import Mapping
from functools import cache
from itertools import pairwise
from pathlib import Path

from rarebox.data.dataset import Sample
from rarebox.data.formats import statements
from rarebox.data.formats.raw import FORMATS, AnnotationBuilder
from rarebox.data.formats.shapes import Xyxy, around, extent
from rarebox.data.formats.yolo_config import YoloConfig
from rarebox.data.walk import listing, stem_and_suffix
from rarebox.errors import RareboxError
from rarebox.files.parsing import brief, read_json, read_lines

FORM = "Expected `class x_centre y_centre width height` or `class x y x y x y ...`, in fractions of the image"
# A box may hang over the edge, but not by a whole image.
MAX_FRACTION = 2
SAME_EXTENT = 0.01
# Trainers allow nothing but rows in a label file, so its statements are in a file beside it.
STATEMENTS_SUFFIX = ".rarebox"
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")


def looks_like_row(line: str) -> bool:
    """Tell label rows, faulty ones too, from prose and from lists of names."""
    fields = re.split(r"[\s,;]+", line.strip(",;"))
    return len(fields) > 3 and all(map(_NUMBER.fullmatch, fields[1:]))


class YoloReader:
    """Reads the label files of one source, which together show what their longer rows are."""

    def __init__(self, builder: AnnotationBuilder) -> None:
        self._builder = builder
        self._listing = cache(listing)
        self._outlines = 0
        self._pose_rows: list[str] = []  # where each outline is that looks like a box and its keypoints
        self.unnamed: str | None = None  # where the first row is for which no file names the classes

    def read(self, path: Path, config: YoloConfig | None) -> None:
        """Add one label file's rows to the builder. `config` names the classes."""
        folder, name = os.path.split(path)
        sidecar = stem_and_suffix(name)[0] + STATEMENTS_SUFFIX
        has_sidecar = sidecar in self._listing(folder).files
        stated = statements.parse(read_json(path.with_name(sidecar)), path.with_name(sidecar)) if has_sidecar else ()
        self._builder.add_image(path, [path.stem], None, stated)
        for number, line in enumerate(read_lines(path), 1):
            if not (fields := line.partition("#")[0].split()):
                continue
            where = f"{path}:{number}"
            xyxy, index = self._box(fields, config.keypoint_values if config else 0, where), float(fields[0])
            if config is None:
                self.unnamed = self.unnamed or where
            elif index in config.names:
                self._builder.add_box(config.names[int(index)], xyxy)
            else:
                raise RareboxError(
                    f"{where}: class {index:g} is not in {config.file.name}, which lists "
                    f"{min(config.names)}-{max(config.names)}. Add its name there."
                )

    def require_outlines(self) -> None:
        """Refuse the files if most of the rows that were read as polygons look like boxes with keypoints."""
        if len(self._pose_rows) > self._outlines / 2:
            raise _pose_error(self._pose_rows[0])

    def _box(self, fields: list[str], keypoint_values: int, where: str) -> Xyxy:
        def fault(cause: str) -> RareboxError:
            return RareboxError(f"{where}: {brief(' '.join(fields))} {cause}.")

        if len(fields) < 5 or not all(map(_NUMBER.fullmatch, fields)):
            raise fault(f"is not a YOLO row. {FORM}, with spaces between. The formats that are read are {FORMATS}")
        values = list(map(float, fields[1:]))
        if max(map(abs, values[:4])) >= MAX_FRACTION:
            raise fault(f"seems to be in pixels. {FORM} from 0 to 1")
        box, rest = around(values[0], values[1], values[2] / 2, values[3] / 2), values[4:]
        without_id = rest[:-1] if fields[-1].isdigit() else rest  # trackers end a row with a whole number
        if not without_id or (keypoint_values and keypoint_values in (len(rest), len(without_id))):
            return box
        if keypoint_values:
            raise fault(f"has {len(rest)} values after its box, where `kpt_shape` calls for {keypoint_values}")
        has_visibility = len(rest) % 3 == 0 and set(rest[2::3]) <= {0, 1, 2}
        if has_visibility and 2 in rest[2::3]:
            raise _pose_error(where)
        rest = without_id if len(rest) % 2 else rest
        if len(rest) % 2 or max(map(abs, rest)) >= MAX_FRACTION:
            raise fault(f"is not a YOLO row. {FORM}, and no score")
        if len(rest) >= 6 and math.dist(extent(rest), box) < SAME_EXTENT:  # a box, and then its polygon
            return box
        self._outlines += 1
        if has_visibility or _are_keypoints(values[:4], rest):
            self._pose_rows.append(where)
        return extent(values[:4] + rest)


def _are_keypoints(head: list[float], rest: list[float]) -> bool:
    """Return whether `rest` lies in the box `head`, in a way that a polygon's later points seldom do."""
    x, y, width, height = head
    visible = [value for point in zip(rest[::2], rest[1::2], strict=True) if any(point) for value in point]
    if len(visible) < 4:
        return False
    x0, y0, x1, y1 = extent(visible)
    if max(x - x0, x1 - x) > 0.6 * width or max(y - y0, y1 - y) > 0.6 * height:
        return False
    # A polygon's first point is on its edge, and its second is near the others.
    angles = sorted(math.atan2(py - y, px - x) for px, py in zip(visible[::2], visible[1::2], strict=True))
    surround_centre = all(b - a < math.pi for a, b in pairwise([*angles, angles[0] + math.tau]))
    gap = math.hypot(max(x0 - width, width - x1, 0), max(y0 - height, height - y1, 0))
    return surround_centre or gap > 1.2 * math.dist((min(x, x0), min(y, y0)), (max(x, x1), max(y, y1)))


def _pose_error(where: str) -> RareboxError:
    return RareboxError(f"{where}: seems to be a box and keypoints, not a polygon. Give `kpt_shape` in data.yaml.")


def write(path: Path, sample: Sample, index_of: Mapping[str, int]) -> None:
    """Write one image's boxes as YOLO rows."""
    width, height = sample.size_wh
    rows = []
    for name, (x0, y0, x1, y1), _, _ in sample.objects():
        values = (x0 + x1) / 2 / width, (y0 + y1) / 2 / height, (x1 - x0) / width, (y1 - y0) / height
        rows.append(f"{index_of[name]} {' '.join(f'{value:.8f}' for value in values)}\n")
    path.write_text("".join(rows), encoding="utf-8")
    if stated := statements.rows_of(sample, sample.size_wh):
        path.with_suffix(STATEMENTS_SUFFIX).write_text(json.dumps(stated), encoding="utf-8")
