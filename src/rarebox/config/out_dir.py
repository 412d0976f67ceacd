"""What a command may do with its --out: start, continue, or find that it is finished. It never destroys."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rarebox.config.model_card import CARD_FILE, UNFINISHED, read_card
from rarebox.data.dataset import Dataset
from rarebox.errors import RareboxError
from rarebox.files.atomic import require_unused
from rarebox.files.parsing import read_json

MANIFEST_FILE = ".rarebox"


def _digest(dataset: Dataset) -> str:
    digest = hashlib.sha256()
    for sample in dataset.samples:
        digest.update(json.dumps([sample.digest, sample.labels, sorted(sample.labelled)]).encode())
        digest.update(sample.boxes.tobytes() + sample.ignored.tobytes())
    return digest.hexdigest()


def fingerprint_run(settings: Mapping[str, Any], **datasets: Dataset | None) -> dict[str, Any]:
    """Return what makes one run differ from another: the settings and the data, wherever that lies on disk."""
    return json.loads(json.dumps({**settings, **{name: part and _digest(part) for name, part in datasets.items()}}))


def _require_same(folder: Path, stored: Mapping[str, Any], wanted: Mapping[str, Any], what: str) -> None:
    if changed := sorted(key for key in {*stored, *wanted} if stored.get(key) != wanted.get(key)):
        raise RareboxError(
            f"{folder}: holds {what} that differs in {', '.join(changed)}, and is left as it is. Choose another --out."
        )


def is_finished(folder: Path, description: Mapping[str, Any]) -> bool:
    """Say whether this run has ended in the folder. Refuse a folder that holds anything but this run."""
    if (folder / CARD_FILE).is_file():
        _require_same(folder, read_card(folder).run, description, "a model")
        return True
    if (marker := folder / UNFINISHED / "run.json").is_file():
        try:
            stored = json.loads(marker.read_bytes())
        except ValueError as error:
            raise RareboxError(f"{marker}: damaged: {error}. Delete {folder} to start again.") from error
        _require_same(folder, stored, description, "an unfinished run")
    elif not (folder.is_dir() and [path.name for path in folder.iterdir()] == [UNFINISHED]):
        require_unused(folder)
    return False


def earlier_result(folder: Path, description: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return what this very command recorded in a folder of results, or None if the folder is unused."""
    if not (folder / MANIFEST_FILE).is_file():
        require_unused(folder)
        return None
    receipt = read_json(folder / MANIFEST_FILE)
    _require_same(folder, receipt.get("run", {}) if isinstance(receipt, dict) else {}, description, "a result")
    return dict(receipt["result"])


def write_manifest(folder: Path, description: Mapping[str, Any], result: Mapping[str, Any]) -> None:
    (folder / MANIFEST_FILE).write_text(json.dumps({"run": description, "result": result}), encoding="utf-8")


def fingerprint_files(paths: Iterable[Path]) -> str:
    """Return a digest that changes when one of the files does, without reading them."""
    digest = hashlib.sha256()
    for path in paths:
        facts = path.stat() if os.path.exists(path) else None  # noqa: PTH110, Path.exists raises on a name too long
        name = str(path.resolve() if facts else path)
        digest.update(repr((name, facts and (facts.st_size, facts.st_mtime_ns))).encode())
    return digest.hexdigest()
