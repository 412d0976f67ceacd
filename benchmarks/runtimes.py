"""Speed and accuracy of one model in torch and in onnxruntime. The models are those that accuracy.py leaves."""

import time
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

import onnx
from onnxruntime.quantization import quant_pre_process, quantize_dynamic
from tasks import ACCURACY, Ledger, Task, find_tasks, model_folder, parser

import rarebox
from rarebox.evaluation.evaluator import detect_all
from rarebox.model.device import choose_device, full_precision, has_bf16

RUNTIMES = ("torch bf16", "torch fp32", "onnxruntime fp32", "onnxruntime int8")


def backbone_products(graph: onnx.GraphProto) -> Iterator[str]:
    """Yield the matrix products on which the transformer's last norm depends, less the narrowing ones.

    Those read the MLPs' activations, whose few huge values leave the others no precision.
    """
    needed: set[str] = set()
    widening = {
        weight.name for weight in graph.initializer if len(weight.dims) == 2 and weight.dims[0] <= weight.dims[1]
    }
    for node in reversed(graph.node):
        if needed.intersection(node.output) or any(name.endswith("network.norm.weight") for name in node.input):
            needed.update(node.input)
            if node.op_type == "MatMul" and node.input[1] in widening:
                yield node.name


def quantised(file: Path) -> Path:
    """Return a copy whose backbone has int8 weights by channel. The small, sensitive rest stays float32."""
    copy = file.with_suffix(".int8.onnx")
    if not copy.exists():
        quant_pre_process(file, copy, skip_symbolic_shape=True)
        model = onnx.load(copy)
        nodes = list(backbone_products(model.graph))
        # At the full range, sums overflow on a CPU without VNNI, and AP falls to nothing.
        quantize_dynamic(model, copy, ["MatMul"], per_channel=True, reduce_range=True, nodes_to_quantize=nodes)
    return copy


def measure(runtime: str, folder: Path, task: Task, out: Path) -> dict[str, float]:
    path = folder if runtime.startswith("torch") else rarebox.export(folder, out=out / f"{folder.name}.onnx")
    path = quantised(path) if runtime.endswith("int8") else path
    model, samples = rarebox.load(path), task.test.samples
    with full_precision() if runtime == "torch fp32" else nullcontext():
        model.detect(samples[0].path)
        wall, cpu = time.perf_counter(), time.process_time()
        found = detect_all(model, task.test)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    size = (path if path.is_file() else path / "weights.safetensors").stat().st_size
    speed = {"ms": 1000 * wall / len(samples), "CPU ms": 1000 * cpu / len(samples), "MB": size / 1e6}
    return task.accuracy(found) | speed


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--models", type=Path, required=True, help="the --out of accuracy.py")
    arguments.add_argument("--preset", default="fast")
    options = arguments.parse_args()
    ledger = Ledger(options.out / "runtimes.jsonl")
    for seed in options.seeds:
        for task in find_tasks(options.tasks):
            folder = model_folder(task, options.models, seed, preset=options.preset)
            for runtime in RUNTIMES if has_bf16(choose_device()) else RUNTIMES[1:]:
                if ledger.get(name := f"{options.preset}, {runtime}", task, seed) is None:
                    ledger.add(name, task, seed, measure(runtime, folder, task, options.out))
    ledger.show((*ACCURACY, "ms", "CPU ms", "MB"))


if __name__ == "__main__":
    main()
