import sys
from fractions import Fraction

import av
import numpy as np
import pytest
from marker import counting_model, marker_model, picture, records, saved
from PIL import ImageOps

import rarebox
from rarebox import RareboxError
from rarebox.data.video import Video


def moving(count, size=(200, 100)):
    return [picture(size, (20 + 2 * n, 30, 60 + 2 * n, 80)) for n in range(count)]


def film(path, images, *, milliseconds=None, codec="libx264", colours="yuv420p", turn=None, sound=0, options=None):
    path.parent.mkdir(exist_ok=True)
    with av.open(str(path), "w", options=options or {}) as container:
        stream = container.add_stream(codec, 25, width=images[0].width, height=images[0].height, pix_fmt=colours)
        if milliseconds:
            stream.codec_context.time_base = Fraction(1, 1000)
        if turn:
            if not hasattr(stream, "set_display_rotation"):
                pytest.skip("this PyAV cannot write a rotation")
            stream.set_display_rotation(turn[0], hflip=turn[1])
        if sound:
            audio, silence = container.add_stream("aac", 8000), np.zeros((1, 8000 * sound), np.float32)
            samples = av.AudioFrame.from_ndarray(silence, "fltp", "mono")
            samples.sample_rate, samples.pts = 8000, 0
            container.mux([*audio.encode(samples), *audio.encode(None)])
        for number, image in enumerate(images):
            frame = av.VideoFrame.from_image(image)
            frame.pts, frame.time_base = milliseconds[number] if milliseconds else 40 * number, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def played(path):
    with av.open(str(path)) as container:
        return list(container.decode(video=0))


def assert_moving(found, count):
    assert [record["frame"] for record in found] == list(range(count))
    np.testing.assert_allclose([r["bbox"] for r in found], [[20 + 2 * n, 30, 40, 50] for n in range(count)], atol=2)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {}),
        ("12:30 é.MOV", {"colours": "yuv420p10le"}),
        ("a.mkv", {"sound": 2}),
        ("a.avi", {"codec": "mpeg4"}),
        ("a.avi", {}),
        ("a.webm", {"codec": "libvpx-vp9"}),
        ("a.mts", {}),
    ],
)
def test_a_video_gives_boxes_by_frame_and_a_drawn_video(tmp_path, name, options):
    result = rarebox.predict(marker_model(), film(tmp_path / name, moving(8), **options), out=tmp_path / "out")
    assert (result.images, result.frames, result.failures) == (0, 8, [])
    found = records(tmp_path / "out")
    assert_moving(found, 8)
    assert {record["file_name"] for record in found} == {name}
    (drawn,) = (tmp_path / "out" / "drawn").iterdir()
    frames = played(drawn)
    assert [frame.time for frame in frames] == pytest.approx([record["time"] for record in found])
    if name != "a.avi" or options:  # AVI has no times for reordered frames
        assert [record["time"] for record in found] == pytest.approx([n / 25 for n in range(8)])
    pixels = frames[7].to_ndarray(format="rgb24").astype(int)
    np.testing.assert_allclose(pixels[55, [54, 150]], [[255, 0, 0], [128, 128, 128]], atol=12)
    assert pixels[55, 32:37, 2].max() > 120  # the outline, in the first class's blue


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_phone_video_is_seen_upright(tmp_path, degrees, mirrored):
    # A player turns the stored frames anticlockwise and then mirrors them.
    stored = [(ImageOps.mirror(image) if mirrored else image).rotate(-degrees, expand=True) for image in moving(2)]
    rarebox.predict(marker_model(), film(tmp_path / "a.mp4", stored, turn=(degrees, mirrored)), out=tmp_path / "out")
    assert_moving(records(tmp_path / "out"), 2)
    assert {(f.width, f.height, f.rotation) for f in played(tmp_path / "out" / "drawn" / "a.mp4")} == {(200, 100, 0)}


def test_odd_sizes_and_a_variable_frame_rate_are_kept(tmp_path):
    times = [0, 10, 50, 500, 533, 2000]
    source = film(tmp_path / "a.mkv", moving(6, (199, 101)), milliseconds=times, colours="yuv444p")
    assert not rarebox.predict(marker_model(), source, out=tmp_path / "out").failures
    assert_moving(records(tmp_path / "out"), 6)
    assert [round(1000 * record["time"]) for record in records(tmp_path / "out")] == times
    frames = played(tmp_path / "out" / "drawn" / "a.mp4")
    assert [(round(1000 * f.time), f.width, f.height) for f in frames] == [(time, 200, 102) for time in times]


def test_joined_recordings_go_on_in_time_and_may_change_size(tmp_path):
    parts = film(tmp_path / "a.mts", moving(4)), film(tmp_path / "b.mts", moving(4, (120, 90)))
    (tmp_path / "both.mts").write_bytes(b"".join(part.read_bytes() for part in parts))
    rarebox.predict(marker_model(), tmp_path / "both.mts", out=tmp_path / "out")
    assert [record["time"] for record in records(tmp_path / "out")] == pytest.approx([n / 25 for n in range(8)])
    assert len(played(tmp_path / "out" / "drawn" / "both.mp4")) == 8


def test_videos_mix_with_images_and_every_frame_has_its_own_id(tmp_path):
    saved(tmp_path / "in" / "a.png")
    film(tmp_path / "in" / "deep" / "a.mp4", moving(2))
    other = film(tmp_path / "only" / "a.mp4", moving(3)).parent
    result = rarebox.predict(marker_model(), tmp_path / "in", other, out=tmp_path / "out", format="yolo")
    assert (result.images, result.frames) == (1, 5)
    assert [(r["image_id"], r["file_name"], r.get("frame")) for r in records(tmp_path / "out")] == [
        (1, "a.png", None),
        *((2 + n, "deep/a.mp4", n) for n in range(2)),
        *((4 + n, "a.mp4", n) for n in range(3)),
    ]
    assert len(list((tmp_path / "out" / "drawn").iterdir())) == 3
    with pytest.raises(RareboxError, match="--format labels images"):
        rarebox.predict(marker_model(), other, out=tmp_path / "labels", format="yolo")


@pytest.mark.parametrize(("name", "options"), [("a.mkv", {}), ("a.mp4", {"movflags": "faststart"})])
def test_a_video_that_is_cut_short_gives_what_it_has_and_is_named(tmp_path, name, options):
    source = film(tmp_path / name, moving(40), codec="mjpeg", colours="yuvj420p", options=options)
    source.write_bytes(source.read_bytes()[: source.stat().st_size * 2 // 3])
    result = rarebox.predict(marker_model(), source, out=tmp_path / "out")
    assert 0 < result.frames < 40 and len(played(tmp_path / "out" / "drawn" / "a.mp4")) == result.frames
    assert result.failures == [f"{source}: is damaged or cut short. {result.frames} of its frames could be read."]


def test_files_that_are_no_videos_are_named_and_the_rest_go_on(tmp_path, capfd):
    good = film(tmp_path / "in" / "good.mp4", moving(2))
    bad = {"empty.mp4": b"", "no-index.mp4": good.read_bytes()[:500], "text.mkv": b"hello"}
    bad["playlist.mp4"] = b"ffconcat version 1.0\nfile good.mp4\n"
    for name, content in bad.items():
        (tmp_path / "in" / name).write_bytes(content)
    result = rarebox.predict(marker_model(), tmp_path / "in", out=tmp_path / "out")
    assert result.frames == 2 and [path.name for path in (tmp_path / "out" / "drawn").iterdir()] == ["good.mp4"]
    assert all(name in failure for name, failure in zip(sorted(bad), result.failures, strict=True))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_random_damage_never_gives_a_traceback(tmp_path, name):
    whole, image = np.fromfile(film(tmp_path / name, moving(5)), np.uint8), saved(tmp_path / "a.png")
    for seed in range(15):
        generator, damaged = np.random.default_rng(seed), whole.copy()
        damaged[generator.integers(0, len(whole), 12)] = generator.integers(0, 256, 12)
        damaged.tofile(tmp_path / name)
        result = rarebox.predict(marker_model(), image, tmp_path / name, out=tmp_path / str(seed))
        assert result.frames or result.failures


def test_a_long_video_is_never_held_in_memory(tmp_path):
    source, (model, alive) = film(tmp_path / "a.mp4", [picture((202, 104))] * 100), counting_model((202, 104), 70)
    assert rarebox.predict(model, source, out=tmp_path / "out").frames == 100
    assert 0 < alive[0] < 40


def test_a_missing_extra_is_one_line(tmp_path, monkeypatch):
    (tmp_path / "a.mp4").touch()
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(RareboxError, match=r"a\.mp4: a video needs the package av: pip install 'rarebox\[video\]'$"):
        rarebox.predict(marker_model(), tmp_path / "a.mp4", out=tmp_path / "out")


def test_frames_have_rows_in_the_tables_and_a_finished_video_is_not_searched_again(tmp_path):
    film(tmp_path / "in" / "v.mp4", moving(2))
    rarebox.predict(marker_model(), tmp_path / "in", out=tmp_path / "out", format="csv")
    saved(tmp_path / "in" / "a.png")
    model, second_call = counting_model((200, 100), 1)
    result = rarebox.predict(model, tmp_path / "in", out=tmp_path / "out", format="csv")
    rows = (tmp_path / "out" / "counts.csv").read_text("utf-8-sig").splitlines()
    assert rows == ["file_name,frame,time,red,blue", "a.png,,,1,0", "v.mp4,0,0.0,1,0", "v.mp4,1,0.04,1,0"]
    assert result.counts["v.mp4", 1] == {"red": 1, "blue": 0} and not second_call
    assert len((tmp_path / "out" / "detections.csv").read_text().splitlines()) == 4


def test_hd_colours_are_decoded_by_bt709_and_a_title_need_not_be_utf8(tmp_path):
    with av.open(str(path := tmp_path / "a.mkv"), "w") as container:
        container.metadata["title"] = "TITLE"
        stream = container.add_stream("libx264", 25, width=64, height=64, pix_fmt="yuv444p")
        stream.codec_context.colorspace = 1
        green = np.array([173, 42, 26], np.uint8)[:, None, None].repeat(64, 1).repeat(64, 2)  # as BT.709 has it
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(green, "yuv444p")), *stream.encode(None)])
    path.write_bytes(path.read_bytes().replace(b"TITLE", b"T\xe9\xffLE"))
    with Video(path) as video:
        (frame,) = video.frames()
    assert frame.image.getpixel((9, 9)) == pytest.approx((0, 255, 0), abs=4)
