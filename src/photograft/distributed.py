"""Collectives for the processes that `torchrun` starts. In a single process they are no-ops.

Every rank makes the same calls in the same order, inside `synchronize_ranks()`. Only JSON and raw bytes are
sent, so nothing is unpickled. A rank that fails sends its error instead of its next message, and the others
raise it too, so none blocks.
"""

import atexit
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any

from photograft import errors
from photograft.errors import PhotograftError, ProcessError

_TIMEOUT = timedelta(hours=6)  # covers rank 0's preprocessing; a dead process is detected immediately
_PROPAGATED_ATTRIBUTE = "is_propagated_to_all_ranks"


def get_world_size() -> int:
    # Schedulers set WORLD_SIZE and RANK too, for programs that are not one distributed job.
    return int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1


def get_rank() -> int:
    return int(os.environ.get("RANK", 0)) if get_world_size() > 1 else 0


def get_local_rank() -> int:
    """Return the rank among the processes of this machine."""
    return int(os.environ["LOCAL_RANK"]) if get_world_size() > 1 else 0


def is_main_process() -> bool:
    """Return whether this is rank 0, which makes shared decisions, prints, and writes job-level outputs."""
    return get_rank() == 0


def get_shard[Job](jobs: Sequence[Job]) -> Sequence[Job]:
    """Return this rank's round-robin shard of `jobs`."""
    return jobs[get_rank() :: get_world_size()]


def gather_objects(value: Any) -> list[Any]:
    """All-gather `value`, ordered by rank. It is sent as JSON, so tuples arrive as lists."""
    if get_world_size() == 1:
        return [value]
    return [message["value"] for message in _gather_messages({"value": value})]


def broadcast_object(value: Any) -> Any:
    """Return rank 0's JSON-serializable `value` on every rank."""
    return gather_objects(value if is_main_process() else None)[0]


def wait_at_barrier() -> None:
    """Block until all ranks arrive, and raise the error of any that failed."""
    gather_objects(None)


def require_equal_across_ranks(description: str, value: Any) -> None:
    """Raise `ProcessError`, naming `description`, unless `value` is equal on all ranks."""
    if get_world_size() == 1:
        return
    digests = gather_objects(hashlib.sha256(json.dumps(value).encode()).hexdigest())
    if len(set(digests)) > 1:
        raise _mark_propagated(
            ProcessError(
                f"The processes differ in {description}; give every machine the same command and files."
            )
        )


def broadcast_bytes(source_rank: int, data: bytes) -> bytes:
    """Return the `data` of `source_rank` on every rank."""
    if get_world_size() == 1:
        return data
    import torch

    size = gather_objects(len(data))[source_rank]
    buffer = bytearray(data if get_rank() == source_rank else size)
    if size:
        with wrap_connection_errors():
            torch.distributed.broadcast(
                torch.frombuffer(buffer, dtype=torch.uint8), source_rank, get_process_group()
            )
    return bytes(buffer)


@contextmanager
def synchronize_ranks() -> Iterator[None]:
    """Exit the block on all ranks together; an error on one is raised on all. Blocks may be nested."""
    try:
        yield
    except Exception as error:
        if get_world_size() > 1 and not hasattr(error, _PROPAGATED_ATTRIBUTE):
            error_type = type(error).__name__
            text = f"Process {get_rank()} failed with {error_type}; see its traceback."
            with suppress(PhotograftError):
                _gather_messages(
                    {"error": [error_type, str(error) if isinstance(error, PhotograftError) else text]}
                )
            _mark_propagated(error)
        raise
    if get_world_size() > 1:
        _gather_messages({"done": True})


@contextmanager
def wrap_connection_errors() -> Iterator[None]:
    """Convert `torch.distributed` failures to `ProcessError`. Use it right after a gather or barrier."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise _mark_propagated(
            ProcessError(f"Another process cannot be reached ({cause}); start all again with torchrun.")
        ) from error


@cache
def get_process_group(backend: str = "gloo") -> Any:
    """Return a dedicated process group, so that the calling program can use the default one."""
    from torch import distributed

    if not distributed.is_initialized():
        distributed.init_process_group("gloo")
        atexit.register(_close_process_groups)
    return distributed.new_group(backend=backend, timeout=_TIMEOUT)


def _close_process_groups() -> None:
    from torch import distributed

    if distributed.is_initialized():
        distributed.destroy_process_group()
    get_process_group.cache_clear()


def _gather_messages(message: dict[str, Any]) -> list[dict[str, Any]]:
    import torch

    def gather_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
        tensors = [torch.empty_like(tensor) for _ in range(get_world_size())]
        torch.distributed.all_gather(tensors, tensor, get_process_group())
        return tensors

    text = json.dumps(message).encode()
    with wrap_connection_errors():
        max_length = int(torch.cat(gather_tensors(torch.tensor([len(text)]))).max())
        tensors = gather_tensors(torch.frombuffer(bytearray(text.ljust(max_length)), dtype=torch.uint8))
    messages = [json.loads(part.numpy().tobytes()) for part in tensors]
    for error_type, cause in (received["error"] for received in messages if "error" in received):
        raise _mark_propagated(getattr(errors, error_type, ProcessError)(cause))
    if any(received.keys() != message.keys() for received in messages):
        raise _mark_propagated(ProcessError("The processes are out of sync; give each the same command."))
    return messages


def _mark_propagated(error: Exception) -> Exception:
    setattr(error, _PROPAGATED_ATTRIBUTE, True)
    return error
