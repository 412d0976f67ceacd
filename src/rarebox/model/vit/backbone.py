"""The frozen ViT backbone. B: images. h, w: patches down and across. L: blocks that are read. D: their dimensions."""

from typing import Any, cast

import torch
from timm.models.eva import Eva
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from rarebox.config.architecture import ViTArchitecture
from rarebox.errors import RareboxError
from rarebox.model.allocator import MAX_REUSED_BYTES
from rarebox.model.device import has_slow_fused_attention, mixed_precision
from rarebox.model.pretrained import Normalise


class FrozenViT(nn.Module):
    """Patch features from several blocks of a timm vision transformer, with learned or rotary positions."""

    def __init__(self, network: nn.Module, description: dict[str, Any], spec: ViTArchitecture) -> None:
        super().__init__()
        if not isinstance(network, VisionTransformer | Eva) or not network.dynamic_img_size:
            raise RareboxError(
                f"backbone {description['name']}: this preset needs a plain or rotary vision transformer, "
                "such as DINOv2 or DINOv3. A ResNet needs --preset paper."
            )
        self.normalise = Normalise(description)
        self.network: Any = network.requires_grad_(False).eval()
        if not spec.patch_norm:
            self.network.patch_embed.norm = nn.Identity()
        self.patch = cast(int, self.network.patch_embed.feat_ratio())
        self.size_multiple = self.patch
        self.dim: int = network.embed_dim
        self.blocks = [max(1, len(network.blocks) * quarter // 4) for quarter in spec.block_quarters]

    def _choose_attention(self, pixels: Tensor) -> None:
        if has_slow_fused_attention():
            mixed = pixels.device.type == "cpu" and torch.is_autocast_enabled("cpu")
            tokens = pixels.shape[1:3].numel() // self.patch**2 + self.network.num_prefix_tokens
            for block in self.network.blocks:
                unfused_bytes = len(pixels) * block.attn.num_heads * tokens**2 * torch.bfloat16.itemsize
                block.attn.fused_attn = not mixed or unfused_bytes >= MAX_REUSED_BYTES

    def forward(self, pixels: Tensor) -> Tensor:
        """Return (B, h, w, L, D) features of (B, H, W, 3) pixels, whose sides are multiples of the patch size."""
        indices = sorted({block - 1 for block in self.blocks})
        with mixed_precision(pixels.device, allow_float16=True):
            self._choose_attention(pixels)
            options = {"norm": True, "stop_early": True, "output_fmt": "NLC", "intermediates_only": True}
            outputs = self.network.forward_intermediates(self.normalise(pixels), indices=indices, **options)
        grid = pixels.shape[1] // self.patch, pixels.shape[2] // self.patch
        return torch.stack([outputs[indices.index(n - 1)].float() for n in self.blocks], dim=2).unflatten(1, grid)
