from dataclasses import replace

import cv2
import numpy as np
import pytest
from torch import nn

from photograft import Composer
from photograft.config import ComposerSettings, TurntableStatistics
from photograft.image.masks import compute_mask_iou
from photograft.image.resample import warp_rgba
from photograft.inference.composer_model import ComposerConfig, ComposerModel, ComposerNetworks
from photograft.models.tensor_ops import seed_rng
from tests.export.onnx_runtime import export_and_load, run_documentation_example
from tests.helpers.random_models import OBJECT_STATISTICS, randomize_weights, save_paper_composer
from tests.helpers.scenes import (
    TINY_COMPOSER_CONFIG,
    draw_boot,
    draw_marker_scene,
    get_furniture_dataset,
    get_marker_model,
    load_image,
    save_image,
)

pytestmark = pytest.mark.slow


def save_object_composer(directory):
    """Save a composer with rotation, occlusion and azimuth conditioning."""
    turntable = TurntableStatistics(elevation=20, has_symmetric_shape=True)
    statistics = OBJECT_STATISTICS.model_copy(
        update={"has_rotation": True, "turntable": turntable, "is_azimuth_conditioned": True}
    )
    with seed_rng(0):
        networks = ComposerNetworks(statistics)
        randomize_weights(nn.ModuleList([networks.placement, networks.composition, networks.viewpoint]))
    networks.placement.head.weight.data /= 30
    config = ComposerConfig(
        category=None, settings=ComposerSettings(**TINY_COMPOSER_CONFIG), statistics=statistics
    )
    ComposerModel(config, networks).save(directory)
    return directory


def crop_labels_to_base(composite, base):
    x, y = composite.placement.base[:, 2].astype(int)
    return composite.labels[y : y + base.shape[0], x : x + base.shape[1]]


def compute_visible_item_mask(base, item, matrix, visibility):
    alpha = warp_rgba(item, matrix.astype(float), base.shape[1::-1])[..., 3] / 255
    base_alpha, front = base[..., 3] / 255 if base.shape[2] == 4 else 1, visibility / 255
    item_weight, base_weight = alpha * (1 - (1 - front) * base_alpha), base_alpha * (1 - front * alpha)
    return (item_weight > base_weight) & (item_weight + base_weight >= 0.5)


@pytest.fixture(scope="module", params=["scene", "object", "paper"])
def exported(request, run, tmp_path_factory):
    """The library's composer, its graph's session, input pairs and a directory. Each is exported once."""
    root = tmp_path_factory.mktemp(request.param)
    if request.param == "scene":
        directory = get_marker_model(tmp_path_factory)
        pairs = [
            (draw_marker_scene(1, marker_centers=[(30, 25)]).repeat(3, 0).repeat(3, 1), draw_boot(5)),
            (draw_marker_scene(2, (64, 96)), draw_boot()),
        ]
    else:
        directory = {"object": save_object_composer, "paper": save_paper_composer}[request.param](
            root / "model"
        )
        base, item = (
            load_image(get_furniture_dataset(tmp_path_factory) / "test" / subdirectory / "00000.png")
            for subdirectory in ("bases", "items")
        )
        pairs = [(cv2.resize(base, (301, 243)), draw_boot(7)), (cv2.resize(base, (170, 200)), item)]
    return (
        Composer.load(directory, device="cpu"),
        export_and_load(run, directory, root / "composer.onnx"),
        pairs,
        root,
    )


def test_graph_matches_library_placement(exported):
    composer, session, pairs, _ = exported
    for base, item in pairs:
        (expected,) = composer.pair(base, item, turn=False).placements()
        matrix, box, score, _ = session.run(None, {"base": base, "item": item})
        assert box == pytest.approx(expected.box, abs=0.005 * max(base.shape))
        assert matrix[:, :2] == pytest.approx(
            expected.item[:, :2], abs=0.01 * np.abs(expected.item[:, :2]).max()
        )
        assert score == pytest.approx(expected.score, abs=0.05)


@pytest.mark.parametrize("relative_box", [(0.2, 0.1, 0.7, 0.8), (-0.2, 0.3, 0.6, 1.1)])
def test_graph_matches_library_occlusion(exported, relative_box):
    composer, session, pairs, root = exported
    for base, item in pairs:
        at = np.float32(relative_box) * np.float32(base.shape[1::-1] * 2)
        matrix, box, _, visibility = session.run(None, {"base": base, "item": item, "at": at})
        assert box == pytest.approx(at, abs=0.01)
        assert (visibility.min() == 255) == root.name.startswith("scene")
        expected = crop_labels_to_base(composer.compose(base, item, at.tolist()), base) == 2
        assert compute_mask_iou(compute_visible_item_mask(base, item, matrix, visibility), expected) >= 0.99


def test_item_outside_base_is_fully_visible(exported):
    _, session, ((base, item), _), _ = exported
    (visibility,) = session.run(["visibility"], {"base": base, "item": item, "at": [900, -90, 950, -40]})
    assert visibility.min() == 255


def test_documentation_example_needs_only_onnx_runtime(exported):
    composer, _, ((base, item), _), root = exported
    save_image(root / "base.png", base)
    save_image(root / "item.png", item)
    run_documentation_example(1, root)
    result, labels = (
        load_image(root / "composite.png"),
        crop_labels_to_base(composer.compose(base, item, turn=False), base),
    )
    is_boot = (result[..., 0] // 4 > result[..., 1]) & (result[..., 3] > 127)
    assert compute_mask_iou(is_boot, labels == 2) > 0.9


def test_export_rejects_composer_that_searches_erased_regions(run, tmp_path, tmp_path_factory):
    model = ComposerModel.load(get_marker_model(tmp_path_factory))
    statistics = model.config.statistics.model_copy(update={"has_only_erased_bases": True})
    replace(model, config=model.config.model_copy(update={"statistics": statistics})).save(tmp_path / "model")
    status, _, error = run("export", tmp_path / "model", "-o", tmp_path / "a.onnx")
    assert status != 0 and "no clean base" in error
    assert not (tmp_path / "a.onnx").exists()


def test_graph_matches_library_score_for_thin_item(exported):
    composer, session, ((base, _), _), _ = exported
    item = np.pad(np.full((6, 400, 4), 255, np.uint8), ((2, 2), (2, 2), (0, 0)))
    (expected,) = composer.pair(base, item, turn=False).placements()
    box, score = session.run(["box", "score"], {"base": base, "item": item})
    assert box == pytest.approx(expected.box, abs=0.005 * max(base.shape))
    assert max(score, expected.score) < 0.05
