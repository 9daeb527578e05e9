"""Materials of the procedural meshes: color palettes and the grayscale textures that multiply them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache
from typing import Self

import cv2
import numpy as np

TILE_SIZE = 128
WOOD_COLORS = ("e0b883", "cf9c5f", "b87d45", "9c6238", "7d4a2d", "a8563a", "e8cda0")
LACQUER_COLORS = ("f1ece0", "4d8f9c", "c9503f", "e9b949", "7fa074", "3f5f8f", "4a4e57", "e08e5b", "a9c6cf")
METAL_COLORS = ("c3c8ce", "565b63", "cf8f5e", "d1b066")

_BRIGHTNESS_JITTER = (0.94, 1.04)
_CHANNEL_JITTER = (-0.015, 0.015)
_WOOD_PROBABILITY = 0.62


class Pattern(IntEnum):
    """An index into `build_pattern_tiles()`."""

    PLAIN = 0
    GRAIN = 1
    WICKER = 2
    PLAIT = 3
    ROPE = 4
    CREST = 5
    WAVE = 6
    PRINT = 7


@dataclass(frozen=True)
class Material:
    color: tuple[float, ...]  # RGB in [0, 1]
    pattern: Pattern = Pattern.PLAIN
    gloss: float = 0.0  # specular strength in [0, 1]

    def scale_brightness(self, factor: float) -> Self:
        return replace(self, color=tuple(channel * factor for channel in self.color))


def sample_choice[Option](rng: np.random.Generator, options: Sequence[Option]) -> Option:
    """Draw an element uniformly. Unlike `rng.choice`, this does not convert `options` to an array."""
    return options[int(rng.integers(len(options)))]


def sample_material(
    rng: np.random.Generator, palette: Sequence[str], pattern: Pattern = Pattern.PLAIN, gloss: float = 0.05
) -> Material:
    """Draw a hex color from `palette` and apply a small color jitter."""
    color = np.array(list(bytes.fromhex(sample_choice(rng, palette)))) / 255
    jittered = color * rng.uniform(*_BRIGHTNESS_JITTER) + rng.uniform(*_CHANNEL_JITTER, 3)
    return Material(tuple(jittered), pattern, gloss)


def sample_wood_or_lacquer(rng: np.random.Generator) -> Material:
    if rng.random() < _WOOD_PROBABILITY:
        return sample_material(rng, WOOD_COLORS, Pattern.GRAIN)
    return sample_material(rng, LACQUER_COLORS)


@cache
def build_pattern_tiles() -> np.ndarray:
    """Return tileable gains near 1: (len(Pattern), TILE_SIZE, TILE_SIZE) float32, indexed [pattern, v, u]."""
    v, u = (np.mgrid[:TILE_SIZE, :TILE_SIZE] + 0.5) / TILE_SIZE
    tau = 2 * np.pi
    warped_v = v + 0.018 * np.sin(tau * (u + 2 * v)) + 0.008 * np.sin(tau * (2 * u - 3 * v))
    grain = 0.98 + sum(0.022 * np.sin(tau * frequency * warped_v + frequency) for frequency in (3, 8, 13, 21))
    sine_u, sine_v = np.abs(np.sin(tau * u)), np.abs(np.sin(tau * v))
    wicker = 0.56 + 0.62 * sine_v**0.6 * (0.3 + 0.7 * np.abs(np.sin(np.pi * (u + (v > 0.5) / 2))) ** 0.8)
    plait = 0.55 + np.where((u > 0.5) ^ (v > 0.5), 0.6 * sine_u**0.4 * sine_v**0.2, 0.45 * sine_v**0.4)
    rope = 0.6 + 0.5 * np.abs(np.sin(np.pi * (u + v))) ** 0.7
    wave = np.where(np.abs(v - 0.5 - 0.13 * np.sin(tau * u)) < 0.13, 2.1, 1.0)
    crest, text = _draw_label_tile(has_crest=True), _draw_label_tile(has_crest=False)
    return np.array([np.ones_like(u), grain, wicker, plait, rope, crest, wave, text], np.float32)


def _draw_label_tile(has_crest: bool) -> np.ndarray:
    """Draw a bottle label, with bars in place of text: (TILE_SIZE, TILE_SIZE) in [0, 1]."""
    tile = np.full((TILE_SIZE, TILE_SIZE), 255, np.uint8)
    bars = [(8, 64, 3), (118, 64, 3), (26, 14, 3), (40, 24, 5)]
    if has_crest:
        cv2.ellipse(tile, (64, 82), (19, 22), 0, 0, 360, (110,), -1)
        cv2.ellipse(tile, (64, 82), (10, 12), 0, 0, 360, (235,), -1)
    else:
        bars += [(72, 30, 18), (98, 18, 4)]
    for row, half_width, thickness in bars:
        tile[row : row + thickness, 64 - half_width : 64 + half_width] = 100
    return cv2.blur(tile, (3, 3)) / 255
