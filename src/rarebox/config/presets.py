"""The presets: each is an architecture, with the defaults that suit it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from rarebox.config.architecture import Architecture, RCNNArchitecture, RefinerArchitecture, ViTArchitecture

PresetName = Literal["tiny", "fast", "accurate", "paper"]


@dataclass(frozen=True)
class Preset:
    """All that differs between presets. The type of the architecture picks the builder and the trainer."""

    architecture: Architecture
    defaults: Mapping[str, Any]  # for the settings that are left at "auto"
    steps: int  # of a stage, or of the proposer on the usual number of views where the backbone is frozen
    refiner: RefinerArchitecture | None = None
    refiner_steps: int = 0
    frozen: bool = True  # whether the backbone stays as it was pretrained
    patch_budget: tuple[int, int] = (0, 0)  # the fewest and the most patches in a view, where the data picks the size
    tile_limit_scale: float = 1.0  # on the object size, in patches, under which images are cut into tiles
    background_share: float = 1.0  # background's pseudo-count for the margins, as a share of the boxes
    scores_use_objectness: bool = True
    threshold: float | None = None  # one score threshold for all classes, in place of one by the number of boxes


_DINOV2_S = "vit_small_patch14_reg4_dinov2.lvd142m"
_FROZEN = {"rate": 4e-3, "batch_size": 4, "min_score": 1e-3, "max_detections": 2000}

PRESETS: dict[str, Preset] = {
    "tiny": Preset(
        ViTArchitecture(),
        _FROZEN | {"backbone": _DINOV2_S},
        steps=500,
        refiner=RefinerArchitecture(),
        refiner_steps=300,
        patch_budget=(300, 480),
        tile_limit_scale=0.6,
    ),
    "fast": Preset(
        ViTArchitecture(),
        _FROZEN | {"backbone": _DINOV2_S},
        steps=700,
        refiner=RefinerArchitecture(),
        refiner_steps=450,
        patch_budget=(780, 1040),
    ),
    "accurate": Preset(
        ViTArchitecture(),
        _FROZEN | {"backbone": "vit_base_patch14_reg4_dinov2.lvd142m"},
        steps=1400,
        refiner=RefinerArchitecture(blocks=2, crop_side=96),
        refiner_steps=1200,
        patch_budget=(780, 1700),
    ),
    "paper": Preset(
        RCNNArchitecture(),
        {"backbone": "resnet101.a1_in1k", "rate": 0.02, "batch_size": 16, "min_score": 0.05}
        | {"image_size": 1333, "tile": 0, "max_detections": 1000},
        steps=20_000,
        frozen=False,
        background_share=7_000 / 41_084,  # the authors' pseudo-count, against the base boxes of VOC's first split
        scores_use_objectness=False,
        threshold=0.5,
    ),
}
