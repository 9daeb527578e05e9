"""Antialiased resizing and affine warping."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from photograft.arrays import primitive, to_size, xp
from photograft.image.color import premultiply_alpha
from photograft.image.geometry import (
    Size,
    compose_transforms,
    compute_axis_scales,
    get_image_size,
    make_resize_transform,
)


@dataclass(frozen=True)
class ResampleConfig:
    min_halving_ratio: int = 4
    min_cropping_ratio: int = 10
    min_cropping_value_count: int = 4_000_000
    """An image this large, downscaled by `min_cropping_ratio`, may lose an odd last row to be halved."""
    max_aspect_ratio: float = 8.0
    aliasing_scale: float = 0.7
    """Below it, bilinear sampling needs an area prefilter."""
    oversampling: float = 1.2
    """Prefiltered pixels per output pixel, along each axis."""


_CONFIG = ResampleConfig()


def resize_image(image: np.ndarray, size_wh: Size) -> np.ndarray:
    """Resize `image` with antialiasing. RGBA is filtered premultiplied, so that no hidden color bleeds in."""
    if get_image_size(image) == size_wh:
        return image
    if image.shape[2:] == (4,):
        resized = resize_channels(cv2.cvtColor(image, cv2.COLOR_RGBA2mRGBA), size_wh)
        return cv2.cvtColor(resized, cv2.COLOR_mRGBA2RGBA)
    return resize_channels(image, size_wh)


@primitive
def resize_channels(planes: np.ndarray, size_wh: Size) -> np.ndarray:
    """Like `resize_image`, but no channel is treated as alpha."""
    # Exact halving is several times as fast as an area filter of any other ratio.
    while (
        ratio := min(planes.shape[1] / size_wh[0], planes.shape[0] / size_wh[1])
    ) >= _CONFIG.min_halving_ratio:
        even_crop = planes[: planes.shape[0] & ~1, : planes.shape[1] & ~1]
        can_crop = ratio >= _CONFIG.min_cropping_ratio and even_crop.size >= _CONFIG.min_cropping_value_count
        if even_crop.shape != planes.shape and not can_crop:
            break
        planes = cv2.resize(even_crop, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    is_downscale = size_wh[0] < planes.shape[1] or size_wh[1] < planes.shape[0]
    return cv2.resize(planes, size_wh, interpolation=cv2.INTER_AREA if is_downscale else cv2.INTER_LINEAR)


def scale_size(size_wh: Size, scale: float) -> Size:
    return to_size(xp.maximum(xp.round(xp.array(size_wh) * scale), 1))


def limit_longest_side(image: np.ndarray, longest_side: int) -> np.ndarray:
    """Downscale `image` so that neither side exceeds `longest_side`."""
    return resize_image(image, scale_size(get_image_size(image), min(1, longest_side / max(image.shape[:2]))))


def compute_size_for_area(size_wh: Size, side: float, multiple: int = 1) -> Size:
    """Return a size with an area near `side ** 2` and the aspect ratio of `size_wh`, limited to 8:1."""
    aspect_root = xp.sqrt(xp.divide(*size_wh).clip(1 / _CONFIG.max_aspect_ratio, _CONFIG.max_aspect_ratio))
    columns, rows = to_size(
        xp.maximum(xp.round(xp.array([side * aspect_root, side / aspect_root]) / multiple), 1)
    )
    return columns * multiple, rows * multiple


def limit_area(image: np.ndarray, side: float) -> np.ndarray:
    """Downscale `image` to at most about `side ** 2` pixels, preserving its aspect ratio."""
    width, height = get_image_size(image)
    return resize_image(image, scale_size((width, height), min(1, side / math.sqrt(width * height))))


def warp_image(
    planes: np.ndarray, matrix: np.ndarray, size_wh: Size, border: int = cv2.BORDER_CONSTANT
) -> np.ndarray:
    """Warp `planes` by `matrix`, with an area prefilter against aliasing. No channel is treated as alpha."""
    scales, source_size = compute_axis_scales(matrix), get_image_size(planes)
    reduction = xp.where(
        scales.min() < _CONFIG.aliasing_scale, xp.minimum(scales * _CONFIG.oversampling, 1), 1.0
    )
    filtered_size = to_size(xp.ceil(reduction * xp.array(source_size)))
    matrix = compose_transforms(make_resize_transform(filtered_size, source_size), matrix)
    return warp_bilinear(reduce_image(planes, filtered_size), matrix, size_wh, border)


@primitive
def reduce_image(planes: np.ndarray, size_wh: Size) -> np.ndarray:
    """Area-resize `planes` to `size_wh`, which is at most their size, without a copy if it is equal."""
    return planes if size_wh == get_image_size(planes) else resize_channels(planes, size_wh)


@primitive
def crop_image(image: np.ndarray, box: Sequence[float] | np.ndarray) -> np.ndarray:
    """Return the pixels in `box`: whole numbers x0, y0, x1, y1 that lie within `image`."""
    x0, y0, x1, y1 = map(int, box)
    return image[y0:y1, x0:x1]


@primitive
def warp_bilinear(planes: np.ndarray, matrix: np.ndarray, size_wh: Size, border: int) -> np.ndarray:
    return cv2.warpAffine(planes, matrix, size_wh, flags=cv2.INTER_LINEAR, borderMode=border)


def warp_rgba(rgba: np.ndarray, matrix: np.ndarray, size_wh: Size) -> np.ndarray:
    """Warp straight-alpha `rgba`. It is filtered premultiplied, so that no hidden color bleeds in."""
    return cv2.cvtColor(warp_image(premultiply_alpha(rgba), matrix, size_wh), cv2.COLOR_mRGBA2RGBA)
