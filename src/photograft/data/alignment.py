"""Similarity alignment of reference images to composites, shape retrieval, and item rotation estimation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from photograft.base_kind import BaseKind
from photograft.data.examples import Example, Instance
from photograft.image.color import premultiply_alpha
from photograft.image.geometry import (
    FloatBox,
    compose_transforms,
    compute_box_center,
    compute_opaque_box,
    compute_transform_angle,
    compute_transform_scale,
    get_image_size,
    invert_transform,
    make_box_transform,
    make_resize_transform,
    make_similarity,
    make_translation,
    transform_points,
)
from photograft.image.resample import resize_channels, warp_image, warp_rgba
from photograft.structures import Layer

_EPSILON = 1e-6


@dataclass(frozen=True)
class _AlignmentConfig:
    coarse_level: tuple[int, int] = (24, 8)
    """Window resolution and number of Gauss-Newton steps."""
    fine_level: tuple[int, int] = (64, 6)
    window_margin: float = 1.5
    """Side of the window, relative to the longer side of the visible box."""
    occluded_window_margin: float = 2.0
    downward_extensions: tuple[float, ...] = (0.3, 0.7)
    """Hypotheses for how far an occluded object continues, relative to its visible height."""
    upward_extension: float = 0.3
    damping: float = 0.02
    max_step: float = 2
    """Bound on each parameter's update, in pixels of the window."""
    variance_floor: float = 0.1
    """Added to the second moments, so that a single pixel has a radius."""
    descriptor_resolution: int = 20
    """Side of the mask thumbnail by which shapes are retrieved."""
    max_rotated_error_ratio: float = 0.75
    """Items count as rotated if allowing rotation leaves at most this fraction of 1 - IoU."""
    instances_per_reference: int = 12
    """Without reference images, one in this many cropped items serves as one."""
    rotation_sample_count: int = 40


_CONFIG = _AlignmentConfig()


@dataclass(frozen=True)
class Alignment:
    """A reference image with its estimated transform into the composite."""

    layer: Layer
    iou: float
    """With the visible part, excluding the occluder's region."""
    cost: float
    """Sum of squared residuals, divided by the visible area."""


class AlignmentTarget:
    """The `visible` part of an object. `occluder_mask`, uint8 in the composite's frame, may hide the rest."""

    def __init__(self, visible: Layer, occluder_mask: np.ndarray | None = None) -> None:
        self.visible, self.occluder_mask = visible, occluder_mask
        self._windows = {
            resolution: self._crop_window(resolution)
            for resolution, _ in (_CONFIG.coarse_level, _CONFIG.fine_level)
        }

    def align_reference(
        self, reference: np.ndarray, use_color: bool, allow_rotation: bool = True
    ) -> Alignment:
        """Align RGBA `reference`, coarse to fine. Set `use_color` only if it shows the same object."""
        source = premultiply_alpha(reference)
        candidates = [
            self._refine_transform(source, initial_matrix, _CONFIG.coarse_level, use_color, allow_rotation)
            for initial_matrix in self._propose_transforms(reference, use_color, allow_rotation)
        ]
        matrix, _, _ = min(candidates, key=lambda candidate: candidate[2])
        matrix, iou, cost = self._refine_transform(
            source, matrix, _CONFIG.fine_level, use_color, allow_rotation
        )
        return Alignment(Layer(reference, matrix), iou, cost)

    def propose_amodal_boxes(self) -> list[FloatBox]:
        """Return the visible box and, if there is an occluder, boxes that continue behind it."""
        x0, y0, x1, y1 = box = self.visible.box
        if self.occluder_mask is None:
            return [box]
        extended = [(x0, y0, x1, y1 + fraction * (y1 - y0)) for fraction in _CONFIG.downward_extensions]
        return [box, *extended, (x0, y0 - _CONFIG.upward_extension * (y1 - y0), x1, y1)]

    def _propose_transforms(
        self, reference: np.ndarray, use_color: bool, allow_rotation: bool
    ) -> list[np.ndarray]:
        """Return initial 2 x 3 matrices, from matching boxes and from matching moments."""
        reference_box = compute_opaque_box(reference) or (0, 0, 1, 1)
        matrices = []
        for box in self.propose_amodal_boxes():
            scale = compute_transform_scale(make_box_transform(reference_box, box))
            matrices.append(
                make_similarity(compute_box_center(reference_box), compute_box_center(box), scale)
            )
        if allow_rotation:
            center, radius, axis_angle = compute_alpha_moments(reference)
            target_center, target_radius, target_axis_angle = compute_alpha_moments(self.visible.pixels)
            target_center = transform_points(self.visible.matrix, target_center)
            angle = (target_axis_angle - axis_angle + np.pi / 2) % np.pi - np.pi / 2
            for offset in np.arange(4 if use_color else 1) * np.pi / 2:
                matrices.append(
                    make_similarity(center, target_center, target_radius / radius, angle + offset)
                )
        return matrices

    def _crop_window(self, resolution: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the matrix into the window, and in it the premultiplied RGBA and 1 - occluder, in [0, 1]."""
        x0, y0, x1, y1 = box = self.visible.box
        margin = _CONFIG.window_margin if self.occluder_mask is None else _CONFIG.occluded_window_margin
        scale, size = resolution / (max(x1 - x0, y1 - y0) * margin), (resolution, resolution)
        to_window = make_similarity(compute_box_center(box), np.full(2, (resolution - 1) / 2), scale)
        visible = warp_image(
            premultiply_alpha(self.visible.pixels), compose_transforms(self.visible.matrix, to_window), size
        )
        occluder = (
            np.zeros(size) if self.occluder_mask is None else warp_image(self.occluder_mask, to_window, size)
        )
        return to_window, visible / np.float32(255), (1 - occluder / 255).astype(np.float32)

    def _refine_transform(
        self,
        source: np.ndarray,
        matrix: np.ndarray,
        level: tuple[int, int],
        use_color: bool,
        allow_rotation: bool,
    ) -> tuple[np.ndarray, float, float]:
        """Run damped Gauss-Newton on translation, log scale and angle. Return the matrix, IoU and cost."""
        resolution, step_count = level
        to_window, visible, unoccluded = self._windows[resolution]
        # Downscale once, so that each step warps a small image.
        scale = compute_transform_scale(compose_transforms(matrix, to_window))
        width, height = np.ceil(np.multiply(get_image_size(source), min(1, scale))).astype(int).tolist()
        template = resize_channels(source, (width, height)) / np.float32(255)
        to_source = make_resize_transform((width, height), get_image_size(source))
        current = compose_transforms(to_source, matrix, to_window)
        center = np.full(2, (resolution - 1) / 2)
        y, x = (np.indices((resolution, resolution), np.float32) - (resolution - 1) / 2)[..., None]
        weights = unoccluded[..., None]
        if use_color:
            weights = np.dstack([visible[..., 3]] * 3 + [unoccluded])
        else:
            template, visible = template[..., 3].copy(), visible[..., 3:]
        target = visible * np.dstack([visible[..., -1]] * (visible.shape[2] - 1) + [np.ones_like(unoccluded)])
        for step in range(step_count + 1):
            warped = cv2.warpAffine(template, current, (resolution, resolution)).reshape(visible.shape)
            residual = (warped * weights - target).ravel()
            if step == step_count:
                break
            grad_x, grad_y = (
                cv2.Sobel(warped, -1, *order, scale=1 / 8).reshape(visible.shape) * weights
                for order in ((1, 0), (0, 1))
            )
            grad_scale = (grad_x * x + grad_y * y) / resolution
            grad_angle = allow_rotation * (grad_y * x - grad_x * y) / resolution
            jacobian = np.stack((grad_x, grad_y, grad_scale, grad_angle)).reshape(4, -1)
            hessian = jacobian @ jacobian.T + _CONFIG.damping * np.eye(4)
            delta = np.linalg.solve(hessian, jacobian @ residual).clip(-_CONFIG.max_step, _CONFIG.max_step)
            update = make_similarity(
                center, center + delta[:2], np.exp(delta[2] / resolution), delta[3] / resolution
            )
            current = compose_transforms(current, update)
        alpha, target_alpha = warped[..., -1] * unoccluded, visible[..., -1]
        iou = np.minimum(alpha, target_alpha).sum() / max(np.maximum(alpha, target_alpha).sum(), _EPSILON)
        refined = compose_transforms(invert_transform(to_source), current, invert_transform(to_window))
        return refined, float(iou), float(residual @ residual / max(target_alpha.sum(), _EPSILON))


class ShapeRetriever:
    """Finds the RGBA reference image whose shape best matches a target."""

    def __init__(self, references: Sequence[np.ndarray]) -> None:
        self._references = references
        boxes = [compute_opaque_box(reference) or (0, 0, 1, 1) for reference in references]
        self._log_aspect_ratios = np.array([_compute_log_aspect_ratio(box) for box in boxes])
        self._descriptors = np.stack(
            [
                _compute_shape_descriptor(reference[..., 3], make_translation(), box)
                for reference, box in zip(references, boxes, strict=True)
            ]
        )

    def find_best_alignment(
        self, target: AlignmentTarget, allow_rotation: bool, candidate_count: int = 3
    ) -> Alignment:
        """Align the `candidate_count` references with the nearest descriptors, and return the highest IoU."""
        distances = []
        for box in target.propose_amodal_boxes():
            visible = _compute_shape_descriptor(target.visible.pixels[..., 3], target.visible.matrix, box)
            unoccluded = (
                1
                if target.occluder_mask is None
                else 1 - _compute_shape_descriptor(target.occluder_mask, make_translation(), box)
            )
            shape_distances = np.abs(self._descriptors * unoccluded - visible).sum(1) / max(visible.sum(), 1)
            aspect_distances = np.abs(self._log_aspect_ratios - _compute_log_aspect_ratio(box))
            distances.append(shape_distances + aspect_distances / 2)
        alignments = [
            target.align_reference(self._references[index], use_color=False, allow_rotation=allow_rotation)
            for index in np.argsort(np.min(distances, 0), kind="stable")[:candidate_count]
        ]
        return max(alignments, key=lambda alignment: alignment.iou)


def compute_alpha_moments(rgba: np.ndarray) -> tuple[np.ndarray, float, float]:
    """Return the centroid (x, y) of the alpha channel, its radius of gyration, and its major axis angle."""
    moments = cv2.moments(cv2.extractChannel(rgba, 3))
    mass = max(moments["m00"], 1)
    radius = np.sqrt((moments["mu20"] + moments["mu02"]) / mass + _CONFIG.variance_floor)
    axis_angle = np.arctan2(2 * moments["mu11"], moments["mu20"] - moments["mu02"]) / 2
    return np.array([moments["m10"], moments["m01"]]) / mass, radius, axis_angle


def normalize_item_rotations(
    examples: Sequence[Example],
    references: list[np.ndarray],
    base_kind: BaseKind,
    report_progress: Callable[[str], None],
) -> None:
    """Move the rotation of items that were cropped from composites out of their pixels, into their matrices.

    Angles are measured against upright `references`, or else against the crops with the most common angle.
    Items stay unchanged unless rotation explains their shapes clearly better: a car in three-quarter view is
    not a rotated car.
    """
    instances = [
        instance
        for example in examples
        for instance in example.instances
        if instance.item.is_translation_only and (instance.is_amodal or not base_kind.occludes_item)
    ]
    if not instances:
        return
    retriever = ShapeRetriever(references or _select_upright_references(instances))

    def align_instance(instance: Instance, allow_rotation: bool) -> Alignment:
        report_progress("Measuring the items' rotation")
        return retriever.find_best_alignment(AlignmentTarget(instance.item), allow_rotation)

    sample = instances[:: len(instances) // _CONFIG.rotation_sample_count + 1]
    upright_iou, rotated_iou = (
        np.mean([align_instance(instance, allow_rotation).iou for instance in sample])
        for allow_rotation in (False, True)
    )
    if 1 - rotated_iou > _CONFIG.max_rotated_error_ratio * (1 - upright_iou):
        return
    for instance in instances:
        angle = compute_transform_angle(align_instance(instance, allow_rotation=True).layer.matrix)
        instance.item = _remove_rotation(instance.item, angle)


def _select_upright_references(instances: Sequence[Instance]) -> list[np.ndarray]:
    """Return the pixels of the items whose major axes are nearest to the circular mean."""
    axis_angles = np.array([compute_alpha_moments(instance.item.pixels)[2] for instance in instances])
    mean_double_angle = np.angle(np.exp(2j * axis_angles).mean())  # doubled, since an axis has a period of pi
    indices = np.argsort(-np.cos(2 * axis_angles - mean_double_angle))
    count = len(instances) // _CONFIG.instances_per_reference + 1
    return [instances[index].item.pixels for index in indices[:count]]


def _remove_rotation(layer: Layer, angle: float) -> Layer:
    """Return an equivalent layer whose pixels are rotated by `-angle` and whose matrix rotates them back."""
    size = get_image_size(layer.pixels)
    side = int(np.hypot(*size)) + 2
    matrix = make_similarity(np.divide(size, 2), np.full(2, side / 2), angle=-angle)
    pixels = warp_rgba(layer.pixels, matrix, (side, side))
    upright = Layer.from_alpha(pixels, pixels[..., 3])
    return Layer(upright.pixels, compose_transforms(upright.matrix, invert_transform(matrix), layer.matrix))


def _compute_log_aspect_ratio(box: FloatBox) -> float:
    return np.log((box[2] - box[0]) / (box[3] - box[1]))


def _compute_shape_descriptor(mask: np.ndarray, matrix: np.ndarray, box: FloatBox) -> np.ndarray:
    """Return the flattened thumbnail, in [0, 1], of the part of `mask` that `matrix` maps into `box`."""
    side = _CONFIG.descriptor_resolution
    to_thumbnail = compose_transforms(matrix, make_box_transform(box, (0, 0, side, side)))
    return warp_image(np.ascontiguousarray(mask), to_thumbnail, (side, side)).ravel() / np.float32(255)
