"""Atomic and durable file writes."""

import errno
import os
import secrets
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from photograft.errors import OutputError

_TEMPORARY_PREFIX = ".photograft-"


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` to an `OutputError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"Cannot write {path} ({error.strerror or error}); choose a writable location with free space."
        ) from error


def write_bytes(path: str | Path, data: bytes, *, durable: bool = False) -> None:
    """Write `data` to a hidden file and rename it to `path`, creating missing directories.

    With `durable`, the content and the rename are on disk on return, so they survive a power failure.
    """
    path = Path(path)
    with _create_temporary_path(path) as temporary_path:
        temporary_path.write_bytes(data)
        if durable:
            _sync_path(temporary_path, os.O_RDWR)
        temporary_path.replace(path)
        if durable:
            sync_directory(path.parent)


def sync_directory(directory: Path) -> None:
    """Flush the entries of `directory` to disk. Windows cannot open a directory, and has no equivalent."""
    if os.name == "posix":
        _sync_path(directory, os.O_RDONLY)


def _sync_path(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems have no fsync
            raise
    finally:
        os.close(descriptor)


def prepare_output_file(path: Path) -> None:
    """Fail early if `path`, outside any locked directory, is unwritable; remove its stale temporary files."""
    remove_temporary_files(path.parent, target=path)
    with _create_temporary_path(path) as temporary_path:
        temporary_path.touch()
        temporary_path.unlink()


def remove_temporary_files(directory: Path, target: Path | None = None) -> None:
    """Delete the temporary files that a killed `write_bytes` left directly in `directory`.

    With `target`, delete only those of that file. Without it, the caller must hold the directory's lock.
    """
    with wrap_write_errors(target or directory):
        prefix = _TEMPORARY_PREFIX if target is None else _get_temporary_prefix(target)
        for path in directory.glob(f"{prefix}*.tmp"):
            path.unlink(missing_ok=True)


@contextmanager
def _create_temporary_path(path: Path) -> Iterator[Path]:
    temporary_path = path.parent / f"{_get_temporary_prefix(path)}{secrets.token_hex(8)}.tmp"
    with wrap_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
        except BaseException:
            with suppress(OSError):
                temporary_path.unlink()
            raise


def _get_temporary_prefix(path: Path) -> str:
    return f"{_TEMPORARY_PREFIX}{zlib.crc32(os.fsencode(path.name)):08x}-"
