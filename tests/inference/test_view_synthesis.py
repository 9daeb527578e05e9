"""Selecting a rotation and a mirroring, and rendering them at full resolution."""

import cv2
import numpy as np
import pytest
import torch

from photograft import Composer
from photograft.errors import UsageError
from photograft.image.masks import compute_mask_iou
from photograft.image.turntable import wrap_degrees
from photograft.inference.composer_model import ComposerModel
from photograft.inference.view_synthesis import select_rotation
from photograft.models.view_synthesis import AZIMUTHS
from tests.helpers.scenes import (
    draw_boot,
    get_furniture_dataset,
    get_furniture_model,
    load_image,
    warp_nearest,
)


@pytest.fixture
def table_and_chair(tmp_path_factory):
    return [
        load_image(get_furniture_dataset(tmp_path_factory) / "test" / part / "00000.png")
        for part in ("bases", "items")
    ]


def make_azimuth_logits(*azimuths):
    return np.max([-((wrap_degrees(AZIMUTHS - azimuth) / 4.5) ** 2) / 2 for azimuth in azimuths], 0)


def make_fixed_azimuth_composer(factory, item, base, **overrides):
    """Return a composer that predicts the azimuths `item` and `base`, and constant depth."""
    model = ComposerModel.load(get_furniture_model(factory))
    network = model.networks.viewpoint
    config = model.config.model_dump()
    config["statistics"]["turntable"] |= {"has_symmetric_shape": False, "elevation": 0}
    config["settings"] |= {"layer_size": 64, **overrides}
    with torch.no_grad():
        for layer in (
            network.item_classifier.head,
            network.base_classifier.head,
            network.depth_decoder.head,
            network.decoder.head,
        ):
            layer.weight.zero_()
            layer.bias.zero_()
        network.item_classifier.head.bias.copy_(torch.from_numpy(make_azimuth_logits(item)))
        network.base_classifier.head.bias.copy_(torch.from_numpy(make_azimuth_logits(base)))
    return Composer(ComposerModel(type(model.config)(**config), model.networks), device="cpu")


@pytest.mark.parametrize(
    ("item", "base", "can_mirror", "expected"),
    [
        (30, make_azimuth_logits(50, 230), True, (False, 20)),
        (200, make_azimuth_logits(50, 230), True, (False, 30)),  # the table's other side is nearer
        (300, make_azimuth_logits(50, 230), True, (True, -10)),
        (300, make_azimuth_logits(50, 230), False, (False, -70)),
        (200, make_azimuth_logits(50), False, (False, -150)),
        (130, np.arange(36) % 2 * -0.8, True, (False, 0)),  # a round table suits every view
        (0, make_azimuth_logits(0, 180), True, (False, 0)),
    ],
)
def test_select_rotation_returns_smallest_sufficient_rotation(item, base, can_mirror, expected):
    assert select_rotation(item, base, can_mirror) == expected


@pytest.mark.slow
def test_placement_depends_on_item_azimuth(tmp_path_factory, table_and_chair):
    pairs = [
        make_fixed_azimuth_composer(tmp_path_factory, item, 0).pair(*table_and_chair, turn=False)
        for item in (0, 180)
    ]
    assert not np.array_equal(*(pair.placements()[0].item for pair in pairs))


@pytest.mark.slow
def test_rotation_samples_full_resolution_pixels(tmp_path_factory, table_and_chair):
    """A plane with stripes finer than the network's window is foreshortened and keeps every stripe."""
    plane = np.full((600, 400, 4), 255, np.uint8)
    plane[:, np.arange(400) % 8 < 4, :3] = 0
    plane = np.pad(plane, ((9, 9), (9, 9), (0, 0)))
    pair = make_fixed_azimuth_composer(tmp_path_factory, 0, 40).pair(table_and_chair[0], plane)
    center_row = pair.item.pixels[len(pair.item.pixels) // 2]
    row = center_row[center_row[:, 3] > 127, 0] > 127
    assert pair.placements()[0].turn == 40
    assert len(row) == pytest.approx(400 * np.cos(np.radians(40)), abs=23)  # a window pixel on each side
    assert np.count_nonzero(row[1:] != row[:-1]) == pytest.approx(99, abs=8)


@pytest.mark.slow
def test_rendering_in_row_chunks_leaves_no_seam(tmp_path_factory, table_and_chair, monkeypatch):
    composer = make_fixed_azimuth_composer(tmp_path_factory, item=0, base=20)
    expected = composer.pair(*table_and_chair).item
    monkeypatch.setattr(
        "photograft.inference.view_synthesis.split_rows",
        lambda height, _: [slice(top, min(top + 3, height)) for top in range(0, height, 3)],
    )
    assert expected.degrees
    assert cv2.absdiff(composer.pair(*table_and_chair).item.pixels, expected.pixels).max() <= 2


@pytest.mark.slow
def test_rotation_is_limited_by_most_turn_and_by_disocclusion(tmp_path_factory, table_and_chair):
    assert (
        make_fixed_azimuth_composer(tmp_path_factory, 0, 90, most_turn=30).pair(*table_and_chair).item.degrees
        == 30
    )
    composer = make_fixed_azimuth_composer(tmp_path_factory, 0, 90)
    composer._model.networks.viewpoint.decoder.head.bias[12:] = 9  # a mask that covers everything
    assert np.array_equal(composer.pair(*table_and_chair).item.pixels, table_and_chair[1])


@pytest.mark.slow
def test_turn_false_and_explicit_box_disable_rotation(tmp_path_factory, table_and_chair):
    composer = make_fixed_azimuth_composer(tmp_path_factory, 0, 30)
    option_sets = {}, {"turn": False}, {"at": (10, 10, 40, 60)}
    assert [composer.compose(*table_and_chair, **options).placement.turn for options in option_sets] == [
        30,
        0,
        0,
    ]


@pytest.mark.slow
def test_mirrored_item_keeps_its_pixels_and_has_reflecting_matrix(
    tmp_path_factory, table_and_chair, monkeypatch
):
    monkeypatch.setattr("photograft.inference.view_synthesis.select_rotation", lambda *_: (True, 0))
    pair = make_fixed_azimuth_composer(tmp_path_factory, 0, 0).pair(*table_and_chair)
    assert np.array_equal(pair.item.pixels, table_and_chair[1][:, ::-1])
    result = pair.compose((-80, 0, -20, 100))
    assert (
        compute_mask_iou(
            warp_nearest(table_and_chair[1], result.placement.item, result.labels.shape[::-1])[..., 3] > 127,
            result.labels == 2,
        )
        > 0.8
    )
    assert np.array_equal(pair.compose(result.placement).labels, result.labels)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stored_fields", "mirror", "expected"),
    [({}, False, False), ({}, True, True), ({"has_symmetric_texture": True}, False, True)],
)
def test_pair_mirrors_only_on_request_or_for_symmetric_texture(
    tmp_path_factory, monkeypatch, stored_fields, mirror, expected
):
    model = make_fixed_azimuth_composer(tmp_path_factory, 60, 300)._source_model
    config = model.config.model_dump()
    config["statistics"]["turntable"] = {"elevation": 0, "has_symmetric_shape": True, **stored_fields}
    # Averaging over both orientations ties 60 with 300 degrees, so the choice itself is observed.
    permissions = []
    monkeypatch.setattr(
        "photograft.inference.view_synthesis.select_rotation",
        lambda azimuth, logits, can_mirror: permissions.append(can_mirror) or (False, 0),
    )
    composer = Composer(ComposerModel(type(model.config)(**config), model.networks), device="cpu")
    composer.pair(draw_boot(), draw_boot(), mirror=mirror)
    assert permissions == [expected]


@pytest.mark.slow
def test_mirroring_replaces_rotation(tmp_path_factory):
    item = (
        make_fixed_azimuth_composer(tmp_path_factory, 60, 300)
        .pair(draw_boot(), draw_boot(), mirror=True)
        .item
    )
    assert np.array_equal(item.pixels[..., 3], draw_boot()[:, ::-1, 3])


@pytest.mark.parametrize(
    ("turn", "at", "message"),
    [(False, None, "disabled"), (True, (0, 0, 9, 9), "disabled"), (True, None, "views/")],
)
def test_validate_mirror_rejects_calls_without_effect(turn, at, message):
    with pytest.raises(UsageError, match=message):
        Composer().validate_mirror(turn, at)
