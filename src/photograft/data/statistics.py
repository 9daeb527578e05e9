"""Computes the `DatasetStatistics` that a composer stores with its weights."""

from dataclasses import dataclass

import numpy as np

from photograft.config import DatasetStatistics, TurntableStatistics
from photograft.data.examples import Example, Instance, TrainingSet
from photograft.image.geometry import compute_transform_angle
from photograft.image.masks import BASE_LABEL, dilate_mask
from photograft.image.pose import ItemGeometry


@dataclass(frozen=True)
class _StatisticsConfig:
    rotation_quantile: float = 0.8
    max_upright_angle: float = 0.07
    """In radians. Items count as rotated if `rotation_quantile` of their absolute angles exceeds it."""
    extent_quantile: float = 0.98
    extent_margin: float = 1.25
    """Factor on the side of the square that contains `extent_quantile` of the items' positions."""
    occluded_area_fraction: float = 0.05
    """An item counts as occluded if the base covers more than this fraction of it."""
    occluded_instance_fraction: float = 0.05
    """The dataset has occlusion if more than this fraction of its amodal items are occluded."""
    boundary_radius: int = 2
    """Pixels of the item's boundary that are ignored, since misalignment would look like occlusion."""


_CONFIG = _StatisticsConfig()


def compute_dataset_statistics(
    data: TrainingSet, has_shadow: bool, turntable: TurntableStatistics | None
) -> DatasetStatistics:
    """Measure the size, shape, rotation and occlusion of the items in `data`."""
    pairs = [(example, instance) for example in data.examples for instance in example.instances]
    items = [instance.item for _, instance in pairs]
    angles = [abs(compute_transform_angle(item.matrix)) for item in items]
    has_rotation = bool(np.quantile(angles, _CONFIG.rotation_quantile) > _CONFIG.max_upright_angle)
    geometries = [ItemGeometry.from_rgba(item.pixels, has_rotation) for item in items]
    poses = np.array(
        [geometry.to_pose(item.matrix) for geometry, item in zip(geometries, items, strict=True)]
    )

    if data.base_kind.contains_item:
        extent, view_sides = 1.0, np.sqrt([example.labels.size for example, _ in pairs])
    else:
        boxes = np.array([data.get_base_layer(example).box for example, _ in pairs])
        base_lengths = (boxes[:, 2:] - boxes[:, :2]).max(1)
        distances = np.abs(poses[:, :2] - (boxes[:, :2] + boxes[:, 2:]) / 2).max(1) / base_lengths
        extent = _CONFIG.extent_margin * max(1, 2 * float(np.quantile(distances, _CONFIG.extent_quantile)))
        view_sides = extent * base_lengths

    is_occluded = [
        _compute_occluded_fraction(example, instance) > _CONFIG.occluded_area_fraction
        for example, instance in pairs
        if instance.is_amodal
    ]
    has_occlusion = (
        bool(np.mean(is_occluded) > _CONFIG.occluded_instance_fraction)
        if is_occluded
        else data.base_kind.occludes_item
    )
    azimuth_count = sum(example.azimuth is not None for example in data.examples)
    return DatasetStatistics(
        base_is_object=data.base_is_object,
        placement_extent=extent,
        has_rotation=has_rotation,
        typical_size=np.median(np.exp(poses[:, 2]) / view_sides),
        typical_log_aspect_ratio=np.median([geometry.log_aspect_ratio for geometry in geometries]),
        has_only_erased_bases=data.has_occluded_bases and not data.available_bases,
        has_occlusion=has_occlusion,
        has_shadow=has_shadow,
        turntable=turntable,
        is_azimuth_conditioned=2 * azimuth_count > len(data.examples),
    )


def _compute_occluded_fraction(example: Example, instance: Instance) -> float:
    amodal = (instance.item.render_alpha(example.labels) > 127).view(np.uint8)
    occluded = dilate_mask(amodal, -_CONFIG.boundary_radius).view(bool) & (example.labels == BASE_LABEL)
    return occluded.sum() / max(amodal.sum(), 1)
