"""The background thread that runs the model, so that the page never waits for it."""

import threading
import time
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import Literal

from rarebox.errors import RareboxError
from rarebox.labelling.assistant import Assistant
from rarebox.labelling.model_protocol import Fit
from rarebox.progress import log

SLICE_SECONDS = 1.0
IDLE_SECONDS = 0.05
SUGGESTIONS_READY = 2
STEPS_BEFORE_SHARING = 3

Activity = Literal["starting", "learning", "improving", "searching", "idle", "failed"]


class Worker:
    """Does the most urgent piece of the model's work, over and over.

    First come the open image and new labels, then the images likely to be opened next. Spare time is shared between
    more fitting, bringing old proposals up to date, and the features of images not seen yet.
    """

    def __init__(self, assistant: Assistant) -> None:
        self.assistant = assistant
        self.activity: Activity = "starting"
        self.error: str | None = None
        self.is_sparing = False  # whether to leave spare time to another process
        self.skipped: Collection[str] = ()
        self._open: Sequence[str] = ()
        self._chores = deque([self._explore, self._update, self._improve])
        self._steps_behind = 0
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="rarebox-labelling", daemon=True)

    def start(self) -> None:
        """Start the thread, which first loads the model."""
        self._thread.start()

    def stop(self, seconds: float = 15.0) -> None:
        """End the thread, and wait that long for it."""
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join(seconds)

    def attend_to(self, ids: Sequence[str]) -> None:
        """Name the open image, followed by its neighbours."""
        self._open = ids

    def retry(self) -> None:
        """Go on after a failure."""
        self.error, self.activity = None, "starting"

    def _run(self) -> None:
        assistant, idle_since = self.assistant, None
        while not self._stop.is_set():
            busy, inputs = False, (assistant.store.version, assistant.round, self._open, self.skipped, self.is_sparing)
            if self.error is None and not assistant.waiting and (inputs != idle_since or assistant.has_news):
                try:
                    with assistant.using_model():
                        busy = self.step()
                    idle_since = None if busy else inputs
                except Exception as error:  # labelling by hand goes on, and the page says what happened
                    known = isinstance(error, RareboxError)
                    self.error, self.activity = str(error) if known else repr(error), "failed"
                    log.warning(f"Proposals have stopped: {self.error}", exc_info=not known)
            if not busy:
                self._stop.wait(IDLE_SECONDS)

    def step(self) -> bool:
        """Do one piece of work of about a second, and say whether there was any."""
        assistant = self.assistant
        _ = assistant.model
        if self._look_at(id for id in self._open[:1] if assistant.is_stale(id, 0)):
            return True
        if assistant.has_news:
            assistant.teach(SLICE_SECONDS)
            if not assistant.has_news:
                self._look_at(id for id in self._open[:1] if assistant.is_stale(id, assistant.round))
        if assistant.fit == Fit.BEHIND:
            self.activity = "learning"
            assistant.train(self._is_wanted)
        self._look_at(id for id in self._open[:1] if assistant.is_stale(id, assistant.round))
        is_behind = assistant.fit == Fit.BEHIND or assistant.has_news
        self._steps_behind = self._steps_behind + 1 if is_behind else 0
        # Hundreds of imported images take minutes to learn, and the other images must not wait for all of them.
        if self._steps_behind % STEPS_BEFORE_SHARING:
            return True
        upcoming = [*assistant.ranked(self.skipped)[: SUGGESTIONS_READY + 1], *self._open[1:]]
        since = 0 if is_behind else assistant.reflecting_round  # or they would be stale again after every step
        if self._look_at(id for id in upcoming if assistant.is_stale(id, since)):
            return True
        chores = [] if self.is_sparing else [*self._chores]
        self._chores.rotate(-1)
        if not self._open:  # the review grid is waiting for the search
            chores.sort(key=lambda chore: chore == self._improve)
        if any(chore() for chore in chores):
            return True
        if not is_behind:
            self.activity = "idle"
        return is_behind

    def _is_wanted(self) -> bool:
        """Say whether something more urgent than fitting has come up."""
        assistant = self.assistant
        unseen = any(assistant.is_stale(id, 0) for id in self._open[:1])
        return self._stop.is_set() or assistant.waiting > 0 or unseen

    def _gives_way(self, id: str) -> bool:
        """Say whether to break off the search of an image, which takes long where it has many tiles."""
        return self._stop.is_set() or (id not in self._open[:1] and (self._is_wanted() or self.assistant.has_news))

    def _look_at(self, ids: Iterable[str]) -> bool:
        deadline, version, any_done = time.monotonic() + SLICE_SECONDS, self.assistant.store.version, False
        for id in ids:
            if self.activity != "learning" or self.assistant.fit != Fit.BEHIND:
                self.activity = "searching"
            self.assistant.look(id, partial(self._gives_way, id))
            any_done = True
            if time.monotonic() > deadline or self._is_wanted() or self.assistant.store.version != version:
                break
        return any_done

    def _improve(self) -> bool:
        if self.assistant.fit != Fit.CURRENT:
            return False
        self.activity = "improving"
        self.assistant.train(lambda: self._is_wanted() or self.assistant.has_news)
        return True

    def _update(self) -> bool:
        assistant = self.assistant
        seen = [id for id in assistant.ranked() if id in assistant.prepared and assistant.is_stale(id, assistant.round)]
        return self._look_at(sorted(seen, key=lambda id: assistant.found[id].round if id in assistant.found else -1))

    def _explore(self) -> bool:
        return self._look_at(id for id in self.assistant.ranked() if id not in self.assistant.prepared)
