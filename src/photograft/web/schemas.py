"""Request fields with their parsers, and response types."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import File, Form, Response, UploadFile
from PIL import ImageColor
from pydantic import BaseModel, ConfigDict, Field

from photograft.errors import UsageError
from photograft.image.codecs import NamedFile, encode_image
from photograft.image.color import flatten_alpha
from photograft.image.geometry import FloatBox
from photograft.io.coordinates import parse_coordinates
from photograft.io.images import read_image

ImageField = Annotated[UploadFile, File(description="A JPEG, PNG, WebP, TIFF or HEIC file.")]
ModelField = Annotated[str | None, Form(description="A name from /api/models. The default is the first.")]
CutterField = Annotated[str, Form(description="The cutter for an item that has no alpha channel.")]
FormatField = Annotated[
    Literal["png", "jpeg", "webp", "tiff"], Form(description="JPEG is flattened onto white.")
]
ColorField = Annotated[str | None, Form(description="A CSS color to flatten the result onto.")]

_MAX_COORDINATE = 10**6
_MAX_FILENAME_LENGTH = 200


class DraftTransform(BaseModel):
    """A similarity transform of the item, relative to the suggested placement."""

    model_config = ConfigDict(allow_inf_nan=False, extra="forbid")
    x: float = Field(0, description="Translation to the right, in base pixels.")
    y: float = Field(0, description="Translation downward, in base pixels.")
    zoom: float = Field(1, description="Scale factor about the center of the item's box.")
    angle: float = Field(0, ge=-360, le=360, description="Rotation in degrees, clockwise.")


class DraftResponse(BaseModel):
    id: str
    box: FloatBox = Field(description="The suggested box of the item, in base pixels.")
    stage: FloatBox = Field(description="The bounds for the item's center, in base pixels.")
    zooms: tuple[float, float] = Field(description="The minimum and maximum zoom.")
    has_heatmap: bool


class ErrorResponse(BaseModel):
    detail: str


ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorResponse, "description": "The cause of the error, and how to fix it."}
}


class ImageResponse(Response):
    media_type = "image/png"

    @classmethod
    def from_pixels(
        cls,
        pixels: np.ndarray,
        file_format: str = "png",
        background: tuple[int, int, int] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> ImageResponse:
        """Encode uint8 `pixels` (H, W) or (H, W, 3 or 4). `background` applies only to the latter."""
        if background and pixels.ndim == 3:
            pixels = flatten_alpha(pixels, background)
        return cls(encode_image(pixels, f".{file_format}"), 200, headers, f"image/{file_format}")


def read_upload(field: str, upload: UploadFile) -> np.ndarray:
    filename = (upload.filename or "")[:_MAX_FILENAME_LENGTH]
    return read_image(NamedFile(upload.file, f"The `{field}` upload '{filename}'"))


def parse_box(field: str, text: str | None) -> list[float] | None:
    if text is None:
        return None
    x0, y0, x1, y1 = box = parse_coordinates(field, text, "box")
    if not (x1 - x0 >= 1 and y1 - y0 >= 1 and max(map(abs, box)) <= _MAX_COORDINATE):
        raise UsageError(
            f"`{field}` must span at least one pixel and lie within ±{_MAX_COORDINATE}, got '{text}'."
        )
    return box


def parse_css_color(field: str, text: str | None) -> tuple[int, int, int] | None:
    """Unlike `--background`, the field is never a path, which would let a client read the server's images."""
    if text is None:
        return None
    try:
        red, green, blue = bytes(ImageColor.getrgb(text)[:3])
    except ValueError, OverflowError:
        raise UsageError(f"`{field}` must be a CSS color such as white or #20a0ff, got '{text}'.") from None
    return red, green, blue


def parse_rgba(field: str, text: str) -> tuple[int, ...]:
    try:
        channels = tuple(bytes(map(int, text.split(","))))
    except ValueError:
        channels = ()
    if len(channels) not in (3, 4):
        raise UsageError(f"`{field}` must be r,g,b or r,g,b,a, each from 0 to 255, got '{text}'.")
    return channels
