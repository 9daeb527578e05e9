"""Boxes, and affine transforms as (2, 3) matrices. As in OpenCV, pixel centers have integer coordinates."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from photograft.arrays import primitive, to_scalar, xp
from photograft.image.color import extract_alpha

type Point = Sequence[float] | np.ndarray
FloatBox = tuple[float, float, float, float]
"""x0, y0, x1, y1, along pixel edges: (0, 0, 1, 1) is the first pixel."""
Size = tuple[int, int]
"""Width and height."""
Box = tuple[int, int, int, int]
"""x0, y0, x1, y1 in pixels; x1 and y1 are exclusive."""


def get_image_size(image: np.ndarray) -> Size:
    return image.shape[1], image.shape[0]


def make_translation(x: float = 0, y: float = 0) -> np.ndarray:
    return xp.array([[1, 0, x], [0, 1, y]], float)


def make_similarity(
    source: Point, target: Point, scale: float = 1, angle: float = 0, mirrored: bool = False
) -> np.ndarray:
    """Return the similarity transform that maps `source` to `target`. `angle` is in radians, clockwise."""
    cos, sin = scale * xp.cos(angle), scale * xp.sin(angle)
    linear = xp.array([[cos, -sin], [sin, cos]]) * xp.array([-1 if mirrored else 1, 1])
    return xp.column_stack([linear, xp.asarray(target) - linear @ xp.asarray(source)])


def make_horizontal_flip(width: int) -> np.ndarray:
    return make_similarity((0, 0), (width - 1, 0), mirrored=True)


def make_box_transform(source: FloatBox, target: FloatBox) -> np.ndarray:
    """Return the axis-aligned transform that maps the box `source` onto `target`."""
    scale = xp.subtract(target[2:], target[:2]) / xp.subtract(source[2:], source[:2])
    return xp.column_stack([xp.diag(scale), compute_box_center(target) - scale * compute_box_center(source)])


def make_resize_transform(from_wh: tuple[int, int], to_wh: tuple[int, int]) -> np.ndarray:
    return make_box_transform((0, 0, *from_wh), (0, 0, *to_wh))


def compose_transforms(*matrices: np.ndarray) -> np.ndarray:
    """Return the transform that applies `matrices` from first to last."""
    result = make_translation()
    for matrix in matrices:
        result = matrix @ _to_homogeneous(result)
    return result


@primitive
def invert_transform(matrix: np.ndarray) -> np.ndarray:
    return xp.linalg.inv(_to_homogeneous(matrix))[:2]


def transform_points(matrix: np.ndarray, points: Point) -> np.ndarray:
    return xp.asarray(points) @ matrix[:, :2].T + matrix[:, 2]


def transform_box(matrix: np.ndarray, box: FloatBox) -> FloatBox:
    """Return the axis-aligned bounds of `box` under `matrix`."""
    x0, y0, x1, y1 = xp.subtract(box, 0.5)
    corners = transform_points(matrix, xp.array([[x0, y0], [x1, y0], [x0, y1], [x1, y1]])) + 0.5
    (left, top), (right, bottom) = xp.amin(corners, 0), xp.amax(corners, 0)
    return to_scalar(left), to_scalar(top), to_scalar(right), to_scalar(bottom)


def compute_transform_scale(matrix: np.ndarray) -> float:
    return to_scalar(xp.sqrt(abs(xp.linalg.det(matrix[:, :2]))))


def compute_transform_angle(matrix: np.ndarray) -> float:
    """Return the rotation of the vertical axis in radians, so that a horizontal flip gives 0."""
    return to_scalar(xp.arctan2(-matrix[0, 1], matrix[1, 1]))


def compute_axis_scales(matrix: np.ndarray) -> np.ndarray:
    """Return the factors (2,) by which `matrix` scales the source's x and y axes."""
    return xp.sqrt(xp.square(matrix[:, :2]).sum(0))


def compute_isotropy(matrix: np.ndarray) -> float:
    """Return the smaller axis scale over the larger: 1 for a similarity transform."""
    scales = compute_axis_scales(matrix)
    return to_scalar(scales.min() / scales.max())


def compute_box_center(box: FloatBox) -> np.ndarray:
    return xp.add(box[:2], box[2:]) / 2 - 0.5


def compute_box_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the pairwise IoU (N, M) of the xyxy boxes `first` (N, 4) and `second` (M, 4)."""
    # One axis at a time: NumPy is slow along an axis of length two.
    rows, columns = xp.ascontiguousarray(first.T, float)[..., None], xp.ascontiguousarray(second.T, float)
    intersection, height = (
        (xp.minimum(rows[axis + 2], columns[axis + 2]) - xp.maximum(rows[axis], columns[axis])).clip(0)
        for axis in (0, 1)
    )
    intersection *= height
    union = xp.add(*((x1 - x0) * (y1 - y0) for x0, y0, x1, y1 in (rows, columns)))
    union -= intersection
    intersection /= union
    return intersection


def intersect_boxes(first: Box, second: Box) -> Box | None:
    x0, y0 = max(first[0], second[0]), max(first[1], second[1])
    x1, y1 = min(first[2], second[2]), min(first[3], second[3])
    return (x0, y0, x1, y1) if x1 > x0 and y1 > y0 else None


def compute_pixel_bounds(box: tuple[float, ...], size_wh: tuple[int, int]) -> Box | None:
    """Round `box` outward and clip it to `size_wh`. Return None if the result is empty."""
    bounds = math.floor(box[0]), math.floor(box[1]), math.ceil(box[2]), math.ceil(box[3])
    return intersect_boxes(bounds, (0, 0, *size_wh))


def make_box_slices(box: Box, origin_xy: tuple[int, int] = (0, 0)) -> tuple[slice, slice]:
    """Return the row and column slices of `box` in an array whose first pixel is at `origin_xy`."""
    x, y = origin_xy
    return slice(box[1] - y, box[3] - y), slice(box[0] - x, box[2] - x)


@primitive
def compute_mask_box(mask: np.ndarray, threshold: float = 127) -> Box | None:
    """Return the box of the pixels above `threshold` in uint8 `mask` (H, W), or None if there are none."""
    x, y, width, height = cv2.boundingRect((mask > threshold).view(np.uint8))
    return (x, y, x + width, y + height) if width else None


def compute_opaque_box(image: np.ndarray) -> Box | None:
    """Return the box of the pixels above half the maximum alpha, so that a translucent object has one."""
    if image.shape[2] == 3:
        return 0, 0, *get_image_size(image)
    alpha = extract_alpha(image)
    return compute_mask_box(alpha, to_scalar(alpha.max()) // 2)


def _to_homogeneous(matrix: np.ndarray) -> np.ndarray:
    return xp.concatenate([matrix, xp.array([[0.0, 0.0, 1.0]])])
