"""The image inside a LabelMe file, for when it has no file of its own."""

import base64
import hashlib
from pathlib import Path

from rarebox.errors import RareboxError
from rarebox.files.atomic import atomic_file
from rarebox.files.cache_dir import cache_folder
from rarebox.files.parsing import read_json


def unpack_image(label_file: Path) -> Path | None:
    """Return a file in the cache folder that holds the embedded image, or None if there is none."""
    encoded = read_json(label_file).get("imageData")
    if not encoded:
        return None
    try:
        content = base64.b64decode(encoded)
    except (ValueError, TypeError) as error:
        raise RareboxError(f"{label_file}: its image is not found, and its `imageData` is not base64.") from error
    suffix = ".png" if content.startswith(b"\x89PNG") else ".jpg"
    path = cache_folder().resolve() / "labelme" / f"{hashlib.sha256(content).hexdigest()[:32]}{suffix}"
    if not path.exists():
        with atomic_file(path) as draft:
            draft.write_bytes(content)
    return path
