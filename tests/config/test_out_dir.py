import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from marker import contents, marker_model
from safetensors.numpy import save_file

from rarebox import RareboxError
from rarebox.config.model_card import read_card
from rarebox.config.out_dir import OutDir, is_finished, model_out
from rarebox.files.staging import finish_publishing


def write_result(folder, files, run=1, command="test", **options):
    output = OutDir(Path(folder), command, {"run": run}, **options)
    if not output.is_finished():
        with output.staging() as draft:
            for name, text in files.items():
                (draft / name).parent.mkdir(exist_ok=True)
                (draft / name).write_text(text)


def write_model(out, seed, *, fail=False, **options):
    """Do as `train` does. Return whether it found a checkpoint, or None if it was finished."""
    with model_out(out, {"seed": seed}, **options) as folder:
        if folder is None:
            return None
        assert not is_finished(folder, {"seed": seed})
        was_begun = (marker := folder / "unfinished" / "run.json").exists()
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.write_text(json.dumps({"seed": seed}))
        if fail:
            raise KeyboardInterrupt
        save_file({"weight": np.zeros(99), "crc32": np.array(seed)}, folder / "weights.safetensors")
        card = replace(marker_model().card, run={"seed": seed}, checksums={"weights.safetensors": seed})
        (folder / "model.json").write_text(card.to_json())
        marker.unlink(), marker.parent.rmdir()
    return was_begun


def test_the_folder_itself_stays_as_a_mount_point_or_a_working_directory_must(tmp_path, monkeypatch):
    (tmp_path / "lost+found").mkdir()
    tmp_path.chmod(0o700)
    before = tmp_path.stat()
    monkeypatch.chdir(tmp_path)
    write_result(".", {"a": "1"})
    Path("a").chmod(0o600)
    write_result(".", {"a": "2"}, run=2, overwrite=True)
    assert (tmp_path.stat().st_ino, tmp_path.stat().st_mode) == (before.st_ino, before.st_mode)
    assert sorted(map(str, Path().iterdir())) == [".rarebox", "a", "lost+found"]
    assert (Path("a").read_text(), Path("a").stat().st_mode & 0o777) == ("2", 0o600)


@pytest.mark.parametrize(
    ("change", "options", "words"),
    [
        ({}, {}, "differs in run.*add --overwrite"),
        ({"b": "mine"}, {"overwrite": True}, "b: is not Rarebox's"),
        ({"a": "9"}, {"overwrite": True}, "a: has changed since"),
        ({".rarebox": "[]"}, {"overwrite": True}, "already holds something"),
        ({}, {"overwrite": True, "command": "other"}, "the output of `test`"),
    ],
)
def test_what_is_not_as_rarebox_wrote_it_is_never_replaced(tmp_path, change, options, words):
    write_result(tmp_path, {"a": "1"})
    for name, text in change.items():
        (tmp_path / name).write_text(text)
    before = contents(tmp_path)
    with pytest.raises(RareboxError, match=words):
        write_result(tmp_path, {"a": "2", "b": "2"}, run=2, **options)
    assert contents(tmp_path) == before


def test_a_file_that_is_cut_short_is_not_finished(tmp_path):
    write_result(tmp_path, {"a": "whole"})
    (tmp_path / "a").write_text("wh")
    assert not OutDir(tmp_path, "test", {"run": 1}).is_finished()


def test_a_manifest_or_a_link_cannot_reach_outside_the_folder(tmp_path):
    write_result(tmp_path / "out", {"sub/a": "1"})
    (tmp_path / "out" / "sub").rename(tmp_path / "elsewhere")
    (tmp_path / "out" / "sub").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(RareboxError, match="left as it is"):
        write_result(tmp_path / "out", {"b": "2"}, run=2, overwrite=True)
    assert contents(tmp_path / "elsewhere") == {"a": b"1"}


def test_two_runs_cannot_write_to_one_folder_at_once(tmp_path):
    with OutDir(tmp_path, "test", {"run": 1}).staging(), pytest.raises(RareboxError, match="another process"):
        write_result(tmp_path, {"a": "1"})


def test_an_interrupted_overwrite_leaves_the_old_model_and_continues(tmp_path):
    assert (write_model(tmp_path, 1), write_model(tmp_path, 1)) == (False, None)
    for name in ("log.jsonl", "notes.txt"):
        (tmp_path / name).write_text("earlier")
    with pytest.raises(RareboxError, match="a model that differs in seed"):
        write_model(tmp_path, 2)
    for seed in (3, 2):
        with pytest.raises(KeyboardInterrupt):
            write_model(tmp_path, seed, fail=True, overwrite=True)
        assert write_model(tmp_path, 1) is None
    assert write_model(tmp_path, 2, overwrite=True) is True
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.json", "notes.txt", "weights.safetensors"]
    assert write_model(tmp_path, 2) is None


def test_a_kill_between_two_renames_is_made_good_by_the_next_reader(tmp_path, monkeypatch):
    write_model(tmp_path, 1)

    def killed_at_the_weights(source, target):
        if target == tmp_path / "weights.safetensors":
            raise KeyboardInterrupt
        os.replace(source, target)  # noqa: PTH105

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", killed_at_the_weights)
        write_model(tmp_path, 2, overwrite=True)
    finish_publishing(tmp_path)
    assert read_card(tmp_path).run == {"seed": 2} and write_model(tmp_path, 2) is None


def test_an_unfinished_run_can_be_overwritten_and_other_files_cannot(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        write_model(tmp_path / "model", 1, fail=True)
    assert write_model(tmp_path / "model", 2, overwrite=True) is False
    assert sorted(contents(tmp_path / "model")) == ["model.json", "weights.safetensors"]
    with pytest.raises(RareboxError, match="already holds something"):
        write_model(tmp_path, 2, overwrite=True)


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-9])])
def test_a_model_whose_weights_are_damaged_is_made_again(tmp_path, damage):
    write_model(tmp_path, 1)
    before = contents(tmp_path)
    damage(tmp_path / "weights.safetensors")
    assert write_model(tmp_path, 1) is False and contents(tmp_path) == before
