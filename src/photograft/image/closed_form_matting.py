"""Alpha matting at full resolution, from coarse logits.

1. Each pixel near the boundary is explained as a mix of the most similar nearby foreground and background
   colors. Where those differ, the mix estimates alpha; elsewhere the logits' smooth contour does.
2. Closed-form matting (Levin, Lischinski and Weiss) smooths that estimate along the image's own edges.
3. The result is upsampled with the full-resolution detail, and the background's color is removed from it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from photograft.image.geometry import (
    Box,
    compose_transforms,
    compute_mask_box,
    compute_pixel_bounds,
    get_image_size,
    make_box_slices,
    make_box_transform,
    make_resize_transform,
)
from photograft.image.masks import compute_signed_distance, dilate_mask, inpaint_push_pull
from photograft.image.resample import resize_channels, scale_size


@dataclass(frozen=True)
class ClosedFormConfig:
    """Distances are in cells, the pixels of the network that made the logits. Colors run from 0 to 1."""

    max_cell_size: float = 5.5
    """In working pixels. Larger images are solved at a reduced size."""
    foreground_depth: float = 1.0
    background_depth: float = 2.0
    inner_range: float = 1.2
    outer_range: float = 2.5
    """With `inner_range`: the scale over which color loses its authority to move the boundary."""
    sample_radius: float = 4.5
    sample_count: int = 16
    tile_size: int = 16
    max_inner_depth: float = 8.0
    max_outer_depth: float = 5.0
    interior_depth: float = 7.0
    gap_tolerance: float = 0.035
    min_gap_contrast: float = 0.25
    min_strand_contrast: float = 0.12
    min_strand_density: float = 0.12
    strand_depth_range: tuple[float, float] = (-1.5, 0.3)
    max_strand_radius: float = 0.75
    gap_radius: float = 3.0
    texture_weight: float = 1.0
    min_clutter: float = 0.02
    hardness_gain: float = 1.5
    outline_sigma: float = 0.6
    outline_gain: float = 1.5
    clutter_weight: float = 20.0
    min_ramp_pixels: float = 1.5
    noise: float = 0.05
    min_separation: float = 0.06
    residual_weight: float = 3.0
    prior_width: float = 0.3
    pure_alpha: float = 0.9
    color_weight: float = 0.1
    mixed_color_weight: float = 0.2
    prior_weight: float = 0.1
    min_prior_weight: float = 0.02
    min_band_depth: float = 0.7
    covariance_ridge: float = 2e-5
    iteration_count: int = 8
    contrast_gain: float = 1.1
    min_connected_alpha: float = 0.25
    thin_weight: float = 0.05
    detail_noise: float = 0.1
    max_sharpening: float = 2.0


CONFIG = ClosedFormConfig()
_GOLDEN_ANGLE = np.pi * (3 - np.sqrt(5))
_CHUNK_SIZE = 32_000  # cv2.remap takes fewer than 32,767 columns
_EPSILON = 1e-6


class _Tiles(NamedTuple):
    """The square tiles that lie near the boundary."""

    rows: np.ndarray
    columns: np.ndarray

    def gather_pixels(self, image: np.ndarray) -> np.ndarray:
        """Return (tiles, channels, pixels) of `image` (H, W) or (H, W, C)."""
        tiles = _split_tiles(image)[self.rows, :, self.columns]
        return np.ascontiguousarray(tiles.reshape(len(tiles), CONFIG.tile_size**2, -1).mT)

    def scatter_pixels(self, values: np.ndarray, default: np.ndarray) -> np.ndarray:
        """Return a float32 copy of `default` (H, W) with `values` (tiles, 1, pixels) in the tiles."""
        result = default.astype(np.float32)
        _split_tiles(result)[self.rows, :, self.columns] = values.reshape(-1, *(CONFIG.tile_size,) * 2, 1)
        return result


def matte_region(image: np.ndarray, logits: np.ndarray, cell_size: float, box: Box) -> np.ndarray:
    """Estimate alpha and foreground colors in one region of an image.

    Args:
        image: uint8 RGB (H, W, 3).
        logits: float32 (h, w) of any size that cover `image`, positive on the foreground.
        cell_size: The logits' true resolution: image pixels along the side of a network's output pixel.
        box: The region, in image pixels.

    Returns:
        uint8 RGBA of the size of `box`, with straight alpha.
    """
    crop = image[make_box_slices(box)]
    scale = min(1, CONFIG.max_cell_size / cell_size)
    size = scale_size(get_image_size(crop), scale)
    to_logits = compose_transforms(
        make_box_transform((0, 0, *size), box),
        make_resize_transform(get_image_size(image), get_image_size(logits)),
    )
    padded_size = (size[0] + -size[0] % CONFIG.tile_size, size[1] + -size[1] % CONFIG.tile_size)
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    logits = cv2.warpAffine(logits, to_logits, padded_size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    padding = 0, padded_size[1] - size[1], 0, padded_size[0] - size[0]
    colors = cv2.copyMakeBorder(resize_channels(crop, size), *padding, cv2.BORDER_REPLICATE) / np.float32(255)
    maps = colors, *_estimate_alpha(colors, logits, max(1, cell_size * scale))
    return _upsample_matte(crop, *(np.ascontiguousarray(values[: size[1], : size[0]]) for values in maps))


def find_matting_box(mask: np.ndarray, cell_size: float, image_size: tuple[int, int]) -> Box | None:
    """Return the region of an image whose alpha the bool `mask`, which covers it at any size, can affect."""
    box = compute_mask_box(mask.view(np.uint8), 0)
    if box is None:
        return None
    scaled = np.multiply(box, np.tile(np.divide(image_size, get_image_size(mask)), 2))
    margin = CONFIG.max_outer_depth * max(1, cell_size)
    return compute_pixel_bounds(tuple(scaled + np.repeat([-margin, margin], 2)), image_size)


def _estimate_alpha(
    colors: np.ndarray, logits: np.ndarray, cell_size: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return alpha and the hardness of the outline, both (h, w) from 0 to 1."""
    mask = logits > 0
    if mask.all() or not mask.any():
        return mask.astype(np.float32), np.zeros_like(logits)
    distance = compute_signed_distance(mask)
    distance -= np.sign(distance) / 2
    target, weight, hardness = _sample_alpha(colors, distance, cell_size)
    is_mixed = np.abs(2 * target - 1) < 2 * CONFIG.pure_alpha - 1
    band = (
        dilate_mask((is_mixed | (np.abs(distance) < CONFIG.min_band_depth * cell_size)).view(np.uint8), 1) > 0
    )
    alpha = _solve_alpha(colors, band, np.where(band, target, target.round()), weight)
    sigma = CONFIG.outline_sigma * cell_size
    outline = 0.5 + (cv2.GaussianBlur(alpha, (0, 0), sigma) - 0.5) * max(1, CONFIG.outline_gain * sigma)
    hardness = (CONFIG.hardness_gain * hardness).clip(0, 1)
    alpha += hardness * (outline.clip(0, 1) - alpha)
    alpha = (0.5 + CONFIG.contrast_gain * (alpha - 0.5)).clip(0, 1)
    # Gaps between strands lead to the outside, unlike a backdrop-colored detail such as an eye's white.
    is_translucent = (alpha < CONFIG.pure_alpha).view(np.uint8)
    is_open = _select_connected(
        dilate_mask(is_translucent, round(CONFIG.max_strand_radius * cell_size)), ~mask
    )
    alpha[is_open == 0] = 1
    # Background specks of the foreground's color are not attached to the object.
    is_attached = _select_connected((alpha > CONFIG.min_connected_alpha).view(np.uint8), mask)
    return alpha * dilate_mask(is_attached, 2), hardness


def _select_connected(mask: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Return the components of the uint8 `mask` that contain any of the bool `seeds`, as 0 and 1."""
    count, components = cv2.connectedComponents(mask)
    is_selected = np.zeros(count, np.uint8)
    is_selected[components[seeds]] = 1
    is_selected[0] = 0
    return is_selected[components]


def _sample_alpha(
    colors: np.ndarray, distance: np.ndarray, cell_size: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Estimate alpha pixel by pixel. `distance` is the signed distance to the boundary in pixels.

    Returns:
        Alpha, its weight, and the hardness: near 1 where the background is rougher than the object, so that
        detail in the outline is the background's.
    """
    depth = distance / np.float32(cell_size)
    is_near = (depth < CONFIG.max_inner_depth) & (depth > -CONFIG.max_outer_depth)
    tiles = _Tiles(*np.nonzero(_split_tiles(is_near).any((1, 3, 4))))
    pixels, tile_depth = tiles.gather_pixels(colors), tiles.gather_pixels(depth)

    def match_colors(is_sample: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return _match_colors(colors, pixels, tiles, is_sample, cell_size)

    # Parts that are too thin to have an interior are sampled along their ridges.
    is_ridge = (distance > 1) & (distance >= dilate_mask(distance, int(cell_size)) - 0.5)
    background, clutter = match_colors(depth < -CONFIG.background_depth)
    # A coarse mask also covers the gaps between hairs. They have exactly the color of a plain backdrop,
    # which the object's interior lacks; a pale label that reaches the edge continues into the interior.
    interior, _ = match_colors((depth > CONFIG.interior_depth) | is_ridge)
    is_gap = _measure_distance(pixels, background) + clutter < CONFIG.gap_tolerance**2
    is_gap &= _measure_distance(pixels, interior) > CONFIG.min_gap_contrast**2
    is_gap &= (tile_depth < CONFIG.max_inner_depth) & tiles.gather_pixels(
        _find_strands(colors, depth, cell_size)
    )
    deep_gaps = tiles.scatter_pixels(is_gap & (tile_depth > CONFIG.foreground_depth), np.zeros_like(depth))
    near_gap = dilate_mask(deep_gaps.astype(np.uint8), round(CONFIG.gap_radius * cell_size)) > 0
    foreground, texture = match_colors(((depth > CONFIG.foreground_depth) | is_ridge) & ~near_gap)

    axis, offset = foreground - background, pixels - background
    separation = _dot_channels(axis, axis)
    mix = (_dot_channels(offset, axis) / (separation + _EPSILON)).clip(0, 1)
    noise = CONFIG.residual_weight * _measure_distance(offset, mix * axis) + CONFIG.clutter_weight * clutter
    ranges = np.where(tile_depth > 0, np.float32(CONFIG.inner_range), np.float32(CONFIG.outer_range))
    noise = (noise + CONFIG.min_separation**2) * np.where(
        tiles.gather_pixels(near_gap) & (tile_depth > 0), 1, np.square(1 + np.square(tile_depth / ranges))
    )
    confidence = separation / (separation + noise) * tiles.gather_pixels(is_near)
    confidence = np.maximum(confidence, is_gap)
    ramp_width = max(CONFIG.min_ramp_pixels, CONFIG.prior_width * cell_size)
    prior = (0.5 + tiles.gather_pixels(distance) / ramp_width).clip(0, 1)
    confidence = confidence * confidence * (3 - 2 * confidence)  # smoothstep
    weight = CONFIG.color_weight * confidence * (CONFIG.mixed_color_weight + np.square(2 * mix - 1))
    weight += CONFIG.prior_weight * (1 - confidence) * (CONFIG.min_prior_weight + np.square(tile_depth))
    target = tiles.scatter_pixels(confidence * mix + (1 - confidence) * prior, distance > 0)
    hardness = clutter / (clutter + CONFIG.texture_weight * texture + CONFIG.min_clutter**2)
    hardness = tiles.scatter_pixels(np.broadcast_to(hardness, mix.shape), np.zeros_like(target))
    return (
        target,
        tiles.scatter_pixels(weight, np.ones_like(target)),
        cv2.blur(hardness, (CONFIG.tile_size,) * 2),
    )


def _find_strands(colors: np.ndarray, depth: np.ndarray, cell_size: float) -> np.ndarray:
    """Return where many edges cross the outline, as hair does. The edges of a solid run along it."""
    (grad_x, normal_x), (grad_y, normal_y) = (
        [cv2.Sobel(values, -1, *order, ksize=1) for values in (colors, depth)] for order in ((1, 0), (0, 1))
    )
    low, high = CONFIG.strand_depth_range
    is_outline = (depth > low) & (depth < high)
    x, y = normal_x[is_outline, None], normal_y[is_outline, None]
    tangential = (grad_x[is_outline] * y - grad_y[is_outline] * x) / (np.hypot(x, y) + _EPSILON)
    votes = np.zeros_like(depth)
    votes[is_outline] = (
        np.linalg.norm(tangential, axis=1) > CONFIG.min_strand_contrast
    ) - CONFIG.min_strand_density
    window_size = round(2 * CONFIG.max_inner_depth * cell_size)
    return cv2.blur(votes, (window_size, window_size)) > _EPSILON


def _match_colors(
    colors: np.ndarray, pixels: np.ndarray, tiles: _Tiles, is_sample: np.ndarray, cell_size: float
) -> tuple[np.ndarray, np.ndarray]:
    """Match `pixels` (tiles, 3, P) to colors that are sampled around each tile, where `is_sample`.

    Returns:
        Each pixel's soft nearest neighbor (tiles, 3, P), and the samples' clutter (tiles, 1, 1): their median
        squared distance to an adjacent pixel.
    """
    if not is_sample.any():
        return pixels, np.zeros_like(pixels[:, :1, :1])
    _, nearest = cv2.distanceTransformWithLabels(
        (~is_sample).view(np.uint8), cv2.DIST_L1, 3, labelType=cv2.DIST_LABEL_PIXEL
    )
    steps = np.arange(CONFIG.sample_count) + 0.5
    radii = (CONFIG.sample_radius * cell_size + CONFIG.tile_size) * np.sqrt(steps / CONFIG.sample_count)
    spiral = radii * np.exp(1j * _GOLDEN_ANGLE * steps)
    rows, columns = (
        ((indices[:, None] + 0.5) * CONFIG.tile_size + offsets).clip(0, length - 1).astype(int)
        for indices, offsets, length in zip(tiles, (spiral.imag, spiral.real), is_sample.shape, strict=True)
    )
    indices = np.flatnonzero(is_sample)[nearest[rows, columns] - 1]
    samples, adjacent = (
        colors.reshape(-1, 3).take(indices + step, 0, mode="clip") for step in (0, is_sample.shape[1] + 1)
    )
    weights = (-2 * samples) @ pixels
    weights += np.square(samples).sum(2, keepdims=True) + CONFIG.noise**2
    weights += _dot_channels(pixels, pixels)
    np.reciprocal(np.square(weights, out=weights), out=weights)
    clutter = np.median(np.square(samples - adjacent).sum(2, keepdims=True), 1, keepdims=True)
    return samples.mT @ weights / weights.sum(1, keepdims=True), clutter


def _solve_alpha(colors: np.ndarray, band: np.ndarray, target: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Minimize, in `band`, the matting Laplacian's energy plus the weighted squared error to `target`."""
    from scipy import sparse  # the fast quality does not pay for this import
    from scipy.sparse.linalg import LinearOperator, cg

    is_window = dilate_mask(band.view(np.uint8), 1)
    is_window[[0, -1]] = is_window[:, [0, -1]] = 0
    offsets = (np.arange(-1, 2)[:, None] * band.shape[1] + np.arange(-1, 2)).ravel()
    indices = (np.flatnonzero(is_window) + offsets[:, None]).astype(np.int32)
    basis = _orthonormalize_windows(colors.reshape(-1, 3).T.take(indices, 1))
    # The Laplacian is diag(window_counts) - projection.T @ projection.
    projection = sparse.csr_array(
        (
            basis.mT.ravel(),
            np.tile(indices.T.ravel(), len(basis)),
            np.arange(0, basis.size + 1, len(offsets)),
        ),
        shape=(basis.size // len(offsets), band.size),
    )
    window_counts = cv2.boxFilter(
        is_window, cv2.CV_32F, (3, 3), normalize=False, borderType=cv2.BORDER_CONSTANT
    )
    unknown, alpha = np.flatnonzero(band), target.ravel().copy()
    residual = (projection.T @ (projection @ alpha) - window_counts.ravel() * alpha)[unknown]
    projection, diagonal = projection[:, unknown], (window_counts + weight).ravel()[unknown]
    operator = LinearOperator(
        (len(unknown),) * 2,
        lambda values: diagonal * values - projection.T @ (projection @ values),
        dtype=np.float32,
    )
    jacobi = diagonal - np.bincount(projection.indices, np.square(projection.data), len(unknown))
    preconditioner = sparse.diags_array(1 / jacobi.astype(np.float32))
    alpha[unknown] += cg(operator, residual, maxiter=CONFIG.iteration_count, M=preconditioner)[0]
    return alpha.reshape(band.shape)


def _orthonormalize_windows(windows: np.ndarray) -> np.ndarray:
    """Return a regularized basis (4, 9, N) of the affine functions of each window's colors (3, 9, N)."""
    pixel_count, window_count = windows.shape[1:]
    ridge = np.eye(3, dtype=np.float32)[..., None] * np.float32(
        np.sqrt(pixel_count * CONFIG.covariance_ridge)
    )
    vectors = np.concatenate([windows - windows.mean(1, keepdims=True), ridge.repeat(window_count, 2)], 1)
    for index, vector in enumerate(vectors):
        for previous in vectors[:index]:
            vector -= np.einsum("pn,pn->n", vector, previous) * previous
        vector /= np.sqrt(np.einsum("pn,pn->n", vector, vector))
    return np.concatenate([vectors[:, :pixel_count], np.full_like(windows[:1], pixel_count**-0.5)])


def _upsample_matte(
    image: np.ndarray, colors: np.ndarray, alpha: np.ndarray, hardness: np.ndarray
) -> np.ndarray:
    """Return RGBA of the size of the uint8 `image`, from maps at the working size."""
    size, zoom = get_image_size(image), image.shape[1] / alpha.shape[1]
    rgba = cv2.cvtColor(image, cv2.COLOR_RGB2RGBA)
    is_opaque, is_clear = (alpha == 1).view(np.uint8), (alpha == 0).view(np.uint8)
    cv2.insertChannel(
        cv2.resize(is_opaque * np.uint8(255), size, interpolation=cv2.INTER_NEAREST_EXACT), rgba, 3
    )
    is_opaque, is_clear = dilate_mask(is_opaque, -1), dilate_mask(is_clear, -1)
    band = np.flatnonzero(cv2.resize(1 - is_opaque - is_clear, size, interpolation=cv2.INTER_NEAREST_EXACT))
    # Mixed pixels count only where a part is too thin to have pure ones.
    maps = [
        inpaint_push_pull(
            colors, np.maximum(is_pure, np.square(np.square(side)) * np.float32(CONFIG.thin_weight))
        )
        for is_pure, side in ((is_opaque, alpha), (is_clear, 1 - alpha))
    ]
    maps = [cv2.merge([maps[0], hardness]), maps[1], cv2.merge([colors, alpha])]
    pixels = rgba.reshape(-1, 4)
    for start in range(0, len(band), _CHUNK_SIZE):
        indices = band[start : start + _CHUNK_SIZE]
        x, y = (
            ((coordinates + 0.5) * (small / full) - 0.5).astype(np.float32)[None]
            for coordinates, small, full in zip(
                np.divmod(indices, size[0])[::-1], alpha.shape[::-1], size, strict=True
            )
        )
        foreground, background, coarse = (
            cv2.transpose(cv2.remap(values, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)[0])
            for values in maps
        )
        foreground, softness = foreground[:3], 1 - foreground[3]
        observed, axis = cv2.transpose(pixels[indices])[:3] / np.float32(255), foreground - background
        separation = np.square(axis).sum(0) + CONFIG.detail_noise**2
        detail = softness * ((observed - coarse[:3]) * axis).sum(0) / separation
        # Where color cannot place the edge, interpolation alone would blur it by the zoom.
        gain = 1 + (1 - softness * (1 - CONFIG.detail_noise**2 / separation)) * min(
            zoom - 1, CONFIG.max_sharpening
        )
        fine = (
            0.5 + gain * (coarse[3] - 0.5) + detail * np.minimum(1, 8 * coarse[3] * (1 - coarse[3]))
        ).clip(0, 1)
        unmixed = foreground + fine * (observed - background - fine * axis)
        pixels[indices] = cv2.transpose(cv2.convertScaleAbs(np.vstack([unmixed.clip(0), fine]), alpha=255))
    return rgba


def _split_tiles(image: np.ndarray) -> np.ndarray:
    """Return a view (rows, tile_size, columns, tile_size, C) of the contiguous `image`."""
    side = CONFIG.tile_size
    return image.reshape(image.shape[0] // side, side, image.shape[1] // side, side, -1)


def _dot_channels(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("tcp,tcp->tp", first, second)[:, None]


def _measure_distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the squared distance (tiles, 1, P) between two colors (tiles, 3, P)."""
    difference = first - second
    return _dot_channels(difference, difference)
