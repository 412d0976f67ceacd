"""Pretrained timm networks, from the model hub or from a folder. Only safetensors files are ever read."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors import SafetensorError
from torch import Tensor, nn

from rarebox.errors import RareboxError

HUB_WEIGHTS_FILE = "model.safetensors"
# The commits that Rarebox was measured with. Any other network is taken from its main branch.
HUB_REVISIONS = {
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "timm/vit_base_patch14_reg4_dinov2.lvd142m": "3b06466a5548c52b8b98822e1390987695fcbf82",
    "timm/vit_small_patch14_reg4_dinov2.lvd142m": "c04b5193082a8d5b0c4856c7937384a48136c5de",
}


class Normalise(nn.Module):
    """The input normalisation of a pretrained network, as `describe_backbone` gives it."""

    mean: Tensor
    std: Tensor

    def __init__(self, description: dict[str, Any]) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(description["mean"]))
        self.register_buffer("std", 255 * torch.tensor(description["std"]))

    def forward(self, pixels: Tensor) -> Tensor:
        """Return (B, 3, H, W) floats for (B, H, W, 3) pixels from 0 to 255."""
        return ((pixels.float() - self.mean) / self.std).permute(0, 3, 1, 2)


def describe_backbone(name: str) -> dict[str, Any]:
    """Return what a model's card records of a timm name, or of a folder with timm's config.json and weights."""
    name = name if Path(name).exists() else name.removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("timm/")
    try:
        if (Path(name) / "config.json").is_file():
            config = json.loads((Path(name) / "config.json").read_bytes())
            architecture, facts = config["architecture"], config["pretrained_cfg"]
        elif timm.is_model(name) and (known := timm.models.get_pretrained_cfg(name)) and known.hf_hub_id:
            architecture, facts = name.split(".")[0], known.to_dict()
        else:
            raise RareboxError(f"backbone {name}: neither a pretrained timm model nor a folder with its config.json.")
        return {
            "name": name,
            "architecture": architecture,
            "licence": facts.get("license"),
            "mean": list(facts["mean"]),
            "std": list(facts["std"]),
        }
    except (OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
        raise RareboxError(f"backbone {name}: its description cannot be read: {error!r}") from error


def weights_path(name: str) -> Path:
    """Return the backbone's weights file, downloaded on first use."""
    if (Path(name) / "config.json").is_file():
        return Path(name) / HUB_WEIGHTS_FILE
    known = timm.models.get_pretrained_cfg(name)
    assert known is not None and known.hf_hub_id is not None
    revision = HUB_REVISIONS.get(known.hf_hub_id)
    if isinstance(cached := try_to_load_from_cache(known.hf_hub_id, HUB_WEIGHTS_FILE, revision=revision), str):
        return Path(cached)
    try:
        return Path(hf_hub_download(known.hf_hub_id, HUB_WEIGHTS_FILE, revision=revision))
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        raise RareboxError(
            f"{known.hf_hub_id}: the weights cannot be downloaded from huggingface.co ({type(error).__name__}). "
            "Check the connection, or give --backbone a folder with that model's config.json and model.safetensors."
        ) from error


def create_network(architecture: str, weights: Path | None, *, any_size: bool = False) -> nn.Module:
    """Return a timm network without its classifier, with random weights if none are given.

    `any_size` asks a vision transformer to resample its position embedding for each input.
    """
    if ":" in architecture or not timm.is_model(architecture):
        raise RareboxError(f"backbone {architecture}: timm {timm.__version__} has no such architecture.")
    overlay = {"file": str(weights), "custom_load": False} if weights else None
    options: dict[str, Any] = {"pretrained": weights is not None, "pretrained_cfg_overlay": overlay, "num_classes": 0}
    try:
        if any_size:
            with suppress(TypeError):  # a network without this option is refused by the caller, which knows the preset
                return timm.create_model(architecture, dynamic_img_size=True, **options)
        return timm.create_model(architecture, **options)
    except (OSError, SafetensorError, RuntimeError) as error:
        raise RareboxError(f"{weights}: not the weights of {architecture}: {str(error).splitlines()[0]}") from error
