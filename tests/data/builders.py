"""Small data sets on disk, written by hand so that the readers are not tested against our own writers."""

import json
import zlib

from PIL import Image

from rarebox.cli import main
from rarebox.data.loading.load import load_dataset

BOX = (10, 20, 30, 60)
ROW = "0 0.2 0.5 0.2 0.5"  # BOX in an image of the default size


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(content, str | bytes):
        content = json.dumps(content)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def picture(path, size=(100, 80), orientation=None):
    """Write an image whose bytes differ from those of images elsewhere."""
    path.parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    if orientation:
        exif[0x0112] = orientation
    image = Image.new("RGB", size, "grey")
    image.save(path, exif=exif)
    with path.open("ab") as stream:
        stream.write(str(zlib.crc32(bytes(path))).encode())
    return path


def coco(objects, size=(100, 80)):
    """Return a COCO document from {file name: [(class, xyxy), ...]}."""
    names = list(dict.fromkeys(name for boxes in objects.values() for name, _ in boxes))
    return {
        "images": [{"id": i, "file_name": file, "width": size[0], "height": size[1]} for i, file in enumerate(objects)],
        "categories": [{"id": i, "name": name} for i, name in enumerate(names)],
        "annotations": [
            {"id": 100 * i + j, "image_id": i, "category_id": names.index(name), "bbox": [x0, y0, x1 - x0, y1 - y0]}
            for i, boxes in enumerate(objects.values())
            for j, (name, (x0, y0, x1, y1)) in enumerate(boxes)
        ],
    }


def coco_with_images(path, objects):
    for name in objects:
        if not (path.parent / name).exists():
            picture(path.parent / name)
    return put(path, coco(objects))


def bndbox(box):
    corners = zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
    return f"<bndbox>{''.join(f'<{tag}>{value}</{tag}>' for tag, value in corners)}</bndbox>"


def voc(filename, objects=(("cat", BOX),), size=(100, 80), extra=""):
    inner = "".join(f"<object><name>{name}</name>{extra}{bndbox(box)}</object>" for name, box in objects)
    declared = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>" if size else ""
    return f"<annotation><filename>{filename}</filename>{declared}{inner}</annotation>"


def voc_pair(path, objects=(("cat", BOX),)):
    picture(path)
    return put(path.with_suffix(".xml"), voc(path.name, objects))


def labelme(image, *shapes):
    """Return a LabelMe document from (class, shape type, points) or (class, shape type, points, other keys)."""
    records = [{"label": s[0], "shape_type": s[1], "points": s[2], **(s[3] if s[3:] else {})} for s in shapes]
    return {"shapes": records, "imagePath": image, "imageData": None, "imageWidth": 100, "imageHeight": 80}


def contents(dataset):
    """Return {image name: [(class, xyxy), ...]}, rounded."""
    return {
        sample.name: [(name, tuple(round(value, 3) for value in box)) for name, box, _, _ in sample.objects()]
        for sample in dataset.samples
    }


def read(source, **options):
    return contents(load_dataset(source, **options))


def run(*arguments):
    """Run the command line, and return its exit status."""
    try:
        main([str(argument) for argument in arguments])
    except SystemExit as exit:
        return exit.code
    return 0


def kinds(dataset):
    return sorted(problem.kind for problem in dataset.problems)
