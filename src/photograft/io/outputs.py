"""Output paths, manifests and locks: a run never overwrites its inputs, foreign files or another run."""

import hashlib
import json
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np

from photograft.distributed import (
    get_rank,
    is_main_process,
    require_equal_across_ranks,
    synchronize_ranks,
    wait_at_barrier,
)
from photograft.errors import ProcessError, UsageError
from photograft.filesystem import prepare_output_file, remove_temporary_files, wrap_write_errors, write_bytes
from photograft.image.codecs import WRITABLE_SUFFIXES, encode_image
from photograft.image.color import WHITE, Background

_UNWRITABLE_IMAGE_SUFFIXES = (".heic", ".heif", ".avif", ".gif", ".bmp", ".jxl")
MANIFEST_NAME = ".photograft-ledger"
LOCK_NAME = ".photograft-lock"


@dataclass(frozen=True)
class OutputPaths:
    """`output_path` is a directory, unless the run has a single input and the path has an image suffix."""

    output_path: Path
    mask_directory: Path | None
    is_single: bool

    def __post_init__(self) -> None:
        if self.is_file and not self.is_single:
            raise UsageError(
                f"{self.output_path} names one file, but there are several results; give a directory."
            )
        if self.is_file and self.output_path.suffix.lower() not in WRITABLE_SUFFIXES:
            raise UsageError(f"Cannot write {self.output_path}; end the name in .png, .jpg, .webp or .tiff.")

    @property
    def is_file(self) -> bool:
        return (
            self.output_path.suffix.lower() in (*WRITABLE_SUFFIXES, *_UNWRITABLE_IMAGE_SUFFIXES)
            and not self.output_path.is_dir()
        )

    @property
    def directories(self) -> list[Path]:
        return [
            directory
            for directory in (None if self.is_file else self.output_path, self.mask_directory)
            if directory
        ]

    def get_image_path(self, name: str, tag: str = "") -> Path:
        return (
            self.output_path.with_stem(self.output_path.stem + tag)
            if self.is_file
            else self.output_path / f"{name}{tag}.png"
        )

    def get_mask_path(self, name: str, tag: str = "") -> Path | None:
        return self.mask_directory and self.mask_directory / f"{name}{tag}.png"

    def list_paths(self, name: str, tag: str = "") -> list[Path]:
        return [path for path in (self.get_image_path(name, tag), self.get_mask_path(name, tag)) if path]


class OutputManifest:
    """The files that photograft wrote to a directory: append-only JSON lines of `[name, content hash]`.

    Appending is not atomic on a network file system, so every rank but 0 writes a shard of its own.
    """

    def __init__(self, directory: Path) -> None:
        self._path = directory / (MANIFEST_NAME if is_main_process() else f"{MANIFEST_NAME}-{get_rank()}")
        self._lock = threading.Lock()
        self._hashes: dict[str, set[str]] = {}
        with suppress(OSError):
            for line in b"\n".join(map(Path.read_bytes, directory.glob(f"{MANIFEST_NAME}*"))).splitlines():
                with suppress(ValueError, TypeError):  # a killed process or a full disk can truncate a line
                    name, digest = json.loads(line)
                    self._hashes.setdefault(name, set()).add(digest)

    def has_file(self, name: str) -> bool:
        """Return whether the file `name`, a relative POSIX path, is unmodified since photograft wrote it."""
        try:
            return (
                name in self._hashes
                and _hash_content((self._path.parent / name).read_bytes()) in self._hashes[name]
            )
        except OSError:
            return False

    def record_file(self, name: str, data: bytes) -> None:
        """Record `data` as the content of `name`. Call it before writing, so that a kill misses no file."""
        digest = _hash_content(data)
        with self._lock:
            digests = self._hashes.setdefault(name, set())
            if digest not in digests:
                with wrap_write_errors(self._path.parent / name), self._path.open("ab") as file:
                    file.write(
                        b"\n" + json.dumps([name, digest]).encode()
                    )  # the newline ends a truncated line
                digests.add(digest)

    def merge_shards(self) -> None:
        """Append the other ranks' shards. Call it on rank 0 while no other rank writes."""
        for shard in self._path.parent.glob(f"{MANIFEST_NAME}-*"):
            with wrap_write_errors(self._path.parent):
                with self._path.open("ab") as file:
                    file.write(shard.read_bytes())
                shard.unlink()


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create and exclusively lock `directory`. The OS releases the lock if the process dies."""
    from filelock import FileLock, Timeout  # a single file needs no lock

    if os.path.isfile(directory):  # noqa: PTH113 - Path.is_file raises where the parent is unreadable
        raise UsageError(f"{directory} is a file, and this run writes a directory; choose another name.")
    lock = FileLock(directory / LOCK_NAME, timeout=0, thread_local=False)
    with wrap_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise UsageError(
                f"Another run is writing to {directory}; wait for it to end, or choose another directory."
            ) from None
    try:
        remove_temporary_files(directory)
        yield
    finally:
        lock.release()


class OutputWriter:
    """Writes one run's files, thread-safely. Entering validates all destinations and locks `directories`.

    `planned` pairs each source with a destination, and `protected` holds every input. `directories` is empty
    for a run that names a single output file, which may then be replaced.

    Under `torchrun`, every rank enters with the whole plan and writes its shard. Rank 0 validates and locks,
    and all ranks exit together.
    """

    def __init__(
        self,
        planned: Sequence[tuple[Path, Path]],
        directories: Sequence[Path],
        protected: Iterable[Path],
        overwrite: bool = False,
    ) -> None:
        self._planned = planned
        self._directories = {directory.resolve(): directory for directory in directories}
        self._protected = {*protected, *(source for source, _ in planned)}
        self._overwrite = overwrite
        self._manifests: dict[Path, OutputManifest] = {}
        # Cached, since many files share a parent directory.
        self._resolve_path = cache(Path.resolve)
        self._get_manifests = cache(self._find_manifests)

    def __enter__(self) -> Self:
        self._session = self._open_session()
        self._session.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._session.__exit__(*exception)

    def write_bytes(self, path: Path, data: bytes) -> None:
        for manifest, name in self._get_manifest_entries(path):
            manifest.record_file(name, data)
        write_bytes(path, data)

    def write_image(self, path: Path, pixels: np.ndarray, background: Background = WHITE) -> None:
        self.write_bytes(path, encode_image(pixels, path.suffix, background))

    def delete_previous_output(self, path: Path) -> bool:
        """Delete the planned `path` if it is unmodified since photograft wrote it. Return whether it was."""
        if is_recorded := self._is_recorded(path):
            with wrap_write_errors(path):
                path.unlink()
        return is_recorded

    def _is_recorded(self, path: Path) -> bool:
        return any(manifest.has_file(name) for manifest, name in self._get_manifest_entries(path))

    @contextmanager
    def _open_session(self) -> Iterator[None]:
        with ExitStack() as locks:
            with synchronize_ranks():
                require_equal_across_ranks("their outputs", [path.name for _, path in self._planned])
                if is_main_process():
                    self._validate_and_lock(locks)
            with synchronize_ranks():
                if not is_main_process():
                    self._join_main_process()
                wait_at_barrier()
                yield
            for manifest in self._manifests.values() if is_main_process() else ():
                manifest.merge_shards()

    def _validate_and_lock(self, locks: ExitStack) -> None:
        self._validate_inputs_preserved()
        self._validate_unique_destinations(str)
        for resolved_path, directory in self._directories.items():
            locks.enter_context(lock_directory(directory))
            self._manifests[resolved_path] = OutputManifest(directory)
        if any((directory / LOCK_NAME.upper()).exists() for directory in self._directories):
            self._validate_unique_destinations(str.casefold)  # this file system ignores case
        if not self._overwrite:
            self._validate_existing_files()
        parents = {path.parent for _, path in self._planned}
        locked_parents = {
            parent for parent in parents if any(map(parent.is_relative_to, self._directories.values()))
        }
        for parent in locked_parents:
            remove_temporary_files(parent)
        for path in {path for _, path in self._planned if path.parent not in locked_parents}:
            prepare_output_file(path)

    def _join_main_process(self) -> None:
        for resolved_path, directory in self._directories.items():
            with wrap_write_errors(
                directory
            ):  # creating and listing also refresh a network directory's cache
                directory.mkdir(parents=True, exist_ok=True)
                if directory / LOCK_NAME not in directory.iterdir():
                    raise ProcessError(
                        f"{directory} is not one directory on all machines; choose a shared one."
                    )
            self._manifests[resolved_path] = OutputManifest(directory)

    def _get_manifest_entries(self, path: Path) -> list[tuple[OutputManifest, str]]:
        """Return the manifest of each directory that contains `path`, with the relative name of `path`."""
        return [(manifest, prefix + path.name) for manifest, prefix in self._get_manifests(path.parent)]

    def _find_manifests(self, parent: Path) -> list[tuple[OutputManifest, str]]:
        # Match the unresolved path too, since a subdirectory may be a symlink to an outside location.
        absolute_path, resolved_path, matches = parent.absolute(), self._resolve_path(parent), []
        for resolved_directory, manifest in self._manifests.items():
            absolute_directory = self._directories[resolved_directory].absolute()
            if resolved_path.is_relative_to(resolved_directory):
                parts = resolved_path.relative_to(resolved_directory).parts
            elif not absolute_path.is_relative_to(absolute_directory) or ".." in (
                parts := absolute_path.relative_to(absolute_directory).parts
            ):
                continue
            matches.append((manifest, "".join(f"{part}/" for part in parts)))
        return matches

    def _validate_inputs_preserved(self) -> None:
        inputs = {identity: path for path in self._protected if (identity := _get_file_identity(path))}
        for _, destination in self._planned:
            if (identity := _get_file_identity(destination)) and identity in inputs:
                raise UsageError(
                    f"Writing {destination} would replace the input {inputs[identity]}; choose another name."
                )

    def _validate_unique_destinations(self, normalize_case: Callable[[str], str]) -> None:
        sources: dict[str, Path] = {}
        for source, destination in self._planned:
            key = normalize_case(str(self._resolve_path(destination.parent) / destination.name))
            if key in sources:
                conflict = (
                    f"Two results of {source}" if sources[key] == source else f"{sources[key]} and {source}"
                )
                remedy = "give each its own directory" if sources[key] == source else "rename one"
                raise UsageError(f"{conflict} would both be written to {destination}; {remedy}.")
            sources[key] = source

    def _validate_existing_files(self) -> None:
        for _, destination in self._planned:
            is_tracked = _get_file_identity(destination) and self._get_manifest_entries(destination)
            if is_tracked and not self._is_recorded(destination):
                raise UsageError(
                    f"{destination} was not written by a photograft batch job, or was edited since; "
                    "choose another directory, or pass `overwrite` to replace it."
                )


def _hash_content(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _get_file_identity(path: Path) -> tuple[int, int] | None:
    """Return the device and inode, which all links to a file share, or None if `path` does not exist."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
