"""DINO features of an image crop, and linear probes that classify its patches.

Seeds are +1 (foreground), -1 (background) or 0 (unlabeled) for each of the N patches. A probe is a weight
vector followed by a bias, fitted to seeds by ridge regression. Its scores run from about -1 to 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from photograft.image.geometry import Box, FloatBox
from photograft.image.resample import compute_size_for_area
from photograft.inference.postprocessing import compute_border_fraction
from photograft.models.backbones import DINO_PATCH_SIZE, Dino
from photograft.models.tensor_ops import (
    crop_tensor,
    get_size_tensor,
    get_spatial_size,
    normalize_image,
    resize_tensor,
)

MASK_PIXELS_PER_PATCH = 10
"""Mask pixels along a patch's side."""
FOREGROUND_THRESHOLD = 0.15
"""Of a probe's scores."""
EPSILON = 1e-9
_MASKED_LOGIT = -1e5


@dataclass(frozen=True)
class ProbeConfig:
    """Pairs of thresholds are (background below, foreground above)."""

    diffusion_temperature: float = 0.1
    diffusion_steps: int = 3
    broad_attention_exponent: float = 0.36
    """Flattens the attention, so that an animal's body counts as well as its head."""
    border_weight: float = 2.5
    center_weight: float = 0.5
    peak_patch_count: int = 3
    """Saliency is relative to the mean of this many of its highest values."""
    saliency_thresholds: tuple[float, float] = (0.25, 0.4)
    coverage_thresholds: tuple[float, float] = (0.01, 0.4)
    confident_score: float = 0.3
    ridge: float = 0.1
    max_broad_border_fraction: float = 0.15
    min_sharp_attention_fraction: float = 0.8
    max_sharp_area_fraction: float = 0.1
    max_sharp_border_fraction: float = 0.02


CONFIG = ProbeConfig()


class SaliencyCues(NamedTuple):
    """Per-patch evidence for the foreground, after diffusion over similar patches."""

    attention: Tensor
    """(2, N): the class token's broad and sharp attention."""
    border_affinity: Tensor
    """(N,) in [0, 1]: the probability that a random walk from the patch ends on the crop's border."""
    eccentricity: Tensor
    """(N,) in [0, 2]: the squared distance from the crop's center, which is 1 at the middle of a side."""


@dataclass(frozen=True)
class CropFeatures:
    """DINO's output for a region of an image."""

    bounds: Tensor
    """float64 x0, y0, x1, y1 in the image."""
    pixels: Tensor
    """uint8 RGB at the size of its masks."""
    tokens: Tensor
    """(N, 3, DINO_WIDTH): the patch tokens of three blocks."""
    attention: Tensor
    """(N,): the class token's attention."""

    @classmethod
    def encode_crop(
        cls, dino: Dino, image: Tensor, resolution: int, bounds: Tensor | None = None
    ) -> CropFeatures:
        """Encode the region `bounds` of the uint8 RGB `image`, or all of it."""
        if bounds is None:
            bounds = functional.pad(get_size_tensor(image), (2, 0))
        else:
            image = crop_tensor(image, bounds)
        width, height = compute_size_for_area(get_spatial_size(image), resolution, DINO_PATCH_SIZE)
        pixels = resize_tensor(image, (width, height))
        tokens, attention = dino.encode(normalize_image(pixels))
        mask_size = (
            width // DINO_PATCH_SIZE * MASK_PIXELS_PER_PATCH,
            height // DINO_PATCH_SIZE * MASK_PIXELS_PER_PATCH,
        )
        return cls(bounds, resize_tensor(pixels, mask_size), tokens[0], attention[0])

    @property
    def box(self) -> Box:
        x0, y0, x1, y1 = self.bounds.long().tolist()
        return x0, y0, x1, y1

    @property
    def grid(self) -> tuple[int, int]:
        """Rows and columns of patches."""
        return self.pixels.shape[0] // MASK_PIXELS_PER_PATCH, self.pixels.shape[1] // MASK_PIXELS_PER_PATCH

    def compute_descriptors(self) -> Tensor:
        """Return unit vectors (N, D): the last block encodes semantics, and the middle one boundaries."""
        return functional.normalize(self.tokens[:, 1:].float(), dim=2).flatten(1) / 2**0.5

    def compute_patch_centers(self) -> Tensor:
        """Return (N, 2): x and y in image pixels."""
        (rows, columns), (x0, y0, x1, y1) = self.grid, self.box
        xs = x0 + (torch.arange(columns) + 0.5) * (x1 - x0) / columns
        ys = y0 + (torch.arange(rows) + 0.5) * (y1 - y0) / rows
        return torch.cartesian_prod(ys, xs).flip(1)

    def compute_patch_offsets(self, box: FloatBox) -> Tensor:
        """Return the patch centers (N, 2) in coordinates where `box` spans [-1, 1]."""
        low, high = torch.tensor(box, dtype=torch.float32).view(2, 2)
        return (2 * self.compute_patch_centers() - low - high) / (high - low)

    def upsample_scores(self, values: Tensor) -> np.ndarray:
        """Interpolate per-patch `values` (N,) to the size of `pixels`."""
        return cv2.resize(
            values.view(self.grid).numpy(), get_spatial_size(self.pixels), interpolation=cv2.INTER_CUBIC
        )


def expand_box(box: Tensor, margin: Tensor, image_size: Tensor) -> Tensor:
    """Add `margin` (x, y) to each side of `box`, round outward, and clip to `image_size`."""
    expanded = torch.cat([(box[:2] - margin).floor(), (box[2:] + margin).ceil()])
    return expanded.clamp(min=0).minimum(image_size.repeat(2))


def add_relative_margin(box: FloatBox, margin_fraction: float, image: Tensor) -> Tensor:
    """Expand `box` by `margin_fraction` of its size on each side, within `image`."""
    corners = torch.tensor(box, dtype=torch.float64)
    return expand_box(corners, margin_fraction * (corners[2:] - corners[:2]), get_size_tensor(image))


def compute_transition_matrix(affinity: Tensor) -> Tensor:
    """Return the row-stochastic matrix (N, N), with a zero diagonal, of the cosine `affinity` (N, N)."""
    return affinity.div(CONFIG.diffusion_temperature).fill_diagonal_(_MASKED_LOGIT).softmax(1)


def diffuse_values(values: Tensor, transition: Tensor, steps: int) -> Tensor:
    """Average `values` (N, C) over similar patches, `steps` times."""
    for _ in range(steps):
        values = transition @ values
    return values


def compute_saliency_cues(crop: CropFeatures, transition: Tensor) -> SaliencyCues:
    """Diffuse the class token's attention and the position priors with the `transition` matrix."""
    rows, columns = crop.grid
    is_border = functional.pad(torch.zeros(max(0, rows - 2), max(0, columns - 2)), (1, 1, 1, 1), value=1)
    cues = [
        crop.attention**CONFIG.broad_attention_exponent,
        crop.attention,
        is_border[:rows, :columns].flatten(),
        crop.compute_patch_offsets(crop.box).square().sum(1),
    ]
    diffused = diffuse_values(torch.stack(cues, 1), transition, CONFIG.diffusion_steps).T
    return SaliencyCues(diffused[:2], diffused[2], diffused[3])


def compute_attention_seeds(cues: SaliencyCues) -> Tensor:
    """Return broad and sharp seeds (2, N): attended patches are foreground unless similar to the border."""
    prior = torch.exp(-CONFIG.border_weight * cues.border_affinity - CONFIG.center_weight * cues.eccentricity)
    saliency = (cues.attention - cues.attention.amin(1, True)) * prior
    saliency /= saliency.topk(CONFIG.peak_patch_count).values.mean(1, True) + EPSILON
    return threshold_seeds(saliency, *CONFIG.saliency_thresholds)


def compute_mask_seeds(crop: CropFeatures, mask: np.ndarray) -> Tensor:
    """Return seeds (N,) from a uint8 `mask` of any size that covers `crop`."""
    coverage = cv2.resize(mask / np.float32(255), crop.grid[::-1], interpolation=cv2.INTER_AREA).flatten()
    low, high = CONFIG.coverage_thresholds
    return threshold_seeds(torch.from_numpy(coverage), low, float(min(high, coverage.max() / 2)))


def select_confident_seeds(scores: Tensor) -> Tensor:
    return threshold_seeds(scores, -CONFIG.confident_score, CONFIG.confident_score)


def threshold_seeds(values: Tensor, low: float, high: float) -> Tensor:
    """Return +1 where `values` is above `high`, -1 where it is below `low`, and 0 elsewhere."""
    return (values > high).float() - (values < low).float()


def compute_balanced_weights(seeds: Tensor) -> Tensor:
    """Return sample weights (N,) that sum to 0.5 for each class, whatever its patch count."""
    weights = (is_class / (2 * is_class.sum().clamp(min=1)) for is_class in (seeds > 0, seeds < 0))
    return sum(weights, torch.zeros(()))


def fit_probe(crops: Sequence[CropFeatures], seeds: Sequence[Tensor], ridge: float) -> Tensor:
    """Fit one probe to the `seeds` of all `crops`."""
    weights = compute_balanced_weights(torch.cat([*seeds])).split([len(target) for target in seeds])
    gram, moment = torch.zeros(()), torch.zeros(())
    for crop, target, weight in zip(crops, seeds, weights, strict=True):
        inputs = functional.pad(crop.compute_descriptors(), (0, 1), value=1)
        weighted = inputs.T * weight
        gram, moment = gram + weighted @ inputs, moment + weighted @ target
    return _solve_ridge(gram, moment, torch.full_like(moment, ridge))


def fit_dual_coefficients(kernel: Tensor, seeds: Tensor, ridge: float) -> Tensor:
    """Return the dual solution (N,) of `fit_probe`: one crop has fewer seeds than a probe has weights."""
    is_seed, coefficients = seeds != 0, torch.zeros_like(seeds)
    coefficients[is_seed] = _solve_ridge(
        kernel[is_seed][:, is_seed], seeds[is_seed], ridge / compute_balanced_weights(seeds)[is_seed]
    )
    return coefficients


def fit_single_image_probe(crop: CropFeatures) -> Tensor:
    """Fit a probe to the broad attention seeds, or to the sharp ones if they isolate a small object."""
    descriptors = crop.compute_descriptors()
    affinity = descriptors @ descriptors.T
    kernel = affinity + 1
    seed_sets = compute_attention_seeds(compute_saliency_cues(crop, compute_transition_matrix(affinity)))
    coefficients = torch.stack([fit_dual_coefficients(kernel, seeds, CONFIG.ridge) for seeds in seed_sets])
    broad_probe, sharp_probe = coefficients @ functional.pad(descriptors, (0, 1), value=1)
    broad_mask, sharp_mask = (coefficients @ kernel > FOREGROUND_THRESHOLD).view(2, *crop.grid)
    attention = crop.attention.view(crop.grid)
    is_broad_background = compute_border_fraction(broad_mask) > CONFIG.max_broad_border_fraction
    is_sharp_sufficient = (
        attention[sharp_mask].sum() > CONFIG.min_sharp_attention_fraction * attention[broad_mask].sum()
    )
    is_small_object = (
        0 < sharp_mask.float().mean() < CONFIG.max_sharp_area_fraction
        and compute_border_fraction(sharp_mask) < CONFIG.max_sharp_border_fraction
    )
    return sharp_probe if is_small_object and (is_broad_background or is_sharp_sufficient) else broad_probe


def score_patches(probe: Tensor, crop: CropFeatures) -> Tensor:
    return crop.compute_descriptors() @ probe[:-1] + probe[-1]


def _solve_ridge(gram: Tensor, target: Tensor, penalties: Tensor) -> Tensor:
    return torch.cholesky_solve(target[:, None], torch.linalg.cholesky(gram + penalties.diag()))[:, 0]
