"""`rarebox edit`: rename, merge and remove a model's classes."""

from collections.abc import Collection, Mapping
from pathlib import Path

from rarebox.config.model_card import ModelCard, read_card
from rarebox.config.out_dir import fingerprint_run, model_out, require_apart
from rarebox.data.class_names import near_duplicate_names, normalise_name, resolve_names
from rarebox.errors import RareboxError
from rarebox.files.atomic import StrPath
from rarebox.progress import log


def _pairs(rename: Mapping[str, str] | Collection[str], classes: list[str]) -> dict[str, str]:
    if isinstance(rename, Mapping):
        return dict(rename)
    pairs = {}
    for text in [rename] if isinstance(rename, str) else rename:
        # A class's own name may hold an equals sign.
        old = max((name for name in classes if text.startswith(f"{name}=")), key=len, default=text.partition("=")[0])
        if old == text or old in pairs:
            raise RareboxError(f"--rename {text}: give each class once, as OLD=NEW.")
        pairs[old] = text[len(old) + 1 :]
    return pairs


def _new_names(card: ModelCard, rename: Mapping[str, str], remove: Collection[str]) -> dict[str, str]:
    """Return the new name of each class that stays."""
    spelled = {**resolve_names(rename, card.classes), **resolve_names(remove, card.classes)}
    if unknown := [name for name in spelled.values() if name not in card.classes]:
        raise RareboxError(f"The model has no class {unknown[0]!r}. It has: {', '.join(card.classes)}.")
    rename, removed = {spelled[old]: normalise_name(new) for old, new in rename.items()}, {spelled[n] for n in remove}
    if not rename and not removed:
        raise RareboxError("There is nothing to edit. Give --rename OLD=NEW or --remove NAME.")
    if wrong := [old for old, new in rename.items() if old in removed or not new]:
        raise RareboxError(f"--rename {wrong[0]}: it needs a new name, and cannot be removed as well.")
    if removed.issuperset(card.classes[: card.trained_classes]):
        raise RareboxError("--remove: at least one of the classes that `train` learned must stay.")
    unchanged = [name for name in card.classes if name not in rename and name not in removed]
    # A name that differs from a remaining class only in case would be read as that class in any data.
    merged = {new: resolve_names([new], unchanged)[new] for new in rename.values()}
    return {name: merged[rename[name]] if name in rename else name for name in card.classes if name not in removed}


def edit(
    model: StrPath,
    *,
    out: StrPath,
    rename: Mapping[str, str] | Collection[str] = (),
    remove: str | Collection[str] = (),
    overwrite: bool = False,
) -> Path:
    """Save as `out` the model with classes renamed or removed, and return that path. Nothing is trained.

    `rename` maps old names to new ones, or lists them as "OLD=NEW". Classes that end with one name are merged.
    """
    model, out = Path(model), Path(out)
    card = read_card(model)
    require_apart(model, out, overwrite)
    names = _new_names(card, _pairs(rename, card.classes), [remove] if isinstance(remove, str) else remove)
    for name, other in near_duplicate_names(names.values(), [old for old, new in names.items() if old == new]):
        log.warning(f"{name!r} looks like {other!r}, but is a separate class. To merge them, spell it the same.")
    fingerprint = fingerprint_run({"model": card.digest, "names": names})
    with model_out(out, fingerprint, overwrite=overwrite) as folder:
        if folder is not None:
            from rarebox.training.editing import edit_model  # bad input is refused before torch is loaded

            edit_model(model, names, folder, fingerprint)
    return out
