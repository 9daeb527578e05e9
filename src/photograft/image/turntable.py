"""Geometry of turntable views under an orthographic camera: rotations, visual hulls and symmetry tests.

In a view, x points right, y down and z toward the camera, in pixels. Angles are in degrees.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from photograft.image.geometry import compose_transforms, compute_box_center, get_image_size, make_translation
from photograft.image.masks import compute_mask_iou
from photograft.image.resample import limit_longest_side

type Silhouettes = Mapping[float, np.ndarray]
"""One object's uint8 alpha (H, W), by azimuth."""


@dataclass(frozen=True)
class HullConfig:
    alpha_threshold: int = 40
    """Low, since a single view that misses a thin part would carve it away."""
    search_resolution: int = 56
    search_view_count: int = 12
    coarse_elevations: range = range(0, 61, 6)
    fine_elevation_offsets: range = range(-4, 5)


@dataclass(frozen=True)
class SymmetryConfig:
    min_shape_iou: float = 0.85
    fine_sigma: float = 0.7
    coarse_sigma: float = 3.0
    max_detail_difference: int = 20
    """In 8-bit levels."""
    max_mismatch_fraction: float = 0.001
    """Of the compared pixels, in the worst view."""
    alignment_shifts: tuple[int, ...] = (0, -1, 1)


HULL_CONFIG, SYMMETRY_CONFIG = HullConfig(), SymmetryConfig()
_INVERSE_GOLDEN_RATIO = 0.618
_MIN_ALPHA = 1e-3


@lru_cache(4096)
def make_view_rotation(azimuth: float, elevation: float) -> np.ndarray:
    """Return the (3, 3) matrix from object axes (Y up, front +Z) to view axes."""
    rotation = Rotation.from_euler("yx", (azimuth, elevation), degrees=True).as_matrix()
    return (rotation * [[1], [-1], [1]]).astype(np.float32)


def make_relative_rotation(azimuth_delta: float, elevation: float) -> np.ndarray:
    """Return the (3, 3) matrix from the axes of any view to those of the view `azimuth_delta` further."""
    return make_view_rotation(azimuth_delta, elevation) @ make_view_rotation(0, elevation).T


def wrap_degrees(degrees: np.ndarray | float) -> np.ndarray:
    """Wrap `degrees` to [-180, 180)."""
    return (np.asarray(degrees) + 180) % 360 - 180


@dataclass(frozen=True)
class VisualHull:
    """The points that project into every silhouette. It provides depth targets without labels."""

    points: np.ndarray
    """(3, N), in object axes."""
    origin: np.ndarray
    """The x and y to which the object's origin projects in every view."""
    elevation: float

    @classmethod
    def from_silhouettes(cls, silhouettes: Silhouettes, elevation: float) -> VisualHull:
        """Compute the hull by space carving, starting from the extrusion of the first view."""
        x, y, width, height = _compute_union_rectangle(silhouettes)
        origin = compute_box_center((x, y, x + width, y + height)).astype(np.float32)
        azimuths = sorted(silhouettes)
        rows, columns = np.nonzero(silhouettes[azimuths[0]] > HULL_CONFIG.alpha_threshold)
        radius = np.hypot(width, height) / 2
        depths = np.arange(-radius, radius, dtype=np.float32)
        points = np.empty((len(rows), len(depths), 3), np.float32)
        points[..., :2], points[..., 2] = (np.stack([columns, rows], 1) - origin)[:, None], depths
        points = points.reshape(-1, 3) @ make_view_rotation(azimuths[0], elevation)
        # In low-discrepancy order, since a view that is far from the previous ones removes the most points.
        for index in np.argsort((np.arange(len(azimuths)) * _INVERSE_GOLDEN_RATIO) % 1)[::-1]:
            mask = np.pad(silhouettes[azimuths[index]] > HULL_CONFIG.alpha_threshold, 1)
            projection = make_view_rotation(azimuths[index], elevation)[:2]
            columns, rows = np.rint(projection @ points.T + origin[:, None] + 1)
            rows, columns = rows.clip(0, mask.shape[0] - 1), columns.clip(0, mask.shape[1] - 1)
            points = points[mask[rows.astype(int), columns.astype(int)]]
        return cls(points.T.copy(), origin, elevation)

    def render_depth(self, azimuth: float, matrix: np.ndarray, size_wh: tuple[int, int]) -> np.ndarray:
        """Return the z-buffer (H, W) of the view at `azimuth`, warped by `matrix`; -inf where it is empty."""
        width, height = size_wh
        view_points = make_view_rotation(azimuth, self.elevation) @ self.points
        to_pixels = compose_transforms(make_translation(*self.origin), matrix).astype(np.float32)
        x, y = to_pixels[:, :2] @ view_points[:2] + (to_pixels[:, 2:] + 0.5)
        indices = y.clip(0, height - 1).astype(int) * width + x.clip(0, width - 1).astype(int)
        z_buffer = np.full(width * height, -np.inf, np.float32)
        np.maximum.at(z_buffer, indices, view_points[2])
        return z_buffer.reshape(height, width)


def estimate_elevation(objects: Sequence[Silhouettes]) -> tuple[float, float]:
    """Return the elevation at which the hulls cover their silhouettes best, and that coverage in [0, 1]."""
    config = HULL_CONFIG
    downsampled_objects = [
        {
            azimuth: limit_longest_side(alpha, config.search_resolution)
            for azimuth, alpha in sorted(views.items())[:: len(views) // config.search_view_count or 1]
        }
        for views in objects
    ]

    def compute_coverage(elevation: float) -> float:
        fractions = []
        for silhouettes in downsampled_objects:
            hull = VisualHull.from_silhouettes(silhouettes, elevation)
            for azimuth, alpha in silhouettes.items():
                is_covered = np.isfinite(
                    hull.render_depth(azimuth, make_translation(), get_image_size(alpha))
                )
                fractions.append(alpha[is_covered].sum() / max(alpha.sum(), 1))
        return float(np.mean(fractions))

    coarse_elevation = max(config.coarse_elevations, key=compute_coverage)
    candidates = [coarse_elevation + offset for offset in config.fine_elevation_offsets]
    coverage, elevation = max((compute_coverage(candidate), candidate) for candidate in candidates)
    return elevation, coverage


def has_symmetric_shape(objects: Sequence[Silhouettes]) -> bool:
    """Whether the median silhouette, mirrored, matches the one at the negated azimuth."""
    ious = []
    for silhouettes in objects:
        x, _, width, _ = _compute_union_rectangle(silhouettes)
        masks = {azimuth: alpha[:, x : x + width] > 127 for azimuth, alpha in silhouettes.items()}
        ious += [
            compute_mask_iou(mask[:, ::-1], masks[-azimuth % 360])
            for azimuth, mask in masks.items()
            if -azimuth % 360 in masks
        ]
    return bool(ious and np.median(ious) > SYMMETRY_CONFIG.min_shape_iou)


def has_symmetric_texture(views: Mapping[float, np.ndarray]) -> bool:
    """Whether each RGBA view, mirrored, matches the view at the negated azimuth.

    The worst view decides, because a logo is visible in only a few. Too few view pairs give False.
    """
    silhouettes = extract_silhouettes(views)
    paired_azimuths = [azimuth for azimuth in views if -azimuth % 360 in views]
    if 2 * len(paired_azimuths) <= len(views) or not has_symmetric_shape([silhouettes]):
        return False
    x, y, width, height = _compute_union_rectangle(silhouettes)
    crop = np.s_[y : y + height, x : x + width]
    return all(
        _compute_mismatch_fraction(views[azimuth][crop], cv2.flip(views[-azimuth % 360][crop], 1))
        <= SYMMETRY_CONFIG.max_mismatch_fraction
        for azimuth in paired_azimuths
        if azimuth <= 180
    )


def extract_silhouettes(views: Mapping[float, np.ndarray]) -> Silhouettes:
    return {azimuth: cv2.extractChannel(view, 3) for azimuth, view in views.items()}


def _compute_union_rectangle(silhouettes: Silhouettes) -> Sequence[int]:
    """Return the x, y, width and height that bound all `silhouettes`."""
    return cv2.boundingRect(np.maximum.reduce([*silhouettes.values()]))


def _compute_mismatch_fraction(first: np.ndarray, second: np.ndarray) -> float:
    """Return the fraction of opaque pixels whose detail differs, at the best horizontal alignment."""
    config, fractions = SYMMETRY_CONFIG, []
    first_detail, second_detail = _extract_detail(first), _extract_detail(second)
    for shift in config.alignment_shifts:
        is_opaque = (first[..., 3] == 255) & (np.roll(second[..., 3], shift, 1) == 255)
        difference = np.abs(first_detail - np.roll(second_detail, shift, 1))[is_opaque]
        fractions.append((difference.max(1) > config.max_detail_difference).mean() if difference.size else 1)
    return float(min(fractions))


def _extract_detail(view: np.ndarray) -> np.ndarray:
    """Apply an alpha-weighted difference of Gaussians, which removes smooth shading from a side light."""
    weighted = view.astype(np.float32)
    weighted[..., :3] *= weighted[..., 3:]
    sigmas = SYMMETRY_CONFIG.fine_sigma, SYMMETRY_CONFIG.coarse_sigma
    fine, coarse = (cv2.GaussianBlur(weighted, (0, 0), sigma) for sigma in sigmas)
    return fine[..., :3] / (fine[..., 3:] + _MIN_ALPHA) - coarse[..., :3] / (coarse[..., 3:] + _MIN_ALPHA)
