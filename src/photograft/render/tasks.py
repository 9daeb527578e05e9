"""The synthetic tasks: their mesh categories, collision-free item placement, and camera poses.

Placement uses only the geometry, so it works on the user's meshes as well as on the procedural ones.
"""

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

from photograft.render.containers import make_basket, make_bottle
from photograft.render.furniture import make_chair, make_table
from photograft.render.mesh import Mesh, make_rotation, transform_vectors
from photograft.render.rasterizer import Viewport, rasterize_triangles, to_camera_space

AZIMUTHS = range(0, 360, 10)
FURNITURE_ELEVATION = 20
BASKET_ELEVATION_RANGE = (20, 30)
_TABLE_HEIGHT_RANGE = (0.6, 0.98)  # meters
_CHAIR_HEIGHT_RANGE = (0.6, 1.25)


@dataclass(frozen=True)
class _BasketConfig:
    """How a basket's rim and floor are estimated from its mesh."""

    max_depth_ratio: float = 1.5  # rim height / radius
    surface_point_count: int = 3000
    sector_count: int = 12
    min_wall_radius: float = 0.7  # fraction of a sector's maximum radius
    max_floor_height: float = 0.6  # fraction of the rim height
    floor_resolution: int = 48
    azimuth_scale: float = 0.4


@dataclass(frozen=True)
class _BottlePlacementConfig:
    """Rejection sampling of a bottle's pose. Lengths are in basket radii unless stated."""

    max_attempts: int = 80
    height_per_rim_height: float = 1.25
    height_per_radius: float = 0.85
    max_bottle_radius: float = 0.55
    height_jitter: tuple[float, float] = (0.96, 1.04)
    tilt_degrees: tuple[float, float] = (6, 17)
    yaw_degrees: tuple[float, float] = (-35, 35)
    tilt_decay: float = 0.85  # per attempt
    scale_decay: float = 0.98  # per attempt
    offset_step: float = 0.05
    max_offset: float = 0.4
    pivot_height: float = 0.6  # fraction of the rim height
    min_footprint_radius: float = 0.1
    floor_tolerance: float = 0.02
    # The collision volume is a stack of cylinders, measured in bottle heights.
    band_count: int = 12
    collision_height: float = 1.02
    collision_margin: float = 0.015


@dataclass(frozen=True)
class _ChairPlacementConfig:
    """Lengths are in meters."""

    lateral_jitter: tuple[float, float] = (-0.03, 0.03)
    overlap_fraction: tuple[float, float] = (0.36, 0.48)  # of the chair's depth that is under the table
    clearance: float = 0.015
    viewport_center_y: float = 0.7
    viewport_extent: float = 1.5
    resolution: int = 128
    background_depth: float = -1e6  # finite, so that differences of depth maps are defined


_BASKET = _BasketConfig()
_BOTTLE = _BottlePlacementConfig()
_CHAIR = _ChairPlacementConfig()


@dataclass(frozen=True)
class MeshCategory:
    """`make_mesh` builds a procedural object; `normalize_mesh` gives a user's mesh the same conventions."""

    directory_name: str
    make_mesh: Callable[[np.random.Generator], Mesh]
    normalize_mesh: Callable[[Mesh], Mesh]


@dataclass(frozen=True)
class MeshScene:
    """Meshes in camera space. `reference_item` is the item in the pose of its reference image."""

    base: Mesh
    item: Mesh
    reference_item: Mesh
    base_azimuth: int | None = None
    item_azimuth: int | None = None


@dataclass(frozen=True)
class RenderTask:
    """`build_scene(base, item, azimuth, rng)` returns None if the item does not fit."""

    base: MeshCategory
    item: MeshCategory
    build_scene: Callable[[Mesh, Mesh, int, np.random.Generator], MeshScene | None]
    has_views: bool = False


def limit_basket_depth(basket: Mesh) -> Mesh:
    """Scale down the height of a basket that is deep enough to occlude its bottle entirely."""
    rim_height, radius = _estimate_rim(_sample_surface_points(basket, np.random.default_rng(0)))
    max_height = _BASKET.max_depth_ratio * radius
    return basket.scale_height(max_height / rim_height) if rim_height > max_height else basket


def place_bottle(basket: Mesh, bottle: Mesh, rng: np.random.Generator) -> Mesh | None:
    """Scale `bottle` to `basket` and rest it on the floor near the center. None if every pose collides."""
    config = _BOTTLE
    surface_points = _sample_surface_points(basket, rng)
    rim_height, radius = _estimate_rim(surface_points)
    bottle = bottle.scale(1 / bottle.compute_bounds()[1][1])
    band_radii = _compute_band_radii(bottle)
    height = min(
        config.height_per_rim_height * rim_height + config.height_per_radius * radius,
        config.max_bottle_radius * radius / band_radii.max(),
    ) * rng.uniform(*config.height_jitter)
    floor_points = _sample_floor_points(basket, rim_height, radius)
    tilt = rng.uniform(*config.tilt_degrees) * rng.choice([-1, 0, 0, 1])
    for attempt in range(config.max_attempts):
        # Each attempt is smaller and more upright. Odd attempts search farther from the center.
        yaw = rng.uniform(*config.yaw_degrees)
        rotation = make_rotation("y", yaw) @ make_rotation("z", tilt * config.tilt_decay**attempt)
        scale = height * config.scale_decay**attempt
        if attempt % 2:
            max_offset = min(config.offset_step + config.offset_step * attempt, config.max_offset)
        else:
            max_offset = config.offset_step / (1 + attempt)
        offset = rng.uniform(-max_offset, max_offset, 3) * radius
        position = offset - rotation[:, 1] * rim_height * config.pivot_height
        footprint_radius = max(band_radii[0] * scale, config.min_footprint_radius * radius)
        is_in_footprint = np.hypot(*(floor_points - position)[:, ::2].T) < footprint_radius
        floor_y = floor_points[is_in_footprint, 1].max(initial=0)
        position[1] = floor_y - scale * transform_vectors(bottle.triangles, rotation[1:2]).min()
        obstacles = surface_points[surface_points[:, 1] > floor_y + config.floor_tolerance * radius]
        if not _has_collision(transform_vectors(obstacles - position, rotation.T) / scale, band_radii):
            return bottle.scale(scale).rotate(rotation).translate(position)
    return None


def place_chair(table: Mesh, chair: Mesh, rng: np.random.Generator) -> Mesh:
    """Slide `chair` under `table` from -Z, by a sampled fraction of its depth or until contact."""
    config, size = _CHAIR, _CHAIR.resolution
    viewport = Viewport(0, config.viewport_center_y, config.viewport_extent)
    (chair_min, chair_max), table_min = chair.compute_bounds(), table.compute_bounds()[0]
    chair = chair.translate((rng.uniform(*config.lateral_jitter), 0, 0))

    def render_max_z(triangles: np.ndarray) -> np.ndarray:
        depth = rasterize_triangles(viewport.project_triangles(triangles, size), size).decode_depth()
        return depth.reshape(size, size).clip(config.background_depth) * viewport.extent / size

    # Dilated by one sample, so that thin parts cannot pass through each other.
    chair_max_z = cv2.dilate(render_max_z(chair.triangles), np.ones((3, 3), np.uint8))
    table_min_z = -render_max_z(table.triangles * np.array([1, 1, -1], np.float32))
    overlap = (chair_max[2] - chair_min[2]) * rng.uniform(*config.overlap_fraction)
    target_offset = table_min[2] - chair_max[2] + overlap
    max_offset = (table_min_z - chair_max_z).min() - config.clearance
    return chair.translate((0, 0, min(target_offset, max_offset)))


def _sample_surface_points(mesh: Mesh, rng: np.random.Generator) -> np.ndarray:
    """Return (N, 3) points: area-weighted samples, plus vertices, which cover thin wires of small area."""
    count = _BASKET.surface_point_count
    v0, v1, v2 = mesh.triangles.transpose(1, 0, 2)
    cumulative_areas = np.linalg.norm(np.cross(v1 - v0, v2 - v0), axis=1).cumsum()
    faces = np.searchsorted(cumulative_areas, np.linspace(0, cumulative_areas[-1], count, endpoint=False))
    samples = (rng.dirichlet([1, 1, 1], count)[:, None] @ mesh.triangles[faces])[:, 0]
    return np.concatenate([samples, v0[:: 1 + len(v0) // count]])


def _estimate_rim(surface_points: np.ndarray) -> tuple[float, float]:
    """Return the rim's height and radius, as quantiles over angular sectors so that handles are ignored."""
    count = _BASKET.sector_count
    x, y, z = surface_points.T
    distances = np.hypot(x, z)
    sectors = (np.arctan2(x, z) / (2 * np.pi) % 1 * count).astype(int) % count
    heights, radii = np.zeros((2, count))
    np.maximum.at(radii, sectors, distances)
    np.maximum.at(heights, sectors, y * (distances > _BASKET.min_wall_radius * radii[sectors]))
    return float(np.sort(heights)[count // 4]), float(np.median(radii))


def _sample_floor_points(basket: Mesh, rim_height: float, radius: float) -> np.ndarray:
    """Return (N, 3) points from a top-down depth map of the basket's lower faces."""
    size, viewport = _BASKET.floor_resolution, Viewport(0, 0, 2 * radius)
    is_low = basket.triangles[..., 1].T.copy().max(0) < _BASKET.max_floor_height * rim_height
    top_down = transform_vectors(basket.triangles[is_low], make_rotation("x", 90))
    depth_buffer = rasterize_triangles(viewport.project_triangles(top_down, size), size)
    covered = depth_buffer.find_covered_samples()
    z, x = np.array(np.divmod(covered, size)) - (size - 1) / 2
    return np.stack([x, depth_buffer.decode_depth()[covered], z], 1) * viewport.extent / size


def _compute_band_radii(bottle: Mesh) -> np.ndarray:
    """Return the maximum radius in each horizontal band, from the bottom up, of a bottle of height 1."""
    count = _BOTTLE.band_count
    x, y, z = bottle.triangles.T.copy()
    band_bottoms = np.arange(count)[:, None] / count
    is_in_band = (y.max(0) >= band_bottoms) & (y.min(0) <= band_bottoms + 1 / count)
    return (is_in_band * np.hypot(x, z).max(0)).max(1)


def _has_collision(points: np.ndarray, band_radii: np.ndarray) -> bool:
    """Whether any of `points` (N, 3), in the coordinates of a bottle of height 1, lies inside it."""
    x, y, z = points.T
    radii = band_radii[(y * len(band_radii)).astype(int).clip(0, len(band_radii) - 1)]
    is_within_height = (y > 0) & (y < _BOTTLE.collision_height)
    return bool((is_within_height & (np.hypot(x, z) < radii + _BOTTLE.collision_margin)).any())


def _build_bottle_scene(
    basket: Mesh, bottle: Mesh, azimuth: int, rng: np.random.Generator
) -> MeshScene | None:
    # Azimuths are mapped to near the front or back, where a basket's width and handles are visible.
    basket = to_camera_space(basket, (azimuth % 240 - 120) * _BASKET.azimuth_scale + azimuth // 240 * 180, 0)
    placed_bottle = place_bottle(basket, bottle, rng)
    if placed_bottle is None:
        return None
    elevation = rng.uniform(*BASKET_ELEVATION_RANGE)
    item = to_camera_space(placed_bottle, 0, elevation)
    return MeshScene(to_camera_space(basket, 0, elevation), item, item)


def _build_chair_scene(table: Mesh, chair: Mesh, azimuth: int, rng: np.random.Generator) -> MeshScene:
    reference_azimuth = int(rng.choice(AZIMUTHS))
    return MeshScene(
        to_camera_space(table, azimuth, FURNITURE_ELEVATION),
        to_camera_space(place_chair(table, chair, rng), azimuth, FURNITURE_ELEVATION),
        to_camera_space(chair, reference_azimuth, FURNITURE_ELEVATION),
        azimuth,
        reference_azimuth,
    )


def _normalize_height(mesh: Mesh, min_height: float = 1, max_height: float = 1) -> Mesh:
    """A height outside the range implies a unit other than meters; scale it to the range's midpoint."""
    height = mesh.compute_bounds()[1][1]
    return mesh if min_height <= height <= max_height else mesh.scale((min_height + max_height) / 2 / height)


def _normalize_table(mesh: Mesh) -> Mesh:
    # A desk's front (+Z) is the seating side, and chairs are placed at -Z.
    return to_camera_space(_normalize_height(mesh, *_TABLE_HEIGHT_RANGE), 180, 0)


TASKS = {
    "bottle-basket": RenderTask(
        MeshCategory("baskets", make_basket, lambda mesh: limit_basket_depth(_normalize_height(mesh))),
        MeshCategory("bottles", make_bottle, _normalize_height),
        _build_bottle_scene,
    ),
    "chair-table": RenderTask(
        MeshCategory("tables", make_table, _normalize_table),
        MeshCategory("chairs", make_chair, lambda mesh: _normalize_height(mesh, *_CHAIR_HEIGHT_RANGE)),
        _build_chair_scene,
        has_views=True,
    ),
}
