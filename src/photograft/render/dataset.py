"""Renders the train and test splits of a synthetic dataset into a directory."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from photograft.errors import DataError, UsageError
from photograft.filesystem import wrap_write_errors
from photograft.io.outputs import OutputManifest, OutputWriter
from photograft.parallel import get_core_count
from photograft.render.mesh_pool import (
    REFERENCE_PARTITION,
    MeshPool,
    find_mesh_files,
    make_keyed_rng,
    split_mesh_files,
)
from photograft.render.rasterizer import (
    Viewport,
    composite_by_depth,
    compute_symmetry_order,
    render_centered,
    render_mesh,
    to_camera_space,
)
from photograft.render.tasks import AZIMUTHS, FURNITURE_ELEVATION, TASKS, MeshScene, RenderTask

SETTINGS_NAME = "render.json"
MAX_EXAMPLE_COUNT = 100_000
SIZE_RANGE = range(16, 1025)
MAX_BASES_WITH_VIEWS = {"train": 24, "test": 4}
MAX_TRAIN_ITEMS_WITH_VIEWS = 120
# Every test item gets all its views, so the number of procedural test items is bounded.
MAX_TEST_ITEMS_WITH_VIEWS = 25

# 130 degrees is near the golden angle, so even a few examples cover all azimuths.
_AZIMUTH_STRIDE = 13
# Additional threads only contend for the GIL.
_MAX_THREADS = 4


def render_dataset(
    task: str,
    out: Path,
    count: int = 1000,
    *,
    meshes: Path | None = None,
    unpaired: bool = False,
    size: int = 128,
    seed: int = 0,
    overwrite: bool = False,
    on_progress: Callable[[int, int], None] | None = None,
) -> None:
    """Render a composer dataset with exact layers and label maps, in the layout of docs/render.md.

    Args:
        task: "bottle-basket" or "chair-table".
        out: The output directory. It receives `train/`, `test/` and `render.json`.
        count: The number of training examples, from 1 to 100,000. The test split has a tenth as many and at
            least `min(count, 8)`, of other objects.
        meshes: A directory of mesh files with a subdirectory per category. None selects procedural objects.
        unpaired: Omit the training split's layers, and render its reference images from other objects.
        size: The side of every image, from 16 to 1024 pixels. Images are RGBA uint8 with straight alpha.
        seed: An example depends on this seed and its index, but not on `count`.
        overwrite: Replace a render with other settings, and files in the way that photograft did not write.
        on_progress: Called on the caller's thread with the numbers of finished and of all images.

    Raises:
        UsageError: An argument is out of range, or `out` holds files that need `overwrite`.
        DataError: There are too few meshes, or a mesh is unusable.
    """
    if task not in TASKS:
        raise UsageError(f"task must be {' or '.join(TASKS)}, got {task!r}.")
    if not 1 <= count <= MAX_EXAMPLE_COUNT:
        raise UsageError(f"`count` must be between 1 and {MAX_EXAMPLE_COUNT}, got {count}.")
    if size not in SIZE_RANGE:
        raise UsageError(f"`size` must be between {SIZE_RANGE[0]} and {SIZE_RANGE[-1]}, got {size}.")
    out, spec = Path(out), TASKS[task]
    min_mesh_count = 3 if unpaired else 2  # one per partition
    base_paths, item_paths = (
        [] if meshes is None else find_mesh_files(Path(meshes) / category.directory_name, min_mesh_count)
        for category in (spec.base, spec.item)
    )

    def make_pools(partition: str) -> tuple[MeshPool, MeshPool]:
        max_items = MAX_TEST_ITEMS_WITH_VIEWS if spec.has_views and partition == "test" else None
        return (
            MeshPool(spec.base, partition, seed, split_mesh_files(base_paths, unpaired)[partition]),
            MeshPool(
                spec.item, partition, seed, split_mesh_files(item_paths, unpaired)[partition], max_items
            ),
        )

    unpaired_pools = make_pools(REFERENCE_PARTITION) if unpaired else None
    splits = [
        SplitRenderer(spec, "train", count, size, seed, make_pools("train"), unpaired_pools),
        SplitRenderer(spec, "test", max(count // 10, min(count, 8)), size, seed, make_pools("test")),
    ]
    jobs = [job for split in splits for job in split.iter_jobs(out / split.name)]
    azimuth_files = {out / split.name / "azimuths.json": split for split in splits if spec.has_views}
    output_paths = [out / SETTINGS_NAME, *azimuth_files, *(path for job in jobs for path in job.paths)]
    mesh_paths = base_paths + item_paths
    settings = {"task": task, "count": count, "unpaired": unpaired, "size": size, "seed": seed}
    settings["meshes"] = _hash_mesh_files(mesh_paths)

    # No output derives from a single input file, so the task name is the nominal source of each.
    with OutputWriter([(out / task, path) for path in output_paths], [out], mesh_paths, overwrite) as writer:
        _prepare_directory(out, json.dumps(settings, indent=1).encode(), writer, overwrite)
        _run_jobs(jobs, writer, on_progress)
        for path, split in azimuth_files.items():
            writer.write_bytes(path, split.encode_azimuths())


@dataclass(frozen=True)
class RenderJob:
    """`render_images` returns an image for each of `paths`."""

    paths: list[Path]
    render_images: Callable[[], list[np.ndarray]]


@dataclass
class SplitRenderer:
    """Plans and renders the files of a split.

    `pools` supply the (base, item) of composites. They also supply the reference images and turntable views,
    unless the split has `unpaired_pools`.
    """

    task: RenderTask
    name: str
    count: int
    size: int
    seed: int
    pools: tuple[MeshPool, MeshPool]
    unpaired_pools: tuple[MeshPool, MeshPool] | None = None
    # By stem: base azimuth, item azimuth, item name.
    _azimuths: dict[str, tuple[int | None, int | None, str | None]] = field(default_factory=dict)
    _symmetry_orders: dict[str, int] = field(default_factory=dict)

    def iter_jobs(self, directory: Path) -> Iterator[RenderJob]:
        for index in range(self.count):
            stem, base_stem, item_stem = self._get_stems(index)
            names = [f"composites/{stem}", f"masks/{stem}", f"bases/{base_stem}", f"items/{item_stem}"]
            names += [] if self.unpaired_pools else [f"layers/{stem}.base", f"layers/{stem}.item"]
            paths = [directory / f"{name}.png" for name in names]
            yield RenderJob(paths, partial(self._render_example, index))
        for role, pool, mesh_index in self._iter_turntable_meshes():
            view_directory = directory / "views" / role / pool.get_name(mesh_index)
            paths = [view_directory / f"{azimuth:03d}.png" for azimuth in AZIMUTHS]
            yield RenderJob(paths, partial(self._render_turntable, pool, mesh_index))

    def encode_azimuths(self) -> bytes:
        """Return the content of `azimuths.json`. Call this after all jobs have finished."""
        items_with_views = {
            pool.get_name(index) for role, pool, index in self._iter_turntable_meshes() if role == "items"
        }
        entries = {}
        for stem, (base_azimuth, item_azimuth, item_name) in sorted(self._azimuths.items()):
            view_name = item_name if item_name in items_with_views else None
            entries[stem] = {"base": base_azimuth, "item": item_azimuth, "object": view_name}
            if stem in self._symmetry_orders:
                entries[stem]["symmetry"] = self._symmetry_orders[stem]
        return json.dumps(entries, indent=1).encode()

    @property
    def _reference_pools(self) -> tuple[MeshPool, MeshPool]:
        return self.unpaired_pools or self.pools

    def _get_stems(self, index: int) -> tuple[str, str, str]:
        """Return the stems of the composite and of the base's and item's reference images."""
        stem = f"{index:05d}"
        return (stem, f"base-{stem}", f"item-{stem}") if self.unpaired_pools else (stem, stem, stem)

    def _iter_turntable_meshes(self) -> Iterator[tuple[str, MeshPool, int]]:
        """Yield the subdirectory, pool and index of each mesh that is rendered at every azimuth."""
        if not self.task.has_views:
            return
        max_items = MAX_TRAIN_ITEMS_WITH_VIEWS if self.name == "train" else self.count
        limits = MAX_BASES_WITH_VIEWS[self.name], max_items
        for role, pool, limit in zip(("bases", "items"), self._reference_pools, limits, strict=True):
            for mesh_index in sorted({pool.get_mesh_index(index) for index in range(min(limit, self.count))}):
                yield role, pool, mesh_index

    def _build_scene(self, pools: tuple[MeshPool, MeshPool], index: int) -> MeshScene:
        bases, items = pools
        base_index, item_index = bases.get_mesh_index(index), items.get_mesh_index(index)
        azimuth_offset = make_keyed_rng(self.seed, bases.partition, "azimuth").integers(len(AZIMUTHS))
        azimuth = AZIMUTHS[(azimuth_offset + _AZIMUTH_STRIDE * index) % len(AZIMUTHS)]
        rng = make_keyed_rng(self.seed, bases.partition, index)
        scene = self.task.build_scene(bases.load_mesh(base_index), items.load_mesh(item_index), azimuth, rng)
        if scene is None:
            source = bases.paths[base_index] if bases.paths else bases.get_name(base_index)
            raise DataError(
                f"No collision-free item placement was found in {source}: "
                "use a mesh that is hollow and open at the top, with Y up."
            )
        return scene

    def _render_example(self, index: int) -> list[np.ndarray]:
        scene = self._build_scene(self.pools, index)
        reference_scene = self._build_scene(self.unpaired_pools, index) if self.unpaired_pools else scene
        self._record_metadata(index, scene, reference_scene)
        viewport = Viewport.from_meshes(scene.base, scene.item)
        base, item = (render_mesh(mesh, viewport, self.size) for mesh in (scene.base, scene.item))
        images = [
            *composite_by_depth(base, item),
            render_centered(reference_scene.base, self.size),
            render_centered(reference_scene.reference_item, self.size),
        ]
        return images if self.unpaired_pools else [*images, base.to_image(), item.to_image()]

    def _record_metadata(self, index: int, scene: MeshScene, reference_scene: MeshScene) -> None:
        bases, items = self._reference_pools
        stem, base_stem, item_stem = self._get_stems(index)
        item_name = items.get_name(items.get_mesh_index(index))
        if self.unpaired_pools:
            self._azimuths[stem] = scene.base_azimuth, None, None
            self._azimuths[base_stem] = reference_scene.base_azimuth, None, None
            self._azimuths[item_stem] = None, reference_scene.item_azimuth, item_name
        else:
            self._azimuths[stem] = scene.base_azimuth, scene.item_azimuth, item_name
        if self.task.has_views and self.name == "test":  # only evaluation reads the symmetry
            base = bases.load_mesh(bases.get_mesh_index(index))
            self._symmetry_orders[stem] = compute_symmetry_order(base, FURNITURE_ELEVATION)

    def _render_turntable(self, pool: MeshPool, mesh_index: int) -> list[np.ndarray]:
        mesh = pool.load_mesh(mesh_index)
        viewport = Viewport.from_turntable(mesh, FURNITURE_ELEVATION)
        return [
            render_mesh(to_camera_space(mesh, azimuth, FURNITURE_ELEVATION), viewport, self.size).to_image()
            for azimuth in AZIMUTHS
        ]


def _hash_mesh_files(paths: Sequence[Path]) -> str | None:
    """Return the digest of names and contents that `render.json` stores, or None if there is no file."""
    digest = hashlib.sha256()
    for path in paths:
        digest.update(os.fsencode(path.name))
        with suppress(OSError):  # reported when the mesh is read
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16] if paths else None


def _prepare_directory(directory: Path, settings: bytes, writer: OutputWriter, overwrite: bool) -> None:
    """Remove the files of a render with other settings, then record `settings`."""
    settings_path = directory / SETTINGS_NAME
    with wrap_write_errors(directory):
        if settings_path.is_file() and settings_path.read_bytes() == settings:
            return
        manifest = OutputManifest(directory)
        existing_paths = [
            path.relative_to(directory)
            for split in ("train", "test")
            for path in (directory / split).rglob("*")
        ]
        stale_paths = [path for path in existing_paths if manifest.has_file(path.as_posix())]
        if stale_paths and not overwrite:
            raise UsageError(
                f"{directory} holds a render with other settings; "
                "choose another directory, or pass `overwrite` to replace it."
            )
        settings_path.unlink(missing_ok=True)
        for path in stale_paths:
            (directory / path).unlink()
        for parent in sorted({parent for path in stale_paths for parent in path.parents}, reverse=True):
            with suppress(OSError):  # not empty
                (directory / parent).rmdir()
    writer.write_bytes(settings_path, settings)


def _run_jobs(
    jobs: list[RenderJob], writer: OutputWriter, on_progress: Callable[[int, int], None] | None
) -> None:
    def run_job(job: RenderJob) -> int:
        for path, image in zip(job.paths, job.render_images(), strict=True):
            writer.write_image(path, image)
        return len(job.paths)

    finished_count, total_count = 0, sum(len(job.paths) for job in jobs)
    executor = ThreadPoolExecutor(min(get_core_count(), _MAX_THREADS))
    try:
        for future in [executor.submit(run_job, job) for job in jobs]:
            finished_count += future.result()
            if on_progress:
                on_progress(finished_count, total_count)
    finally:
        executor.shutdown(cancel_futures=True)
