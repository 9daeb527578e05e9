import json

import pytest

from tests.helpers.images import draw_ball_image, save_image
from tests.helpers.scenes import get_furniture_dataset, get_furniture_model, get_marker_model, write_scenes

pytestmark = pytest.mark.slow


@pytest.fixture
def evaluate(run, ball_cutter, tmp_path):
    """Evaluate two images: one with its true mask, and one with the inverse."""
    image, mask = draw_ball_image(60)
    for name, truth in ("right", mask), ("wrong & <b>", ~mask):
        save_image(tmp_path / f"test/{name}.jpg", image)
        save_image(tmp_path / f"truth/{name}.png", truth)
    return lambda *options: run(
        "evaluate", ball_cutter.directory, tmp_path, "-o", tmp_path / "page.html", *options
    )


def test_json_is_flat_object_of_means(evaluate):
    status, out, err = evaluate("--json")
    assert (status, err) == (0, "")
    assert json.loads(out) == pytest.approx({"iou": 0.5, "boundary_f": 1, "mae": 0.5, "count": 2}, abs=0.05)


def test_page_lists_worst_first_and_escapes_html(evaluate, tmp_path):
    out = evaluate().out
    assert "iou" in out and "page.html" in out
    page = (tmp_path / "page.html").read_text()
    assert page.index("wrong &amp; &lt;b&gt;: IoU 0.0") < page.index("right: IoU")


def test_images_without_matching_ground_truth_are_skipped(evaluate, tmp_path):
    image, mask = draw_ball_image(0)
    for name, pixels in ("test/alone", image), ("test/turned", image), ("truth/turned", mask.T):
        save_image(tmp_path / f"{name}.png", pixels)
    status, out, err = evaluate("--json")
    assert (status, json.loads(out)["count"]) == (1, 2)
    assert "alone.png has no mask" in err and "turned.png is not the size" in err


def test_wrong_directory_layout_is_explained(run, ball_cutter):
    status, out, err = run("evaluate", ball_cutter.directory, ball_cutter.image_directory, "--json")
    assert (status, out) == (1, "")
    assert "test/" in err and "truth/" in err


def test_composer_gets_all_metrics_and_nearest_training_composites(run, tmp_path, tmp_path_factory):
    data, page = get_furniture_dataset(tmp_path_factory), tmp_path / "page.html"
    status, out, _ = run(
        "evaluate",
        get_furniture_model(tmp_path_factory),
        data / "test",
        "--train-data",
        data / "train",
        "-o",
        page,
        "--json",
    )
    metrics = json.loads(out)
    assert status == 0 and None not in metrics.values()
    assert {
        "item_iou",
        "overlap_accuracy",
        "view_iou_unturned",
        "view_l1",
        "ssim",
        "fid",
        "kid",
    } <= metrics.keys()
    assert metrics["fid"] > 1 and metrics["count"] == 3
    assert page.read_text().count("nearest: 0000") == 3 and page.read_text().count("<img") == 15


def test_unavailable_metrics_are_null(run, tmp_path, tmp_path_factory):
    write_scenes(tmp_path, 2)
    (tmp_path / "masks").rename(tmp_path / "truth")
    arguments = "evaluate", get_marker_model(tmp_path_factory), tmp_path, "-o", tmp_path / "page.html"
    metrics = json.loads(run(*arguments, "--json").out)
    assert metrics["item_iou"] > 0.5 and metrics["l1"] < 0.03
    assert metrics["overlap_accuracy"] is metrics["view_l1"] is None


def test_quality_is_passed_to_cutter(evaluate):
    status, _, err = evaluate("--quality", "best", "--network", "student")
    assert status == 2 and "--quality best runs the teacher" in err


@pytest.mark.parametrize("option", ["--quality=fast", "--network=teacher"])
def test_cutter_option_is_rejected_for_composer(run, tmp_path, tmp_path_factory, option):
    status, _, err = run(
        "evaluate", get_marker_model(tmp_path_factory), tmp_path, "-o", tmp_path / "a.html", option
    )
    assert status == 2 and "is a composer" in err
