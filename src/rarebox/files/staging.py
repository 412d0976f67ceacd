"""Replacing the files of a folder together, without replacing the folder, which may be a mount point.

New files are written to a hidden staging folder inside it. One rename marks them complete, and then they are moved
into place. Whoever comes next finishes a move that was killed.
"""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from rarebox.errors import RareboxError
from rarebox.files.atomic import writing

STAGING, COMPLETE, LOCK = ".rarebox-new", ".rarebox-ready", ".rarebox-lock"


def files_under(folder: Path) -> list[str]:
    """Return the relative paths of all the files under a folder."""
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def is_inside(path: Path, folder: Path) -> bool:
    """Return whether a path stays in the folder once `..` and the links on the way to it are followed."""
    return path.parent.resolve().is_relative_to(folder.resolve())


@contextmanager
def locked(folder: Path, wait_seconds: float = 0) -> Iterator[None]:
    """Keep other Rarebox processes from writing to the folder. A kill releases the lock."""
    lock = FileLock(folder / LOCK, timeout=wait_seconds)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / LOCK).touch()  # FileLock would wait out its time in a folder that cannot be written
        try:
            lock.acquire()
        except Timeout as error:
            raise RareboxError(f"{folder}: another process is writing to it. Wait, or choose another --out.") from error
    try:
        yield
    finally:
        with suppress(OSError):
            (folder / LOCK).unlink()
        lock.release()


def discard_staging(folder: Path) -> None:
    """Delete whatever is staged in the folder."""
    shutil.rmtree(folder / STAGING, ignore_errors=True)


def publish(folder: Path, obsolete: Iterable[Path]) -> None:
    """Delete the obsolete files and the subfolders that this empties, and move the staged files into the folder."""
    with writing(folder):
        for path in [path for path in obsolete if is_inside(path, folder)]:
            path.unlink(missing_ok=True)
            with suppress(OSError):
                for parent in path.relative_to(folder).parents[:-1]:
                    (folder / parent).rmdir()
        (folder / STAGING).rename(folder / COMPLETE)
    finish_publishing(folder)


def finish_publishing(folder: Path) -> None:
    """Move complete staged files into place, if there are any. A replaced file's permissions are kept."""
    complete = folder / COMPLETE
    if not complete.is_dir() or complete.is_symlink():
        return
    with writing(folder):
        for name in files_under(complete):
            source, target = complete / name, folder / name
            if not is_inside(target, folder) or source.is_symlink():
                raise RareboxError(f"{target}: a link leads out of {folder}, so nothing is written there.")
            target.parent.mkdir(parents=True, exist_ok=True)
            with suppress(OSError):
                shutil.copymode(target, source)
            with suppress(FileNotFoundError):  # a reader is finishing the move too
                source.replace(target)
    shutil.rmtree(complete, ignore_errors=True)
