"""An exported file, run by onnxruntime. Nothing here needs torch."""

import json
import os
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from rarebox.config.model_card import ModelCard, parse_card
from rarebox.errors import RareboxError
from rarebox.inference.predictor import Model

CARD_KEY = "rarebox"
MIN_SCORE = "net_min_score"
REFINED_FROM = "refine_min_score"
LARGEST_WHOLE = "largest_whole"
ONLY_FATAL = 4
_ANY_SIZE = onnxruntime.OrtValue.ortvalue_from_numpy(np.array(np.iinfo(np.int64).max))  # must outlive the sessions


def session_options(*, own_tiles: bool = False) -> onnxruntime.SessionOptions:
    """Return onnxruntime options that log nothing and obey OMP_NUM_THREADS.

    Without `own_tiles` the graph looks at each image whole, since `Model` cuts the tiles.
    """
    options = onnxruntime.SessionOptions()
    options.log_severity_level = ONLY_FATAL  # errors come as exceptions too
    if not own_tiles:
        options.add_initializer(LARGEST_WHOLE, _ANY_SIZE)
    if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():  # as torch does
        options.intra_op_num_threads = int(threads)
    return options


def open_session(path: Path, options: onnxruntime.SessionOptions) -> tuple[ModelCard, onnxruntime.InferenceSession]:
    """Open an exported file on the CPU, and return its model card with the session."""
    try:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        content = json.loads(session.get_modelmeta().custom_metadata_map.get(CARD_KEY, "null"))
    except Exception as error:  # onnxruntime's errors share no other base
        cause = str(error).strip().splitlines()[0].rpartition(":")[2].strip(" .")
        raise RareboxError(f"{path}: cannot be read as an ONNX model: {cause}. Export it again.") from error
    if content is None:
        raise RareboxError(f"{path}: is an ONNX model, but not one that `rarebox export` wrote.")
    return parse_card(content, path), session


def session_model(card: ModelCard, session: onnxruntime.InferenceSession) -> Model:
    """Wrap an onnxruntime session as a `Model`."""

    def network(pixels: NDArray[np.uint8]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        by_image = [session.run(["all_boxes", "all_scores", "all_classes"], {"image": image}) for image in pixels]
        boxes, scores, classes = map(np.stack, zip(*by_image, strict=True))
        return boxes, scores, classes

    model = Model(card, network)
    model.resizes = not card.architecture.refiner  # the graph's refiner needs the image's own pixels
    return model


def load_onnx(path: Path) -> Model:
    """Open an exported file as a `Model`."""
    model = session_model(*open_session(path, session_options()))
    model.reopen = partial(load_onnx, path.resolve())
    return model
