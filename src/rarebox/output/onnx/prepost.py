"""Joining the traced detector, its pre- and post-processing and the model card into one ONNX graph."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, compose, helper, inliner, numpy_helper

from rarebox.config.architecture import RefinerArchitecture
from rarebox.config.model_card import ModelCard
from rarebox.data.transforms import largest_whole
from rarebox.inference.onnx_backend import CARD_KEY, LARGEST_WHOLE, MIN_SCORE
from rarebox.output.onnx import pipeline
from rarebox.output.onnx.resample import resized_features

PREFIX = "net_"  # of every name in the traced detector
_OUTPUTS = (("boxes", TensorProto.FLOAT, (4,)), ("scores", TensorProto.FLOAT, ()), ("classes", TensorProto.INT64, ()))


def _nodes(graph: onnx.GraphProto) -> Iterator[tuple[onnx.GraphProto, onnx.NodeProto]]:
    """Yield every node with the graph that holds it, which may be the body of a loop."""
    for node in graph.node:
        yield graph, node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _nodes(attribute.g)


def _compiled(function: Any) -> onnx.ModelProto:
    """Return an onnxscript function as a model that calls no other."""
    model = inliner.inline_local_functions(function.to_model_proto())
    for _, node in _nodes(model.graph):
        # onnxscript casts each literal. Ours have the right types, and onnxruntime would warn of every such cast.
        if node.op_type == "CastLike":
            node.op_type = "Identity"
            del node.input[1]
    return model


def _around(card: ModelCard) -> onnx.ModelProto:
    """Return the graph from `image` to the outputs, with a placeholder for the detector."""
    size, tile = card.working_size, card.settings["tile"]
    constants: dict[str, np.ndarray] = {
        "limits": np.array([size.long_side, size.short_side or size.long_side], np.int64),
        "multiple": np.array(size.multiple, np.int64),
        "thresholds": np.array([card.thresholds[name] for name in card.classes], np.float32),
    }
    if tile:
        constants["tile"], constants[LARGEST_WHOLE] = np.array(tile, np.int64), np.array(largest_whole(tile), np.int64)
        constants["untiled"] = np.array([name in card.untiled for name in card.classes], np.float32)
    model = _compiled(pipeline.tiled if tile else pipeline.whole)
    graph = model.graph
    graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in constants.items())
    del graph.input[:], graph.output[:]
    graph.input.append(helper.make_tensor_value_info("image", TensorProto.UINT8, ["height", "width", 3]))
    for prefix, count in (("", "found"), ("all_", "all")):
        graph.output.extend(helper.make_tensor_value_info(prefix + n, kind, [count, *s]) for n, kind, s in _OUTPUTS)
    graph.name = "rarebox"
    return model


def _splice(graph: onnx.GraphProto, node: onnx.NodeProto, inputs: Sequence[str], part: onnx.GraphProto) -> None:
    """Replace a node of the graph with another graph, whose first inputs get the values that `inputs` names."""
    links = [helper.make_node("Identity", [name], [own.name]) for name, own in zip(inputs, part.input, strict=False)]
    ends = [
        helper.make_node("Identity", [own.name], [name]) for own, name in zip(part.output, node.output, strict=True)
    ]
    place = [other.output[0] for other in graph.node].index(node.output[0])
    del graph.node[place]
    for offset, new in enumerate([*links, *part.node, *ends]):
        graph.node.insert(place + offset, new)
    graph.initializer.extend(part.initializer)
    graph.value_info.extend(part.value_info)


def _without_antialias(traced: onnx.GraphProto) -> onnx.GraphProto:
    """Return the detector with prefixed names, and plain operators where a ViT resamples its position embedding."""
    detector = compose.add_prefix_graph(traced, PREFIX)
    detector.value_info.append(detector.input[0])
    for graph, node in list(_nodes(detector)):
        options = {one.name: one.i or one.s for one in node.attribute}
        if node.op_type == "Resize" and options.get("antialias") and options.get("mode") == b"cubic":
            features, _, _, shape = node.input
            resize = compose.add_prefix_graph(_compiled(resized_features).graph, f"{node.output[0]}_")
            _splice(graph, node, [features, shape], resize)
    return detector


def _placeholder(graph: onnx.GraphProto, name: str) -> tuple[onnx.GraphProto, onnx.NodeProto]:
    return next((owner, node) for owner, node in _nodes(graph) if node.op_type == name)


def _refining(traced: onnx.GraphProto, spec: RefinerArchitecture) -> onnx.GraphProto:
    """Return `pipeline.refined` around the traced refiner, with prefixed names."""
    graph = _compiled(pipeline.refined).graph
    _, cropping = _placeholder(graph, "RoiAlign")
    cropping.attribute.extend(helper.make_attribute(f"output_{axis}", spec.crop_side) for axis in ("height", "width"))
    cropping.attribute.append(helper.make_attribute("sampling_ratio", 0))  # the default, which OpenVINO takes to be 1
    _, node = _placeholder(graph, "Refiner")
    _splice(graph, node, node.input, compose.add_prefix_graph(traced, PREFIX))
    constants = {"min_score": spec.min_score, "margin": (spec.context - 1) / 2}
    graph.initializer.extend(
        numpy_helper.from_array(np.array(value, np.float32), name) for name, value in constants.items()
    )
    return compose.add_prefix_graph(graph, "refine_")


def wrap(traced: onnx.ModelProto, refiner: onnx.ModelProto | None, card: ModelCard) -> onnx.ModelProto:
    """Return a traced detector and its refiner made whole: any image in, and the boxes on that image out."""
    model = _around(card)
    graph, node = _placeholder(model.graph, "Network")
    _splice(graph, node, node.input, _without_antialias(traced.graph))
    graph, node = _placeholder(model.graph, "Refined")
    if refiner and card.architecture.refiner:
        _splice(graph, node, node.input, _refining(refiner.graph, card.architecture.refiner))
    else:
        node.CopyFrom(helper.make_node("Identity", node.input[1:2], node.output))
    model.graph.initializer.append(numpy_helper.from_array(np.array(card.settings["min_score"], np.float32), MIN_SCORE))
    del model.opset_import[:]
    model.opset_import.extend(traced.opset_import)
    model.ir_version = traced.ir_version
    facts = {"classes": json.dumps(card.classes), "thresholds": json.dumps(card.thresholds), CARD_KEY: card.to_json()}
    helper.set_model_props(model, facts)
    return model
