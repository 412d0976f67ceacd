"""Migrations of a saved model, from each released format to the next. They change nothing on disk.

A step is never edited once it is released, and spells out the constants of its day instead of importing today's.
Tensors are handled through their methods alone, so that this module needs no torch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

Content = dict[str, Any]  # model.json
Tensors = dict[str, Any]


class Migration(NamedTuple):
    """One step. The functions for tensors also get the card's content as it was before the step."""

    card: Callable[[Content], Content]
    weights: Callable[[Tensors, Content], Tensors]
    replay: Callable[[Tensors, Content, Tensors], Tensors]  # the last argument is the weights in today's format


_VIT_1 = {
    **{"family": "vit", "block_quarters": [1, 2, 3, 4], "patch_norm": False, "token_dim": 384, "proposer_dim": 96},
    **{"cell_dim": 32, "dilations": [1, 2, 4, 1], "min_peaks": 300, "min_voters": 1500, "vote_iou": 0.6},
    **{"min_proposals": 100, "core_scale": 0.7, "context_scale": 1.5, "roi_dim": 512, "head_dim": 256},
    **{"centre_share": 0.0, "containment_penalty": 0.55},
}
_RCNN_1 = {
    **{"family": "rcnn", "fpn_channels": 256, "anchor_side": 8, "anchor_ratios": [0.5, 1.0, 2.0]},
    **{"proposal_nms_iou": 0.7, "proposals": 1000, "roi_bins": 7, "head_dim": 1024},
}
_DEFAULTS_1 = {
    **{"preset": "fast", "method": "digeo", "effort": 1.0, "seed": 0, "loss": "cross-entropy", "warmup_steps": 200},
    **{"background_centres": 1, "learned_background": False, "shared_feature": False, "tune_on": "balanced"},
    **{"tuning_gradient_scale": 0.001, "infer_unmarked": True, "rate_drops": [0.6, 0.8], "short_sides": [480, 800]},
    **{"regions_per_image": 512, "rate": 4e-3, "batch_size": 4, "min_score": 1e-3},
}
_PRESET_DEFAULTS_1: dict[str, Content] = {
    "fast": {"backbone": "vit_small_patch14_reg4_dinov2.lvd142m"},
    "accurate": {"backbone": "vit_base_patch14_reg4_dinov2.lvd142m"},
    "paper": {"backbone": "resnet101.a1_in1k", "rate": 0.02, "batch_size": 16, "min_score": 0.05}
    | {"image_size": 1333, "steps": 20_000, "tile": 0, "max_detections": 100},
}


def _card_1(card: Content) -> Content:
    settings = {name: "auto" if value is None else value for name, value in card["settings"].items()}
    method, was_added_to = settings["method"], "model" in card["run"]
    if settings["centres"] == "auto":
        is_etf = method in ("digeo", "prior") or settings["start"] == "prior"
        settings["centres"] = "etf" if is_etf else "cosine" if method in ("tfa", "retentive") else "linear"
    architecture = (_RCNN_1 if settings["preset"] == "paper" else _VIT_1) | {"nms_iou": 0.5, "incremental_dim": 256}
    defaults = {} if was_added_to else _DEFAULTS_1 | _PRESET_DEFAULTS_1[settings["preset"]]
    extra_logits = (card["trained_classes"] + len(card["added"]) + 2 - len(card["classes"])) * was_added_to
    architecture |= {"extra_logits": extra_logits}
    # A limit that the data or the preset chose becomes the room that every image gets, under a much higher limit.
    limit, is_paper = card["settings"]["max_detections"], settings["preset"] == "paper"
    architecture |= {"candidates": min(max(2000, 10 * limit), 4000)} if is_paper else {"min_proposals": max(100, limit)}
    if limit == 100 if is_paper else card["run"].get("max_detections") is None and 100 <= limit <= 600:
        settings["max_detections"] = 1000 if is_paper else 2000
    return card | {
        "settings": settings | {"tile": card["settings"]["tile"] or 0},
        "architecture": architecture | {"has_base_head": method == "retentive", "has_incremental_head": was_added_to},
        "run": {name: value for name, value in card["run"].items() if value != defaults.get(name)},
        "may_tile": card["run"].get("tile") != 0,
        "format": 2,
    }


def _renamed(tensors: Tensors, names: dict[str, str]) -> Tensors:
    for old, new in names.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    return tensors


def _weights_1(weights: Tensors, card: Content) -> Tensors:
    names = {"addition.finder.": "proposer.novel.", "addition.": "incremental_head.", "retained.": "base_head."}
    names |= {".reduction.": ".projection.", ".classifier.unknown": ".classifier.unseen_mask"}
    weights = {name: tensor for name, tensor in _renamed(weights, names).items() if ".patch_embed.norm." not in name}
    if (centre := weights.get("incremental_head.centre")) is None:
        return weights
    # The logits were: the trained classes, the added ones, a false positive of any class, "no added class", background.
    trained, added = card["trained_classes"], len(card["added"])
    columns, veto_all = (
        centre.new_zeros(trained + added + 3, len(card["classes"])),
        centre.new_zeros(trained + added + 3),
    )
    columns[trained:-3], veto_all[-3] = weights["incremental_head.columns"], 1
    new = {"columns": columns, "veto_all": veto_all, "veto.weight": centre.new_zeros(trained, len(centre))}
    new["veto.bias"] = centre.new_full((trained,), -20.0)
    return weights | {f"incremental_head.{name}": tensor for name, tensor in new.items()}


def _exemplar_1(old: Tensors, class_of: Any, card: Content, weights: Tensors) -> Tensors:
    """Format 1 kept the proposer's tokens. They become the smallest features that project to them."""
    mean, matrix, labels = weights["proposer.projection.mean"], weights["proposer.projection.matrix"], old["labels"]
    new = {"codes": (old["tokens"].float() @ matrix.pinverse()).unflatten(-1, (4, -1)).half()}
    new |= {"patch_scale": mean.new_ones(1), "channel_scale": mean.new_ones(1), "channel_mean": mean.view(4, -1)}
    new |= {
        "images": labels.new_zeros(1),
        "marking": labels.new_full((len(card["classes"]),), 0 if len(labels) else 2).char(),
    }
    new |= {"boxes": old["boxes"], "labels": class_of[labels], "ignored": old["ignored"]}
    return new | {"rejected": old["boxes"][:0], "rejected_labels": labels[:0]}


def _replay_1(replay: Tensors, card: Content, weights: Tensors) -> Tensors:
    """Format 1 did not record which image anything came from, so all of it goes under image 0."""
    parts: dict[str, Tensors] = {}
    for key, tensor in replay.items():
        parts.setdefault(key.split(".")[0], {})[key.split(".")[1]] = tensor
    rois, trained = (
        _renamed(parts.pop("regions"), {"overlap": "gt_iou", "apart": "far_from_gt"}),
        card["trained_classes"],
    )
    old_labels = rois["labels"]
    class_of = old_labels.new_tensor([*range(trained), *map(card["classes"].index, card["added"]), -1, -1, -1])
    rois |= {"labels": class_of[old_labels], "image": 0 * old_labels, "rejected": 0 * old_labels - 1}
    if (is_false := old_labels == -3).any():  # a corrected false positive becomes a rejection of the likeliest class
        inputs = rois["features"].float()
        means = inputs.new_zeros(len(class_of), inputs.shape[1]).index_add(0, old_labels % len(class_of), inputs)[
            :trained
        ]
        rois["rejected"][is_false] = (inputs[is_false] @ (means / (means.norm(dim=1, keepdim=True) + 1e-6)).T).argmax(1)
    counts = old_labels.new_tensor([card["counts"][name] for name in card["classes"]])
    labels = old_labels.new_tensor(range(len(counts))).repeat_interleave(counts)
    new = {f"exemplar{n}": _exemplar_1(parts[f"example{n}"], class_of, card, weights) for n in range(len(parts))}
    new["labels"] = {
        "image": 0 * labels,
        "kind": 0 * labels,
        "labels": labels,
        "boxes": labels.new_zeros(len(labels), 4).float(),
    }
    return {
        f"{part}.{name}": tensor for part, columns in (new | {"rois": rois}).items() for name, tensor in columns.items()
    }


MIGRATIONS = {1: Migration(_card_1, _weights_1, _replay_1)}  # by the format that each reads
FORMAT = max(MIGRATIONS) + 1


def migrate_card(content: Content) -> Content:
    """Return the content of a model.json of any released format as today's format has it."""
    while content["format"] < FORMAT:
        content = MIGRATIONS[content["format"]].card(content)
    return content


def migrate_weights(weights: Tensors, content: Content) -> Tensors:
    """Return the weights of the model with that stored card, in today's format."""
    while content["format"] < FORMAT:
        step = MIGRATIONS[content["format"]]
        weights, content = step.weights(weights, content), step.card(content)
    return weights


def migrate_replay(replay: Tensors, content: Content, read_weights: Callable[[], Tensors]) -> Tensors:
    """Return the replay buffer of the model with that stored card, in today's format."""
    while content["format"] < FORMAT:
        step = MIGRATIONS[content["format"]]
        replay, content = step.replay(replay, content, read_weights()), step.card(content)
    return replay
