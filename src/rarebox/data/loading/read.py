"""Reading a source's files, each by the format that its content shows."""

from collections.abc import Collection
from functools import cache
from pathlib import Path

from rarebox.data.dataset import Problem
from rarebox.data.formats import coco, cvat, labelme, voc, yolo
from rarebox.data.formats.raw import FILE_PER_IMAGE, AnnotationBuilder, RawAnnotations
from rarebox.data.formats.statements import TAG_LABEL
from rarebox.data.formats.yolo_config import YoloConfig, config_in
from rarebox.data.loading.discover import FORMATS, Source
from rarebox.errors import RareboxError
from rarebox.files.parsing import read_json, read_xml
from rarebox.progress import track

# How far above the data its class names may be: from train/labels up to the folder with data.yaml.
MAX_LEVELS_ABOVE = 2


def read_source(source: Source, splits: Collection[str]) -> tuple[list[RawAnnotations], list[Problem]]:
    """Return the labels in some splits of a source, and a problem for each file that is in no known format."""

    @cache
    def nearest_config(folder: Path) -> YoloConfig | None:
        at_top = folder == folder.parent or folder in source.root.parents[MAX_LEVELS_ABOVE - 1 :]
        return source.config or config_in(folder) or (None if at_top else nearest_config(folder.parent))

    agree = all(config.names == source.configs[0].names for config in source.configs)
    only_config = source.configs[0] if source.configs and agree else None
    subsets: dict[str, list[str]] = {}
    for candidate in source.candidates:
        if not candidate.splits.isdisjoint(splits):
            subsets.setdefault(candidate.path, []).extend([] if candidate.subset is None else [candidate.subset])
    builders = {format: AnnotationBuilder(format, source.path) for format in FILE_PER_IMAGE}
    raws, passed_over = [], []
    for file in track(subsets, "Reading labels", len(subsets)):
        path, suffix = Path(file), file.rpartition(".")[2].lower()
        if suffix == "txt":
            yolo.read_into(builders["yolo"], path, nearest_config(path.parent) or only_config)
        elif suffix == "xml":
            root = read_xml(path)
            if voc.recognises(root):
                voc.read_into(builders["voc"], path, root)
            elif cvat.recognises(root):
                raws.append(cvat.read(path, root, subsets[file] or None))
            else:
                passed_over.append(_unknown(source, path))
        elif coco.recognises(document := read_json(path, coco.compact)):
            raws.append(coco.read(path, document))
        elif labelme.recognises(document):
            labelme.read_into(builders["labelme"], path, document)
        elif source.is_one_file or path.name not in ("detections.json", cvat.LABELS_FILE):
            passed_over.append(_unknown(source, path, is_list=isinstance(document, list)))
    if any(TAG_LABEL in config.names.values() for config in source.configs):
        builders["yolo"].raw.mark_statements_lost()
    return raws + [builder.finish() for builder in builders.values() if builder.raw.records], passed_over


def _unknown(source: Source, path: Path, is_list: bool = False) -> Problem:
    if source.is_one_file:
        what = "is a list, as detections are, and not labels" if is_list else "is in no known format"
        raise RareboxError(f"{path}: {what}. Give {FORMATS}. A COCO file has `images`, `annotations` and `categories`.")
    return Problem("unknown-file", str(path), "is in no known annotation format, and is passed over.")
