"""An ONNX file as a function from an image to all its outputs, on each runtime."""

import sys

import numpy as np
import onnxruntime
import pytest

OUTPUTS = ["boxes", "scores", "classes", "all_boxes", "all_scores", "all_classes"]


def on_onnxruntime(file):
    session = onnxruntime.InferenceSession(file)
    return lambda image: session.run(OUTPUTS, {"image": np.asarray(image)})


def on_openvino(file):
    sys.modules.setdefault("openvino_telemetry", None)  # which would report the import over the network
    openvino = pytest.importorskip("openvino")
    compiled = openvino.compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda image: list(map(compiled(np.asarray(image)).__getitem__, OUTPUTS))
