"""`rarebox demo`."""

from dataclasses import dataclass
from pathlib import Path

from rarebox.commands.eval import eval
from rarebox.commands.predict import DRAWN_FOLDER, predict
from rarebox.commands.train import train
from rarebox.config.out_dir import earlier_result, write_manifest
from rarebox.data.synthetic import write_task
from rarebox.evaluation.metrics import Metrics
from rarebox.files.atomic import StrPath, atomic_folder

SIDE = 224
DEFAULT_FOLDER = "rarebox-demo"


@dataclass(frozen=True)
class Demo:
    """The demo's test scores, its model folder and its drawn pictures."""

    scores: Metrics
    model: Path
    pictures: Path


def demo(*, out: StrPath = DEFAULT_FOLDER) -> Demo:
    """Draw scenes of three common shapes and five stars, train on them, and detect in scenes that are new."""
    folder, description = Path(out), {"command": "demo"}
    if earlier_result(folder, description) is None:
        with atomic_folder(folder) as draft:
            write_task(draft / "data", ["disc", "square", "triangle"], "star", scenes=60, tests=24, side=SIDE)
            write_manifest(draft, description, {})
    base, shots, test = (folder / "data" / f"{name}.json" for name in ("base", "shots", "test"))
    model = train(base, shots, out=folder / "model", image_size=SIDE, effort=0.4)
    predict(model, test, out=folder / "found")
    return Demo(eval(model, test), folder / "model", folder / "found" / DRAWN_FOLDER)
