import filecmp
import json
import re
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from photograft import Cutter, Progress
from photograft.errors import DataError, PictureError, UsageError
from photograft.image.masks import compute_mask_iou
from photograft.models.backbones import Dino
from photograft.training import cutter as training
from photograft.training import pseudo_labels
from photograft.training.checkpoint import read_run_state
from photograft.training.pseudo_labels import load_mask_prompts
from photograft.training.stages.segmentation import CutAndPasteStage
from tests.helpers.images import (
    TINY_CUTTER_CONFIG,
    draw_ball_and_crate,
    draw_ball_image,
    draw_grass_background,
    save_ball_images,
    save_coco,
    save_image,
)


class RecordingProgress(Progress):
    def __init__(self):
        self.text = ""

    def say(self, line):
        self.text += line + "\n"


@pytest.mark.slow
def test_interrupted_run_produces_identical_files(ball_cutter, tmp_path, monkeypatch, clock):
    step, started_stages, model = CutAndPasteStage.step, [], tmp_path / "model"

    def interrupted_step(stage, rng):
        started_stages.append(stage)
        clock.now += 30 * (len(started_stages) == 2)
        if len(started_stages) == 3:
            raise KeyboardInterrupt
        return step(stage, rng)

    def train():
        options = {
            "steps": ball_cutter.steps,
            "config": TINY_CUTTER_CONFIG,
            "device": "cpu",
            "started": clock.now,
        }
        Cutter.train(ball_cutter.image_directory, out=model, progress=progress, **options)

    progress = RecordingProgress()
    monkeypatch.setattr(CutAndPasteStage, "step", interrupted_step)
    with pytest.raises(KeyboardInterrupt):
        train()
    train()
    assert "Resuming after" in progress.text
    for name in "config.json", "model.safetensors", f"checkpoint/step-{ball_cutter.steps}.safetensors":
        assert filecmp.cmp(model / name, ball_cutter.directory / name, shallow=False), name
    shutil.rmtree(model)


@pytest.mark.parametrize(("prompt_kind", "category"), [("masks", "ball"), ("boxes", "crate")])
@pytest.mark.slow
def test_prompts_for_few_images_select_target_object(tmp_path, prompt_kind, category):
    objects = {}
    for seed in range(4):
        image, ball, crate = draw_ball_and_crate(seed)
        save_image(tmp_path / "photos" / f"{seed}.png", image)
        if seed < 2:
            save_image(tmp_path / "masks" / f"{seed}.png", ball)
            objects[f"{seed}.png"] = [("ball", ball), ("crate", crate)]
    prompt_options = {
        "masks": {"masks": tmp_path / "masks"},
        "boxes": {"boxes": save_coco(tmp_path / "boxes.json", objects), "category": "crate"},
    }
    cutter = Cutter.train(
        tmp_path / "photos", steps=1, config=TINY_CUTTER_CONFIG, **prompt_options[prompt_kind]
    )
    for seed in 10, 11:
        image, ball, crate = draw_ball_and_crate(seed)
        assert compute_mask_iou(cutter.cut(image).mask > 127, ball if category == "ball" else crate) > 0.85


def test_mask_prompt_must_match_image_name_and_size(tmp_path):
    image = save_image(tmp_path / "photos/a.png", draw_grass_background(0))
    save_image(tmp_path / "masks/b.png", np.ones((120, 160), bool))
    with pytest.raises(DataError, match="No mask"):
        load_mask_prompts(tmp_path / "masks", image.parent, [image])
    save_image(tmp_path / "masks/a.png", np.ones((160, 120), bool))
    with pytest.raises(PictureError, match=r"a\.png is not the size"):
        load_mask_prompts(tmp_path / "masks", image.parent, [image])[image](draw_grass_background(0))


@pytest.mark.slow
def test_training_on_single_image_has_no_side_effects(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images = save_ball_images(tmp_path / "photos", 1)

    def get_global_state():
        flags = torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype()
        return flags, torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()

    before, (image, mask) = get_global_state(), draw_ball_image(20)
    cutter = Cutter.train(images, steps=2, config=TINY_CUTTER_CONFIG | {"sam_size": 256})
    assert compute_mask_iou(cutter.cut(image).mask > 127, mask) > 0.85
    assert get_global_state() == before
    assert capfd.readouterr() == ("", "")
    assert list(tmp_path.iterdir()) == [images]


@pytest.mark.slow
def test_student_uses_backgrounds_and_is_evaluated_on_holdout(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "CONFIG", training.CutterTrainingConfig(min_images_for_holdout=8))
    monkeypatch.setattr(training, "SegmentationSampler", sampler := Mock(wraps=training.SegmentationSampler))
    background_path = save_image(tmp_path / "walls/a.png", np.full((20, 20, 3), 77, np.uint8))
    monkeypatch.setattr(
        pseudo_labels, "CONFIG", pseudo_labels.LabelingConfig(seed_image_count=3, max_fitting_images=6)
    )
    progress = RecordingProgress()
    config = TINY_CUTTER_CONFIG | {"teacher_size": 84, "least_agreement": 0}
    Cutter.train(
        save_ball_images(tmp_path, 9),
        backgrounds=background_path.parent,
        steps=1,
        config=config,
        progress=progress,
    )
    train_images, backgrounds, _ = sampler.call_args.args
    assert 0 < len(train_images) < 9
    assert "Learning from" not in progress.text
    assert [image.mean() for image in backgrounds] == [77]
    assert re.search(r"matches its teacher with IoU 0\.\d\d, so inference uses the student", progress.text)
    assert re.search(r"the teacher where the student's confidence is below 0\.\d\d", progress.text)


@pytest.mark.parametrize(("overwrite", "expected"), [(False, (0.1, 0.88, 0)), (True, (0.03, 0.5, 384))])
def test_resumed_run_keeps_former_defaults(tmp_path, monkeypatch, overwrite, expected):
    settings = {"kind": "cutter", "adversarial_share": 0.1, "least_agreement": 0.88}
    (tmp_path / "model/checkpoint").mkdir(parents=True)
    state = {"format_version": 1, "recipe": settings, "data": {}, "stages": {"masks": {"steps": 1}}}
    (tmp_path / "model/checkpoint/state.json").write_text(json.dumps(state))
    monkeypatch.setattr(training, "_train_default_cutter", train := Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        Cutter.train(save_ball_images(tmp_path / "photos", 1), out=tmp_path / "model", overwrite=overwrite)
    resolved = train.call_args.args[2]
    assert (resolved.adversarial_share, resolved.least_agreement, resolved.sam_size) == expected


@pytest.fixture
def run_preparation(tmp_path, clock, monkeypatch):
    """Return a function that runs a timed training's preparation, calling `on_encode` at each DINO call."""
    images, encode = save_ball_images(tmp_path / "photos", 5), Dino.encode
    # Without prefetching, so that the fake clock advances in a fixed order.
    monkeypatch.setattr(
        pseudo_labels, "map_parallel", lambda work, jobs, _: ((job, work(job)) for job in jobs)
    )

    def run(seconds, on_encode=lambda: None):
        progress = RecordingProgress()
        monkeypatch.setattr(Dino, "encode", lambda *arguments: on_encode() or encode(*arguments))
        monkeypatch.setattr(training, "StudentNetwork", Mock(side_effect=KeyboardInterrupt))
        options = {"time": seconds, "config": TINY_CUTTER_CONFIG | {"teacher_size": 84}, "started": clock.now}
        with pytest.raises(KeyboardInterrupt):
            Cutter.train(images, out=tmp_path / "model", progress=progress, **options)
        return progress.text

    return run


@pytest.mark.slow
def test_preparation_records_elapsed_time_and_is_cached(run_preparation, clock, tmp_path):
    def advance_clock():
        assert clock.now - read_run_state(tmp_path / "model").seconds <= 30
        clock.now += 9

    assert "Learning from" not in run_preparation(3600, advance_clock)
    run_preparation(3600, lambda: pytest.fail("The images were labeled again."))


@pytest.mark.slow
def test_short_budget_labels_subset_and_longer_budget_labels_all(run_preparation, clock):
    def advance_clock():
        clock.now += 4

    assert re.search("Learning from [1-4] of the 5 images", run_preparation(20, advance_clock))
    assert "Learning from" not in run_preparation(3600, advance_clock)


@pytest.mark.parametrize(("min_label_count", "expected_count"), [(1, 3), (80, 4)])
@pytest.mark.slow
def test_labeling_runs_longer_with_few_labels(
    run_preparation, clock, monkeypatch, min_label_count, expected_count
):
    def advance_clock():
        clock.now += 18

    monkeypatch.setattr(
        pseudo_labels, "CONFIG", pseudo_labels.LabelingConfig(min_label_count=min_label_count)
    )
    assert f"Learning from {expected_count} of" in run_preparation(100, advance_clock)


@pytest.mark.slow
def test_run_interrupted_during_preparation_labels_all_images(run_preparation, clock):
    def interrupt_second_encoding():
        if clock.now:
            raise KeyboardInterrupt
        clock.now = 130

    run_preparation(300, interrupt_second_encoding)
    assert "Learning from" not in run_preparation(300)


@pytest.mark.slow
def test_train_rejects_directory_without_usable_images(tmp_path):
    with pytest.raises(UsageError, match=r"not a (folder|directory)"):
        Cutter.train(tmp_path / "missing", steps=1)
    with pytest.raises(DataError, match="no images"):
        Cutter.train(tmp_path, steps=1)
    (tmp_path / "a.jpg").write_text("not an image")
    with pytest.raises(DataError, match="None of the images"):
        Cutter.train(tmp_path, steps=1)
