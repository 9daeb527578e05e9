"""Placed items as image patches: seam blending, depth ordering and occlusion of labels."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import cv2
import numpy as np

from photograft.image.geometry import make_box_slices
from photograft.structures import Label


@dataclass(frozen=True)
class SeamConfig:
    modes: tuple[str, ...] = ("plain", "hard", "feathered", "blurred")
    sigma_range: tuple[float, float] = (0.6, 1.2)
    """Of the Gaussian blur, in pixels, for an item of `reference_size`."""
    reference_size: float = 100
    """Square root of the item's area. Sigma is proportional to it, within `sigma_scale_range`."""
    sigma_scale_range: tuple[float, float] = (0.7, 3)
    min_edge_opacity: float = 0.6
    """Feathering retains this fraction of alpha, so that labeled pixels still show mostly the item."""
    min_margin: int = 3
    item_pixels_per_margin_pixel: int = 25


_SEAM = SeamConfig()


@dataclass(frozen=True, eq=False)
class ItemPatch:
    """A placed item. All arrays cover `label.region`, of size (h, w), which lies inside the image."""

    label: Label
    amodal_area: float
    """Including the pixels outside the image."""
    bottom_y: float
    """The depth cue: a patch with a greater value is nearer."""
    rgb: np.ndarray = field(repr=False)
    alpha: np.ndarray | None = field(default=None, repr=False)
    """(h, w) uint8. None if a composer has already composited `rgb` over `base_rgb`."""
    base_rgb: np.ndarray | None = field(default=None, repr=False)

    def blend_into(self, canvas: np.ndarray, seam_rng: np.random.Generator | None) -> None:
        """Blend into `canvas` (H, W, 3) in place. `seam_rng` draws a seam mode; none moves the edge."""
        target, mask = canvas[make_box_slices(self.label.region)], self.label.local_mask
        mode, sigma = self._sample_seam(seam_rng) if seam_rng else ("plain", 0.0)
        if self.base_rgb is not None:
            target[:] = _apply_difference(target, self.base_rgb, self.rgb)
            cv2.copyTo(self.rgb, mask.view(np.uint8), target)
        elif self.alpha is not None:
            opacity = self.alpha * np.float32(1 / 255)
            if mode == "hard":
                opacity = mask * opacity.max()
            elif mode == "feathered":
                feather = _blur_image(mask.astype(np.float32), sigma) * 2 - 1
                opacity *= np.maximum(feather, _SEAM.min_edge_opacity)
            _blend_in_place(target, self.rgb, opacity)
        if mode == "blurred":
            soft_mask = _blur_image(mask.astype(np.float32), sigma)
            _blend_in_place(target, _blur_image(target, sigma), 4 * soft_mask * (1 - soft_mask))

    def _sample_seam(self, rng: np.random.Generator) -> tuple[str, float]:
        """Return a seam mode and its blur sigma."""
        mode = _SEAM.modes[rng.integers(len(_SEAM.modes))]
        min_scale, max_scale = _SEAM.sigma_scale_range
        scale = min(max(self.amodal_area**0.5 / _SEAM.reference_size, min_scale), max_scale)
        return mode, rng.uniform(*_SEAM.sigma_range) * scale


class PatchStack:
    """The patches of one image in depth order, with the visible mask of each."""

    def __init__(self, min_visible: float) -> None:
        self._min_visible = min_visible
        self._visible_labels: dict[ItemPatch, Label] = {}

    @property
    def patches(self) -> list[ItemPatch]:
        """From back to front. At equal `bottom_y`, the later patch is in front."""
        return sorted(self._visible_labels, key=lambda patch: patch.bottom_y)

    def add_patch(self, new_patch: ItemPatch) -> bool:
        """Add `new_patch` and return True, unless it or a patch behind it would fall below `min_visible`."""
        updates = {new_patch: new_patch.label}
        for patch, visible in self._visible_labels.items():
            if patch.bottom_y > new_patch.bottom_y:
                updates[new_patch] = updates[new_patch].apply_occluder(patch.label)
            elif (remainder := visible.apply_occluder(new_patch.label)) is not visible:
                updates[patch] = remainder
        if not all(self._is_visible_enough(label, patch.amodal_area) for patch, label in updates.items()):
            return False
        self._visible_labels |= updates
        return True

    def render_image(self, base_rgb: np.ndarray, seam_rng: np.random.Generator | None) -> np.ndarray:
        canvas = base_rgb.copy()
        for patch in self.patches:
            patch.blend_into(canvas, seam_rng)
        return canvas

    def compute_labels(self, base_labels: Iterable[Label]) -> list[Label]:
        """Return the visible part of `base_labels`, then of the items. One pixel suffices for a crowd."""
        labels = []
        for original in base_labels:
            visible = original
            for patch in self._visible_labels:
                visible = visible.apply_occluder(patch.label)
            if visible is original or self._is_visible_enough(
                visible, 0 if original.is_crowd else original.area
            ):
                labels.append(visible)
        labels += [self._visible_labels[patch] for patch in self.patches]
        return [label.crop_to_mask() for label in labels]

    def _is_visible_enough(self, visible: Label, amodal_area: float) -> bool:
        return visible.area >= max(1, self._min_visible * amodal_area)


def compute_seam_margin(item_size: float) -> int:
    """Return the padding in pixels that a blurred seam needs around an item of `item_size` pixels."""
    return _SEAM.min_margin + int(item_size / _SEAM.item_pixels_per_margin_pixel)


def _blur_image(image: np.ndarray, sigma: float) -> np.ndarray:
    kernel_size = 2 * round(2 * sigma) + 1
    return cv2.GaussianBlur(image, (kernel_size, kernel_size), sigma, borderType=cv2.BORDER_REPLICATE)


def _blend_in_place(target: np.ndarray, rgb: np.ndarray, opacity: np.ndarray) -> None:
    target[:] = cv2.blendLinear(rgb, target, opacity, 1 - opacity)


def _apply_difference(target: np.ndarray, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Apply the change from `before` to `after` to `target`: darkening as a ratio, brightening as an offset.

    This transfers a shadow and the item's soft edge from the original base to the patches pasted so far.
    """
    darkening, brightening = cv2.subtract(before, after), cv2.subtract(after, before)
    shadow = cv2.divide(cv2.multiply(target, darkening, dtype=cv2.CV_32F), np.maximum(before, np.float32(1)))
    return cv2.add(cv2.subtract(target, cv2.convertScaleAbs(shadow)), brightening)
