"""Mask metrics, morphology and push-pull inpainting."""

import cv2
import numpy as np

from photograft.arrays import primitive, xp

BACKGROUND_LABEL, BASE_LABEL, ITEM_LABEL = 0, 1, 2
"""The values of a label map."""
PixelIndices = tuple[np.ndarray, np.ndarray]
"""Rows and columns."""

_MIN_WEIGHT = 1e-6
_SATURATING_WEIGHT = 0.25  # a coarse pixel is fully known once this fraction of it is


def compute_mask_iou(first: np.ndarray, second: np.ndarray) -> float:
    """Return the IoU of two boolean masks; 1 if both are empty."""
    union = np.count_nonzero(first | second)
    return np.count_nonzero(first & second) / union if union else 1.0


def find_nonzero_pixels(mask: np.ndarray) -> PixelIndices:
    """Return `np.nonzero(mask)` for a 2D `mask`, several times faster."""
    return np.divmod(np.flatnonzero(mask), mask.shape[1])


def remove_small_regions(mask: np.ndarray, min_area_fraction: float) -> np.ndarray:
    """Remove the components of boolean `mask` whose area is below `min_area_fraction` of the largest."""
    _, components, statistics, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    areas = statistics[:, cv2.CC_STAT_AREA]
    areas[0] = 0
    return mask & (areas >= min_area_fraction * areas.max())[components]


def dilate_mask(mask: np.ndarray, radius: int) -> np.ndarray:
    """Dilate uint8 `mask` with a square of side `2 * abs(radius) + 1`; erode it if `radius` < 0."""
    kernel = np.ones((2 * abs(radius) + 1,) * 2, np.uint8)
    return cv2.dilate(mask, kernel) if radius >= 0 else cv2.erode(mask, kernel)


def compute_signed_distance(mask: np.ndarray) -> np.ndarray:
    """Return the distance in pixels to the boundary of boolean `mask`: positive inside, negative outside."""
    inner_distance, outer_distance = (
        np.minimum(cv2.distanceTransform(region.view(np.uint8), cv2.DIST_L2, 3), sum(mask.shape))
        for region in (mask, ~mask)
    )
    return inner_distance - outer_distance


def inpaint_region(image: np.ndarray, region: np.ndarray) -> np.ndarray:
    """Inpaint uint8 `image` where `region` (H, W) is nonzero."""
    return cv2.convertScaleAbs(inpaint_push_pull(image.astype(np.float32), (region == 0).astype(np.float32)))


def inpaint_push_pull(image: np.ndarray, known_mask: np.ndarray) -> np.ndarray:
    """Fill float32 `image` by push-pull interpolation where float32 `known_mask` (H, W) is 0."""
    weights = known_mask if image.ndim == 2 else cv2.merge([known_mask] * image.shape[2])
    return _interpolate_pyramid(image * weights, weights)


def _interpolate_pyramid(sums: np.ndarray, weights: np.ndarray) -> np.ndarray:
    if max(sums.shape[:2]) == 1:
        return sums / xp.maximum(weights, _MIN_WEIGHT)
    coarse_sums, coarse_weights = downsample_gaussian(sums), downsample_gaussian(weights)
    gain = 1 / xp.maximum(coarse_weights, _SATURATING_WEIGHT)
    coarse_estimate = _interpolate_pyramid(coarse_sums * gain, coarse_weights * gain)
    return sums + (1 - weights) * upsample_bilinear(coarse_estimate, (sums.shape[1], sums.shape[0]))


@primitive
def downsample_gaussian(image: np.ndarray) -> np.ndarray:
    """Return the next level of the Gaussian pyramid of `image`."""
    return cv2.pyrDown(image)


@primitive
def upsample_bilinear(image: np.ndarray, size_wh: tuple[int, int]) -> np.ndarray:
    return cv2.resize(image, size_wh)
