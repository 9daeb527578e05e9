"""`Composer` and its sessions, untrained and with small trained models."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from photograft import Composer, Cutout
from photograft.errors import PictureError, UsageError
from photograft.image.masks import compute_mask_iou
from photograft.inference.composer_model import ComposerModel
from tests.helpers.scenes import (
    RED,
    compute_box,
    draw_background,
    draw_ball,
    draw_block,
    draw_boot,
    draw_marker_scene,
    get_basket_dataset,
    get_basket_model,
    get_marker_model,
    load_image,
    pad_image,
    save_image,
    warp_nearest,
)

MARKER_BOX = (36, 24, 60, 40)
MARKER_CENTERS = [(20, 18), (74, 44)]


@pytest.fixture(scope="module")
def scene_composer(tmp_path_factory):
    return Composer.load(get_marker_model(tmp_path_factory), device="cpu")


@pytest.fixture(scope="module")
def object_composer(tmp_path_factory):
    return Composer.load(get_basket_model(tmp_path_factory), device="cpu")


@pytest.fixture(params=["untrained", pytest.param("trained", marks=pytest.mark.slow)])
def composer(request):
    return Composer() if request.param == "untrained" else request.getfixturevalue("scene_composer")


@pytest.fixture
def basket_and_bottle(tmp_path_factory):
    return [
        load_image(min((get_basket_dataset(tmp_path_factory) / "test" / part).iterdir()))
        for part in ("bases", "items")
    ]


def load_with_order_bias(factory, logit):
    """Load an object composer that puts the item in front if `logit` is high, and behind if it is low."""
    model = ComposerModel.load(get_basket_model(factory))
    with torch.no_grad():
        model.networks.composition.decoder.head.bias.fill_(logit)
    return Composer(model, device="cpu")


def get_box_center(placement):
    return np.reshape(placement.box, (2, 2)).mean(0)


@pytest.mark.parametrize("item", [draw_boot(), draw_boot(9, margin=70), draw_block(3, 2, margin=1)])
@pytest.mark.parametrize("box", [(10, 20, 58, 52), (70, 3, 82, 60)])
def test_compose_places_item_exactly_in_box(composer, item, box):
    result = composer.compose(draw_background(), item, at=box)
    assert compute_box(result.labels == 2) == box
    assert result.placement.box == pytest.approx(box)


def test_keep_shape_fits_item_inside_box(composer):
    result = composer.compose(draw_background(), draw_boot(), at=(10, 4, 58, 60), keep_shape=True)
    assert compute_box(result.labels == 2) == (10, 16, 58, 48)


@pytest.mark.parametrize("at", [(1, 2, 3), (9, 0, 9, 5), (0, 9, 5, 1), (0, 0, np.nan, 5), (0, 0, np.inf, 5)])
def test_compose_rejects_invalid_box(at):
    with pytest.raises(UsageError, match="not a box"):
        Composer().compose(draw_background(), draw_boot(), at)


def test_untrained_composer_rejects_placement_and_save(tmp_path):
    with pytest.raises(UsageError, match="`at`"):
        Composer().compose(draw_background(), draw_boot())
    with pytest.raises(UsageError, match="nothing to save"):
        Composer().save(tmp_path)


@pytest.mark.parametrize(
    ("size", "marker_center"),
    [((96, 64), (24, 20)), ((96, 64), (72, 42)), ((64, 96), (40, 70)), ((81, 77), (30, 50))],
)
@pytest.mark.slow
def test_placement_finds_marker_and_keeps_aspect_ratio(scene_composer, size, marker_center):
    result = scene_composer.compose(draw_marker_scene(99, size, [marker_center]), draw_boot())
    x0, y0, x1, y1 = result.placement.box
    assert result.image.size == size
    assert get_box_center(result.placement) == pytest.approx(marker_center, abs=6)
    assert x1 - x0 == pytest.approx(24, rel=0.2)
    assert (x1 - x0) / (y1 - y0) == pytest.approx(1.5)


@pytest.mark.slow
def test_placement_is_invariant_to_resolution_and_padding(scene_composer):
    box = np.array(scene_composer.compose(draw_marker_scene(99), draw_boot()).placement.box)
    assert scene_composer.compose(
        draw_marker_scene(99), draw_boot(7, margin=90)
    ).placement.box == pytest.approx(box, abs=0.05)
    large = draw_marker_scene(99).repeat(6, 0).repeat(6, 1)
    assert scene_composer.compose(large, draw_boot()).placement.box == pytest.approx(6 * box, abs=6)


@pytest.mark.slow
def test_labels_and_matrices_match_composite(scene_composer):
    base = draw_marker_scene(99)
    result = scene_composer.compose(base, draw_boot(4), relight=False, shadow=False)
    is_item = result.labels == 2
    assert (
        compute_mask_iou(is_item, warp_nearest(draw_boot(4), result.placement.item, (96, 64))[..., 3] > 127)
        > 0.9
    )
    assert (result.pixels[is_item, 1] < base[is_item, 1]).all()
    x0, y0, x1, y1 = compute_box(is_item)
    is_far = np.ones_like(is_item)
    is_far[y0 - 2 : y1 + 2, x0 - 2 : x1 + 2] = False
    assert (result.pixels[is_far] == base[is_far]).all()
    repeated = scene_composer.compose(base, draw_boot(4), at=result.placement, relight=False, shadow=False)
    assert (repeated.pixels == result.pixels).all()


@pytest.mark.slow
def test_shadow_darkens_base_under_item_unless_disabled(scene_composer):
    enabled, disabled = (
        scene_composer.compose(draw_marker_scene(99), draw_boot(), MARKER_BOX, shadow=is_enabled)
        for is_enabled in (True, False)
    )
    assert (enabled.labels == disabled.labels).all()
    assert (disabled.pixels[disabled.labels == 1] == draw_marker_scene(99)[disabled.labels == 1]).all()
    assert enabled.pixels[41:43, 40:56].mean() < 0.93 * disabled.pixels[41:43, 40:56].mean()
    assert (enabled.pixels[:16] == disabled.pixels[:16]).all()


@pytest.mark.slow
def test_relight_changes_only_item_unless_disabled(tmp_path_factory):
    model = ComposerModel.load(get_marker_model(tmp_path_factory))
    with torch.no_grad():
        model.networks.appearance.lighting.layers[-1].bias[0] = 2 * np.log(0.5)
    session = Composer(model, device="cpu").pair(draw_marker_scene(99), draw_boot())
    enabled, disabled = (session.compose(MARKER_BOX, relight=is_enabled) for is_enabled in (True, False))
    assert (enabled.labels == disabled.labels).all()
    assert ((enabled.pixels != disabled.pixels).any(2) == (enabled.labels == 2)).all()
    assert tuple(disabled.pixels[30, 40]) == RED
    assert enabled.pixels[enabled.labels == 2] == pytest.approx(
        disabled.pixels[enabled.labels == 2] / 2, abs=4
    )


@pytest.mark.slow
def test_placements_are_distinct_and_sorted_by_score(scene_composer):
    placements = scene_composer.pair(
        draw_marker_scene(99, marker_centers=MARKER_CENTERS), draw_boot()
    ).placements(2)
    assert np.array(sorted(map(tuple, map(get_box_center, placements)))) == pytest.approx(
        np.array(MARKER_CENTERS), abs=6
    )
    assert placements[0].score >= placements[1].score


@pytest.mark.slow
def test_sample_is_seeded_and_covers_both_modes(scene_composer):
    session = scene_composer.pair(draw_marker_scene(99, marker_centers=MARKER_CENTERS), draw_boot())
    first, repeated, other = (
        np.array([*map(get_box_center, session.sample(40, seed))]) for seed in (1, 1, 2)
    )
    assert (first == repeated).all()
    assert (first != other).any()
    fractions = (np.linalg.norm(first[:, None] - MARKER_CENTERS, axis=2) < 12).mean(0)
    assert fractions.min() > 0.1
    assert fractions.sum() > 0.8


@pytest.mark.slow
def test_score_separates_valid_from_invalid_boxes(scene_composer):
    session = scene_composer.pair(draw_marker_scene(99), draw_boot())
    [best] = session.placements()
    assert 0.7 < best.score <= 1
    assert session.score(best) == pytest.approx(best.score)
    assert session.score(MARKER_BOX) > 0.4
    for wrong_box in [(2, 2, 26, 18), (12, 0, 84, 40), (45, 36, 51, 40)]:
        assert session.score(wrong_box) < 0.2


@pytest.mark.slow
def test_score_penalizes_anisotropic_scaling(scene_composer):
    session = scene_composer.pair(draw_marker_scene(99), draw_boot())
    assert session.score((0, 36, 96, 40)) < session.score(MARKER_BOX) / 2


@pytest.mark.slow
def test_placements_and_sample_reject_negative_count(scene_composer):
    session = scene_composer.pair(draw_marker_scene(99), draw_boot())
    for query in (session.placements, session.sample):
        with pytest.raises(UsageError):
            query(-1)


@pytest.mark.slow
def test_score_is_low_on_base_without_valid_placement(scene_composer):
    uniform_image = np.full((64, 96, 3), (120, 170, 240), np.uint8)
    assert scene_composer.compose(uniform_image, draw_boot()).placement.score < 0.3


@pytest.mark.slow
def test_heatmap_peaks_at_item_anchor(scene_composer):
    base = draw_marker_scene(99, marker_centers=[(24, 20)])
    overlay = (np.asarray(scene_composer.pair(base, draw_boot()).heatmap()) - 0.55 * base).sum(2)
    assert np.unravel_index(overlay.argmax(), overlay.shape) == pytest.approx((28, 24), abs=8)
    assert overlay[:, 60:].mean() < overlay.max() / 4


@pytest.mark.slow
def test_canvas_of_object_base_expands_consistently_with_matrices(object_composer, basket_and_bottle):
    basket, bottle = basket_and_bottle
    result = object_composer.compose(basket, bottle, at=(-10, -30, 30, 40), relight=False, shadow=False)
    size = result.image.size
    assert size[1] >= basket.shape[0] + 30
    assert result.placement.box == pytest.approx((-10, -30, 30, 40))
    base, item = (
        warp_nearest(basket, result.placement.base, size),
        warp_nearest(bottle, result.placement.item, size),
    )
    assert compute_mask_iou(result.labels > 0, np.maximum(base, item)[..., 3] > 127) > 0.95
    assert (result.pixels[-10:] == base[-10:]).all()
    repeated = object_composer.compose(basket, bottle, at=result.placement, relight=False, shadow=False)
    assert (repeated.labels == result.labels).all()


@pytest.mark.slow
def test_placement_is_invariant_to_object_base_padding(object_composer, basket_and_bottle):
    basket, bottle = basket_and_bottle
    without_padding, with_padding = (
        object_composer.pair(base, bottle).placements(2) for base in (basket, pad_image(basket, 50))
    )
    # Left and right may tie in a symmetric basket.
    assert any(
        np.allclose(np.subtract(placement.box, 50), without_padding[0].box, atol=0.5)
        for placement in with_padding
    )


@pytest.mark.parametrize(("logit", "label"), [(50, 2), (-50, 1)])
@pytest.mark.slow
def test_occlusion_order_is_predicted_for_explicit_box(tmp_path_factory, logit, label):
    result = load_with_order_bias(tmp_path_factory, logit).compose(
        draw_block(40, 40, margin=10), draw_boot(), at=(20, 0, 44, 40)
    )
    assert (result.labels[12:38, 22:28] == label).all()
    assert (result.labels[1:9, 22:28] == 2).all()


@pytest.mark.slow
def test_background_of_object_base_never_occludes_item(tmp_path_factory):
    composer, (image, mask) = load_with_order_bias(tmp_path_factory, -50), draw_ball()
    result = composer.compose(image, draw_block(margin=1), at=(10, 40, 70, 60), shadow=False)
    assert result.pixels.shape == (96, 128, 3)
    assert compute_mask_iou(result.labels[40:60, 10:70] == 2, ~mask[40:60, 10:70]) > 0.85
    assert (result.pixels[62:] == image[62:]).all()


@pytest.mark.slow
def test_item_with_opaque_alpha_is_segmented():
    composer, (image, mask) = Composer(), draw_ball()
    base = np.dstack([draw_background(size=(128, 96)), np.full((96, 128), 255, np.uint8)])
    result = composer.compose(base, np.dstack([image, base[..., 3]]), at=compute_box(mask))
    assert result.pixels.shape == (96, 128, 3)
    assert compute_mask_iou(result.labels == 2, mask) > 0.9


def test_all_input_types_give_same_composite(tmp_path):
    items = (
        draw_boot(),
        Image.fromarray(draw_boot()),
        save_image(tmp_path / "a.png", draw_boot()),
        Cutout(draw_boot(), 1),
    )
    results = [Composer().compose(draw_background(), item, MARKER_BOX) for item in items]
    assert len({result._repr_png_() for result in results}) == 1
    results[0].save(tmp_path / "b.png")
    assert (load_image(tmp_path / "b.png") == results[0].pixels).all()


@pytest.mark.slow
def test_saved_and_moved_model_gives_same_output(scene_composer, tmp_path):
    scene_composer.save(tmp_path / "original")
    moved = Composer.load(shutil.move(tmp_path / "original", tmp_path / "там"), device="cpu")
    assert (
        moved.compose(draw_marker_scene(99), draw_boot()).pixels
        == scene_composer.compose(draw_marker_scene(99), draw_boot()).pixels
    ).all()


@pytest.mark.parametrize("model", ["scene_composer", "object_composer"])
@pytest.mark.parametrize(
    ("base_size", "item_size"),
    [
        ((1, 1), (24, 16)),
        ((96, 64), (1, 1)),
        ((10_000, 20), (24, 16)),
        ((96, 64), (10_000, 20)),
        ((9, 9), (900, 700)),
    ],
)
@pytest.mark.slow
def test_compose_handles_extreme_sizes(request, model, base_size, item_size):
    width, height = base_size  # the item scales with an object base's length, so that is capped
    base = (
        draw_background(size=base_size)
        if model == "scene_composer"
        else draw_block(min(width, 1000), height, margin=1)
    )
    session = request.getfixturevalue(model).pair(base, draw_block(*item_size, margin=1))
    result = session.compose()
    assert result.labels.shape == result.pixels.shape[:2]
    assert 0 <= result.placement.score <= 1
    assert session.heatmap().size == base.shape[1::-1]


def test_compose_accepts_box_larger_than_base(composer):
    assert composer.compose(draw_background(), draw_boot(), (-900, -900, 900, 900)).pixels.shape == (
        64,
        96,
        3,
    )


@pytest.mark.parametrize("box", [(500, 500, 524, 516), (5, 5, 5.01, 5.01)])
def test_compose_rejects_box_that_pastes_nothing(composer, box):
    with pytest.raises(UsageError, match="base of 96 x 64 pixels"):
        composer.compose(draw_background(), draw_boot(), box)


@pytest.mark.parametrize("images", [(0 * draw_boot(), draw_boot()), (draw_background(), 0 * draw_boot())])
def test_compose_rejects_fully_transparent_image(images):
    with pytest.raises(PictureError, match="fully transparent"):
        Composer().compose(*images, MARKER_BOX)
