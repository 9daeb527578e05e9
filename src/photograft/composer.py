"""`Composer`, the public interface for compositing and decomposition."""

from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np

from photograft.device import select_device, validate_device
from photograft.errors import PictureError, UsageError
from photograft.image.color import split_rows
from photograft.inference.composer_protocol import ComposerModelProtocol, RotatedItem
from photograft.inference.pairing import (
    BoxOrPlacement,
    CompositionSession,
    DeviceGuard,
    PreparedBase,
    can_rotate,
)
from photograft.io.images import ImageLike, read_image
from photograft.structures import Composite, Cutout, Decomposed, Layer

if TYPE_CHECKING:  # torch is imported with the first model or cutter; pasting a cutout into a box needs none
    from photograft.cutter import Cutter
    from photograft.inference.composer_model import ComposerModel

_TRAINING_QUALITY = "fast"  # time budgets assume its speed, and stored checkpoints its masks


class Composer:
    """Composites an item onto a base. Thread-safe.

    An image argument is a path, a PIL image, an (H, W, 3 or 4) array or a `Cutout`.

    Args:
        model: Set by `train` and `load`. Without one, `compose` requires `at` and puts the item in front.
        device: "auto", or a torch device such as "cpu" or "cuda".
        cutter: A `Cutter` or its directory, for items without alpha. By default, an untrained one of
            quality "best".
    """

    def __init__(
        self,
        model: ComposerModelProtocol | None = None,
        *,
        device: str = "auto",
        cutter: Cutter | str | Path | None = None,
    ) -> None:
        validate_device(device)
        self._source_model, self._model = model, None
        self._serialize_access: DeviceGuard = nullcontext
        if model:
            model_device = select_device(device)
            self._serialize_access = model_device.serialize_access
            with self._serialize_access():
                self._model = model.prepare_inference(model_device)
        self._device, self._item_cutter = device, _resolve_cutter(cutter, device)

    @classmethod
    def train(
        cls,
        data: str | Path,
        *,
        category: str | None = None,
        cutter: Cutter | str | Path | None = None,
        **options: Any,
    ) -> Composer:
        """Train a composer.

        Args:
            data: A directory of composites, or a COCO dataset.
            category: The COCO category of the item.
            cutter: A `Cutter` or its directory, which segments unlabeled items: in training at quality
                "fast", and in inference at its own.
            **options: `out`, `time`, `steps`, `preset` and the other training options.

        Returns:
            The trained composer.
        """
        from photograft.training.composer import train_composer
        from photograft.training.run import TrainingOptions

        training_options = TrainingOptions(**options)
        cutter = _resolve_cutter(cutter, training_options.device)
        model = train_composer(
            Path(data), category, *_make_training_cutters(cutter, training_options.device), training_options
        )
        return cls(model, device=training_options.device, cutter=cutter)

    @classmethod
    def load(
        cls,
        folder: str | Path,
        *,
        device: str = "auto",
        cutter: Cutter | str | Path | None = None,
        train_data: str | Path | None = None,
    ) -> Composer:
        """Load a trained composer.

        Args:
            folder: The model directory.
            device: "auto", or a torch device such as "cpu" or "cuda".
            cutter: A `Cutter` or its directory, for items without alpha.
            train_data: Preset `paper` only: a dataset on which `refine` also trains the discriminators.

        Returns:
            The composer, ready for inference on `device`.
        """
        from photograft.inference.composer_model import load_composer_model

        model, cutter = load_composer_model(Path(folder)), _resolve_cutter(cutter, device)
        if train_data is not None:
            from photograft.training.composer import attach_training_examples

            model = attach_training_examples(
                model, Path(train_data), *_make_training_cutters(cutter, device), device
            )
        return cls(model, device=device, cutter=cutter)

    def save(self, folder: str | Path) -> None:
        """Write the model to the directory `folder`, replacing any composer that is stored there."""
        from photograft.io.serialization import validate_save_directory

        if self._source_model is None:
            raise UsageError("An untrained composer has nothing to save; use Composer.train first.")
        validate_save_directory(Path(folder), "composer")
        with self._serialize_access():
            self._source_model.save(Path(folder))

    @property
    def category(self) -> str | None:
        """The COCO category of the training items, if any."""
        return self._source_model.config.category if self._source_model else None

    def compose(
        self,
        base: ImageLike | PreparedBase,
        item: ImageLike,
        at: BoxOrPlacement | None = None,
        *,
        relight: bool = True,
        shadow: bool = True,
        keep_shape: bool = False,
        turn: bool = True,
        mirror: bool = False,
        refine: bool = False,
        output: str = "generated",
    ) -> Composite:
        """Composite `item` onto `base` at full resolution.

        Args:
            base: An image, or the result of `read_base`.
            item: An image. Without alpha, it is segmented first.
            at: A `Placement`, or the box (x0, y0, x1, y1) in the base's pixels for the item's opaque part.
                A box refers to the item's original view, so it disables `turn`. None: the best placement.
            relight: Harmonize the item's colors with the base.
            shadow: Add a contact shadow, if the training data had one.
            keep_shape: Fit the item inside the box `at` with its aspect ratio unchanged.
            turn: Rotate the item in depth to match the base, if the model was trained with views.
            mirror: Allow that rotation to mirror the item even if the training items were not symmetric.
            refine: Run test-time optimization on this base and item.
            output: "generated", or "masked" to combine the unchanged inputs by the predicted masks.

        Returns:
            Pixels (H, W, 3 or 4) uint8, labels (H, W) uint8 and the placement. An RGBA canvas grows to
            contain the item.
        """
        session = self.pair(base, item, turn=turn and can_rotate(at), mirror=mirror)
        return session.compose(
            at, relight=relight, shadow=shadow, keep_shape=keep_shape, refine=refine, output=output
        )

    def pair(
        self, base: ImageLike | PreparedBase, item: ImageLike, *, turn: bool = True, mirror: bool = False
    ) -> CompositionSession:
        """Prepare `base` and `item` for several queries. The arguments are those of `compose`.

        Returns:
            A session that ranks, samples, scores and composites placements from one prediction.
        """
        prepared_base = base if isinstance(base, PreparedBase) else self.read_base(base)
        item_pixels = self.cut_item(item).pixels
        with self._serialize_access():
            rotated_item = self._rotate_item(
                item_pixels, prepared_base.layer.pixels if turn else None, mirror
            )
        return CompositionSession(self._model, prepared_base, rotated_item, self._serialize_access)

    def validate_mirror(self, turn: bool, at: BoxOrPlacement | None) -> None:
        """Raise `UsageError` if `mirror=True` could have no effect with this model, `turn` and `at`."""
        if not (turn and can_rotate(at)):
            raise UsageError(
                "`mirror` applies only to turning, which is disabled by turn=false or a box in `at`."
            )
        if self._get_mirroring_model() is None:
            raise UsageError("`mirror` requires a model of the preset default that was trained with views/.")

    def decompose(self, composite: ImageLike) -> Decomposed:
        """Split a composite into amodal layers, with occluded regions inpainted.

        Args:
            composite: An image of size (H, W).

        Returns:
            Base and item, each (H, W, 4) uint8, and labels (H, W) uint8: 0 empty, 1 base, 2 item.
        """
        if self._model is None:
            raise UsageError("Decomposition requires a trained composer; load a `model`.")
        _, network_input = self._read_input(composite, "the composite")
        rgba = (
            network_input if network_input.shape[2] == 4 else cv2.cvtColor(network_input, cv2.COLOR_RGB2RGBA)
        )
        with self._serialize_access():
            return self._model.decompose(rgba)

    def read_base(self, base: ImageLike) -> PreparedBase:
        """Decode `base` once, for use with many items.

        Args:
            base: An image. Without alpha, it is segmented if the model's bases are objects.

        Returns:
            A base for `compose` and `pair` that caches its network features.
        """
        pixels, network_input = self._read_input(base, "the base")
        layer = Layer(network_input)
        return PreparedBase(pixels, layer.limit_resolution() if self._expects_cutout_base else layer)

    def cut_item(self, item: ImageLike) -> Cutout:
        """Decode and segment `item` once, for use with many bases.

        Args:
            item: An image. With alpha, it is used unchanged.

        Returns:
            The cutout, with pixels (H, W, 4) uint8.
        """
        if isinstance(item, Cutout):
            cutout = item
        else:
            pixels = read_image(item)
            if pixels.shape[2] == 3:
                cutter = self._item_cutter or self._untrained_cutter
                pixels = _cut_object(cutter, pixels, _describe_input(item, "the item"))
            cutout = Cutout(pixels, 1)
        _validate_visible(cutout.pixels, _describe_input(item, "The item"))
        return cutout

    def _rotate_item(self, item: np.ndarray, base: np.ndarray | None, mirror: bool) -> RotatedItem:
        if mirror and (model := self._get_mirroring_model()):
            return model.rotate_item(item, base, mirror=True)
        return self._model.rotate_item(item, base) if self._model else RotatedItem(item)

    def _get_mirroring_model(self) -> ComposerModel | None:
        """Return the model if its view synthesis can mirror; that of the preset `paper` cannot."""
        if self._model is None or self._model.config.statistics.turntable is None:
            return None
        from photograft.inference.composer_model import ComposerModel

        return self._model if isinstance(self._model, ComposerModel) else None

    def _read_input(self, image: ImageLike, role: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the pixels of `image`, and the network input: segmented if the model expects a cutout."""
        pixels, name = read_image(image), _describe_input(image, role)
        _validate_visible(pixels, _describe_input(image, role.capitalize()))
        if self._expects_cutout_base and pixels.shape[2] == 3:
            # The networks were trained on bases of this quality.
            return pixels, _cut_object(
                self._untrained_cutter.copy_with_quality(_TRAINING_QUALITY), pixels, name
            )
        return pixels, pixels

    @property
    def _expects_cutout_base(self) -> bool:
        return self._model is not None and self._model.config.statistics.base_kind.is_cutout

    @cached_property
    def _untrained_cutter(self) -> Cutter:
        from photograft.cutter import Cutter

        return Cutter(device=self._device)


def _validate_visible(pixels: np.ndarray, name: str) -> None:
    if pixels.shape[2] == 4 and not any(pixels[rows, :, 3].any() for rows in split_rows(*pixels.shape[:2])):
        raise PictureError(f"{name} is fully transparent; at least one pixel must have alpha above 0.")


def _resolve_cutter(cutter: Cutter | str | Path | None, device: str) -> Cutter | None:
    if not isinstance(cutter, str | Path):
        return cutter
    from photograft.cutter import Cutter

    return Cutter.load(cutter, device=device)


def _make_training_cutters(cutter: Cutter | None, device: str) -> tuple[Cutter | None, Cutter]:
    """Return the user's `cutter`, if any, and the untrained cutter, as they label training data."""
    from photograft.cutter import Cutter

    return cutter and cutter.copy_with_quality(_TRAINING_QUALITY), Cutter(
        device=device, quality=_TRAINING_QUALITY
    )


def _cut_object(cutter: Cutter, pixels: np.ndarray, name: str) -> np.ndarray:
    cutout = cutter.cut(pixels)
    if cutout.confidence == 0:
        raise PictureError(f"No object was found in {name}; pass it as a cutout with alpha.")
    return cutout.pixels


def _describe_input(image: ImageLike, default: str) -> str:
    return str(image) if isinstance(image, str | Path) else default
