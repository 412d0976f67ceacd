"""A project's labels on disk, with a copy in memory: one LabelMe file an image, and `project.json`."""

import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from msgspec.structs import replace

from rarebox.data.file_names import FreeNames
from rarebox.data.images import file_digest, inspect_image
from rarebox.data.loading.discover import existing_path
from rarebox.data.walk import PROJECT_FILE, PROJECT_LABELS
from rarebox.errors import RareboxError
from rarebox.files.atomic import StrPath, atomic_file, require_unused
from rarebox.labelling.annotation import Annotation
from rarebox.labelling.catalogue import Catalogue, ProjectImage, scan
from rarebox.labelling.label_files import annotation_of, read_label_file, relative_path, upright, write_label_file
from rarebox.labelling.project_file import Fingerprint, ProjectFile, read_project_file, write_project_file
from rarebox.labelling.relink import relink

Changes = Mapping[str, Annotation | None]  # by image id; None takes an image's labels away


class SaveError(RareboxError):
    """The disk refused a change, which may succeed later."""


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def _some(items: Sequence[str]) -> str:
    return items[0] + (f" and {len(items) - 1:,} more" if items[1:] else "")


class ProjectStore:
    """Opens or starts a project folder. Nothing changes in memory before it is on disk.

    `images` and `annotations` are replaced and never changed in place, so other threads may read them without `lock`.
    """

    def __init__(self, source: StrPath, out: StrPath, known_classes: Sequence[str] = ()) -> None:
        self.source, self.folder = existing_path(source), Path(out).expanduser().resolve()
        self._require_outside_images(self.source if self.source.is_dir() else None)
        stored = read_project_file(self.folder)
        if stored is None:
            require_unused(self.folder)
        self.lock = threading.RLock()
        self.project = stored or ProjectFile()
        self.images: dict[str, ProjectImage] = {}
        self.annotations: dict[str, Annotation] = {}  # the last edited comes last
        self.notices: list[str] = []  # what the person should know of the last scan
        self.version = 0  # grows with every change
        self._known_classes = tuple(known_classes)
        self._files: dict[str, Path] = {}
        self._stamps: dict[str, tuple[int, int] | None] = {}
        self._free_names: dict[str, FreeNames] = {}
        self.rescan()

    def _require_outside_images(self, folder: Path | None) -> None:
        if folder and self.folder.is_relative_to(folder):
            raise RareboxError(
                f"{self.folder}: is inside {folder}, and nothing is written among your images. "
                f"Give --out a folder outside it, such as {folder}-labels."
            )

    def rescan(self) -> None:
        """List the images and read the label files again, and follow images that have moved."""
        with self.lock:
            catalogue = scan(self.source, [*self.project.classes, *self._known_classes])
            self.notices = [_some(catalogue.warnings)] if catalogue.warnings else []
            if not (self.folder / PROJECT_FILE).is_file():
                self.save({})  # claims the folder, so that a kill from here on leaves a project
            changes, project = self._link_labels(catalogue)
            fresh = {
                image.id: annotation_of(catalogue.samples[image.name])
                for image in catalogue.images
                if image.name in catalogue.samples and image.name not in project.fingerprints
                if image.id not in self.annotations
            }
            if 0 < project.image_count < len(catalogue.images):
                self.notices.append(f"New images since the last look: {len(catalogue.images) - project.image_count:,}.")
            in_use = sorted({box.label for own in (self.annotations | fresh).values() for box in own.boxes})
            project = replace(
                project,
                images=relative_path(self.source, self.folder),
                image_count=len(catalogue.images),
                classes=tuple(dict.fromkeys([*project.classes, *self._known_classes, *in_use])),
            )
            self.save(changes | fresh, project, edited=False)

    def _link_labels(self, catalogue: Catalogue) -> tuple[dict[str, Annotation], ProjectFile]:
        """Give each label file its image. Return the labels whose image has moved, and the project with their names."""
        found = {}
        for file in sorted((self.folder / PROJECT_LABELS).rglob("[!.]*.json"), key=lambda file: _stamp(file) or (0, 0)):
            try:
                found[file] = read_label_file(file)
            except RareboxError as error:
                self.notices.append(f"{error} The file is left as it is, and its labels are not shown.")
        earlier_source = Path(os.path.normpath(self.folder / self.project.images))
        links = relink(found, catalogue.images, self.project.fingerprints, earlier_source)
        images = {image.id: image for image in (*catalogue.images, *(link.image for link in links))}
        self._files = {link.image.id: link.file for link in links}
        self._stamps = {id: _stamp(file) for id, file in self._files.items()}
        self._free_names = {}
        self.images, self.annotations = images, {link.image.id: link.annotation for link in links}

        if moved := [link for link in links if link.moved]:
            self.notices.append(f"Moved or renamed, and found again: {_some([link.image.name for link in moved])}.")
        if lost := [link.image.name for link in links if not link.image.listed]:
            self.notices.append(f"No longer among the images: {_some(lost)}. The labels are kept.")
        new_names = {link.earlier_name: link.image.name for link in links if link.image.listed}
        project = replace(
            self.project,
            fingerprints={new_names.get(name, name): value for name, value in self.project.fingerprints.items()},
            first_proposals={new_names.get(name, name): value for name, value in self.project.first_proposals.items()},
        )
        return {link.image.id: link.annotation for link in moved}, project

    def image(self, id: str) -> ProjectImage:
        """Return the image with that id."""
        if id not in self.images:
            raise RareboxError("That image is not in the project. Reload the page.")
        return self.images[id]

    def stored(self, id: str) -> Annotation | None:
        """Return an image's labels as they are on disk now, since another program may have changed the file."""
        with self.lock:
            file = self._files.get(id) or self._adopt_file(id)
            if file and (stamp := _stamp(file)) != self._stamps.get(id):
                own = read_label_file(file).annotation if stamp else None
                self._stamps[id] = stamp
                in_use = [box.label for box in own.boxes] if own else []
                self._remember(
                    {id: own}, replace(self.project, classes=(*dict.fromkeys([*self.project.classes, *in_use]),))
                )
            return self.annotations.get(id)

    def _adopt_file(self, id: str) -> Path | None:
        """Return the label file that another program has made for an image since the last scan, if there is one."""
        image = self.image(id)
        file = self.folder / PROJECT_LABELS / image.split / f"{image.path.stem}.json"
        with suppress(RareboxError):  # a damaged file was named by the scan
            if _stamp(file) and read_label_file(file).image_path == image.path:
                return self._files.setdefault(id, file)
        return None

    def opened(self, id: str) -> Annotation:
        """Return an image's labels, blank if it has none, after checking that they fit the file as it is now."""
        image = self.image(id)
        if not image.listed or not image.path.exists():
            raise RareboxError(f"{image.path}: is no longer among the images. Any labels of it are kept.")
        info = inspect_image(image.path, verify=False)
        with self.lock:
            own = self.stored(id) or Annotation(info.upright_wh)
            if own.size_wh == info.upright_wh:
                return own
            if own.size_wh != info.stored_wh:
                raise RareboxError(
                    f"{image.path}: is {info.upright_wh[0]}x{info.upright_wh[1]}, but its labels are for "
                    f"{own.size_wh[0]}x{own.size_wh[1]}, and are kept. Put back the image that was labelled."
                )
            self.save({id: upright(own, info)}, edited=False)
            return self.annotations[id]

    def has_changed(self, id: str) -> bool:
        """Say whether a labelled image's file differs from the one that was labelled."""
        image = self.image(id)
        known, stamp = self.project.fingerprints.get(image.name), _stamp(image.path)
        return bool(id in self.annotations and known and stamp and known.size != stamp[1])

    def save(self, changes: Changes, project: ProjectFile | None = None, *, edited: bool = True) -> None:
        """Write some images' labels and `project.json`. A full disk leaves every file as it was.

        What a person `edited` is flushed to the disk. What was only copied from IMAGES can be copied again.
        """
        with self.lock:
            changes = {id: None if own is None or (edited and own.is_blank) else own for id, own in changes.items()}
            project = self._with_fingerprints(project or self.project, changes, edited)
            try:
                self._write(changes, project, edited)
            except (RareboxError, OSError) as error:
                raise SaveError(str(error)) from error
            self._stamps |= {id: _stamp(self._files[id]) for id in changes if id in self._files}
            self._remember(changes, project)

    def _write(self, changes: Changes, project: ProjectFile, durable: bool) -> None:
        # Every new file is written in full before the first replaces its old one, and `project.json` does so last.
        with ExitStack() as drafts:
            if project != self.project or not (self.folder / PROJECT_FILE).is_file():
                draft = drafts.enter_context(atomic_file(self.folder / PROJECT_FILE, durable=True))
                write_project_file(draft, project)
            for id, own in changes.items():
                if own is not None:
                    draft = drafts.enter_context(atomic_file(self._file_for(id), durable=durable))
                    write_label_file(draft, self.images[id].path, own)
        for id, own in changes.items():
            if own is None and id in self._files:
                self._files[id].unlink(missing_ok=True)

    def _file_for(self, id: str) -> Path:
        if id not in self._files:
            # Flat, because the user's own subfolders could be read back as splits. Real splits keep their folder.
            image = self.images[id]
            folder = self.folder / PROJECT_LABELS / image.split
            if image.split not in self._free_names:
                self._free_names[image.split] = FreeNames(folder, [file.stem for file in folder.glob("*.json")])
            free = iter(lambda: self._free_names[image.split].path_for(image.name, ".json"), None)
            self._files[id] = next(file for file in free if not file.exists())
        return self._files[id]

    def _with_fingerprints(self, project: ProjectFile, changes: Changes, edited: bool) -> ProjectFile:
        fresh = {}
        for image in (self.images[id] for id, own in changes.items() if own is not None):
            known = project.fingerprints.get(image.name)
            # A class renamed in thousands of imported images is no reason to read them all.
            hashed = edited and (known is None or (known.digest is None and len(changes) == 1))
            if (hashed or known is None) and image.listed and (stamp := _stamp(image.path)):
                fresh[image.name] = Fingerprint(stamp[1], file_digest(image.path) if hashed else None)
        return replace(project, fingerprints=project.fingerprints | fresh) if fresh else project

    def _remember(self, changes: Changes, project: ProjectFile) -> None:
        kept = {id: own for id, own in self.annotations.items() if id not in changes}
        self.annotations = kept | {id: own for id, own in changes.items() if own is not None}
        self.project = project
        self.version += 1
