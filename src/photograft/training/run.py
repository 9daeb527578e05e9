"""One training run: its options, budget, clock, model directory and preparation cache."""

import json
import math
import re
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Any, Self

import torch
from torch import Tensor

from photograft.device import select_device
from photograft.distributed import (
    broadcast_object,
    gather_objects,
    is_main_process,
    require_equal_across_ranks,
    synchronize_ranks,
)
from photograft.errors import ModelError, UsageError
from photograft.filesystem import prepare_output_file, wrap_write_errors
from photograft.io.fingerprints import CONFIG_FILENAME, RESTART_ADVICE, WEIGHTS_FILENAME
from photograft.io.outputs import lock_directory
from photograft.io.serialization import (
    get_sibling_path,
    has_model_files,
    read_model_kind,
    read_tensors,
    write_tensors,
)
from photograft.progress import Progress
from photograft.training.checkpoint import RunState, read_run_state, remove_old_checkpoints, write_checkpoint
from photograft.training.optimization import broadcast_tensors

DEFAULT_BUDGET_SECONDS = 300.0
CHECKPOINT_INTERVAL_SECONDS = 20.0
REPORT_SUFFIX = ".report.html"
_SECONDS_BY_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600}
_CACHE_SUFFIX = ".prepared.safetensors"
_CACHE_MAX_BUDGET_KEY = "enough_for_seconds"
_CACHE_BUDGET_FACTOR = 2  # a truncated preparation is repeated once the budget has grown by more than this


@dataclass(frozen=True)
class TrainingOptions:
    """The keyword arguments that `Cutter.train` and `Composer.train` share.

    Attributes:
        out: The model directory. With None, nothing is written.
        time: The wall-clock budget, in seconds or as text like "5m", which is the default. Excludes `steps`.
        steps: The budget in optimizer steps, for repeatable results.
        preset: "default" or "paper".
        size: Overrides the setting `size`.
        config: Overrides for the preset's settings: a TOML file or a mapping.
        device: "auto", "cpu", "mps", "cuda" or "cuda:N".
        seed: Determines every random draw.
        overwrite: Whether to discard the model and checkpoint in `out` instead of resuming.
        progress: Receives status lines, progress and skipped inputs.
        started: The `time.monotonic()` value at which the budget began, so that it can include start-up.
    """

    out: str | Path | None = None
    time: float | str | None = None
    steps: int | None = None
    preset: str = "default"
    size: int | None = None
    config: str | Path | Mapping[str, Any] | None = None
    device: str = "auto"
    seed: int = 0
    overwrite: bool = False
    progress: Progress = field(default_factory=Progress)
    started: float = field(default_factory=monotonic)


@dataclass(frozen=True)
class Budget:
    """The total over all stages and all resumptions. One of the two limits is infinite."""

    seconds: float = math.inf
    steps: float = math.inf

    @classmethod
    def from_options(cls, time: float | str | None, steps: int | None) -> Budget:
        if steps is None:
            seconds = DEFAULT_BUDGET_SECONDS if time is None else _parse_duration(time)
            return cls(seconds=_validate_limit("time", seconds))
        if time is not None:
            raise UsageError(f"Give `time` or `steps`, not both; got {time} and {steps}.")
        return cls(steps=_validate_limit("steps", steps))

    @property
    def is_timed(self) -> bool:
        return self.seconds < math.inf


def _validate_limit(name: str, limit: float) -> float:
    if not 0 < limit < math.inf:
        raise UsageError(f"`{name}` must be positive and finite, got {limit:g}.")
    return limit


def _parse_duration(duration: float | str) -> float:
    if not isinstance(duration, str):
        return duration
    match = re.fullmatch(r"(\d*\.?\d+)\s*([smh]?)", duration.strip().lower())
    if not match:
        raise UsageError(f"`time` must be a duration like 90s, 5m or 2h, got '{duration}'.")
    return float(match[1]) * _SECONDS_BY_UNIT[match[2]]


class TrainingRun:
    """A context that locks `model_directory` and restores its checkpoint. With none, nothing is written.

    `settings` and the training files' `fingerprints` must match the checkpoint's. Under `torchrun` only the
    main process has a directory, and all ranks must call `save_cache` and `load_cache` together.
    """

    def __init__(
        self, options: TrainingOptions, settings: Mapping[str, Any], fingerprints: Mapping[str, str]
    ) -> None:
        self._output_directory = None if options.out is None else Path(options.out)
        self.model_directory = self._output_directory if is_main_process() else None
        self.budget = Budget.from_options(options.time, options.steps)
        self.device = select_device(options.device)
        self.seed, self.progress = options.seed, options.progress
        # The round trip turns tuples into lists, as in the stored settings that these are compared with.
        json_settings = json.loads(json.dumps({**settings, "seed": options.seed}))
        self.state = RunState(settings=json_settings, data=dict(fingerprints))
        self._overwrite = options.overwrite
        self._start_time = self._checkpoint_time = options.started
        self._restored_seconds = 0.0
        self._is_preparation_truncated = False
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(synchronize_ranks())
            require_equal_across_ranks("their settings", [self.state.settings, str(self.budget)])
            require_equal_across_ranks("their training files", self.state.data)
            if self.model_directory:
                stack.enter_context(lock_directory(self.model_directory))
                for path in filter(None, (self.report_path, self._cache_path)):
                    prepare_output_file(path)
                self._restore_or_reset(self.model_directory)
            self.state = RunState.model_validate(broadcast_object(self.state.model_dump()))
            self._restored_seconds = broadcast_object(self._restored_seconds)
            self._start_time -= self._restored_seconds
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._exit_stack.__exit__(*exception)

    @property
    def elapsed_seconds(self) -> float:
        """The time spent so far, including earlier attempts."""
        return time.monotonic() - self._start_time

    @property
    def is_checkpoint_due(self) -> bool:
        return time.monotonic() - self._checkpoint_time > CHECKPOINT_INTERVAL_SECONDS

    @property
    def report_path(self) -> Path | None:
        return self.model_directory and get_sibling_path(self.model_directory, REPORT_SUFFIX)

    @property
    def _cache_path(self) -> Path | None:
        return self.model_directory and get_sibling_path(self.model_directory, _CACHE_SUFFIX, hidden=True)

    def find_finished_model(self) -> Path | None:
        """Return the model directory if an earlier run has exhausted this budget there.

        A model that was damaged since does not count, and so is written again from the checkpoint.
        """
        state, budget, directory = self.state, self.budget, self.model_directory
        is_exhausted = state.steps >= budget.steps or state.finished_at_seconds >= budget.seconds
        if not broadcast_object(bool(is_exhausted and directory and _is_model_intact(directory))):
            return None
        spent = f"{state.seconds:.0f} s and {state.steps} steps are spent"
        self.progress.say(f"No budget is left ({spent}); give a larger one to continue.")
        return self._output_directory

    def has_used_budget(self, fraction: float) -> bool:
        """Return whether preparation has used `fraction` of the time that remained at this attempt's start.

        Always False under a step budget, whose result must not depend on the machine's speed. Each rank uses
        its own clock.
        """
        available_seconds = self.budget.seconds - self._restored_seconds
        is_exceeded = self.elapsed_seconds - self._restored_seconds > fraction * available_seconds
        self._is_preparation_truncated |= is_exceeded
        return is_exceeded

    def report_preparation(self, activity: str) -> None:
        """Report progress and checkpoint the elapsed time. Call it often before the first step."""
        self.report_progress(activity)
        if self.is_checkpoint_due:
            self.save_checkpoint()

    def report_progress(self, activity: str, seconds_per_step: float | None = None) -> None:
        if self.budget.is_timed:
            remaining_seconds = max(0.0, self.budget.seconds - self.elapsed_seconds)
            self.progress.advance(activity, 1 - remaining_seconds / self.budget.seconds, remaining_seconds)
        else:
            estimate = seconds_per_step and seconds_per_step * (self.budget.steps - self.state.steps)
            self.progress.advance(activity, self.state.steps / self.budget.steps, estimate)

    def save_checkpoint(self, tensors: Mapping[str, Tensor] | None = None) -> None:
        self._checkpoint_time, self.state.seconds = time.monotonic(), self.elapsed_seconds
        if self.model_directory:
            write_checkpoint(self.model_directory, self.state, tensors)

    def save_cache(self, tensors: Mapping[str, Tensor]) -> None:
        """Store the results of preparation, so that a resumed run need not compute them again."""
        is_truncated = any(gather_objects(self._is_preparation_truncated))
        if path := self._cache_path:
            max_budget = _CACHE_BUDGET_FACTOR * self.budget.seconds if is_truncated else math.inf
            write_tensors(path, {_CACHE_MAX_BUDGET_KEY: torch.tensor(max_budget), **tensors})

    def load_cache(self) -> dict[str, Tensor]:
        """Return the stored results, or none if they were truncated and this budget allows better ones."""
        cache = {}
        with suppress(ModelError):  # a missing or damaged cache is computed again
            cache = read_tensors(self._cache_path) if self._cache_path else {}
        is_sufficient = self.budget.seconds <= cache.get(_CACHE_MAX_BUDGET_KEY, 0)
        return broadcast_tensors(0, cache if is_sufficient else {})

    def _restore_or_reset(self, directory: Path) -> None:
        stored = None if self._overwrite else read_run_state(directory)
        if stored:
            change = stored.describe_change(self.state, directory)
            if change is None:
                # These match the stored ones, but may have entries that an older release did not record.
                self.state = stored.model_copy(
                    update={"settings": self.state.settings, "data": self.state.data}
                )
                self._restored_seconds = stored.seconds
                remove_old_checkpoints(directory, stored)
                return
            if stored.steps:
                raise UsageError(f"{change}; {RESTART_ADVICE}.")
            self.progress.say(f"{change}; no step was taken yet, so training restarts.")
        elif not self._overwrite and has_model_files(directory):
            raise UsageError(
                f"{directory} holds a model with no checkpoint to resume; "
                "choose another directory, or pass `overwrite`."
            )
        with wrap_write_errors(directory):
            for path in (directory / CONFIG_FILENAME, directory / WEIGHTS_FILENAME, self._cache_path):
                if path:
                    path.unlink(missing_ok=True)
        self.save_checkpoint()


def _is_model_intact(directory: Path) -> bool:
    try:
        return bool(read_model_kind(directory) and read_tensors(directory / WEIGHTS_FILENAME))
    except ModelError:
        return False
