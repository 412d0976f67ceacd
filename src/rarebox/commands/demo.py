"""`rarebox demo`."""

from dataclasses import dataclass
from pathlib import Path

from rarebox.commands.eval import eval
from rarebox.commands.predict import predict
from rarebox.commands.train import train
from rarebox.config.out_dir import OutDir
from rarebox.data.synthetic import write_task
from rarebox.evaluation.metrics import Metrics
from rarebox.files.atomic import StrPath
from rarebox.output.prediction_writer import DRAWN_FOLDER

SIDE = 224
DEFAULT_FOLDER = "rarebox-demo"


@dataclass(frozen=True)
class Demo:
    """The demo's test scores, its model folder and its drawn pictures."""

    scores: Metrics
    model: Path
    pictures: Path


def demo(*, out: StrPath = DEFAULT_FOLDER, overwrite: bool = False) -> Demo:
    """Draw scenes of three common shapes and five stars, train on them, and detect in scenes that are new."""
    folder = Path(out)
    output = OutDir(folder, "demo", {"side": SIDE}, overwrite=overwrite)
    if not output.is_finished():
        with output.staging() as draft:
            write_task(draft / "data", ["disc", "square", "triangle"], "star", scenes=60, tests=24, side=SIDE)
    base, shots, test = (folder / "data" / f"{name}.json" for name in ("base", "shots", "test"))
    model = train(base, shots, out=folder / "model", image_size=SIDE, effort=0.4, overwrite=overwrite)
    predict(model, test, out=folder / "found", overwrite=overwrite)
    return Demo(eval(model, test), folder / "model", folder / "found" / DRAWN_FOLDER)
