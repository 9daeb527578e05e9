"""One base and one item under a model: the pose distribution is predicted once and queried many times."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from photograft.errors import UsageError
from photograft.image.color import flatten_alpha
from photograft.image.compositing import CompositingParams, render_composite
from photograft.image.geometry import (
    FloatBox,
    compose_transforms,
    compute_box_center,
    compute_isotropy,
    compute_pixel_bounds,
    get_image_size,
    invert_transform,
    make_box_transform,
    make_similarity,
    make_translation,
    transform_box,
)
from photograft.image.pose import ItemGeometry
from photograft.image.resample import warp_image
from photograft.inference.composer_protocol import ComposeOptions, ComposerModelProtocol, RotatedItem
from photograft.structures import Composite, Layer, Placement

if TYPE_CHECKING:
    from photograft.inference.placement import PlacementDistribution

BoxOrPlacement = Sequence[float] | Placement
DeviceGuard = Callable[[], AbstractContextManager[object]]
MAX_PLACEMENT_COUNT, MAX_SAMPLE_COUNT = 100, 10_000
_MIN_UNCHECKED_SIDE = 4  # pixels; a smaller box may lose the whole item in resampling


@dataclass(frozen=True, eq=False)
class PreparedBase:
    """A decoded base from `Composer.read_base`. Sessions on it share its cached network features."""

    pixels: np.ndarray = field(repr=False)
    """(H, W, 3 or 4) uint8, as read."""
    layer: Layer = field(repr=False)
    """The network input: segmented if the model's bases are objects."""

    @property
    def has_background(self) -> bool:
        """Whether `layer` was cut out of an opaque image."""
        return self.pixels.shape[2] < self.layer.pixels.shape[2]


class EmptyPlacementError(UsageError):
    """`at` would paste no pixel of the item."""


class CompositionSession:
    """Placements, scores and composites for one base and one item. Created by `Composer.pair`.

    Attributes:
        item: The item as it is composited, after any view synthesis; `item.pixels` is uint8 RGBA.
    """

    def __init__(
        self,
        model: ComposerModelProtocol | None,
        base: PreparedBase,
        item: RotatedItem,
        serialize_access: DeviceGuard,
    ) -> None:
        self._serialize_access = serialize_access
        self._model, self._base, self.item = model, base, item
        self._geometry = ItemGeometry.from_rgba(
            item.pixels, model is not None and model.config.statistics.has_rotation, item.azimuth
        )

    def placements(self, count: int = 1) -> list[Placement]:
        """Rank distinct placements by non-maximum suppression.

        Args:
            count: The maximum number of placements, 1 to 100.

        Returns:
            Placements in descending order of score. There is at least one, however low its score.
        """
        validate_count("count", count, MAX_PLACEMENT_COUNT)
        poses, scores = self._distribution.select_poses(count)
        return [
            self._convert_pose(pose, score) for pose, score in zip(poses, scores, strict=True) if score >= 0
        ]

    def sample(self, count: int = 1, seed: int = 0) -> list[Placement]:
        """Sample placements from the predicted distribution, with replacement.

        Args:
            count: The number of placements, 1 to 10,000.
            seed: The random seed.

        Returns:
            Exactly `count` placements, each with its score.
        """
        validate_count("count", count, MAX_SAMPLE_COUNT)
        poses = self._distribution.sample_poses(count, np.random.default_rng(seed % 2**64))
        return [*map(self._convert_pose, poses, self._distribution.score_poses(poses), strict=True)]

    def score(self, at: BoxOrPlacement) -> float:
        """Score a placement.

        Args:
            at: A `Placement`, or a box (x0, y0, x1, y1) in the base's pixels.

        Returns:
            A score from 0 to 1. It is near 0 everywhere on a base with no valid placement.
        """
        return self._distribution.score_matrix(self._resolve_matrix(at))

    def heatmap(self) -> Image.Image:
        """Draw the probability of the item's anchor: its bottom center, or its center if items rotate.

        Returns:
            An RGB image of the base's size, with the heatmap over the dimmed base.
        """
        return Image.fromarray(self._distribution.draw_heatmap(flatten_alpha(self._base.pixels)))

    def compose(
        self,
        at: BoxOrPlacement | None = None,
        *,
        relight: bool = True,
        shadow: bool = True,
        keep_shape: bool = False,
        refine: bool = False,
        output: str = "generated",
    ) -> Composite:
        """Composite the item onto the base. The arguments and the result are those of `Composer.compose`."""
        options = ComposeOptions(relight, shadow, refine, output)
        matrix = self._resolve_matrix(self.placements()[0] if at is None else at, keep_shape)
        # A model's own placement has a score, which already reports a poor fit.
        if at is not None and not (isinstance(at, Placement) and at.score is not None):
            self._validate_coverage(matrix)
        if self._model:
            item = Layer(self._item_layer.pixels, compose_transforms(self._item_layer.matrix, matrix))
            with self._serialize_access():
                params = self._model.predict_compositing(
                    self._base.layer, item, self._base.has_background, options
                )
            params = replace(params, item_matrix=matrix)
        else:
            options.validate_without_model()
            params = CompositingParams(matrix)
        pixels, labels, base_matrix = render_composite(self._base.pixels, self.item.pixels, params)
        score = self._distribution.score_matrix(matrix) if self._model else None
        return Composite(pixels, labels, self._make_placement(matrix, base_matrix, score))

    @cached_property
    def _item_layer(self) -> Layer:
        return Layer(self.item.pixels).limit_resolution()

    @cached_property
    def _distribution(self) -> PlacementDistribution:
        if self._model is None:
            raise UsageError(
                "Predicting a placement requires a trained composer; load a `model`, or pass a box as `at`."
            )
        with self._serialize_access():
            return self._model.predict_placements(self._base.layer, self.item.pixels, self._geometry)

    def _validate_coverage(self, matrix: np.ndarray) -> None:
        """Raise if `matrix` pastes nothing. The canvas of an RGBA base grows, so nothing is outside it."""
        x0, y0, x1, y1 = box = transform_box(matrix, self._geometry.box)
        width, height = get_image_size(self._base.pixels)
        is_unclipped = self._base.pixels.shape[2] == 4 or (min(x0, y0) >= 0 and x1 <= width and y1 <= height)
        if is_unclipped and min(x1 - x0, y1 - y0) >= _MIN_UNCHECKED_SIDE:
            return
        if is_unclipped and self._base.pixels.shape[2] == 4:
            # Only resampling is in question, so the box is tested at the origin.
            matrix = compose_transforms(matrix, make_translation(-np.floor(x0), -np.floor(y0)))
        description = "at={:g},{:g},{:g},{:g}".format(*box)
        region = compute_pixel_bounds(transform_box(matrix, self._geometry.box), (width, height))
        if region is None:
            raise EmptyPlacementError(f"{description} is outside the base of {width} x {height} pixels.")
        to_region = compose_transforms(matrix, make_translation(-region[0], -region[1]))
        alpha = np.ascontiguousarray(self.item.pixels[..., 3])
        if not warp_image(alpha, to_region, (region[2] - region[0], region[3] - region[1])).any():
            raise EmptyPlacementError(
                f"{description} puts no pixel of the item on the base of {width} x {height} pixels."
            )

    def _resolve_matrix(self, at: BoxOrPlacement, keep_shape: bool = False) -> np.ndarray:
        if isinstance(at, Placement):
            return compose_transforms(invert_transform(self.item.matrix), at.item, invert_transform(at.base))
        box = validate_placement_box(at)
        matrix = make_box_transform(self._geometry.box, box)
        if keep_shape:
            centers = compute_box_center(self._geometry.box), compute_box_center(box)
            return make_similarity(*centers, matrix.diagonal().min())
        return matrix

    def _convert_pose(self, pose: np.ndarray, score: float) -> Placement:
        matrix = self._distribution.get_matrix(pose)
        return self._make_placement(matrix, make_translation(), float(score) * compute_isotropy(matrix))

    def _make_placement(self, matrix: np.ndarray, base_matrix: np.ndarray, score: float | None) -> Placement:
        box = transform_box(matrix, self._geometry.box)
        return Placement(
            base_matrix,
            compose_transforms(self.item.matrix, matrix, base_matrix),
            box,
            score,
            self.item.degrees,
        )


def can_rotate(at: BoxOrPlacement | None) -> bool:
    """Return whether `at` permits view synthesis. A box refers to the item's original view."""
    return at is None or isinstance(at, Placement)


def validate_count(name: str, count: int, max_count: int) -> None:
    if not 1 <= count <= max_count:
        raise UsageError(f"{name} must be between 1 and {max_count}, got {count}.")


def validate_placement_box(at: Sequence[float]) -> FloatBox:
    if isinstance(at, str) or len(at) != 4 or not np.isfinite(at).all() or at[2] <= at[0] or at[3] <= at[1]:
        raise UsageError(f"`at` is not a box: expected x0, y0, x1, y1 with x0 < x1 and y0 < y1, got {at}.")
    return at[0], at[1], at[2], at[3]
