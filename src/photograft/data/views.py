"""Turntable views: loading the images in `views/`, and sampling view-synthesis examples from them."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from photograft.config import TurntableStatistics
from photograft.data.index import DatasetIndex, ViewFiles, ViewIndex
from photograft.data.labeling import ExampleLabeler
from photograft.data.loading import BudgetedLoader
from photograft.errors import DataError, PictureError
from photograft.image.geometry import compose_transforms, invert_transform, transform_points
from photograft.image.masks import BASE_LABEL, ITEM_LABEL
from photograft.image.resample import limit_longest_side
from photograft.image.turntable import (
    VisualHull,
    estimate_elevation,
    extract_silhouettes,
    has_symmetric_shape,
    has_symmetric_texture,
    make_view_rotation,
    wrap_degrees,
)
from photograft.inference.windows import fit_square_window, warp_to_window
from photograft.models.view_synthesis import VIEW_MARGIN
from photograft.structures import Layer


@dataclass(frozen=True)
class ViewDataConfig:
    max_item_count: int = 200
    max_base_view_count: int = 2000
    calibration_item_count: int = 3
    """The number of items from which the elevation and shape symmetry are estimated."""
    base_budget_fraction: float = 0.05
    item_budget_fraction: float = 0.12
    storage_scale: float = 4 / 3
    """Resolution of the views in memory, relative to the network's."""
    min_hull_coverage: float = 0.75
    log_scale_sigma: float = 0.035
    shift_divisor: int = 60
    """The standard deviation of a window's shift is the resolution divided by this."""


CONFIG = ViewDataConfig()


@dataclass(frozen=True)
class ItemViews:
    images: dict[float, np.ndarray]
    """uint8 RGBA by azimuth."""
    hull: VisualHull


@dataclass(frozen=True)
class ViewSet:
    turntable: TurntableStatistics
    items: list[ItemViews]
    bases: list[tuple[float, np.ndarray]]
    """Pairs of azimuth and uint8 RGBA."""


class ViewPair(NamedTuple):
    source: np.ndarray
    """Premultiplied uint8 RGBA (H, W, 4), like `target`."""
    target: np.ndarray
    depth: np.ndarray
    """(H, W) of `source`, in window sides, with zero mean. NaN where it is unknown."""
    azimuth: float
    azimuth_delta: float
    is_mirrored: bool


def load_views(
    loader: BudgetedLoader, index: DatasetIndex, views: ViewIndex, labeler: ExampleLabeler, resolution: int
) -> ViewSet:
    """Load the views that the budget allows, estimate the camera's elevation and carve each item's hull."""
    stored_resolution = round(CONFIG.storage_scale * resolution)

    def read_base(view: tuple[float, Path]) -> tuple[float, np.ndarray]:
        azimuth, path = view
        return azimuth, limit_longest_side(labeler.read_object(path, BASE_LABEL), stored_resolution)

    def read_item(files: ViewFiles) -> tuple[dict[float, np.ndarray], bool]:
        """Return the downscaled views, and whether the texture is symmetric before downscaling blurs it."""
        originals = {azimuth: labeler.read_object(path, ITEM_LABEL) for azimuth, path in files.items()}
        images = {azimuth: limit_longest_side(view, stored_resolution) for azimuth, view in originals.items()}
        if len({image.shape for image in images.values()}) > 1:
            raise PictureError(
                f"The views in {min(files.values()).parent} differ in shape; crop them all to the same size."
            )
        has_uniform_shape = len({image.shape for image in originals.values()}) == 1
        return images, has_uniform_shape and has_symmetric_texture(originals)

    def load_item(files: ViewFiles) -> tuple[ItemViews, bool]:
        images, is_texture_symmetric = read_item(files)
        hull = VisualHull.from_silhouettes(extract_silhouettes(images), elevation)
        return ItemViews(images, hull), is_texture_symmetric

    base_files = [view for files in views.bases.values() for view in files.items()]
    base_files += [
        (azimuth, path)
        for stem, path in index.bases.items()
        if stem in views.azimuths and (azimuth := views.azimuths[stem].base) is not None
    ]
    # The subsets' names are stored in checkpoints.
    bases = loader.load_subset(
        "views of bases", read_base, base_files, CONFIG.max_base_view_count, CONFIG.base_budget_fraction
    )
    item_files = [*views.items.values()]
    calibration_items = loader.load_subset(
        "first views", read_item, item_files, CONFIG.calibration_item_count, 1
    )
    silhouettes = [extract_silhouettes(images) for images, _ in calibration_items]
    elevation, coverage = estimate_elevation(silhouettes) if silhouettes and bases else (0, 0)
    if coverage < CONFIG.min_hull_coverage:
        raise DataError(
            "The images in views/ do not show objects that rotate counterclockwise under a fixed camera "
            f"(visual hull coverage {coverage:.2f}, minimum {CONFIG.min_hull_coverage}); "
            "check their names and framing, or remove views/."
        )
    items = loader.load_subset(
        "views of items", load_item, item_files, CONFIG.max_item_count, CONFIG.item_budget_fraction
    )
    turntable = TurntableStatistics(
        elevation=elevation,
        has_symmetric_shape=has_symmetric_shape(silhouettes),
        has_symmetric_texture=all(is_texture_symmetric for _, is_texture_symmetric in items),
    )
    return ViewSet(turntable, [item for item, _ in items], bases)


def sample_view_pair(
    rng: np.random.Generator, views: ViewSet, resolution: int, max_azimuth_delta: float
) -> ViewPair:
    """Sample two views of one item, at most `max_azimuth_delta` degrees apart if such views exist."""
    item = views.items[rng.integers(len(views.items))]
    azimuths, hull = np.array([*item.images]), item.hull
    source_azimuth = rng.choice(azimuths)
    is_mirrored = views.turntable.has_symmetric_shape and rng.random() < 0.5
    source_layer = Layer(item.images[source_azimuth])
    matrix = _sample_window(rng, source_layer, resolution, is_mirrored)
    depth = hull.render_depth(source_azimuth, matrix, (resolution, resolution))
    source = warp_to_window(source_layer, matrix, resolution)
    is_known = np.isfinite(depth) & (source[..., 3] > 127)
    mean_depth = depth[is_known].mean() if is_known.any() else 0

    azimuth = -source_azimuth if is_mirrored else source_azimuth
    deltas = wrap_degrees(azimuths - azimuth)
    target_index = rng.choice(np.flatnonzero(np.abs(deltas) <= max(max_azimuth_delta, np.abs(deltas).min())))
    target_azimuth = azimuths[target_index]

    # Frame the target so that the pivot, which is the window's center at the mean depth, does not move.
    center = np.full(2, (resolution - 1) / 2)
    source_pivot = [*(transform_points(invert_transform(matrix), center) - hull.origin), mean_depth]
    reflection = [-1 if is_mirrored else 1, 1, 1]
    object_pivot = source_pivot @ make_view_rotation(source_azimuth, hull.elevation) * reflection
    target_pivot = make_view_rotation(target_azimuth, hull.elevation) @ object_pivot
    linear = np.abs(matrix[:, :2])
    target_matrix = np.column_stack([linear, center - linear @ (target_pivot[:2] + hull.origin)])
    target = warp_to_window(Layer(item.images[target_azimuth]), target_matrix, resolution)
    depth = np.where(is_known, (depth - mean_depth) * linear[0, 0] / resolution, np.nan).astype(np.float32)
    return ViewPair(source, target, depth, azimuth, deltas[target_index], is_mirrored)


def sample_base_mask(rng: np.random.Generator, views: ViewSet, resolution: int) -> tuple[np.ndarray, float]:
    """Return the uint8 mask (H, W) of a random base view, and its azimuth."""
    azimuth, image = views.bases[rng.integers(len(views.bases))]
    base, is_mirrored = Layer(image), views.turntable.has_symmetric_shape and rng.random() < 0.5
    mask = warp_to_window(base, _sample_window(rng, base, resolution, is_mirrored), resolution)[..., 3]
    return mask, -azimuth if is_mirrored else azimuth


def _sample_window(rng: np.random.Generator, layer: Layer, resolution: int, is_mirrored: bool) -> np.ndarray:
    """Return a jittered window on `layer`. Each axis is scaled separately, since objects are few."""
    center = np.full(2, (resolution - 1) / 2)
    linear = np.diag(np.exp(rng.normal(0, CONFIG.log_scale_sigma, 2)) * [-1 if is_mirrored else 1, 1])
    shift = rng.normal(0, resolution / CONFIG.shift_divisor, 2)
    jitter = np.column_stack([linear, center + shift - linear @ center])
    return compose_transforms(fit_square_window(layer.box, VIEW_MARGIN, resolution), jitter)
