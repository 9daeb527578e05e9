"""Self-contained HTML pages with tables, curves and images."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path

import numpy as np

from photograft.filesystem import write_bytes
from photograft.image.codecs import encode_image
from photograft.image.resample import limit_longest_side

_MAX_IMAGE_SIDE = 640


@dataclass(frozen=True)
class Figure:
    images: Sequence[np.ndarray]
    caption: str = ""


@dataclass(frozen=True)
class Chart:
    title: str
    points: Sequence[tuple[int, float]]

    @property
    def max_value(self) -> float:
        return max(value for _, value in self.points)

    @property
    def svg_points(self) -> str:
        """Polyline coordinates in a 300 x 100 viewport, with zero at the bottom."""
        last_step, max_value = max(self.points[-1][0], 1), self.max_value or 1
        return " ".join(
            f"{300 * step / last_step:.1f},{100 - 100 * value / max_value:.1f}" for step, value in self.points
        )


@dataclass(frozen=True)
class Section:
    title: str
    text: str = ""
    table: Mapping[str, object] = field(default_factory=dict)
    charts: Sequence[Chart] = ()
    figures: Sequence[Figure] = ()
    code: str = ""


def write_page(path: Path, title: str, sections: Sequence[Section]) -> None:
    write_bytes(path, encode_page(title, sections))


def encode_page(title: str, sections: Sequence[Section]) -> bytes:
    import jinja2

    template = jinja2.Template(files(__package__).joinpath("page.html").read_text("utf-8"), autoescape=True)
    html = template.render(title=title, sections=sections, data_url=_encode_data_url)
    return html.encode(errors="replace")


def _encode_data_url(image: np.ndarray) -> str:
    image_format = "png" if image.shape[2:] == (4,) else "jpeg"
    encoded = encode_image(limit_longest_side(image, _MAX_IMAGE_SIDE), "." + image_format)
    return f"data:image/{image_format};base64,{base64.b64encode(encoded).decode()}"
