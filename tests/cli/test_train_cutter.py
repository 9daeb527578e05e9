import filecmp
import shutil

import pytest

from tests.helpers.images import TINY_CUTTER_CONFIG, draw_grass_background, save_ball_images, save_image


@pytest.fixture
def train(run, tmp_path):
    config = tmp_path / "tiny.toml"
    config.write_text("".join(f"{name} = {value}\n" for name, value in TINY_CUTTER_CONFIG.items()))
    yield lambda *arguments: run(
        "train", "cutter", "-o", tmp_path / "model", "--config", config, "--device", "cpu", *arguments
    )
    shutil.rmtree(tmp_path / "model", ignore_errors=True)


@pytest.mark.slow
def test_finished_run_rejects_changes_and_extends_bit_identically(train, ball_cutter, tmp_path):
    image_directory = shutil.copytree(ball_cutter.image_directory, tmp_path / "photos")
    status, out, err = train(image_directory, "--steps", 3)
    assert (status, err) == (0, "")
    assert out.startswith("Found 4 images; no labels")
    assert "data:image/" in (tmp_path / "model.report.html").read_text()

    status, out, _ = train(image_directory, "--steps", 3)
    assert (status, out[:17]) == (0, "No budget is left")
    status, _, err = train(image_directory, "--steps", 5, "--size", 96)
    assert status == 2 and "size = 64, not 96" in err
    save_image(image_directory / "0.png", draw_grass_background(0))
    status, _, err = train(image_directory, "--steps", 5)
    assert status == 2 and "0.png was changed" in err

    assert "Resuming after 3 steps" in train(ball_cutter.image_directory, "--steps", ball_cutter.steps).out
    for name in "config.json", "model.safetensors":
        assert filecmp.cmp(tmp_path / "model" / name, ball_cutter.directory / name, shallow=False)


@pytest.mark.slow
def test_broken_image_is_skipped_and_backgrounds_are_excluded(train, tmp_path):
    image_directory = save_ball_images(tmp_path / "photos", 2)
    (image_directory / "broken.jpg").touch()
    save_image(image_directory / "scenery/a.jpg", draw_grass_background(1))
    status, out, err = train(image_directory, "--steps", 2, "--backgrounds", image_directory / "scenery")
    assert status == 1
    assert "Found 3 images" in out and "1 backgrounds" in out
    assert err.count("broken.jpg") == 1
    assert (tmp_path / "model/model.safetensors").exists()


@pytest.mark.parametrize(
    "options", ["--time 5m --steps 3", "--time soon", "--steps 0", "--preset x", "--size 3"]
)
def test_invalid_options_are_rejected_before_writing(train, tmp_path, options):
    status, out, err = train(save_ball_images(tmp_path / "photos", 1), *options.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert not (tmp_path / "model").exists()
