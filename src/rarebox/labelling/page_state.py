"""What the page shows, as plain values for JSON. `static/types.d.ts` describes the same shapes."""

import heapq
from dataclasses import asdict
from typing import Any

from rarebox.drawing import class_colour
from rarebox.errors import RareboxError
from rarebox.labelling.annotation import Annotation, rounded
from rarebox.labelling.model_protocol import Fit
from rarebox.labelling.project import Project
from rarebox.labelling.worker import Worker

CROPS_SENT = 1000


def summary(project: Project) -> dict[str, Any]:
    """Return what changes only with the labels: the classes, the progress, and what can be undone."""
    store, editor = project.store, project.editor
    with store.lock:
        classes = [
            asdict(own) | {"precision": own.precision, "recall": own.recall, "colour": class_colour(position)}
            for position, own in enumerate(project.statistics())
        ]
        return {
            "version": store.version,
            "folder": str(store.folder),
            "name": store.folder.name,
            "baseModel": project.model and str(project.model),
            "classes": classes,
            "images": len(store.images),
            "labelled": len(store.annotations),
            "complete": sum(own.complete for own in store.annotations.values()),
            "imported": sum(own.as_imported for own in store.annotations.values()),
            "undo": editor.done[-1].title if editor.done else None,
            "redo": editor.undone[-1].title if editor.undone else None,
            "notices": store.notices,
        }


def model_state(project: Project, worker: Worker) -> dict[str, Any]:
    """Return what the model is doing."""
    assistant = project.assistant
    return {
        "activity": worker.activity,
        "error": worker.error,
        "canPropose": assistant.can_propose,
        "searched": len(assistant.found if assistant.can_propose else assistant.prepared),
        "unreadable": len(assistant.unreadable),
    }


def image_rows(project: Project) -> list[dict[str, Any]]:
    """Return a short row for each image."""
    annotations, rows = project.store.annotations, []
    for id, image in project.store.images.items():
        own = annotations.get(id)
        status = "new" if own is None else "complete" if own.complete else "started"
        if not image.listed or id in project.assistant.unreadable:
            status = "problem"
        labels = [box.label for box in own.boxes] if own else []
        rows.append({"id": id, "name": image.name, "status": status, "boxes": len(labels), "classes": [*{*labels}]})
    return rows


def image_state(project: Project, id: str) -> dict[str, Any]:
    """Return one image's labels and proposals, or why it cannot be labelled."""
    store, assistant = project.store, project.assistant
    image, problem = store.image(id), None
    own: Annotation | None
    try:
        own = store.opened(id)
    except RareboxError as error:
        own, problem = store.annotations.get(id), str(error)
    found = assistant.proposals(id)
    is_current = not (
        assistant.has_news or assistant.fit == Fit.BEHIND or assistant.is_stale(id, assistant.reflecting_round)
    )
    return {
        "id": id,
        "name": image.name,
        "split": image.split,
        "size": own.size_wh if own else (0, 0),
        "boxes": own.boxes if own else (),
        "complete": bool(own and own.complete),
        "problem": problem or assistant.unreadable.get(id),
        "changed": store.has_changed(id),
        "isCurrent": is_current,
        "proposals": None if found is None else [_proposal(*detection) for detection in found],
    }


def _proposal(box: tuple[float, ...], score: float, label: str) -> dict[str, Any]:
    return {"label": label, "xyxy": rounded(box), "score": round(score, 3)}


def proposal_crops(project: Project, name: str) -> list[dict[str, Any]]:
    """Return the best proposals of one class in all the images that the model has seen."""
    assistant, images = project.assistant, project.store.images
    found = {id: own.detections for id, own in assistant.found.copy().items() if id in images}
    best = {id: own.scores[own.labels.index(name)] for id, own in found.items() if name in own.labels}
    crops: list[dict[str, Any]] = []
    floor = 0.0
    for id in sorted(best, key=lambda id: -best[id]):
        if len(crops) >= 2 * CROPS_SENT:
            crops = heapq.nlargest(CROPS_SENT, crops, key=lambda crop: crop["box"]["score"])
            floor = crops[-1]["box"]["score"]
        if best[id] <= floor:
            break
        proposals = assistant.proposals(id, [name]) or ()
        crops += [{"image": id, "name": images[id].name, "box": _proposal(*one)} for one in proposals]
    return heapq.nlargest(CROPS_SENT, crops, key=lambda crop: crop["box"]["score"])


def label_crops(project: Project, name: str, start: int) -> list[dict[str, Any]]:
    """Return one class's labels in the order of their images, from the `start`th on."""
    annotations = project.store.annotations
    crops = [
        {"image": id, "name": image.name, "box": box}
        for id, image in project.store.images.items()
        if id in annotations and image.listed
        for box in annotations[id].boxes
        if box.label == name
    ]
    return crops[start : start + CROPS_SENT]
