"""`MODEL/checkpoint/`: the spent budget, and the state that a run needs to resume."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, ValidationError
from torch import Tensor

from photograft.errors import ModelError
from photograft.filesystem import remove_temporary_files, sync_directory, wrap_write_errors
from photograft.io.fingerprints import describe_first_change
from photograft.io.migrations import UNRECORDED_SETTINGS, migrate_run_state
from photograft.io.serialization import (
    CHECKPOINT_DIRECTORY,
    FORMAT_VERSION,
    make_corruption_error,
    read_json,
    read_migrated_tensors,
    write_json,
    write_tensors,
)

_STATE_FILENAME = "state.json"


class StageRecord(BaseModel):
    steps: NonNegativeInt = 0
    seconds: FiniteFloat = 0
    curves: dict[str, Annotated[list[tuple[int, float]], Field(min_length=1)]] = {}
    """The (step, mean loss) points of each named loss."""


class RunState(BaseModel):
    """The content of `state.json`."""

    format_version: int = FORMAT_VERSION
    settings: dict[str, Any]
    data: dict[str, str]
    """The fingerprints of the training files."""
    seconds: FiniteFloat = 0
    skipped_steps: int = 0
    stages: dict[str, StageRecord] = {}
    finished_at_seconds: float = 0
    """The largest time budget that was run to its end."""

    @property
    def steps(self) -> int:
        return sum(stage.steps for stage in self.stages.values())

    def describe_change(self, current: RunState, directory: Path) -> str | None:
        """Describe the first setting or training file in which `current` differs from this stored state."""
        for key, value in current.settings.items():
            if key in UNRECORDED_SETTINGS and key not in self.settings:
                continue
            if (stored_value := self.settings.get(key)) != value:
                return f"{directory} was trained with {key} = {stored_value}, not {value}"
        change = describe_first_change(self.data, current.data)
        return change and f"The training file {change} since training in {directory} began"


def read_run_state(directory: Path) -> RunState | None:
    path = directory / CHECKPOINT_DIRECTORY / _STATE_FILENAME
    if not path.exists():
        return None
    try:
        state = RunState.model_validate(migrate_run_state(read_json(path)))
    except ValidationError as error:
        raise make_corruption_error(path, error.errors()[0]["msg"]) from error
    if state.format_version > FORMAT_VERSION:
        raise ModelError(f"{directory} was made by a newer photograft; upgrade to resume it.")
    return state.model_copy(update={"format_version": FORMAT_VERSION})


def read_checkpoint_tensors(directory: Path, state: RunState) -> dict[str, Tensor]:
    return read_migrated_tensors(_get_tensors_path(directory, state))


def write_checkpoint(directory: Path, state: RunState, tensors: Mapping[str, Tensor] | None = None) -> None:
    """The tensor file is named by step, so the old checkpoint stays valid until the new one is complete."""
    if tensors:
        write_tensors(_get_tensors_path(directory, state), tensors)
    write_json(directory / CHECKPOINT_DIRECTORY / _STATE_FILENAME, state.model_dump())
    remove_old_checkpoints(directory, state)


def remove_old_checkpoints(directory: Path, state: RunState) -> None:
    current_path = _get_tensors_path(directory, state)
    with wrap_write_errors(current_path.parent):
        for path in set(current_path.parent.glob("step-*.safetensors")) - {current_path}:
            sync_directory(
                current_path.parent
            )  # a killed run may have renamed its state file without syncing
            path.unlink()
    remove_temporary_files(current_path.parent)


def _get_tensors_path(directory: Path, state: RunState) -> Path:
    return directory / CHECKPOINT_DIRECTORY / f"step-{state.steps}.safetensors"
