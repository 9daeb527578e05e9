"""Loading turntable views, and the samples and training stage that use them."""

import shutil

import cv2
import numpy as np
import pytest
import torch

from photograft.cutter import Cutter
from photograft.data.index import index_dataset
from photograft.data.labeling import ExampleLabeler
from photograft.data.loading import BudgetedLoader
from photograft.data.views import load_views, sample_view_pair
from photograft.errors import DataError
from photograft.image.masks import compute_mask_iou
from photograft.inference.view_synthesis import make_view_change
from photograft.models.tensor_ops import to_batch
from photograft.models.view_synthesis import ViewSynthesisNetwork
from photograft.training.run import TrainingOptions, TrainingRun
from tests.helpers.scenes import get_furniture_dataset, load_dataset, load_image, save_image
from tests.helpers.stages import build_stages, find_unconverged_curves, run_stage_steps

pytestmark = pytest.mark.slow


def load_view_set(directory, resolution=48):
    index = index_dataset(directory, None, has_cutter=False)
    with TrainingRun(TrainingOptions(steps=1), {}, {}) as run:
        return load_views(
            BudgetedLoader(run),
            index,
            index.views,
            ExampleLabeler(128, None, None, Cutter(device="cpu", quality="fast")),
            resolution,
        )


@pytest.fixture(scope="module")
def views(tmp_path_factory):
    return load_view_set(get_furniture_dataset(tmp_path_factory) / "train")


def test_target_depth_warps_source_view_onto_target_view(views):
    rng = np.random.default_rng(0)
    pairs = [
        pair for _ in range(24) if abs((pair := sample_view_pair(rng, views, 48, 30)).azimuth_delta) >= 20
    ]
    assert {pair.is_mirrored for pair in pairs} == {False, True}
    sources, targets = to_batch([pair.source for pair in pairs]), to_batch([pair.target for pair in pairs])
    depth = torch.from_numpy(np.stack([pair.depth for pair in pairs]))[:, None].nan_to_num()
    deltas = [pair.azimuth_delta for pair in pairs]
    view_change = make_view_change(deltas, [False] * len(pairs), 20, sources.device)
    flow = ViewSynthesisNetwork().predict_flow(sources, depth, view_change)
    rotated_iou, unrotated_iou = (
        compute_mask_iou(mask.numpy() > 0.5, targets[:, 3:].numpy() > 0.5)
        for mask in (flow.coverage, sources[:, 3:])
    )
    assert rotated_iou > max(0.65, unrotated_iou + 0.12)


def test_view_synthesis_losses_decrease(views, tmp_path_factory):
    stages, model = build_stages(load_dataset(get_furniture_dataset(tmp_path_factory) / "train"), views)
    curves = run_stage_steps(stages["viewpoint"], [0] * 30)
    assert not find_unconverged_curves(curves, ["base azimuth", "item azimuth", "depth", "flow", "mask"], 0.9)
    assert model.config.statistics.is_azimuth_conditioned and not model.config.statistics.has_rotation


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda directory: shutil.rmtree(directory / "views/bases"), "no views in"),
        (
            lambda directory: save_image(directory / "views/items/a/front.png", np.zeros((4, 4), np.uint8)),
            "front.png is not named",
        ),
        (
            lambda directory: save_image(directory / "views/items/a/10.png", np.zeros((4, 4), np.uint8)),
            "has 1 views",
        ),
        (
            lambda directory: (directory / "azimuths.json").write_text('{"a": {"base": "left"}}'),
            "not valid at a.base",
        ),
        (
            lambda directory: [
                save_image(path, cv2.flip(load_image(path), 0))
                for path in sorted(directory.glob("views/items/*/*"))[::2]
            ],
            "do not show objects that rotate",
        ),
    ],
)
def test_load_views_reports_invalid_views(tmp_path, tmp_path_factory, corrupt, message):
    corrupt(
        directory := shutil.copytree(get_furniture_dataset(tmp_path_factory) / "train", tmp_path / "data")
    )
    with pytest.raises(DataError, match=message):
        load_view_set(directory)
