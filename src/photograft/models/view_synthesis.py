"""The default preset's RAFN: an appearance flow and a mask that show an item from another azimuth.

A directly regressed flow loses thin parts, such as chair legs. So the network predicts depth, the item's
pixels are rotated in 3D and splatted, and a U-Net predicts only a residual flow, a gain and the mask.
Depth increases toward the camera and is measured in window sides.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from photograft.models.blocks import UNetDecoder, UNetEncoder, make_conv_block

AZIMUTHS = np.arange(0, 360, 10)
"""The classes of `AzimuthClassifier`, in degrees."""
VIEW_MARGIN = 1.2
"""The side of a view's window, relative to the longer side of the object in it."""


@dataclass(frozen=True)
class ViewNetworkConfig:
    item_widths: tuple[int, ...] = (24, 48, 96, 128)
    base_widths: tuple[int, ...] = (8, 24, 48, 96)
    refinement_widths: tuple[int, ...] = (24, 32, 48)
    depth_output_scale: float = 1 / 8
    depth_input_scale: float = 4.0
    flow_residual_scale: float = 1 / 32
    log_gain_scale: float = 1 / 4
    mask_residual_scale: float = 4.0
    coverage_logit_scale: float = 6.0
    """Slope of the mask's prior logit in the splat's coverage, which is zero at half coverage."""


@dataclass(frozen=True)
class SplattingConfig:
    min_point_alpha: float = 0.05
    min_neighbor_alpha: float = 0.3
    """A neighbor with lower alpha is not used for the depth gradient."""
    min_reliable_alpha: float = 0.7
    """A pixel with lower alpha takes its depth from its opaque neighbors."""
    points_per_pixel: int = 3
    max_slope: float = 6.0
    """Steeper pixels are depth discontinuities. Their opacity fades to zero over one more unit of slope."""
    max_area_gain: float = 4.0
    softmax_sharpness: float = 40.0
    """Inverse temperature of softmax splatting, per window side of depth."""
    min_coverage: float = 0.02
    fill_radius: int = 3
    """A pixel below `min_coverage` takes the mean flow and depth within this many pixels."""


CONFIG, SPLATTING_CONFIG = ViewNetworkConfig(), SplattingConfig()
_MISSING_SLOPE = 1e3
_MIN_ALPHA_WEIGHT, _MIN_COVERAGE_WEIGHT, _MIN_SPLAT_WEIGHT = 1e-6, 1e-9, 1e-20
_BORDER_OFFSET = 1.001  # keeps all four bilinear neighbors of a point inside the window


class ViewChange(NamedTuple):
    """The rotation that each item of a batch undergoes."""

    rotations: Tensor
    """(N, 3, 3), in view coordinates."""
    angles: Tensor
    """(N,) azimuth deltas in radians."""
    is_mirrored: Tensor
    """(N,) 1 if the item was mirrored, else 0."""


class FlowOutput(NamedTuple):
    grid: Tensor
    """(N, 2, H, W): the x and y in the item's window, in [-1, 1], that each output pixel samples."""
    gain: Tensor
    """(N, 1, H, W) brightness factor, since a rotated surface is shaded differently."""
    mask_logits: Tensor
    """(N, 1, H, W)."""
    coverage: Tensor
    """(N, 1, H, W): the fraction of each pixel that the splatted item covers."""


class AzimuthClassifier(nn.Module):
    def __init__(self, in_channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.encoder = UNetEncoder(in_channels + 2, widths)
        self.context_block = make_conv_block(widths[-1], widths[-1])
        self.head = nn.Linear(widths[-1], len(AZIMUTHS))

    def forward(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the logits over `AZIMUTHS` of square `images` (N, C, H, W), and the feature pyramid."""
        coordinates = make_coordinate_grid(images).expand(len(images), -1, -1, -1)
        inputs = torch.cat([images, coordinates], 1).contiguous(memory_format=torch.channels_last)
        features = self.encoder(inputs)
        context = self.context_block(features[-1])
        return self.head(context.mean((2, 3))).float(), [*features[:-1], features[-1] + context]


class ViewSynthesisNetwork(nn.Module):
    """Azimuth classifiers for base masks and RGBA items, a depth decoder and the flow-refinement U-Net."""

    def __init__(self) -> None:
        super().__init__()
        self.base_classifier = AzimuthClassifier(1, CONFIG.base_widths)
        self.item_classifier = AzimuthClassifier(4, CONFIG.item_widths)
        self.azimuth_embedding = nn.Linear(4, CONFIG.item_widths[-1])
        self.depth_decoder = UNetDecoder(CONFIG.item_widths, CONFIG.item_widths[:-1], out_channels=1)
        self.encoder = UNetEncoder(8, CONFIG.refinement_widths)
        self.decoder = UNetDecoder(CONFIG.refinement_widths, CONFIG.refinement_widths[:-1], out_channels=4)
        for parameter in self.decoder.head.parameters():
            nn.init.zeros_(parameter)

    def predict_depth(self, features: Sequence[Tensor], encoded_azimuths: Tensor) -> Tensor:
        """Return depth (N, 1, H, W), up to a constant offset.

        Args:
            features: The feature pyramid of `item_classifier`.
            encoded_azimuths: (N, 4) Fourier features: sin(a), sin(2a), cos(a), cos(2a).
        """
        embedding = self.azimuth_embedding(encoded_azimuths)
        depth = self.depth_decoder([*features[:-1], features[-1] + embedding[..., None, None]])
        return depth * CONFIG.depth_output_scale

    def predict_flow(self, item: Tensor, depth: Tensor, view_change: ViewChange) -> FlowOutput:
        """Rotate the premultiplied `item` (N, 4, H, W) about its window's center at `depth` zero."""
        with torch.autocast(item.device.type, enabled=False):
            flow, rotated_depth, coverage = _splat_points(item[:, 3:], depth, view_change.rotations)
            grid = make_coordinate_grid(item) + flow
            condition = torch.stack([view_change.angles, view_change.is_mirrored], 1)[..., None, None]
            warped_item = sample_grid(item, grid) * coverage
        depth_input = CONFIG.depth_input_scale * rotated_depth * coverage
        inputs = torch.cat([warped_item, coverage, depth_input, condition.expand_as(flow)], 1)
        inputs = inputs.contiguous(memory_format=torch.channels_last)
        flow_residual, log_gain, mask_residual = self.decoder(self.encoder(inputs)).split([2, 1, 1], 1)
        return FlowOutput(
            grid + flow_residual * CONFIG.flow_residual_scale,
            (log_gain * CONFIG.log_gain_scale).exp(),
            CONFIG.mask_residual_scale * mask_residual + CONFIG.coverage_logit_scale * (coverage - 0.5),
            coverage,
        )


def center_depth(depth: Tensor, weights: Tensor) -> Tensor:
    """Subtract from each `depth` map (N, 1, H, W) its mean under `weights`."""
    total_weight = weights.sum((2, 3), keepdim=True).clamp(min=1)
    return depth - (depth * weights).sum((2, 3), keepdim=True) / total_weight


def sample_grid(images: Tensor, grid: Tensor) -> Tensor:
    """Sample `images` (N, C, H, W) bilinearly at `grid` (N, 2, H, W), replicating the border."""
    return functional.grid_sample(images, grid.movedim(1, 3), padding_mode="border", align_corners=False)


def make_coordinate_grid(images: Tensor) -> Tensor:
    """Return the x and y (1, 2, H, W), in [-1, 1], of the pixel centers of square `images`."""
    resolution = images.shape[2]
    centers = (torch.arange(resolution, device=images.device) * 2 + 1) / resolution - 1
    return torch.stack(torch.meshgrid(centers, centers, indexing="xy"))[None]


def _build_point_cloud(alpha: Tensor, depth: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return batch indices (P,), xyz in [-1, 1] (P, 3), opacities (P, 1) and depth gradients (P, 2).

    Each pixel is supersampled along its horizontal slope, so that a surface that was seen edge-on has no
    gaps after rotation. A pixel on a depth discontinuity belongs to neither surface and is dropped.
    """
    config = SPLATTING_CONFIG
    resolution, weights = alpha.shape[2], alpha**4 + _MIN_ALPHA_WEIGHT
    pooled = functional.avg_pool2d(torch.cat([depth * weights, weights], 1), 3, 1, 1)
    depth = torch.where(alpha > config.min_reliable_alpha, depth, pooled[:, :1] / pooled[:, 1:])
    padded = functional.pad(torch.cat([depth, alpha], 1), (1, 1, 1, 1), mode="replicate")
    index, row, column = torch.nonzero(alpha[:, 0] > config.min_point_alpha, as_tuple=True)
    rows = row[:, None] + 1 + row.new_tensor([0, 0, -1, 1])
    columns = column[:, None] + 1 + column.new_tensor([-1, 1, 0, 0])
    neighbor_depth, neighbor_alpha = padded[index[:, None], :, rows, columns].view(-1, 2, 2, 2).unbind(3)
    z, opacity = depth[index, :, row, column], alpha[index, :, row, column]
    # Of the forward and backward differences along each axis, use the smaller.
    differences = (neighbor_depth - z[..., None]) * resolution * z.new_tensor([-1, 1])
    is_missing = neighbor_alpha < config.min_neighbor_alpha
    smallest = (differences.abs() + _MISSING_SLOPE * is_missing).min(2, keepdim=True)
    slopes = (differences.gather(2, smallest.indices) * (smallest.values < _MISSING_SLOPE))[..., 0]
    opacity = opacity * (config.max_slope + 1 - slopes.abs().amax(1, keepdim=True)).clamp(0, 1)

    count = config.points_per_pixel
    centers = torch.cat([make_coordinate_grid(alpha)[0, :, row, column].T, 2 * z], 1)
    tangents = torch.cat([torch.ones_like(z), torch.zeros_like(z), slopes[:, :1]], 1) * 2 / resolution
    points = torch.cat([centers + ((step + 0.5) / count - 0.5) * tangents for step in range(count)])
    return index.repeat(count), points, opacity.repeat(count, 1), slopes.repeat(count, 1)


@torch.no_grad()
def _splat_points(alpha: Tensor, depth: Tensor, rotations: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Forward-warp by softmax splatting. Return the backward flow (N, 2, H, W), depth and coverage."""
    config = SPLATTING_CONFIG
    batch_size, resolution = len(alpha), alpha.shape[2]
    index, points, opacity, slopes = _build_point_cloud(alpha, depth)
    rotations = rotations[index]
    rotated = (rotations * points[:, None]).sum(2)
    area_gain = rotations[:, 2, 2:] - (rotations[:, 2, :2] * slopes).sum(1, keepdim=True)
    rotated_depth = rotated[:, 2:].clamp(-1, 1) / 2
    area = opacity * area_gain.clamp(1, config.max_area_gain) / config.points_per_pixel
    weight = area * opacity * (config.softmax_sharpness * rotated_depth).exp()
    values = torch.cat([(points - rotated)[:, :2] * weight, rotated_depth * weight, weight, area], 1)

    targets = ((rotated[:, :2] + 1) * resolution / 2 - 0.5).clamp(0, resolution - _BORDER_OFFSET)
    corners, sums = targets.floor(), alpha.new_zeros(batch_size * resolution**2, values.shape[1])
    for offset in alpha.new_tensor([(0, 0), (1, 0), (0, 1), (1, 1)]):
        x, y = (corners + offset).long().T
        bilinear_weight = (1 - (targets - corners - offset).abs()).prod(1, keepdim=True)
        sums.index_add_(0, (index * resolution + y) * resolution + x, values * bilinear_weight)
    planes = sums.view(batch_size, resolution, resolution, -1).movedim(3, 1)
    totals, weights, areas = planes.split([3, 1, 1], 1)
    coverage = areas.clamp(max=1)
    means = _fill_uncovered(totals / weights.clamp(min=_MIN_SPLAT_WEIGHT), coverage)
    return means[:, :2], means[:, 2:], coverage


def _fill_uncovered(values: Tensor, coverage: Tensor) -> Tensor:
    """Replace `values` (N, C, H, W) that no point reached by the coverage-weighted mean around them."""
    radius, weights = SPLATTING_CONFIG.fill_radius, coverage + _MIN_COVERAGE_WEIGHT
    pooled = torch.cat([values * weights, weights], 1).contiguous(memory_format=torch.channels_last)
    pooled = functional.avg_pool2d(pooled, (1, 2 * radius + 1), 1, (0, radius))
    pooled = functional.avg_pool2d(pooled, (2 * radius + 1, 1), 1, (radius, 0))
    return torch.where(coverage > SPLATTING_CONFIG.min_coverage, values, pooled[:, :-1] / pooled[:, -1:])
