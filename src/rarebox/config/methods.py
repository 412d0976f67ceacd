"""The training methods (DiGeo, TFA, DeFRCN and others), each as a list of stages for the one training loop."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from rarebox.config.presets import PRESETS
from rarebox.config.settings import Centres, Margins, Settings
from rarebox.data.sampling import default_threshold
from rarebox.errors import RareboxError


@dataclass(frozen=True)
class Stage:
    """One stage of training: its data, the layers that learn, and its loss."""

    name: str
    data: Literal["full", "base", "balanced", "novel"] = "full"
    # "second head" keeps the head so far, and tunes a copy's last layers and a copy of the objectness layer.
    trains: Literal["everything", "head", "last layers", "classifier", "second head"] = "everything"
    margins: Margins = "none"
    loss: Literal["cross-entropy", "dot-regression", "acsl"] = "cross-entropy"
    resample: bool = False
    distil: bool = False
    length: float = 1.0  # times the preset's steps
    rate: float = 1.0  # times the paper preset's rate
    dropout: float = 0.0  # before the classifier
    gradient_scales: tuple[float, float] | None = None  # into the backbone, from the proposer and from the head
    object_pyramids: bool = False


_NEEDS_PAPER = {
    "defrcn": "it scales the gradients into the backbone, which is frozen",
    "mpsr": "it feeds each object to the levels of a feature pyramid, and there is only one level",
}


def centres_of(settings: Settings) -> Centres:
    """Return the kind of classifier that the method uses, unless the settings name another."""
    if settings.centres != "auto":
        return settings.centres
    if settings.method in ("digeo", "prior") or settings.start == "prior":
        return "etf"
    return "cosine" if settings.method in ("tfa", "retentive") else "linear"


def repeat_threshold_of(settings: Settings, stage: Stage, classes_by_image: Sequence[Collection[str]]) -> float:
    """Return the threshold of a stage's repeat-factor sampling. At 0 nothing repeats."""
    if not stage.resample:
        return 0.0
    return default_threshold(classes_by_image) if settings.repeat_threshold == "auto" else settings.repeat_threshold


def stages_of(settings: Settings) -> list[Stage]:
    """Return the method's stages, or refuse a method that has no meaning with these settings."""
    method, start = settings.method, settings.start
    if PRESETS[settings.preset].frozen and method in _NEEDS_PAPER:
        raise RareboxError(f"--method {method} needs --preset paper: {_NEEDS_PAPER[method]} in {settings.preset}.")
    starts = {"tfa": ("base",), "retentive": ("base",), "mpsr": ("base",), "defrcn": ("base", "prior")}
    if start != "auto" and start not in (allowed := starts.get(method, ("scratch", "base"))):
        raise RareboxError(f"--method {method} cannot have start = {start!r}, only {' or '.join(allowed)}.")
    if method == "retentive" and settings.tune_on == "novel":
        raise RareboxError("--method retentive needs base classes in its tuning set, so tune_on cannot be 'novel'.")

    base = Stage("base", data="base")
    prior = Stage("prior", margins="prior", loss=settings.loss, resample=True)
    joint = Stage("joint", loss=settings.loss, resample=settings.repeat_threshold not in ("auto", 0))
    if settings.margins != "auto":
        prior, joint = (replace(stage, margins=settings.margins) for stage in (prior, joint))
    tuning = replace(joint, name="tuning", data=settings.tune_on, trains="last layers", rate=0.05)
    student: Margins = "none" if settings.margins == "none" else "learned"
    tuning_length = 1.0 if settings.tuning_steps == "auto" else settings.tuning_steps / settings.base_steps()
    before = [base] if start == "base" else []
    decoupled = 0.0, settings.tuning_gradient_scale
    return {
        "digeo": [*before, prior, replace(prior, name="distillation", trains="head", margins=student, distil=True)],
        "prior": [*before, prior],
        "joint": [*before, joint],
        "tfa": [base, replace(tuning, length=tuning_length)],
        "retentive": [base, replace(tuning, trains="second head", length=0.25, rate=2.5)],
        "defrcn": [
            replace(prior if start == "prior" else base, gradient_scales=(0.0, 0.75)),
            replace(tuning, trains="everything", length=0.1, rate=0.5, dropout=0.8, gradient_scales=decoupled),
        ],
        "acsl": [*before, joint, Stage("acsl", trains="classifier", loss="acsl")],
        "mpsr": [
            replace(base, object_pyramids=True),
            replace(tuning, trains="everything", length=0.1, rate=0.25, object_pyramids=True),
        ],
    }[method]
