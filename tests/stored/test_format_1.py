"""Every release must open and resume the directories that the first one wrote."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from photograft import Composer, Cutter
from photograft.io.migrations import migrate_tensor_key
from tests.helpers.images import save_ball_images
from tests.helpers.scenes import get_furniture_dataset, load_image
from tests.stored import format_1, outputs

pytestmark = pytest.mark.slow

MODEL = Path("model")
CONFIGS = {
    "cutter": "size = 64\nteacher_size = 112\nbatch = 2\nadversarial_share = 0.4",
    "composer": "size = 32\nlayer_size = 32\nbatch = 2",
}


def assert_contains_tensors(directory, tensors):
    saved = load_file(f"{directory}/model.safetensors")
    assert all(np.array_equal(saved[migrate_tensor_key(name)], value) for name, value in tensors.items())


def assert_resumes(run, kind, data, tensors):
    Path(f"{kind}.toml").write_text(CONFIGS[kind])
    steps = format_1.STEPS + 2
    status, stdout, stderr = run(
        "train", kind, data, "-o", MODEL, "--config", f"{kind}.toml", "--steps", steps
    )
    assert (status, stderr) == (0, "")
    assert f"Resuming after {format_1.STEPS} steps" in stdout and f"after {steps} steps" in stdout
    assert json.loads((MODEL / "checkpoint/state.json").read_text())["skipped_steps"] == 0
    # Only the checkpoint's large second moments make the steps as short as this.
    trained = load_file(MODEL / "model.safetensors")
    kernels = [name for name, value in tensors.items() if value.ndim == 4 and not name.startswith("dino")]
    assert 0 < max(abs(trained[migrate_tensor_key(name)] - tensors[name]).max() for name in kernels) < 1e-3


def test_cutter_opens_and_resumes(run):
    image_directory = save_ball_images(Path("photos"), 2)
    tensors = format_1.write_cutter(MODEL, image_directory)
    for network in "student", "teacher":
        options = "--model", MODEL, "--network", network
        assert run("cut", image_directory / "0.png", "-o", "a.png", *options).status == 0
        assert load_image("a.png").shape == (120, 160, 4)
    outputs.assert_matches_release("default cutter", outputs.summarize_cutter(MODEL, ["student", "teacher"]))
    Cutter.load(MODEL).save("copy")
    assert_contains_tensors("copy", tensors)
    assert_resumes(run, "cutter", image_directory, tensors)


def test_composer_opens_and_resumes(run, tmp_path_factory):
    data = get_furniture_dataset(tmp_path_factory) / "train"
    tensors = format_1.write_composer(MODEL, data)
    base, item, composite = (data / part / "00000.png" for part in ("bases", "items", "composites"))
    assert run("compose", base, item, "-o", "a.png", "--model", MODEL).status == 0
    assert run("decompose", composite, "-o", "parts", "--model", MODEL).status == 0
    outputs.assert_matches_release("default composer", outputs.summarize_composer(MODEL))
    Composer.load(MODEL).save("copy")
    assert_contains_tensors("copy", tensors)
    assert_resumes(run, "composer", data, tensors)
