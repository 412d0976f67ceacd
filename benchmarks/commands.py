"""Wall seconds of each command and of its Python function, on a small and a large input, each with an empty cache.

DATA is any labelled data, best of a kind on which the defaults were not developed. Its rarest class is kept back
from `train`, and given to `add`.
"""

import argparse
import os
import tempfile
import time
from collections import Counter
from pathlib import Path

from adding import write
from timing import RAREBOX, timed

import rarebox
from rarebox.cli.terminal import show_table
from rarebox.data.dataset import Sample
from rarebox.data.loading.load import load_dataset

Call = tuple[str, list[Path], dict[str, object]]  # a command, its arguments and its options


def calls(samples: list[Sample], folder: Path) -> list[Call]:
    """Write the data into the folder, and return a user's way through the commands."""
    *common, rarest = (name for name, _ in Counter(name for s in samples for name in s.labels).most_common())
    data, more = write(folder / "data.json", samples, common), write(folder / "more.json", samples, [rarest])
    model = folder / "model"
    return [
        ("check", [data], {}),
        ("train", [data], {"out": model}),
        ("add", [model, more], {"out": folder / "added"}),
        ("edit", [model], {"remove": common[-1], "out": folder / "edited"}),
        ("predict", [model, data], {"out": folder / "found"}),
        ("eval", [model, data], {"report": folder / "report.html"}),
        ("suggest", [model, data], {"out": folder / "suggested"}),
        ("export", [model], {"out": folder / "model.onnx"}),
    ]


def as_command(call: Call, cache: Path) -> float:
    name, arguments, options = call
    flags = [part for option, value in options.items() for part in (f"--{option}", value)]
    return timed([*RAREBOX, name, *arguments, *flags], cache).seconds


def as_function(call: Call, cache: Path) -> float:
    name, arguments, options = call
    os.environ["RAREBOX_CACHE"], started = str(cache), time.monotonic()
    getattr(rarebox, name)(*arguments, **options)
    return time.monotonic() - started


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("data", type=Path, metavar="DATA")
    arguments.add_argument("--images", type=Path, help="where the images are, if DATA does not say")
    arguments.add_argument("--sizes", type=int, nargs="+", default=[5, 50], help="numbers of images")
    options = arguments.parse_args()
    samples, rows = load_dataset(options.data, images=options.images).samples, []
    for size in options.sizes:
        for title, run in (("command", as_command), ("function", as_function)):
            with tempfile.TemporaryDirectory() as scratch:
                path = calls(list(samples[:size]), Path(scratch))
                rows.append([size, title, *(f"{run(call, Path(scratch, f'cache-{call[0]}')):.1f}" for call in path)])
            show_table(["images", "as", *(name for name, *_ in path)], rows)


if __name__ == "__main__":
    main()
