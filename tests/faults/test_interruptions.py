"""Kills, Ctrl-C, full disks and concurrent runs. `benchmarks/faults.py` does the same at length."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.faults import CASES, FaultInjector, write_fault_inputs
from photograft.io.outputs import lock_directory
from photograft.training.stages.placement import PlacementStage
from tests.helpers.scenes import get_marker_model, write_scenes

pytestmark = pytest.mark.slow

TRAIN = "train composer data -o model --config composer.toml --device cpu --steps"


@pytest.mark.parametrize("case", ["cut", "train composer"])
def test_rerun_after_kill_or_full_disk_gives_same_files(case, tmp_path, ball_cutter):
    shorter = {"cut": f" --model {ball_cutter.directory}", "train composer": " --steps 2"}
    trial = FaultInjector(
        CASES[case] + shorter[case], write_fault_inputs(tmp_path / "data", 2), tmp_path / "out"
    )
    assert trial.run_with_kills(1, seed=3)["kills"] == 1
    assert trial.run_with_file_size_limits([0.5])["full disks"] == 1


def test_temporary_files_of_killed_run_are_removed(run, monkeypatch):
    write_scenes(Path("data"), 1)
    assert run(*TRAIN.split(), 1).status == 0
    before = set(Path().rglob("*"))
    with monkeypatch.context() as killed:
        killed.setattr(Path, "replace", lambda *_: None)
        assert run(*TRAIN.split(), 1, "-o", "model", "--overwrite").status == 0
    assert {path.parent.name for path in Path().rglob("*.tmp")} == {"", "model"}
    assert run(*TRAIN.split(), 1, "--overwrite").status == 0
    shutil.copy("model/checkpoint/step-1.safetensors", "model/checkpoint/step-0.safetensors")
    assert "No budget is left" in run(*TRAIN.split(), 1).out
    assert set(Path().rglob("*")) == before


@pytest.mark.parametrize(
    ("fault", "status", "reason"),
    [(KeyboardInterrupt, 130, ""), ("nan", 1, "not finite 10 times"), ("memory", 1, "smaller --size")],
)
def test_stopped_run_resumes(run, monkeypatch, fault, status, reason):
    def step(stage, _):
        if fault == "nan":
            yield stage.train_state, {"place": stage.train_state.network.head.weight.sum() * np.nan}
        else:
            raise torch.OutOfMemoryError if fault == "memory" else fault

    write_scenes(Path("data"), 1)
    with monkeypatch.context() as patch:
        patch.setattr(PlacementStage, "step", step)
        stopped = run(*TRAIN.split(), 99)
    assert (stopped.status, stopped.err.count("\n")) == (status, bool(reason))
    assert reason in stopped.err
    steps = sum(
        record["steps"]
        for record in json.loads(Path("model/checkpoint/state.json").read_text())["stages"].values()
    )
    assert run(*TRAIN.split(), steps + 1).status == 0


@pytest.mark.parametrize(
    "command",
    [
        "cut data/bases -o out",
        "cut data/bases -o other --masks out",
        "train cutter data/bases -o out",
        "train composer data -o out --overwrite",
        "compose data/bases data/items -o out --at 1,1,9,9",
        "decompose data/composites -o out --model {}",
        "render chair-table -n 1 -o out",
    ],
)
def test_concurrent_run_in_same_directory_is_rejected(run, tmp_path_factory, command):
    write_scenes(Path("data"), 1)
    with lock_directory(Path("out")):
        status, out, err = run(*command.format(get_marker_model(tmp_path_factory)).split())
    assert (status, out) == (2, "")
    assert err.startswith("Another run is writing to out;")
    assert not [*Path("out").glob("[!.]*")]
