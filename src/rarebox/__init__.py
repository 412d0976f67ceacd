"""One object detector for classes with thousands of boxes and classes with five."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rarebox.errors import RareboxError

if TYPE_CHECKING:
    from rarebox.commands.add import add
    from rarebox.commands.benchmark import benchmark
    from rarebox.commands.cache import cache
    from rarebox.commands.check import check
    from rarebox.commands.demo import demo
    from rarebox.commands.edit import edit
    from rarebox.commands.eval import eval
    from rarebox.commands.export import export
    from rarebox.commands.label import label
    from rarebox.commands.load import load
    from rarebox.commands.predict import predict
    from rarebox.commands.split import split
    from rarebox.commands.suggest import suggest
    from rarebox.commands.train import train
    from rarebox.detections import Detections
    from rarebox.labelling.project import Project

__all__ = [
    "Detections",
    "Project",
    "RareboxError",
    "add",
    "benchmark",
    "cache",
    "check",
    "demo",
    "edit",
    "eval",
    "export",
    "label",
    "load",
    "predict",
    "split",
    "suggest",
    "train",
]
_CLASS_MODULES = {"Detections": "rarebox.detections", "Project": "rarebox.labelling.project"}


def __getattr__(name: str) -> Any:
    # Importing on first use spares `--help` and `check` the seconds that torch takes to load.
    if name not in __all__:
        raise AttributeError(f"module 'rarebox' has no attribute {name!r}")
    return getattr(import_module(_CLASS_MODULES.get(name, f"rarebox.commands.{name}")), name)


def __dir__() -> list[str]:
    return __all__
