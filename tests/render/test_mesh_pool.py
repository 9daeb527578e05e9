"""Reading the user's meshes, in the formats that modeling tools export."""

import numpy as np
import pytest
import trimesh
from PIL import Image

from photograft.errors import DataError
from photograft.render.mesh_pool import read_mesh
from photograft.render.rasterizer import render_centered
from photograft.render.tasks import TASKS

GREEN = (0, 200, 0, 255)


@pytest.mark.parametrize(
    ("name", "color_source"),
    [
        ("a.glb", "vertex"),
        ("a.ply", "face"),
        ("a.glb", "material"),
        ("a.glb", "texture"),
        ("a.obj", "texture"),
    ],
)
def test_read_mesh_preserves_color_and_moves_bottom_center_to_origin(tmp_path, name, color_source):
    box = trimesh.creation.box((2, 4, 6)).apply_translation((7, 8, 9))
    if color_source == "texture":
        box.visual = trimesh.visual.TextureVisuals(
            np.full((8, 2), 0.5), image=Image.new("RGBA", (4, 4), GREEN)
        )
    elif color_source == "material":
        box.visual = trimesh.visual.TextureVisuals(
            material=trimesh.visual.material.PBRMaterial(baseColorFactor=GREEN)
        )
    else:
        setattr(box.visual, f"{color_source}_colors", GREEN)
    box.export(tmp_path / name)
    mesh = read_mesh(tmp_path / name)
    assert np.allclose(mesh.compute_bounds(), [(-1, 0, -3), (1, 4, 3)])
    red, green, blue, _ = render_centered(mesh, 16)[8, 8]
    assert green > 120 > 20 > max(red, blue)


def test_read_mesh_renders_inverted_winding_alike(tmp_path):
    sphere = trimesh.creation.icosphere(2)
    sphere.export(tmp_path / "outward.stl")
    sphere.invert()
    sphere.export(tmp_path / "inverted.stl")
    outward, inverted = (
        render_centered(read_mesh(tmp_path / name), 24).astype(int)
        for name in ("outward.stl", "inverted.stl")
    )
    assert np.abs(outward - inverted).mean() < 0.5


def test_desk_in_centimeters_is_scaled_and_rotated_toward_its_chair(tmp_path):
    tabletop = trimesh.creation.box(bounds=[(-60, 72, -40), (60, 75, 40)])
    (tabletop + trimesh.creation.box(bounds=[(-60, 0, -40), (60, 72, -38)])).export(tmp_path / "desk.obj")
    _, y, z = TASKS["chair-table"].base.normalize_mesh(read_mesh(tmp_path / "desk.obj")).triangles.T
    assert 0.7 < y.max() < 0.85
    assert (z[y < 0.1] > 0).all()


@pytest.mark.parametrize(
    ("name", "content"), [("a.glb", "junk"), ("a.obj", ""), ("a.obj", "v 0 0 0\nv 1 0 0\nv 0 0 1\nf 1 2 3")]
)
def test_read_mesh_error_names_invalid_file(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(DataError, match=name):
        read_mesh(tmp_path / name)
