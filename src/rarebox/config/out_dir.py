"""What a command may do with its --out: start, continue, find that it is finished, replace its output, or refuse.

A run is known by its fingerprint: a JSON object of everything that decides its output. Only files that Rarebox wrote
are ever replaced or deleted.
"""

import hashlib
import json
import shutil
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from rarebox.config.model_card import CARD_FILE, GEOMETRY_FILE, LOG_FILE, UNFINISHED, read_card
from rarebox.data.dataset import Dataset
from rarebox.errors import RareboxError
from rarebox.files.atomic import atomic_file, require_unused, require_writable, writing
from rarebox.files.parsing import read_json
from rarebox.files.staging import (
    LOCK,
    STAGING,
    discard_staging,
    files_under,
    finish_publishing,
    is_inside,
    locked,
    publish,
)
from rarebox.progress import log

MANIFEST_FILE = ".rarebox"
# What a model folder may hold beside its card and the files that the card has checksums of.
MODEL_EXTRAS = (GEOMETRY_FILE, LOG_FILE, "tensorboard/events.out.tfevents.*", f"{UNFINISHED}/*")
RANK_WAIT_SECONDS = 60

Fingerprint = Mapping[str, Any]


def _digest(dataset: Dataset) -> str:
    digest = hashlib.sha256()
    for sample in dataset.samples:
        digest.update(json.dumps([sample.digest, sample.labels, sorted(sample.labelled)]).encode())
        stated = [sorted(sample.complete), sorted(sample.not_exhaustive)] if sample.absent is None else []
        if any(stated) or sample.rejected:  # LVIS's lists are in `labelled` already
            digest.update(json.dumps([stated, sample.rejected]).encode())
        digest.update(sample.boxes.tobytes() + sample.ignored.tobytes())
    return digest.hexdigest()


def fingerprint_run(settings: Mapping[str, Any], **datasets: Dataset | None) -> dict[str, Any]:
    """Return what makes one run differ from another: the settings and the data, wherever that lies on disk."""
    return json.loads(json.dumps({**settings, **{name: data and _digest(data) for name, data in datasets.items()}}))


def file_stamp(path: Path) -> tuple[str, str]:
    """Return a file's real path, and a text that changes when the file does. The file is not read."""
    try:
        facts = path.stat()
    except (OSError, ValueError):  # reported when it is opened
        return str(path), ""
    return str(path.resolve()), f"{facts.st_size} {facts.st_mtime_ns}"


def fingerprint_files(paths: Iterable[Path]) -> str:
    """Return a digest that changes when one of the files does, without reading them."""
    return hashlib.sha256(json.dumps(list(map(file_stamp, paths))).encode()).hexdigest()


def holds_run(out: Path, stored: object, run: Fingerprint, what: str, *, overwrite: bool = False) -> bool:
    """The rule for --out: return True to continue this run, False to start it, or else refuse.

    `stored` is the fingerprint that the path records, or None if it records none, in which case it must be unused.
    Another run's output, which `what` names, is refused unless it may be overwritten.
    """
    if not isinstance(stored, Mapping):
        require_unused(out, ignoring=(STAGING, LOCK))
        return False
    changed = sorted(key for key in {*stored, *run} if stored.get(key) != run.get(key))
    if changed and not overwrite:
        raise refusal(out, f"{what} that differs in {', '.join(changed)}")
    return not changed


def refusal(out: Path, what: str) -> RareboxError:
    """Return the error for an --out that holds earlier output, which only --overwrite may replace."""
    return RareboxError(f"{out}: holds {what}, and is left as it is. Choose another --out, or add --overwrite.")


def require_apart(model: Path, out: Path, overwrite: bool) -> None:
    """Refuse an --out inside the model that a command starts from. With `overwrite` it may be that very model."""
    if out.resolve().is_relative_to(model.resolve()) and not (overwrite and out.resolve() == model.resolve()):
        raise RareboxError(f"{out}: {model} is left as it is. Give --out a new folder outside it, or add --overwrite.")


def _model_run(folder: Path) -> object:
    if (folder / CARD_FILE).is_file():
        return read_card(folder).run
    return read_json(marker) if (marker := folder / UNFINISHED / "run.json").is_file() else None


def _holds_model_run(folder: Path, run: Fingerprint, overwrite: bool) -> bool:
    if (stored := _model_run(folder)) is None and list(folder.glob("*")) == [folder / UNFINISHED]:
        return False  # killed before it recorded anything
    what = "a model" if (folder / CARD_FILE).is_file() else "an unfinished run"
    return holds_run(folder, stored, run, what, overwrite=overwrite)


def is_finished(folder: Path, run: Fingerprint) -> bool:
    """Return whether a model folder holds this run, finished. Refuse a folder that holds anything but this run."""
    return _holds_model_run(folder, run, overwrite=False) and (folder / CARD_FILE).is_file()


def _is_intact(model: Path) -> bool:
    """Return whether each tensor file has the length that its header gives, and the checksum that the card records."""
    for name, checksum in read_card(model).checksums.items():
        if name != CARD_FILE:
            try:
                with safe_open(model / name, "np") as file:
                    if file.get_tensor("crc32") != checksum:
                        return False
            except (OSError, SafetensorError):
                return False
    return True


def model_files(model: Path) -> list[Path]:
    """Return the files that Rarebox wrote in a model folder, finished or not."""
    names = [CARD_FILE, *read_card(model).checksums] if (model / CARD_FILE).is_file() else []
    extras = [path for pattern in MODEL_EXTRAS for path in model.glob(pattern) if path.is_file()]
    return [*(model / name for name in names), *extras]


def _publish_model(out: Path) -> None:
    staging = out / STAGING
    if (staging / CARD_FILE).is_file():  # or else another rank has done it
        shutil.rmtree(staging / UNFINISHED, ignore_errors=True)
        publish(out, [path for path in model_files(out) if not (staging / path.relative_to(out)).exists()])


@contextmanager
def model_out(out: Path, run: Fingerprint, *, overwrite: bool = False) -> Iterator[Path | None]:
    """Yield the folder to write this run's model to, or None if `out` holds it already. Every rank may call this.

    While `out` holds another model, or a damaged copy of this one, the folder is a hidden one inside it. The earlier
    model stays loadable until the block ends well, and an interrupted run finds its checkpoints again.
    """
    finish_publishing(out)
    is_same, has_model = _holds_model_run(out, run, overwrite), (out / CARD_FILE).is_file()
    if is_same and has_model:
        if _is_intact(out):
            log.info(f"{out}: this run is finished already.")
            yield None
            return
        log.warning(f"{out}: its weights are missing or damaged, so the run is done again.")
    require_writable(out)
    if not has_model and (is_same or _model_run(out) is None):
        yield out
        return
    with locked(out, RANK_WAIT_SECONDS):
        if _model_run(out / STAGING) not in (None, run):
            discard_staging(out)
    yield None if (out / STAGING / CARD_FILE).is_file() else out / STAGING
    with locked(out, RANK_WAIT_SECONDS):
        _publish_model(out)


def _size_and_crc(path: Path) -> list[int]:
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            crc = zlib.crc32(chunk, crc)
        return [file.tell(), crc]


def read_manifest(folder: Path, command: str) -> dict[str, Any] | None:
    """Return the manifest that `command` left in a folder, or None if it is unused. Refuse anything else."""
    finish_publishing(folder)
    manifest = read_json(folder / MANIFEST_FILE) if (folder / MANIFEST_FILE).is_file() else None
    if not isinstance(manifest, dict) or not all(isinstance(manifest.get(k), dict) for k in ("run", "result", "files")):
        require_unused(folder, ignoring=(STAGING, LOCK))
        return None
    if manifest.get("command") != command:
        raise RareboxError(
            f"{folder}: holds the output of `{manifest.get('command')}`, and is left as it is. Choose another --out."
        )
    return manifest


class OutDir:
    """A command's folder of results. Its manifest records the run, and the size and checksum of each file.

    Making one refuses a folder that the run may not write to, and changes nothing.
    """

    def __init__(self, folder: Path, command: str, run: Fingerprint, *, overwrite: bool = False) -> None:
        self.folder, self._overwrite = folder, overwrite
        self._identity = {"command": command, "run": json.loads(json.dumps(run))}
        self._manifest = read_manifest(folder, command)
        earlier = self._manifest or {"run": None, "result": {}, "files": {}}
        self.is_same_run = holds_run(folder, earlier["run"], self._identity["run"], "a result", overwrite=overwrite)
        self.result: dict[str, Any] = earlier["result"]  # what the command returned, for the manifest to keep
        self.files: dict[str, list[int]] = earlier["files"]  # the earlier output, by relative path
        self.keep: set[str] = set()  # those that stay part of the output without being written again

    def is_finished(self) -> bool:
        """Return whether the folder holds this run, with every file at its recorded size, and if so log it."""
        sizes = ((self.folder / name, size) for name, (size, _) in self.files.items())
        if finished := self.is_same_run and all(path.is_file() and path.stat().st_size == n for path, n in sizes):
            log.info(f"{self.folder}: this run is finished already.")
        return finished

    @contextmanager
    def staging(self, *, resumable: bool = False) -> Iterator[Path]:
        """Yield a folder to fill. If the block ends well, its files replace the earlier output, other than `keep`.

        A resumable run that is interrupted finds its files there again. A file that is not as Rarebox wrote it is
        never replaced: the run is refused.
        """
        folder, draft, is_new = self.folder, self.folder / STAGING, not self.folder.exists()
        self._require_replaceable(self.files.keys() - self.keep)
        try:
            with locked(folder), writing(folder):
                if read_manifest(folder, self._identity["command"]) != self._manifest:
                    raise RareboxError(f"{folder}: another process has just written to it. Run the command again.")
                if not resumable or not self._is_staged():
                    discard_staging(folder)
                    draft.mkdir()
                try:
                    if resumable:
                        self._write_manifest({})
                    yield draft
                    self._publish(draft)
                except BaseException:
                    if not resumable:
                        discard_staging(folder)
                    raise
        finally:
            if is_new:
                with suppress(OSError):
                    folder.rmdir()

    def _is_staged(self) -> bool:
        if not (marker := self.folder / STAGING / MANIFEST_FILE).is_file():
            return False
        stored = read_json(marker).get("run")
        return holds_run(self.folder, stored, self._identity["run"], "an unfinished run", overwrite=self._overwrite)

    def _write_manifest(self, content: Mapping[str, Any]) -> None:
        with atomic_file(self.folder / STAGING / MANIFEST_FILE) as file:
            file.write_text(json.dumps({**self._identity, **content}), encoding="utf-8")

    def _is_unchanged(self, name: str) -> bool:
        path = self.folder / name
        return is_inside(path, self.folder) and path.is_file() and _size_and_crc(path) == self.files.get(name)

    def _require_replaceable(self, names: Iterable[str]) -> None:
        for name in sorted(names):
            with writing(path := self.folder / name):
                is_free = not path.exists() and is_inside(path, self.folder)
                if not is_free and not self._is_unchanged(name):
                    cause = "has changed since Rarebox wrote it" if name in self.files else "is not Rarebox's"
                    raise RareboxError(f"{path}: {cause}, and is left as it is. Move it away, or choose another --out.")

    def _publish(self, draft: Path) -> None:
        staged = {name: _size_and_crc(draft / name) for name in files_under(draft) if name != MANIFEST_FILE}
        kept = {name: self.files[name] for name in self.keep if (self.folder / name).exists()}
        # A kept file that came out the same stays, with any corrections that the user has made to it.
        repeated = {name for name in staged if staged[name] == kept.get(name)}
        self._require_replaceable(staged.keys() - repeated)
        self._write_manifest({"result": self.result, "files": dict(sorted((kept | staged).items()))})
        for name in repeated:
            (draft / name).unlink()
        obsolete = self.files.keys() - kept.keys() - staged.keys()
        publish(self.folder, [self.folder / name for name in obsolete if self._is_unchanged(name)])
