"""`rarebox check`: what training would see."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rarebox.config.model_card import read_card
from rarebox.data.dataset import Dataset
from rarebox.data.loading.load import discover_all, read_dataset, read_held_out
from rarebox.data.loading.problems import rare_losses
from rarebox.data.look_alikes import partly_marked
from rarebox.data.statistics import Finding, Summary, shared_images, summarise_classes
from rarebox.errors import RareboxError
from rarebox.files.atomic import StrPath, atomic_file, remove_drafts, require_unused, require_writable
from rarebox.output.contact_sheet import MAX_CELLS, Cell, contact_sheet
from rarebox.progress import log

MAX_FINDINGS_SHOWN = 120


def check(
    *data: StrPath | Sequence[StrPath],
    images: StrPath | None = None,
    sheet: StrPath | None = None,
    open_images: bool = True,
    model: StrPath | None = None,
) -> Summary:
    """Count what training would see, and list each repair and problem, those of held-out splits too.

    Bad images and wrong sizes, at which training would stop, are all listed as fatal problems. `sheet` is a new PNG or
    JPEG file for the novel classes' boxes. Without `open_images`, an image is needed only if its size is not declared.
    With a `model` folder, likely wrong classes, missing boxes and loose boxes are ranked, and the sheet shows those.
    """
    known = read_card(Path(model)).classes if model is not None else []
    if model is not None and not open_images:
        raise RareboxError("--model needs the images to be opened.")
    if sheet is not None:
        if Path(sheet).suffix.lower() not in (".png", ".jpg", ".jpeg") or not open_images:
            raise RareboxError(f"{sheet}: a contact sheet is a .png or .jpg file, and needs the images to be opened.")
        require_unused(Path(sheet))
        require_writable(Path(sheet))
        remove_drafts(Path(sheet))
    sources = discover_all(*data)
    dataset = read_dataset(sources, images=images, purpose="train", open_images=open_images, known_classes=known)
    held_out = read_held_out(sources, images=images, open_images=open_images, known_classes=dataset.classes)
    splits = {"train": dataset} | held_out
    problems = [problem for split in splits.values() for problem in split.problems] + shared_images(splits)
    problems += partly_marked(dataset)
    summary = Summary(len(dataset.samples), summarise_classes(dataset), problems)
    for warning in rare_losses(dataset):
        log.warning(warning)
    if model is not None and not any(problem.fatal for problem in dataset.problems):
        from rarebox.training.label_audit import audit_labels  # only here, since it loads torch

        if unknown := [name for name in dataset.classes if name not in known]:
            log.warning(f"The model does not know these classes, whose boxes are not checked: {', '.join(unknown)}.")
        summary = replace(summary, findings=audit_labels(Path(model), dataset))
    if sheet is not None and model is not None:
        _write_sheet(
            [_finding_cell(one) for one in summary.findings[:MAX_FINDINGS_SHOWN]], "likely mistakes", Path(sheet)
        )
    elif sheet is not None:
        _write_sheet(
            _novel_cells(dataset, [n for n, stats in summary.classes.items() if stats.novel]),
            "novel boxes",
            Path(sheet),
        )
    return summary


def _finding_cell(finding: Finding) -> Cell:
    what = {
        "wrong-class": f"{finding.label} → {finding.suggested_label}?",
        "missing-box": f"missing {finding.suggested_label}?",
        "loose-box": f"loose {finding.label}?",
    }[finding.kind]
    return Cell(Path(finding.image), finding.box or finding.suggested_box, f"{what}\n{Path(finding.image).name}")


def _novel_cells(dataset: Dataset, novel: Sequence[str]) -> list[Cell]:
    cells: dict[str, list[Cell]] = {name: [] for name in novel}
    for sample in dataset.samples:
        for name, box, crowd, difficult in sample.objects():
            if name in cells and not crowd and not difficult:
                cells[name].append(Cell(sample.path, box, f"{name}\n{sample.path.name}"))
    return [cell for own in cells.values() for cell in own]


def _write_sheet(shown: Sequence[Cell], what: str, path: Path) -> None:
    if not shown:
        log.warning(f"There are no {what}, so {path} is not written.")
        return
    if len(shown) > MAX_CELLS:
        log.warning(f"{path} shows the first {MAX_CELLS:,} of the {len(shown):,} {what}.")
    with atomic_file(path) as draft:
        contact_sheet(shown[:MAX_CELLS]).save(draft)
    log.info(f"The {what} are in {path}.")
