"""The requests that the page makes. Each method is one route, and runs in a thread of the server's pool."""

from pathlib import Path
from typing import Any, Literal

from msgspec import Struct
from starlette.responses import FileResponse, Response

from rarebox.config.model_card import CARD_FILE
from rarebox.data.formats.raw import Format
from rarebox.errors import RareboxError
from rarebox.labelling import page_state, pictures
from rarebox.labelling.annotation import Box, Edit, Xyxy, fitted
from rarebox.labelling.editor import Step
from rarebox.labelling.exports import export_labels
from rarebox.labelling.project import Project
from rarebox.labelling.project_file import MODELS_FOLDER
from rarebox.labelling.training_job import TrainingJob
from rarebox.labelling.worker import Worker

COUNTS_FILE = "counts.csv"


class Nothing(Struct):
    """A request without arguments."""


class View(Struct):
    """What a tab is showing."""

    image: str | None = None
    neighbours: tuple[str, ...] = ()
    is_visible: bool = True


class Edits(Struct):
    """Edits that are one step for undo, and the image to describe in the answer."""

    title: str
    edits: tuple[Edit, ...]
    image: str | None = None


class ClassAction(Struct):
    """A change to one class."""

    action: Literal["add", "rename", "delete", "reopen"]
    name: str
    new_name: str = ""


class Skipped(Struct):
    """The images that the person has left without completing them."""

    skipped: frozenset[str] = frozenset()


class RoughBox(Struct):
    """A box to snap."""

    image: str
    xyxy: Xyxy


class Crops(Struct):
    """A page of the review grid."""

    name: str
    kind: Literal["proposals", "labels"]
    start: int = 0


class Picture(Struct):
    """An image, or the part of it around a box."""

    image: str
    kind: Literal["whole", "thumbnail", "crop"] = "whole"
    x0: float = 0
    y0: float = 0
    x1: float = 0
    y1: float = 0


class Export(Struct):
    """The format to write."""

    format: Format
    only_complete: bool = True


class ModelName(Struct):
    """A folder under PROJECT/models."""

    model: str


class Api:
    """Joins the page to a project, its background worker and its training."""

    def __init__(self, project: Project, worker: Worker, training: TrainingJob) -> None:
        self.project, self.worker, self.training = project, worker, training
        self._summary: dict[str, Any] = {"version": None}

    def state(self, view: View) -> dict[str, Any]:
        """Return all that the page polls for."""
        project = self.project
        is_known = view.image in project.store.images
        if view.is_visible:
            self.worker.attend_to([view.image, *view.neighbours] if view.image and is_known else [])
        self.worker.is_sparing = self.training.status.state == "running"
        with project.store.lock:  # so that the image is of the summary's version
            image = page_state.image_state(project, view.image) if view.image and is_known else None
            if self._summary["version"] != project.store.version:
                self._summary = page_state.summary(project)
            summary = self._summary
        model = page_state.model_state(project, self.worker)
        return summary | {"image": image, "model": model, "training": self.training.status}

    def images(self, _: Nothing) -> list[dict[str, Any]]:
        """Return the list of images."""
        return page_state.image_rows(self.project)

    def edit(self, request: Edits) -> dict[str, Any]:
        """Save edits, and answer only when they are on disk."""
        self.project.editor.apply(request.edits, request.title)
        return self.state(View(request.image, is_visible=False))

    def classes(self, request: ClassAction) -> dict[str, str]:
        """Add, rename, merge or delete a class, and return the name that it has afterwards."""
        editor, name = self.project.editor, request.name
        if request.action == "add":
            name = editor.add_class(name)
        elif request.action == "rename":
            name = editor.rename_class(name, request.new_name)
        elif request.action == "delete":
            editor.delete_class(name)
        else:
            editor.reopen_for(name)
        return {"name": name}

    def undo(self, _: Nothing) -> dict[str, Any] | None:
        """Take back the last step."""
        return _described(self.project.editor.undo())

    def redo(self, _: Nothing) -> dict[str, Any] | None:
        """Repeat the step that was last undone."""
        return _described(self.project.editor.redo())

    def next(self, request: Skipped) -> str | None:
        """Return the image most worth labelling, by what the model knows already."""
        self.worker.skipped = request.skipped
        return next(iter(self.project.assistant.ranked(request.skipped)), None)

    def snap(self, request: RoughBox) -> Xyxy:
        """Fit a rough box to its object. Until the model is loaded, it stays as drawn."""
        assistant = self.project.assistant
        rough = fitted(Box("", request.xyxy), self.project.store.opened(request.image).size_wh).xyxy
        return assistant.snap(request.image, rough) if assistant.is_loaded and not self.worker.error else rough

    def crops(self, request: Crops) -> list[dict[str, Any]]:
        """Return boxes of one class from all images."""
        if request.kind == "labels":
            return page_state.label_crops(self.project, request.name, max(0, request.start))
        return page_state.proposal_crops(self.project, request.name)

    def rescan(self, _: Nothing) -> None:
        """Look for images that were added, moved or mended, and start the model again if it had failed."""
        with self.project.assistant.using_model():
            self.project.store.rescan()
            self.project.assistant.forget_problems()
        if self.worker.error:
            self.worker.retry()

    def export(self, request: Export) -> dict[str, Any]:
        """Write the labels in another format."""
        done = export_labels(self.project.store, request.format, only_complete=request.only_complete)
        return {"folder": str(done.folder), "images": done.images, "leftOut": done.left_out}

    def train(self, _: Nothing) -> None:
        """Start training the full model."""
        if not any(own.boxes for own in self.project.store.annotations.values()):
            raise RareboxError("There is no box to learn from yet.")
        self.training.start()

    def cancel(self, _: Nothing) -> None:
        """Stop training."""
        self.training.cancel()

    def models(self, _: Nothing) -> list[dict[str, Any]]:
        """Return the project's trained models, the latest first."""
        return [
            {"name": name, "folder": str(folder), "hasCounts": self._counts(folder).is_file()}
            for name, folder in self._models().items()
        ]

    def counts(self, request: ModelName) -> Response:
        """Return the CSV file of what a trained model counts in each image."""
        folder = self._models().get(request.model)
        if folder is None or not self._counts(folder).is_file():
            raise RareboxError(f"{request.model}: has no counts.")
        return FileResponse(self._counts(folder), media_type="text/csv", filename=COUNTS_FILE)

    def picture(self, request: Picture) -> Response:
        """Return one of the project's images. It is named by its id, so no request holds a path."""
        size_wh = self.project.store.opened(request.image).size_wh
        path = self.project.store.image(request.image).path
        xyxy = request.x0, request.y0, request.x1, request.y1
        box = fitted(Box("", xyxy), size_wh) if request.kind == "crop" else None
        try:
            whole = pictures.whole if request.kind == "whole" else pictures.thumbnail
            content = pictures.crop(path, box.xyxy) if box else whole(path)
        except RareboxError as error:
            self.project.assistant.unreadable[request.image] = str(error)
            raise
        return Response(content, media_type="image/jpeg", headers={"cache-control": "private, max-age=300"})

    def _models(self) -> dict[str, Path]:
        cards = (self.project.store.folder / MODELS_FOLDER).glob(f"*/{CARD_FILE}")
        return {card.parent.name: card.parent for card in sorted(cards, key=lambda card: -card.stat().st_mtime)}

    def _counts(self, model: Path) -> Path:
        return self.training.counts_folder(model) / COUNTS_FILE


def _described(step: Step | None) -> dict[str, Any] | None:
    return {"title": step.title, "image": step.image} if step else None
