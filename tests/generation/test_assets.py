"""Loading and validation of bases and items."""

import numpy as np
import pytest

from photograft import Cutout, Cutter, generate_dataset
from photograft.generation.assets import BaseAsset
from tests.generation.helpers import generate_expected_files, make_item, read_files, read_json, write_inputs
from tests.helpers.scenes import RecordingProgress, draw_background, save_image


@pytest.mark.slow
def test_items_beyond_memory_limit_give_same_images(run, command, tmp_path, monkeypatch):
    expected = generate_expected_files(run, command, tmp_path, "-n", 8)
    monkeypatch.setattr("photograft.generation.assets.MAX_RESIDENT_BYTES", 20_000)
    assert "items are reloaded" in run(*command, "-n", 8).out
    assert read_files(tmp_path / "out") == expected


@pytest.mark.slow
def test_base_is_loaded_once_per_group(run, command, monkeypatch):
    loaded_names, load_base = [], BaseAsset.load
    monkeypatch.setattr(
        BaseAsset, "load", lambda base: loaded_names.append(base.file.name) or load_base(base)
    )
    assert run(*command, "-n", 64).status == 0
    assert len(loaded_names) == 16 and len(set(loaded_names)) == 4


def test_unusable_inputs_are_reported_and_skipped(run, command, tmp_path):
    truncated_path = save_image(tmp_path / "bases/cut.jpg", draw_background(size=(300, 200)))
    truncated_path.write_bytes(truncated_path.read_bytes()[:-900])
    (tmp_path / "items/disc/empty.png").touch()
    (tmp_path / "items/notes.txt").touch()
    for name in ("bases/clear.png", "items/ring/clear.png"):
        save_image(tmp_path / name, np.zeros((9, 9, 4), np.uint8))
    status, _, error = run(*command, "-n", 5)
    assert status == 1 and len(read_json(tmp_path / "out")["images"]) == 5 and "4 skipped" in error
    assert all(name in error for name in ("cut.jpg", "empty.png", "bases/clear.png", "ring/clear.png"))


@pytest.mark.slow
def test_items_are_cut_once_and_low_confidence_is_reported(tmp_path, monkeypatch):
    write_inputs(tmp_path, items_per_category=0)
    widths = []

    def mock_cut(_, image):
        widths.append(image.shape[1])
        return Cutout(make_item("disc"), {10: 0, 20: 0.3, 30: 0.9}[image.shape[1]])

    monkeypatch.setattr(Cutter, "cut", mock_cut)
    for name, width in {"blank": 10, "unsure": 20, "sure": 30}.items():
        opaque = np.dstack([draw_background(size=(width, 8)), np.full((8, width), 255, np.uint8)])
        save_image(tmp_path / f"items/{name}.png", opaque)
    generate_dataset(
        tmp_path / "bases", tmp_path / "items", 4, tmp_path / "out", progress=(lines := RecordingProgress())
    )
    assert sorted(widths) == [10, 20, 30]
    assert {entry["item"] for entry in read_json(tmp_path / "out")["annotations"]} == {"sure.png"}
    assert "blank.png" in lines.skipped[0] and "unsure.png has confidence 0.30" in lines.skipped[1]
