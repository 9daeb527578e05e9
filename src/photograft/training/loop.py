"""The training loop that every stage of every preset shares, the stage protocol, and the training report."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from photograft.distributed import (
    broadcast_object,
    gather_objects,
    get_rank,
    get_world_size,
    is_main_process,
    require_equal_across_ranks,
)
from photograft.errors import TrainingError
from photograft.io.html import Chart, Figure, Section, write_page
from photograft.io.serialization import (
    CHECKPOINT_DIRECTORY,
    add_prefix,
    make_corruption_error,
    select_prefix,
    validate_finite,
)
from photograft.models.tensor_ops import seed_rng
from photograft.training.checkpoint import StageRecord, read_checkpoint_tensors
from photograft.training.optimization import TrainState, broadcast_buffers, broadcast_tensors
from photograft.training.run import REPORT_SUFFIX, TrainingRun

LossUpdates = Iterator[tuple[TrainState, dict[str, Tensor]]]

_MAX_CONSECUTIVE_FAILURES = 10
_CURVE_RESOLUTION = 30  # a point of a loss curve averages one more step for every this many steps taken


class Stage(Protocol):
    """One trainable objective. Stages are interleaved, so each gets budget in proportion to `budget_weight`.

    `name` and the keys of `train_states` are checkpoint keys, and a stage's index seeds its steps.
    """

    name: str
    budget_weight: float

    @property
    def train_states(self) -> Mapping[str, TrainState]: ...

    def step(self, rng: np.random.Generator, /) -> LossUpdates:
        """Yield train states with their weighted, named losses. The loop updates each before resuming."""

    def render_previews(self) -> list[np.ndarray]:
        """Return uint8 sample images (H, W, C) for the report."""


def run_training(
    run: TrainingRun, stages: Sequence[Stage], save_model: Callable[[], None], reserved_seconds: float = 2
) -> None:
    """Train `stages` until the budget is spent. `save_model` is called before each checkpoint.

    `reserved_seconds` of a time budget are left for the caller's final work, the files and the report.
    Under `torchrun`, every rank steps the stage that the main process selects, on its own batch.
    """
    train_states = {name: state for stage in stages for name, state in stage.train_states.items()}
    stages = [stage for stage in stages if stage.budget_weight > 0]
    records = [run.state.stages.setdefault(stage.name, StageRecord()) for stage in stages]
    require_equal_across_ranks("their stages", [[stage.name for stage in stages], [*train_states]])
    _restore_checkpoint(run, train_states)
    if get_world_size() > 1:
        _load_state_dicts(train_states, broadcast_tensors(0, _collect_state_dicts(train_states)))

    def save_checkpoint() -> None:
        save_model()
        run.save_checkpoint(_collect_state_dicts(train_states))

    def select_stage() -> int | None:
        is_out_of_time = run.elapsed_seconds + reserved_seconds >= run.budget.seconds
        if run.state.steps >= run.budget.steps or (is_out_of_time and run.state.steps >= len(stages)):
            return None
        spent = [record.seconds if run.budget.is_timed else record.steps for record in records]
        return min(range(len(stages)), key=lambda index: spent[index] / stages[index].budget_weight)

    failure_counts = [0] * len(stages)
    while (index := broadcast_object(select_stage())) is not None:
        succeeded = _run_step(run, stages[index], records[index], index)
        run.state.skipped_steps += not succeeded
        failure_counts[index] = 0 if succeeded else failure_counts[index] + 1
        if failure_counts[index] == _MAX_CONSECUTIVE_FAILURES:
            save_checkpoint()
            raise TrainingError(
                f"The {stages[index].name} loss was not finite {failure_counts[index]} times in a row, so "
                "training stopped at the last finite state; restart with a lower learning_rate in `config`."
            )
        run.report_progress("Training", sum(record.seconds for record in records) / run.state.steps)
        if run.is_checkpoint_due and is_main_process():
            save_checkpoint()

    if run.report_path:
        with seed_rng(run.seed), torch.no_grad(), run.device.autocast():
            _write_report(run.report_path, run, {stage.name: stage.render_previews() for stage in stages})
    if run.budget.is_timed:
        run.state.finished_at_seconds = run.budget.seconds
    save_checkpoint()
    if run.model_directory:
        run.progress.say(
            f"Wrote {run.model_directory} after {run.state.steps} steps; its report is {run.report_path}"
        )
    if run.state.skipped_steps:
        run.progress.say(f"{run.state.skipped_steps} steps were skipped because their loss was not finite.")


def _run_step(run: TrainingRun, stage: Stage, record: StageRecord, stage_index: int) -> bool:
    """Run one step of `stage`. Return False if a loss or gradient was not finite."""
    start_time, train_states = time.monotonic(), [*stage.train_states.values()]
    rank_key = () if is_main_process() else (get_rank(),)  # rank 0 draws what a single process would
    with seed_rng(run.seed, stage_index, record.steps, *rank_key) as rng, torch.enable_grad():
        try:
            succeeded = _apply_updates(run, stage.step(rng), train_states, record)
        except torch.OutOfMemoryError as error:
            raise TrainingError(
                f"{run.device.torch_device} is out of memory; free some and resume, "
                "or restart with a smaller `size` or batch."
            ) from error
    if not succeeded:
        for state in train_states:
            state.restore_buffers()
    broadcast_buffers([network for state in train_states for network in (state.network, state.ema_model)])
    record.steps += 1
    record.seconds += time.monotonic() - start_time
    return succeeded


def _apply_updates(
    run: TrainingRun, updates: LossUpdates, train_states: list[TrainState], record: StageRecord
) -> bool:
    """Apply each update. A rank whose batch yields no loss for a network must still join its all-reduce."""
    pending_index, losses = None, {}
    while True:
        if pending_index is None:
            with run.device.autocast():
                if update := next(updates, None):
                    pending_index, losses = train_states.index(update[0]), update[1]
        index = next((index for index in gather_objects(pending_index) if index is not None), None)
        if index is None:
            return True
        total_loss = torch.stack([*losses.values()]).sum() if index == pending_index else None
        if not train_states[index].apply_gradients(total_loss):
            return False
        if index == pending_index:
            for name, loss in losses.items():
                _record_loss(record.curves.setdefault(name, []), record.steps, loss.item())
            pending_index = None


def _record_loss(curve: list[tuple[int, float]], step: int, loss: float) -> None:
    """Add `loss` to `curve`, whose points are running means over growing intervals, so it stays small."""
    interval = 1 + step // _CURVE_RESOLUTION
    if curve and step - curve[-1][0] < interval:
        first_step, mean = curve[-1]
        curve[-1] = first_step, mean + (loss - mean) / (step - first_step + 1)
    else:
        curve.append((step, loss))


def _collect_state_dicts(train_states: Mapping[str, TrainState]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, state in train_states.items():
        tensors |= add_prefix(name, state.to_state_dict())
    return tensors


def _load_state_dicts(train_states: Mapping[str, TrainState], tensors: Mapping[str, Tensor]) -> None:
    for name, state in train_states.items():
        state.load_state_dict(select_prefix(name, tensors))


def _restore_checkpoint(run: TrainingRun, train_states: Mapping[str, TrainState]) -> None:
    directory = run.model_directory
    if not (directory and run.state.steps):
        return
    tensors = read_checkpoint_tensors(directory, run.state)
    validate_finite(tensors, directory / CHECKPOINT_DIRECTORY)
    try:
        _load_state_dicts(train_states, tensors)
    except (KeyError, RuntimeError) as error:
        raise make_corruption_error(directory, "its checkpoint does not fit its settings") from error
    run.progress.say(f"Resuming after {run.state.steps} steps and {run.state.seconds:.0f} s.")


def _write_report(path: Path, run: TrainingRun, previews: Mapping[str, Sequence[np.ndarray]]) -> None:
    summary = {
        "Time": f"{run.elapsed_seconds:.0f} s",
        "Steps": run.state.steps,
        "Device": run.device,
        "Processes": get_world_size(),
        "Skipped steps": run.state.skipped_steps,
    }
    sections = [Section("Run", table=summary)]
    for name, images in previews.items():
        record = run.state.stages[name]
        sections.append(
            Section(
                name.capitalize(),
                f"{record.steps} steps in {record.seconds:.0f} s.",
                charts=[Chart(loss_name, points) for loss_name, points in record.curves.items()],
                figures=[Figure([image]) for image in images],
            )
        )
    sections.append(Section("Settings", table=run.state.settings))
    write_page(path, f"Training report: {path.name.removesuffix(REPORT_SUFFIX)}", sections)
