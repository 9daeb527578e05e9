"""The stored form of a trained cutter, and its mask predictor, for the default and paper presets."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import Field
from torch import Tensor, nn

from photograft.config import BaseSettings, CutterSettings, PaperCutterSettings
from photograft.device import Device
from photograft.errors import UsageError
from photograft.image.geometry import FloatBox
from photograft.inference.box_masks import BoxMaskPrediction, predict_box_masks
from photograft.inference.linear_probe import (
    CropFeatures,
    add_relative_margin,
    fit_single_image_probe,
    score_patches,
)
from photograft.inference.postprocessing import compute_confidence
from photograft.inference.teacher import predict_teacher_logits, score_head_patches
from photograft.io.serialization import (
    StoredModel,
    add_prefix,
    load_network,
    make_corruption_error,
    read_preset_name,
    select_prefix,
    validate_finite,
)
from photograft.models.backbones import Dino, has_dino_layout, load_dino
from photograft.models.blocks import predict_mask_logits, prepare_for_inference
from photograft.models.segmentation import PaperMaskGenerator, PatchMaskHead, StudentNetwork
from photograft.models.tensor_ops import resize_tensor, wrap_array

type AnyCutterModel = CutterModel | PaperCutterModel


def load_cutter_model(directory: Path) -> AnyCutterModel:
    """Load the cutter in `directory`, of either preset."""
    is_default = read_preset_name(directory, "cutter") == "default"
    return (CutterModel if is_default else PaperCutterModel).load(directory)


class MaskPredictor:
    """Runs `student`, and the lazily loaded teacher without one or below `min_student_confidence`."""

    def __init__(
        self,
        settings: CutterSettings,
        device: Device,
        load_backbone_weights: Callable[[], dict[str, Tensor]],
        head: PatchMaskHead | None = None,
        student: StudentNetwork | None = None,
        min_student_confidence: float = 0,
    ) -> None:
        self._settings, self._device, self._load_backbone_weights = settings, device, load_backbone_weights
        self._head, self._student, self._min_student_confidence = head, student, min_student_confidence
        self._dino: Dino | None = None
        self._load_lock = threading.Lock()

    def predict_logits(self, image: Tensor) -> Tensor:
        """Return float32 logits (h, w) that cover the uint8 RGB `image` (H, W, 3), at a size of their own."""
        if self._student:
            logits = self._student.predict_logits(image, self._settings.size)
            if (
                self._min_student_confidence == 0
                or compute_confidence(logits) >= self._min_student_confidence
            ):
                return logits
        return predict_teacher_logits(self.load_backbone(), image, self._settings.teacher_size, self._head)

    def predict_box_masks(
        self, image: np.ndarray, boxes: Sequence[FloatBox]
    ) -> list[BoxMaskPrediction | None]:
        """Return a prediction for each box on the uint8 RGB `image`, or None for an empty box."""
        return predict_box_masks(self.load_backbone(), image, boxes, self._settings.teacher_size)

    def score_patches(self, image: Tensor) -> tuple[CropFeatures, Tensor]:
        """Return DINO's features of the uint8 RGB `image`, and its patch scores (N,) in about [-1, 1]."""
        features = CropFeatures.encode_crop(self.load_backbone(), image, self._settings.teacher_size)
        if self._head:
            return features, score_head_patches(self._head, features)
        return features, score_patches(fit_single_image_probe(features), features)

    def load_networks(self) -> list[nn.Module]:
        """Return the networks that `predict_logits` runs on every image."""
        return [self._student] if self._student else [self.load_backbone(), *filter(None, [self._head])]

    def load_backbone(self) -> Dino:
        with self._load_lock:
            if self._dino is None:
                self._dino = load_dino(self._load_backbone_weights(), self._device)
            return self._dino


class CutterConfig(BaseSettings):
    settings: CutterSettings
    agreement: float | None
    """The student's mean IoU with the teacher on held-out images. None if none were held out."""
    min_student_confidence: float = Field(default=0, ge=0, le=1)
    """With the network "auto", the teacher segments the images on which the student is less confident."""

    @property
    def is_student_default(self) -> bool:
        return self.agreement is not None and self.agreement >= self.settings.least_agreement


@dataclass(frozen=True)
class CutterModel(StoredModel[CutterConfig]):
    """A cutter of the default preset: the teacher (DINO and `head`) and its `student`."""

    kind, config_type = "cutter", CutterConfig

    config: CutterConfig
    student: StudentNetwork
    head: PatchMaskHead
    dino_weights: dict[str, Tensor]
    """Stored with the model, so that it works offline."""

    @property
    def fingerprint_weights(self) -> dict[str, Tensor]:
        """A small subset of the weights that differs between training runs."""
        return self.head.state_dict() | self.student.decoder.head.state_dict()

    def make_predictor(self, device: Device, network: str) -> MaskPredictor:
        uses_student = network == "student" or (network == "auto" and self.config.is_student_default)
        with device.serialize_access():
            student = prepare_for_inference(self.student, device) if uses_student else None
        threshold = self.config.min_student_confidence if network == "auto" else 0
        return MaskPredictor(
            self.config.settings, device, lambda: self.dino_weights, self.head, student, threshold
        )

    def to_state_dict(self) -> dict[str, Tensor]:
        return (
            add_prefix("student", self.student.state_dict())
            | add_prefix("head", self.head.state_dict())
            | add_prefix("dino", self.dino_weights)
        )

    @classmethod
    def from_state_dict(
        cls, config: CutterConfig, tensors: Mapping[str, Tensor], origin: Path
    ) -> CutterModel:
        student = load_network(StudentNetwork, select_prefix("student", tensors), origin)
        head = load_network(PatchMaskHead, select_prefix("head", tensors), origin)
        dino_weights = select_prefix("dino", tensors)
        if not has_dino_layout(dino_weights):
            raise make_corruption_error(origin, "some of its weights are missing")
        validate_finite(dino_weights, origin)
        return cls(config, student, head, dino_weights)


@dataclass(frozen=True)
class PaperMaskPredictor:
    """The interface of `MaskPredictor`, on SS-CPGAN's generator."""

    generator: PaperMaskGenerator
    resolution: int
    box_margin_fraction: float = 0.1
    """The object then fills its crop about as much as it fills a training image."""

    def predict_logits(self, image: Tensor) -> Tensor:
        return predict_mask_logits(self.generator, resize_tensor(image, (self.resolution, self.resolution)))

    def predict_box_masks(
        self, image: np.ndarray, boxes: Sequence[FloatBox]
    ) -> list[BoxMaskPrediction | None]:
        return [self._predict_box_mask(wrap_array(image), box) for box in boxes]

    def load_networks(self) -> list[nn.Module]:
        return [self.generator]

    def _predict_box_mask(self, image: Tensor, box: FloatBox) -> BoxMaskPrediction | None:
        x0, y0, x1, y1 = add_relative_margin(box, self.box_margin_fraction, image).long().tolist()
        if x1 <= x0 or y1 <= y0:
            return None
        logits = self.predict_logits(image[y0:y1, x0:x1]).numpy()
        return BoxMaskPrediction((x0, y0, x1, y1), logits, logits)


class PaperCutterConfig(BaseSettings):
    settings: PaperCutterSettings


@dataclass(frozen=True)
class PaperCutterModel(StoredModel[PaperCutterConfig]):
    """A cutter of the paper preset: only SS-CPGAN's `generator`."""

    kind, config_type = "cutter", PaperCutterConfig

    config: PaperCutterConfig
    generator: PaperMaskGenerator

    @property
    def fingerprint_weights(self) -> dict[str, Tensor]:
        return self.generator.decoder.head.state_dict()

    def make_predictor(self, device: Device, network: str) -> PaperMaskPredictor:
        if network == "teacher":
            raise UsageError("A cutter of the paper preset has no teacher network; omit `network`.")
        with device.serialize_access():
            generator = prepare_for_inference(self.generator, device)
        return PaperMaskPredictor(generator, self.config.settings.size)

    def to_state_dict(self) -> dict[str, Tensor]:
        return self.generator.state_dict()

    @classmethod
    def from_state_dict(
        cls, config: PaperCutterConfig, tensors: Mapping[str, Tensor], origin: Path
    ) -> PaperCutterModel:
        return cls(config, load_network(PaperMaskGenerator, tensors, origin))
