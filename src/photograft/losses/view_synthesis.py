"""Losses of the default preset's view synthesis: azimuth, depth and appearance flow."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from photograft.image.turntable import wrap_degrees
from photograft.losses.common import compute_bce_loss, compute_weighted_mean
from photograft.models.view_synthesis import AZIMUTHS, FlowOutput


@dataclass(frozen=True)
class ViewLossConfig:
    depth_weight: float = 40.0
    pixel_weight: float = 4.0
    mask_weight: float = 4.0
    azimuth_sigma: float = 4.5
    """Standard deviation of the soft azimuth labels, in degrees."""
    gradient_stride: int = 3
    """Pixels between the depths that are compared. The visual hull is too coarse for adjacent pixels."""


CONFIG = ViewLossConfig()
_MIN_MEAN_ALPHA = 1e-3


def compute_azimuth_loss(logits: Tensor, azimuths: Sequence[float]) -> Tensor:
    """Return the cross-entropy of `logits` (N, 36) against Gaussians around `azimuths`, in degrees."""
    distances = torch.from_numpy(wrap_degrees(AZIMUTHS - np.array(azimuths)[:, None])).to(logits)
    return functional.cross_entropy(logits, (-((distances / CONFIG.azimuth_sigma) ** 2) / 2).softmax(1))


def compute_depth_losses(errors: Tensor, is_known: Tensor) -> dict[str, Tensor]:
    """Return the L1 losses of depth `errors` (N, 1, H, W) and of their gradient, where `is_known`.

    A constant error only displaces a thin part on rotation; an error that varies along it breaks it up.
    """
    depth_loss = CONFIG.depth_weight * compute_weighted_mean(errors.abs(), is_known)
    stride = CONFIG.gradient_stride
    loss_x, loss_y = (
        compute_weighted_mean(
            (errors - errors.roll(stride, axis)).abs(), is_known & is_known.roll(stride, axis)
        )
        for axis in (3, 2)
    )
    return {"depth": depth_loss, "slope": CONFIG.depth_weight * ((loss_x + loss_y) / 2)}


def compute_flow_losses(flow: FlowOutput, warped_rgb: Tensor, target: Tensor) -> dict[str, Tensor]:
    """Return the terms of Eq. 1 for `warped_rgb` (N, 3, H, W) and the premultiplied RGBA `target`."""
    alpha = target[:, 3:]
    color_loss = (warped_rgb * alpha - target[:, :3]).abs().mean() / alpha.mean().clamp(min=_MIN_MEAN_ALPHA)
    return {
        "flow": CONFIG.pixel_weight * color_loss,
        "mask": CONFIG.mask_weight * compute_bce_loss(flow.mask_logits, alpha),
    }
