"""The placement network's input views, for training and inference: framing and region erasing."""

from dataclasses import dataclass

import cv2
import numpy as np

from photograft.arrays import primitive, xp
from photograft.base_kind import BaseKind
from photograft.config import DatasetStatistics
from photograft.image.color import premultiply_alpha
from photograft.image.geometry import (
    FloatBox,
    Size,
    compose_transforms,
    compute_box_center,
    invert_transform,
    make_similarity,
    transform_box,
    transform_points,
)
from photograft.image.masks import dilate_mask
from photograft.image.pose import ItemGeometry
from photograft.image.resample import compute_size_for_area, warp_image
from photograft.models.placement import STRIDE


@dataclass(frozen=True)
class ViewConfig:
    background_level: int = 128
    """The gray level behind an object base."""
    erase_margin_range: tuple[float, float] = (0.06, 0.5)
    """Bounds of the random margin on each side of an erased region, in item sizes."""
    erase_padding: float = 1.5
    """Added to that margin, in pixels."""
    erase_angle_std: float = 0.1
    fill_radius: int = 2
    """An erased region is filled with the mean color of a boundary of this width."""


CONFIG = ViewConfig()
_MAX_COORDINATE = 1e4  # keeps polygon vertices within OpenCV's fixed-point range


def compute_view_transform(
    base_box: FloatBox, statistics: DatasetStatistics, resolution: int
) -> tuple[np.ndarray, Size]:
    """Return the similarity transform (2, 3) from the base's pixels to the view's, and the view's size.

    The base keeps its aspect ratio, and an object base gets a margin that contains the items.
    """
    base_kind, extent = statistics.base_kind, xp.subtract(base_box[2:], base_box[:2])
    if not base_kind.contains_item:
        extent = xp.array([extent.max() * statistics.placement_extent] * 2)
    size = compute_size_for_area(tuple(extent), resolution * base_kind.placement_resolution_scale, 2 * STRIDE)
    scale = xp.divide(size, extent).min()
    return make_similarity(compute_box_center(base_box), xp.divide(size, 2) - 0.5, scale), size


def render_base_view(base: np.ndarray, matrix: np.ndarray, size_wh: Size, base_kind: BaseKind) -> np.ndarray:
    """Warp the RGB or RGBA `base` over gray. Return (H, W, 4) uint8, with the base's alpha last."""
    border = cv2.BORDER_REPLICATE if base_kind.replicates_border else cv2.BORDER_CONSTANT
    view = (
        premultiply_alpha(warp_image(base, matrix, size_wh, border))
        if base.shape[2] == 3
        else warp_image(premultiply_alpha(base), matrix, size_wh, border)
    )
    return fill_background(view, CONFIG.background_level)


@primitive
def fill_background(view: np.ndarray, level: int) -> np.ndarray:
    """Composite the premultiplied uint8 `view` (H, W, 4) over gray of `level`, keeping its alpha."""
    background = cv2.convertScaleAbs(~view[..., 3], alpha=level / 255)
    return cv2.add(view, cv2.merge([background, background, background, np.zeros_like(background)]))


def erase_region(
    view: np.ndarray, geometry: ItemGeometry, pose: np.ndarray, has_rotation: bool, rng: np.random.Generator
) -> None:
    """Fill a rectangle around the item at `pose` in `view` (H, W, 4), in place.

    Its margins and angle are random, so that its outline does not leak the pose. Distractors are erased
    by this function too, so that only the context distinguishes them from the true region.
    """
    angle = pose[3] + has_rotation * rng.normal(0, CONFIG.erase_angle_std)
    rotation = make_similarity((0, 0), (0, 0), angle=angle)
    to_unrotated = compose_transforms(geometry.to_matrix(pose), invert_transform(rotation))
    margins = rng.uniform(*CONFIG.erase_margin_range, 4) * np.exp(pose[2]) + CONFIG.erase_padding
    x0, y0, x1, y1 = transform_box(to_unrotated, geometry.box) + margins * [-1, -1, 1, 1] - 0.5
    corners = transform_points(rotation, np.array([[x0, y0], [x1, y0], [x1, y1], [x0, y1]]))
    region = np.zeros(view.shape[:2], np.uint8)
    cv2.fillConvexPoly(region, np.rint(corners.clip(-_MAX_COORDINATE, _MAX_COORDINATE)).astype(np.int32), 1)
    boundary = dilate_mask(region, CONFIG.fill_radius) - region
    view[region.view(bool)] = (*cv2.mean(view, boundary)[:3], 255)
