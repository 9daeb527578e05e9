"""Digests of input files, by which resumed training and generation runs detect changed inputs.

Checkpoints and journals store these digests, so their values must not change. This module imports no torch.
"""

import hashlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

CONFIG_FILENAME, WEIGHTS_FILENAME = "config.json", "model.safetensors"
RESTART_ADVICE = (
    "repeat the first command on the same files, choose another directory, or pass `overwrite` to restart"
)
_DIGEST_LENGTH = 16
_SAMPLED_BYTES = 1 << 16
_COMPRESSED_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".heic", ".heif", ".avif")


@dataclass(frozen=True)
class HashedFile:
    """A file with the digest of its content. `name` is relative, so moving the inputs changes nothing."""

    path: Path
    name: str
    digest: str

    @classmethod
    def from_path(cls, path: Path, directory: Path) -> Self:
        return cls(path, path.relative_to(directory).as_posix(), _hash_content(path))


def compute_model_digest(directory: Path) -> str:
    return "".join(_hash_content(directory / name) for name in (CONFIG_FILENAME, WEIGHTS_FILENAME))


def compute_fingerprints(role: str, directory: Path, paths: Iterable[Path]) -> dict[str, str]:
    """Return a digest for each file, keyed by `role` and its path relative to `directory`.

    The size and both ends identify a compressed image. Other files can change in the middle alone, so the
    digest of their whole content is appended; older checkpoints lack it.
    """
    digests = {}
    for path in paths:
        name = os.fsencode(path.relative_to(directory).as_posix()).decode(errors="replace")
        is_compressed = path.suffix.lower() in _COMPRESSED_SUFFIXES
        digests[f"{role}/{name}"] = _hash_ends(path) + ("" if is_compressed else _hash_content(path))
    return digests


def describe_first_change(stored: Mapping[str, str], current: Mapping[str, str]) -> str | None:
    """Describe the first difference between two digest maps. A stored digest may lack the appended part."""
    for name in sorted(stored.keys() | current.keys()):
        if name not in stored or name not in current:
            return f"{name} was {'added' if name in current else 'removed'}"
        if not (current[name].startswith(stored[name]) and bool(current[name]) == bool(stored[name])):
            return f"{name} was changed"
    return None


def _hash_content(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:_DIGEST_LENGTH]
    except OSError:
        return ""  # the code that later reads the file reports the error


def _hash_ends(path: Path) -> str:
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            sample = file.read(_SAMPLED_BYTES)
            file.seek(max(0, size - _SAMPLED_BYTES))
            sample += file.read() + str(size).encode()
    except OSError:
        sample = b""  # the code that later reads the file reports the error
    return hashlib.sha256(sample).hexdigest()[:_DIGEST_LENGTH]
