"""Assigns meshes, procedural or read from the user's files, to examples. Partitions share no mesh."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np

from photograft.errors import DataError
from photograft.render.mesh import Mesh, concatenate_meshes, normalize_vectors
from photograft.render.tasks import MeshCategory

MESH_SUFFIXES = (".glb", ".gltf", ".obj", ".ply", ".stl", ".off")
# The partition of an unpaired split's reference images. Partition names seed the RNG and appear in paths.
REFERENCE_PARTITION = "single"

_TEST_FILE_STRIDE = 5
_DEFAULT_COLOR = (190, 175, 155)
_DEFAULT_GLOSS = 0.08
_MIN_SMOOTHING_COSINE = 0.9


@dataclass(frozen=True)
class MeshPool:
    """The indexed meshes of a category and partition.

    They are read from `paths`, or are procedural if `paths` is empty. A procedural pool is unbounded unless
    `max_size` is set.
    """

    category: MeshCategory
    partition: str
    seed: int
    paths: Sequence[Path] = ()
    max_size: int | None = None

    def get_mesh_index(self, example_index: int) -> int:
        """A finite pool is sampled without replacement, and reshuffled for each epoch."""
        size = len(self.paths) or self.max_size
        if size is None:
            return example_index
        epoch, position = divmod(example_index, size)
        return int(self._make_rng("deal", epoch).permutation(size)[position])

    def get_name(self, mesh_index: int) -> str:
        suffix = f"-{self.paths[mesh_index].stem}" if self.paths else ""
        return f"{self.partition}-{mesh_index:05d}{suffix}"

    def load_mesh(self, mesh_index: int) -> Mesh:
        if self.paths:
            return self.category.normalize_mesh(read_mesh(self.paths[mesh_index]))
        return self.category.make_mesh(self._make_rng(mesh_index))

    def _make_rng(self, *keys: str | int) -> np.random.Generator:
        return make_keyed_rng(self.seed, self.category.directory_name, self.partition, *keys)


def make_keyed_rng(seed: int, *keys: str | int) -> np.random.Generator:
    """Create a generator whose stream depends only on `seed` and `keys`."""
    entropy = [crc32(key.encode()) if isinstance(key, str) else key for key in keys]
    return np.random.default_rng([seed % 2**64, *entropy])


def find_mesh_files(directory: Path, min_count: int) -> list[Path]:
    """List the mesh files under `directory` recursively, in sorted order, skipping hidden paths."""
    paths = sorted(
        path
        for path in directory.rglob("*")
        if path.suffix.lower() in MESH_SUFFIXES
        and path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(directory).parts)
    )
    if len(paths) < min_count:
        raise DataError(
            f"Found {len(paths)} of the {min_count} required meshes in {directory}: "
            f"add {', '.join(MESH_SUFFIXES)} files, or omit `meshes` to use the built-in objects."
        )
    return paths


def split_mesh_files(paths: Sequence[Path], unpaired: bool) -> dict[str, Sequence[Path]]:
    """Map each partition to its files. The split is unseeded, so every render has the same test meshes."""
    test = paths[::_TEST_FILE_STRIDE]
    train = [path for index, path in enumerate(paths) if index % _TEST_FILE_STRIDE]
    if unpaired:
        return {"test": test, "train": train[::2], REFERENCE_PARTITION: train[1::2]}
    return {"test": test, "train": train}


def read_mesh(path: Path) -> Mesh:
    """Read a two-sided mesh with vertex colors, with the bottom center of its bounds at the origin."""
    stat = path.stat()
    return _read_mesh_cached(path, stat.st_mtime_ns, stat.st_size)


@lru_cache(maxsize=96)
def _read_mesh_cached(path: Path, *_cache_key: int) -> Mesh:
    import trimesh  # Slow to import, and the procedural meshes do not need it.

    try:
        scene: Any = trimesh.load(path, force="scene", process=False)
        parts = [_convert_trimesh(part) for part in scene.dump() if len(getattr(part, "faces", ()))]
        mesh = concatenate_meshes(*parts)
    except Exception as error:  # trimesh's parsers share no exception type.
        raise DataError(f"{path} cannot be read as a triangle mesh: repair or remove it.") from error
    lower, upper = mesh.compute_bounds()
    if not np.isfinite(upper - lower).all() or (upper - lower).min() <= 0:
        raise DataError(f"{path} is planar or has non-finite coordinates: repair or remove it.")
    bottom_center = (lower + upper) / 2
    bottom_center[1] = lower[1]
    return replace(mesh, two_sided=True).translate(-bottom_center)


def _convert_trimesh(source: Any) -> Mesh:
    triangles = np.asarray(source.triangles)
    mesh = Mesh.from_geometry(triangles, _compute_vertex_normals(triangles), np.zeros((len(triangles), 3, 2)))
    colors = np.broadcast_to(_extract_vertex_colors(source), triangles.shape) / 255
    return replace(mesh, colors=colors.astype(np.float32), gloss=mesh.gloss + _DEFAULT_GLOSS)


def _extract_vertex_colors(source: Any) -> np.ndarray:
    """Return RGB in [0, 255] that broadcasts to (F, 3, 3). Textures are sampled at the vertices."""
    visual = source.visual
    if visual.kind == "face":
        return visual.face_colors[:, None, :3]
    if visual.kind == "texture":
        sampled = visual.material.to_color(visual.uv) if hasattr(visual.material, "to_color") else None
        colors = np.asarray(visual.material.main_color if sampled is None else sampled)
    else:
        colors = np.asarray(visual.vertex_colors if visual.kind else _DEFAULT_COLOR)
    is_per_vertex = colors.ndim == 2 and len(colors) == len(source.vertices)
    return colors[source.faces, :3] if is_per_vertex else colors.ravel()[:3]


def _compute_vertex_normals(triangles: np.ndarray) -> np.ndarray:
    """Return (F, 3, 3): the area-weighted vertex normal where it is near the face normal, else the latter."""
    weighted_normals = np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])
    packed_vertices = np.ascontiguousarray(triangles, np.float32).view("V12").ravel()
    vertex_indices = np.unique(packed_vertices, return_inverse=True)[1].reshape(-1, 3)
    normal_sums = np.zeros((vertex_indices.max() + 1, 3))
    np.add.at(normal_sums, vertex_indices, weighted_normals[:, None])
    vertex_normals = normalize_vectors(normal_sums)[vertex_indices]
    face_normals = normalize_vectors(weighted_normals)[:, None]
    is_smooth = (vertex_normals * face_normals).sum(2, keepdims=True) > _MIN_SMOOTHING_COSINE
    return np.where(is_smooth, vertex_normals, face_normals)
