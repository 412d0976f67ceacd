import sys
from contextlib import ExitStack

import pytest
from colour_model import ColourModel, draw_scenes

import rarebox
from rarebox.labelling.server import serving

# Stands in for training: it reports progress, and then finishes or, if PROJECT/hang exists, waits to be killed.
FAKE_TRAINING = """
import pathlib, sys
project, out, counts = map(pathlib.Path, sys.argv[1:])
(out / "unfinished").mkdir(parents=True)
print('{"title": "Training: head", "done": 3, "total": 10}', flush=True)
if (project / "hang").exists():
    sys.stdin.read()
if (project / "crash").exists():
    raise MemoryError("no room")
(out / "model.json").write_text("{}")
counts.mkdir(parents=True)
(counts / "counts.csv").write_text("file_name,berry")
"""


@pytest.fixture
def photos(tmp_path):
    return draw_scenes(tmp_path / "photos", 4)


@pytest.fixture
def reopen(photos, tmp_path):
    """Opens the one project of a test, as a new run would."""
    return lambda images=photos: rarebox.Project(images, out=tmp_path / "project", learner=ColourModel)


@pytest.fixture
def project(reopen):
    return reopen()


@pytest.fixture
def serve():
    with ExitStack() as servers:
        yield lambda project: servers.enter_context(serving(project, [sys.executable, "-c", FAKE_TRAINING], port=0))
