"""`rarebox label`."""

import random
import sys
import threading
import webbrowser
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from rarebox.config.out_dir import OutDir
from rarebox.data.loading.discover import existing_path
from rarebox.data.synthetic import draw_scene
from rarebox.errors import RareboxError
from rarebox.files.atomic import StrPath
from rarebox.labelling.project import Project
from rarebox.labelling.project_file import set_labels_aside
from rarebox.labelling.server import serving
from rarebox.progress import log

DEMO_FOLDER = "rarebox-label-demo"
DEMO_SCENES, DEMO_SIDE = 60, 448
DEMO_SHARES = {"disc": 8, "square": 6, "triangle": 6, "star": 1}  # so that stars are a rare class to hunt


def _demo_scenes(folder: Path) -> Path:
    """Draw the demo's unlabelled scenes, unless they are there from an earlier run."""
    output = OutDir(folder, "label", {"demo": DEMO_SCENES})
    if not output.is_same_run:
        rng = random.Random(0)
        with output.staging() as draft:
            for number in range(1, DEMO_SCENES + 1):
                shapes = rng.choices([*DEMO_SHARES], [*DEMO_SHARES.values()], k=4)
                draw_scene(shapes, DEMO_SIDE, rng)[0].save(draft / f"scene-{number:02}.jpg", quality=92)
    return folder


def label(
    images: StrPath | None = None,
    *,
    out: StrPath | None = None,
    model: StrPath | None = None,
    port: int | None = None,
    browser: bool = True,
    demo: bool = False,
    overwrite: bool = False,
    on_ready: Callable[[str], None] | None = None,
) -> Project:
    """Serve the labelling page on this computer until Ctrl-C, and return the project.

    `images`, `out` and `model` are those of `Project`. With `demo`, drawn scenes take the place of `images`.
    With `overwrite`, an earlier project starts afresh, and its labels are moved to a subfolder.
    `on_ready` is called with the page's address, which is logged otherwise.
    """
    if demo:
        if images is not None:
            raise RareboxError("--demo draws its own images. Leave out either it or IMAGES.")
        out = Path(out or DEMO_FOLDER)
        images = _demo_scenes(out.resolve().with_name(f"{out.resolve().name}-scenes"))
    if images is None or out is None:
        raise RareboxError("Give IMAGES and --out PROJECT, or try `rarebox label --demo`.")
    existing_path(images)  # a mistyped path must not cost the earlier project its labels
    if overwrite and (aside := set_labels_aside(Path(out).expanduser())):
        log.info(f"The earlier labels are in {aside}.")
    project = Project(images, out, model)
    base_model = [str(project.model)] if project.model else [""]
    train_command = [
        sys.executable,
        "-P",
        "-m",
        "rarebox.commands.label_training",
        str(project.store.source),
        *base_model,
    ]
    with serving(project, train_command, port) as server, suppress(KeyboardInterrupt):
        (on_ready or log.info)(server.url)
        if browser:  # in a thread, since some browsers do not return until they are closed
            threading.Thread(target=webbrowser.open, args=(server.url,), daemon=True).start()
        server.wait()
    return project
