"""Augmented training views for the placement network."""

from dataclasses import dataclass

import cv2
import numpy as np

from photograft.base_kind import SCENE_BASE
from photograft.config import ComposerSettings, DatasetStatistics
from photograft.data.examples import Example, Instance, TrainingSet
from photograft.image.geometry import (
    FloatBox,
    Size,
    compose_transforms,
    compute_box_center,
    compute_transform_scale,
    get_image_size,
    make_resize_transform,
    make_similarity,
    make_translation,
    transform_points,
)
from photograft.image.pose import ItemGeometry, transform_poses
from photograft.image.resample import warp_image
from photograft.inference.placement_views import compute_view_transform, erase_region, render_base_view
from photograft.models.placement import STRIDE
from photograft.structures import Layer


@dataclass(frozen=True)
class PlacementSamplerConfig:
    max_angle_std: float = 0.3
    shift_fraction: float = 1 / 16
    """The shift augmentation, as a fraction of the view's size, beyond the range of a zoomed scene."""
    mirror_probability: float = 0.5
    cell_mask_threshold: int = 32

    negative_crop_range: tuple[float, float] = (0.15, 0.35)
    """Bounds of a negative crop's side, as fractions of the image's shorter side."""
    negative_candidate_count: int = 6
    negative_distance_quantile: float = 0.05
    """The crop is chosen to maximize this quantile of its distances to the items' positions."""
    noise_probability: float = 0.2
    noise_std: float = 25
    max_noise_resolution: int = 8

    max_distractor_area: float = 0.2
    """As a fraction of the view. More would erase the context that the network needs."""
    same_row_probability: float = 0.4
    distractor_log_size_std: float = 0.15


CONFIG = PlacementSamplerConfig()


@dataclass(frozen=True)
class LabeledInstance:
    """An item with its ground-truth `pose` (4,) in the composite's pixels."""

    example: Example
    instance: Instance
    geometry: ItemGeometry
    pose: np.ndarray


@dataclass(frozen=True)
class PlacementSample:
    view: np.ndarray
    """(H, W, 4) uint8, from `render_base_view`."""
    geometry: ItemGeometry
    is_mirrored: bool
    ignore_mask: np.ndarray
    """(cells,) bool: the cells that are neither positive nor negative."""
    pose: np.ndarray | None = None
    """The target (4,) in the view's pixels, if there is one."""


class PlacementSampler:
    """Samples labeled, unlabeled and negative views from a training set."""

    def __init__(self, data: TrainingSet, statistics: DatasetStatistics, settings: ComposerSettings) -> None:
        self._data, self._statistics, self._settings = data, statistics, settings
        self._base_kind, has_rotation = statistics.base_kind, statistics.has_rotation
        self.instances: list[LabeledInstance] = []
        for example in data.examples:
            for instance in example.instances:
                geometry = ItemGeometry.from_rgba(instance.item.pixels, has_rotation, example.azimuth)
                pose = geometry.to_pose(instance.item.matrix)
                self.instances.append(LabeledInstance(example, instance, geometry, pose))
        angles = [labeled.pose[3] for labeled in self.instances]
        self._angle_std = min(CONFIG.max_angle_std, float(np.std(angles))) * has_rotation
        self._relative_positions = np.array(
            [labeled.pose[:2] / get_image_size(labeled.example.labels) for labeled in self.instances]
        )
        self.unlabeled_bases = data.available_bases if data.has_occluded_bases else []

    def compute_view_size(self, labeled: LabeledInstance) -> Size:
        box = self._data.get_base_layer(labeled.example).box
        return compute_view_transform(box, self._statistics, self._settings.size)[1]

    def sample_labeled(
        self, rng: np.random.Generator, labeled: LabeledInstance, size: Size
    ) -> PlacementSample:
        """Return a view of the base without the item, erased if need be, and the item's pose."""
        example, base = labeled.example, self._data.get_base_layer(labeled.example)
        matrix = self._sample_transform(rng, base.box, size, anchor=labeled.pose[:2])
        view = render_base_view(base.pixels, compose_transforms(base.matrix, matrix), size, self._base_kind)
        pose, ignore_mask = transform_poses(labeled.pose, matrix), example.ignore_mask
        if example.base is None:
            for erased_pose in [*self.sample_distractors(rng, pose, size), pose]:
                erase_region(view, labeled.geometry, erased_pose, self._statistics.has_rotation, rng)
        elif len(example.instances) > 1:  # the other items' poses are valid too
            ignore_mask = example.get_occupied_mask() & ~labeled.instance.visible.render_alpha(example.labels)
        cell_mask = _warp_to_cells(ignore_mask, matrix, size)
        return PlacementSample(view, labeled.geometry, _is_mirrored(matrix), cell_mask, pose)

    def sample_unlabeled(
        self,
        rng: np.random.Generator,
        index: int,
        geometry: ItemGeometry,
        size: Size,
        pose: np.ndarray | None = None,
    ) -> tuple[PlacementSample, np.ndarray]:
        """Return a view of `unlabeled_bases[index]`, and the matrix (2, 3) into that view.

        Without a pseudo-label `pose`, occupied cells are ignored; with one, they are negatives. The
        augmentation equals that of labeled views, or the network's size prior would bias the pseudo-labels.
        """
        image, occupied_mask = self.unlabeled_bases[index]
        box = Layer(image).box
        matrix = self._sample_transform(rng, box, size, compute_box_center(box) if pose is None else pose[:2])
        if pose is not None:
            pose, occupied_mask = transform_poses(pose, matrix), None
        view = render_base_view(image, matrix, size, self._base_kind)
        cell_mask = _warp_to_cells(occupied_mask, matrix, size)
        return PlacementSample(view, geometry, _is_mirrored(matrix), cell_mask, pose), matrix

    def sample_negative(
        self, rng: np.random.Generator, labeled: LabeledInstance, size: Size
    ) -> PlacementSample:
        """Return a view with no valid placement: a crop far from the items' positions, or smooth noise."""
        example, (x0, y0, x1, y1) = labeled.example, labeled.instance.item.box
        image_size = np.array(get_image_size(example.labels))
        extent = image_size.min() * rng.uniform(*CONFIG.negative_crop_range) * np.divide(size, max(size))
        centers = rng.uniform(extent / 2, image_size - extent / 2, (CONFIG.negative_candidate_count, 2))
        centers = centers[((centers + extent / 2 < (x0, y0)) | (centers - extent / 2 > (x1, y1))).any(1)]
        has_crop = self._base_kind.has_negative_crops and len(centers) > 0
        if not has_crop or rng.random() < CONFIG.noise_probability:
            image, matrix = _sample_smooth_noise(rng, size), make_translation()
        else:
            distances = np.linalg.norm(centers[:, None] / image_size - self._relative_positions, axis=2)
            center = centers[np.quantile(distances, CONFIG.negative_distance_quantile, axis=1).argmax()]
            image, matrix = (
                example.composite,
                make_similarity(center, np.divide(size, 2), size[0] / extent[0]),
            )
        view = render_base_view(image, matrix, size, SCENE_BASE)
        is_mirrored = rng.random() < CONFIG.mirror_probability
        return PlacementSample(view, labeled.geometry, is_mirrored, _warp_to_cells(None, matrix, size))

    def sample_distractors(self, rng: np.random.Generator, pose: np.ndarray, size: Size) -> list[np.ndarray]:
        """Return negative poses. Some share the row of `pose`, so that y alone cannot identify it."""
        max_count = int(CONFIG.max_distractor_area * size[0] * size[1] / np.exp(2 * pose[2]))
        distractors = []
        for _ in range(min(self._settings.decoys, max(1, max_count))):
            x, y = rng.uniform(0, size)
            y = pose[1] if rng.random() < CONFIG.same_row_probability else y
            log_size = pose[2] + rng.normal(0, CONFIG.distractor_log_size_std)
            distractors.append(np.array([x, y, log_size, pose[3] + rng.normal(0, self._angle_std)]))
        return distractors

    def _sample_transform(
        self, rng: np.random.Generator, box: FloatBox, size: Size, anchor: np.ndarray
    ) -> np.ndarray:
        """Add random zoom, shift, rotation and mirroring to the view transform, keeping `anchor` in view."""
        view_matrix, _ = compute_view_transform(box, self._statistics, self._settings.size)
        zoom = np.exp(rng.uniform(*np.log(self._base_kind.placement_zoom_range)))
        scale = compute_transform_scale(view_matrix) * zoom
        overflow = np.subtract(box[2:], box[:2]) * scale - size if self._base_kind.contains_item else 0
        max_shift = np.maximum(overflow, 0) / 2 + np.multiply(size, CONFIG.shift_fraction)
        center = np.divide(size, 2) + rng.uniform(-max_shift, max_shift)
        angle, is_mirrored = rng.normal(0, self._angle_std), rng.random() < CONFIG.mirror_probability
        matrix = make_similarity(compute_box_center(box), center, scale, angle, is_mirrored)
        point = transform_points(matrix, anchor)
        matrix[:, 2] += point.clip(STRIDE, np.subtract(size, STRIDE)) - point
        return matrix


def _sample_smooth_noise(rng: np.random.Generator, size: Size) -> np.ndarray:
    color = rng.integers(256, size=3)
    noise = rng.normal(0, CONFIG.noise_std, (*rng.integers(1, CONFIG.max_noise_resolution + 1, 2), 3))
    return cv2.resize((color + noise).clip(0, 255).astype(np.uint8), size, interpolation=cv2.INTER_CUBIC)


def _is_mirrored(matrix: np.ndarray) -> bool:
    return bool(np.linalg.det(matrix[:, :2]) < 0)


def _warp_to_cells(mask: np.ndarray | None, matrix: np.ndarray, size: Size) -> np.ndarray:
    """Return the uint8 `mask` as (cells,) bool of the view that `matrix` maps into. None is all false."""
    grid_size = size[0] // STRIDE, size[1] // STRIDE
    if mask is None:
        return np.zeros(grid_size[0] * grid_size[1], bool)
    to_grid = compose_transforms(matrix, make_resize_transform(size, grid_size))
    return warp_image(mask, to_grid, grid_size).ravel() > CONFIG.cell_mask_threshold
