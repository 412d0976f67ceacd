"""`rarebox.Project`: labelling with a model that learns as you go, without the page."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from rarebox.config.model_card import read_card
from rarebox.detections import Detections
from rarebox.errors import RareboxError
from rarebox.files.atomic import StrPath
from rarebox.labelling.annotation import Box, Edit, rounded
from rarebox.labelling.assistant import Assistant
from rarebox.labelling.editor import Editor
from rarebox.labelling.model_protocol import DEFAULT_MIN_SCORE, Fit, LabellingModel
from rarebox.labelling.statistics import ClassStatistics, class_statistics
from rarebox.labelling.store import ProjectStore
from rarebox.progress import log

# How many images `next_image` looks at in one call: the most promising, the longest unseen, and new ones.
BEST_CANDIDATES, OLD_CANDIDATES, NEW_CANDIDATES = 3, 2, 4
TYPICAL_IMAGES = 51  # whose shapes choose the working size


def _load_learner(store: ProjectStore, model: Path | None) -> LabellingModel:
    from rarebox.labelling.learner import InteractiveLearner  # the page opens before torch is loaded

    some = [image.path for _, image in sorted(store.images.items()) if image.listed][:TYPICAL_IMAGES]
    return InteractiveLearner(some, model)


class Project:
    """A folder of labels for some images, with a model that learns from them and proposes more.

    `images` is a folder of images, or any DATA, whose labels are copied. Nothing is written there. `out` is a new
    folder or an earlier project. It is DATA for `check`, `train`, `add` and `eval`. With `model`, a model folder, its
    classes are proposed from the start. `learner` replaces the built-in model with another `LabellingModel`.

    A `path` is an image's path, or its name relative to `images`.
    """

    def __init__(
        self,
        images: StrPath,
        out: StrPath,
        model: StrPath | None = None,
        *,
        learner: Callable[[], LabellingModel] | None = None,
    ) -> None:
        self.model = None if model is None else Path(model).expanduser().resolve()
        card = read_card(self.model) if self.model else None
        model_classes = card.classes if card else []
        self.store = ProjectStore(images, out, model_classes)
        load = learner or partial(_load_learner, self.store, self.model)
        self.assistant = Assistant(self.store, load, card.counts if card else {})
        self.editor = Editor(self.store, self.assistant.proposed_boxes, model_classes)
        self._ids: dict[Path, str] = {}
        for notice in self.store.notices:
            log.warning(notice)

    def __fspath__(self) -> str:
        return str(self.store.folder)

    def __repr__(self) -> str:
        return f"Project({self.store.folder}: {len(self.store.annotations):,} of {len(self.images):,} images labelled)"

    @property
    def images(self) -> list[Path]:
        """The paths of all the images."""
        return [image.path for image in self.store.images.values() if image.listed]

    @property
    def classes(self) -> list[str]:
        """The class names, in the order in which they were created."""
        return list(self.store.project.classes)

    def statistics(self) -> list[ClassStatistics]:
        """Return each class's boxes, and the precision and recall of its proposals before they were corrected."""
        return class_statistics(self.store)

    def boxes(self, path: StrPath) -> Detections:
        """Return an image's saved boxes, each with a score of 1."""
        id = self._id_of(path)
        with suppress(RareboxError):  # a missing image still has its boxes
            self.store.opened(id)
        boxes = own.boxes if (own := self.store.stored(id)) else ()
        corners, labels = np.array([box.xyxy for box in boxes]), tuple(box.label for box in boxes)
        return Detections(corners, np.ones(len(boxes)), labels, self.store.project.classes, self.store.images[id].path)

    def set_boxes(self, path: StrPath, boxes_xyxy: ArrayLike, labels: Sequence[str], complete: bool = True) -> None:
        """Replace an image's boxes, and save them. `complete` says that it has no other object of any class."""
        id = self._id_of(path)
        try:
            corners = np.asarray(boxes_xyxy, dtype=np.float64)
        except (TypeError, ValueError) as error:
            raise RareboxError(f"{path}: its boxes are not rows of four numbers: {error}") from error
        if isinstance(labels, str) or not all(isinstance(label, str) for label in labels):
            raise RareboxError(f"{path}: its labels should be a list of class names, one for each box.")
        if corners.shape != (len(labels), 4) and (corners.size or len(labels)):
            raise RareboxError(
                f"{path}: {len(labels)} labels need boxes of shape ({len(labels)}, 4), not {corners.shape}."
            )
        boxes = tuple(Box(str(label), rounded(xyxy)) for label, xyxy in zip(labels, corners, strict=False))
        with self.store.lock:
            edit = Edit(id, add=boxes, remove=self.store.opened(id).boxes, complete=bool(complete))
            self.editor.apply([edit], "Replace the boxes")

    def learn(self) -> None:
        """Return when the proposals reflect the labels. Calling it again without new labels refines them."""
        assistant = self.assistant
        with assistant.using_model():
            assistant.teach()
            if assistant.fit == Fit.CURRENT:
                assistant.train()
            while assistant.fit == Fit.BEHIND:
                assistant.train()

    def propose(self, path: StrPath, *, min_score: float = DEFAULT_MIN_SCORE) -> Detections:
        """Return the objects that the model finds in an image and that are not labelled or rejected there.

        There are none before the first box, and none in a complete image.
        """
        id, assistant = self._id_of(path), self.assistant
        self.store.opened(id)
        with assistant.using_model():
            if assistant.round == 0:
                self.learn()
            assistant.unreadable.pop(id, None)
            if assistant.can_propose and assistant.is_stale(id, assistant.round):
                assistant.look(id)
        if id in assistant.unreadable:
            raise RareboxError(assistant.unreadable[id])
        found = assistant.proposals(id) or Detections(np.zeros((0, 4)), np.zeros(0), ())
        found = found.filter(min_score=min_score)
        return Detections(found.boxes, found.scores, found.labels, tuple(self.classes), self.store.images[id].path)

    def next_image(self) -> Path | None:
        """Return the image most worth labelling, or None when all are complete."""
        assistant = self.assistant
        with assistant.using_model():
            if assistant.round == 0:
                self.learn()
            if assistant.can_propose:
                ranked = assistant.ranked()
                seen = [id for id in ranked if id in assistant.found]
                oldest = sorted(seen[BEST_CANDIDATES:], key=lambda id: assistant.found[id].round)
                unseen = [id for id in ranked if id not in assistant.found]
                for id in [*seen[:BEST_CANDIDATES], *oldest[:OLD_CANDIDATES], *unseen[:NEW_CANDIDATES]]:
                    if assistant.is_stale(id, assistant.round):
                        assistant.look(id)
        for id in assistant.ranked():
            try:
                self.store.opened(id)
            except RareboxError as error:
                assistant.unreadable[id] = str(error)
                log.warning(str(error))
            else:
                return self.store.images[id].path
        return None

    def _id_of(self, path: StrPath) -> str:
        if len(self._ids) != len(self.store.images):
            self._ids = {image.path: id for id, image in self.store.images.items()}
        given, source = Path(path).expanduser(), self.store.source
        root = source if source.is_dir() else source.parent
        for place in (given.absolute(), given.parent.resolve() / given.name, root / given, given.resolve()):
            if place in self._ids:
                return self._ids[place]
        for id, image in self.store.images.items():
            if image.name == str(path) or image.path.resolve() == given.resolve():
                return id
        raise RareboxError(f"{path}: is not one of the images of {source}.")
