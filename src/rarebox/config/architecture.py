"""The constants that give a model's weights their shapes and their meaning.

`model.json` stores them, so that a saved model is built as it was trained even after a default here has changed.
"""

from msgspec import Struct


class RefinerArchitecture(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The small CNN that tightens each detection's box from a crop of the image."""

    network: str = "resnet18"  # the timm architecture of which it has the first two stages
    blocks: int = 1  # that it keeps of each of those stages
    crop_side: int = 64  # in pixels
    context: float = 1.5  # of a box's sides: what a crop shows
    dim: int = 48
    prior_sigma: float = 0.12  # of a side's place, in box sizes
    halved_shift: float = 0.01  # in box sizes. Smaller shifts are mostly noise, and shrink even more.
    min_score: float = 0.05  # from which a detection is refined


class _Shared(Struct, frozen=True, kw_only=True, tag_field="family", forbid_unknown_fields=True):
    nms_iou: float = 0.5
    incremental_dim: int = 256  # of the hidden layer of the head that `add` trains
    extra_logits: int = 0  # of that head, beyond the classes and background, in migrated and edited models
    head_classes: int = 0  # of the trained head, if `edit` has mapped them to the card's classes, and else 0
    has_base_head: bool = False  # Retentive R-CNN's frozen copy of the RoI head
    has_incremental_head: bool = False
    refiner: RefinerArchitecture | None = None


class ViTArchitecture(_Shared, frozen=True, kw_only=True, tag="vit"):
    """A frozen vision transformer, an anchor-free proposer, mean RoI pooling and a one-layer RoI head."""

    block_quarters: tuple[int, ...] = (1, 2, 3, 4)  # the depths, in quarters of the network, whose features are read
    patch_norm: bool = True  # whether a norm that the network has after its patch embedding is applied
    token_dim: int = 384  # of the patch features after PCA
    proposer_dim: int = 96
    cell_dim: int = 32
    dilations: tuple[int, ...] = (1, 2, 4, 1)  # of the proposer's residual convolutions
    min_peaks: int = 300  # the objectness peaks that become boxes
    min_voters: int = 1500  # the cells that vote on those boxes
    vote_iou: float = 0.6  # from which two boxes of the proposer are one object
    min_proposals: int = 100  # a crowded image gets more
    core_scale: float = 0.7  # of a box's sides: the part whose features describe it
    centre_share: float = 0.5  # of that description: the feature at the box's very centre, which keeps fine detail
    context_scale: float = 1.5  # of a box's sides: the surroundings with which it is contrasted
    roi_dim: int = 512  # of the pooled features after whitening
    head_dim: int = 256
    containment_penalty: float = 0.55  # the share of its score that a box loses inside a better one of its class


class RCNNArchitecture(_Shared, frozen=True, kw_only=True, tag="rcnn"):
    """Faster R-CNN: a ResNet with an FPN, an RPN, RoIAlign and a two-layer RoI head."""

    fpn_channels: int = 256
    anchor_side: int = 8  # in strides: 32 pixels on P2 and 512 on P6
    anchor_ratios: tuple[float, ...] = (0.5, 1.0, 2.0)  # of height to width
    proposal_nms_iou: float = 0.7
    proposals: int = 1000
    candidates: int = 2000  # pairs of RoI and class that enter NMS
    roi_bins: int = 7
    head_dim: int = 1024


Architecture = ViTArchitecture | RCNNArchitecture
