"""Atomic writes: write under a temporary name, then rename."""

import os
import secrets
import shutil
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile

from rarebox.errors import RareboxError

StrPath = str | os.PathLike[str]

SYSTEM_FILES = ("lost+found", ".DS_Store", "Thumbs.db", "desktop.ini")


def flattened(arguments: Sequence[StrPath | Sequence[StrPath]]) -> list[StrPath]:
    """Return the paths of a function's arguments, each of which is a path or a list of them."""
    return [path for given in arguments for path in ([given] if isinstance(given, str | os.PathLike) else given)]


@contextmanager
def writing(target: Path) -> Iterator[None]:
    """Turn a failure of the file system in the block into an error that names `target`."""
    try:
        yield
    except OSError as error:
        raise RareboxError(f"{target}: cannot be written: {error.strerror or error}.") from error


def _draft_prefix(target: Path) -> str:
    return f".{zlib.crc32(os.fsencode(target.name)):08x}-"  # the name itself may be too long to extend


def _delete(draft: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(draft) if draft.is_dir() else draft.unlink()


@contextmanager
def atomic_file(target: Path, *, durable: bool = False) -> Iterator[Path]:
    """Yield a path to write to, which replaces `target` if the block ends well. A durable file outlasts a power cut."""
    target = Path(os.path.realpath(target))
    draft = target.with_name(f"{_draft_prefix(target)}{secrets.token_hex(4)}.partial{target.suffix}")
    try:
        with writing(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            yield draft
            if durable:
                with draft.open("rb+") as file:
                    os.fsync(file.fileno())
            with suppress(OSError):
                shutil.copymode(target, draft)
            draft.replace(target)
    finally:
        _delete(draft)


@contextmanager
def atomic_folder(target: Path) -> Iterator[Path]:
    """Yield a folder to fill, which becomes the new folder `target` if the block ends well. It is not for --out."""
    require_unused(target)
    remove_drafts(target)
    with atomic_file(target) as draft:
        draft.mkdir()
        yield draft


def require_writable(target: Path) -> None:
    """Refuse a file or folder that could not be written, before any work is spent on it. Nothing is created."""
    with writing(target):
        real = Path(os.path.realpath(target))
        nearest = real if real.is_dir() else next(parent for parent in real.parents if parent.exists())
        TemporaryFile(dir=nearest).close()


def remove_drafts(target: Path) -> None:
    """Delete the temporary files that killed runs left beside `target`."""
    target = Path(os.path.realpath(target))
    for draft in target.parent.glob(f"{_draft_prefix(target)}*.partial*"):
        _delete(draft)


def require_unused(target: Path, ignoring: Collection[str] = ()) -> None:
    """Refuse a path that holds anything. A folder that has only what the system put there holds nothing."""
    with writing(target):
        names = {path.name for path in target.iterdir()} if target.is_dir() else None
        if (target.exists() or target.is_symlink()) and (names is None or names.difference(SYSTEM_FILES, ignoring)):
            raise RareboxError(f"{target}: already holds something, and is left as it is. Choose another path.")
