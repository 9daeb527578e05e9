import errno
from pathlib import Path

import pytest

from photograft.errors import OutputError
from photograft.filesystem import write_bytes


def test_write_bytes_creates_directories_with_default_permissions(tmp_path):
    path = tmp_path / "a" / "b" / "c.bin"
    write_bytes(path, b"data")
    (tmp_path / "ordinary").write_bytes(b"")
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == b"data"
    assert path.stat().st_mode == (tmp_path / "ordinary").stat().st_mode


@pytest.mark.parametrize(
    ("fault", "raised"),
    [(OSError(errno.ENOSPC, "No space left"), OutputError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_failed_write_keeps_the_old_file(tmp_path, monkeypatch, fault, raised):
    def write_half(path, data):
        path.write_text("ne")
        raise fault

    write_bytes(tmp_path / "a", b"old")
    monkeypatch.setattr(Path, "write_bytes", write_half)
    with pytest.raises(raised):
        write_bytes(tmp_path / "a", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
