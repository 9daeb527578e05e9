"""A scanline z-buffer rasterizer in NumPy, with Gouraud shading and supersampling.

The camera is orthographic and looks along -Z, so a larger z is nearer.
"""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from photograft.image.masks import BACKGROUND_LABEL, BASE_LABEL, ITEM_LABEL, compute_mask_iou
from photograft.render.materials import TILE_SIZE, build_pattern_tiles
from photograft.render.mesh import Mesh, make_rotation, normalize_vectors

FILL_FRACTION = 0.9  # of the image's side, covered by the longer side of an object
SUPERSAMPLING = 3  # samples per pixel along each axis

# Depth and face index are packed into one int64, so that a single maximum resolves both.
_FACE_BITS = 26
_DEPTH_STEPS = 256
_EMPTY_KEY = np.iinfo(np.int64).min
_MAX_DEPTH_SLOPE = 1e4
_MIN_SIGNED_AREA = 1e-4
_MIN_EDGE_HEIGHT = 1e-9

_KEY_LIGHT_DIRECTION = normalize_vectors(np.array([-0.5, 0.69, 0.53], np.float32))
_FILL_LIGHT_DIRECTION = normalize_vectors(np.array([0.8, 0.0, 0.6], np.float32))


@dataclass(frozen=True)
class _ShadingConfig:
    ambient_intensity: float = 0.59
    key_intensity: float = 0.52
    fill_intensity: float = 0.16
    # The specular highlights of two tall studio lights depend only on the normal's x component.
    key_highlight_normal_x: float = -0.5
    fill_highlight_normal_x: float = 0.8
    key_highlight_level: int = 200
    fill_highlight_level: int = 60
    highlight_sharpness: int = 9


@dataclass(frozen=True)
class _SymmetryConfig:
    resolution: int = 64
    reference_azimuth: int = 20
    min_iou: float = 0.97
    azimuth_deltas_by_order: tuple[tuple[int, tuple[int, ...]], ...] = (
        (36, (30, 50, 130)),
        (4, (90,)),
        (2, (180,)),
    )


_SHADING = _ShadingConfig()
_SYMMETRY = _SymmetryConfig()


@dataclass(frozen=True)
class Viewport:
    """The square of the XY plane, with side `extent`, that an image shows."""

    center_x: float
    center_y: float
    extent: float

    @classmethod
    def from_meshes(cls, *meshes: Mesh) -> Self:
        """Center the joint bounding box of `meshes`."""
        bounds = np.concatenate([mesh.compute_bounds() for mesh in meshes])[:, :2]
        lower, upper = bounds.min(0), bounds.max(0)
        center_x, center_y = ((lower + upper) / 2).tolist()
        return cls(center_x, center_y, float((upper - lower).max()) / FILL_FRACTION)

    @classmethod
    def from_turntable(cls, mesh: Mesh, elevation: float) -> Self:
        """Enclose `to_camera_space(mesh, azimuth, elevation)` for every azimuth."""
        x, y, z = mesh.triangles.T
        radii = np.hypot(x, z)
        mean_y, amplitude_y = y * np.cos(np.radians(elevation)), radii * np.sin(np.radians(elevation))
        min_y, max_y = float((mean_y - amplitude_y).min()), float((mean_y + amplitude_y).max())
        return cls(0, (min_y + max_y) / 2, max(max_y - min_y, 2 * float(radii.max())) / FILL_FRACTION)

    def project_triangles(self, triangles: np.ndarray, size: int) -> np.ndarray:
        """Map `triangles` (F, 3, xyz) to screen coordinates (xyz, 3, F) on a grid of side `size`."""
        scale, offset = size / self.extent, (size - 1) / 2
        x, y, z = triangles.T
        return np.array(
            [(x - self.center_x) * scale + offset, (self.center_y - y) * scale + offset, z * scale]
        )


@dataclass(frozen=True)
class DepthBuffer:
    """The depth and index of the nearest face at each sample of a square grid, in row-major order."""

    keys: np.ndarray  # (size * size,) int64; a larger key is nearer

    def find_covered_samples(self) -> np.ndarray:
        return np.flatnonzero(self.keys != _EMPTY_KEY)

    def get_face_indices(self, sample_indices: np.ndarray) -> np.ndarray:
        return self.keys[sample_indices] & ((1 << _FACE_BITS) - 1)

    def decode_depth(self) -> np.ndarray:
        """Return the screen-space z of each sample, or -inf where no face covers it."""
        return np.where(self.keys == _EMPTY_KEY, -np.inf, (self.keys >> _FACE_BITS) / _DEPTH_STEPS)


@dataclass(frozen=True)
class Framebuffer:
    """The supersampled color and depth of a mesh."""

    rgba: np.ndarray  # (size * SUPERSAMPLING,) * 2, uint32 that packs four uint8 channels
    depth_buffer: DepthBuffer

    def to_image(self) -> np.ndarray:
        """Return (size, size, 4) uint8 with straight alpha."""
        return _resolve_samples(self.rgba)


def to_camera_space(mesh: Mesh, azimuth: float, elevation: float) -> Mesh:
    """Rotate `mesh` for a view, given in degrees. `azimuth` is counterclockwise as seen from above."""
    return mesh.rotate(make_rotation("x", elevation) @ make_rotation("y", azimuth))


def render_mesh(mesh: Mesh, viewport: Viewport, size: int) -> Framebuffer:
    grid_size = size * SUPERSAMPLING
    vertices = viewport.project_triangles(mesh.triangles, grid_size)
    depth_buffer = rasterize_triangles(vertices, grid_size, mesh.two_sided)
    covered = depth_buffer.find_covered_samples()
    rows, columns = np.divmod(covered.astype(np.int32), grid_size)
    rgba = np.zeros(grid_size * grid_size, np.uint32)
    rgba[covered] = _shade_samples(mesh, vertices, depth_buffer.get_face_indices(covered), rows, columns)
    return Framebuffer(rgba.reshape(grid_size, grid_size), depth_buffer)


def render_centered(mesh: Mesh, size: int) -> np.ndarray:
    """Render `mesh` centered and scaled to `FILL_FRACTION`: (size, size, 4) uint8 with straight alpha."""
    return render_mesh(mesh, Viewport.from_meshes(mesh), size).to_image()


def composite_by_depth(base: Framebuffer, item: Framebuffer) -> tuple[np.ndarray, np.ndarray]:
    """Merge two renders of the same viewport by a depth test.

    Returns the composite (size, size, 4) and its label map (size, size), both uint8. The label is
    background where alpha is under 128.
    """
    is_item_visible = (item.depth_buffer.keys > base.depth_buffer.keys).reshape(base.rgba.shape)
    composite = _resolve_samples(np.where(is_item_visible, item.rgba, base.rgba))
    alpha = composite[..., 3]
    item_coverage = _downsample_to_pixels(is_item_visible.astype(np.uint8) * 255)
    object_labels = np.where(item_coverage > alpha // 2, ITEM_LABEL, BASE_LABEL)
    return composite, np.where(alpha < 128, BACKGROUND_LABEL, object_labels).astype(np.uint8)


def compute_symmetry_order(mesh: Mesh, elevation: float) -> int:
    """Return the order of the silhouette's rotational symmetry about Y: 1, 2, 4, or 36 if it is round."""
    viewport, size = Viewport.from_turntable(mesh, elevation), _SYMMETRY.resolution

    def render_silhouette(azimuth_delta: int) -> np.ndarray:
        rotated = to_camera_space(mesh, _SYMMETRY.reference_azimuth + azimuth_delta, elevation)
        vertices = viewport.project_triangles(rotated.triangles, size)
        return np.isfinite(rasterize_triangles(vertices, size).decode_depth())

    reference = render_silhouette(0)
    for order, deltas in _SYMMETRY.azimuth_deltas_by_order:
        if all(compute_mask_iou(reference, render_silhouette(delta)) > _SYMMETRY.min_iou for delta in deltas):
            return order
    return 1


def rasterize_triangles(vertices: np.ndarray, size: int, two_sided: bool = True) -> DepthBuffer:
    """Rasterize `vertices` (xyz, 3, F) on a grid of side `size`. Back faces are culled unless `two_sided`.

    x points right, y down and z toward the viewer. Samples lie at integer coordinates.
    """
    x, y, _ = vertices
    areas = _compute_signed_areas(x, y)
    top, bottom = (np.ceil(bound).clip(0, size).astype(np.int64) for bound in (y.min(0), y.max(0)))
    faces = np.flatnonzero(((np.abs(areas) if two_sided else -areas) > _MIN_SIGNED_AREA) & (bottom > top))
    x, y, z = vertices.take(faces, 2)
    dz_dx, dz_dy = (
        gradient.clip(-_MAX_DEPTH_SLOPE, _MAX_DEPTH_SLOPE) for gradient in _compute_screen_gradients(z, x, y)
    )
    order = y.argsort(0) * len(faces) + np.arange(len(faces))
    (x0, x1, x2), (y0, y1, y2), z0 = x.take(order), y.take(order), z.take(order[0])
    edge_slopes = [
        (end_x - start_x) / np.maximum(end_y - start_y, _MIN_EDGE_HEIGHT)
        for start_x, start_y, end_x, end_y in ((x0, y0, x2, y2), (x0, y0, x1, y1), (x1, y1, x2, y2))
    ]

    # One span per row of each triangle.
    heights = (bottom - top)[faces]
    rows = _concatenate_ranges(top[faces], heights)
    per_face = np.stack([x0, y0, z0, x1, y1, dz_dx, dz_dy, *edge_slopes])
    x0, y0, z0, x1, y1, dz_dx, dz_dy, slope02, slope01, slope12 = per_face.repeat(heights, 1)
    dy0, dy1 = rows.astype(np.float32) - y0, rows.astype(np.float32) - y1
    ends = x0 + dy0 * slope02, np.where(dy1 < 0, x0 + dy0 * slope01, x1 + dy1 * slope12)
    left, right = (np.ceil(end).clip(0, size) for end in (np.minimum(*ends), np.maximum(*ends)))
    widths = (right - left).astype(np.int64)
    left_keys = _encode_depth(z0 + (left - x0) * dz_dx + dy0 * dz_dy) + faces.repeat(heights)

    # One fragment per sample of each span. The offsets' buffer is reused for the fragments' keys.
    offsets = _concatenate_ranges(np.zeros_like(widths), widths)
    sample_indices = (rows * size + left.astype(np.int64)).repeat(widths) + offsets
    fragment_keys = np.multiply(offsets, _encode_depth(dz_dx).repeat(widths), out=offsets)
    fragment_keys += left_keys.repeat(widths)
    keys = np.full(size * size, _EMPTY_KEY)
    np.maximum.at(keys, sample_indices, fragment_keys)
    return DepthBuffer(keys)


def _shade_samples(
    mesh: Mesh, vertices: np.ndarray, faces: np.ndarray, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """Return packed RGBA (N,) uint32 for the samples at `rows` and `columns`, which show `faces`."""
    # Light only the vertices of visible faces.
    is_visible = np.zeros(len(mesh.triangles), bool)
    is_visible[faces] = True
    visible_faces, compact_indices = np.flatnonzero(is_visible), (is_visible.cumsum() - 1).take(faces)
    x, y, _ = vertices.take(visible_faces, 2)
    normals = mesh.normals.take(visible_faces, 0).T.copy() * -np.sign(_compute_signed_areas(x, y))
    key, fill = (
        np.einsum("i,ijk", direction, normals).clip(0)
        for direction in (_KEY_LIGHT_DIRECTION, _FILL_LIGHT_DIRECTION)
    )
    irradiance = _SHADING.ambient_intensity + _SHADING.key_intensity * key + _SHADING.fill_intensity * fill
    diffuse = mesh.colors.take(visible_faces, 0).T.copy() * (255 * irradiance)
    attributes = np.concatenate([diffuse, mesh.uv.take(visible_faces, 0).T * TILE_SIZE, normals[:1]])

    grad_x, grad_y = _compute_screen_gradients(attributes, x, y)
    interpolated = attributes[:, 0].take(compact_indices, 1)
    interpolated += grad_x.take(compact_indices, 1) * (
        columns.astype(np.float32) - x[0].take(compact_indices)
    )
    interpolated += grad_y.take(compact_indices, 1) * (rows.astype(np.float32) - y[0].take(compact_indices))
    color, normal_x = interpolated[:3], interpolated[5]
    u, v = np.floor(interpolated[3:5]).astype(np.int32) & (TILE_SIZE - 1)
    color *= build_pattern_tiles().take((mesh.patterns.take(faces) * TILE_SIZE + v) * TILE_SIZE + u)
    color += _compute_highlights(normal_x) * mesh.gloss.take(faces)
    red, green, blue = color.clip(0, 255).astype(np.uint8)
    return np.stack([red, green, blue, np.full_like(red, 255)], 1).view(np.uint32)[:, 0]


def _compute_highlights(normal_x: np.ndarray) -> np.ndarray:
    """Return the specular term at gloss 1, in 8-bit levels."""
    key_distance = (normal_x - _SHADING.key_highlight_normal_x) * _SHADING.highlight_sharpness
    fill_distance = (normal_x - _SHADING.fill_highlight_normal_x) * _SHADING.highlight_sharpness
    key = _SHADING.key_highlight_level / (1 + np.square(np.square(key_distance)))
    return key + _SHADING.fill_highlight_level / (1 + np.square(fill_distance))


def _compute_signed_areas(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return twice each triangle's area, from coordinates (3, F). With y down, front faces are negative."""
    return (x[1] - x[0]) * (y[2] - y[0]) - (x[2] - x[0]) * (y[1] - y[0])


def _compute_screen_gradients(
    attributes: np.ndarray, x: np.ndarray, y: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return d/dx and d/dy (..., F) of linearly interpolated vertex `attributes` (..., 3, F)."""
    areas = _compute_signed_areas(x, y)
    delta1, delta2 = ((attributes[..., vertex, :] - attributes[..., 0, :]) / areas for vertex in (1, 2))
    return delta1 * (y[2] - y[0]) - delta2 * (y[1] - y[0]), delta2 * (x[1] - x[0]) - delta1 * (x[2] - x[0])


def _concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Concatenate `arange(start, start + length)` for each start and length."""
    return (starts + lengths - lengths.cumsum()).repeat(lengths) + np.arange(lengths.sum())


def _encode_depth(z: np.ndarray) -> np.ndarray:
    return np.rint(z * _DEPTH_STEPS).astype(np.int64) << _FACE_BITS


def _downsample_to_pixels(samples: np.ndarray) -> np.ndarray:
    size = len(samples) // SUPERSAMPLING
    return cv2.resize(samples, (size, size), interpolation=cv2.INTER_AREA)


def _resolve_samples(rgba: np.ndarray) -> np.ndarray:
    """Box-filter packed RGBA samples to a uint8 image with straight alpha."""
    premultiplied = _downsample_to_pixels(rgba.view(np.uint8).reshape(*rgba.shape, 4))
    return cv2.cvtColor(premultiplied, cv2.COLOR_mRGBA2RGBA)
