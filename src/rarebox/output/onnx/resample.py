# mypy: ignore-errors
"""Pillow's bicubic resizing as ONNX operators, since TensorRT refuses `Resize` with `antialias`.

These functions are compiled by onnxscript, in which `/` on integers rounds towards zero.
"""

from onnxscript import FLOAT, INT64, script
from onnxscript import opset18 as op

# To bound the memory, a larger window is first averaged down to REDUCING_GAP times its final size, as Pillow can do.
MAX_EXACT_PIXELS = 2_500_000
REDUCING_GAP = 2


@script()
def _indexes(count: INT64) -> INT64:
    return op.Range(op.Constant(value_int=0), count, op.Constant(value_int=1))


@script()
def _bicubic_rows(rows: FLOAT, start: FLOAT, length: FLOAT, size: INT64) -> FLOAT:
    """Resample a span of (N, M) rows to (size, M), with Keys' kernel (a = -0.5) stretched when it shrinks them."""
    last = op.Squeeze(op.Shape(rows, end=1)) - 1
    step = length / op.Cast(size, to=FLOAT.dtype)
    stretch = op.Max(step, op.Constant(value_float=1.0))
    centres = op.Unsqueeze(start + (op.Cast(_indexes(size), to=FLOAT.dtype) + 0.5) * step, [1])
    first = op.Cast(op.Floor(centres - 2.0 * stretch + 0.5), to=INT64.dtype)
    wanted = first + _indexes(op.Cast(op.Ceil(4.0 * stretch), to=INT64.dtype))
    taps = op.Min(op.Max(wanted, op.Constant(value_int=0)), last)
    x = op.Abs(op.Cast(wanted, to=FLOAT.dtype) + 0.5 - centres) / stretch
    kernel = op.Where(x < 1.0, (1.5 * x - 2.5) * x * x + 1.0, ((2.5 - 0.5 * x) * x - 4.0) * x + 2.0)
    weights = kernel * op.Cast(op.And(x < 2.0, wanted == taps), to=FLOAT.dtype)
    normalised = op.Unsqueeze(weights / op.ReduceSum(weights, [1]), [1])
    return op.Squeeze(op.MatMul(normalised, op.Gather(rows, taps)), [1])


@script()
def _resize_first_axis(pixels: FLOAT, start: INT64, length: INT64, size: INT64, factor: INT64) -> FLOAT:
    """Resize a span of (A, B, C) to (B, size, C), after averaging groups of `factor` rows."""
    count = op.Squeeze(op.Shape(pixels, end=1))
    groups = op.Unsqueeze(_indexes((count + factor - 1) / factor) * factor, [1]) + _indexes(factor)
    rows = op.ReduceMean(op.Gather(op.Flatten(pixels), op.Min(groups, count - 1)), [1], keepdims=0)
    unit = op.Cast(factor, to=FLOAT.dtype)
    resized = _bicubic_rows(rows, op.Cast(start, to=FLOAT.dtype) / unit, op.Cast(length, to=FLOAT.dtype) / unit, size)
    shape = op.Concat(op.Unsqueeze(size, [0]), op.Shape(pixels, start=1), axis=0)
    return op.Transpose(op.Reshape(resized, shape), perm=[1, 0, 2])


@script()
def _resize(pixels: FLOAT, start: INT64, length: INT64, size: INT64, factor: INT64) -> FLOAT:
    """Resize a window of (H, W, C) pixels. The other arguments are pairs, down and across."""
    down, across = op.Constant(value_int=0), op.Constant(value_int=1)
    turned = _resize_first_axis(
        pixels, op.Gather(start, down), op.Gather(length, down), op.Gather(size, down), op.Gather(factor, down)
    )
    return _resize_first_axis(
        turned, op.Gather(start, across), op.Gather(length, across), op.Gather(size, across), op.Gather(factor, across)
    )


@script()
def resized(image: FLOAT, start: INT64, length: INT64, size: INT64) -> FLOAT:
    """Return a window of an (H, W, 3) image at `size`, in whole values from 0 to 255. Pairs are down and across."""
    margin = 2 * length / size + 3  # the kernel reaches beyond the window
    corner = op.Max(start - margin, op.Constant(value_int=0))
    crop = op.Slice(image, corner, start + length + margin, [0, 1])
    is_large = op.Cast(op.ReduceProd(length) > MAX_EXACT_PIXELS, to=INT64.dtype)
    factor = op.Max(is_large * length / (size * REDUCING_GAP), op.Constant(value_int=1))
    pixels = op.Round(_resize(crop, start - corner, length, size, factor))
    return op.Clip(pixels, op.Constant(value_float=0.0), op.Constant(value_float=255.0))


@script()
def resized_features(features: FLOAT, shape: INT64) -> FLOAT:
    """Resize (1, C, H, W) features to another such shape, as torch's antialiased bicubic interpolation does."""
    pixels = op.Transpose(op.Squeeze(features, [0]), perm=[1, 2, 0])
    sides, size = op.Shape(pixels, end=2), op.Slice(shape, [2], [4])
    result = _resize(pixels, op.Constant(value_ints=[0, 0]), sides, size, op.Constant(value_ints=[1, 1]))
    return op.Unsqueeze(op.Transpose(result, perm=[2, 0, 1]), [0])
