"""Changes to a project's labels and classes, each of which is saved at once and can be undone."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from rarebox.data.class_names import class_key, normalise_name
from rarebox.errors import RareboxError
from rarebox.labelling.annotation import Annotation, Box, Edit, renamed_boxes
from rarebox.labelling.project_file import ProjectFile
from rarebox.labelling.store import Changes, ProjectStore

MAX_STEPS = 500
MAX_FIRST_PROPOSALS = 200  # images
MAX_NAME_LENGTH = 200
RESERVED_NAMES = ("__ignore__", "_background_")  # LabelMe's


@dataclass(frozen=True)
class _State:
    annotations: Changes
    classes: tuple[str, ...]
    first_proposals: dict[str, tuple[Box, ...]]


@dataclass(frozen=True)
class Step:
    """One action of the person, as undo and redo need it."""

    title: str
    before: _State
    after: _State

    @property
    def image(self) -> str | None:
        """The id of the image that it changed, if there is just one."""
        return next(iter(self.after.annotations)) if len(self.after.annotations) == 1 else None


class Editor:
    """Applies edits to a store, and keeps their history for as long as the project is open.

    `proposed(id)` gives what the model proposes for an image now, or None if it has not looked. It is recorded before
    an image's first edit, for the running precision and recall. `model_classes` belong to a trained model.
    """

    def __init__(
        self, store: ProjectStore, proposed: Callable[[str], Sequence[Box] | None], model_classes: Collection[str] = ()
    ) -> None:
        self.store, self._proposed, self._model_classes = store, proposed, model_classes
        self.done: deque[Step] = deque(maxlen=MAX_STEPS)
        self.undone: list[Step] = []

    def apply(self, edits: Iterable[Edit], title: str) -> None:
        """Make some edits as one step. Classes that they name are created."""
        with self.store.lock:
            changes: dict[str, Annotation] = {}
            classes = list(self.store.project.classes)
            for edit in edits:
                add, reject = (
                    tuple(replace(box, label=_enrolled(box.label, classes)) for box in boxes)
                    for boxes in (edit.add, edit.reject)
                )
                before = changes.get(edit.image) or self.store.opened(edit.image)
                changes[edit.image] = replace(edit, add=add, reject=reject).applied_to(before)
            first = dict(self.store.project.first_proposals)
            for id in changes.keys() - self.store.annotations.keys():
                if (proposed := self._proposed(id)) is not None:
                    first.setdefault(self.store.images[id].name, tuple(proposed))
            self._commit(title, changes, classes, dict([*first.items()][-MAX_FIRST_PROPOSALS:]))

    def add_class(self, name: str) -> str:
        """Create a class unless it exists in some spelling, and return that spelling."""
        with self.store.lock:
            classes = list(self.store.project.classes)
            name = _enrolled(name, classes)
            self._commit(f"Add the class {name}", {}, classes, self.store.project.first_proposals)
            return name

    def rename_class(self, old: str, new: str) -> str:
        """Rename a class, or merge it into the class that has the new name. Return that name's spelling."""
        with self.store.lock:
            self._require_class(old)
            if old in self._model_classes:
                raise RareboxError(f"{old!r} is a class of the model. Rename it there, with `rarebox edit --rename`.")
            others = [name for name in self.store.project.classes if name != old]
            new = _enrolled(new, list(others))
            if new in others:
                self._relabel(f"Merge {old} into {new}", old, new, others)
            else:
                classes = [new if name == old else name for name in self.store.project.classes]
                self._relabel(f"Rename {old} to {new}", old, new, classes)
            return new

    def delete_class(self, name: str) -> None:
        """Delete a class and its boxes."""
        with self.store.lock:
            self._require_class(name)
            classes = [other for other in self.store.project.classes if other != name]
            self._relabel(f"Delete the class {name}", name, None, classes)

    def reopen_for(self, name: str) -> None:
        """Make the complete images that have no box of a class complete for the other classes only."""
        with self.store.lock:
            self._require_class(name)
            project = self.store.project
            changes = {
                id: replace(own, complete=False, complete_for=frozenset(project.classes) - {name})
                for id, own in self._all_annotations().items()
                if own.complete and all(box.label != name for box in own.boxes)
            }
            self._commit(f"Reopen complete images for {name}", changes, project.classes, project.first_proposals)

    def undo(self) -> Step | None:
        """Take back the last step, and return it."""
        with self.store.lock:
            if not self.done:
                return None
            self._restore(self.done[-1].after, self.done[-1].before)
            self.undone.append(self.done.pop())
            return self.undone[-1]

    def redo(self) -> Step | None:
        """Repeat the step that was last undone, and return it."""
        with self.store.lock:
            if not self.undone:
                return None
            self._restore(self.undone[-1].before, self.undone[-1].after)
            self.done.append(self.undone.pop())
            return self.done[-1]

    def _require_class(self, name: str) -> None:
        if name not in self.store.project.classes:
            raise RareboxError(f"There is no class {name!r}. It may have been renamed in another tab.")

    def _all_annotations(self) -> dict[str, Annotation]:
        return {id: own for id in self.store.annotations if (own := self.store.stored(id))}

    def _relabel(self, title: str, old: str, new: str | None, classes: Sequence[str]) -> None:
        changes = {}
        for id, own in self._all_annotations().items():
            changed = own.relabelled({old: new})
            if new in self.store.project.classes and not {old, new} <= own.complete_for:
                changed = replace(changed, complete_for=changed.complete_for - {new})  # only half of it was complete
            changes[id] = changed
        first = self.store.project.first_proposals
        self._commit(title, changes, classes, {name: renamed_boxes(own, {old: new}) for name, own in first.items()})

    def _commit(
        self, title: str, changes: Changes, classes: Sequence[str], first_proposals: dict[str, tuple[Box, ...]]
    ) -> None:
        store, project = self.store, self.store.project
        changes = {id: None if own is None or own.is_blank else own for id, own in changes.items()}
        changes = {id: own for id, own in changes.items() if own != store.annotations.get(id)}
        if not changes and tuple(classes) == project.classes:
            return
        before = _State({id: store.annotations.get(id) for id in changes}, project.classes, project.first_proposals)
        store.save(changes, replace(project, classes=tuple(classes), first_proposals=first_proposals))
        self.done.append(Step(title, before, _State(changes, tuple(classes), first_proposals)))
        self.undone.clear()

    def _restore(self, expected: _State, wanted: _State) -> None:
        store = self.store
        if any(id not in store.images or store.stored(id) != own for id, own in expected.annotations.items()):
            self.done.clear()
            self.undone.clear()
            raise RareboxError("The labels were changed by another program since then, so they stay as they are.")
        newer = [name for name in store.project.classes if name not in expected.classes]
        # First proposals outlast an undo, because the model has seen the image by then and would flatter itself.
        first = store.project.first_proposals | wanted.first_proposals
        classes = tuple(dict.fromkeys([*wanted.classes, *newer]))
        project: ProjectFile = replace(store.project, classes=classes, first_proposals=first)
        store.save(wanted.annotations, project)


def _enrolled(name: str, classes: list[str]) -> str:
    """Return the spelling that a class has among `classes`, to which it is added if it is new."""
    if name in classes:
        return name
    name = normalise_name(name)
    if not class_key(name) or len(name) > MAX_NAME_LENGTH or name in RESERVED_NAMES:
        raise RareboxError(
            f"{name[:40]!r} cannot be a class's name. Give 1 to {MAX_NAME_LENGTH} characters, "
            f"other than {' and '.join(RESERVED_NAMES)}."
        )
    if known := next((other for other in classes if class_key(other) == class_key(name)), None):
        return known
    classes.append(name)
    return name
