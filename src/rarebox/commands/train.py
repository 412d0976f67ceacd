"""`rarebox train`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rarebox.commands.findings import report_findings
from rarebox.commands.load import load
from rarebox.config.methods import stages_of
from rarebox.config.model_card import digests_of
from rarebox.config.out_dir import fingerprint_run, model_out
from rarebox.config.settings import read_config, settings_from
from rarebox.data.loading.training_data import load_training_data, load_validation_data, log_classes
from rarebox.errors import RareboxError
from rarebox.extras import require_extra
from rarebox.files.atomic import StrPath, flattened
from rarebox.inference.predictor import Model


def train(
    *data: StrPath | Sequence[StrPath],
    out: StrPath,
    val: StrPath | None = None,
    preset: str | None = None,
    method: str | None = None,
    backbone: str | None = None,
    refiner: str | None = None,
    image_size: int | None = None,
    effort: float | None = None,
    seed: int | None = None,
    config: StrPath | Mapping[str, Any] | None = None,
    images: StrPath | None = None,
    tensorboard: bool = False,
    overwrite: bool = False,
) -> Model:
    """Train a detector on the merged sources, save it as the folder `out`, and return it.

    An argument that is given wins over `config`, which is a TOML file or a mapping of `Settings` fields. The same
    call again continues an unfinished run, or returns the finished model. With `overwrite`, another model in `out`
    is replaced once this one is complete.
    """
    given: dict[str, Any] = {"preset": preset, "method": method, "effort": effort, "seed": seed}
    given |= {"image_size": image_size, "backbone": backbone and str(backbone), "refiner": refiner and str(refiner)}
    settings = settings_from(read_config(config) | {k: v for k, v in given.items() if v is not None}, "train")
    stages_of(settings)
    if tensorboard:
        require_extra("tensorboard", "--tensorboard", "tensorboard")
    dataset = load_training_data(data, images)
    if not dataset.classes:
        raise RareboxError(f"{', '.join(map(str, flattened(data)))}: no boxes, so there is nothing to learn.")
    log_classes(dataset.box_counts(), len(dataset.samples))
    held_out = None if val is None else load_validation_data(val, images, dataset.classes, digests_of(dataset))
    fingerprint = fingerprint_run(settings.overrides(), data=dataset, val=held_out)
    with model_out(Path(out), fingerprint, overwrite=overwrite) as folder:
        if folder is not None:
            from rarebox.training.pipeline import train_model  # bad input is refused before torch is loaded

            train_model(dataset, held_out, settings, folder, fingerprint, tensorboard=tensorboard)
    model = load(out)
    if os.environ.get("RANK", "0") == "0":
        report_findings(model.card, model.classes, settings.effort)
    return model
