from dataclasses import replace

import cv2
import numpy as np
import onnx
import pytest
import torch

from photograft import Cutter
from photograft.image.color import premultiply_alpha
from photograft.image.masks import compute_mask_iou
from photograft.inference.cutter_model import CutterModel
from tests.export.onnx_runtime import export_and_load, run_documentation_example
from tests.helpers.images import add_ball, draw_ball_image, draw_grass_background, load_image, save_image
from tests.helpers.random_models import calibrate_head, save_paper_cutter
from tests.test_manual import ROOT

pytestmark = pytest.mark.slow


def draw_small_ball():
    """Return an image that triggers the teacher's second pass."""
    image = draw_grass_background(1, (333, 251))
    add_ball(image, (250, 80), 30)
    return image


IMAGES = [
    draw_ball_image(5)[0],
    cv2.resize(draw_ball_image(6)[0], (501, 903)),
    draw_small_ball(),
    draw_ball_image(7)[0][::3, ::3],
]


def save_as_student(model, directory):
    calibrate_head(
        model.student.decoder.head, model.student.eval().predict_logits(torch.tensor(IMAGES[0]), 64)
    )
    replace(model, config=model.config.model_copy(update={"agreement": 1.0})).save(directory)
    return directory


@pytest.fixture(scope="module", params=["teacher", "student", "paper"])
def exported(request, run, ball_cutter, tmp_path_factory):
    """The library's cutter, the session of its graph, and their directory. Each graph is exported once."""
    root = tmp_path_factory.mktemp(request.param)
    if request.param == "teacher":
        directory = ball_cutter.directory
        assert not CutterModel.load(directory).config.is_student_default
    elif request.param == "student":
        directory = save_as_student(CutterModel.load(ball_cutter.directory), root / "model")
    else:
        directory = save_paper_cutter(root / "model")
    yield Cutter.load(directory, device="cpu"), export_and_load(run, directory, root / "cutter.onnx"), root
    for large_file in (root / "cutter.onnx", root / "model/model.safetensors"):
        large_file.unlink(missing_ok=True)


def test_graph_matches_library_cutout(exported):
    (cutter, session, _), ious = exported, []
    for image in IMAGES:
        expected, (mask, cutout, confidence) = cutter.cut(image), session.run(None, {"photo": image})
        assert 0.01 < (expected.mask > 127).mean() < 0.99
        ious.append(compute_mask_iou(mask > 127, expected.mask > 127))
        assert np.array_equal(mask, cutout[..., 3]) and not cutout[mask == 0].any()
        # OpenCV enlarges uint8 in fixed point, so the networks' inputs differ by up to one level. That moves
        # a few boundary pixels, which weigh most in the smallest image.
        max_error = 1 if image is IMAGES[-1] else 0.3
        assert (
            np.abs(premultiply_alpha(cutout).astype(int) - premultiply_alpha(expected.pixels)).mean()
            < max_error
        )
        assert confidence == pytest.approx(expected.confidence, abs=0.02)
    assert np.mean(ious) >= 0.99 and min(ious) >= 0.98  # some masks have only 300 pixels


@pytest.mark.parametrize("shape", [(1, 1), (2, 700), (90, 70)])
def test_graph_returns_empty_mask_for_blank_image(exported, shape):
    _, session, _ = exported
    mask, _, confidence = session.run(None, {"photo": np.full((*shape, 3), 99, np.uint8)})
    assert (mask.shape, mask.any(), confidence) == (shape, False, 0)


def test_file_is_valid_and_self_contained_without_local_paths(exported):
    *_, root = exported
    path = root / "cutter.onnx"
    onnx.checker.check_model(path)
    assert {entry.name for entry in root.iterdir()} <= {"model", "cutter.onnx"}
    assert str(ROOT / "src").encode() not in path.read_bytes()


def test_documentation_example_needs_only_onnx_runtime(exported):
    cutter, _, root = exported
    expected = cutter.cut(save_image(root / "photo.jpg", IMAGES[0]))
    run_documentation_example(0, root)
    assert compute_mask_iou(load_image(root / "cutout.png")[..., 3] > 127, expected.mask > 127) >= 0.99


def test_invalid_arguments_write_no_file(run, ball_cutter, tmp_path):
    assert run("export", ball_cutter.directory, "-o", tmp_path / "photo.jpg").status == 2
    status, _, stderr = run("export", tmp_path, "-o", tmp_path / "a.onnx")
    assert status == 1 and "has no config.json" in stderr
    assert not any(tmp_path.iterdir())
