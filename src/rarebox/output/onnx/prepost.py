"""Pre- and post-processing in the ONNX graph: resizing, thresholds and the model card."""

import json

import numpy as np
import onnx
from onnx import compose, helper, numpy_helper, parser

from rarebox.config.model_card import ModelCard
from rarebox.inference.onnx_backend import CARD_KEY, MIN_SCORE

# The names that begin with `net_` are the traced detector's. The size is that of `ResizeSpec.of`, and the
# resizing is Pillow's bicubic.
_AROUND = """
rarebox (uint8[height, width, 3] image) => (
    float[found, 4] boxes, float[found] scores, int64[found] classes,
    float[most, 4] all_boxes, float[most] all_scores, int64[most] all_classes
) <int64[1] first = {0}, int64[2] leading = {1, 3}, int64[4] xyxy = {1, 0, 1, 0}, double half = {0.5},
   double two = {2}, float nothing = {0}>
{
    given = Shape <end = 2> (image)
    sides = Cast <to = 11> (given)
    longer = ReduceMax (sides)
    shorter = ReduceMin (sides)
    by_longer = Div (long_side, longer)
    by_shorter = Div (short_side, shorter)
    scale = Min (by_longer, by_shorter)
    scaled = Mul (sides, scale)
    steps = Div (scaled, multiple)
    raised = Add (steps, half)
    rounded = Floor (raised)
    enough = Max (rounded, two)
    working = Mul (enough, multiple)
    whole = Cast <to = 7> (working)
    wanted = Concat <axis = 0> (leading, whole)
    batch = Unsqueeze (image, first)
    planes = Transpose <perm = [0, 3, 1, 2]> (batch)
    resized = Resize <mode = "cubic", antialias = 1, cubic_coeff_a = -0.5, exclude_outside = 1> (planes, , , wanted)
    net_pixels = Transpose <perm = [0, 2, 3, 1]> (resized)

    working_xyxy = Gather (whole, xyxy)
    given_xyxy = Gather (given, xyxy)
    seen_at = Cast <to = 1> (working_xyxy)
    given_at = Cast <to = 1> (given_xyxy)
    shares = Div (net_boxes, seen_at)
    placed = Mul (shares, given_at)
    all_boxes = Squeeze (placed, first)
    all_scores = Squeeze (net_scores, first)
    all_classes = Squeeze (net_classes, first)
    needed = Gather (thresholds, all_classes)
    reached = GreaterOrEqual (all_scores, needed)
    is_box = Greater (all_scores, nothing)
    kept = And (reached, is_box)
    boxes = Compress <axis = 0> (all_boxes, kept)
    scores = Compress <axis = 0> (all_scores, kept)
    classes = Compress <axis = 0> (all_classes, kept)
}
"""


def wrap(model: onnx.ModelProto, card: ModelCard) -> None:
    """Make a traced detector whole: any image in, and boxes on that image out."""
    graph, around, size = model.graph, parser.parse_graph(_AROUND), card.working_size
    compose.add_prefix_graph(graph, "net_", inplace=True)
    constants: dict[str, np.ndarray] = {
        "long_side": np.array(size.long_side, np.float64),
        "short_side": np.array(size.short_side or np.inf, np.float64),
        "multiple": np.array(size.multiple, np.float64),
        "thresholds": np.array([card.thresholds[name] for name in card.classes], np.float32),
        MIN_SCORE: np.array(card.settings["min_score"], np.float32),
    }
    graph.initializer.extend([*around.initializer, *(numpy_helper.from_array(v, k) for k, v in constants.items())])
    before = 1 + [node.output[0] for node in around.node].index("net_pixels")
    for place, node in enumerate(around.node[:before]):
        graph.node.insert(place, node)
    graph.node.extend(around.node[before:])
    graph.value_info.append(graph.input[0])
    for own, outer in ((graph.input, around.input), (graph.output, around.output)):
        del own[:]
        own.extend(outer)
    graph.name = around.name
    facts = {"classes": json.dumps(card.classes), "thresholds": json.dumps(card.thresholds), CARD_KEY: card.to_json()}
    helper.set_model_props(model, facts)
