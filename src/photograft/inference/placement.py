"""The predicted distribution of an item's poses on a base: ranking by NMS, sampling, scoring and heatmap."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import cv2
import numpy as np
import torch
from torch import Tensor

from photograft.arrays import to_scalar, xp
from photograft.config import DatasetStatistics
from photograft.image.compositing import AffineMap
from photograft.image.geometry import (
    Size,
    compose_transforms,
    compute_box_iou,
    compute_isotropy,
    get_image_size,
    invert_transform,
    make_horizontal_flip,
    make_resize_transform,
)
from photograft.image.pose import ItemGeometry, transform_poses
from photograft.inference.placement_views import compute_view_transform, erase_region, render_base_view
from photograft.models.placement import STRIDE, PlacementMap, PlacementNetwork, encode_items
from photograft.models.tensor_ops import to_array, to_batch
from photograft.structures import Layer


@dataclass(frozen=True)
class PlacementConfig:
    max_candidates: int = 300
    merge_iou: float = 0.5
    """Candidates above this IoU with an NMS winner are averaged into it."""
    nms_iou: float = 0.3
    nms_rounds_per_pose: int = 3
    min_relative_score: float = 0.2
    """An alternative pose needs this fraction of the best pose's score."""
    iou_exponent: int = 4
    """A candidate supports a pose by this power of their IoU. A power of two."""
    angle_exponent: int = 32
    """Likewise for the cosine of half the angle between them. A power of two."""
    inside_fraction_exponent: int = 4
    """On a scene, a candidate is weighted by this power of the fraction of its box inside the image."""
    mean_shift_bandwidth: float = 0.7
    """In item sizes."""
    mean_shift_steps: int = 12
    max_aspect_ratio_factor: float = 4.0
    """Items within this factor of the typical aspect ratio count as in distribution."""
    aspect_excess_sigma: float = 0.75
    """Beyond that factor, scores fall as a Gaussian of the excess log aspect ratio."""
    heatmap_base_weight: float = 0.55
    heatmap_overlay_weight: float = 0.75


@dataclass(frozen=True)
class ErasedRegionSearchConfig:
    chain_count: int = 6
    exploration_rounds: int = 4
    selection_rounds: int = 6
    position_range: tuple[float, float] = (0.15, 0.85)
    """Bounds of random positions, as fractions of the view's size."""


CONFIG, SEARCH_CONFIG = PlacementConfig(), ErasedRegionSearchConfig()
_MIN_PROBABILITY, _MIN_WEIGHT = 1e-12, 1e-9
_MIN_EXPONENT = -60  # keeps float32 clear of denormal numbers, which are slow


@dataclass(frozen=True)
class PlacementDistribution:
    """Candidate `poses` (N, 4) in the base's pixels, with `probabilities` (N,) that sum to 1."""

    geometry: ItemGeometry
    poses: np.ndarray
    probabilities: np.ndarray
    confidence: float
    """The probability that the base has any valid pose for the item."""
    heatmap: AffineMap

    def select_poses(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return up to `count` distinct poses (N, 4) and their scores (N,), best first.

        The shapes do not depend on the data: a row whose score is negative is padding.
        """
        round_count = min(CONFIG.nms_rounds_per_pose * count, CONFIG.max_candidates)
        poses, is_valid = map(xp.stack, zip(*islice(self._iter_nms(), round_count), strict=True))
        scores = xp.where(is_valid, self.score_poses(poses), -1.0)
        best_score = scores[: CONFIG.nms_rounds_per_pose].max()  # so that the best pose ignores `count`
        is_eligible = (CONFIG.min_relative_score * best_score <= scores) & (scores <= best_score)
        scores = xp.where(is_eligible, scores, -1.0)
        indices = xp.argsort(-scores, stable=True)[:count]
        return poses[indices], scores[indices]

    def sample_poses(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self.poses[rng.choice(len(self.poses), count, p=self.probabilities)]

    def get_matrix(self, pose: np.ndarray) -> np.ndarray:
        """Return the matrix from the item's pixels to the base's, for a `pose` from this distribution."""
        return self.geometry.to_matrix(pose)

    def score_poses(self, poses: np.ndarray) -> np.ndarray:
        """Score `poses` (N, 4) from 0 to 1: support relative to the best candidate's, times `confidence`."""
        support = self._compute_support(
            poses, compute_box_iou(self.geometry.compute_boxes(poses), self._boxes)
        )
        return self.confidence * xp.sqrt(support / xp.maximum(support, self._max_support))

    def score_matrix(self, matrix: np.ndarray) -> float:
        """Score an affine `matrix` (2, 3) by its pose, and lower for anisotropic scaling."""
        pose_score = self.score_poses(self.geometry.to_pose(matrix)[None])[0]
        return to_scalar(pose_score) * compute_isotropy(matrix)

    def draw_heatmap(self, base: np.ndarray) -> np.ndarray:
        """Overlay the probability of the item's anchor on the dimmed RGB `base`."""
        density = np.sqrt(self.heatmap.values / (self.heatmap.values.max() + _MIN_PROBABILITY))
        levels = cv2.warpAffine(
            cv2.convertScaleAbs(density * self.confidence, alpha=255),
            self.heatmap.matrix,
            get_image_size(base),
            flags=cv2.INTER_CUBIC,
            borderMode=cv2.BORDER_REPLICATE,
        )
        overlay = cv2.cvtColor(cv2.applyColorMap(levels, cv2.COLORMAP_INFERNO), cv2.COLOR_BGR2RGB)
        return cv2.addWeighted(base, CONFIG.heatmap_base_weight, overlay, CONFIG.heatmap_overlay_weight, 0)

    def _iter_nms(self) -> Iterator[tuple[np.ndarray, np.bool]]:
        """Yield each winner's merged pose, and whether any candidate was left to choose it from."""
        support, indices = self._ious @ self.probabilities, xp.arange(self.poses.shape[0])
        is_remaining = indices >= 0
        while True:
            index = xp.argmax(xp.where(is_remaining, support, -1.0))
            is_merged = (xp.take(self._ious, index, 0) > CONFIG.merge_iou) & is_remaining | (indices == index)
            pose = _average_poses(self.poses, self.probabilities * is_merged, xp.take(self.poses, index, 0))
            yield pose, is_remaining.any()
            is_distinct = (
                compute_box_iou(self.geometry.compute_boxes(pose[None]), self._boxes)[0] < CONFIG.nms_iou
            )
            is_remaining = is_remaining & is_distinct & (indices != index)

    def _compute_support(self, poses: np.ndarray, ious: np.ndarray) -> np.ndarray:
        # The cosine of half of each angle difference, from one sine and one cosine per pose.
        first, second = (
            xp.stack([xp.cos(angles / 2), xp.sin(angles / 2)]) for angles in (poses[:, 3], self.poses[:, 3])
        )
        agreement = _raise_to_power(ious, CONFIG.iou_exponent)
        agreement *= _raise_to_power(first.T @ second, CONFIG.angle_exponent)
        return agreement @ self.probabilities

    @cached_property
    def _boxes(self) -> np.ndarray:
        return self.geometry.compute_boxes(self.poses)

    @cached_property
    def _ious(self) -> np.ndarray:
        return compute_box_iou(self._boxes, self._boxes)

    @cached_property
    def _max_support(self) -> float:
        return to_scalar(self._compute_support(self.poses, self._ious).max())


@torch.no_grad()
def predict_distribution(
    network: PlacementNetwork, base: Layer, geometry: ItemGeometry, resolution: int
) -> PlacementDistribution:
    """Predict the poses of the item from `base` and its mirror image, at about `resolution`² pixels."""
    statistics, base_size, device = (
        network.statistics,
        get_image_size(base.pixels),
        network.head.weight.device,
    )
    matrix, view_size = compute_view_transform(
        base.box if statistics.base_kind.is_cutout else (0, 0, *base_size), statistics, resolution
    )
    max_deviation = math.log(CONFIG.max_aspect_ratio_factor)
    codes = encode_items([geometry] * 2, [False, True], statistics, device, max_deviation)

    def render_view() -> np.ndarray:
        return render_base_view(
            base.pixels, compose_transforms(base.matrix, matrix), view_size, statistics.base_kind
        )

    def encode_views() -> tuple[Tensor, list[Tensor]]:
        view = render_view()
        views = to_batch([view, xp.flip(view, (1,))], device)
        return views, network.encode(views)

    if statistics.has_only_erased_bases:
        prediction = search_erased_regions(network, render_view(), geometry, codes[:1])
    else:
        views, features = base.get_or_compute(network, encode_views)
        prediction = network(views, codes, features)
    probabilities, poses = to_array(prediction.compute_log_probabilities().exp()), to_array(prediction.poses)
    grid_size, to_base = (view_size[0] // STRIDE, view_size[1] // STRIDE), invert_transform(matrix)
    maps = probabilities[:, :-1].reshape(len(poses), grid_size[1], grid_size[0])
    if not statistics.has_only_erased_bases:
        maps = xp.stack([maps[0], xp.flip(maps[1], (1,))])
        poses = xp.stack([poses[0], transform_poses(poses[1], make_horizontal_flip(view_size[0]))])
    heatmap = AffineMap(
        xp.astype(maps, xp.float32).sum(0),
        compose_transforms(make_resize_transform(grid_size, view_size), to_base),
    )
    # The network sized an item of clamped aspect ratio; the real item is fitted inside that item's box.
    size_offset = xp.array([0, 0, compute_aspect_excess(geometry, statistics) / 2, 0])
    poses = transform_poses(poses.reshape(-1, 4), to_base) - size_offset
    weights = probabilities[:, :-1].reshape(-1) + _MIN_PROBABILITY
    poses, weights = _select_candidates(poses, weights, geometry, statistics, base_size)
    confidence = to_scalar(1 - probabilities[:, -1].mean()) * score_aspect_ratio(geometry, statistics)
    return PlacementDistribution(geometry, poses, weights, confidence, heatmap)


def compute_aspect_excess(geometry: ItemGeometry, statistics: DatasetStatistics) -> float:
    """Return how far the item's log aspect ratio lies outside the in-distribution range, or 0."""
    deviation = abs(geometry.log_aspect_ratio - statistics.typical_log_aspect_ratio)
    return to_scalar(xp.maximum(deviation - math.log(CONFIG.max_aspect_ratio_factor), 0))


def score_aspect_ratio(geometry: ItemGeometry, statistics: DatasetStatistics) -> float:
    """Return 1 for an aspect ratio like the training items', falling to 0 for a much thinner or wider one."""
    return to_scalar(
        xp.exp(-((compute_aspect_excess(geometry, statistics) / CONFIG.aspect_excess_sigma) ** 2) / 2)
    )


def apply_mean_shift(poses: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Move `poses` (N, 4) toward the center of their cluster, in steps too short to cross gaps.

    The network's position error is about an item's width, so a pose at a road's edge is often off the road.
    """
    poses = xp.astype(poses, xp.float32)
    x, y, log_size = xp.ascontiguousarray(poses[:, :3].T)
    exponents = xp.square(x[:, None] - x) + xp.square(y[:, None] - y)
    exponents *= -xp.exp(-2 * log_size[:, None]) / (2 * CONFIG.mean_shift_bandwidth**2)
    transitions = xp.exp(exponents.clip(_MIN_EXPONENT))
    transitions *= xp.astype(probabilities.clip(_MIN_WEIGHT), xp.float32)
    transitions /= transitions.sum(1)[:, None]
    for _ in range(CONFIG.mean_shift_steps):
        poses = transitions @ poses
    return poses


def _select_candidates(
    poses: np.ndarray,
    weights: np.ndarray,
    geometry: ItemGeometry,
    statistics: DatasetStatistics,
    base_size: Size,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the most probable `poses` and their normalized `weights`, penalizing boxes outside a scene."""
    if statistics.base_kind.contains_item:
        limits = xp.array(base_size)
        poses = xp.minimum(poses, xp.array([math.inf, math.inf, xp.log(limits.min()), math.inf]))
        boxes = geometry.compute_boxes(poses)
        clipped = xp.minimum(boxes.clip(0), xp.concatenate([limits, limits]))
        inside_fraction = ((clipped[:, 2:] - clipped[:, :2]) / (boxes[:, 2:] - boxes[:, :2])).prod(1)
        weights = weights * (inside_fraction**CONFIG.inside_fraction_exponent + _MIN_WEIGHT)
    indices = xp.argsort(-weights, stable=True)[: CONFIG.max_candidates]
    poses, weights = poses[indices], weights[indices] / weights[indices].sum()
    if statistics.stands_on_ground:  # every second candidate stays, so that each valid pose keeps a score
        is_shifted = xp.arange(poses.shape[0])[:, None] % 2 == 0
        poses = xp.where(is_shifted, apply_mean_shift(poses, weights), poses)
    return poses, weights


def _average_poses(poses: np.ndarray, weights: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return the weighted mean of `poses`, with angles unwrapped around the `reference` pose."""
    differences = poses - reference
    differences = differences - xp.round(differences / math.tau) * xp.array([0, 0, 0, math.tau])
    return reference + weights @ differences / weights.sum()


def _raise_to_power(values: np.ndarray, exponent: int) -> np.ndarray:
    """For an `exponent` that is a power of two, repeated squaring is ten times as fast as `**`."""
    result = xp.square(values)
    for _ in range(exponent.bit_length() - 2):
        result *= result
    return result


def search_erased_regions(
    network: PlacementNetwork, view: np.ndarray, geometry: ItemGeometry, code: Tensor
) -> PlacementMap:
    """Query a `network` that was trained only on erased regions, because its data had no clean base.

    Each chain erases `view` at its pose and at a competing pose, then moves to the predicted pose.
    Competitors are random at first, and later the other chains' poses, so that good poses propagate.
    """
    rng, size, chain_count = np.random.default_rng(0), get_image_size(view), SEARCH_CONFIG.chain_count
    log_size = np.log(network.statistics.typical_size * np.sqrt(size[0] * size[1]))

    def sample_uniform_poses() -> np.ndarray:
        positions = (rng.uniform(*SEARCH_CONFIG.position_range, 2) * size for _ in range(chain_count))
        return np.array([[*position, log_size, 0] for position in positions])

    poses = sample_uniform_poses()
    for round_index in range(-SEARCH_CONFIG.exploration_rounds, SEARCH_CONFIG.selection_rounds):
        competitors = sample_uniform_poses() if round_index < 0 else np.roll(poses, round_index + 1, 0)
        views = [view.copy() for _ in poses]
        for erased_view, pose, competitor in zip(views, poses, competitors, strict=True):
            is_distinct = np.hypot(*(competitor - pose)[:2]) > np.exp(pose[2]) / 2
            for erased_pose in (competitor, pose) if is_distinct else ((competitor + pose) / 2,):
                erase_region(erased_view, geometry, erased_pose, network.statistics.has_rotation, rng)
        prediction = network(to_batch(views, network.head.weight.device), code.expand(chain_count, -1))
        poses = prediction.poses[range(chain_count), prediction.logits.argmax(1)].cpu().numpy()
    return prediction
