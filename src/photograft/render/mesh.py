"""Triangle meshes and the primitives of the procedural objects. Y is up and an object's front faces +Z."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from photograft.render.materials import Material

UP = np.array([0.0, 1.0, 0.0])

_PLANAR_UV_PROJECTION = np.array([[0.7, 0.0], [0.2, 2.6], [0.0, 2.0]], np.float32)
_CREASE_COSINE = 0.72  # adjacent faces are shaded smoothly if the cosine between their normals exceeds this
_NORM_EPSILON = 1e-30
_QUAD_CORNERS = ((0, 0), (0, 1), (1, 1), (1, 0))
_QUAD_TRIANGLES = [0, 1, 2, 0, 2, 3]


@dataclass(frozen=True)
class Mesh:
    """F unindexed triangles, wound counterclockwise as seen from outside unless `two_sided`."""

    triangles: np.ndarray  # (F, 3, xyz) float32
    normals: np.ndarray  # (F, 3, xyz)
    uv: np.ndarray  # (F, 3, 2), in pattern tiles
    colors: np.ndarray  # (F, 3, rgb) in [0, 1]
    patterns: np.ndarray  # (F,) values of Pattern
    gloss: np.ndarray  # (F,) in [0, 1]
    two_sided: bool = False

    @classmethod
    def from_geometry(cls, triangles: np.ndarray, normals: np.ndarray, uv: np.ndarray) -> Self:
        """Create a white, untextured, matte mesh."""
        triangles, normals, uv = (np.asarray(array, np.float32) for array in (triangles, normals, uv))
        patterns, gloss = np.zeros(len(triangles), np.int32), np.zeros(len(triangles), np.float32)
        return cls(triangles, normals, uv, np.ones_like(triangles), patterns, gloss)

    def compute_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the minimum and maximum (x, y, z)."""
        coordinates = self.triangles.reshape(-1, 3).T.copy()
        return coordinates.min(1), coordinates.max(1)

    def apply_material(self, material: Material, uv_scale: tuple[float, float] | None = None) -> Self:
        """Repeat the pattern `uv_scale` times (around, along) the surface.

        Without `uv_scale`, the pattern is projected through the solid, as suits wood grain.
        """
        if uv_scale:
            uv = self.uv * np.array(uv_scale, np.float32)
        else:
            uv = transform_vectors(self.triangles, _PLANAR_UV_PROJECTION.T)
        return replace(
            self,
            uv=uv,
            colors=np.tile(np.array(material.color, np.float32), (len(uv), 3, 1)),
            patterns=np.full_like(self.patterns, material.pattern),
            gloss=np.full_like(self.gloss, material.gloss),
        )

    def apply_ambient_occlusion(self, height: float, min_gain: float) -> Self:
        """Approximate ambient occlusion by a linear gain from `min_gain` at y = 0 to 1 at y = `height`."""
        gain = np.clip(min_gain + (1 - min_gain) / height * self.triangles[..., 1:2], 0, 1)
        return replace(self, colors=self.colors * gain.astype(np.float32))

    def translate(self, offset: ArrayLike) -> Self:
        return replace(self, triangles=self.triangles + np.asarray(offset, np.float32))

    def scale(self, factor: float) -> Self:
        return replace(self, triangles=self.triangles * np.float32(factor))

    def scale_height(self, factor: float) -> Self:
        scale = np.array([1, factor, 1], np.float32)
        normals = normalize_vectors(self.normals / scale)
        return replace(self, triangles=self.triangles * scale, normals=normals)

    def rotate(self, matrix: np.ndarray) -> Self:
        triangles, normals = (transform_vectors(array, matrix) for array in (self.triangles, self.normals))
        return replace(self, triangles=triangles, normals=normals)


def concatenate_meshes(*meshes: Mesh) -> Mesh:
    triangles, normals, uv, colors, patterns, gloss = (
        np.concatenate([getattr(mesh, name) for mesh in meshes])
        for name in ("triangles", "normals", "uv", "colors", "patterns", "gloss")
    )
    return Mesh(triangles, normals, uv, colors, patterns, gloss, any(mesh.two_sided for mesh in meshes))


def transform_vectors(vectors: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Apply `matrix` (N, 3) to `vectors` (..., 3), giving (..., N)."""
    return (vectors.reshape(-1, 3) @ matrix.T.astype(np.float32)).reshape(*vectors.shape[:-1], -1)


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.sqrt(np.einsum("...i,...i", vectors, vectors) + _NORM_EPSILON)[..., None]


def make_rotation(axis: str, degrees: float) -> np.ndarray:
    """Return the right-handed rotation matrix (3, 3) about `axis`, which is "x", "y" or "z"."""
    i, j = {"x": (1, 2), "y": (2, 0), "z": (0, 1)}[axis]
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    matrix = np.eye(3, dtype=np.float32)
    matrix[[i, i, j, j], [i, j, i, j]] = cos, -sin, sin, cos
    return matrix


def mirror_points(*points: ArrayLike) -> np.ndarray:
    """Return the N `points` followed by their reflections in the plane x = 0: (2 * N, 3)."""
    originals = np.array(points, float)
    return np.concatenate([originals, originals * (-1, 1, 1)])


def make_superellipse(segment_count: int, exponent: float = 2, z_radius: float = 1) -> np.ndarray:
    """Return a closed curve (segment_count + 1, 3) in the XZ plane, with radius 1 along X.

    `exponent` 2 gives an ellipse, and larger values approach a rectangle.
    """
    angles = np.linspace(0, 2 * np.pi, segment_count + 1) + np.pi / 4
    x, z = np.sin(angles), np.cos(angles)
    radii = (np.abs(x) ** exponent + np.abs(z) ** exponent) ** (-1 / exponent)
    return np.stack([x * radii, np.zeros_like(x), z * radii * z_radius], 1)


def make_lathe(profile: ArrayLike, section: np.ndarray) -> Mesh:
    """Sweep `section` through the (radius, height) pairs of `profile`: up the outside, down the inside."""
    radii, heights = np.asarray(profile, float).T[:, :, None, None]
    return _make_lofted_surface(radii * section + heights * UP)


def make_tube(path: np.ndarray, radius: float, plane_normal: ArrayLike, segment_count: int = 6) -> Mesh:
    """Sweep a circle along `path` (N, 3), which lies in a plane with normal `plane_normal`."""
    binormal = np.asarray(plane_normal, float)
    normals = _compute_cross_product(binormal, normalize_vectors(np.gradient(path, axis=0)))[:, None]
    circle = make_superellipse(segment_count) * radius
    return _make_lofted_surface(path[:, None] + circle[:, :1] * binormal + circle[:, 2:] * normals)


def make_struts(
    starts: ArrayLike,
    ends: ArrayLike,
    width: float,
    depth: float | None = None,
    *,
    segment_count: int = 4,
    taper: float = 1,
    width_axis: ArrayLike = (1, 0, 0),
) -> Mesh:
    """Build a prism from each of `starts` (N, 3) to each of `ends`; the two are broadcast.

    The cross-section measures `width` along `width_axis` by `depth` (default `width`) at the start, and
    `taper` times that at the end.
    """
    start, end = np.broadcast_arrays(np.atleast_2d(starts), np.atleast_2d(ends))
    y_axis = normalize_vectors(end - start)
    z_axis = normalize_vectors(_compute_cross_product(np.asarray(width_axis, float), y_axis))
    x_axis = _compute_cross_product(y_axis, z_axis)
    basis = np.stack([x_axis * width / 2, end - start, z_axis * (depth or width) / 2], 1)
    prism = _make_prism(segment_count, taper)
    vertices = prism.triangles.reshape(-1, 3) @ basis + start[:, None]
    normals = prism.normals.reshape(-1, 3) @ np.stack([x_axis, y_axis, z_axis], 1)
    uv = np.tile(prism.uv, (len(start), 1, 1))
    return Mesh.from_geometry(vertices.reshape(-1, 3, 3), normals.reshape(-1, 3, 3), uv)


def make_slab(
    bottom: float, top: float, half_width: float, section: np.ndarray, bevel: float = 0.008
) -> Mesh:
    """Extrude `section` from y = `bottom` to y = `top`, with a beveled upper edge."""
    profile = [(0, bottom), (half_width, bottom), (half_width, top - bevel), (half_width - 0.6 * bevel, top)]
    return make_lathe([*profile, (0, top)], section)


@cache
def _make_prism(segment_count: int, taper: float) -> Mesh:
    section = make_superellipse(segment_count, 1000 if segment_count == 4 else 2)
    return make_lathe([(0, 0), (1, 0), (taper, 1), (0, 1)], section)


def _compute_cross_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Equal to `np.cross`, without its overhead on small arrays."""
    yzx, zxy = [1, 2, 0], [2, 0, 1]
    return a[..., yzx] * b[..., zxy] - a[..., zxy] * b[..., yzx]


def _make_lofted_surface(rings: np.ndarray) -> Mesh:
    """Connect closed `rings` (R, segment_count + 1, 3) with quads, shaded smoothly except at creases."""
    row_count, column_count = rings.shape[0] - 1, rings.shape[1] - 1

    def get_quad_corners(grid: np.ndarray) -> list[np.ndarray]:
        return [grid[row : row + row_count, column : column + column_count] for row, column in _QUAD_CORNERS]

    def split_quads(corners: list[np.ndarray]) -> np.ndarray:
        return np.stack(corners, 2)[:, :, _QUAD_TRIANGLES].reshape(2 * row_count * column_count, 3, -1)

    def normalize_arc_length(path: np.ndarray) -> np.ndarray:
        lengths = np.cumsum([0, *np.linalg.norm(np.diff(path, axis=0), axis=1)])
        return lengths / lengths[-1]

    def blend_normals(normals: np.ndarray, neighbors: np.ndarray) -> np.ndarray:
        is_smooth = np.einsum("...i,...i", normals, neighbors) > _CREASE_COSINE
        return normalize_vectors(normals + neighbors * is_smooth[..., None])

    corners = get_quad_corners(rings.astype(np.float32))
    face_normals = normalize_vectors(_compute_cross_product(corners[2] - corners[0], corners[3] - corners[1]))
    edge_normals = np.stack([blend_normals(face_normals, np.roll(face_normals, step, 1)) for step in (1, -1)])
    corner_normals = [
        blend_normals(edge_normals, edge_normals[:, np.clip(np.arange(row_count) + step, 0, row_count - 1)])
        for step in (-1, 1)
    ]
    normals = [corner_normals[row][column] for row, column in _QUAD_CORNERS]
    uv = np.stack(np.meshgrid(normalize_arc_length(rings[1]), normalize_arc_length(rings[:, 0])), 2)
    return Mesh.from_geometry(split_quads(corners), split_quads(normals), split_quads(get_quad_corners(uv)))
