import cv2
import numpy as np
import pytest

from photograft import Cutter
from photograft.errors import UsageError
from photograft.image.masks import compute_mask_iou
from photograft.models.backbones import Dino
from photograft.models.sam import Sam

pytestmark = pytest.mark.slow
SIZE = 300, 400
BALL_CENTER, CORNER_CENTER = (200, 160), (40, 40)


def draw_balls(*balls):
    """Return an image of shaded balls, each given as center, radius and color, and their masks."""
    image = cv2.GaussianBlur(np.random.default_rng(0).normal(205, 12, (*SIZE, 3)), (0, 0), 2)
    rows, columns = np.indices(SIZE)
    masks = []
    for (x, y), radius, color in balls:
        masks.append(np.hypot(columns - x, rows - y) <= radius)
        shading = 1 - np.hypot(columns - x + radius / 3, rows - y + radius / 3) / (2.5 * radius)
        image[masks[-1]] = shading[masks[-1], None] * color
    return image.astype(np.uint8), masks


@pytest.fixture(scope="module")
def cutter():
    return Cutter(device="cpu")


@pytest.fixture(scope="module")
def scene():
    return draw_balls((BALL_CENTER, 80, (230, 40, 30)), (CORNER_CENTER, 22, (30, 60, 220)))


@pytest.fixture(scope="module")
def session(cutter, scene):
    return cutter.open_session(scene[0])


def test_session_finds_the_subject_as_cut_does(cutter, session, scene):
    cutout = session.cut()
    assert cutout.mask[scene[1][0]].mean() > 250
    assert cutout.mask[~np.any(scene[1], 0)].mean() < 2
    np.testing.assert_array_equal(cutter.cut(scene[0]).pixels, cutout.pixels)


def test_session_prompts_run_no_encoder(session, scene, monkeypatch):
    monkeypatch.delattr(Sam, "encode_images")
    monkeypatch.delattr(Dino, "encode")
    assert compute_mask_iou(session.cut(box=(16, 16, 64, 64)).mask > 127, scene[1][1]) > 0.93


def test_point_adds_only_the_clicked_object(session, scene):
    box = 118, 78, 282, 242
    before, after = session.cut(box).pixels, session.cut(box, points=[CORNER_CENTER]).pixels
    assert compute_mask_iou(after[..., 3] > 127, np.any(scene[1], 0)) > 0.97
    np.testing.assert_array_equal(after[76:], before[76:])
    np.testing.assert_array_equal(session.cut(box).pixels, before)


def test_exclude_removes_only_the_clicked_object(session, scene):
    before = session.cut(points=[CORNER_CENTER]).pixels
    after = session.cut(points=[CORNER_CENTER], exclude=[BALL_CENTER]).pixels
    assert not after[76:].any()
    assert compute_mask_iou(after[..., 3] > 127, scene[1][1]) > 0.9
    np.testing.assert_array_equal(after[:66], before[:66])


def test_click_that_agrees_with_the_mask_changes_nothing(session):
    np.testing.assert_array_equal(
        session.cut(points=[BALL_CENTER], exclude=[(390, 290)]).pixels, session.cut().pixels
    )


@pytest.mark.parametrize(
    "points", [[(400, 10)], [(-1, 10)], [(np.nan, 1)], (10, 10), [(1, 2, 3)], [(1, 1)] * 65]
)
def test_invalid_points_are_rejected(session, points):
    with pytest.raises(UsageError, match="`points`"):
        session.cut(points=points)


def test_clicks_correct_the_fast_quality(cutter, scene):
    fast = cutter.copy_with_quality("fast")
    mask = fast.cut(scene[0], points=[CORNER_CENTER], exclude=[BALL_CENTER]).mask
    assert compute_mask_iou(mask > 127, scene[1][1]) > 0.85


def test_instances_separate_touching_objects(cutter):
    color = 230, 150, 30
    image, masks = draw_balls(((110, 150), 52, color), ((204, 150), 44, color), ((310, 160), 34, color))
    cutouts = cutter.cut_instances(image)
    assert len(cutouts) == 3
    assert all(
        compute_mask_iou(cutout.mask > 127, mask) > 0.9 for cutout, mask in zip(cutouts, masks, strict=True)
    )
    assert np.sum([cutout.mask > 0 for cutout in cutouts], 0).max() == 1


def test_neighboring_boxes_share_an_encoding(cutter, monkeypatch):
    centers = [(x, y) for x in (118, 138) for y in (118, 138)]
    image, masks = draw_balls(*((center, 8, (200, 30, 30)) for center in centers))
    calls, encode_images = [], Sam.encode_images
    monkeypatch.setattr(Sam, "encode_images", lambda *arguments: calls.append(1) or encode_images(*arguments))
    cutouts = list(cutter.cut_boxes(image, [(x - 9, y - 9, x + 9, y + 9) for x, y in centers]))
    assert len(calls) == 1
    assert all(
        compute_mask_iou(cutout.mask > 127, mask) > 0.85 for cutout, mask in zip(cutouts, masks, strict=True)
    )


@pytest.mark.parametrize("shape", [(1, 1), (2, 900), (64, 64)])
def test_blank_image_has_no_subject(cutter, shape):
    cutout = cutter.cut(np.full((*shape, 3), 200, np.uint8))
    assert cutout.confidence == 0
    assert cutout.pixels.shape == (*shape, 4)
    assert not cutout.pixels.any()
