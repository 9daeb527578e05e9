"""`Cutter`, the public interface of foreground segmentation."""

import copy
import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from photograft.config import CutterSettings
from photograft.device import select_device
from photograft.errors import UsageError
from photograft.inference.cut_session import CutSession
from photograft.inference.cutter_model import (
    AnyCutterModel,
    MaskPredictor,
    PaperCutterModel,
    load_cutter_model,
)
from photograft.inference.sam_predictor import SamPredictor
from photograft.io.images import ImageLike, read_image
from photograft.io.serialization import validate_save_directory
from photograft.models.pretrained import load_dino_weights
from photograft.structures import Cutout

_FINGERPRINT_LENGTH = 12


class Cutter:
    """Segments objects from their backgrounds. It works untrained, and is thread-safe.

    Args:
        model: The trained networks, which `train` and `load` supply. None selects the untrained cutter.
        device: "auto" or a torch device name.
        network: "teacher" (accurate), "student" (fast), or "auto", which selects the student if it agreed
            with the teacher on held-out images.
        quality: "best" outlines the subject with SAM 2.1 and mattes it; "fast" uses neither. The default is
            "best" without a model, and "fast" with one, which then runs offline.
    """

    def __init__(
        self,
        model: AnyCutterModel | None = None,
        *,
        device: str = "auto",
        network: str = "auto",
        quality: str | None = None,
    ) -> None:
        if network not in ("auto", "teacher", "student"):
            raise UsageError(f"`network` must be auto, teacher or student, got {network!r}.")
        if network == "student" and model is None:
            raise UsageError("An untrained cutter has no student network; set `model` or omit `network`.")
        self._model, self._network, compute_device = model, network, select_device(device)
        self._quality = self._resolve_quality(quality or ("fast" if model else "best"))
        self._sam = SamPredictor(compute_device)
        self._predictor = (
            model.make_predictor(compute_device, network)
            if model
            else MaskPredictor(CutterSettings(), compute_device, load_dino_weights)
        )

    @classmethod
    def train(
        cls,
        photos: str | Path,
        *,
        backgrounds: str | Path | None = None,
        masks: str | Path | None = None,
        boxes: str | Path | None = None,
        category: str | None = None,
        **options: Any,
    ) -> Cutter:
        """Train a cutter on unlabeled images. Prompts for a few of them select the target object.

        Args:
            photos: Directory of training images.
            backgrounds: Directory of images without the object. By default they are inpainted from `photos`.
            masks: Directory of mask prompts, each with its image's stem and size.
            boxes: COCO file of box prompts.
            category: The category of `boxes` to use.
            **options: The fields of `TrainingOptions`.

        Returns:
            The trained cutter, on the training device.
        """
        from photograft.data.segmentation import ImageCollection
        from photograft.training.cutter import train_cutter
        from photograft.training.run import TrainingOptions

        training_options = TrainingOptions(**options)
        backgrounds, masks, boxes = (
            None if path is None else Path(path) for path in (backgrounds, masks, boxes)
        )
        collection = ImageCollection(Path(photos), backgrounds, masks, boxes, category)
        return cls(train_cutter(collection, training_options), device=training_options.device)

    @classmethod
    def load(
        cls, folder: str | Path, *, device: str = "auto", network: str = "auto", quality: str | None = None
    ) -> Cutter:
        """Load the cutter in the model directory `folder`. The keywords are the constructor's."""
        return cls(load_cutter_model(Path(folder)), device=device, network=network, quality=quality)

    def save(self, folder: str | Path) -> None:
        """Write the trained cutter to the model directory `folder`."""
        if self._model is None:
            raise UsageError("An untrained cutter has nothing to save; call Cutter.train first.")
        validate_save_directory(Path(folder), "cutter")
        self._model.save(Path(folder))

    @property
    def fingerprint(self) -> str:
        """A short digest of the trained weights, or "untrained"."""
        if self._model is None:
            return "untrained"
        data = b"".join(value.cpu().numpy().tobytes() for value in self._model.fingerprint_weights.values())
        return hashlib.sha256(data).hexdigest()[:_FINGERPRINT_LENGTH]

    def copy_with_quality(self, quality: str) -> Cutter:
        """Return a cutter with another `quality` that shares this one's loaded networks."""
        cutter = copy.copy(self)
        cutter._quality = self._resolve_quality(quality)
        return cutter

    def cut(
        self,
        photo: ImageLike,
        box: Sequence[float] | None = None,
        *,
        points: Sequence[Sequence[float]] = (),
        exclude: Sequence[Sequence[float]] = (),
    ) -> Cutout:
        """Cut out the subject, or the object in `box`. Coordinates are in pixels, after EXIF rotation.

        Args:
            photo: A path, a Pillow image or an array. Its transparent pixels stay transparent.
            box: x0, y0, x1, y1.
            points: x, y of each part to keep. Clicks correct the mask, and use SAM at either quality.
            exclude: x, y of each part to remove.

        Returns:
            A uint8 RGBA cutout of the size of `photo`. With no object, its mask is empty and confidence 0.
        """
        return self._make_session(photo).cut(box, points=points, exclude=exclude)

    def cut_boxes(self, photo: ImageLike, boxes: Sequence[Sequence[float]]) -> Iterator[Cutout]:
        """Cut out the object in each box. This separates overlapping objects better than calls of `cut`.

        Args:
            photo: As for `cut`.
            boxes: x0, y0, x1, y1 of each object, as for `cut`.

        Returns:
            One cutout of the size of `photo` for each box, in order.
        """
        return self._make_session(photo).cut_boxes(boxes)

    def cut_instances(self, photo: ImageLike) -> list[Cutout]:
        """Cut out each separate object of the subject.

        Args:
            photo: As for `cut`.

        Returns:
            Disjoint cutouts of the size of `photo`, largest first. With no object, the list is empty.
        """
        return self._make_session(photo).cut_instances()

    def open_session(self, photo: ImageLike) -> CutSession:
        """Encode `photo` and find its subject, so that each prompt on it runs only SAM's decoder.

        Args:
            photo: As for `cut`.

        Returns:
            A thread-safe session whose `cut` takes the prompts of `Cutter.cut`.
        """
        session = self._make_session(photo)
        session.prepare_for_prompts()
        return session

    def _make_session(self, photo: ImageLike) -> CutSession:
        return CutSession(read_image(photo), self._predictor, self._sam, self._quality == "best")

    def _resolve_quality(self, quality: str) -> str:
        if quality not in ("best", "fast"):
            raise UsageError(f"`quality` must be best or fast, got {quality!r}.")
        if quality == "best" and isinstance(self._model, PaperCutterModel):
            raise UsageError("A cutter of the paper preset runs only its generator; omit `quality`.")
        if quality == "best" and self._network == "student":
            raise UsageError(
                "`quality` best runs the teacher and SAM, not the student; omit `network` or `quality`."
            )
        return quality
