import rarebox
from rarebox.files.cache_dir import trim


def test_unpacked_images_are_counted_and_cleared_but_not_evicted(tmp_path, monkeypatch):
    monkeypatch.setenv("RAREBOX_CACHE", str(tmp_path))
    (tmp_path / "labelme").mkdir()
    for name in ("a.rarebox-features", f"labelme/{'0' * 32}.png", f"labelme/{'f' * 32}.jpg", "labelme/mine.jpg"):
        (tmp_path / name).write_text("12345")
    assert (rarebox.cache().entries, rarebox.cache().bytes) == (3, 15)
    assert trim(0) == 0 and rarebox.cache().entries == 2
    assert rarebox.cache(clear=True).bytes == 0
    assert [path.name for path in tmp_path.rglob("*.*")] == ["mine.jpg"]
