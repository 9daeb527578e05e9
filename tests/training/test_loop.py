"""The loop, its budgets and its checkpoints, on a network of a few weights."""

import json

import numpy as np
import pytest
import torch
from torch import nn

from photograft.device import Device
from photograft.errors import ModelError, TrainingError, UsageError
from photograft.io.serialization import read_tensors, save_model
from photograft.models.tensor_ops import seed_rng
from photograft.progress import Progress
from photograft.training.checkpoint import read_run_state
from photograft.training.loop import run_training
from photograft.training.optimization import TrainState
from photograft.training.run import TrainingOptions, TrainingRun


class RegressionStage:
    """Regresses a constant. The batch holds NaN if `fault(step)` is true."""

    def __init__(self, name, budget_weight, seconds, train_state, trainer):
        self.name, self.budget_weight, self.seconds, self.trainer = name, budget_weight, seconds, trainer
        self.train_states = {"network": train_state}

    def step(self, rng):
        self.trainer.clock.now += self.seconds
        train_state, inputs = self.train_states["network"], torch.randn(4, 2, 3, 3) + rng.normal()
        if self.trainer.fault(self.trainer.run.state.steps):
            inputs[0] = torch.nan
        yield train_state, {"error": (train_state.network(inputs).float() - 1).square().mean()}

    def render_previews(self):
        return [np.zeros((8, 8, 3), np.uint8)]


class ToyTrainer(Progress):
    """Trains as the commands do, and records the progress messages."""

    def __init__(self, directory, clock):
        self.directory, self.clock, self.messages = directory, clock, ""

    def say(self, line):
        self.messages += line + "\n"

    def create_run(self, settings=None, data=None, **options):
        options = {
            "out": self.directory,
            "device": "cpu",
            "progress": self,
            "started": self.clock.now,
        } | options
        self.run = TrainingRun(TrainingOptions(**options), settings or {"rate": 1}, data or {"a.jpg": "1"})
        return self.run

    def train(self, fault=lambda _: False, names=("quick", "slow"), **options):
        self.fault = fault
        with self.create_run(**options) as run:
            if not run.find_finished_model():
                with seed_rng(run.seed):
                    network = nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2))
                train_state = TrainState(network, Device(torch.device("cpu"), torch.float32), 0.05)
                stages = [
                    RegressionStage(names[0], 0.75, 1, train_state, self),
                    RegressionStage(names[1], 0.25, 3, train_state, self),
                ]
                run_training(
                    run,
                    stages,
                    lambda: save_model(run.model_directory, "cutter", {}, train_state.ema_model.state_dict()),
                )
        return read_run_state(run.model_directory)


@pytest.fixture
def trainer(tmp_path, clock):
    return ToyTrainer(tmp_path / "model", clock)


def make_interrupt(last_step):
    def raise_interrupt(step):
        if step == last_step:
            raise KeyboardInterrupt

    return raise_interrupt


def read_tensor_files(directory):
    return {path.name: path.read_bytes() for path in directory.rglob("*.safetensors")}


def test_steps_follow_budget_weights_and_loss_falls(trainer):
    state = trainer.train(steps=80)
    assert {name: record.steps for name, record in state.stages.items()} == {"quick": 60, "slow": 20}
    curve = state.stages["quick"].curves["error"]
    assert curve[-1][1] < curve[0][1] / 10


def test_time_follows_budget_weights_and_includes_startup(trainer, clock):
    clock.now = 20
    state = trainer.train(time="2m", started=0)
    assert 114 <= clock.now == state.seconds <= 123
    assert state.stages["slow"].seconds == pytest.approx(25, abs=3)


def test_budget_exhausted_by_preparation_still_saves_model(trainer, clock):
    clock.now = 100
    assert trainer.train(time=5, started=0).steps >= 1
    assert (trainer.directory / "model.safetensors").exists()


@pytest.mark.parametrize("budget", ["time", "steps"])
def test_exhausted_budget_is_reported_and_larger_budget_resumes(trainer, budget):
    first, files = trainer.train(**{budget: 40}), read_tensor_files(trainer.directory)
    for amount in 40, 30:
        assert trainer.train(**{budget: amount}) == first
    assert trainer.messages.count("No budget is left") == 2
    assert read_tensor_files(trainer.directory) == files
    second = trainer.train(**{budget: 80})
    assert f"Resuming after {first.steps} steps" in trainer.messages
    assert second.seconds == pytest.approx(80, abs=4) if budget == "time" else second.steps == 80


def test_interrupted_timed_run_spends_only_remaining_time(trainer, clock):
    with pytest.raises(KeyboardInterrupt):
        trainer.train(make_interrupt(50), time=100)
    spent_seconds, clock.now = read_run_state(trainer.directory).seconds, 5000
    trainer.train(time=100)
    assert spent_seconds > 20
    assert clock.now - 5000 == pytest.approx(100 - spent_seconds, abs=4)


def test_interrupted_and_extended_runs_are_bit_identical(trainer, tmp_path):
    trainer.train(steps=50, out=tmp_path / "straight")
    trainer.train(steps=50, out=tmp_path / "reseeded", seed=1)
    for steps in 1, 7, 50:
        trainer.train(steps=steps, out=tmp_path / "extended")
    for last_step in 3, 25, 44:
        with pytest.raises(KeyboardInterrupt):
            trainer.train(make_interrupt(last_step), steps=50)
    trainer.train(steps=50)
    expected = read_tensor_files(tmp_path / "straight")
    assert expected.keys() == {"model.safetensors", "step-50.safetensors"}
    assert read_tensor_files(trainer.directory) == read_tensor_files(tmp_path / "extended") == expected
    assert read_tensor_files(tmp_path / "reseeded") != expected


def test_training_is_checkpointed_within_30_seconds(trainer, clock):
    unsaved = []
    trainer.train(lambda _: unsaved.append(clock.now - read_run_state(trainer.directory).seconds), time=150)
    assert 10 < max(unsaved) <= 30


def test_preparation_is_checkpointed_within_30_seconds(trainer, clock):
    with trainer.create_run(time=300) as run:
        for clock.now in range(0, 100, 2):
            assert clock.now - read_run_state(trainer.directory).seconds <= 30
            run.report_preparation("Looking")
    with trainer.create_run(time=300) as run:
        assert run.elapsed_seconds >= 70


def test_only_time_budget_truncates_preparation(trainer, clock):
    timed, counted = trainer.create_run(time=100), trainer.create_run(steps=5)
    clock.now = 40
    assert (timed.has_used_budget(0.3), timed.has_used_budget(0.5), counted.has_used_budget(0.01)) == (
        True,
        False,
        False,
    )


def test_cache_is_outside_model_and_cleared_on_restart(trainer):
    with trainer.create_run() as run:
        run.save_cache({"mask": torch.ones(2)})
    assert not read_tensor_files(trainer.directory)
    with trainer.create_run() as run:
        assert run.load_cache()["mask"].tolist() == [1, 1]
    with trainer.create_run(data={"b.jpg": "2"}) as run:
        assert run.load_cache() == {}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"settings": {"rate": 2}}, "rate = 1, not 2"),
        ({"seed": 3}, "seed = 0, not 3"),
        ({"data": {"a.jpg": "2"}}, "a.jpg was changed"),
        ({"data": {"a.jpg": "1", "b.jpg": "1"}}, "b.jpg was added"),
        ({"data": {"b.jpg": "1"}}, "a.jpg was removed"),
    ],
)
def test_changed_settings_or_data_require_overwrite(trainer, change, message):
    state = trainer.train(steps=6)
    with pytest.raises(UsageError, match=f"{message}.*`overwrite`"):
        trainer.train(steps=9, **change)
    assert read_run_state(trainer.directory) == state
    assert trainer.train(steps=2, overwrite=True, **change).steps == 2


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_foreign_model_is_not_overwritten(trainer, name):
    trainer.directory.mkdir()
    (trainer.directory / name).write_text("theirs")
    with pytest.raises(UsageError, match="`overwrite`"):
        trainer.train(steps=1)
    assert (trainer.directory / name).read_text() == "theirs"


def test_concurrent_run_in_same_directory_is_rejected(trainer):
    with trainer.create_run(), pytest.raises(UsageError, match="Another run"):
        trainer.train(steps=1)


@pytest.mark.parametrize("name", ["state.json", "step-3.safetensors"])
def test_damaged_checkpoint_error_names_file(trainer, name):
    trainer.train(steps=3)
    (trainer.directory / "checkpoint" / name).write_text("{}")
    with pytest.raises(ModelError, match=f"{name} is damaged"):
        trainer.train(steps=5)


def test_nan_steps_are_skipped_and_counted(trainer):
    state = trainer.train(lambda step: step % 3 == 1, steps=45)
    assert (state.steps, state.skipped_steps) == (45, 15)
    assert "15 steps were skipped" in trainer.messages
    assert all(
        value.isfinite().all() for value in read_tensors(trainer.directory / "model.safetensors").values()
    )


def test_persistent_nan_stops_training_at_last_finite_state(trainer, tmp_path):
    trainer.train(steps=10, out=tmp_path / "good")
    with pytest.raises(TrainingError, match="not finite"):
        trainer.train(lambda step: step >= 10, steps=500)
    assert (
        read_tensor_files(trainer.directory)["model.safetensors"]
        == read_tensor_files(tmp_path / "good")["model.safetensors"]
    )
    [checkpoint] = trainer.directory.glob("checkpoint/*.safetensors")
    assert all(value.isfinite().all() for value in read_tensors(checkpoint).values())
    json.loads((trainer.directory / "checkpoint/state.json").read_text(), parse_constant=pytest.fail)


def test_report_is_beside_model_and_escapes_html(trainer, tmp_path):
    trainer.train(steps=8, out=tmp_path / "a&b", settings={"category": "<script>"}, names=("<i>", "slow"))
    page = (tmp_path / "a&b.report.html").read_text()
    assert all(text in page for text in ("a&amp;b", "&lt;script&gt;", "&lt;i&gt;"))
    assert "<script>" not in page and "<i>" not in page
    assert page.count("<polyline") == page.count("data:image/") == 2


@pytest.mark.parametrize("is_frozen", [True, False])
def test_checkpoint_without_freeze_setting_resumes_and_then_records_it(trainer, is_frozen):
    trainer.train(steps=2)
    assert trainer.train(steps=4, settings={"rate": 1, "freeze_early_layers": is_frozen}).steps == 4
    with pytest.raises(UsageError, match=f"freeze_early_layers = {is_frozen}, not"):
        trainer.train(steps=6, settings={"rate": 1, "freeze_early_layers": not is_frozen})
