"""What `train` and `add` say of each class at their end: whether it was learned, and what would help it most."""

from collections.abc import Collection

from rarebox.config.model_card import ModelCard
from rarebox.progress import log

PARTLY_MARKED = 0.2  # the fraction of unmarked objects from which a class is named
MIN_EVIDENCE = 15  # boxes, under which that fraction is mostly chance
FEW_BOXES, GOOD_AP50 = 50, 90
MIN_SIDE, SMALL_SIDE = 12, 30  # pixels at the working size


def why_not_found(card: ModelCard, name: str, effort: float) -> str | None:
    """Return the likely reason why the model finds none of the class's own boxes, or None if it finds some."""
    if (check := card.checks.get(name)) is None or check.found:
        return None
    if check.side < MIN_SIDE:
        return "Its boxes are too small at the working size. Train with a larger --image-size or a smaller `tile`."
    if check.taken_for:
        return f"Its objects are taken for {check.taken_for!r}. If these are two classes, give it more boxes."
    if effort < 1:
        return f"The training was short. Try an --effort above {effort:g}."
    return "Its boxes may be misplaced, or have little in common. Look at them with `rarebox check --sheet`."


def advice(card: ModelCard, name: str) -> str:
    """Return what would most likely improve a class, or nothing if it seems good."""
    check = card.checks[name]
    if not check.found:
        return "see the warning"
    if check.held_out_ratio is None and card.counts[name] < FEW_BOXES:
        return "boxes from more images"
    if check.confused_with and (check.estimated_ap50 or 0) < GOOD_AP50:
        return f"more boxes of it and of {check.confused_with}, with which it is confused"
    if card.counts[name] < FEW_BOXES:
        return "more boxes: try `rarebox suggest`"
    if check.side < SMALL_SIDE and (check.estimated_ap50 or 0) < GOOD_AP50:
        return "a larger --image-size"
    return "marking its other objects" if check.unmarked >= PARTLY_MARKED else ""


def report_findings(card: ModelCard, names: Collection[str], effort: float) -> None:
    """Warn of each named class that the model cannot find, and name those that look partly marked."""
    for name in names:
        if cause := why_not_found(card, name, effort):
            log.warning(f"{name!r} was NOT LEARNED: the model finds none of its own boxes. {cause}")
    unmarked = {
        name: card.checks[name].unmarked for name in names if name in card.checks and card.counts[name] >= MIN_EVIDENCE
    }
    if partly := [f"{name} (about {share:.0%})" for name, share in unmarked.items() if share >= PARTLY_MARKED]:
        log.info(
            f"These classes look partly marked, so their unmarked objects were not background: {', '.join(partly)}."
        )
