import pytest
import timm
import torch

from rarebox import RareboxError
from rarebox.config.architecture import ViTArchitecture
from rarebox.model.build import build_backbone
from rarebox.model.device import full_precision
from rarebox.model.vit.backbone import FrozenViT

FACTS = {"name": "test", "mean": [0.5] * 3, "std": [0.25] * 3}


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("test_vit", {}),
        ("vit_small_patch14_reg4_dinov2", {"depth": 4, "img_size": 70}),
        ("vit_small_patch16_dinov3", {"depth": 4}),
        ("eva02_tiny_patch14_224", {"depth": 2}),
        ("aimv2_large_patch14_224", {"depth": 4, "embed_dim": 64}),
        ("vit_tiny_r_s16_p8_224", {"depth": 4}),
    ],
)
def test_the_backbone_gives_timm_s_own_features_at_any_shape(architecture, options):
    torch.manual_seed(0)
    network = timm.create_model(architecture, dynamic_img_size=True, num_classes=0, **options).eval()
    backbone = FrozenViT(network, FACTS, ViTArchitecture())
    pixels = torch.randint(256, (2, 2 * backbone.patch, 5 * backbone.patch, 3), dtype=torch.uint8)
    tokens = network.forward_features((pixels.permute(0, 3, 1, 2) / 255 - 0.5) / 0.25)[:, network.num_prefix_tokens :]
    with full_precision():
        features = backbone(pixels)
    assert features.shape == (2, 2, 5, 4, network.embed_dim)
    torch.testing.assert_close(features[:, :, :, -1].flatten(1, 2), tokens, atol=1e-4, rtol=1e-3)


def test_a_network_that_is_no_vision_transformer_is_refused():
    with pytest.raises(RareboxError, match="needs a plain or rotary vision transformer"):
        build_backbone(ViTArchitecture(), FACTS | {"architecture": "test_resnet"}, None)
