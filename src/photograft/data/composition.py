"""Training batches for the default preset's composition, decomposition and inpainting networks."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations

import numpy as np
import torch
from torch.nn import functional

from photograft.data.examples import Example, TrainingSet
from photograft.image.geometry import compose_transforms, compute_transform_scale, make_similarity
from photograft.image.masks import BASE_LABEL, ITEM_LABEL
from photograft.image.resample import warp_image
from photograft.inference.windows import compute_pair_window, warp_to_window
from photograft.losses.composition import LayerBatch
from photograft.models.tensor_ops import to_batch
from photograft.structures import Layer


@dataclass(frozen=True)
class LayerSamplingConfig:
    zoom_range: tuple[float, float] = (0.9, 1.08)
    shift_divisor: int = 50
    """The standard deviation of the shift is the resolution divided by this."""
    max_wide_zoom: float = 1.2
    wide_shift_span: float = 0.8
    """Range of a wide window's uniform shift, in window sides, before half the zoom is subtracted."""
    min_wide_shift_span: float = 0.1
    occluder_threshold: float = 0.1
    """A pixel counts as occluded where the other object's visible mask exceeds this."""


CONFIG = LayerSamplingConfig()


@dataclass(frozen=True)
class LayerSampler:
    data: TrainingSet
    resolution: int
    device: torch.device
    probabilities: np.ndarray | None = None
    """Of each example. None samples uniformly."""

    def sample_batch(self, rng: np.random.Generator, count: int, wide: bool = False) -> LayerBatch:
        """With `wide`, windows on a scene range from an item's surroundings to the whole image."""
        kind, resolution = self.data.base_kind, self.resolution
        planes, flags = [], []
        for index in rng.choice(len(self.data.examples), count, p=self.probabilities):
            example = self.data.examples[index]
            instance = example.instances[rng.integers(len(example.instances))]
            base = self.data.get_base_layer(example)
            matrix = compute_pair_window(base, instance.item, kind, resolution)
            matrix = self._jitter_window(rng, matrix, example, wide and kind.localizes_items)
            layers = [
                warp_to_window(layer, matrix, resolution)
                for layer in (Layer(example.composite), base, instance.item)
            ]
            base_mask, all_items_mask = (
                warp_image(mask, matrix, (resolution, resolution))
                for mask in (example.get_known_base_mask(), example.get_label_mask(ITEM_LABEL))
            )
            item_mask = warp_to_window(instance.visible, matrix, resolution)[..., 3]
            planes.append(np.dstack([*layers, base_mask, item_mask, all_items_mask]))
            is_incomplete = example.base is None, kind.occludes_item and not instance.is_amodal
            flags.append([*is_incomplete, not example.is_base_retrieved, instance.is_original])
        return self._collate_samples(planes, flags)

    def _jitter_window(
        self, rng: np.random.Generator, matrix: np.ndarray, example: Example, wide: bool
    ) -> np.ndarray:
        """Apply a random zoom, shift and horizontal flip to the window `matrix`."""
        resolution = self.resolution
        zoom, shift = rng.uniform(*CONFIG.zoom_range), rng.normal(0, resolution / CONFIG.shift_divisor, 2)
        if wide:
            full_image_zoom = resolution / max(example.labels.shape) / compute_transform_scale(matrix)
            zoom = CONFIG.max_wide_zoom * min(full_image_zoom, 1) ** rng.random()
            span = max(CONFIG.min_wide_shift_span, CONFIG.wide_shift_span - zoom / 2)
            shift = rng.uniform(-0.5, 0.5, 2) * resolution * span
        center = np.full(2, resolution / 2)
        jitter = make_similarity(center, center + shift, zoom, 0, rng.random() < 0.5)
        return compose_transforms(matrix, jitter)

    def _collate_samples(self, planes: Sequence[np.ndarray], flags: Sequence[Sequence[bool]]) -> LayerBatch:
        *layers, base_mask, item_mask, all_items_mask = to_batch(planes, self.device).split(
            [4, 4, 4, 1, 1, 1], 1
        )
        is_incomplete, is_original = (
            torch.tensor(flags, device=self.device).float()[..., None, None].chunk(2, 1)
        )
        occluders = (torch.cat([item_mask, base_mask], 1) > CONFIG.occluder_threshold).float()
        occlusions = functional.max_pool2d(occluders, 3, 1, 1) * is_incomplete
        return LayerBatch._make(
            [*layers, base_mask, item_mask, all_items_mask, *occlusions.chunk(2, 1), is_original]
        )


def compute_boundary_probabilities(examples: Sequence[Example]) -> np.ndarray:
    """Return sampling probabilities proportional to the base-item boundary, where order errors occur.

    Retrieved layers lack the fine structure anyway, so an unpaired example gets the median weight.
    """
    lengths = np.array([_measure_boundary_length(example.labels) for example in examples])
    weights = np.where([example.is_paired for example in examples], lengths, np.median(lengths))
    return weights / weights.sum()


def _measure_boundary_length(labels: np.ndarray) -> float:
    """Return the length of the base-item boundary, relative to the square root of the item's area."""
    base, item = labels == BASE_LABEL, labels == ITEM_LABEL
    edge_count = sum(
        (first[1:] & second[:-1]).sum() + (first[:, 1:] & second[:, :-1]).sum()
        for first, second in permutations([base, item])
    )
    return (1 + edge_count) / np.sqrt(1 + item.sum())
