"""Drafts and their LRU cache."""

import json
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from photograft import Composer, Cutout
from photograft.image.masks import compute_mask_iou
from photograft.web.sessions import Draft, DraftCache, DraftTransform
from tests.helpers.scenes import (
    compute_box,
    draw_block,
    draw_boot,
    draw_marker_scene,
    get_furniture_dataset,
    load_image,
)
from tests.web.helpers import decode_image, post_form


def test_large_scene_preview_matches_full_size():
    draft = Draft(
        Composer(), np.full((2000, 3000, 3), 128, np.uint8), Cutout(draw_boot(60), 1), is_trained=False
    )
    x0, y0, x1, y1 = draft.box
    assert 0 < x0 < 1500 < x1 < 3000 and 0 < y0 < 1000 < y1 < 2000
    assert (x1 - x0) / (y1 - y0) == pytest.approx(24 / 16, abs=0.01)
    transform = DraftTransform(x=300, y=-200, zoom=0.5)
    (preview, extent), full_size = draft.render_preview(transform), draft.render_full_size(transform)
    assert (preview.pixels.shape, full_size.pixels.shape) == ((683, 1024, 3), (2000, 3000, 3))
    assert extent == pytest.approx((0, 0, 3000, 2000), abs=0.01)
    expected = (np.array([3 * x0 + x1, 3 * y0 + y1, x0 + 3 * x1, y0 + 3 * y1]) / 4) + np.array(
        [300, -200] * 2
    )
    assert compute_box(full_size.labels == 2) == pytest.approx(expected, abs=1.5)
    assert compute_mask_iou(cv2.resize(full_size.labels, (1024, 683)) == 2, preview.labels == 2) > 0.98


def test_preview_extent_includes_padding_of_object_base():
    draft = Draft(Composer(), draw_block(80, 60, margin=10), Cutout(draw_boot(), 1), is_trained=False)
    composite, extent = draft.render_preview(DraftTransform(x=-55))
    assert extent == pytest.approx((np.floor(draft.box[0] - 55), 0, 100, 80))
    assert composite.pixels.shape[1] == round(extent[2] - extent[0])


@pytest.mark.slow
def test_identity_transform_matches_suggestion(models, tmp_path_factory):
    composer = models.composers.get_model("furniture-model")
    base, item = (
        load_image(get_furniture_dataset(tmp_path_factory) / "test" / part / "00000.png")
        for part in ("bases", "items")
    )
    draft, expected = Draft(composer, base, Cutout(item, 1), is_trained=True), composer.compose(base, item)
    assert draft.box == pytest.approx(expected.placement.box, abs=0.2)
    assert compute_mask_iou(draft.render_full_size(DraftTransform()).labels == 2, expected.labels == 2) > 0.95


@pytest.mark.slow
def test_draft_lifecycle(client):
    draft = post_form(client, "/api/drafts", base=draw_marker_scene(), item=draw_boot()).json()
    url = f"/api/drafts/{draft['id']}"
    on_marker, away = (client.post(f"{url}/preview", json=transform) for transform in ({}, {"x": 35}))
    assert json.loads(on_marker.headers["X-Score"]) > 2 * json.loads(away.headers["X-Score"])
    assert (
        decode_image(client.get(f"{url}/heatmap")).shape
        == decode_image(away).shape
        == draw_marker_scene().shape
    )
    for transform in ({"x": 1e9}, {"zoom": 0}, {"zoom": 1e3}, {"angle": "nan"}, {"size": 2}):
        assert client.post(f"{url}/preview", json=transform).status_code == 400
    assert client.delete(url).status_code == 204
    assert client.post(f"{url}/picture", json={}).status_code == 404


def test_cache_evicts_least_recently_used_by_count_and_bytes():
    cache, drafts_by_id = DraftCache(max_count=3, max_bytes=100), {}

    def add_draft(name, nbytes):
        draft = SimpleNamespace(name=name, nbytes=nbytes)
        drafts_by_id[cache.add_draft(draft)] = draft

    def list_cached_names():
        return [draft.name for draft_id, draft in drafts_by_id.items() if cache.get_draft(draft_id) is draft]

    for name in "abc":
        add_draft(name, 10)
    assert cache.get_draft(next(iter(drafts_by_id))).name == "a"
    add_draft("d", 10)
    assert list_cached_names() == ["a", "c", "d"]
    add_draft("e", 85)
    assert list_cached_names() == ["d", "e"]
    add_draft("f", 500)
    assert list_cached_names() == ["f"]
    assert min(map(len, drafts_by_id)) >= 32
