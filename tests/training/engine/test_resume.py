import errno
import json
import math
import os
import signal
import subprocess
import sys
import time

import pytest
from filelock import FileLock

import rarebox
from rarebox import RareboxError
from rarebox.model import tensor_file
from rarebox.training.engine import loop
from rarebox.training.frozen import dense_loss
from rarebox.training.refiner import RefinerCriterion

# The real command, with a checkpoint at every record and steps slow enough to be killed between.
SLOWED = """
import time
from rarebox.cli import main
from rarebox.training.engine import loop
loop.SECONDS_BETWEEN_CHECKPOINTS, accumulate = 0, loop._accumulate
loop._accumulate = lambda *arguments: time.sleep(0.01) or accumulate(*arguments)
main()
"""


def same_files(one, other, names=("weights.safetensors", "memory.safetensors", "model.json")):
    return all((one / name).read_bytes() == (other / name).read_bytes() for name in names)


def interrupt_at(monkeypatch, call):
    accumulate, calls = loop._accumulate, iter(range(1, 10**6))

    def counted(*arguments):
        if next(calls) == call:
            raise KeyboardInterrupt
        return accumulate(*arguments)

    monkeypatch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr(loop, "_accumulate", counted)


def test_a_run_interrupted_in_every_stage_ends_as_an_unbroken_one(tmp_path, scenes, tiny, tiny_model, monkeypatch):
    stages = []
    for call in (10, 20, 50, 20, 40):  # the second is within the search for unmarked objects, and the third after it
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            interrupt_at(patch, call)
            rarebox.train(scenes.base, scenes.shots, out=tmp_path / "m", **tiny)
        stages.append(json.loads((tmp_path / "m/log.jsonl").read_text().splitlines()[-1])["stage"])
    assert stages == [*["prior proposer"] * 3, "prior", "distillation"]
    with pytest.raises(RareboxError, match="has not finished"):
        rarebox.load(tmp_path / "m")
    with pytest.raises(RareboxError, match="unfinished run that differs in effort"):
        rarebox.train(scenes.base, scenes.shots, out=tmp_path / "m", **tiny | {"effort": 0.2})
    with FileLock(tmp_path / "m/unfinished/lock"), pytest.raises(RareboxError, match="another process"):
        rarebox.train(scenes.base, scenes.shots, out=tmp_path / "m", **tiny)
    rarebox.train(scenes.base, scenes.shots, out=tmp_path / "m", **tiny)
    assert same_files(tmp_path / "m", tiny_model)
    logged = [(e["stage"], e["step"]) for e in map(json.loads, (tmp_path / "m/log.jsonl").read_text().splitlines())]
    assert len(set(logged)) == len(logged)


def test_a_run_interrupted_in_the_refiner_ends_as_an_unbroken_one(tmp_path, scenes, tiny, monkeypatch):
    options, forward, calls = tiny | {"refiner": "auto", "effort": 0.02}, RefinerCriterion.forward, iter(range(4))
    rarebox.train(scenes.shots, out=tmp_path / "unbroken", **options)

    def interrupted(*arguments):
        if next(calls) == 3:
            raise KeyboardInterrupt
        return forward(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", 0)
        patch.setattr(RefinerCriterion, "forward", interrupted)
        rarebox.train(scenes.shots, out=tmp_path / "m", **options)
    assert tensor_file.read_tensors(tmp_path / "m/unfinished/refiner.safetensors")["step"] == 3
    rarebox.train(scenes.shots, out=tmp_path / "m", **options)
    assert same_files(tmp_path / "m", tmp_path / "unbroken")


def test_a_full_disk_leaves_the_last_good_state(tmp_path, scenes, tiny, tiny_model, monkeypatch):
    save = tensor_file.save_file

    def filling(tensors, path):
        if "weights/head.box.weight" in tensors:
            path.write_bytes(b"half")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        save(tensors, path)

    with monkeypatch.context() as patch, pytest.raises(RareboxError, match="No space left"):
        patch.setattr(tensor_file, "save_file", filling)
        rarebox.train(scenes.base, scenes.shots, out=tmp_path / "m", **tiny)
    left = {path.stem for path in (tmp_path / "m/unfinished").iterdir()}
    assert "prior proposer" in left and not [name for name in left if name == "prior" or "partial" in name]
    rarebox.train(scenes.base, scenes.shots, out=tmp_path / "m", **tiny)
    assert same_files(tmp_path / "m", tiny_model)


def test_a_loss_that_is_not_finite_stops_the_run_and_is_never_saved(tmp_path, scenes, tiny, monkeypatch):
    loss, calls = dense_loss.quality_focal_loss, iter(range(1, 10**6))
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr(dense_loss, "quality_focal_loss", lambda *a: loss(*a) * (math.nan if next(calls) > 5 else 1))
    with pytest.raises(RareboxError, match="finite by step 6"):
        rarebox.train(scenes.base, scenes.shots, out=tmp_path / "m", **tiny)
    state = tensor_file.read_tensors(tmp_path / "m/unfinished/prior proposer.safetensors")
    assert state["step"] == 5 and all(value.isfinite().all() for value in state.values())


@pytest.mark.slow
def test_two_processes_survive_a_killed_rank_and_match_one(tmp_path, scenes, pretrained, good_model):
    (tmp_path / "slowed.py").write_text(
        f"import os\nopen(f'pid{{os.environ[\"RANK\"]}}', 'w').write(str(os.getpid())){SLOWED}"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    options = [f"--{name.replace('_', '-')}={value}" for name, value in pretrained.items() if name != "refiner"]
    command = ["train", scenes.base, scenes.shots, "--out", tmp_path / "m", "--val", scenes.test, *options]
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }

    job = subprocess.Popen([*torchrun, "slowed.py", *command], cwd=tmp_path, env=environment, stderr=subprocess.DEVNULL)
    while job.poll() is None and not (tmp_path / "m/unfinished/prior.safetensors").exists():
        time.sleep(0.02)
    os.kill(int((tmp_path / "pid1").read_text()), signal.SIGKILL)
    assert job.wait(timeout=120) != 0 and not (tmp_path / "m/model.json").exists()

    done = subprocess.run([*torchrun, "-m", "rarebox", *command], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("prior: continuing after step") == 1
    two, one = (rarebox.eval(model, scenes.test)["all"] for model in (tmp_path / "m", good_model))
    assert two["AP50"] == pytest.approx(one["AP50"], abs=4) and two["AP"] > one["AP"]  # by its refiner
    sharded = json.loads((tmp_path / "m/log.jsonl").read_text().splitlines()[-1])["val"]["all"]
    assert sharded == pytest.approx({key: two[key] for key in sharded}, abs=0.5)
