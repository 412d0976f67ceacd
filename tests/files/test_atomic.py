import pytest

from rarebox import RareboxError
from rarebox.files.atomic import atomic_file, remove_drafts, require_writable


def test_only_the_targets_own_leftovers_are_removed(tmp_path):
    killed = [atomic_file(tmp_path / name) for name in ("a.onnx", "b.onnx")]
    drafts = [block.__enter__() for block in killed]
    for draft in drafts:
        draft.touch()
    remove_drafts(tmp_path / "a.onnx")
    assert list(tmp_path.iterdir()) == drafts[1:]


def test_asking_whether_a_path_can_be_written_creates_nothing(tmp_path):
    require_writable(tmp_path / "new" / "deep" / "file")
    assert not list(tmp_path.iterdir())
    (tmp_path / "file").touch()
    with pytest.raises(RareboxError, match="under: cannot be written"):
        require_writable(tmp_path / "file" / "under")
