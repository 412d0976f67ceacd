"""A detector as an ONNX graph that takes pixels at any working size."""

import copy
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import onnx
import torch
from onnxscript import optimizer
from torch import Tensor, nn

from rarebox.collector import collector_paused
from rarebox.data.transforms import ResizeSpec
from rarebox.model.detector import Detector
from rarebox.model.refiner import BoxRefiner

OPSET = 18


def with_min_score(detector: Detector, min_score: float | Tensor) -> Detector:
    """Return a detector with the same weights and another lowest score."""
    other = copy.copy(detector)
    other.postprocess = replace(detector.postprocess, min_score=min_score)  # type: ignore[arg-type]
    return other


class _Traced(nn.Module):
    """The lowest score is an input, so that the check can lower it and has boxes to compare on any image."""

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, pixels: Tensor, min_score: Tensor) -> tuple[Tensor, ...]:
        return tuple(with_min_score(self.detector, min_score)(pixels))


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own internals, on which a user cannot act."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _export(module: nn.Module, inputs: dict[str, Tensor], shapes: tuple, outputs: list[str]) -> onnx.ModelProto:
    with _quiet(), collector_paused():
        program = torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            dynamic_shapes=shapes,
            input_names=list(inputs),
            output_names=outputs,
            opset_version=OPSET,
            verbose=False,
            optimize=False,  # its rewrite rules take a quarter of the time, and runtimes have their own
        )
        assert program is not None
        optimizer.fold_constants(program.model)
        optimizer.remove_unused_nodes(program.model)
    model = program.model_proto
    for part in (model.graph, *model.graph.node, *model.graph.value_info, *model.graph.initializer):
        part.ClearField("metadata_props")  # stack traces, with the paths of this computer
    return model


def trace(detector: Detector, size: ResizeSpec) -> onnx.ModelProto:
    """Return a graph from float `pixels` (1, H, W, 3) and `min_score` to `boxes`, `scores` and `classes`."""
    width, height = size.of((4, 3))
    example = {"pixels": torch.zeros(1, height, width, 3), "min_score": torch.tensor(0.0)}
    sides = {
        axis: torch.export.Dim.DYNAMIC if size.multiple == 1 else size.multiple * torch.export.Dim(name, min=2)
        for axis, name in ((1, "rows"), (2, "columns"))
    }
    return _export(_Traced(detector), example, (sides, None), ["boxes", "scores", "classes"])


def trace_refiner(refiner: BoxRefiner) -> onnx.ModelProto:
    """Return a graph from any number of float `crops` and their `classes` to `shifts`."""
    side, count = refiner.spec.crop_side, {0: torch.export.Dim("crops")}
    example = {"crops": torch.zeros(3, side, side, 3), "classes": torch.zeros(3, dtype=torch.long)}
    return _export(refiner, example, (count, count), ["shifts"])
