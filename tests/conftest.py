import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not os.environ.get("RAREBOX_SLOW_TESTS"):
        pytest.skip("RAREBOX_SLOW_TESTS is not set")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """No test touches the user's feature cache. Tests run on the CPU unless they ask for the GPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAREBOX_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("RAREBOX_DEVICE", "cpu")
        yield


@pytest.fixture(scope="session")
def real_data():
    """The folder of real tasks and fixtures, which is not part of the repository."""
    folder = os.environ.get("RAREBOX_TEST_DATA")
    if not folder:
        pytest.skip("RAREBOX_TEST_DATA is not set")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def random_backbone(tmp_path_factory):
    """Saves a timm architecture with random weights as a folder that --backbone takes."""
    import timm
    import torch
    from safetensors.torch import save_file

    def save(architecture):
        folder = tmp_path_factory.mktemp(architecture)
        torch.manual_seed(0)
        save_file(timm.create_model(architecture).state_dict(), folder / "model.safetensors")
        facts = {"mean": [0.5] * 3, "std": [0.25] * 3, "license": "apache-2.0"}
        (folder / "config.json").write_text(json.dumps({"architecture": architecture, "pretrained_cfg": facts}))
        return str(folder)

    return save


@pytest.fixture(scope="session")
def tiny(random_backbone):
    """Arguments for `train` that take a second or two. Such a model finds objects, but tells them apart poorly."""
    return {"backbone": random_backbone("test_vit"), "refiner": "none", "image_size": 96, "effort": 0.1}


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A drawn task: discs and triangles are common, and there are five stars."""
    from rarebox.data.synthetic import write_task

    paths = write_task(tmp_path_factory.mktemp("scenes"), ["disc", "triangle"], "star", scenes=28, tests=12, side=112)
    return SimpleNamespace(**{path.stem: path for path in paths})


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory, scenes, tiny):
    import rarebox

    folder = tmp_path_factory.mktemp("tiny") / "model"
    rarebox.train(scenes.base, scenes.shots, out=folder, **tiny)
    return folder


@pytest.fixture(scope="session")
def pretrained():
    """Arguments for `train` with the real DINOv2-S at a small size, for tests of accuracy."""
    from rarebox import RareboxError
    from rarebox.config.settings import settings_from
    from rarebox.model.pretrained import weights_path

    try:
        weights_path(settings_from({}).backbone)
    except RareboxError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
    return {"refiner": "none", "image_size": 112, "effort": 0.25}


@pytest.fixture(scope="session")
def good_model(tmp_path_factory, scenes, pretrained):
    """Trained once for all of pytest-xdist's workers: `train` leaves a finished run as it is."""
    import rarebox

    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "good-model"
    with FileLock(folder.with_suffix(".lock")):
        rarebox.train(scenes.base, scenes.shots, out=folder, **pretrained)
    return folder
