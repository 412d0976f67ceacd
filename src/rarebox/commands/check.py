"""`rarebox check`: what training would see."""

from collections.abc import Sequence
from pathlib import Path

from rarebox.data.dataset import Dataset
from rarebox.data.loading.load import discover_all, read_dataset, read_held_out
from rarebox.data.loading.problems import rare_losses
from rarebox.data.look_alikes import partly_marked
from rarebox.data.statistics import Summary, shared_images, summarise_classes
from rarebox.errors import RareboxError
from rarebox.files.atomic import StrPath, atomic_file, remove_drafts, require_unused, require_writable
from rarebox.output.contact_sheet import MAX_CELLS, Cell, contact_sheet
from rarebox.progress import log


def check(
    *data: StrPath | Sequence[StrPath],
    images: StrPath | None = None,
    sheet: StrPath | None = None,
    open_images: bool = True,
) -> Summary:
    """Count what training would see, and list each repair and problem, those of held-out splits too.

    Bad images and wrong sizes, at which training would stop, are all listed as fatal problems. `sheet` is a new PNG or
    JPEG file for the novel classes' boxes. Without `open_images`, an image is needed only if its size is not declared.
    """
    if sheet is not None:
        if Path(sheet).suffix.lower() not in (".png", ".jpg", ".jpeg") or not open_images:
            raise RareboxError(f"{sheet}: a contact sheet is a .png or .jpg file, and needs the images to be opened.")
        require_unused(Path(sheet))
        require_writable(Path(sheet))
        remove_drafts(Path(sheet))
    sources = discover_all(*data)
    dataset = read_dataset(sources, images=images, purpose="train", open_images=open_images)
    held_out = read_held_out(sources, images=images, open_images=open_images, known_classes=dataset.classes)
    splits = {"train": dataset} | held_out
    problems = [problem for split in splits.values() for problem in split.problems] + shared_images(splits)
    problems += partly_marked(dataset)
    summary = Summary(len(dataset.samples), summarise_classes(dataset), problems)
    for warning in rare_losses(dataset):
        log.warning(warning)
    if sheet is not None:
        _write_sheet(dataset, [name for name, stats in summary.classes.items() if stats.novel], Path(sheet))
    return summary


def _write_sheet(dataset: Dataset, novel: Sequence[str], path: Path) -> None:
    cells: dict[str, list[Cell]] = {name: [] for name in novel}
    for sample in dataset.samples:
        for name, box, crowd, difficult in sample.objects():
            if name in cells and not crowd and not difficult:
                cells[name].append(Cell(sample.path, box, f"{name}\n{sample.path.name}"))
    shown = [cell for own in cells.values() for cell in own]
    if not shown:
        log.warning(f"No class is novel, so {path} is not written.")
        return
    if len(shown) > MAX_CELLS:
        log.warning(f"{path} shows the first {MAX_CELLS:,} of the {len(shown):,} novel boxes.")
    with atomic_file(path) as draft:
        contact_sheet(shown[:MAX_CELLS]).save(draft)
    log.info(f"The novel classes' boxes are in {path}.")
