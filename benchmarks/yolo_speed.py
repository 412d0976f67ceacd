"""`detect` beside YOLO11s and YOLO26n at 640 pixels on a CPU, in torch and in onnxruntime, from file to boxes.

Our models are those that accuracy.py leaves. The YOLOs have random weights, which cost the same time, and skip NMS.
They need the `yolo` extra. All take turns on each image, so other load on the machine slows them alike.
"""

import itertools
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from tasks import Ledger, find_tasks, model_folder, parser

import rarebox
from rarebox.inference.onnx_backend import session_options

YOLOS, YOLO_SIZE = ("yolo11s", "yolo26n"), 640
Detect = Callable[[Path], object]


def yolo(name: str, runtime: str, out: Path) -> Detect:
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0", YOLO_CONFIG_DIR=str(out))
    import cv2
    from ultralytics import YOLO
    from ultralytics.data.augment import LetterBox

    model, letterbox, file = YOLO(f"{name}.yaml"), LetterBox(YOLO_SIZE, auto=True), out / f"{name}.onnx"

    def pixels(path: Path) -> np.ndarray:
        return cv2.dnn.blobFromImage(letterbox(image=cv2.imread(str(path))), 1 / 255, swapRB=True)

    if runtime == "torch":
        network = model.model.eval().fuse(verbose=False)
        return torch.inference_mode()(lambda path: network(torch.from_numpy(pixels(path))))
    if not file.exists():
        model.model.pt_path = str(file.with_suffix(".pt"))  # after which the export is named
        model.export(format="onnx", imgsz=YOLO_SIZE, dynamic=True, simplify=False, device="cpu")
    session = onnxruntime.InferenceSession(file, session_options(own_tiles=True))
    return lambda path: session.run(None, {"images": pixels(path)})


def ours(folder: Path, runtime: str, out: Path) -> Detect:
    path = folder if runtime == "torch" else rarebox.export(folder, out=out / f"{folder.name}.onnx")
    return rarebox.load(path, device="cpu").detect


def race(contestants: dict[str, Detect], images: list[Path]) -> dict[str, dict[str, float]]:
    """Return each one's median milliseconds an image. The first image is a warm-up."""
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in contestants}
    for image in images:
        for name, detect in contestants.items():
            time.sleep(0.1)  # until the last one's threads have stopped spinning
            wall, cpu = time.perf_counter(), time.process_time()
            detect(image)
            times[name].append((1000 * (time.perf_counter() - wall), 1000 * (time.process_time() - cpu)))
    return {
        name: dict(zip(("ms", "CPU ms"), map(statistics.median, zip(*own[1:], strict=True)), strict=True))
        for name, own in times.items()
    }


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--models", type=Path, required=True, help="the --out of accuracy.py")
    arguments.add_argument("--presets", nargs="+", default=["fast", "tiny"])
    arguments.add_argument("--runtimes", nargs="+", choices=["torch", "onnxruntime"], default=["torch", "onnxruntime"])
    arguments.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    arguments.add_argument("--images", type=int, default=16)
    arguments.set_defaults(seeds=[0])
    options = arguments.parse_args()
    ledger, seed = Ledger(options.out / "yolo-speed.jsonl"), options.seeds[0]
    for task, runtime, threads in itertools.product(find_tasks(options.tasks), options.runtimes, options.threads):
        setting = f", {runtime}, {threads} threads"
        if ledger.get(YOLOS[-1] + setting, task, seed):
            continue
        os.environ["OMP_NUM_THREADS"] = str(threads)
        folders = {preset: model_folder(task, options.models, seed, preset=preset) for preset in options.presets}
        contestants = {preset: ours(folder, runtime, options.out) for preset, folder in folders.items()}
        contestants |= {name: yolo(name, runtime, options.out) for name in YOLOS}
        torch.set_num_threads(threads)
        samples = task.test.samples[:: max(1, len(task.test.samples) // (options.images + 1))][: options.images + 1]
        figures = race(contestants, [sample.path for sample in samples])
        for name, own in figures.items():
            ledger.add(
                name + setting,
                task,
                seed,
                own | {"CPU % of YOLO11s": 100 * own["CPU ms"] / figures[YOLOS[0]]["CPU ms"]},
            )
    ledger.show(("ms", "CPU ms", "CPU % of YOLO11s"))


if __name__ == "__main__":
    main()
