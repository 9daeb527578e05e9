"""Procedural bottles (one unit tall) and baskets (about two units wide), standing on the origin."""

from dataclasses import dataclass, replace

import numpy as np

from photograft.render.materials import (
    LACQUER_COLORS,
    METAL_COLORS,
    WOOD_COLORS,
    Material,
    Pattern,
    sample_choice,
    sample_material,
    sample_wood_or_lacquer,
)
from photograft.render.mesh import (
    UP,
    Mesh,
    concatenate_meshes,
    make_lathe,
    make_rotation,
    make_slab,
    make_struts,
    make_superellipse,
    make_tube,
    mirror_points,
)

_WINE_COLORS = ("24603a", "4a1c2b", "6f8a35", "7a4218", "1f4436", "d9c26e", "e39a8c")
_DRINK_COLORS = ("f08a24", "59b04f", "7cc4e0", "5a2f1c", "d6403c", "efcf45", "2f66b8")
_PRESERVE_COLORS = ("b32b3a", "e8a226", "5b2a5e", "86a444", "f2eee2", "df6b2c")
_SPIRIT_COLORS = ("c47a22", "2a5fb0", "57b5ad", "8f4a1a", "7d58a8", "b5d8d4")
_PAPER_COLORS = ("f7f1de", "fbfaf5", "f0dfb4", "f5e3d5", "e3eef0")
_INK_COLORS = ("c8322d", "24509e", "e0a526", "237a4b", "33343b", "d9642a")
_STRAW_COLORS = ("e6bf7e", "d9a25b", "c48748", "efd9a7", "a96c3c", "dcae6e")
_CERAMIC_COLORS = ("f3eee2", "e9dcc0")
_FLOOR_HEIGHT = 0.07


@dataclass(frozen=True)
class _BottleStyle:
    """Lengths are fractions of the bottle's height. `neck_ratio` and `waist_inset` are of `radius`."""

    radius: float
    shoulder_height: float
    shoulder_length: float
    neck_ratio: float
    cap_length: float
    glass_colors: tuple[str, ...]
    waist_inset: float = 0
    exponent: float = 2  # of the superelliptic cross-section
    depth_ratio: float = 1


_BOTTLE_STYLES = (
    _BottleStyle(0.125, 0.58, 0.15, 0.37, 0.17, _WINE_COLORS),  # claret
    _BottleStyle(0.14, 0.44, 0.36, 0.33, 0.15, _WINE_COLORS),  # burgundy
    _BottleStyle(0.135, 0.52, 0.24, 0.42, 0.035, _WINE_COLORS[:4]),  # beer
    _BottleStyle(0.15, 0.60, 0.30, 0.37, 0.06, _DRINK_COLORS, waist_inset=0.14),  # soda
    _BottleStyle(0.16, 0.68, 0.22, 0.42, 0.07, _DRINK_COLORS),  # juice
    _BottleStyle(0.25, 0.74, 0.14, 0.78, 0.11, _PRESERVE_COLORS),  # jar
    _BottleStyle(0.18, 0.54, 0.32, 0.58, 0.06, _PRESERVE_COLORS),  # milk
    _BottleStyle(0.23, 0.60, 0.17, 0.27, 0.10, _SPIRIT_COLORS, exponent=2.8, depth_ratio=0.62),  # flask
    _BottleStyle(0.155, 0.62, 0.12, 0.38, 0.09, _SPIRIT_COLORS, exponent=4),  # square
)


def make_bottle(rng: np.random.Generator) -> Mesh:
    style = sample_choice(rng, _BOTTLE_STYLES)
    radius = style.radius * rng.uniform(0.92, 1.15)
    neck_radius = radius * style.neck_ratio * rng.uniform(0.92, 1.1)
    shoulder_y = style.shoulder_height + rng.uniform(-0.04, 0.01)
    cap_y = 1 - style.cap_length
    section = make_superellipse(24, style.exponent, style.depth_ratio)

    label_bottom = 0.36 if style.waist_inset else rng.uniform(0.12, 0.24)
    label_top = shoulder_y - rng.uniform(0.02, 0.07)
    fractions = np.linspace(0, 1, 8)
    shoulder_radii = radius + (neck_radius - radius) * ((1 - np.cos(np.pi * fractions**1.25)) / 2)
    profile = [
        *[(0, 0), (radius * 0.8, 0), (radius * 0.96, 0.012), (radius, 0.04)],
        (radius * (1 - style.waist_inset), label_bottom * 0.6),
        *[(radius, label_bottom), (radius, shoulder_y - 0.02)],
        *zip(shoulder_radii, shoulder_y + style.shoulder_length * fractions, strict=True),
        (neck_radius * 0.95, cap_y + 0.01),
    ]
    body = make_lathe(profile, section).apply_material(sample_material(rng, style.glass_colors, gloss=0.8))

    cap_radius = neck_radius + 0.007
    cap_profile = [(0, cap_y), (cap_radius, cap_y), (cap_radius, 0.99), (cap_radius - 0.008, 1), (0, 1)]
    cap_material = sample_material(rng, _INK_COLORS + METAL_COLORS, gloss=0.45)
    cap = make_lathe(cap_profile, section).apply_material(cap_material)
    parts = [body.apply_ambient_occlusion(0.5, 0.8), cap]
    if rng.random() < 0.92:
        parts += _make_bottle_label(rng, style, section, radius, label_bottom, label_top)
    return concatenate_meshes(*parts).rotate(make_rotation("y", rng.uniform(-30, 30)))


def _make_bottle_label(
    rng: np.random.Generator,
    style: _BottleStyle,
    section: np.ndarray,
    radius: float,
    bottom: float,
    top: float,
) -> list[Mesh]:
    style_pattern = Pattern.WAVE if style.glass_colors is _DRINK_COLORS else Pattern.CREST
    pattern = sample_choice(rng, [Pattern.CREST, Pattern.PRINT, style_pattern])
    palette = _INK_COLORS if pattern is Pattern.WAVE else _PAPER_COLORS
    paper = sample_material(rng, palette, pattern, gloss=0.1)
    label = make_lathe([(radius + 0.004, bottom), (radius + 0.004, top)], section)
    parts = [label.apply_material(paper, (4 if style.exponent > 3 else 3, 1))]
    if rng.random() < 0.6:
        band = make_lathe([(radius + 0.007, top - 0.03), (radius + 0.007, top + 0.005)], section)
        parts.append(band.apply_material(sample_material(rng, _INK_COLORS)))
    return parts


def make_basket(rng: np.random.Generator) -> Mesh:
    builders = [_make_woven_basket] * 4
    builders += [_make_slatted_basket, _make_wire_basket, _make_bowl, _make_pail, _make_crate]
    build = sample_choice(rng, builders)
    height = rng.uniform(1.0, 1.45)
    return build(rng, height).apply_ambient_occlusion(height, 0.86)


def _make_woven_basket(rng: np.random.Generator, height: float) -> Mesh:
    section = make_superellipse(32, sample_choice(rng, [2, 2, 3, 5]), rng.uniform(0.78, 1))
    pattern = sample_choice(rng, [Pattern.WICKER, Pattern.WICKER, Pattern.PLAIT])
    straw = sample_material(rng, _STRAW_COLORS, pattern, gloss=0)
    profile = _make_wall_profile(height, rng.uniform(0.68, 0.88), rng.uniform(0, 0.13))
    u_repeats = int(rng.integers(12, 19))
    v_repeats = rng.integers(6, 9) if pattern is Pattern.WICKER else u_repeats * height / 5.5
    stripe = sample_material(rng, LACQUER_COLORS, pattern) if rng.random() < 0.5 else straw
    stripe_index = int(rng.integers(2, 5))
    bands = (
        (profile[: stripe_index + 1], straw),
        (profile[stripe_index : stripe_index + 2], stripe),
        (profile[stripe_index + 1 :], straw),
    )
    wall = [
        make_lathe(band, section).apply_material(
            material, (u_repeats, round(v_repeats / 6 * (len(band) - 1)))
        )
        for band, material in bands
    ]
    lining = _make_lining(profile, section).apply_material(
        straw.scale_brightness(0.8), (u_repeats, v_repeats * 1.5)
    )
    rope = replace(straw, pattern=Pattern.ROPE).scale_brightness(rng.uniform(0.8, 1))
    return concatenate_meshes(
        *wall,
        lining.apply_ambient_occlusion(height, 0.6),
        _make_hoop(section, 1, height, 0.07).apply_material(rope, (1, 36)),
        _make_hoop(section, profile[0, 0], 0.05, 0.05).apply_material(rope, (1, 30)),
        *_make_handles(rng, height, 0.055, rope),
    )


def _make_slatted_basket(rng: np.random.Generator, height: float) -> Mesh:
    slat_count, bottom_radius = int(rng.integers(14, 22)), rng.uniform(0.68, 0.85)
    ring, section = make_superellipse(slat_count)[:-1], make_superellipse(28)
    wood = sample_material(rng, WOOD_COLORS, Pattern.GRAIN)
    trim = sample_material(rng, LACQUER_COLORS + METAL_COLORS, gloss=0.15)
    slat_width = 2 * np.pi * bottom_radius / slat_count * rng.uniform(0.6, 0.85)
    starts, ends = ring * bottom_radius, ring * 0.97 + height * UP
    slats = make_struts(starts, ends, slat_width, 0.035, taper=1.25, width_axis=np.cross(UP, ring))
    floor = make_slab(0, _FLOOR_HEIGHT, bottom_radius, section)
    parts = [slats.apply_material(wood, (0.3, 0.2)), floor.apply_material(wood.scale_brightness(0.75))]
    for fraction in (0.12, 0.55, 0.97):
        radius, y = bottom_radius + (0.97 - bottom_radius) * fraction + 0.025, height * fraction
        band = [(radius, y - 0.06), (radius + 0.03, y - 0.06), (radius + 0.045, y + 0.06), (radius, y + 0.06)]
        parts.append(make_lathe([*band, band[0]], section).apply_material(trim))
    return concatenate_meshes(*parts, *_make_handles(rng, height, 0.035, trim))


def _make_wire_basket(rng: np.random.Generator, height: float) -> Mesh:
    exponent, z_radius = sample_choice(rng, [2, 2, 5]), rng.uniform(0.8, 1)
    ring = make_superellipse(int(rng.integers(22, 32)), exponent, z_radius)[:-1]
    section = make_superellipse(28, exponent, z_radius)
    bottom_radius = rng.uniform(0.7, 0.88)
    metal = sample_material(rng, METAL_COLORS + LACQUER_COLORS[1:6], gloss=0.3)
    shifts = sample_choice(rng, [(0,), (-2, 2)])  # upright wires, or a diagonal lattice
    starts = np.tile(ring, (len(shifts), 1)) * bottom_radius + 0.04 * UP
    ends = np.concatenate([np.roll(ring, shift, 0) for shift in shifts]) + height * UP
    hoops = [
        _make_hoop(section, bottom_radius + (1 - bottom_radius) * fraction, height * fraction, 0.022)
        for fraction in np.linspace(0, 1, 2 if len(shifts) > 1 else rng.integers(4, 7))[1:-1]
    ]
    wires = [make_struts(starts, ends, 0.042, segment_count=5), *hoops, _make_hoop(section, 1, height, 0.05)]
    floor = make_slab(0, _FLOOR_HEIGHT, bottom_radius + 0.03, section)
    return concatenate_meshes(
        *(wire.apply_material(metal) for wire in wires),
        floor.apply_material(metal.scale_brightness(0.85)),
        *_make_handles(rng, height, 0.035, metal),
    )


def _make_bowl(rng: np.random.Generator, height: float) -> Mesh:
    section, glaze = make_superellipse(36), sample_material(rng, LACQUER_COLORS, gloss=0.4)
    profile = _make_wall_profile(height * 0.8, rng.uniform(0.5, 0.6), rng.uniform(0.15, 0.22))
    ceramic = sample_material(rng, _CERAMIC_COLORS, gloss=0.2)
    trim = sample_material(rng, LACQUER_COLORS, gloss=0.4)
    band = make_lathe(profile[4:6] + np.array([0.008, 0]), section)
    return concatenate_meshes(
        make_lathe(profile, section).apply_material(glaze),
        band.apply_material(sample_choice(rng, [glaze, trim, ceramic])),
        _make_lining(profile, section).apply_material(ceramic).apply_ambient_occlusion(height, 0.7),
        _make_hoop(section, 0.98, profile[-1, 1], 0.04).apply_material(trim),
    )


def _make_pail(rng: np.random.Generator, height: float) -> Mesh:
    section = make_superellipse(32, 2, rng.uniform(0.82, 1))
    enamel = sample_material(rng, LACQUER_COLORS + METAL_COLORS, gloss=0.35)
    profile = _make_wall_profile(height, rng.uniform(0.7, 0.85), 0)
    metal = sample_material(rng, METAL_COLORS, gloss=0.3)
    lining = _make_lining(profile, section).apply_material(enamel.scale_brightness(0.82))
    return concatenate_meshes(
        make_lathe(profile, section).apply_material(enamel),
        lining.apply_ambient_occlusion(height, 0.55),
        *(_make_hoop(section, radius, y, 0.022).apply_material(enamel) for radius, y in profile[[1, 4]]),
        _make_hoop(section, 0.99, height, 0.045).apply_material(metal),
        *_make_handles(rng, height, 0.03, metal),
    )


def _make_crate(rng: np.random.Generator, height: float) -> Mesh:
    wood, x, z = sample_wood_or_lacquer(rng), 0.9, rng.uniform(0.62, 0.85)
    plank_count, gap_ratio = int(rng.integers(2, 5)), rng.uniform(0.12, 0.45)
    plank_width = height * 0.9 / (plank_count + (plank_count - 1) * gap_ratio)
    offsets = (np.arange(plank_count) * (1 + gap_ratio) + 0.5)[:, None, None] * plank_width * UP
    corners = np.array([(x, 0, z), (x, 0, -z), (-x, 0, -z), (-x, 0, z)])
    starts, ends = ((ring + offsets).reshape(-1, 3) for ring in (corners, np.roll(corners, 1, 0)))
    post_starts = corners - 0.05 * np.sign(corners)
    posts = make_struts(post_starts, post_starts + (height * 0.9 + 0.02) * UP, 0.17)
    return concatenate_meshes(
        make_struts(starts, ends, plank_width, 0.06, width_axis=UP).apply_material(wood),
        posts.apply_material(wood.scale_brightness(0.86)),
        make_struts((0, 0, 0), _FLOOR_HEIGHT * UP, 2 * x, 2 * z).apply_material(wood.scale_brightness(0.7)),
    )


def _make_wall_profile(height: float, bottom_radius: float, bulge: float) -> np.ndarray:
    """Return (radius, height) pairs (7, 2) from the bottom to the rim, whose radius is 1."""
    fractions = np.linspace(0, 1, 7)
    radii = bottom_radius + (1 - bottom_radius) * fractions + bulge * np.sin(np.pi * fractions**0.85)
    return np.stack([radii, fractions * height], 1)


def _make_lining(profile: np.ndarray, section: np.ndarray) -> Mesh:
    """Build the inner surface and floor of the wall with the outer `profile`."""
    inner_profile = profile[:0:-1] - np.array([0.04, 0])
    return make_lathe([*inner_profile, (profile[0, 0] - 0.02, _FLOOR_HEIGHT), (0, _FLOOR_HEIGHT)], section)


def _make_hoop(section: np.ndarray, radius: float, height: float, tube_radius: float) -> Mesh:
    return make_tube(section * radius + height * UP, tube_radius, UP)


def _make_handles(
    rng: np.random.Generator, height: float, tube_radius: float, material: Material
) -> list[Mesh]:
    """Build no handle, two side handles, or an arch that is tilted to leave clearance for a bottle."""
    angles = np.linspace(0, np.pi, 17)
    arc = np.stack([np.cos(angles), np.sin(angles), np.zeros_like(angles)], 1)
    quantile = rng.random()
    if quantile < 0.3:
        arch = make_tube(arc * (1, rng.uniform(1, 1.2), 1), tube_radius, (0, 0, 1))
        tilt = make_rotation("x", -rng.uniform(30, 48))
        return [arch.apply_material(material, (1, 20)).rotate(tilt).translate(height * UP)]
    if quantile < 0.65:
        handle = make_tube(arc[::2] * 0.3, tube_radius, (0, 0, 1)).apply_material(material, (1, 7))
        handle = handle.rotate(make_rotation("y", 90))
        return [handle.translate(position) for position in mirror_points((0.96, height, 0))]
    return []
