"""Choosing the subject: the union of SAM's proposals that DINO's features support best.

DINO's saliency says roughly where the subject is, and supplies the prompts. A union of proposals then scores
high if it matches that saliency, leaves out no patch that resembles it, and does not resemble the border.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from photograft.image.masks import dilate_mask
from photograft.inference.linear_probe import (
    EPSILON,
    FOREGROUND_THRESHOLD,
    CropFeatures,
    compute_saliency_cues,
    compute_transition_matrix,
)
from photograft.inference.sam_predictor import (
    EncodedRegion,
    Prompt,
    Proposal,
    compute_prompt_box,
    list_components,
    sample_interior_points,
)

type Selection = tuple[int, ...]
"""Indices of the proposals in a union."""


class SelectionCues(NamedTuple):
    """Properties of a union of proposals, or their weights in its score."""

    saliency_iou: float
    saliency_precision: float
    leakage: float
    """The affinity of outside patches to the union, over its area. High for a part of an object."""
    border_contact: float
    border_affinity: float
    contrast: float
    """The distance between the mean descriptors inside and outside."""
    stability: float
    complexity: float
    """Log perimeter over the root of the area. It offsets the bias of `stability` against thin parts."""


@dataclass(frozen=True)
class SelectionConfig:
    score_gain: float = 3.33
    center_weight: float = 4.9
    saliency_bias: float = 1.2
    box_count: int = 3
    point_count: int = 6
    joint_point_count: int = 5
    min_component_fraction: float = 0.08
    beam_width: int = 3
    max_beam_iou: float = 0.7
    max_overlap: float = 0.5
    min_predicted_iou: float = 0.5
    growth_margin: float = 0.25
    min_missed_affinity: float = 0.3
    missed_saliency_weight: float = 0.6
    missed_radius: int = 2
    max_missed_count: int = 48
    missed_point_count: int = 2


CONFIG = SelectionConfig()
# A multinomial logistic fit on the tuning halves that docs/benchmarks.md describes.
CUE_WEIGHTS = SelectionCues(
    saliency_iou=8.5,
    saliency_precision=-4.7,
    leakage=-12.3,
    border_contact=-4.6,
    border_affinity=-25.0,
    contrast=5.3,
    stability=3.4,
    complexity=1.7,
)


class Subject(NamedTuple):
    logits: np.ndarray
    """(h, w) float32, of the encoded region's size."""
    confidence: float


def select_subject(features: CropFeatures, scores: Tensor, region: EncodedRegion) -> Subject | None:
    """Return the best union of proposals, or None if SAM proposes nothing.

    Args:
        features: DINO's features of the same pixels as `region`.
        scores: (N,) probe scores of the patches, from about -1 (background) to 1.
        region: Decodes the prompts.
    """
    ranker = ProposalRanker(features, scores, region)
    ranker.add_prompts(_make_initial_prompts(ranker.upsample_patches(scores.numpy())))
    if not ranker.proposals:
        return None
    ranker.add_prompts(_make_growth_prompts(ranker, ranker.search_unions()))
    selection = ranker.search_unions()
    return Subject(ranker.merge_logits(selection), ranker.estimate_confidence(selection))


class ProposalRanker:
    """Scores unions of proposals on DINO's patch grid."""

    def __init__(self, features: CropFeatures, scores: Tensor, region: EncodedRegion) -> None:
        self._region, self._grid = region, features.grid
        descriptors = features.compute_descriptors()
        transition = compute_transition_matrix(descriptors @ descriptors.T)
        eccentricity = compute_saliency_cues(features, transition).eccentricity
        self._descriptors, self.transition = descriptors.numpy(), transition.numpy()
        self.saliency = (
            (CONFIG.score_gain * scores - CONFIG.center_weight * eccentricity + CONFIG.saliency_bias)
            .sigmoid()
            .numpy()
        )
        is_border = np.zeros(self._grid, np.float32)
        is_border[0] = is_border[:, 0] = is_border[:, -1] = 1  # subjects often reach the bottom edge
        self._border_affinity = self.transition @ (self.transition @ (self.transition @ is_border.ravel()))
        self.proposals: list[Proposal] = []
        self.scores: dict[Selection, float] = {}
        self._coverages: list[np.ndarray] = []
        self._borders: list[np.ndarray] = []
        self._shape_cues: list[tuple[float, float]] = []

    def add_prompts(self, prompts: Sequence[Prompt]) -> None:
        for proposal in self._region.decode_prompts(prompts):
            mask = proposal.mask
            perimeter = np.count_nonzero(mask[1:] != mask[:-1]) + np.count_nonzero(
                mask[:, 1:] != mask[:, :-1]
            )
            coverage = cv2.resize(mask.astype(np.float32), self._grid[::-1], interpolation=cv2.INTER_AREA)
            self.proposals.append(proposal)
            self._coverages.append(coverage.ravel())
            self._borders.append(np.concatenate([mask[0], mask[:, 0], mask[:, -1]]))
            self._shape_cues.append((proposal.stability, np.log((perimeter + 1) / np.sqrt(mask.sum()))))

    def upsample_patches(self, values: np.ndarray) -> np.ndarray:
        """Interpolate per-patch `values` (N,) to the size of the logits."""
        return cv2.resize(values.reshape(self._grid), self._region.size, interpolation=cv2.INTER_CUBIC)

    def merge_logits(self, selection: Selection) -> np.ndarray:
        return np.max([self.proposals[index].logits for index in selection], 0)

    def merge_coverage(self, selection: Selection) -> np.ndarray:
        """Return the fraction (N,) of each patch that the union covers."""
        return np.max([self._coverages[index] for index in selection], 0)

    def search_unions(self) -> Selection:
        """Return the best union, by greedy growth from a few dissimilar high-scoring proposals."""
        coverages = np.array(self._coverages)
        is_reliable = np.array(
            [proposal.predicted_iou > CONFIG.min_predicted_iou for proposal in self.proposals]
        )
        starts: list[int] = []
        for index in np.argsort(-self._score_unions([(index,) for index in range(len(coverages))])).tolist():
            if len(starts) < CONFIG.beam_width and all(
                _compute_soft_iou(coverages[starts], coverages[index]) < CONFIG.max_beam_iou
            ):
                starts.append(index)
        for start in starts:
            selection: Selection = (start,)
            while True:
                union = self.merge_coverage(selection)
                max_overlap = CONFIG.max_overlap * np.minimum(coverages.sum(1), union.sum())
                is_new = np.minimum(coverages, union).sum(1) < max_overlap
                extended = [(*selection, index) for index in np.flatnonzero(is_new & is_reliable).tolist()]
                if not extended or (scores := self._score_unions(extended)).max() <= self.scores[selection]:
                    break
                selection = extended[scores.argmax()]
        return max(self.scores, key=self.scores.__getitem__)

    def estimate_confidence(self, selection: Selection) -> float:
        """Return the geometric mean of the union's IoU with the saliency and its expected IoU with others.

        The first falls where DINO sees a part that SAM left out, and the second where the choice was close.
        """
        coverage, unions = self.merge_coverage(selection), np.array([*map(self.merge_coverage, self.scores)])
        expected_iou = torch.tensor([*self.scores.values()]).softmax(0).numpy() @ _compute_soft_iou(
            unions, coverage
        )
        return float(np.sqrt(expected_iou * _compute_soft_iou(self.saliency, coverage)))

    def compute_cues(self, selections: Sequence[Selection]) -> np.ndarray:
        """Return the `SelectionCues` (len(selections), 8) of each union."""
        inside = np.array([self.merge_coverage(selection) for selection in selections])
        outside, area = 1 - inside, inside.sum(1)
        borders = np.array([np.any([self._borders[index] for index in union], 0) for union in selections])
        weights = np.zeros((len(selections), len(self.proposals)), np.float32)
        for row, selection in zip(weights, selections, strict=True):
            row[list(selection)] = [self._coverages[index].sum() for index in selection]
        stability, complexity = (weights @ self._shape_cues).T / weights.sum(1)
        salient_area = inside @ self.saliency
        mean_difference = inside / area[:, None] - outside / (outside.sum(1, keepdims=True) + EPSILON)
        return np.column_stack(
            [
                salient_area / (self.saliency.sum() + area - salient_area),
                salient_area / area,
                (outside * (inside @ self.transition.T)).sum(1) / area,
                np.sqrt(borders.mean(1)),
                inside @ self._border_affinity / area,
                np.linalg.norm(mean_difference @ self._descriptors, axis=1),
                stability,
                complexity,
            ]
        )

    def _score_unions(self, selections: Sequence[Selection]) -> np.ndarray:
        scores = self.compute_cues(selections) @ CUE_WEIGHTS
        self.scores.update(zip(selections, scores.tolist(), strict=True))
        return scores


def _make_initial_prompts(scores: np.ndarray) -> list[Prompt]:
    """Prompt with boxes around the salient components, with single points, and with the points together."""
    mask = scores > min(FOREGROUND_THRESHOLD, scores.max() - FOREGROUND_THRESHOLD)
    points = sample_interior_points(mask, CONFIG.point_count)
    components = list_components(mask, CONFIG.min_component_fraction)[: CONFIG.box_count]
    return [
        *(Prompt(compute_prompt_box(component)) for component in components),
        *(Prompt(foreground=[point]) for point in points),
        Prompt(foreground=points[: CONFIG.joint_point_count]),
    ]


def _make_growth_prompts(ranker: ProposalRanker, selection: Selection) -> list[Prompt]:
    """Prompt for a whole that `selection` may be part of, and for similar or salient regions outside it."""
    mask = ranker.merge_logits(selection) > 0
    box = np.array(compute_prompt_box(mask))
    margin = CONFIG.growth_margin * (box[2:] - box[:2])
    prompts = [
        Prompt(tuple(box), sample_interior_points(mask, CONFIG.joint_point_count - 1)),
        Prompt(tuple(np.clip(box + np.concatenate([-margin, margin]), 0, mask.shape[::-1] * 2))),
    ]
    affinity = ranker.transition @ (ranker.transition @ ranker.merge_coverage(selection))
    evidence = ranker.upsample_patches(np.maximum(affinity, CONFIG.missed_saliency_weight * ranker.saliency))
    radius = CONFIG.missed_radius
    missed = (evidence > CONFIG.min_missed_affinity) & (dilate_mask(mask.view(np.uint8), radius) == 0)
    missed = dilate_mask(dilate_mask(missed.view(np.uint8), -radius), radius) > 0
    if missed.any():
        prompts.append(Prompt(compute_prompt_box(mask | missed)))
        points = sample_interior_points(missed, CONFIG.missed_point_count)
        for component in list_components(missed, CONFIG.min_component_fraction)[1 : CONFIG.max_missed_count]:
            points += sample_interior_points(component, 1)
        prompts += [Prompt(foreground=[point]) for point in dict.fromkeys(points)]
    return prompts


def _compute_soft_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.minimum(first, second).sum(-1) / np.maximum(first, second).sum(-1)
