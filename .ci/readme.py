"""Install Rarebox from a wheel and from a git URL, and run the README's commands with it outside the checkout."""

import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from rarebox import Project
from rarebox.data.formats.write import write_labels
from rarebox.data.loading.load import load_dataset
from rarebox.data.synthetic import write_scenes, write_task

CHECKOUT = Path(__file__).resolve().parents[1]


def run(*command: object, **options: object) -> None:
    print("+", *command, flush=True)
    subprocess.run([str(part) for part in command], check=True, **options)


def install(folder: Path, requirement: object) -> Path:
    """Return the programs of a new environment. It borrows this one's libraries, which take gigabytes."""
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/pip", "install", "--quiet", "--no-deps", requirement)
    (next(folder.glob("lib/*/site-packages")) / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    is_own_copy = f"import rarebox; assert rarebox.__file__.startswith({str(folder)!r})"
    run(folder / "bin/python", "-c", is_own_copy, cwd=folder)
    run(folder / "bin/rarebox", "--help", stdout=subprocess.DEVNULL)
    return folder / "bin"


def main(work: Path) -> None:
    install(work / "from-git", f"git+{CHECKOUT.as_uri()}")
    run(sys.executable, "-m", "build", "--wheel", "--outdir", work, CHECKOUT, stdout=subprocess.DEVNULL)
    programs = install(work / "from-wheel", next(work.glob("*.whl")))

    # The files that the README speaks of.
    base, shots, test = write_task(work / "all", ["disc", "square"], "star", scenes=24, tests=6, side=56)
    gears = write_scenes(work / "all/gears.json", [["gear"]] * 5, ["gear"], 56)
    sources = {"my-data": (base, "yolo"), "few-shots": (shots, "voc"), "test-data": (test, "coco")}
    for name, (source, form) in (sources | {"new-class": (gears, "labelme")}).items():
        data = load_dataset(source)
        write_labels(data.samples, data.classes, form, work / name)
    photos = load_dataset(write_scenes(work / "all/photos.json", [["star", "gear"]] * 6, ["star"], 56)).samples
    (work / "all/photos").rename(work / "photos")
    project = Project(work / "photos", work / "project")
    for sample in photos[1:]:
        project.set_boxes(sample.path.name, sample.boxes, sample.labels)

    readme = (CHECKOUT / "README.md").read_text(encoding="utf-8")
    environment = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}", "RAREBOX_CACHE": str(work / "cache")}
    # `rarebox label` serves until it is interrupted, so tests/labelling drives it instead.
    for line in ["rarebox demo", *re.findall(r"^rarebox (?!label).*", readme, re.MULTILINE)]:
        run("sh", "-c", line, cwd=work, env=environment)
    for program in re.findall(r"```python\n(.*?)```", readme, re.DOTALL):
        run(programs / "python", "-c", program, cwd=work, env=environment)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch).resolve())
