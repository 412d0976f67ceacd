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


def holds_run(out: Path, stored: object, run: Mapping[str, Any], what: str) -> bool:
    """The rule for --out: return True to continue this run, False to start in an unused path, or else refuse.

    `stored` is the fingerprint that the path records, or None if it records none. `what` names its content.
    """
    if not isinstance(stored, Mapping):
        require_unused(out)
        return False
    if changed := sorted(key for key in {*stored, *run} if stored.get(key) != run.get(key)):
        raise RareboxError(
            f"{out}: holds {what} that differs in {', '.join(changed)}, and is left as it is. Choose another --out."
        )
    return True


def is_finished(folder: Path, run: Mapping[str, Any]) -> bool:
    """Return whether a model folder holds this run, finished. Refuse a folder that holds anything but this run."""
    if (folder / CARD_FILE).is_file():
        return holds_run(folder, read_card(folder).run, run, "a model")
    marker = folder / UNFINISHED / "run.json"
    if marker.is_file() or list(folder.glob("*")) != [marker.parent]:
        holds_run(folder, read_json(marker) if marker.is_file() else None, run, "an unfinished run")
    return False


def earlier_result(folder: Path, run: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the result in the manifest that this same run left in a folder, or None if the folder is unused."""
    manifest = read_json(folder / MANIFEST_FILE) if (folder / MANIFEST_FILE).is_file() else None
    stored = manifest.get("run") if isinstance(manifest, dict) else None
    return manifest["result"] if holds_run(folder, stored, run, "a result") and manifest else None


def write_manifest(folder: Path, run: Mapping[str, Any], result: Mapping[str, Any]) -> None:
    """Record in a folder of results the run's fingerprint and what it returned."""
    (folder / MANIFEST_FILE).write_text(json.dumps({"run": run, "result": result}), encoding="utf-8")


def fingerprint_files(paths: Iterable[Path]) -> str:
    """Return a digest that changes when one of the files does, without reading them."""
    digest = hashlib.sha256()
    for path in paths:
        facts = path.stat() if os.path.exists(path) else None  # noqa: PTH110, Path.exists raises on a name too long
        name = str(path.resolve() if facts else path)
        digest.update(repr((name, facts and (facts.st_size, facts.st_mtime_ns))).encode())
    return digest.hexdigest()
