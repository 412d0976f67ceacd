"""`rarebox.load`."""

from pathlib import Path

from rarebox.card import read_card
from rarebox.files import StrPath
from rarebox.inference import Model


def load(model: StrPath) -> Model:
    """Open a model folder. Nothing is downloaded."""
    path = Path(model)
    read_card(path)  # a wrong path is refused before torch is loaded
    from rarebox.model.storage import as_model, load_detector

    return as_model(*load_detector(path))


def as_loaded(model: StrPath | Model) -> Model:
    return model if isinstance(model, Model) else load(model)
