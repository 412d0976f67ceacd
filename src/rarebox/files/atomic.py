"""Atomic writes: write under a temporary name, then rename."""

import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rarebox.errors import RareboxError

StrPath = str | os.PathLike[str]


def flattened(arguments: Sequence[StrPath | Sequence[StrPath]]) -> list[StrPath]:
    """Return the paths of a function's arguments, each of which is a path or a list of them."""
    return [path for given in arguments for path in ([given] if isinstance(given, str | os.PathLike) else given)]


@contextmanager
def _staged(target: Path) -> Iterator[Path]:
    target = target.resolve()
    draft = target.with_name(f".{secrets.token_hex(4)}.partial{target.suffix}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        draft.replace(target)
    except OSError as error:
        raise RareboxError(f"{target}: cannot be written: {error.strerror or error}.") from error
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        elif draft.exists():
            draft.unlink()


@contextmanager
def atomic_file(target: Path, *, durable: bool = False) -> Iterator[Path]:
    """Yield a path to write to, which replaces `target` if the block ends well. A durable file outlasts a power cut."""
    with _staged(target) as draft:
        yield draft
        if durable:
            with draft.open("rb+") as file:
                os.fsync(file.fileno())


def require_unused(target: Path) -> None:
    """Refuse a path that holds anything. An empty folder holds nothing."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise RareboxError(f"{target}: already holds something, and is left as it is. Choose another path.")


@contextmanager
def atomic_folder(target: Path) -> Iterator[Path]:
    """Yield a folder to fill, which becomes the unused path `target` if the block ends well."""
    require_unused(target)
    with _staged(target) as draft:
        draft.mkdir()
        yield draft
