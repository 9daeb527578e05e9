"""Validated settings: the presets of both model kinds, their overrides, and the dataset statistics.

Field names are stored in `config.json`, and those of the presets are the keys of the user's TOML file. A
`Literal` field is one in which the presets differ, but which this preset's networks cannot vary.
"""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from photograft.base_kind import OBJECT_BASE, SCENE_BASE, BaseKind
from photograft.errors import UsageError


class BaseSettings(BaseModel):
    """A frozen pydantic model that rejects unknown keys and non-finite numbers."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def apply_overrides(self, overrides: Mapping[str, Any]) -> Self:
        try:
            return self.model_validate({**self.model_dump(), **overrides})
        except ValidationError as error:
            detail = error.errors()[0]
            name = detail["loc"][0]
            if detail["type"] == "extra_forbidden":
                names = ", ".join(type(self).model_fields)
                raise UsageError(f"There is no setting '{name}'; choose from: {names}.") from error
            raise UsageError(f"The setting {name} cannot be {detail['input']!r}: {detail['msg']}.") from error


def resolve_settings[Preset: BaseSettings](
    presets: Mapping[str, Preset], name: str, config: str | Path | Mapping[str, Any] | None, size: int | None
) -> Preset:
    """Return the preset `name`, overridden by `config` (a TOML file or a mapping) and then by `size`."""
    if name not in presets:
        raise UsageError(f"`preset` cannot be '{name}'; choose one of: {', '.join(presets)}.")
    overrides = dict(_read_toml(Path(config)) if isinstance(config, str | Path) else config or {})
    if size is not None:
        overrides["size"] = size
    return presets[name].apply_overrides(overrides)


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise UsageError(f"Cannot open {path} ({error.strerror}); check the path.") from error
    except ValueError as error:
        raise UsageError(f"{path} is not TOML in UTF-8 ({error}); correct it.") from error


class _SegmentationSettings(BaseSettings):
    self_supervised_weight: Annotated[float, Field(ge=0)] | Literal["scheduled"] = "scheduled"
    """Lambda of SS-CPGAN's Eq. 5. A number fixes it, and 0 omits the discriminator's decoder, as in CPGAN."""

    @property
    def has_decoder(self) -> bool:
        return self.self_supervised_weight != 0


class CutterSettings(_SegmentationSettings):
    size: int = Field(default=224, ge=32, le=1024)
    """The student's input keeps the image's aspect ratio and has an area of `size` squared."""
    teacher_size: int = Field(default=336, ge=56, le=1024)
    sam_size: Annotated[int, Field(ge=128, le=1024)] | Literal[0] = 384
    """The resolution at which SAM refines the pseudo-labels. With 0, training does not use SAM."""
    batch: int = Field(default=4, ge=2)
    learning_rate: float = Field(default=2e-3, gt=0)
    pasted_share: float = Field(default=0.33, ge=0, le=1)
    adversarial_share: float = Field(default=0.03, ge=0, lt=1)
    adversarial_weight: float = Field(default=0.02, ge=0)
    feedback_weight: float = Field(default=0.1, ge=0)
    most_photos: int = Field(default=2000, ge=1)
    least_agreement: float = Field(default=0.5, ge=0, le=1)
    """The student's held-out IoU with the teacher from which it is the default network."""
    feedback_from_photo: bool = False
    uses_pseudo_labels: bool = True
    """Whether the cut-and-paste stage also applies the mask losses against the pseudo-labels."""
    discriminates_at_half_size: bool = True
    freeze_early_layers: bool = True
    """Whether the student's stem and first stage get no gradient, which makes steps faster."""
    freeze_last_stage: bool = True
    """Whether the convolutions of the student's last stage, most of its weights, stay pretrained."""
    low_resolution_steps: int = Field(default=350, ge=0)
    """Progressive resizing: the student's first steps use half the pixels."""
    teacher_fraction: float = Field(default=0.02, ge=0, le=1)
    """The quantile of the student's confidence on the training images below which the teacher runs."""


class PaperCutterSettings(_SegmentationSettings):
    preset: Literal["paper"] = "paper"
    size: int = Field(default=64, ge=32, le=1024, multiple_of=32)
    batch: int = Field(default=16, ge=2)
    learning_rate: float = Field(default=2e-4, gt=0)
    adversarial_weight: float = Field(default=1, ge=0)
    feedback_weight: float = Field(default=20, ge=0)
    feedback_from_photo: bool = True
    """Whether the decoder is also trained on source images, and gives its feedback there."""
    most_photos: int = Field(default=12000, ge=1)
    adversarial_share: float = Field(default=1.0, ge=1, le=1)
    """Cut-and-paste is the only stage."""
    uses_pseudo_labels: Literal[False] = False
    discriminates_at_half_size: Literal[False] = False


AnyCutterSettings = CutterSettings | PaperCutterSettings
CUTTER_PRESETS: dict[str, AnyCutterSettings] = {"default": CutterSettings(), "paper": PaperCutterSettings()}


class ComposerSettings(BaseSettings):
    size: int = Field(default=160, ge=32, le=1024)
    """The placement input keeps the base's aspect ratio and has an area of `size` squared."""
    layer_size: int = Field(default=96, ge=32, le=512, multiple_of=16)
    """The resolution of the composition, decomposition, inpainting and view synthesis networks."""
    batch: int = Field(default=12, ge=2)
    learning_rate: float = Field(default=2e-3, gt=0)
    decoys: int = Field(default=3, ge=0)
    self_training_weight: float = Field(default=1.0, ge=0)
    decomposition_weight: float = Field(default=1.0, ge=0)
    mask_weight: float = Field(default=0.5, ge=0)
    most_turn: float = Field(default=50, ge=0, le=180)
    """The maximum azimuth change of view synthesis, in degrees."""
    refine_steps: int = Field(default=20, ge=1)
    refine_rate: float = Field(default=4e-5, gt=0)
    most_examples: int = Field(default=1500, ge=1)
    freeze_early_layers: bool = True
    """Whether the placement encoder's stem and first stage get no gradient, which makes steps faster."""
    retrieves_shapes: Literal[True] = True
    """Whether amodal layers of unpaired examples are completed from retrieved reference shapes."""


class PaperComposerSettings(BaseSettings):
    preset: Literal["paper"] = "paper"
    size: int = Field(default=128, ge=32, le=1024, multiple_of=16)
    """The height of the frame."""
    aspect: int = Field(default=1, ge=1, le=4)
    """The frame's width over its height."""
    width: int = Field(default=64, ge=2)
    """Channels in the first layer of each generator and discriminator."""
    batch: int = Field(default=10, ge=2)
    learning_rate: float = Field(default=2e-4, gt=0)
    pixel_weight: float = Field(default=100, ge=0)
    """Lambda_1, as are `decomposition_weight` and `transformer_weight`."""
    decomposition_weight: float = Field(default=100, ge=0)
    transformer_weight: float = Field(default=100, ge=0)
    mask_weight: float = Field(default=50, ge=0)
    """Lambda_2."""
    adversarial_weight: float = Field(default=1, ge=0)
    """Lambda_3."""
    penalty_weight: float = Field(default=10, ge=0)
    penalty_every: int = Field(default=4, ge=1)
    inpainting_weight: float = Field(default=100, ge=0)
    flow_mask_weight: float = Field(default=0.5, ge=0)
    transformer_share: float = Field(default=0.5, ge=0)
    """A stage's budget weight, as are the next two. The full model's is 1."""
    inpainting_share: float = Field(default=0.5, ge=0)
    viewpoint_share: float = Field(default=1, gt=0)
    refine_steps: int = Field(default=400, ge=1)
    refine_rate: float = Field(default=2e-5, gt=0)
    refine_weight: float = Field(default=100, ge=0)
    most_examples: int = Field(default=1500, ge=1)
    retrieves_shapes: Literal[False] = False

    @property
    def frame_size(self) -> tuple[int, int]:
        return self.aspect * self.size, self.size

    @property
    def layer_size(self) -> int:
        return self.size

    def get_penalty_weight(self, step: int) -> float:
        """Lazy regularization: the gradient penalty applies every `penalty_every` steps, scaled to match."""
        return 0 if step % self.penalty_every else self.penalty_every * self.penalty_weight


AnyComposerSettings = ComposerSettings | PaperComposerSettings
COMPOSER_PRESETS: dict[str, AnyComposerSettings] = {
    "default": ComposerSettings(),
    "paper": PaperComposerSettings(),
}


class TurntableStatistics(BaseSettings):
    """The camera and the items' symmetry, estimated from the images in `views/`."""

    elevation: float
    """The camera's elevation in degrees."""
    has_symmetric_shape: bool
    """Whether the items' silhouettes are mirror-symmetric, so that training may mirror their views."""
    has_symmetric_texture: bool = False
    """Whether every item is also symmetric in texture, so that view synthesis may mirror by default."""


class DatasetStatistics(BaseSettings):
    """What training measured about the dataset, and inference needs."""

    base_is_object: bool
    """The stored form of `base_kind`."""
    placement_extent: float = Field(gt=0)
    """The side of the square around an object base in which items lie, in lengths of that base."""
    has_rotation: bool
    """Whether items rotate in the plane. If so their anchor is the center, otherwise the bottom."""
    typical_size: float = Field(gt=0)
    """The square root of an item's area over that of the base's placement window."""
    typical_log_aspect_ratio: float = Field(ge=-20, le=20)
    """The log of an item's width over its height."""
    has_only_erased_bases: bool
    """Whether placement was trained on erased regions only, with no clean base."""
    has_occlusion: bool
    has_shadow: bool
    turntable: TurntableStatistics | None = None
    """None if the model has no view synthesis."""
    is_azimuth_conditioned: bool = False
    """Whether placement is conditioned on the item's azimuth."""

    @property
    def base_kind(self) -> BaseKind:
        return OBJECT_BASE if self.base_is_object else SCENE_BASE

    @property
    def stands_on_ground(self) -> bool:
        return not (self.has_rotation or self.base_is_object)
