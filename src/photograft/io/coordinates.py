"""Parsing of comma-separated pixel coordinates, for the command line and the HTTP API."""

import math
from typing import Literal

from photograft.errors import UsageError

_FIELDS = {"point": ("x", "y"), "box": ("x0", "y0", "x1", "y1")}


def parse_coordinates(name: str, text: str, kind: Literal["point", "box"]) -> list[float]:
    """Return the finite coordinates of one `kind` in `text`. Errors name the parameter `name`."""
    try:
        values = [float(number) for number in text.split(",")]
    except ValueError:
        values = []
    if len(values) != len(_FIELDS[kind]) or not all(map(math.isfinite, values)):
        raise UsageError(
            f"`{name}` '{text}' is not a {kind}; expected the finite numbers {','.join(_FIELDS[kind])}."
        )
    return values
