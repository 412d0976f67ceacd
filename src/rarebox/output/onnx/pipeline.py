# mypy: ignore-errors
"""What `Model` does around the network, as ONNX functions: the resize rule, tiles, crops and thresholds.

They follow `data.transforms` and `inference`, and are compiled by onnxscript, in which `/` on integers rounds
towards zero. Sizes are computed in integers, because some runtimes lower the precision of floats. Pairs are down and
across. A row is a box's xyxy, its score and its class index.
"""

from onnxscript import BOOL, FLOAT, INT64, UINT8, script
from onnxscript import opset18 as op
from onnxscript.values import Opset

from rarebox.data.transforms import TILE_STRIDE_QUARTERS
from rarebox.inference.tiling import (
    EDGE_MARGIN,
    FRAGMENT_IOA,
    MIN_SCORE,
    MIN_SIDE_IN_WHOLE,
    NMS_IOU,
    TRUNCATION_PENALTY,
)
from rarebox.output.onnx.resample import resized

placeholder = Opset("rarebox", 1)  # `Network` stands for the traced detector, and `Refined` for `refined`


@script()
def _xyxy(pair: INT64) -> FLOAT:
    return op.Cast(op.Gather(pair, [1, 0, 1, 0]), to=FLOAT.dtype)


@script()
def _column(rows: FLOAT, index: INT64) -> FLOAT:
    return op.Gather(rows, index, axis=1)


@script()
def _view(image: FLOAT, start: INT64, length: INT64, limits: INT64, multiple: INT64) -> FLOAT:
    """Return the network's rows for a window, in fractions of it. `limits` are those of the long and the short side."""
    units = op.Concat(op.ReduceMax(length), op.ReduceMin(length), axis=0) * multiple
    by_limit = (2 * op.Unsqueeze(length, [1]) * limits + units) / (2 * units)
    size = op.Max(op.ReduceMin(by_limit, [1], keepdims=0), op.Constant(value_int=2)) * multiple
    boxes, scores, classes = placeholder.Network(op.Unsqueeze(resized(image, start, length, size), [0]))
    columns = op.Concat(
        boxes / _xyxy(size), op.Unsqueeze(scores, [2]), op.Unsqueeze(op.Cast(classes, to=FLOAT.dtype), [2]), axis=2
    )
    return op.Squeeze(columns, [0])


@script()
def refined(image: FLOAT, boxes: FLOAT, scores: FLOAT, classes: INT64, min_score: FLOAT, margin: FLOAT) -> FLOAT:
    """Return the boxes, which come best first, after the traced `Refiner` has moved those that score enough."""
    count = op.ReduceSum(op.Cast(scores >= min_score, to=INT64.dtype))
    # A first box, cut off below, since some runtimes mishandle empty tensors.
    every = op.Concat(op.Unsqueeze(op.Constant(value_floats=[0.0, 0.0, 1.0, 1.0]), [0]), boxes, axis=0)
    labels = op.Slice(op.Concat(op.Constant(value_ints=[0]), classes, axis=0), [0], count + 1)
    chosen = op.Slice(every, [0], count + 1)
    sizes = op.Gather(chosen, [2, 3, 2, 3], axis=1) - op.Gather(chosen, [0, 1, 0, 1], axis=1)
    rois = chosen + sizes * margin * op.Constant(value_floats=[-1.0, -1.0, 1.0, 1.0])
    planes = op.Unsqueeze(op.Transpose(image, perm=[2, 0, 1]), [0])
    crops = op.RoiAlign(planes, rois, labels * 0, coordinate_transformation_mode="half_pixel")  # `wrap` sets their size
    shifts = placeholder.Refiner(op.Transpose(crops, perm=[0, 2, 3, 1]), labels)
    moved = op.Min(op.Relu(chosen + shifts * sizes), _xyxy(op.Shape(image, end=2)))
    end = op.Shape(every, end=1)
    return op.Slice(op.Concat(moved, op.Slice(every, count + 1, end), axis=0), [1], end)


@script()
def _outputs(
    image: FLOAT, rows: FLOAT, rough: FLOAT, thresholds: FLOAT
) -> tuple[FLOAT, FLOAT, INT64, FLOAT, FLOAT, INT64]:
    scores, classes = (
        _column(rows, op.Constant(value_int=4)),
        op.Cast(_column(rows, op.Constant(value_int=5)), to=INT64.dtype),
    )
    boxes = placeholder.Refined(image, rough, scores, classes)
    kept = op.Squeeze(op.NonZero(op.And(scores >= op.Gather(thresholds, classes), scores > 0.0)), [0])
    return (
        op.Gather(boxes, kept),
        op.Gather(scores, kept),
        op.Gather(classes, kept),
        op.Identity(boxes),
        scores,
        classes,
    )


@script()
def whole(
    image: UINT8, limits: INT64, multiple: INT64, thresholds: FLOAT
) -> tuple[FLOAT, FLOAT, INT64, FLOAT, FLOAT, INT64]:
    """Detect in the whole image. Return the boxes, scores and classes that reach the thresholds, and then all."""
    pixels, sides = op.Cast(image, to=FLOAT.dtype), op.Shape(image, end=2)
    rows = _view(pixels, op.Constant(value_ints=[0, 0]), sides, limits, multiple)
    placed = op.Slice(rows, [0], [4], [1]) * _xyxy(sides)
    boxes, scores, classes, all_boxes, all_scores, all_classes = _outputs(pixels, rows, placed, thresholds)
    return boxes, scores, classes, all_boxes, all_scores, all_classes


@script()
def _placed(
    rows: FLOAT, start: INT64, length: INT64, sides: INT64, is_tile: BOOL, long_side: INT64, untiled: FLOAT
) -> FLOAT:
    """Return a view's rows on the image, with two more columns: whether each is truncated, and whether it is wanted."""
    fractions = op.Slice(rows, [0], [4], [1])
    boxes = fractions * _xyxy(length) + _xyxy(start)
    extents = op.Slice(boxes, [2], [4], [1]) - op.Slice(boxes, [0], [2], [1])
    scale = op.Cast(long_side, to=FLOAT.dtype) / op.Cast(op.ReduceMax(sides), to=FLOAT.dtype)
    is_small = op.Sqrt(op.Abs(op.ReduceProd(extents, [1]))) * scale < MIN_SIDE_IN_WHOLE
    gaps = op.Cast(op.Gather(op.Concat(start, sides - start - length, axis=0), [1, 0, 3, 2]), to=FLOAT.dtype)
    at_edge = op.And(op.Abs(fractions - op.Constant(value_floats=[0.0, 0.0, 1.0, 1.0])) < EDGE_MARGIN, gaps > 0.0)
    is_cut = op.ReduceMax(op.Cast(at_edge, to=FLOAT.dtype), [1])
    is_tiled = 1.0 - op.Gather(untiled, op.Cast(op.Slice(rows, [5], [6], [1]), to=INT64.dtype))
    in_tile = op.Cast(is_tile, to=FLOAT.dtype)
    truncated = in_tile * is_cut + (1.0 - in_tile) * op.Cast(is_small, to=FLOAT.dtype) * is_tiled
    return op.Concat(boxes, op.Slice(rows, [4], [6], [1]), truncated, op.Max(is_tiled, 1.0 - in_tile), axis=1)


@script()
def _merged(rows: FLOAT) -> FLOAT:
    """Return the rows that greedy NMS keeps, best first. A truncated box also goes if it lies inside a better one."""
    x0, y0, x1, y1, given, labels, truncated, wanted = op.Split(op.Transpose(rows), num_outputs=8)
    scores = given * wanted * (1.0 - truncated + truncated * TRUNCATION_PENALTY)
    areas = (x1 - x0) * (y1 - y0)
    zero = op.Constant(value_float=0.0)
    waiting = scores * op.Cast(scores >= MIN_SCORE, to=FLOAT.dtype)
    order = op.Constant(value_ints=[0])  # a first entry, cut off below, since some runtimes mishandle empty tensors
    go_on = op.ReduceMax(waiting, keepdims=0) > zero
    while go_on:
        best = op.ArgMax(op.Reshape(waiting, [1, -1]), axis=1, keepdims=0)  # OpenVINO needs to be told the rank
        width = op.Min(x1, _column(x1, best)) - op.Max(x0, _column(x0, best))
        height = op.Min(y1, _column(y1, best)) - op.Max(y0, _column(y0, best))
        shared = op.Relu(width) * op.Relu(height)
        is_repeat = shared > NMS_IOU * (areas + _column(areas, best) - shared)
        is_fragment = shared * truncated > FRAGMENT_IOA * areas
        is_dropped = op.And(labels == _column(labels, best), op.Or(is_repeat, is_fragment))
        left = op.Where(is_dropped, zero, waiting)
        waiting = op.ScatterElements(left, op.Unsqueeze(best, [0]), op.Reshape(zero, [1, 1]), axis=1)
        order = op.Concat(order, best, axis=0)
        go_on = op.ReduceMax(waiting, keepdims=0) > zero
    columns = op.Transpose(op.Concat(x0, y0, x1, y1, scores, labels, axis=0))
    return op.Gather(columns, op.Slice(order, [1], op.Shape(order)))


@script()
def tiled(
    image: UINT8, limits: INT64, multiple: INT64, thresholds: FLOAT, tile: INT64, largest_whole: INT64, untiled: FLOAT
) -> tuple[FLOAT, FLOAT, INT64, FLOAT, FLOAT, INT64]:
    """As `whole`, and in tiles too if a side exceeds `largest_whole`. `untiled` is 1 for a class that ignores tiles."""
    pixels, sides = op.Cast(image, to=FLOAT.dtype), op.Shape(image, end=2)
    zero, one = op.Constant(value_int=0), op.Constant(value_int=1)
    is_large = op.ReduceMax(sides, keepdims=0) > largest_whole
    slack, stride = sides - op.Min(sides, tile), tile * TILE_STRIDE_QUARTERS
    steps = (4 * slack + stride - 1) / stride
    across = op.Gather(steps, one) + 1
    views = 1 + op.Cast(is_large, to=INT64.dtype) * (op.Gather(steps, zero) + 1) * across
    rows = op.ConstantOfShape(op.Constant(value_ints=[1, 8]))  # no box
    for index in range(views):
        is_tile = index > zero
        number, in_tile = op.Max(index - 1, zero), op.Cast(is_tile, to=INT64.dtype)
        row = number / across
        place = op.Concat(op.Unsqueeze(row, [0]), op.Unsqueeze(number - row * across, [0]), axis=0)
        start, length = (2 * place * slack + steps) / (2 * op.Max(steps, one)), sides - in_tile * slack
        found = _view(pixels, start, length, limits, multiple)
        rows = op.Concat(rows, _placed(found, start, length, sides, is_tile, op.Gather(limits, zero), untiled), axis=0)
    if is_large:  # noqa: SIM108, onnxscript has no conditional expression
        kept = _merged(rows)
    else:
        kept = op.Slice(rows, [1, 0], op.Shape(rows) - op.Constant(value_ints=[0, 2]))
    boxes, scores, classes, all_boxes, all_scores, all_classes = _outputs(
        pixels, kept, op.Slice(kept, [0], [4], [1]), thresholds
    )
    return boxes, scores, classes, all_boxes, all_scores, all_classes
