"""Losses of the placement network."""

from dataclasses import dataclass

import torch
from torch import Tensor

from photograft.image.geometry import Size
from photograft.losses.common import compute_weighted_mean
from photograft.models.placement import STRIDE, PlacementMap, compute_cell_centers


@dataclass(frozen=True)
class PlacementLossConfig:
    target_sigma: float = 0.7
    """Of the Gaussian classification target. This and the next two are in cells."""
    regression_sigma: float = 1.0
    row_sigma: float = 0.5
    min_regression_weight: float = 0.01
    """A cell with a higher regression weight is supervised even if it is in the ignore mask."""
    pose_weight: float = 4.0
    perspective_weight: float = 2.0
    negative_weight: float = 0.2
    position_weight: float = 2
    min_item_size: int = 3 * STRIDE
    """Position errors are relative to the item's size, clamped to at least this many pixels."""


CONFIG = PlacementLossConfig()


def compute_placement_losses(
    prediction: PlacementMap, target_poses: Tensor, ignore_mask: Tensor, size: Size, has_ground_plane: bool
) -> dict[str, Tensor]:
    """Classify the cell and regress the pose; a pixel loss would have no gradient until the shapes overlap.

    Args:
        prediction: The network's output for N views.
        target_poses: (N, 4), in the views' pixels.
        ignore_mask: (N, cells) bool, the cells that are excluded from classification.
        size: The views' width and height.
        has_ground_plane: Also supervise the size along the target's row, where depth is constant.
    """
    targets = target_poses[:, None]
    offsets = (torch.from_numpy(compute_cell_centers(size)).to(targets.device) - targets[..., :2]) / STRIDE
    squared_distances = offsets.square().sum(2)
    target_probabilities = _compute_gaussian_weights(squared_distances, CONFIG.target_sigma)
    weights = _compute_gaussian_weights(squared_distances, CONFIG.regression_sigma)
    is_near = weights > CONFIG.min_regression_weight
    log_probabilities = prediction.suppress_cells(ignore_mask & ~is_near).compute_log_probabilities()[:, :-1]
    losses = {"place": -(target_probabilities * log_probabilities).sum(1).mean()}
    pose_errors = _compute_pose_errors(prediction.poses, targets)
    losses["pose"] = CONFIG.pose_weight * compute_weighted_mean(pose_errors, weights)
    if has_ground_plane:
        row_weights = _compute_gaussian_weights(offsets[..., 1].square(), CONFIG.row_sigma)
        size_errors = (prediction.poses - targets)[..., 2].abs()
        losses["perspective"] = CONFIG.perspective_weight * compute_weighted_mean(size_errors, row_weights)
    return losses


def compute_negative_loss(prediction: PlacementMap, index: int) -> Tensor:
    """Return the weighted cross-entropy of "no valid placement" for the view at `index`."""
    return -CONFIG.negative_weight * prediction.compute_log_probabilities()[index, -1]


def _compute_pose_errors(poses: Tensor, targets: Tensor) -> Tensor:
    """Sum the L1 errors of position, log size and angle, each scaled roughly to the IoU that it costs."""
    difference = poses - targets
    position_error = difference[..., :2].abs().sum(-1) / targets[..., 2].exp().clamp(min=CONFIG.min_item_size)
    angle_error = (difference[..., 3] + torch.pi).remainder(2 * torch.pi) - torch.pi
    return CONFIG.position_weight * position_error + difference[..., 2].abs() + angle_error.abs()


def _compute_gaussian_weights(squared_distances: Tensor, sigma: float) -> Tensor:
    return (-squared_distances / (2 * sigma**2)).softmax(1)
