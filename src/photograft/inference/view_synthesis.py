"""View synthesis: select the smallest rotation that suits the base, and render it at full resolution."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from photograft.arrays import to_scalar, xp
from photograft.config import ComposerSettings, TurntableStatistics
from photograft.image.color import flatten_alpha, premultiply_alpha, split_rows
from photograft.image.geometry import (
    compose_transforms,
    compute_mask_box,
    compute_transform_scale,
    invert_transform,
    make_horizontal_flip,
    make_translation,
    transform_box,
    transform_points,
)
from photograft.image.masks import dilate_mask, inpaint_push_pull, remove_small_regions
from photograft.image.turntable import make_relative_rotation, wrap_degrees
from photograft.inference.composer_protocol import RotatedItem
from photograft.inference.windows import crop_object_window
from photograft.models.tensor_ops import average_flipped, to_array, to_batch
from photograft.models.view_synthesis import (
    AZIMUTHS,
    VIEW_MARGIN,
    FlowOutput,
    ViewChange,
    ViewSynthesisNetwork,
    center_depth,
)


@dataclass(frozen=True)
class RotationConfig:
    degrees_per_nat: float = 25.0
    """The extra rotation that is accepted for a base azimuth that is e times as likely."""
    logit_tolerance: float = 1.0
    """Base azimuths within this many nats of the best tie, so that noise rotates nothing on a round base."""
    mirror_cost: float = 4.0
    """In degrees."""
    max_disoccluded_fraction: float = 0.18
    """Of the rotated mask. Above it, the rotation is reduced by `backoff_degrees` and tried again."""
    backoff_degrees: int = 10
    min_mask_probability: float = 0.06
    """Lower values are ignored in that test: summed over the window, they would outweigh a thin item."""
    mask_threshold: float = 0.4
    """Below 0.5, to preserve thin parts."""
    min_region_fraction: float = 0.02
    """A region of the mask is dropped if it is smaller than this fraction of the largest."""


CONFIG = RotationConfig()
_MIN_GRADIENT = 1e-6


class AzimuthEstimate(NamedTuple):
    azimuth: float
    """In degrees."""
    window: np.ndarray
    to_window: np.ndarray
    batch: Tensor
    """The window and its mirror image."""
    features: list[Tensor]


@torch.no_grad()
def rotate_item(
    network: ViewSynthesisNetwork,
    turntable: TurntableStatistics,
    settings: ComposerSettings,
    item: np.ndarray,
    base: np.ndarray | None,
    mirror: bool,
) -> RotatedItem:
    """Rotate `item` to the azimuth of `base`, both uint8 RGBA. With no `base`, only estimate its azimuth.

    The item is mirrored only if `mirror` permits it or the training items have symmetric texture.
    """
    resolution, device = settings.layer_size, network.azimuth_embedding.weight.device
    azimuth, window, to_window, batch, features = estimate_azimuth(network, turntable, resolution, item)
    if base is None:
        return RotatedItem(item, azimuth=azimuth)
    base_mask = crop_object_window(base, VIEW_MARGIN, resolution)[0][..., 3]
    base_logits, _ = network.base_classifier(to_batch([base_mask, base_mask[:, ::-1]], device))
    is_mirrored, target_delta = select_rotation(
        azimuth, _merge_azimuth_logits(base_logits, turntable), mirror or turntable.has_symmetric_texture
    )
    matrix = make_translation()
    if is_mirrored:
        matrix, item, azimuth = make_horizontal_flip(item.shape[1]), cv2.flip(item, 1), -azimuth % 360
        window = cv2.flip(window, 1)
        to_window = compose_transforms(matrix, to_window, make_horizontal_flip(resolution))
        batch, features = batch.flip(0), [level.flip(0) for level in features]
    if not target_delta:
        return RotatedItem(item, matrix, azimuth)

    depths = network.predict_depth(features, encode_azimuths([azimuth, -azimuth], device))
    depth = average_flipped(depths) if turntable.has_symmetric_shape else depths[:1]
    depth = center_depth(depth, batch[:1, 3:])
    # The network has seen its `is_mirrored` input set only if training mirrored the views.
    mirror_flag = is_mirrored and turntable.has_symmetric_shape
    for magnitude in np.arange(min(abs(target_delta), settings.most_turn), 0, -CONFIG.backoff_degrees):
        delta = float(np.sign(target_delta) * magnitude)
        view_change = make_view_change([delta], [mirror_flag], turntable.elevation, device)
        flow = network.predict_flow(batch[:1], depth, view_change)
        if not _has_excess_disocclusion(flow):
            pixels, to_rotated = apply_flow(item, window, to_window, flow)
            return RotatedItem(pixels, compose_transforms(matrix, to_rotated), (azimuth + delta) % 360, delta)
    return RotatedItem(item, matrix, azimuth)


def estimate_azimuth(
    network: ViewSynthesisNetwork, turntable: TurntableStatistics, resolution: int, item: np.ndarray
) -> AzimuthEstimate:
    """Classify the azimuth of the RGBA `item` in a square window of `resolution` pixels."""
    window, to_window = crop_object_window(item, VIEW_MARGIN, resolution)
    batch = to_batch([window, xp.flip(window, (1,))], network.azimuth_embedding.weight.device)
    logits, features = network.item_classifier(batch)
    azimuth = xp.take(xp.array(AZIMUTHS.tolist()), _merge_azimuth_logits(logits, turntable).argmax(), 0)
    return AzimuthEstimate(to_scalar(azimuth), window, to_window, batch, features)


def _merge_azimuth_logits(logits: Tensor, turntable: TurntableStatistics) -> np.ndarray:
    """Merge the `logits` (2, 36) of an image and its mirror image into (36,), if objects are symmetric."""
    if turntable.has_symmetric_shape:
        # Mirroring negates the azimuth: class i becomes class -i, which is a shift and a flip.
        logits = average_flipped(torch.cat([logits[:1], logits[1:].roll(-1, 1)]))
    return to_array(logits[0], np.float32)


def select_rotation(item_azimuth: float, base_logits: np.ndarray, can_mirror: bool) -> tuple[bool, float]:
    """Return whether to mirror, and the remaining azimuth delta in degrees.

    If `base_logits` (36,) has several modes, as for a symmetric base, the nearest one is selected.
    """
    start_azimuths = np.array([item_azimuth, -item_azimuth][: 1 + can_mirror])
    deltas = wrap_degrees(AZIMUTHS - start_azimuths[:, None])
    scores = np.minimum(base_logits, base_logits.max() - CONFIG.logit_tolerance)
    mirror_costs = CONFIG.mirror_cost * np.arange(len(start_azimuths))[:, None]
    costs = np.abs(deltas) + mirror_costs - CONFIG.degrees_per_nat * scores
    mirror_index, azimuth_index = np.unravel_index(costs.argmin(), costs.shape)
    return bool(mirror_index), float(deltas[mirror_index, azimuth_index])


def encode_azimuths(azimuths: Sequence[float], device: torch.device) -> Tensor:
    """Return the Fourier features (N, 4) of `azimuths`, in degrees, for `predict_depth`."""
    angles = torch.tensor(np.radians(azimuths)[:, None] * [1, 2], dtype=torch.float32)
    return torch.cat([angles.sin(), angles.cos()], 1).to(device)


def make_view_change(
    azimuth_deltas: Sequence[float], is_mirrored: Sequence[bool], elevation: float, device: torch.device
) -> ViewChange:
    """Return the batched input of `predict_flow`. All angles are in degrees."""
    rotations = np.stack([make_relative_rotation(delta, elevation) for delta in azimuth_deltas])
    return ViewChange._make(
        torch.tensor(values, dtype=torch.float32, device=device)
        for values in (rotations, np.radians(azimuth_deltas), is_mirrored)
    )


def _has_excess_disocclusion(flow: FlowOutput) -> bool:
    """Whether too much of the new view was not visible in the source view."""
    mask = torch.threshold(flow.mask_logits.sigmoid(), CONFIG.min_mask_probability, 0)
    return bool((mask - flow.coverage).clamp(min=0).sum() >= CONFIG.max_disoccluded_fraction * mask.sum())


def apply_flow(
    item: np.ndarray, window: np.ndarray, to_window: np.ndarray, flow: FlowOutput
) -> tuple[np.ndarray, np.ndarray]:
    """Upsample `flow`, a batch of one, and resample the full-resolution `item` with it.

    Args:
        item: uint8 RGBA (H, W, 4).
        window: The premultiplied, square network input that `flow` refers to.
        to_window: (2, 3), from the pixels of `item` to those of `window`.
        flow: The network's output for `window`.

    Returns:
        The whole window at the item's scale as uint8 RGBA, and the matrix from the item's pixels to it.
    """
    output_size = int(np.ceil(len(window) / compute_transform_scale(to_window)))
    output, to_item = np.zeros((output_size, output_size, 4), np.uint8), invert_transform(to_window)
    to_output = make_translation(*-np.rint(transform_points(to_item, (-0.5, -0.5)) + 0.5))
    window_to_output = compose_transforms(to_item, to_output)
    probabilities = flow.mask_logits[0, 0].sigmoid().cpu().numpy()
    regions = remove_small_regions(probabilities > CONFIG.mask_threshold, CONFIG.min_region_fraction)
    support = dilate_mask(regions.view(np.uint8), 1)
    if (box := compute_mask_box(support, threshold=0)) is None:
        return output, to_output

    grid = np.ascontiguousarray((flow.grid[0].permute(1, 2, 0).cpu().numpy() + 1) * len(window) / 2 - 0.5)
    border = cv2.BORDER_REPLICATE
    low_resolution_maps = (
        *cv2.split(transform_points(to_item, grid).astype(np.float32)),
        cv2.remap(extend_colors(window), grid, None, cv2.INTER_LINEAR, borderMode=border),
        flow.gain[0, 0].cpu().numpy(),
    )
    level_set, item = probabilities * support - np.float32(CONFIG.mask_threshold), premultiply_alpha(item)
    x0, y0, x1, y1 = np.rint(transform_box(window_to_output, box)).clip(0, output_size).astype(int).tolist()
    region = output[y0:y1, x0:x1]
    for rows in split_rows(y1 - y0, x1 - x0) if region.size else ():
        # One extra row on each side, for the gradient of the level set.
        matrix = compose_transforms(window_to_output, make_translation(-x0, 1 - y0 - rows.start))
        size = x1 - x0, rows.stop - rows.start + 2
        map_x, map_y, fill_colors, gain = (
            cv2.warpAffine(values, matrix, size, borderMode=border) for values in low_resolution_maps
        )
        layer = cv2.remap(item, map_x, map_y, cv2.INTER_LINEAR)
        colors = flatten_alpha(cv2.cvtColor(layer, cv2.COLOR_mRGBA2RGBA), fill_colors)
        colors = cv2.multiply(colors, cv2.cvtColor(gain, cv2.COLOR_GRAY2RGB), dtype=cv2.CV_8U)
        upsampled = cv2.warpAffine(level_set, matrix, size, flags=cv2.INTER_CUBIC, borderMode=border)
        region[rows] = cv2.merge([colors, _rasterize_level_set(upsampled)])[1:-1]
    return output, to_output


def _rasterize_level_set(level_set: np.ndarray) -> np.ndarray:
    """Return uint8 alpha with a one-pixel edge at the zero crossing, so that uncertainty is not blur."""
    gradient = cv2.magnitude(*(cv2.Sobel(level_set, -1, *order, scale=1 / 8) for order in ((1, 0), (0, 1))))
    return (255 / 2 + 255 * level_set / (gradient + _MIN_GRADIENT)).clip(0, 255).astype(np.uint8)


def extend_colors(window: np.ndarray) -> np.ndarray:
    """Return the RGB of the premultiplied `window`, extrapolated so that a flow always samples a color."""
    straight = cv2.cvtColor(window, cv2.COLOR_mRGBA2RGBA).astype(np.float32)
    return cv2.convertScaleAbs(inpaint_push_pull(straight[..., :3], (straight[..., 3] / 255) ** 2))
