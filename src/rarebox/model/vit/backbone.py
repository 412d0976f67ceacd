"""The frozen ViT backbone. B: images. h, w: patches down and across. L: blocks that are read. D: their dimensions."""

from typing import Any, cast

import torch
from timm.models.eva import Eva
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from rarebox.config.architecture import ViTArchitecture
from rarebox.errors import RareboxError
from rarebox.model.box_ops import batched_gather
from rarebox.model.device import has_slow_fused_attention, mixed_precision
from rarebox.model.pretrained import Normalise
from rarebox.model.vit.token_merging import group_tokens, merge_tokens

MAX_UNFUSED_PATCHES = 2048  # unfused attention takes memory by the square of the patches
_TOKENS_ONLY = {"stop_early": True, "output_fmt": "NLC", "intermediates_only": True}


class FrozenViT(nn.Module):
    """Patch features from several blocks of a timm vision transformer, with learned or rotary positions."""

    def __init__(self, network: nn.Module, description: dict[str, Any], spec: ViTArchitecture) -> None:
        super().__init__()
        if not isinstance(network, VisionTransformer | Eva) or not network.dynamic_img_size:
            raise RareboxError(
                f"backbone {description['name']}: this preset needs a plain or rotary vision transformer, "
                "such as DINOv2 or DINOv3. A ResNet needs --preset paper."
            )
        if spec.merged_percent and not isinstance(network, VisionTransformer):
            raise RareboxError(
                f"backbone {description['name']}: this preset merges tokens, which rotary positions do not allow. "
                "Use --preset fast, with a smaller --image-size if need be."
            )
        self.normalise, self.merged_percent = Normalise(description), spec.merged_percent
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
            for block in self.network.blocks:
                block.attn.fused_attn = not mixed or pixels.shape[:3].numel() > MAX_UNFUSED_PATCHES * self.patch**2

    def _plain(self, images: Tensor) -> dict[int, Tensor]:
        """Return the (B, h × w, D) output of each block that is read, by its number."""
        numbers = sorted(set(self.blocks))
        outputs = self.network.forward_intermediates(images, [n - 1 for n in numbers], norm=True, **_TOKENS_ONLY)
        return dict(zip(numbers, outputs, strict=True))

    def _with_merging(self, images: Tensor) -> dict[int, Tensor]:
        """As `_plain`, but with fewer tokens in every second block. A patch takes the output of its token."""
        [first] = self.network.forward_intermediates(images, [0], return_prefix_tokens=True, **_TOKENS_ONLY)
        tokens, prefix = first if self.network.num_prefix_tokens else (first, first[:, :0])
        sizes, outputs = torch.ones_like(tokens[..., 0], dtype=torch.float), {}
        token_of_patch = torch.arange(tokens.shape[1], device=tokens.device).expand(tokens.shape[0], -1)
        for number, block in enumerate(self.network.blocks[: max(self.blocks)], 1):
            if number % 2 == 0:
                count = tokens.shape[1] - tokens.shape[1] * self.merged_percent // 100
                with torch.autocast(tokens.device.type, enabled=False):  # bfloat16 cannot tell similarities apart
                    groups = group_tokens(block.norm1(tokens.float()), count)
                    tokens, sizes = merge_tokens(tokens.float(), sizes, groups, count)
                token_of_patch = groups.gather(1, token_of_patch)
            if number > 1:
                prefix, tokens = block(torch.cat([prefix, tokens], dim=1)).split([prefix.shape[1], tokens.shape[1]], 1)
            if number in self.blocks:
                outputs[number] = batched_gather(self.network.norm(tokens), token_of_patch)
        return outputs

    def forward(self, pixels: Tensor) -> Tensor:
        """Return (B, h, w, L, D) features of (B, H, W, 3) pixels, whose sides are multiples of the patch size."""
        with mixed_precision(pixels.device, allow_float16=True):
            self._choose_attention(pixels)
            outputs = (self._with_merging if self.merged_percent else self._plain)(self.normalise(pixels))
        grid = pixels.shape[1] // self.patch, pixels.shape[2] // self.patch
        return torch.stack([outputs[number].float() for number in self.blocks], dim=2).unflatten(1, grid)
