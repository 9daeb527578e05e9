"""Fixtures shared by the generation tests."""

import pytest

from tests.generation.helpers import LARGE_ITEMS, MARKER_POSITIONS, make_item, write_inputs
from tests.helpers.scenes import draw_boot, draw_marker_scene, save_image


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("inputs"))


@pytest.fixture(scope="module")
def reference_directory(run, inputs, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("reference")
    assert run("generate", *inputs, "-n", 12, "-o", output_directory, *LARGE_ITEMS).status == 0
    return output_directory


@pytest.fixture
def command(tmp_path):
    return ["generate", *write_inputs(tmp_path, size=(64, 48)), "-o", tmp_path / "out"]


@pytest.fixture
def marker_inputs(tmp_path):
    save_image(tmp_path / "bases/a.png", draw_marker_scene(marker_centers=MARKER_POSITIONS))
    save_image(tmp_path / "items/boot/a.png", draw_boot(2))
    save_image(tmp_path / "items/ring/a.png", make_item("ring"))
    return ["--bases", tmp_path / "bases", "--items", tmp_path / "items", "-o", tmp_path / "out"]
