"""The frozen backbone. B: images. h, w: patches down and across. L: blocks that are read. D: their width."""

from typing import Any

import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.nn import functional as F

from rarebox.errors import RareboxError
from rarebox.model.device import mixed_precision
from rarebox.model.vit.attention import fastest_attention


class Normalise(nn.Module):
    """(B, H, W, 3) pixels from 0 to 255, to the (B, 3, H, W) floats that a pretrained network expects."""

    mean: Tensor
    std: Tensor

    def __init__(self, description: dict[str, Any]) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(description["mean"]))
        self.register_buffer("std", 255 * torch.tensor(description["std"]))

    def forward(self, pixels: Tensor) -> Tensor:
        return ((pixels.float() - self.mean) / self.std).permute(0, 3, 1, 2)


class FrozenViT(nn.Module):
    """A timm vision transformer that takes any multiple of its patch size."""

    def __init__(self, network: nn.Module, description: dict[str, Any]) -> None:
        super().__init__()
        if not isinstance(network, VisionTransformer) or network.pos_embed is None:
            raise RareboxError(
                f"backbone {description['name']}: the fast and accurate presets need a plain vision transformer, "
                "such as DINOv2. A ResNet needs --preset paper."
            )
        self.normalise = Normalise(description)
        self.network: Any = network.requires_grad_(False).eval()
        self.patch: int = self.network.patch_embed.patch_size[0]
        self.width: int = network.embed_dim
        self.blocks = [max(1, len(network.blocks) * quarter // 4) for quarter in (1, 2, 3, 4)]

    def _embed(self, pixels: Tensor) -> Tensor:
        network = self.network
        patches = network.patch_embed.proj(self.normalise(pixels))
        extra = 0 if network.no_embed_class else network.num_prefix_tokens
        places = network.pos_embed[:, extra:].unflatten(1, network.patch_embed.grid_size).permute(0, 3, 1, 2)
        places = F.interpolate(places, size=patches.shape[2:], mode="bicubic", antialias=True)
        tokens = [(patches + places).flatten(2).transpose(1, 2)]
        if leading := [token for token in (network.cls_token, network.reg_token) if token is not None]:
            prefix = torch.cat(leading, dim=1) + (network.pos_embed[:, :extra] if extra else 0)
            tokens.insert(0, prefix.expand(pixels.shape[0], -1, -1))
        return network.norm_pre(torch.cat(tokens, dim=1))

    def forward(self, pixels: Tensor) -> Tensor:
        """Return (B, h, w, L, D) features of (B, H, W, 3) pixels."""
        tokens, read = self._embed(pixels), {}
        with mixed_precision(pixels.device), fastest_attention(pixels.device):
            for number, block in enumerate(self.network.blocks, 1):
                tokens = block(tokens)
                if number in self.blocks:
                    read[number] = self.network.norm(tokens[:, self.network.num_prefix_tokens :]).float()
        grid = pixels.shape[1] // self.patch, pixels.shape[2] // self.patch
        return torch.stack([read[number] for number in self.blocks], dim=2).unflatten(1, grid)
