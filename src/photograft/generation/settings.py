"""The settings that determine a generated image, together with the input files and the image index."""

from collections.abc import Sequence
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from photograft.errors import UsageError
from photograft.generation.options import (
    DEFAULT_BLEND,
    DEFAULT_ITEMS_PER_IMAGE,
    DEFAULT_MAX_ZOOM,
    DEFAULT_MIN_CONFIDENCE,
    DEFAULT_MIN_VISIBLE,
    DEFAULT_SCALE,
    MAX_IMAGE_COUNT,
    MAX_ITEMS_PER_IMAGE,
    MAX_SIZE,
    format_value,
)

type ItemCount = Annotated[int, Field(ge=0, le=MAX_ITEMS_PER_IMAGE)]
type Scale = Annotated[float, Field(ge=0.001, le=2)]


class SceneSettings(BaseModel):
    """Options of `generate_dataset`. Journals store the field names; errors quote the descriptions."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    per_picture: tuple[ItemCount, ItemCount] = Field(
        default=DEFAULT_ITEMS_PER_IMAGE,
        description=f"an integer from 0 to {MAX_ITEMS_PER_IMAGE}, or a MIN,MAX pair of them",
    )
    size: int | None = Field(default=None, ge=1, le=MAX_SIZE, description=f"1 to {MAX_SIZE} pixels")
    scale: tuple[Scale, Scale] = Field(
        default=DEFAULT_SCALE, description="a fraction from 0.001 to 2, or a MIN,MAX pair of them"
    )
    rotate: float = Field(default=0, ge=0, le=180, description="0 to 180 degrees")
    flip: bool = Field(default=False, description="True or False")
    relight: bool = Field(default=True, description="True or False")
    shadow: bool = Field(default=True, description="True or False")
    min_visible: float = Field(default=DEFAULT_MIN_VISIBLE, ge=0, le=1, description="a fraction from 0 to 1")
    max_zoom: float = Field(default=DEFAULT_MAX_ZOOM, gt=0, description="a factor above 0")
    blend: str = Field(default=DEFAULT_BLEND, pattern="^(varied|plain)$", description="varied or plain")
    min_confidence: float = Field(default=DEFAULT_MIN_CONFIDENCE, ge=0, le=1, description="0 to 1")
    val: float = Field(default=0, ge=0, lt=1, description="a fraction from 0 to below 1")
    seed: int = Field(default=0, description="an integer")

    @classmethod
    def from_options(cls, **values: Any) -> Self:
        """Validate `values`, raising `UsageError` with the option, its value and its range."""
        try:
            return cls(**values)
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
        if name not in cls.model_fields:
            raise UsageError(f"Unknown option '{name}'; expected one of: {', '.join(cls.model_fields)}.")
        expected = cls.model_fields[name].description
        raise UsageError(f"`{name}` must be {expected}, got {format_value(values[name])}.")

    @field_validator("per_picture", "scale", mode="before")
    @classmethod
    def _expand_scalar(cls, value: Any) -> tuple[Any, ...]:
        bounds = tuple(value) if isinstance(value, Sequence) and not isinstance(value, str) else (value,)
        return bounds * 2 if len(bounds) == 1 else bounds

    @field_validator("per_picture", "scale")
    @classmethod
    def _validate_order(cls, bounds: tuple[float, float]) -> tuple[float, float]:
        if bounds[0] > bounds[1]:
            raise ValueError("the minimum exceeds the maximum")
        return bounds


def validate_image_count(count: int) -> None:
    if not 1 <= count <= MAX_IMAGE_COUNT:
        raise UsageError(f"`count` must be between 1 and {MAX_IMAGE_COUNT}, got {count}.")
