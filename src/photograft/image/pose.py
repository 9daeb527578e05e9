"""Item poses: the anchor's x and y in pixels, the log size, and the in-plane angle in radians.

Size is the square root of the area of the unrotated item's box. Poses are arrays of shape (..., 4).
"""

from dataclasses import dataclass

import numpy as np

from photograft.arrays import to_scalar, xp
from photograft.errors import PictureError
from photograft.image.color import extract_alpha
from photograft.image.geometry import (
    Box,
    compute_box_center,
    compute_opaque_box,
    compute_transform_angle,
    compute_transform_scale,
    make_similarity,
    transform_points,
)
from photograft.image.resample import crop_image, resize_channels

SILHOUETTE_SIDE = 8


@dataclass(frozen=True)
class ItemGeometry:
    """The item as an input to placement, which is invariant to its colors, resolution and padding."""

    box: Box
    """Bounds of the opaque pixels."""
    anchor: np.ndarray
    """(2,): the center of `box` if items rotate, or else its bottom center."""
    silhouette: np.ndarray
    """(SILHOUETTE_SIDE, SILHOUETTE_SIDE) float32, 0 to 1: the alpha inside `box`."""
    azimuth: float | None

    @classmethod
    def from_rgba(cls, item: np.ndarray, has_rotation: bool, azimuth: float | None = None) -> ItemGeometry:
        box = compute_opaque_box(item)
        if box is None:
            raise PictureError("The item is fully transparent; at least one pixel must have alpha above 0.")
        _, y0, _, y1 = box
        anchor = compute_box_center(box) + xp.array([0, 0 if has_rotation else (y1 - y0) / 2])
        alpha = extract_alpha(crop_image(item, box))
        return cls(box, anchor, resize_channels(alpha, (SILHOUETTE_SIDE,) * 2) / np.float32(255), azimuth)

    @property
    def size_wh(self) -> np.ndarray:
        return xp.subtract(self.box[2:], self.box[:2])

    @property
    def size(self) -> float:
        return to_scalar(xp.sqrt(self.size_wh.prod()))

    @property
    def log_aspect_ratio(self) -> float:
        return to_scalar(xp.log(self.size_wh[0] / self.size_wh[1]))

    def to_pose(self, matrix: np.ndarray) -> np.ndarray:
        """Return the pose (4,) of the item under `matrix` (2, 3), which may mirror it."""
        log_size = xp.log(self.size * compute_transform_scale(matrix))
        return xp.array([*transform_points(matrix, self.anchor), log_size, compute_transform_angle(matrix)])

    def to_matrix(self, pose: np.ndarray) -> np.ndarray:
        """Return the similarity transform (2, 3) that maps the item's pixels to `pose` (4,)."""
        return make_similarity(self.anchor, pose[:2], xp.exp(pose[2]) / self.size, pose[3])

    def compute_boxes(self, poses: np.ndarray) -> np.ndarray:
        """Return the box (x0, y0, x1, y1) for each of `poses` (..., 4), ignoring its angle."""
        corners = xp.subtract(self.box, 0.5) - xp.concatenate([self.anchor] * 2)
        return xp.concatenate([poses[..., :2]] * 2, -1) + 0.5 + corners * xp.exp(poses[..., 2:3]) / self.size


def transform_poses(poses: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Map `poses` (..., 4) through the similarity transform `matrix` (2, 3), which may mirror them."""
    handedness = xp.sign(xp.linalg.det(matrix[:, :2]))
    log_sizes = poses[..., 2:3] + xp.log(compute_transform_scale(matrix))
    angles = handedness * poses[..., 3:] + compute_transform_angle(matrix)
    return xp.concatenate([transform_points(matrix, poses[..., :2]), log_sizes, angles], -1)
