"""`rarebox.load`."""

import os
from functools import cache, partial
from pathlib import Path

from rarebox.config.model_card import read_card
from rarebox.extras import require_extra
from rarebox.files.atomic import StrPath
from rarebox.inference.predictor import Model

ONNX_SUFFIX = ".onnx"


@cache
def _survive_forks() -> None:
    """Give a forked process one torch thread. It lacks its parent's threads, and would wait for them for ever."""
    import torch

    if hasattr(os, "register_at_fork"):  # Windows does not fork
        os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))


def load(model: StrPath, *, device: str | None = None) -> Model:
    """Open a model folder, or an ONNX file that `export` wrote, which needs no torch. Nothing is downloaded.

    `device` is a torch device for a folder, such as "cpu" or "cuda:1". By default it is the best one here.
    """
    path = Path(model)
    if path.is_file() and path.suffix.lower() == ONNX_SUFFIX:
        require_extra("onnx", f"{path}: an ONNX model", "onnxruntime")
        from rarebox.inference.onnx_backend import load_onnx

        return load_onnx(path)
    read_card(path)  # a wrong path is refused before torch is loaded
    from rarebox.inference.torch_backend import as_model
    from rarebox.model.device import choose_device
    from rarebox.model.serialization import load_detector

    _survive_forks()
    loaded = as_model(*load_detector(path), choose_device(device))
    loaded.path, loaded.reopen = path.resolve(), partial(load, path.resolve(), device=device)
    return loaded


def as_loaded(model: StrPath | Model) -> Model:
    """Return the model itself, or load it from its path."""
    return model if isinstance(model, Model) else load(model)
