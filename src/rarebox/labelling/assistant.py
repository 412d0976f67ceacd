"""Keeps a model in step with a project's labels, and keeps its proposals for every image that it has seen."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from threading import Lock, RLock

import numpy as np
from numpy.typing import NDArray

from rarebox.detections import Detections
from rarebox.errors import RareboxError
from rarebox.labelling.acquisition import expected_boxes, usefulness
from rarebox.labelling.annotation import Annotation, Box, Xyxy, rounded
from rarebox.labelling.model_protocol import DEFAULT_MIN_SCORE, Fit, LabellingModel
from rarebox.labelling.proposals import balanced_recent, unanswered
from rarebox.labelling.store import ProjectStore

MAX_LEARNED_IMAGES = 300  # bounds the memory. Training the full model uses every image.


@dataclass(frozen=True)
class Found:
    """The model's latest look at an image."""

    detections: Detections
    expected: dict[str, float]  # boxes of each class
    round: int  # the assistant's, when it was taken


class Assistant:
    """The model's side of a project.

    The methods under `using_model` may take seconds, and only one thread at a time runs them. The others only read
    what is known already, and never wait.
    """

    def __init__(
        self, store: ProjectStore, load_model: Callable[[], LabellingModel], known_counts: Mapping[str, int]
    ) -> None:
        """`known_counts` are the boxes of each class from which the model has learned before."""
        self.store, self._load_model, self._known_counts = store, load_model, Counter(known_counts)
        self.found: dict[str, Found] = {}
        self.prepared: dict[str, NDArray[np.floating]] = {}  # each image's embedding, once it has features
        self.unreadable: dict[str, str] = {}  # why, by image id
        self.fit = Fit.CONVERGED
        self.round = 0  # counts the changes of the model
        self.reflecting_round = 0  # the first round after the latest change of labels
        self.waiting = 0  # threads that want the model
        self._taught: dict[str, Annotation] = {}
        self._paths: dict[str, Path] = {}  # of the images taught, which a rescan may have dropped since
        self._taught_version, self._knows_boxes = -1, False
        self._model_lock, self._count_lock = RLock(), Lock()

    @cached_property
    def model(self) -> LabellingModel:
        """The model, which is loaded on first use."""
        return self._load_model()

    @property
    def is_loaded(self) -> bool:
        """Whether the model has been loaded."""
        return "model" in vars(self)

    @property
    def can_propose(self) -> bool:
        """Whether the model knows any class."""
        return bool(self._known_counts) or self._knows_boxes

    @property
    def has_news(self) -> bool:
        """Whether the labels have changed since the model was last given them."""
        return self._taught_version != self.store.version

    def proposals(self, id: str, classes: Collection[str] | None = None) -> Detections | None:
        """Return what there is to propose in an image, down to low scores, or None if the model has not looked."""
        found = self.found.get(id)
        if found is None:
            return None
        return unanswered(found.detections, self.store.annotations.get(id), classes or self.store.project.classes)

    def proposed_boxes(self, id: str) -> list[Box] | None:
        """Return the proposals from the default score on, or None if the model has not looked."""
        if (found := self.proposals(id)) is None:
            return None
        return [Box(label, rounded(box)) for box, score, label in found if score >= DEFAULT_MIN_SCORE]

    def ranked(self, skipped: Collection[str] = ()) -> list[str]:
        """Return the images that are still to be labelled, with those that would teach most first.

        Those that the model has not looked at follow in the order of their ids, which are hashes: a folder's first
        files are often frames of one scene. Images with some labels, held-out images and skipped ones come last.
        """
        annotations, images = self.store.annotations, self.store.images
        done = {id for id, own in annotations.items() if own.complete} | {*self.unreadable}
        left = sorted(id for id, image in images.items() if image.listed and id not in done)
        values = self._usefulness(left)
        return sorted(
            left, key=lambda id: (id in skipped, bool(images[id].split), id in annotations, -values.get(id, -1))
        )

    def _usefulness(self, ids: list[str]) -> dict[str, float]:
        """Return the value of each of those images that the model has looked at, by the labels as they are now."""
        found, taught = self.found.copy(), self._taught.copy()
        if not (seen := [id for id in ids if id in found]):
            return {}
        counts = self._known_counts + Counter(box.label for own in taught.values() for box in own.boxes)
        embeddings = np.array([self.prepared[id] for id in (*seen, *taught)])
        values = usefulness([found[id].expected for id in seen], counts, *np.split(embeddings, [len(seen)]))
        return dict(zip(seen, values.tolist(), strict=True))

    @contextmanager
    def using_model(self) -> Iterator[None]:
        """Take the model. The background worker gives way while a thread waits here."""
        with self._count_lock:
            self.waiting += 1
        with self._model_lock:
            with self._count_lock:
                self.waiting -= 1
            yield

    @contextmanager
    def _reading(self, id: str) -> Iterator[None]:
        try:
            yield
        except RareboxError as error:
            self.unreadable[id] = str(error)
            self.found.pop(id, None)
        else:
            self.unreadable.pop(id, None)

    def teach(self, seconds: float = float("inf")) -> None:
        """Give the model the labels that changed, the latest first, for about that long."""
        version, images, deadline = self.store.version, self.store.images, time.monotonic() + seconds
        usable = {
            id: own
            for id, own in self.store.annotations.items()
            if id in images and images[id].listed and not images[id].split and id not in self.unreadable
        }
        wanted = balanced_recent(usable, MAX_LEARNED_IMAGES)
        for id in self._taught.keys() - wanted.keys():
            del self._taught[id]
            self.model.set_labels(self._paths.pop(id), None)
            self._fall_behind()
        for id in [id for id, own in wanted.items() if own != self._taught.get(id)]:
            model = self.model
            with self._reading(id):
                annotation = self.store.opened(id)
                self.prepared[id] = model.prepare(images[id].path)
                model.set_labels(images[id].path, annotation)
                self._taught[id], self._paths[id] = annotation, images[id].path
                self._fall_behind()
            if time.monotonic() > deadline:
                return
        self._taught_version = version

    def forget_problems(self) -> None:
        """Try the unreadable images again."""
        self.unreadable, self._taught_version = {}, -1

    def _fall_behind(self) -> None:
        self.round += 1  # a model may use new labels before it has trained on them
        self.fit, self.reflecting_round = Fit.BEHIND, self.round + 1
        self._knows_boxes = any(own.boxes for own in self._taught.values())
        if not self.can_propose:
            self.found = {}

    def train(self, cancelled: Callable[[], bool] = lambda: False) -> None:
        """Run one round of fitting."""
        self.fit = self.model.fit(cancelled)
        self.round += 1

    def look(self, id: str, cancelled: Callable[[], bool] = lambda: False) -> None:
        """Compute an image's proposals afresh, or only its features while the model knows no class."""
        model, path = self.model, self.store.images[id].path
        with self._reading(id):
            self.prepared[id] = model.prepare(path)
            if self.can_propose and (found := model.propose(path, cancelled)) is not None:
                self.found[id] = Found(found, expected_boxes(found), self.round)

    def is_stale(self, id: str, since_round: int) -> bool:
        """Say whether `look` has something to do that it has not done since that round."""
        image = self.store.images.get(id)
        if image is None or not image.listed or id in self.unreadable:
            return False
        if not self.can_propose:
            return id not in self.prepared
        return id not in self.found or self.found[id].round < min(since_round, self.round)

    def snap(self, id: str, xyxy: Xyxy) -> Xyxy:
        """Return a rough box fitted to its object."""
        with self.using_model():
            return rounded(self.model.snap(self.store.image(id).path, xyxy))
