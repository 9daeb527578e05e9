"""Procedural chairs and tables, in meters, standing on the origin. `x` and `z` are half extents."""

import numpy as np

from photograft.render.materials import (
    METAL_COLORS,
    Material,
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

_FABRIC_COLORS = ("b8433a", "3f6f8f", "d9a441", "5f8560", "e6dcc6", "6b5a86", "d98668", "55595f")
_BACKREST_STYLES = ("ladder", "slats", "spindles", "cross", "splat", "padded", "band", "hoop")
_TABLE_STYLES = ("apron", "apron", "turned", "splayed", "pedestal", "trestle", "desk")
_LEG_TAPERS = (1, 0.8, 0.6)
# The profile of a turned leg, in fractions of the leg's width and height.
_TURNED_LEG_RADII = np.array([0, 0.25, 0.4, 0.28, 0.45, 0.62, 0.35, 0.6, 0.6])
_TURNED_LEG_HEIGHTS = np.array([0, 0, 0.08, 0.13, 0.4, 0.66, 0.76, 0.82, 1])


def make_chair(rng: np.random.Generator) -> Mesh:
    frame_material = sample_wood_or_lacquer(rng)
    has_cushion = rng.random() < 0.45
    cushion_material = sample_material(rng, _FABRIC_COLORS, gloss=0) if has_cushion else frame_material
    x, z, seat_y = rng.uniform(0.18, 0.22), rng.uniform(0.18, 0.21), rng.uniform(0.42, 0.46)
    leg_width, segment_count = rng.uniform(0.034, 0.05), sample_choice(rng, [4, 8])
    splay = sample_choice(rng, [0, 0.015, 0.05])
    leg_tops = mirror_points((x, seat_y - 0.02, z), (x, seat_y - 0.02, -z))
    leg_bottoms = leg_tops * (1, 0, 1) + splay * np.sign(leg_tops) * (1, 0, 1)
    section = make_superellipse(24, sample_choice(rng, [5, 8, 16]), (z + 0.04) / (x + 0.04))
    leg_material = sample_material(rng, METAL_COLORS, gloss=0.3) if rng.random() < 0.15 else frame_material
    taper = sample_choice(rng, _LEG_TAPERS)
    legs = make_struts(leg_tops, leg_bottoms, leg_width, segment_count=segment_count, taper=taper)
    seat = make_slab(seat_y - 0.04, seat_y, x + 0.04, section)
    parts = [legs.apply_material(leg_material), seat.apply_material(frame_material)]
    if has_cushion:
        cushion = make_slab(seat_y, seat_y + 0.04, x + 0.025, section, 0.022)
        parts.append(cushion.apply_material(cushion_material))
    if rng.random() < 0.6:
        joints = leg_bottoms + (leg_tops - leg_bottoms) * rng.uniform(0.3, 0.55)
        stretcher_count = sample_choice(rng, [2, 4])
        starts, ends = joints[[0, 2, 0, 1][:stretcher_count]], joints[[1, 3, 2, 3][:stretcher_count]]
        stretchers = make_struts(starts, ends, leg_width * 0.58, segment_count=segment_count, width_axis=UP)
        parts.append(stretchers.apply_material(leg_material))
    recline_degrees, back_height = rng.uniform(4, 14), rng.uniform(0.38, 0.58)
    back = _make_chair_back(rng, x, back_height, leg_width, segment_count, frame_material, cushion_material)
    parts.append(back.rotate(make_rotation("x", -recline_degrees)).translate((0, seat_y - 0.02, -z)))
    if rng.random() < 0.25:
        armrest_y = seat_y + 0.17
        fronts = mirror_points((x + 0.015, armrest_y, z * 0.7))
        rears = mirror_points((x, armrest_y, -z - 0.19 * np.tan(np.radians(recline_degrees))))
        armrests = make_struts(rears, fronts + np.array([0, 0, 0.04]), 0.052, 0.026)
        supports = make_struts(fronts - 0.18 * UP, fronts, leg_width * 0.75, segment_count=segment_count)
        parts += [armrests.apply_material(frame_material), supports.apply_material(frame_material)]
    return concatenate_meshes(*parts).apply_ambient_occlusion(seat_y, 0.8)


def _make_chair_back(
    rng: np.random.Generator,
    x: float,
    height: float,
    post_width: float,
    segment_count: int,
    frame_material: Material,
    cushion_material: Material,
) -> Mesh:
    """Build a backrest in the XY plane, with the seat at y = 0."""

    def make_rails(heights: np.ndarray | list[float], width: float, depth: float = 0.02) -> Mesh:
        centers = np.outer(heights, UP)
        return make_struts(centers - (x, 0, 0), centers + np.array([x, 0, 0]), width, depth, width_axis=UP)

    style = sample_choice(rng, _BACKREST_STYLES)
    if style == "hoop":
        angles = np.linspace(0, np.pi, 13)
        arch = np.stack([x * np.cos(angles), height - x + x * np.sin(angles), 0 * angles], 1)
        hoop = make_tube(np.array([(x, 0, 0), *arch, (-x, 0, 0)]), post_width / 2, (0, 0, 1))
        spindle_tops = arch[sample_choice(rng, [[3, 5, 7, 9], [4, 6, 8], [3, 4, 5, 6, 7, 8, 9]])]
        spindles = make_struts(spindle_tops * (0.75, 0, 1), spindle_tops, 0.02, segment_count=6)
        return concatenate_meshes(hoop, spindles).apply_material(frame_material)
    post_ends = mirror_points((x, 0, 0)), mirror_points((x, height, 0))
    posts = make_struts(*post_ends, post_width, segment_count=segment_count, taper=0.8)
    bottom, top = rng.uniform(0.1, 0.16), height - 0.05
    if style in ("padded", "band"):
        half_height = (height - bottom) / 2 if style == "padded" else rng.uniform(0.07, 0.11)
        pad = make_slab(-0.005, 0.045, x + 0.03, make_superellipse(24, 7, half_height / (x + 0.03)), 0.016)
        pad = pad.rotate(make_rotation("x", 90)).translate((0, height - half_height + 0.02, 0))
        return concatenate_meshes(posts.apply_material(frame_material), pad.apply_material(cushion_material))
    if style == "ladder":
        infill = make_rails(np.linspace(bottom + 0.03, top, rng.integers(3, 6))[:-1], rng.uniform(0.03, 0.05))
    elif style == "cross":
        diagonals = make_struts(mirror_points((x, bottom, 0)), mirror_points((-x, top, 0)), 0.034, 0.015)
        infill = concatenate_meshes(diagonals, make_rails([bottom], 0.04))
    else:
        slat_count = 1 if style == "splat" else int(rng.integers(3, 6))
        positions = np.outer(np.linspace(-x, x, slat_count + 2)[1:-1], (1, 0, 0))
        slat_width = 0.02 if style == "spindles" else 0.15 / slat_count
        taper = 1.2 if slat_count == 1 else 1
        slats = make_struts(positions + bottom * UP, positions + top * UP, slat_width, 0.016, taper=taper)
        infill = concatenate_meshes(slats, make_rails([bottom], 0.036))
    top_rail = make_rails([top], rng.uniform(0.05, 0.09), 0.024)
    return concatenate_meshes(posts, infill, top_rail).apply_material(frame_material)


def make_table(rng: np.random.Generator) -> Mesh:
    """Build a table whose chair belongs on its -Z side."""
    top_material = sample_wood_or_lacquer(rng)
    materials = [top_material, top_material, sample_wood_or_lacquer(rng), sample_material(rng, METAL_COLORS)]
    frame_material = sample_choice(rng, materials).scale_brightness(0.92)
    height, thickness = rng.uniform(0.72, 0.77), rng.uniform(0.025, 0.05)
    style = sample_choice(rng, _TABLE_STYLES)
    is_round = style == "pedestal" or (style in ("splayed", "turned") and rng.random() < 0.45)
    x = rng.uniform(0.45, 0.58) if is_round else rng.uniform(0.55 if style == "desk" else 0.48, 0.72)
    z = x * sample_choice(rng, [1, 1, 0.8]) if is_round else rng.uniform(0.32, 0.44)
    frame_height = height - thickness
    section = make_superellipse(48, 2 if is_round else sample_choice(rng, [7, 16, 200]), z / x)
    top = make_slab(frame_height, height, x, section).apply_material(top_material)
    frame_x, frame_z = (x * 0.62, z * 0.62) if is_round else (x - 0.085, z - 0.075)
    frame = _make_table_frame(rng, style, frame_x, frame_height, frame_z).apply_material(frame_material)
    return concatenate_meshes(top, frame.apply_ambient_occlusion(frame_height, 0.85))


def _make_table_frame(rng: np.random.Generator, style: str, x: float, height: float, z: float) -> Mesh:
    leg_tops = np.array([(x, height, z), (x, height, -z), (-x, height, -z), (-x, height, z)])
    leg_bottoms, leg_width = leg_tops * (1, 0, 1), rng.uniform(0.05, 0.08)
    front_bottoms, rear_bottoms = leg_bottoms[[0, 3]], leg_bottoms[[1, 2]]
    if style == "pedestal":
        column = [(leg_width * 0.7, 0.2), (leg_width * 1.1, 0.36), (leg_width * 0.6, 0.55), (0.08, height)]
        if rng.random() < 0.5:
            disk = [(0, 0), (x * 0.9, 0), (x * 0.9, 0.025), (0.06, 0.09)]
            return make_lathe([*disk, *column], make_superellipse(24))
        legs = make_struts(0.24 * UP, leg_bottoms * 0.8 + 0.02 * UP, 0.07, 0.045, taper=0.7, width_axis=UP)
        return concatenate_meshes(make_lathe([(0, 0.16), *column], make_superellipse(12)), legs)
    if style == "splayed":
        starts, ends = leg_tops * (0.86, 0.99, 0.8), leg_bottoms * 1.06
        return make_struts(starts, ends, leg_width, segment_count=8, taper=0.5)
    if style == "trestle":
        centers = mirror_points((x, height / 2, 0))
        if rng.random() < 0.6:  # crossed legs
            legs = make_struts(leg_tops - 0.015 * UP, leg_bottoms * (1, 1, -1) + 0.015 * UP, 0.045, leg_width)
        else:
            legs = concatenate_meshes(
                make_struts(centers * (1, 0, 1), centers * (1, 2, 1), 0.04, z * 0.7),
                make_struts(front_bottoms + 0.03 * UP, rear_bottoms + 0.03 * UP, 0.07, 0.06),
            )
        return concatenate_meshes(legs, make_struts(centers[0], centers[1], 0.06, 0.035, width_axis=UP))
    apron_corners = leg_tops - 0.03 * UP
    parts = [make_struts(apron_corners, np.roll(apron_corners, 1, 0), 0.06, 0.022, width_axis=UP)]
    if style == "turned":
        profile = np.stack([_TURNED_LEG_RADII * leg_width, _TURNED_LEG_HEIGHTS * height], 1)
        leg = make_lathe(profile, make_superellipse(10))
        return concatenate_meshes(*parts, *(leg.translate(position) for position in leg_bottoms))
    parts.append(make_struts(leg_tops, leg_bottoms, leg_width, taper=sample_choice(rng, _LEG_TAPERS)))
    if style == "desk":
        parts += _make_drawers(rng, x, height, z)
    elif rng.random() < 0.5:
        parts.append(make_struts(front_bottoms + 0.18 * UP, rear_bottoms + 0.18 * UP, leg_width * 0.5))
    return concatenate_meshes(*parts)


def _make_drawers(rng: np.random.Generator, x: float, height: float, z: float) -> list[Mesh]:
    """Build one to three drawers, with their knobs, at the left or right end of a desk."""
    center_x = (x - 0.09) * sample_choice(rng, [-1, 1])
    center_heights = height - 0.085 - 0.14 * np.arange(rng.integers(1, 4))
    centers = np.outer(center_heights, UP) + np.array([center_x, 0, 0])
    knob_offset = np.array([0, 0, z + 0.04])
    return [
        make_struts(centers - 0.064 * UP, centers + 0.064 * UP, 0.2, 2 * z + 0.03),
        make_struts(centers - knob_offset, centers + knob_offset, 0.03, segment_count=6),
    ]
