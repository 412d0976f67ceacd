"""Reads a source's files, each by the format that its content shows."""

from collections.abc import Callable, Collection
from functools import cache, partial
from pathlib import Path

from rarebox.data.dataset import Problem
from rarebox.data.formats import coco, csv_boxes, cvat, label_studio, labelme, voc, yolo
from rarebox.data.formats.raw import FILE_PER_IMAGE, FORMATS, AnnotationBuilder, RawAnnotations
from rarebox.data.formats.statements import TAG_LABEL
from rarebox.data.formats.yolo_config import YoloConfig, combine, config_in
from rarebox.data.loading.discover import Source
from rarebox.errors import RareboxError
from rarebox.files.limits import MAX_TEXT_BYTES
from rarebox.files.parsing import read_bytes, read_json, read_xml
from rarebox.progress import track

# How far above the data its class names may be: from train/labels up to the folder with data.yaml.
MAX_LEVELS_ABOVE = 2
OWN_FILES = ("detections.json", cvat.LABELS_FILE)  # which Rarebox writes beside labels


def read_source(source: Source, splits: Collection[str]) -> tuple[list[RawAnnotations], list[Problem]]:
    """Return the labels in some splits of a source, and a problem for each file that is passed over."""
    subsets: dict[str, list[str]] = {}
    for candidate in source.candidates:
        if not candidate.splits.isdisjoint(splits):
            subsets.setdefault(candidate.path, []).extend([] if candidate.subset is None else [candidate.subset])
    builders = {format: AnnotationBuilder(format, source.path) for format in FILE_PER_IMAGE}
    yolo_reader, config_for = yolo.YoloReader(builders["yolo"]), cache(partial(_config_for, source, cache(config_in)))
    raws, passed_over = [], []
    for file in track(subsets, "Reading labels", len(subsets)):
        path, suffix = Path(file), "." + file.rpartition(".")[2].lower()
        if suffix == ".txt":
            yolo_reader.read(path, config_for(path.parent))
        elif suffix in csv_boxes.SUFFIXES:
            if raw := csv_boxes.read(path):
                raws.append(raw)
            else:
                passed_over.append(_pass_over(source, path, "has a column of scores, so it holds detections"))
        elif suffix == ".xml":
            root = read_xml(path)
            if voc.recognises(root):
                voc.read_into(builders["voc"], path, root)
            elif cvat.recognises(root):
                raws.append(cvat.read(path, root, subsets[file] or None))
            else:
                passed_over.append(_pass_over(source, path))
        elif coco.recognises(document := read_json(path, coco.compact)):
            raws.append(coco.read(path, document))
        elif labelme.recognises(document):
            labelme.read_into(builders["labelme"], path, document)
        elif label_studio.recognises(document):
            raws.append(label_studio.read(path, document))
        elif source.is_one_file and isinstance(document, list):
            _pass_over(source, path, "is a list, as detections are, and is in no known annotation format")
        elif source.is_one_file or path.name not in OWN_FILES:
            passed_over.append(_pass_over(source, path))
    yolo_reader.require_outlines()
    if any(TAG_LABEL in config.names.values() for config in source.configs):
        builders["yolo"].raw.mark_statements_lost()
    label_map = source.root / "labelmap.txt"  # in which CVAT's VOC export lists its labels
    if label_map.is_file() and TAG_LABEL.encode() in read_bytes(label_map, MAX_TEXT_BYTES):
        builders["voc"].raw.mark_statements_lost()
    if yolo_reader.unnamed:
        del builders["yolo"]
    raws += [builder.finish() for builder in builders.values() if builder.raw.records]
    if yolo_reader.unnamed:
        cause = "no data.yaml, classes.txt or obj.names is near to name its classes"
        if not any(len(raw.boxes) for raw in raws):
            raise RareboxError(f"{yolo_reader.unnamed}: {cause}. Add one.")
        passed_over.append(Problem("unknown-file", yolo_reader.unnamed, f"{cause}, so the YOLO files are passed over."))
    return raws, passed_over


def _config_for(source: Source, config_of: Callable[[Path], YoloConfig | None], folder: Path) -> YoloConfig | None:
    """Return the class names for a folder of YOLO files: the nearest, which must agree with any others that apply."""
    if source.config:
        return source.config
    found: list[YoloConfig] = []
    for level in (folder, *folder.parents):
        is_inside = level.is_relative_to(source.root)
        try:
            config = config_of(level)
        except RareboxError:
            if is_inside or not found:
                raise
            break  # a faulty file above the source is not needed
        # Above the source, a second list counts only if it names a place inside it.
        if config and (not found or is_inside or any(at.is_relative_to(source.root) for _, at in config.places)):
            found.append(config)
        if level in source.root.parents[MAX_LEVELS_ABOVE - 1 :]:
            break
    agree = all(config.names == source.configs[0].names for config in source.configs)
    return combine(found or (source.configs if agree else []))


def _pass_over(source: Source, path: Path, cause: str = "is in no known annotation format") -> Problem:
    if source.is_one_file:
        raise RareboxError(f"{path}: {cause}. Give {FORMATS}.")
    return Problem("unknown-file", str(path), f"{cause}, and is passed over.")
