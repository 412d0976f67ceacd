"""Writes a project's labels in another format, into a new folder under PROJECT/exports."""

from dataclasses import dataclass
from pathlib import Path

from rarebox.config.out_dir import OutDir
from rarebox.data.dataset import Sample
from rarebox.data.formats.raw import Format
from rarebox.data.formats.write import write_labels
from rarebox.errors import RareboxError
from rarebox.labelling.label_files import sample_of
from rarebox.labelling.project_file import EXPORTS_FOLDER, numbered_folder
from rarebox.labelling.store import ProjectStore


@dataclass(frozen=True)
class Exported:
    """What an export wrote."""

    folder: Path
    images: int
    left_out: list[str]  # why, for each image that could not be read


def export_labels(store: ProjectStore, format: Format, *, only_complete: bool) -> Exported:
    """Write the labelled images and their labels. If some are held out, each split gets its own folder."""
    classes, left_out = store.project.classes, []
    splits: dict[str, list[Sample]] = {}
    for id, image in store.images.items():
        own = store.annotations.get(id)
        if own is None or (only_complete and not (own.complete or own.as_imported)):
            continue
        try:
            sample = sample_of(image.path, image.name, store.opened(id), classes)
        except RareboxError as error:
            left_out.append(str(error))
        else:
            splits.setdefault(image.split or "train", []).append(sample)
    if not splits:
        raise RareboxError(
            left_out[0] if left_out else f"No image is {'complete' if only_complete else 'labelled'} yet."
        )
    folder = numbered_folder(store.folder / EXPORTS_FOLDER, format)
    with OutDir(folder, "label", {"format": format}).staging() as draft:
        for split, samples in splits.items():
            write_labels(samples, classes, format, draft if [*splits] == ["train"] else draft / split)
    return Exported(folder, sum(map(len, splits.values())), left_out)
