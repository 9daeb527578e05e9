"""Distributed training and batch jobs on two ranks."""

import hashlib
import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from photograft import Composer, Cutter, PhotograftError, parallel
from photograft.cli import console as threads
from photograft.cli import main
from photograft.cli.console import configure_worker_threads
from photograft.data.loading import BudgetedLoader
from photograft.device import select_device
from photograft.distributed import get_rank, is_main_process, require_equal_across_ranks
from photograft.errors import OutputError
from photograft.io.outputs import OutputWriter
from photograft.models.tensor_ops import seed_rng
from photograft.training import pseudo_labels
from photograft.training.checkpoint import read_run_state
from photograft.training.loop import run_training
from photograft.training.optimization import TrainState
from photograft.training.run import TrainingOptions, TrainingRun
from tests.faults.ranks import get_loopback_interface, run_on_two_ranks
from tests.helpers.images import draw_ball_and_crate, save_ball_images, save_coco, save_image
from tests.helpers.scenes import RecordingProgress, write_scenes

pytestmark = pytest.mark.slow


def hash_tensors(tensors):
    return hashlib.sha256(
        b"".join(value.numpy().tobytes() for value in tensors if value.is_floating_point())
    ).hexdigest()


def parse_rank_outputs(ranks):
    assert [(rank.status, rank.err) for rank in ranks] == [(0, "")] * 2
    return [json.loads(rank.out) for rank in ranks]


def print_averaged_gradients():
    network = nn.ParameterDict({name: torch.zeros(1) for name in ("both", "one", "none")})
    train_state = TrainState(network, select_device("cpu"), 0.1)
    train_state.apply_gradients(
        (network["both"] if is_main_process() else 3 * network["both"] + 8 * network["one"]).sum()
    )
    print(json.dumps({name: value.grad and value.grad.item() for name, value in network.items()}))


def test_all_reduce_averages_gradients_and_treats_missing_as_zero():
    assert (
        parse_rank_outputs(run_on_two_ranks(print_averaged_gradients))
        == [{"both": 2, "one": 4, "none": None}] * 2
    )


class UnevenStage:
    """A stage that updates its critic on random steps. Rank 1 produces NaN on every fifth step."""

    budget_weight = 1

    def __init__(self, name, run, train_states):
        self.name, self.run, self.train_states, self.input_sums = name, run, train_states, []

    def step(self, rng):
        generator, critic = self.train_states.values()
        inputs = torch.randn(4, 2, 3, 3)
        self.input_sums.append(inputs.sum().item())
        if rng.random() < 0.5:
            yield critic, {"critic": (critic.network(inputs) - 1).square().mean()}
        if get_rank() == 1 and self.run.state.steps % 5 == 4:
            inputs = inputs * torch.nan
        yield (
            generator,
            {
                "generator": (critic.network(generator.network(inputs)) - generator.ema_model(inputs))
                .square()
                .mean()
            },
        )

    def render_previews(self):
        return []


def train_toy_networks(*attempts):
    results = []
    for options in attempts:
        # Rank 1's start time is far in the past.
        clock_skew = {"started": -1e6} if get_rank() else {}
        with TrainingRun(TrainingOptions(device="cpu", **options, **clock_skew), {}, {}) as run:
            with seed_rng(get_rank()):
                networks = [nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)) for _ in range(2)]
            train_states = {
                str(index): TrainState(network, run.device, 0.05) for index, network in enumerate(networks)
            }
            stages = [UnevenStage(name, run, train_states) for name in "ab"]
            run_training(run, stages, lambda: None, reserved_seconds=0)
        tensors = (value for state in train_states.values() for value in state.to_state_dict().values())
        results.append({
            "weights": hash_tensors(tensors),
            "step_counts": [len(stage.input_sums) for stage in stages],
            "skipped": run.state.skipped_steps,
            "input_sums": stages[0].input_sums,
        })  # fmt: skip
    print(json.dumps(results))


def test_replicas_stay_equal_under_uneven_steps_nan_resume_and_clock_skew():
    attempts = [
        {"out": out, "steps": steps}
        for out, steps in (("uninterrupted", 20), ("resumed", 7), ("resumed", 20))
    ]
    main_rank, other_rank = parse_rank_outputs(run_on_two_ranks(train_toy_networks, *attempts, {"time": 0.2}))
    for first, second in zip(main_rank, other_rank, strict=True):
        assert set(first.pop("input_sums")).isdisjoint(second.pop("input_sums"))
    assert main_rank == other_rank
    assert main_rank[0]["weights"] == main_rank[2]["weights"] != main_rank[1]["weights"]
    assert main_rank[0]["skipped"] == read_run_state(Path("uninterrupted")).skipped_steps == 4


def load_until_deadline():
    budget_checks = iter([False] * 5 * get_rank() + [True])
    run = SimpleNamespace(
        seed=0,
        load_cache=dict,
        report_preparation=str,
        progress=RecordingProgress(),
        has_used_budget=lambda _: next(budget_checks),
    )
    print(json.dumps(BudgetedLoader(run).load_subset("numbers", abs, range(100), 100, 0.5)))


def test_all_ranks_keep_subset_of_slowest_rank():
    main_rank, other_rank = parse_rank_outputs(run_on_two_ranks(load_until_deadline))
    assert main_rank == other_rank and len(main_rank) == 8


def train_cutter():
    pseudo_labels.CONFIG = replace(pseudo_labels.CONFIG, max_fitting_images=2)
    progress = RecordingProgress()
    cutter = Cutter.train("images", steps=2, config="cutter.toml", device="cpu", progress=progress)
    print(json.dumps([cutter.fingerprint, progress.messages]))


def test_distributed_pseudo_labeling_gives_identical_cutters():
    save_ball_images(Path("images"), 4)
    main_rank, other_rank = parse_rank_outputs(run_on_two_ranks(train_cutter))
    assert main_rank == other_rank
    assert not any("Learning from" in line for line in main_rank[1])


def test_only_rank_0_prints_and_writes_during_composer_training():
    write_scenes(Path("data"), 3, ["masks"])
    Path("data/composites/02.png").write_bytes(b"")
    for steps, status, expected_text in (
        (1, 1, "Found 3"),
        (2, 1, "Resuming after 1"),
        (2, 0, "No budget is left"),
    ):
        arguments = f"train composer data -o model --steps {steps} --config composer.toml --device cpu"
        main_rank, other_rank = run_on_two_ranks(main, arguments.split())
        assert other_rank == (0, "", "")
        assert (main_rank.status, main_rank.err.count("02.png"), expected_text in main_rank.out) == (
            status,
            status,
            True,
        )
    assert Composer.load("model").category is None


def fail_on_rank_1(fault):
    try:
        with OutputWriter([], [Path("out")], []):
            if get_rank() == 1 and fault == "error":
                raise OutputError("The disk is full.")
            if get_rank() == 1 and fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            require_equal_across_ranks("their files", get_rank() if fault == "other files" else 0)
    except PhotograftError as error:
        print(f"{type(error).__name__}: {error}")


@pytest.mark.parametrize(
    ("fault", "expected_error"),
    [
        ("error", "OutputError: The disk is full."),
        ("kill", "ProcessError: Another process cannot be reached"),
        ("other files", "ProcessError: The processes differ in their files"),
    ],
)
def test_failure_on_one_rank_propagates(fault, expected_error):
    main_rank, other_rank = run_on_two_ranks(fail_on_rank_1, fault)
    assert main_rank.out.startswith(expected_error)
    assert other_rank.status == -signal.SIGKILL if fault == "kill" else other_rank.out == main_rank.out


def write_to_private_directory():
    Path(directory := f"disk-{get_rank()}").mkdir()
    os.chdir(directory)
    fail_on_rank_1(None)


def test_unshared_output_directory_is_rejected():
    assert all("choose a shared one" in rank.out for rank in run_on_two_ranks(write_to_private_directory))


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [("cut in -o in", "replace the input"), ("render chair-table -o a", "without torchrun")],
)
def test_usage_error_is_printed_once(arguments, reason):
    save_ball_images(Path("in"), 1)
    main_rank, other_rank = run_on_two_ranks(main, arguments.split())
    assert (main_rank.status, main_rank.err.count("\n"), other_rank) == (2, 1, (2, "", ""))
    assert reason in main_rank.err


def print_thread_count_for_32_cores():
    parallel.get_core_count = threads.get_core_count = lambda: 32
    configure_worker_threads()
    print(torch.get_num_threads())


def test_thread_count_per_worker_matches_single_process():
    assert parse_rank_outputs(run_on_two_ranks(print_thread_count_for_32_cores)) == [4, 4]


def test_torchrun_cut_matches_single_process(run, ball_cutter, monkeypatch):
    objects = {}
    for seed in range(3):
        image, ball, _ = draw_ball_and_crate(seed)
        objects[save_image(Path(f"in/{seed}.png"), image).name] = [("ball", ball)]
    arguments = [
        "cut",
        "in",
        "--boxes",
        save_coco(Path("boxes.json"), objects),
        "--model",
        ball_cutter.directory,
    ]
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", get_loopback_interface())
    command = [sys.executable, *torchrun.split(), "--local-addr", "127.0.0.1", "-m", "photograft", *arguments]
    distributed_run = subprocess.run(
        [*command, "-o", "out"], capture_output=True, text=True, check=True, timeout=300
    )

    def read_output_files():
        return {path.name: "ledger" in path.name or path.read_bytes() for path in Path("out").iterdir()}

    written = read_output_files()
    assert {"0-1.png", "1-2.png", "2-3.png", "instances.json"} <= written.keys()
    assert run(*arguments, "-o", "out") == (
        0,
        distributed_run.stdout,
        "",
    )  # the manifest lists both ranks' files
    assert read_output_files() == written
