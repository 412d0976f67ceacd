"""Everything that can be set about a training run. "auto" leaves a value to the preset, the method or the data."""

import difflib
import re
import tomllib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, get_type_hints

import msgspec
from msgspec import Meta

from rarebox.config.presets import PRESETS, PresetName
from rarebox.errors import RareboxError
from rarebox.files.atomic import StrPath
from rarebox.files.parsing import read_text

Method = Literal["digeo", "prior", "joint", "tfa", "retentive", "defrcn", "acsl", "mpsr"]
Centres = Literal["etf", "iterative", "online", "linear", "cosine"]
Margins = Literal["none", "prior", "learned"]
Auto = Literal["auto"]
Fraction = Annotated[float, Meta(ge=0, le=1)]
ShortSide = Annotated[int, Meta(ge=32, le=1333)]

SMALLEST_TILE = 32


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What the user asked for. docs/reference.md describes each field."""

    preset: PresetName = "fast"
    method: Method = "digeo"
    backbone: str = "auto"
    refiner: str = "auto"  # frozen presets: the timm ResNet from which the box refiner starts, or "none"
    image_size: Annotated[int, Meta(ge=32, le=4096)] | Auto = "auto"  # the long side
    tile: Annotated[int, Meta(ge=0, le=10**6)] | Auto = "auto"  # in the image's own pixels; 0 never tiles
    effort: Annotated[float, Meta(ge=1e-4, le=1000)] = 1.0
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0

    # The method's parts, for ablations.
    centres: Centres | Auto = "auto"
    margins: Margins | Auto = "auto"
    loss: Literal["cross-entropy", "dot-regression"] = "cross-entropy"
    repeat_threshold: Fraction | Auto = "auto"  # 0 turns repeat-factor sampling off
    background_count: Annotated[float, Meta(ge=1e-3, le=1e15)] | Auto = "auto"
    background_centres: Annotated[int, Meta(ge=1, le=1000)] = 1
    learned_background: bool = False
    shared_feature: bool = False
    start: Literal["scratch", "base", "prior"] | Auto = "auto"
    tune_on: Literal["balanced", "full", "novel"] = "balanced"
    tuning_gradient_scale: Fraction = 0.001  # defrcn: of the head's gradient into the backbone
    mosaics: bool = True  # frozen presets: whether rare classes are also shown in mosaics of crops
    infer_unmarked: bool = True  # frozen presets: whether likely unmarked objects become pseudo-labels

    # The schedule: of each stage with the paper preset, and of the proposer with the others.
    steps: Annotated[int, Meta(ge=1, le=10**8)] | Auto = "auto"
    rate: Annotated[float, Meta(ge=1e-9, le=1e15)] | Auto = "auto"
    batch_size: Annotated[int, Meta(ge=1, le=4096)] | Auto = "auto"
    tuning_steps: Annotated[int, Meta(ge=1, le=10**8)] | Auto = "auto"  # paper: of the second stage of tfa
    warmup_steps: Annotated[int, Meta(ge=0, le=10**8)] = 200
    rate_drops: tuple[Fraction, ...] = (0.6, 0.8)
    short_sides: tuple[ShortSide, ShortSide] = (480, 800)  # at an image size of 1333, and in proportion at any other
    regions_per_image: Annotated[int, Meta(ge=4, le=1000)] = 512  # paper: the RoIs sampled for the head

    # Prediction.
    min_score: Fraction | Auto = "auto"
    max_detections: Annotated[int, Meta(ge=1, le=2000)] | Auto = "auto"

    def base_steps(self, growth: float = 1.0) -> float:
        """Return the steps of a stage before the effort applies: those that are set, or the preset's times `growth`."""
        return PRESETS[self.preset].steps * growth if self.steps == "auto" else self.steps

    def overrides(self) -> dict[str, Any]:
        """Return the settings that are not at their defaults. A release that adds a setting leaves these the same."""
        defaults = asdict(Settings()) | dict(PRESETS[self.preset].defaults)
        return {name: value for name, value in asdict(self).items() if value != defaults[name]}


@dataclass(frozen=True, kw_only=True)
class ResolvedSettings(Settings):
    """Settings as a model stores them. Only those that differ from stage to stage may still be "auto"."""

    image_size: int
    tile: int
    centres: Centres
    rate: float
    batch_size: int
    min_score: float
    max_detections: int


def settings_from(values: Mapping[str, Any], where: str = "settings") -> Settings:
    """Return checked settings, with the preset's defaults for those that are missing or None."""
    hints = get_type_hints(Settings, include_extras=True)
    checked: dict[str, Any] = {}
    for name, value in values.items():
        if name not in hints:
            close = difflib.get_close_matches(name, hints, n=1)
            raise RareboxError(f"{where}: no setting is named {name!r}." + "".join(f" Is it {c!r}?" for c in close))
        try:
            checked |= {} if value is None else {name: msgspec.convert(value, hints[name])}
        except msgspec.ValidationError as error:
            words = re.findall(r"'(.+?)'", str(hints[name]))
            cause = f"must be one of {', '.join(words)}" if words[1:] else f"is not valid: {error}"
            raise RareboxError(f"{where}: {name} is {value!r}, but {cause}.") from error
    settings = Settings(**checked)
    if settings.tile != "auto" and 0 < settings.tile < SMALLEST_TILE:
        raise RareboxError(f"{where}: tile is {settings.tile}, but must be 0, or at least {SMALLEST_TILE}.")
    return replace(
        settings, **{k: v for k, v in PRESETS[settings.preset].defaults.items() if getattr(settings, k) == "auto"}
    )


def read_config(config: StrPath | Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the checked values of a TOML file or a mapping."""
    if config is None or isinstance(config, Mapping):
        values, where = dict(config or {}), "config"
    else:
        try:
            values, where = tomllib.loads(read_text(Path(config))), str(config)
        except tomllib.TOMLDecodeError as error:
            raise RareboxError(f"{config}: is not valid TOML: {error}.") from error
    settings_from(values, where)
    return values
