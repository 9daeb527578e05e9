"""Training batches for Compositional GAN: centered inputs, and their affines into the real composite."""

from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor

from photograft.base_kind import OBJECT_BASE
from photograft.data.examples import Example, TrainingSet
from photograft.image.geometry import (
    Size,
    compose_transforms,
    invert_transform,
    make_similarity,
    make_translation,
)
from photograft.image.masks import dilate_mask
from photograft.inference.windows import (
    compute_centering_transform,
    compute_composite_frame,
    to_normalized_affine,
    warp_to_window,
)
from photograft.losses.compositional_gan import PaperBatch
from photograft.models.tensor_ops import to_batch
from photograft.structures import Layer


@dataclass(frozen=True)
class PaperSamplingConfig:
    log_zoom_sigma: float = 0.06
    shift_sigma: float = 0.03
    """As a fraction of the frame."""
    angle_sigma: float = 0.06
    """In radians."""
    occluder_alpha: int = 25
    """A pixel counts as occluded where the other object's alpha exceeds this."""


CONFIG = PaperSamplingConfig()


@dataclass(frozen=True)
class PaperSampler:
    data: TrainingSet
    size: Size
    device: torch.device
    has_rotation: bool

    def sample_batch(self, rng: np.random.Generator, count: int) -> PaperBatch:
        indices = rng.integers(len(self.data.examples), size=count)
        samples = [self._sample_instance(rng, self.data.examples[index]) for index in indices]
        planes, affines = zip(*samples, strict=True)
        composite, base, item, base_occlusion, item_occlusion, item_mask = to_batch(
            planes, self.device
        ).split([4, 4, 4, 1, 1, 1], 1)
        alpha = composite[:, 3:]
        return PaperBatch(
            composite=composite,
            labels=torch.cat([1 - alpha, (alpha - item_mask).clamp(min=0), item_mask.minimum(alpha)], 1),
            base=base * (1 - base_occlusion),
            item=item * (1 - item_occlusion),
            base_occlusion=base_occlusion,
            item_occlusion=item_occlusion,
            affines=torch.from_numpy(np.float32(affines)).to(self.device),
        )

    def sample_unpaired(self, rng: np.random.Generator, count: int, is_base: bool) -> Tensor | None:
        """Return centered amodal layers (N, 4, H, W) from the set X or Y, or None if that set is empty."""
        images = self.data.unpaired_bases if is_base else self.data.unpaired_items
        if not images:
            return None
        margin, windows = (self.data.base_kind if is_base else OBJECT_BASE).base_margin, []
        for index in rng.integers(len(images), size=count):
            centering = compute_centering_transform(images[index], self.size, margin)
            matrix = compose_transforms(centering, self._sample_jitter(rng))
            windows.append(warp_to_window(Layer(images[index]), matrix, self.size))
        return to_batch(windows, self.device)

    def _sample_instance(
        self, rng: np.random.Generator, example: Example
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return the uint8 planes (H, W, 15) of a random instance, and its two normalized affines."""
        size, kind = self.size, self.data.base_kind
        instance = example.instances[rng.integers(len(example.instances))]
        base, jitter = self.data.get_base_layer(example), self._sample_jitter(rng)
        flip = self._make_centered_similarity(is_mirrored=np.linalg.det(jitter[:, :2]) < 0)
        # A centered object carries no information about the framing, so only a scene's frame is jittered.
        frame = compute_composite_frame(base, instance.item, kind, size)
        frame = compose_transforms(frame, jitter if kind.jitters_frame else flip)

        def center_layer(layer: Layer) -> np.ndarray:
            centering = compute_centering_transform(layer.pixels, size)
            return compose_transforms(invert_transform(layer.matrix), centering, flip)

        base_frame = frame if kind.jitters_frame else center_layer(base)
        item_frame = center_layer(instance.item)
        is_item_incomplete = kind.occludes_item and not instance.is_amodal
        planes = [
            warp_to_window(Layer(example.composite), frame, size),
            warp_to_window(base, base_frame, size),
            warp_to_window(instance.item, item_frame, size),
            self._render_occlusion(instance.visible if example.base is None else None, base_frame),
            self._render_occlusion(example.crop_visible_base() if is_item_incomplete else None, item_frame),
            cv2.extractChannel(warp_to_window(instance.visible, frame, size), 3),
        ]
        affines = [
            to_normalized_affine(compose_transforms(invert_transform(input_frame), frame), size)
            for input_frame in (base_frame, item_frame)
        ]
        return np.dstack(planes), affines

    def _render_occlusion(self, occluder: Layer | None, matrix: np.ndarray) -> np.ndarray:
        if occluder is None:
            return np.zeros(self.size[::-1], np.uint8)
        is_occluded = warp_to_window(occluder, matrix, self.size)[..., 3] > CONFIG.occluder_alpha
        return dilate_mask(is_occluded * np.uint8(255), 1)

    def _sample_jitter(self, rng: np.random.Generator) -> np.ndarray:
        zoom = np.exp(rng.normal(0, CONFIG.log_zoom_sigma))
        angle = self.has_rotation * rng.normal(0, CONFIG.angle_sigma)
        shift = make_translation(*rng.normal(0, CONFIG.shift_sigma, 2) * self.size)
        return compose_transforms(self._make_centered_similarity(zoom, angle, rng.random() < 0.5), shift)

    def _make_centered_similarity(
        self, zoom: float = 1, angle: float = 0, is_mirrored: bool = False
    ) -> np.ndarray:
        center = np.divide(self.size, 2) - 0.5
        return make_similarity(center, center, zoom, angle, is_mirrored)
