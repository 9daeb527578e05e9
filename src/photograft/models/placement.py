"""The placement network, which predicts a logit and a pose for each cell of a view of the base."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from photograft.arrays import primitive, xp
from photograft.config import DatasetStatistics
from photograft.image.pose import SILHOUETTE_SIDE, ItemGeometry
from photograft.models.backbones import ResNet
from photograft.models.blocks import make_conv_block
from photograft.models.tensor_ops import to_tensor

STRIDE = 8
_WIDTH, _FINE_WIDTH = 128, 64
_AZIMUTH_GAIN = 4  # balances two azimuth inputs against the 64 of the silhouette
_ASPECT_SLOPE_GAIN = 4
_LOGIT_OFFSET = 3
_SUPPRESSED_LOGIT = -30


class PlacementMap(NamedTuple):
    logits: Tensor
    """(N, cells), relative to a logit of 0 for "no valid placement"."""
    poses: Tensor
    """(N, cells, 4), in the view's pixels."""

    def compute_log_probabilities(self) -> Tensor:
        """Return (N, cells + 1). The last column is for "no valid placement"."""
        return functional.pad(self.logits, (0, 1)).log_softmax(1)

    def select_views(self, indices: slice) -> PlacementMap:
        return PlacementMap(self.logits[indices], self.poses[indices])

    def suppress_cells(self, mask: Tensor) -> PlacementMap:
        """Return a copy with negligible probability where `mask` (N, cells) is true."""
        return PlacementMap(self.logits.masked_fill(mask, _SUPPRESSED_LOGIT), self.poses)


class PlacementNetwork(nn.Module):
    """A ResNet encoder and a dense pose head that is conditioned on the item's geometry."""

    def __init__(self, statistics: DatasetStatistics) -> None:
        super().__init__()
        self.statistics = statistics
        self.encoder = ResNet(depth=3)
        self.item = nn.Sequential(nn.Linear(SILHOUETTE_SIDE**2 + 4, 32), nn.ReLU(), nn.Linear(32, _WIDTH))
        self.projection = make_conv_block(self.encoder.widths[-1] + 3, _WIDTH)
        self.global_context = nn.Conv2d(_WIDTH, _WIDTH, 1)
        self.context = nn.ModuleList(
            make_conv_block(_WIDTH, _WIDTH, dilation=dilation) for dilation in (2, 3)
        )
        self.fine = nn.Sequential(make_conv_block(_WIDTH + self.encoder.widths[-2], _FINE_WIDTH))
        self.head = nn.Conv2d(_FINE_WIDTH, 6, 3, padding=1)
        nn.init.zeros_(self.head.weight)
        # Data may fix an item's width, its height or its area; this learns which.
        self.aspect_size_slope = nn.Parameter(torch.zeros(()))

    def encode(self, views: Tensor) -> list[Tensor]:
        """Return features at strides 8 and 16. They dominate the cost and can be reused across items."""
        return self.encoder(views[:, :3])[-2:]

    def forward(self, views: Tensor, codes: Tensor, encoded: Sequence[Tensor] = ()) -> PlacementMap:
        """Score each cell of `views` (N, 4, H, W; 0 to 1). `codes` come from `encode_items`."""
        fine, coarse = encoded or self.encode(views)
        height, width = views.shape[2:]
        centers = to_tensor(compute_cell_centers((width, height)), views.device)
        log_size = xp.log(self.statistics.typical_size * xp.sqrt(height * width))
        ys, xs = (make_unit_ramp(length, views.device) for length in coarse.shape[2:])
        coordinates = torch.stack(torch.meshgrid(xs, ys, indexing="xy"))
        coordinates = coordinates.expand(len(views), -1, -1, -1)
        extra_channels = torch.cat([coordinates, functional.avg_pool2d(views[:, 3:], 2 * STRIDE)], 1).to(
            coarse.dtype
        )
        features = self.projection(
            torch.cat([coarse, extra_channels.contiguous(memory_format=torch.channels_last)], 1)
        )
        item = self.item(codes.to(features.dtype))[..., None, None]
        features = features + item + self.global_context(features.mean((2, 3), keepdim=True))
        for block in self.context:
            features = features + block(features)
        features = self.fine(torch.cat([functional.interpolate(features, scale_factor=2), fine], 1))
        logit, x, y, size, sine, cosine = self.head(features).float().flatten(2).unbind(1)

        size = size / 2 + log_size + _ASPECT_SLOPE_GAIN * self.aspect_size_slope * codes[:, -2:-1]
        angle = torch.atan2(sine / 2, 1 + cosine / 2) * self.statistics.has_rotation
        poses = torch.stack([centers[:, 0] + STRIDE * x, centers[:, 1] + STRIDE * y, size, angle], 2)
        return PlacementMap(logit - _LOGIT_OFFSET, poses)


def encode_items(
    geometries: Sequence[ItemGeometry],
    mirror_flags: Sequence[bool],
    statistics: DatasetStatistics,
    device: torch.device,
    max_aspect_deviation: float = math.inf,
) -> Tensor:
    """Return the network's item input (N, SILHOUETTE_SIDE**2 + 4), float32 on `device`.

    The difference of each log aspect ratio from the typical one is clamped to `max_aspect_deviation`.
    """
    codes = []
    for geometry, is_mirrored in zip(geometries, mirror_flags, strict=True):
        silhouette = xp.flip(geometry.silhouette, (1,)) if is_mirrored else geometry.silhouette
        direction = [0.0, 0.0]
        if geometry.azimuth is not None and statistics.is_azimuth_conditioned:
            angle = xp.deg2rad(-geometry.azimuth if is_mirrored else geometry.azimuth)
            direction = [_AZIMUTH_GAIN * xp.sin(angle), _AZIMUTH_GAIN * xp.cos(angle)]
        deviation = xp.subtract(geometry.log_aspect_ratio, statistics.typical_log_aspect_ratio)
        extras = [*direction, deviation.clip(-max_aspect_deviation, max_aspect_deviation), is_mirrored - 0.5]
        codes.append(xp.concatenate([silhouette.ravel() - 0.5, xp.array(extras)]))
    return to_tensor(xp.stack(codes), device)


@primitive
def make_unit_ramp(length: int, device: torch.device) -> Tensor:
    """Return `length` evenly spaced values from -1 to 1."""
    return torch.linspace(-1, 1, length, device=device)


def compute_cell_centers(size_wh: tuple[int, int]) -> np.ndarray:
    """Return the (x, y) center of each cell, (cells, 2) in row-major order."""
    axes = (xp.arange(length // STRIDE, dtype=xp.float32) for length in size_wh)
    return xp.stack(xp.meshgrid(*axes, indexing="xy"), 2).reshape(-1, 2) * STRIDE + (STRIDE - 1) / 2
