"""Evaluation of a composer on rendered datasets."""

import json
import shutil

import numpy as np
import pytest
import torch

from photograft import Composer, Progress
from photograft.evaluation.composer import aggregate_metrics, compute_view_metrics, evaluate_samples
from photograft.image.geometry import make_box_transform
from photograft.inference.composer_model import ComposerModel
from photograft.inference.pairing import CompositionSession
from tests.helpers.scenes import (
    compute_box,
    draw_block,
    draw_boot,
    get_basket_dataset,
    get_basket_model,
    get_furniture_dataset,
    get_furniture_model,
    load_image,
)


def test_view_metrics_ignore_scale_and_padding():
    l1, iou = compute_view_metrics(draw_boot(4, margin=30), draw_boot(8))
    assert l1 < 0.005 and iou > 0.97
    assert compute_view_metrics(draw_boot(8), draw_block(192, 128))[1] == pytest.approx(
        1 - 8 * 14 / (16 * 24), abs=0.02
    )


@pytest.mark.slow
def test_constant_occlusion_order_matches_fixed_order_baseline(tmp_path_factory):
    scores = []
    for logit in (99, -99):
        model = ComposerModel.load(get_basket_model(tmp_path_factory))
        with torch.no_grad():
            model.networks.composition.decoder.head.bias.fill_(logit)
        means = aggregate_metrics(
            evaluate_samples(
                Composer(model, device="cpu"), get_basket_dataset(tmp_path_factory) / "test", Progress()
            )
        )
        scores.append(means["overlap_accuracy"])
    assert sum(scores) == pytest.approx(1, abs=0.01)
    assert max(scores) == pytest.approx(means["overlap_accuracy_fixed_order"], abs=0.01)


@pytest.mark.slow
def test_true_placement_scores_high_despite_different_frames(tmp_path_factory, monkeypatch):
    data = get_basket_dataset(tmp_path_factory) / "test"
    boxes_by_base = {}
    for path in (data / "bases").iterdir():
        input_box, base, item = (
            compute_box(load_image(image_path)[..., 3] > 127)
            for image_path in (
                path,
                data / f"layers/{path.stem}.base.png",
                data / f"layers/{path.stem}.item.png",
            )
        )
        matrix = make_box_transform(base, input_box)
        boxes_by_base[load_image(path).tobytes()] = (
            (np.reshape(item, (2, 2)) - 0.5) * matrix.diagonal() + matrix[:, 2] + 0.5
        ).ravel()
    composer = Composer.load(get_basket_model(tmp_path_factory), device="cpu")
    predicted_metrics = aggregate_metrics(evaluate_samples(composer, data, Progress()))
    monkeypatch.setattr(
        CompositionSession, "placements", lambda session: [boxes_by_base[session._base.pixels.tobytes()]]
    )
    with torch.no_grad():
        composer._model.networks.composition.decoder.head.bias.fill_(99)
    oracle_metrics = aggregate_metrics(evaluate_samples(composer, data, Progress()))
    assert oracle_metrics["item_iou"] > max(0.55, predicted_metrics["item_iou"] + 0.2)


@pytest.mark.slow
def test_discarding_images_changes_neither_metrics_nor_report(run, tmp_path, tmp_path_factory, monkeypatch):
    model, data = get_basket_model(tmp_path_factory), get_basket_dataset(tmp_path_factory) / "test"
    monkeypatch.setattr(
        "photograft.evaluation.composer.load_inception_extractor", lambda _: lambda rgb: rgb.mean((0, 1))
    )
    retained = run("evaluate", model, data, "--json", "-o", tmp_path / "retained.html")
    monkeypatch.setattr("photograft.evaluation.composer._MAX_RETAINED_COUNT", 2)
    assert run("evaluate", model, data, "--json", "-o", tmp_path / "dropped.html") == retained
    assert (tmp_path / "dropped.html").read_bytes() == (tmp_path / "retained.html").read_bytes()
    samples = evaluate_samples(Composer.load(model), data, Progress())
    assert [sample.result is not None for sample in samples] == [True] * 2 + [False] * 6


@pytest.mark.slow
def test_symmetric_base_accepts_opposite_view(tmp_path, tmp_path_factory):
    data = shutil.copytree(get_furniture_dataset(tmp_path_factory) / "test", tmp_path / "data")
    composer = Composer.load(get_furniture_model(tmp_path_factory), device="cpu")
    azimuths, errors = json.loads((data / "azimuths.json").read_text()), []
    for symmetry in (1, 2):
        for entry in azimuths.values():
            entry |= {"base": (entry["item"] + 180) % 360, "symmetry": symmetry}
        (data / "azimuths.json").write_text(json.dumps(azimuths))
        errors.append(aggregate_metrics(evaluate_samples(composer, data, Progress()))["view_l1_unturned"])
    assert errors[1] < errors[0] / 3
