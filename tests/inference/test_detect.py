import io
import json
import multiprocessing
import pickle
import re
import sys
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from marker import marker_model, picture, saved
from PIL import ExifTags, Image, ImageSequence

import rarebox
from rarebox import RareboxError
from rarebox.inference.predictor import Model
from rarebox.progress import DetectionLimitWarning

BOX = [20, 30, 60, 80]


def boxes(results):
    return [found.boxes.round().tolist() for found in results]


def test_every_kind_of_picture_gives_the_same_box(tmp_path):
    path, array = saved(tmp_path / "a.png"), np.array(picture())
    kinds = [path, str(path), picture(), picture().convert("P"), picture().convert("RGBA"), picture().convert("CMYK")]
    kinds += [array, array / 255, array.astype(np.uint16) * 257, np.asfortranarray(array)]
    kinds += [path.read_bytes(), bytearray(path.read_bytes()), io.BytesIO(path.read_bytes())]
    model = marker_model()
    assert boxes(model.detect(kinds)) == [[BOX]] * len(kinds)
    for kind in kinds:
        assert boxes(model.detect(kind)) == boxes(model.stream(kind)) == [[BOX]]
    assert boxes(model.detect(np.stack([array] * 3))) == [[BOX]] * 3
    assert model.detect([]) == []


def test_boxes_are_on_the_upright_image_at_its_own_size(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    stored = picture((800, 400), (80, 120, 240, 320)).transpose(Image.Transpose.ROTATE_90)
    path = saved(tmp_path / "phone.jpg", stored, exif=exif, quality=98, subsampling=0)
    with Image.open(path) as lazy:
        assert boxes(marker_model().detect([path, lazy, lazy])) == [[[80, 120, 240, 320]]] * 3


def test_pictures_that_share_a_buffer_are_each_seen():
    frames, file = [picture(red=(x, 0, x + 10, 10)) for x in range(0, 100, 10)], io.BytesIO()
    frames[0].save(file, "TIFF", save_all=True, append_images=frames[1:])
    buffer = np.zeros((100, 200, 3), np.uint8)

    def camera():
        for frame in frames:
            buffer[:] = frame
            yield buffer

    for source in (camera(), ImageSequence.Iterator(Image.open(file))):
        assert boxes(marker_model().detect(source)) == [[[x, 0, x + 10, 10]] for x in range(0, 100, 10)]


def test_batches_keep_the_order_among_sizes_and_failures(tmp_path):
    images = [
        picture(red=(1, 1, 9, 9)),
        picture(red=(2, 2, 9, 9)),
        tmp_path / "gone.png",
        picture((100, 200)),
        picture(),
    ]
    first, second, error, tall, last = marker_model(batch_size=4).stream_with_errors(images)
    assert "gone.png" in str(error)
    assert boxes(one[0] for one in (first, second, tall, last)) == [[[1, 1, 9, 9]], [[2, 2, 9, 9]], [BOX], [BOX]]


@pytest.mark.filterwarnings("ignore:.*limit of 2 boxes")
def test_min_score_replaces_the_thresholds():
    image, model = picture(blue=(100, 10, 150, 50)), marker_model()
    labels = [model.detect(image, min_score=score)[0].labels for score in (None, 0, 0.4, 0.95)]
    assert labels == [("red",), ("red", "blue"), ("red", "blue"), ()]


@pytest.mark.parametrize(
    ("images", "options", "words"),
    [
        (None, {}, "NoneType is no kind of image"),
        (b"\x89PNG", {}, "not an image in a known format"),
        (io.StringIO("text"), {}, "a binary file"),
        ({"image": picture()}, {}, "dict is no kind of image"),
        ([[picture()]], {}, "list is no kind of image"),
        (picture(), {"min_score": "high"}, "'high', but must be a number"),
        (picture(), {"min_score": True}, "must be a number"),
        (picture(), {"min_score": {"green": 0.5}}, "no class is named 'green'"),
        (picture(), {"min_score": {"red": None}}, "of red is None"),
        (picture(), {"tile": 64.5}, "whole number"),
        (picture(), {"tile": "64"}, "whole number"),
        (picture(), {"bgr": "no"}, "True or False"),
        (np.zeros((3, 20, 20)), {}, r"shape \(3, 20, 20\)"),
        ("nowhere.jpg", {}, "nowhere.jpg"),
        (picture(), {"min_score": 50}, "between 0 and 1"),
        (picture(), {"min_score": float("nan")}, "between 0 and 1"),
        (picture(), {"tile": 8}, "at least 32"),
    ],
)
def test_bad_input_is_explained(images, options, words):
    with pytest.raises(RareboxError, match=words):
        marker_model().detect(images, **options)


def test_tiles_find_what_the_whole_view_cannot_see():
    large = picture((2000, 2000), (1210, 730, 1213, 733))
    assert boxes(marker_model().detect(large)) == boxes(marker_model(tile=0).detect(large)) == [[]]
    assert boxes(marker_model().detect(large, tile=200)) == [[[1210, 730, 1213, 733]]]
    assert boxes(marker_model(tile=200).detect(large)) == [[[1210, 730, 1213, 733]]]
    assert boxes(marker_model(tile=200).detect(large, tile=0)) == [[]]


def test_a_stream_reads_only_a_little_ahead():
    given = []

    def endless():
        while True:
            given.append(1)
            yield picture()

    for done, _ in zip(range(60), marker_model().stream(endless()), strict=False):
        assert len(given) - done < 20


@pytest.mark.parametrize("tile", [None, 400])
def test_a_real_model_keeps_its_boxes_inside_any_image(tiny_model, tile):
    sizes = [(1, 1), (3000, 1), (2, 2500), (33, 47)]
    images = [Image.new(mode, size, 90) for mode, size in zip(("L", "I;16", "RGB", "1"), sizes, strict=True)]
    for found, size in zip(rarebox.load(tiny_model).detect(images, min_score=0, tile=tile), sizes, strict=True):
        assert (found.boxes >= 0).all() and (found.boxes <= np.tile(size, 2)).all()
        assert found.draw().size == size


@pytest.mark.filterwarnings("ignore:.*reaches the limit")
def test_thresholds_by_class_leave_the_other_classes_their_own():
    image, model = picture(blue=(100, 10, 150, 50)), marker_model()
    assert model.detect(image, min_score={"Blue": 0.3, "red": 0.95})[0].counts == {"red": 0, "blue": 1}
    assert model.detect(image, min_score={"red": 0.2})[0].counts == {"red": 1, "blue": 0}


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_bgr_turns_arrays_and_leaves_files_alone(tmp_path, mode):
    frame = np.array(picture().convert(mode))
    frame[..., :3] = frame[..., 2::-1].copy()
    found = marker_model().detect([frame, saved(tmp_path / "a.png")], bgr=True, min_score=0)
    assert [one.labels for one in found] == [("red",), ("red",)]
    assert marker_model().detect(frame, min_score=0)[0].labels == ("blue",)


def test_batches_form_across_shapes_and_tiles_with_the_results_in_order():
    sizes, plain = [], marker_model()
    model = Model(plain.card, lambda batch: sizes.append(len(batch)) or plain.network(batch), batch_size=4)
    images = [picture([(200, 100), (100, 200)][n % 2], (n, 5, n + 9, 20)) for n in range(16)]
    assert boxes(model.detect(images)) == boxes(plain.detect(images)) and sizes == [4] * 4
    sizes.clear()
    assert boxes(model.detect(images, tile=100)) == boxes(plain.detect(images, tile=100)) and sizes == [4] * 16


def test_a_lone_shape_holds_up_a_batched_stream_only_for_a_while():
    given = []

    def endless():
        while True:
            given.append(1)
            yield picture((100, 200) if len(given) == 1 else (200, 100))

    assert len(next(marker_model(batch_size=4).stream(endless()))) == 1 and len(given) < 40


def test_full_slots_are_loud_only_when_the_weakest_box_would_be_reported(caplog):
    both, model = picture(blue=(100, 10, 150, 50)), marker_model()
    with warnings.catch_warnings(action="error"):
        for image, score in ((both, None), (both, 0), (picture(), 0.3)):
            assert not model.detect(image, min_score=score)[0].is_capped
    with pytest.warns(DetectionLimitWarning, match="limit of 2 boxes") as caught:
        assert [found.is_capped for found in model.detect([both, picture(), both], min_score=0.3)] == [1, 0, 1]
    assert len(caught) == 1 and "counts too low" in caplog.text


def test_untiled_classes_come_from_the_whole_image_unless_the_caller_asks_for_tiles():
    plain = marker_model(tile=200)
    model = Model(replace(plain.card, untiled=["red"]), plain.network)
    tiny, small = (picture((2000, 2000), (1210, 730, 1210 + side, 730 + side)) for side in (3, 40))
    assert boxes(model.detect(tiny)) == [[]] and len(model.detect(tiny, tile=200)[0]) == 1
    assert model.detect(small)[0].scores.tolist() == [0.9]


def test_a_model_reaches_spawned_workers_without_its_network():
    model = Model(marker_model().card, lambda batch: None)
    model.reopen = marker_model
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert [boxes(found) for found in pool.map(model.detect, [picture()] * 2)] == [[[BOX]]] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_forked_worker_detects_after_its_parent_has_used_threads(tiny_model):
    import torch

    model, threads = rarebox.load(tiny_model), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        (here,) = model.detect(picture(), min_score=0)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            (there,) = pool.apply_async(model.detect, [picture()], {"min_score": 0}).get(timeout=120)
    finally:
        torch.set_num_threads(threads)
    assert there.scores[0] == pytest.approx(here.scores[0], abs=0.01)


def test_a_model_that_was_replaced_on_disk_is_not_taken_for_the_one_that_was_sent():
    model = Model(replace(marker_model().card, checksums={"weights.safetensors": 1}), None)
    model.reopen = partial(marker_model)
    with pytest.raises(RareboxError, match="replaced on disk"):
        pickle.loads(pickle.dumps(model)).detect(picture())


def test_the_web_endpoint_of_the_docs(tmp_path, monkeypatch):
    from starlette.testclient import TestClient

    page = (Path(__file__).parents[2] / "docs" / "predict.md").read_text()
    (example,) = [code for code in re.findall(r"```python\n(.*?)```", page, re.S) if "Starlette" in code]
    monkeypatch.setitem(vars(rarebox), "load", lambda path: marker_model())
    exec(example, names := {})
    client = TestClient(names["app"])
    answer = client.post("/detect", content=saved(tmp_path / "a.png").read_bytes()).json()
    assert answer["counts"] == {"red": 1, "blue": 0} and np.round(answer["boxes"][0]["box"]).tolist() == BOX
    refused = client.post("/detect", content=b"no image")
    assert refused.status_code == 400 and "not an image" in json.dumps(refused.json())
