"""Everything that can be set about a training run. `None` leaves a value to the preset, the method or the data."""

import difflib
import math
import tomllib
import types
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from rarebox.errors import RareboxError
from rarebox.files.atomic import StrPath
from rarebox.files.parsing import read_text

Preset = Literal["fast", "accurate", "paper"]
Method = Literal["digeo", "prior", "joint", "tfa", "retentive", "defrcn", "acsl", "mpsr"]
Centres = Literal["etf", "iterative", "online", "linear", "cosine"]
Margins = Literal["none", "prior", "learned"]

SMALLEST_TILE = 32


@dataclass(frozen=True)
class Settings:
    preset: Preset = "fast"
    method: Method = "digeo"
    backbone: str | None = None
    image_size: int | None = None  # the long side
    tile: int | None = None  # in the image's own pixels; 0 never tiles
    effort: float = 1.0
    seed: int = 0

    # The method's parts, for ablations.
    centres: Centres | None = None
    margins: Margins | None = None
    loss: Literal["cross-entropy", "dot-regression"] = "cross-entropy"
    repeat_threshold: float | None = None  # 0 turns repeat-factor sampling off
    background_count: float | None = None
    background_centres: int = 1
    learned_background: bool = False
    shared_feature: bool = False
    start: Literal["scratch", "base", "prior"] | None = None
    tune_on: Literal["balanced", "full", "novel"] = "balanced"
    tuning_gradient_scale: float = 0.001  # defrcn: of the head's gradient into the backbone
    infer_unmarked: bool = True  # fast and accurate: let unmarked objects count for the classes left unlabelled

    # The schedule: of each stage with the paper preset, and of the proposer with the others.
    steps: int | None = None
    rate: float | None = None
    batch_size: int | None = None
    warmup_steps: int = 200
    rate_drops: tuple[float, ...] = (0.6, 0.8)
    short_sides: tuple[int, int] = (480, 800)  # at an image size of 1333, and in proportion at any other
    regions_per_image: int = 512  # paper: that teach the head at each step

    # Prediction.
    min_score: float | None = None
    max_detections: int | None = None


_PRESETS: dict[str, dict[str, Any]] = {
    "fast": {"backbone": "vit_small_patch14_reg4_dinov2.lvd142m", "rate": 4e-3, "batch_size": 4, "min_score": 1e-3},
    "accurate": {"backbone": "vit_base_patch14_reg4_dinov2.lvd142m", "rate": 4e-3, "batch_size": 4, "min_score": 1e-3},
    "paper": {"backbone": "resnet101.a1_in1k", "rate": 0.02, "batch_size": 16, "min_score": 0.05}
    | {"image_size": 1333, "steps": 20_000, "tile": 0, "max_detections": 100},
}
_RANGES: dict[str, tuple[float, float]] = {
    "image_size": (32, 4096),
    "effort": (1e-4, 1000),
    "seed": (0, 2**32 - 1),
    "repeat_threshold": (0, 1),
    "background_count": (1e-3, math.inf),
    "background_centres": (1, 1000),
    "tuning_gradient_scale": (0, 1),
    "steps": (1, 10**8),
    "rate": (1e-9, math.inf),
    "batch_size": (1, 4096),
    "warmup_steps": (0, 10**8),
    "rate_drops": (0, 1),
    "short_sides": (32, 1333),
    "regions_per_image": (4, 1000),
    "min_score": (0, 1),
    "max_detections": (1, 1000),
}


def _fits(value: object, hint: Any) -> bool:
    origin, parts = get_origin(hint), get_args(hint)
    if origin in (Union, types.UnionType):
        return any(_fits(value, part) for part in parts)
    if origin is Literal:
        return value in parts
    if origin is tuple:
        sized = isinstance(value, tuple) and (parts[-1] is ... or len(value) == len(parts))
        return sized and all(_fits(item, parts[0]) for item in value)  # type: ignore[attr-defined]
    return type(value) in ((int, float) if hint is float else (hint,))


def _in_words(hint: Any) -> str:
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Literal:
        return f"one of {', '.join(parts)}"
    if origin is tuple:
        return f"a list of {'' if parts[-1] is ... else f'{len(parts)} whole '}numbers"
    words = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
    return _in_words(parts[0]) if parts else words[hint]


def settings_from(values: Mapping[str, Any], where: str = "settings") -> Settings:
    """Return checked settings, with the preset's values for those not given."""
    hints = get_type_hints(Settings)
    checked: dict[str, Any] = {}
    for name, value in values.items():
        if name not in hints:
            close = difflib.get_close_matches(name, [field.name for field in fields(Settings)], n=1)
            raise RareboxError(f"{where}: no setting is named {name!r}." + "".join(f" Is it {c!r}?" for c in close))
        value = tuple(value) if isinstance(value, list) else value
        if not _fits(value, hints[name]):
            raise RareboxError(f"{where}: {name} is {value!r}, but must be {_in_words(hints[name])}.")
        low, high = (SMALLEST_TILE, 10**6) if name == "tile" and value else _RANGES.get(name, (None, None))
        for number in value if isinstance(value, tuple) else [value]:
            if low is not None and number is not None and not (low <= number <= high and math.isfinite(number)):
                raise RareboxError(f"{where}: {name} is {value!r}, but must be from {low:g} to {high:g}.")
        checked[name] = value
    settings = Settings(**checked)
    return replace(settings, **{k: v for k, v in _PRESETS[settings.preset].items() if getattr(settings, k) is None})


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
