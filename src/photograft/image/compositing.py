"""The renderer: applies low-resolution compositing parameters to the full-resolution inputs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import cv2
import numpy as np

from photograft.arrays import xp
from photograft.errors import PictureError
from photograft.image.codecs import MAX_PIXELS, validate_pixel_count
from photograft.image.color import drop_alpha, extract_alpha, premultiply_alpha, split_rows
from photograft.image.geometry import (
    FloatBox,
    compose_transforms,
    compute_mask_box,
    compute_pixel_bounds,
    compute_transform_scale,
    get_image_size,
    make_resize_transform,
    make_translation,
    transform_box,
)
from photograft.image.masks import BASE_LABEL, ITEM_LABEL, find_nonzero_pixels
from photograft.image.resample import scale_size, warp_image

if TYPE_CHECKING:
    from torch import Tensor

_OVERHANG_TOLERANCE = 0.01  # pixels


@dataclass(frozen=True)
class AffineMap:
    """A low-resolution map, and the (2, 3) matrix from its pixels to the base's."""

    values: np.ndarray
    matrix: np.ndarray

    @property
    def box(self) -> FloatBox:
        return transform_box(self.matrix, (0, 0, *get_image_size(self.values)))

    def append_transform(self, matrix: np.ndarray) -> Self:
        """Return this map with `matrix` applied after its own."""
        return replace(self, matrix=compose_transforms(self.matrix, matrix))


@dataclass(frozen=True)
class VisibilityMap(AffineMap):
    """Logits that the item is in front of the base."""

    matte: Callable[[np.ndarray, np.ndarray], np.ndarray]
    """Maps an RGB image and logits to RGBA. The model supplies it, so that rendering needs no torch."""


@dataclass(frozen=True)
class CompositingParams:
    item_matrix: np.ndarray
    """From the item's pixels to the base's."""
    visibility: VisibilityMap | None = None
    """None puts the item in front everywhere."""
    shadow: AffineMap | None = None
    """The fraction by which the base is darkened, in [0, 1]."""
    relight: Callable[[np.ndarray], np.ndarray] | None = None
    """Harmonization: maps the item's uint8 RGB to corrected uint8 RGB."""
    residual: AffineMap | None = None
    """Premultiplied RGBA offsets, int16 in 8-bit levels, that are added to the finished composite."""


def render_composite(
    base: np.ndarray, item: np.ndarray, params: CompositingParams
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Composite `item` with `base`.

    Args:
        base: uint8 RGB, a scene that keeps its size; or RGBA, an object that is padded to contain the item.
        item: uint8 RGBA with straight alpha.
        params: The item's transform, and optional occlusion, shadow, harmonization and residual.

    Returns:
        The uint8 composite with the channels of `base`, its uint8 label map (H, W), and the (2, 3) matrix
        from the base's pixels to the composite's.
    """
    x0, y0, x1, y1 = compute_mask_box(extract_alpha(item), threshold=0) or (0, 0, 1, 1)
    item, item_matrix = item[y0:y1, x0:x1], compose_transforms(make_translation(x0, y0), params.item_matrix)
    canvas, base_matrix = _expand_canvas(base, transform_box(item_matrix, (0, 0, *get_image_size(item))))
    if canvas.shape[2] == 4:
        labels = cv2.threshold(extract_alpha(canvas), 127, BASE_LABEL, cv2.THRESH_BINARY)[1]
    else:
        labels = np.full(canvas.shape[:2], BASE_LABEL, np.uint8)
    if params.shadow:
        _apply_shadow(canvas, params.shadow.append_transform(base_matrix))

    footprint = compute_footprint(compose_transforms(item_matrix, base_matrix), (0, 0, *get_image_size(item)))
    if region := compute_pixel_bounds(footprint, get_image_size(canvas)):
        x0, y0, x1, y1 = region
        to_region, size = compose_transforms(base_matrix, make_translation(-x0, -y0)), (x1 - x0, y1 - y0)
        layer = warp_image(premultiply_alpha(item), compose_transforms(item_matrix, to_region), size)
        front_mask = None
        if visibility := params.visibility:
            front_mask = upsample_visibility(canvas[y0:y1, x0:x1], visibility.append_transform(to_region))
        for rows in split_rows(size[1], size[0]):
            target = canvas[y0:y1, x0:x1][rows], labels[y0:y1, x0:x1][rows]
            _blend_layer(
                *target, layer[rows], None if front_mask is None else front_mask[rows], params.relight
            )
    if params.residual:
        canvas = _add_residual(canvas, params.residual.append_transform(base_matrix))
    return canvas, labels, base_matrix


def compute_footprint(matrix: np.ndarray, box: FloatBox) -> FloatBox:
    """Return the bounds of all that the pixels in `box` affect when warped bilinearly by `matrix`."""
    return transform_box(matrix, (box[0] - 1, box[1] - 1, box[2] + 1, box[3] + 1))


def compute_padding(base_size: tuple[int, int], item_box: tuple[float, ...]) -> np.ndarray:
    """Return the whole pixels (left, top, right, bottom) that an object base gains to contain `item_box`."""
    overhang = xp.array([-item_box[0], -item_box[1], item_box[2] - base_size[0], item_box[3] - base_size[1]])
    return xp.ceil(overhang - _OVERHANG_TOLERANCE).clip(0)


def upsample_visibility(base: np.ndarray, visibility: VisibilityMap) -> np.ndarray:
    """Upsample `visibility` to a uint8 mask of the size of `base`, whose edges guide the mask's boundary."""
    size = scale_size(get_image_size(base), xp.minimum(1, 1 / compute_transform_scale(visibility.matrix)))
    logits = warp_image(
        visibility.values,
        compose_transforms(visibility.matrix, make_resize_transform(get_image_size(base), size)),
        size,
        cv2.BORDER_REPLICATE,
    )
    return extract_alpha(visibility.matte(drop_alpha(base), logits))


def compute_layer_transmittance[Values: (np.ndarray, Tensor)](
    base_alpha: Values, item_alpha: Values, in_front: Values
) -> tuple[Values, Values]:
    """Return the fractions of the base and of the item that the other layer leaves visible.

    All values are in [0, 1]. The item is over the base where `in_front` is 1, and under it where it is 0.
    """
    return 1 - in_front * item_alpha, 1 - (1 - in_front) * base_alpha


def _add_residual(canvas: np.ndarray, residual: AffineMap) -> np.ndarray:
    offsets = warp_image(residual.values, residual.matrix, get_image_size(canvas))
    result = cv2.add(premultiply_alpha(canvas), offsets, dtype=cv2.CV_8U)
    if canvas.shape[2] == 3:
        return cv2.cvtColor(result, cv2.COLOR_RGBA2RGB)
    return cv2.cvtColor(np.minimum(result, result[..., 3:]), cv2.COLOR_mRGBA2RGBA)


def _expand_canvas(base: np.ndarray, item_box: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    if base.shape[2] == 3:
        return base.copy(), make_translation()
    left, top, right, bottom = map(int, compute_padding(get_image_size(base), item_box))
    try:
        validate_pixel_count((base.shape[1] + left + right, base.shape[0] + top + bottom), "The composite")
    except PictureError as error:
        raise PictureError(
            f"The composite would be over {MAX_PIXELS // 10**6} megapixels; place the item nearer the base."
        ) from error
    canvas = cv2.copyMakeBorder(base, top, bottom, left, right, cv2.BORDER_CONSTANT)
    return canvas, make_translation(left, top)


def _apply_shadow(canvas: np.ndarray, shadow: AffineMap) -> None:
    if region := compute_pixel_bounds(shadow.box, get_image_size(canvas)):
        x0, y0, x1, y1 = region
        attenuation = warp_image(
            cv2.convertScaleAbs(shadow.values, alpha=255),
            compose_transforms(shadow.matrix, make_translation(-x0, -y0)),
            (x1 - x0, y1 - y0),
        )
        rgb = canvas[y0:y1, x0:x1, :3]
        rgb[:] = cv2.multiply(rgb, cv2.cvtColor(~attenuation, cv2.COLOR_GRAY2RGB), scale=1 / 255)


def _blend_layer(
    canvas: np.ndarray,
    labels: np.ndarray,
    layer: np.ndarray,
    front_mask: np.ndarray | None,
    relight: Callable[[np.ndarray], np.ndarray] | None,
) -> None:
    """Blend the premultiplied `layer` over and under `canvas`, overwriting both and `labels`.

    Most pixels show a single layer and are copied; only the boundary pixels are alpha-blended.
    """
    channel_count = canvas.shape[2]
    opaque = np.full(labels.shape, 255, np.uint8)
    item_alpha, front_mask = extract_alpha(layer), opaque if front_mask is None else front_mask
    base_alpha = extract_alpha(canvas) if channel_count == 4 else opaque
    is_visible = (item_alpha > 0) & ((front_mask > 0) | (base_alpha < 255))
    if not is_visible.any():
        return
    colors = cv2.cvtColor(_unpack_rgba(_pack_rgba(layer)[is_visible]), cv2.COLOR_mRGBA2RGBA)
    if relight:
        cv2.mixChannels([relight(drop_alpha(colors))], [colors], [0, 0, 1, 1, 2, 2])
    _pack_rgba(layer)[is_visible] = _pack_rgba(colors)[0]

    is_item_only = (item_alpha == 255) & ((front_mask == 255) | (base_alpha == 0))
    boundary_pixels = find_nonzero_pixels(is_visible & ~is_item_only)
    if boundary_pixels[0].size:
        item_opacity, base_opacity, in_front = (
            plane[boundary_pixels] / np.float32(255) for plane in (item_alpha, base_alpha, front_mask)
        )
        base_transmittance, item_transmittance = compute_layer_transmittance(
            base_opacity, item_opacity, in_front
        )
        item_weight, base_weight = item_opacity * item_transmittance, base_opacity * base_transmittance
        canvas[boundary_pixels] = blend_pixels(
            layer[boundary_pixels], canvas[boundary_pixels], item_weight, base_weight
        )[:, :channel_count]
        labels[boundary_pixels] = np.where(item_weight > base_weight, ITEM_LABEL, BASE_LABEL) * (
            item_weight + base_weight >= 0.5
        )
    cv2.copyTo(layer if channel_count == 4 else drop_alpha(layer), is_item_only.view(np.uint8), canvas)
    labels[is_item_only] = ITEM_LABEL


def _pack_rgba(rgba: np.ndarray) -> np.ndarray:
    """View uint8 RGBA (H, W, 4) as uint32 (H, W), which NumPy indexes much faster."""
    return rgba.view(np.uint32)[..., 0]


def _unpack_rgba(pixels: np.ndarray) -> np.ndarray:
    """View uint32 `pixels` (N,) as a uint8 RGBA image (1, N, 4)."""
    return pixels.view(np.uint8).reshape(1, -1, 4)


def blend_pixels(
    first: np.ndarray, second: np.ndarray, first_weight: np.ndarray, second_weight: np.ndarray
) -> np.ndarray:
    """Return uint8 RGBA (N, 4): the weighted mean color, with the sum of the weights in [0, 1] as alpha."""
    colors = cv2.blendLinear(first[None, :, :3], second[None, :, :3], first_weight[None], second_weight[None])
    return np.column_stack([colors[0], np.rint((first_weight + second_weight) * 255).astype(np.uint8)])
