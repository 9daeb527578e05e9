"""Refinement of a coarse mask onto the image's edges.

It minimizes a GrabCut-style energy, color likelihoods plus a contrast-weighted boundary length, with three
changes: the coarse mask stays in it as a soft prior, the color models are local, and the solver is
total-variation denoising, whose sign is the minimum cut and whose magnitude is each pixel's confidence.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from photograft.image.masks import compute_signed_distance
from photograft.inference.linear_probe import FOREGROUND_THRESHOLD, MASK_PIXELS_PER_PATCH, CropFeatures
from photograft.models.tensor_ops import (
    convert_to_lab,
    extract_integers,
    gather_values,
    get_size_tensor,
    run_while_loop,
    sum_by_index,
)


@dataclass(frozen=True)
class ScorePriorConfig:
    """Converts patch scores to prior logits. Distances are in patches."""

    boundary_offset: float = 0.45
    """A patch scores high if it contains any of the object, so the scores extend this far beyond it."""
    distance_weight: float = 1.4
    distance_logit_range: tuple[float, float] = (-9, 3)
    bias: float = -0.6
    interior_distance: float = 1
    """Foreground color samples have half weight this far inside the boundary."""
    interior_slope: float = 2


@dataclass(frozen=True)
class RefinementConfig:
    round_count: int = 2
    max_color_logit: float = 4.0
    color_bins: tuple[int, int, int] = (16, 12, 12)
    min_color_range: float = 40.0
    color_sigma: float = 0.8
    cell_size: int = 2 * MASK_PIXELS_PER_PATCH
    spatial_sigma: float = 1.0
    global_weight: float = 0.05
    """Of distant cells, for a side that has no samples nearby."""
    density_scale: float = 16.0
    density_floor: float = 0.01
    min_sample_count: float = 1e-3
    min_blur_weight: float = 1e-4
    """Smaller weights produce denormal numbers, which are slow."""
    boundary_cost: float = 9.0
    contrast_sensitivity: float = 8.0
    denoising_steps: int = 25


PRIOR, CONFIG = ScorePriorConfig(), RefinementConfig()
_STEP_SIZE = 1 / 8  # the inverse of the squared norm of the 2-D gradient operator


def refine_scores(
    crop: CropFeatures, scores: Tensor, boundary_offset: float = PRIOR.boundary_offset
) -> Tensor:
    """Return logits of the size of `crop.pixels`, from a linear probe's patch `scores`."""
    upsampled = crop.upsample_scores(scores)
    distance = compute_signed_distance(upsampled > FOREGROUND_THRESHOLD) / MASK_PIXELS_PER_PATCH
    prior = (PRIOR.distance_weight * (distance - boundary_offset)).clip(*PRIOR.distance_logit_range)
    interior = (distance > 0) * (1 + np.tanh(PRIOR.interior_slope * (distance - PRIOR.interior_distance))) / 2
    return refine_mask(
        crop.pixels, *map(torch.from_numpy, (prior + upsampled + PRIOR.bias, interior, distance < 0))
    )


def refine_mask(image: Tensor, prior: Tensor, foreground: Tensor, background: Tensor) -> Tensor:
    """Return float32 logits (H, W) from the uint8 RGB `image` and the `prior` logits.

    `foreground` and `background` (H, W) weight the first round's color samples.
    """
    lab = convert_to_lab(image)
    histograms, costs = _LocalHistograms(lab), _compute_boundary_costs(lab)
    for _ in range(CONFIG.round_count):
        densities = [histograms.estimate_density(weights.float()) for weights in (foreground, background)]
        ratio = densities[0] / densities[1]
        evidence = ratio.log().clamp(-CONFIG.max_color_logit, CONFIG.max_color_logit)
        logits = _denoise_total_variation(prior + evidence, *costs)
        foreground, background = logits > 0, logits <= 0
    return logits


class _LocalHistograms:
    """Color histograms on a coarse spatial grid, blurred over both color and position."""

    def __init__(self, lab: Tensor) -> None:
        height, width = lab.shape[:2]
        columns, rows = extract_integers((get_size_tensor(lab) / CONFIG.cell_size).ceil())
        low, high = lab.amin((0, 1)), lab.amax((0, 1))
        normalized = (lab - low) / (high - low).clamp(min=CONFIG.min_color_range)
        bins = (normalized * (torch.tensor(CONFIG.color_bins) - 1)).round().long()
        cell_rows, cell_columns = (
            torch.arange(height) * rows // height,
            torch.arange(width) * columns // width,
        )
        indices = cell_rows[:, None] * columns + cell_columns
        for channel, bin_count in enumerate(CONFIG.color_bins):
            indices = indices * bin_count + bins[..., channel]
        self._indices, self._shape = indices, (rows, columns, *CONFIG.color_bins)
        self._blurs = [
            _make_blur_matrix(length, CONFIG.spatial_sigma) + CONFIG.global_weight
            for length in (rows, columns)
        ]
        self._blurs += [_make_blur_matrix(length, CONFIG.color_sigma) for length in CONFIG.color_bins]

    def estimate_density(self, weights: Tensor) -> Tensor:
        """Return the density (H, W) of each pixel's color among the nearby samples, weighted by `weights`."""
        counts = sum_by_index(weights, self._indices, math.prod(self._shape))
        for blur in self._blurs:
            counts = (counts.view(blur.shape[0], -1).T @ blur).flatten()  # blurs axis 0 and moves it last
        counts = counts.view(-1, math.prod(CONFIG.color_bins))
        density = CONFIG.density_scale * counts / (counts.sum(1, keepdim=True) + CONFIG.min_sample_count)
        return gather_values(density.flatten(), self._indices) + CONFIG.density_floor


def _make_blur_matrix(length: int, sigma: float) -> Tensor:
    positions = torch.arange(length).float()
    weights = torch.exp(-((positions[:, None] - positions) ** 2) / (2 * sigma**2))
    return weights * (weights > CONFIG.min_blur_weight)


def _compute_gradients(image: Tensor) -> tuple[Tensor, Tensor]:
    return image[:, 1:] - image[:, :-1], image[1:] - image[:-1]


def _compute_boundary_costs(lab: Tensor) -> list[Tensor]:
    """Return the cost of separating horizontal and vertical neighbors: low where their colors differ."""
    contrasts = [gradient.square().sum(2) for gradient in _compute_gradients(lab)]
    mean_contrast = (contrasts[0].mean() + contrasts[1].mean()) / 2 + 1
    return [
        CONFIG.boundary_cost / (1 + CONFIG.contrast_sensitivity * contrast / mean_contrast)
        for contrast in contrasts
    ]


def _denoise_total_variation(logits: Tensor, cost_x: Tensor, cost_y: Tensor) -> Tensor:
    """Solve weighted total-variation denoising by FISTA on the dual flows between neighbors."""
    flows = [torch.zeros_like(cost) for cost in (cost_x, cost_y, cost_x, cost_y)]
    _, flow_x, flow_y, _, _ = run_while_loop(
        lambda step, *_: step < CONFIG.denoising_steps,
        _update_flows,
        (torch.zeros(()), *flows),
        (logits, cost_x, cost_y),
    )
    return _add_divergence(logits, flow_x, flow_y)


def _update_flows(step: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
    previous_x, previous_y, lookahead_x, lookahead_y, logits, cost_x, cost_y = tensors
    grad_x, grad_y = _compute_gradients(_add_divergence(logits, lookahead_x, lookahead_y))
    flow_x = lookahead_x.add(grad_x, alpha=_STEP_SIZE).clamp(-cost_x, cost_x)
    flow_y = lookahead_y.add(grad_y, alpha=_STEP_SIZE).clamp(-cost_y, cost_y)
    momentum = step / (step + 3)
    return (
        step + 1,
        flow_x,
        flow_y,
        flow_x + momentum * (flow_x - previous_x),
        flow_y + momentum * (flow_y - previous_y),
    )


def _add_divergence(logits: Tensor, flow_x: Tensor, flow_y: Tensor) -> Tensor:
    padded_x, padded_y = functional.pad(flow_x, (1, 1)), functional.pad(flow_y, (0, 0, 1, 1))
    return logits + padded_x[:, 1:] - padded_x[:, :-1] + padded_y[1:] - padded_y[:-1]
