"""Windows: the low-resolution crops in which the composer's networks operate.

A window is defined by a (2, 3) matrix from image pixels to window pixels. A `margin` is the ratio of the
window's side to the side of the box that it shows. The preset `paper` calls its window a frame.
"""

import numpy as np

from photograft.arrays import to_scalar, xp
from photograft.base_kind import OBJECT_BASE, BaseKind
from photograft.image.color import premultiply_alpha
from photograft.image.geometry import (
    FloatBox,
    Size,
    compose_transforms,
    compute_box_center,
    get_image_size,
    invert_transform,
    make_box_transform,
    make_similarity,
    make_translation,
    transform_box,
)
from photograft.image.resample import crop_image, warp_image
from photograft.structures import Layer


def fit_window(box: FloatBox, margin: float, size: Size) -> np.ndarray:
    """Return the window of `size` that is centered on `box` and preserves its aspect ratio."""
    scale = to_scalar(xp.divide(size, xp.subtract(box[2:], box[:2]) * margin).min())
    return make_similarity(compute_box_center(box), xp.subtract(size, 1) / 2, scale)


def fit_square_window(box: FloatBox, margin: float, resolution: int) -> np.ndarray:
    return fit_window(box, margin, (resolution, resolution))


def compute_layer_window(layer: Layer, margin: float, resolution: int) -> np.ndarray:
    """Return a square window around the box of `layer`, which is stretched to a square."""
    inset = resolution * (1 - 1 / margin) / 2
    return make_box_transform(layer.box, (inset, inset, resolution - inset, resolution - inset))


def compute_pair_window(base: Layer, item: Layer, base_kind: BaseKind, resolution: int) -> np.ndarray:
    """Return the square window that covers both objects, or only the item's surroundings in a scene."""
    box = compute_union_box(base, item) if base_kind.frames_union else item.box
    return fit_square_window(box, base_kind.window_margin, resolution)


def compute_composite_frame(base: Layer, item: Layer, base_kind: BaseKind, size: Size) -> np.ndarray:
    """Return the frame that covers both objects, or the whole scene."""
    box = compute_union_box(base, item) if base_kind.frames_union else base.box
    return fit_window(box, base_kind.base_margin, size)


def compute_centering_transform(
    image: np.ndarray, size: Size, margin: float = OBJECT_BASE.base_margin
) -> np.ndarray:
    """Return the frame that centers the opaque region of RGBA `image` (Compositional GAN, Section 5.1)."""
    return fit_window(Layer(image).box, margin, size)


def compute_union_box(first: Layer, second: Layer) -> FloatBox:
    corners = xp.array([first.box, second.box]).reshape(4, 2)
    (x0, y0), (x1, y1) = xp.amin(corners, 0), xp.amax(corners, 0)
    return x0, y0, x1, y1


def warp_to_window(layer: Layer, matrix: np.ndarray, size: int | Size) -> np.ndarray:
    """Return `layer` in the window `matrix` as premultiplied uint8 RGBA. An integer `size` is a square's."""
    width, height = size if isinstance(size, tuple) else (size, size)
    to_window = compose_transforms(layer.matrix, matrix)
    # Crop before premultiplying, since the window may be a small part of a large image.
    source_box = transform_box(invert_transform(to_window), (-2, -2, width + 2, height + 2))
    # At least one pixel remains; if the layer lies outside the window, so does that pixel.
    image_size = xp.array(get_image_size(layer.pixels))
    low = xp.minimum(xp.round(xp.subtract(source_box[:2], 1)).clip(0), image_size - 1)
    high = xp.maximum(xp.minimum(xp.round(xp.add(source_box[2:], 1)), image_size), low + 1)
    crop = premultiply_alpha(crop_image(layer.pixels, xp.concatenate([low, high])))
    return warp_image(crop, compose_transforms(make_translation(*low), to_window), (width, height))


def crop_object_window(image: np.ndarray, margin: float, resolution: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the premultiplied pixels and the matrix of a square window around the object in RGBA `image`."""
    layer = Layer(image)
    matrix = fit_square_window(layer.box, margin, resolution)
    return warp_to_window(layer, matrix, resolution), matrix


def to_normalized_affine(matrix: np.ndarray, size: Size) -> np.ndarray:
    """Convert `matrix` (2, 3) from the pixel coordinates of a frame to coordinates in [-1, 1]."""
    to_normalized = _make_normalizing_transform(size)
    return compose_transforms(invert_transform(to_normalized), matrix, to_normalized)


def to_pixel_matrix(affine: np.ndarray, size: Size) -> np.ndarray:
    """Invert `to_normalized_affine`."""
    to_normalized = _make_normalizing_transform(size)
    return compose_transforms(to_normalized, affine, invert_transform(to_normalized))


def _make_normalizing_transform(size: Size) -> np.ndarray:
    return make_similarity(xp.divide(size, 2) - 0.5, (0, 0)) / (xp.array(size)[:, None] / 2)
