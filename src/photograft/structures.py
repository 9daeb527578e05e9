"""The result types of the public API, and the layers and instance labels that the library passes around."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from photograft.errors import UsageError
from photograft.image.codecs import encode_image, write_image
from photograft.image.color import WHITE, Background, zero_transparent_pixels
from photograft.image.geometry import (
    Box,
    FloatBox,
    Size,
    compose_transforms,
    compute_mask_box,
    compute_opaque_box,
    get_image_size,
    intersect_boxes,
    make_box_slices,
    make_box_transform,
    make_translation,
    transform_box,
)
from photograft.image.resample import limit_longest_side, warp_rgba

_MAX_LAYER_SIDE = 1024
_LAYER_MARGIN = 2  # pixels


class _ImageResult:
    """Conversion, saving and notebook display of `pixels`."""

    pixels: np.ndarray

    @property
    def image(self) -> Image.Image:
        """`pixels` as a PIL image."""
        return Image.fromarray(self.pixels)

    def save(self, path: str | Path, background: Background = WHITE) -> None:
        """Write the image atomically.

        Args:
            path: The output file, ending in .png, .jpg, .webp or .tiff.
            background: An RGB color in [0, 255] or a uint8 image. Only JPEG, which has no alpha, shows it.
        """
        write_image(path, self.pixels, background)

    def _repr_png_(self) -> bytes:
        return encode_image(self.pixels, ".png")


@dataclass(frozen=True, eq=False)
class Cutout(_ImageResult):
    """An object separated from its background.

    Attributes:
        pixels: uint8 RGBA (H, W, 4) with straight alpha: a copy of the argument, with zero color at alpha 0.
        confidence: In [0, 1]; 0 if no object was found.
    """

    pixels: np.ndarray = field(repr=False)
    confidence: float

    def __post_init__(self) -> None:
        pixels = self.pixels
        is_rgba = isinstance(pixels, np.ndarray) and pixels.dtype == np.uint8 and pixels.shape[2:] == (4,)
        if not is_rgba or pixels.size == 0:
            actual = (
                f"{pixels.dtype} {pixels.shape}" if isinstance(pixels, np.ndarray) else type(pixels).__name__
            )
            raise UsageError(f"`pixels` must be a non-empty uint8 RGBA array (H, W, 4), got {actual}.")
        if not 0 <= self.confidence <= 1:
            raise UsageError(f"`confidence` must be between 0 and 1, got {self.confidence}.")
        object.__setattr__(self, "pixels", zero_transparent_pixels(pixels))

    @property
    def mask(self) -> np.ndarray:
        """The alpha channel, uint8 (H, W)."""
        return cv2.extractChannel(self.pixels, 3)

    @property
    def box(self) -> Box | None:
        """x0, y0, x1, y1 of the pixels with alpha above 127, or None if there are none."""
        return compute_mask_box(self.mask)

    def cropped(self) -> Cutout:
        """Remove the fully transparent margin.

        Returns:
            The cropped cutout, or this one if it is empty.
        """
        box = compute_mask_box(self.mask, threshold=0)
        if box is None:
            return self
        x0, y0, x1, y1 = box
        return Cutout(self.pixels[y0:y1, x0:x1], self.confidence)


@dataclass(frozen=True, eq=False)
class Placement:
    """The position of an item on a base.

    Attributes:
        base: The (2, 3) matrix from the base's pixels to the output's, as `cv2.warpAffine` takes it.
        item: The (2, 3) matrix from the item's pixels to the output's.
        box: x0, y0, x1, y1 of the item's opaque region, in the base's pixels.
        score: Plausibility in [0, 1], or None without a model.
        turn: The item's change of azimuth in degrees, counterclockwise from above, after any mirroring.
    """

    base: np.ndarray
    item: np.ndarray
    box: FloatBox
    score: float | None
    turn: float = 0


@dataclass(frozen=True, eq=False)
class Composite(_ImageResult):
    """The result of composing a base and an item.

    Attributes:
        pixels: uint8 RGB (H, W, 3) on a scene, or RGBA (H, W, 4) on a base with alpha.
        labels: uint8 (H, W): 0 for background, 1 for the base, 2 for the item.
        placement: The placement that was rendered.
    """

    pixels: np.ndarray = field(repr=False)
    labels: np.ndarray = field(repr=False)
    placement: Placement

    def __post_init__(self) -> None:
        if self.pixels.shape[2] == 4:
            object.__setattr__(self, "pixels", zero_transparent_pixels(self.pixels))


@dataclass(frozen=True, eq=False)
class Decomposed:
    """The amodal layers of a composite.

    Attributes:
        base: uint8 RGBA (H, W, 4), aligned with the composite, with occluded regions completed.
        item: The same for the item.
        labels: uint8 (H, W): 0 for background, 1 for the base, 2 for the item.
    """

    base: np.ndarray = field(repr=False)
    item: np.ndarray = field(repr=False)
    labels: np.ndarray = field(repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "base", zero_transparent_pixels(self.base))
        object.__setattr__(self, "item", zero_transparent_pixels(self.item))

    def _repr_png_(self) -> bytes:
        return encode_image(np.hstack([self.base, self.item]), ".png")


@dataclass(frozen=True)
class Layer:
    """A non-empty uint8 RGBA image, and the (2, 3) matrix from its pixels to the composite's."""

    pixels: np.ndarray
    matrix: np.ndarray = field(default_factory=make_translation)
    _cache: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def from_alpha(cls, image: np.ndarray, alpha: np.ndarray) -> Layer:
        """Build a layer from `image` and uint8 `alpha` (H, W), cropped to the object and a margin."""
        rgba = np.dstack([image[..., :3], alpha])
        x0, y0, x1, y1 = compute_opaque_box(rgba) or (0, 0, 1, 1)
        x0, y0 = max(0, x0 - _LAYER_MARGIN), max(0, y0 - _LAYER_MARGIN)
        return cls(rgba[y0 : y1 + _LAYER_MARGIN, x0 : x1 + _LAYER_MARGIN].copy(), make_translation(x0, y0))

    @cached_property
    def box(self) -> FloatBox:
        return transform_box(self.matrix, compute_opaque_box(self.pixels) or (0, 0, 1, 1))

    def limit_resolution(self) -> Layer:
        """Crop and downscale a layer larger than any network input, since it is slow to warp repeatedly."""
        if max(self.pixels.shape) <= _MAX_LAYER_SIDE:
            return self
        x0, y0, x1, y1 = compute_mask_box(cv2.extractChannel(self.pixels, 3), threshold=0) or (0, 0, 1, 1)
        resized = limit_longest_side(self.pixels[y0:y1, x0:x1], _MAX_LAYER_SIDE)
        return Layer(
            resized,
            compose_transforms(
                make_box_transform((0, 0, *get_image_size(resized)), (x0, y0, x1, y1)), self.matrix
            ),
        )

    def get_or_compute[Result](self, key: Hashable, compute: Callable[[], Result]) -> Result:
        """Cache a value that depends only on this layer, so that a base is analyzed once for many items."""
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]

    @property
    def is_translation_only(self) -> bool:
        """Whether `pixels` already has the scale and rotation that it has in the composite."""
        return np.array_equal(self.matrix[:, :2], np.eye(2))

    def render_alpha(self, canvas: np.ndarray) -> np.ndarray:
        return warp_rgba(self.pixels, self.matrix, get_image_size(canvas))[..., 3]


@dataclass(frozen=True, eq=False)
class Label:
    """An instance annotation, in no particular file format.

    `local_mask` is boolean with its first pixel at `origin_xy`, so a small instance takes little memory.
    """

    category_id: int
    origin_xy: tuple[int, int]
    local_mask: np.ndarray = field(repr=False)
    is_crowd: bool = False
    annotated_box: FloatBox | None = None
    """Set if the instance is annotated only by a box, which `local_mask` then fills."""
    item_path: str | None = None
    """The file that the object was pasted from."""

    @property
    def area(self) -> int:
        return int(np.count_nonzero(self.local_mask))

    @property
    def region(self) -> Box:
        x, y = self.origin_xy
        return x, y, x + self.local_mask.shape[1], y + self.local_mask.shape[0]

    @property
    def box_xyxy(self) -> FloatBox:
        x0, y0, x1, y1 = self.crop_to_mask().region
        bounds = self.annotated_box or (x0, y0, x1, y1)
        return max(x0, bounds[0]), max(y0, bounds[1]), min(x1, bounds[2]), min(y1, bounds[3])

    def to_full_mask(self, size_wh: Size) -> np.ndarray:
        """Return a boolean mask (H, W) in column-major order, as run-length encoding requires."""
        mask = np.zeros(size_wh[::-1], bool, order="F")
        mask[make_box_slices(self.region)] = self.local_mask
        return mask

    def crop_to_mask(self) -> Label:
        x, y, width, height = cv2.boundingRect(self.local_mask.view(np.uint8))
        if (height, width) == self.local_mask.shape:
            return self
        origin = self.origin_xy[0] + x, self.origin_xy[1] + y
        return replace(
            self, origin_xy=origin, local_mask=self.local_mask[y : y + height, x : x + width].copy()
        )

    def apply_occluder(self, occluder: Label) -> Label:
        """Return this label without the pixels that `occluder` covers."""
        overlap = intersect_boxes(self.region, occluder.region)
        if overlap is None:
            return self
        visible_mask = self.local_mask.copy()
        visible_mask[make_box_slices(overlap, self.origin_xy)] &= ~occluder.local_mask[
            make_box_slices(overlap, occluder.origin_xy)
        ]
        return replace(self, local_mask=visible_mask)
