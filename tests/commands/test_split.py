import pytest
from data.builders import BOX, coco_with_images, put, read, run, voc_pair

import rarebox
from rarebox.data.loading.load import load_dataset


@pytest.fixture
def data(tmp_path):
    def objects(n):
        owls = [("Owl", (0, 0, 9 + i, 9)) for i in range(n % 3 if n < 18 else 0)]
        return [("cat", BOX)] * (n % 2) + owls + [("hen", BOX)] * (n >= 16)

    return coco_with_images(tmp_path / "data" / "all.json", {f"{n}.jpg": objects(n) for n in range(24)})


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("seed", range(3))
def test_task_has_exactly_k_shots_and_shares_no_test_image(data, tmp_path, seed):
    task = rarebox.split(data, novel=["owl", "hen"], shots=3, out=tmp_path / "task", seed=seed)
    assert sorted(files(tmp_path / "task")) == [".rarebox", "base.json", f"shots-3-seed{seed}.json", "test.json"]
    whole = {f"../data/{name}": objects for name, objects in read(data).items()}
    base, shots, test = read(task.base), read(task.shots), read(task.test)
    assert load_dataset(task.shots).box_counts() == {"hen": 3, "Owl": 3}
    assert load_dataset(task.test).classes == ("cat", "hen", "Owl") and 5 <= len(test) <= 7
    assert test.keys().isdisjoint({*base, *shots}) and test.items() <= whole.items()
    assert {name for name in base if base[name]} == {name for name in whole if ("cat", BOX) in whole[name]} - set(test)
    assert all(objects == [("cat", BOX)] or not whole[name] for name, objects in base.items())
    for name, objects in shots.items():  # no half-labelled class, since whole images suffice
        assert objects == [pair for pair in whole[name] if pair[0] in dict(objects)]


def test_only_the_shots_depend_on_the_seed(data, tmp_path):
    for out, seed in (("one", 0), ("one", 0), ("one", 1), ("two", 1), ("two", 0)):
        assert run("split", data, "--novel", "Owl", "hen", "--shots", 2, "--seed", seed, "--out", tmp_path / out) == 0
    one = files(tmp_path / "one")
    assert one == files(tmp_path / "two")
    assert one["shots-2-seed0.json"] != one["shots-2-seed1.json"]


def test_held_out_parts_are_the_test_set(tmp_path):
    crowded = [("owl", (0, 0, side, side)) for side in (5, 6, 7)]
    for name in ("train/a", "train/leak", "valid/b", "test/c"):
        voc_pair(tmp_path / "data" / f"{name}.jpg", [("cat", BOX), *crowded])
    put(tmp_path / "data/train/leak.jpg", (tmp_path / "data/test/c.jpg").read_bytes())
    task = rarebox.split(tmp_path / "data", novel="owl", shots=2, out=tmp_path / "task")
    assert list(read(task.test)) == ["../data/valid/b.jpg", "../data/test/c.jpg"]
    assert read([task.base, task.shots]) == {"../data/train/a.jpg": [("cat", BOX), *crowded[:2]]}


@pytest.mark.parametrize(
    ("novel", "shots", "message"),
    [(["yak"], 1, "'yak' has no box.*cat, hen, Owl"), (["hen"], 9, "too few for 9 shots"), (["hen"], 0, "1 or more")],
)
def test_impossible_task_leaves_nothing(data, tmp_path, novel, shots, message):
    with pytest.raises(rarebox.RareboxError, match=message):
        rarebox.split(data, novel=novel, shots=shots, out=tmp_path / "task")
    assert list(tmp_path.iterdir()) == [data.parent]


def test_folder_that_holds_anything_else_is_refused(data, tmp_path):
    rarebox.split(data, novel=["hen"], shots=1, out=tmp_path / "task")
    for out, message in ((tmp_path / "task", "differs in novel"), (data.parent, "already holds")):
        before = files(out)
        with pytest.raises(rarebox.RareboxError, match=message):
            rarebox.split(data, novel=["cat"], shots=2, out=out)
        assert files(out) == before


def test_overwrite_replaces_the_task_with_all_its_shot_files_and_nothing_else(data, tmp_path):
    for seed in range(2):
        rarebox.split(data, novel=["hen"], shots=1, seed=seed, out=tmp_path / "task")
    (tmp_path / "task" / "shots-mine.json").write_text("{}")
    assert run("split", data, "--novel", "cat", "--shots", 2, "--out", tmp_path / "task", "--overwrite") == 0
    rarebox.split(data, novel=["cat"], shots=2, out=tmp_path / "fresh")
    assert files(tmp_path / "task") == files(tmp_path / "fresh") | {"shots-mine.json": b"{}"}
