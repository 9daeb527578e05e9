"""Device and precision selection."""

import os
import threading
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

from photograft.distributed import get_local_rank
from photograft.errors import DeviceError

if TYPE_CHECKING:
    import torch  # imported lazily at run time: it takes seconds, and some commands need no network

PRECISION_VARIABLE = "PHOTOGRAFT_PRECISION"
_PRECISIONS = ("float32", "bfloat16")
_MIN_BFLOAT16_COMPUTE_CAPABILITY = 8  # Ampere
_MPS_LOCK = threading.RLock()


@dataclass(frozen=True)
class Device:
    """A torch device and the dtype in which networks run on it."""

    torch_device: torch.device
    dtype: torch.dtype

    def autocast(self) -> torch.autocast:
        import torch

        # No cache: a step may update a network and then use it again.
        is_mixed_precision = self.dtype != torch.float32
        return torch.autocast(
            self.torch_device.type, torch.bfloat16, enabled=is_mixed_precision, cache_enabled=False
        )

    def serialize_access(self) -> AbstractContextManager[object]:
        """Admit one thread at a time on MPS, whose backend is not thread-safe. Re-entrant; no-op elsewhere.

        Hold it from the first copy to the device until the last result is back on the CPU.
        """
        return _MPS_LOCK if self.torch_device.type == "mps" else nullcontext()

    def to_float32(self) -> Device:
        import torch

        return Device(self.torch_device, torch.float32)

    def __str__(self) -> str:
        return f"{self.torch_device} in {str(self.dtype).removeprefix('torch.')}"


def validate_device(name: str) -> None:
    """Raise `DeviceError` if `name` is unavailable, even for a job that runs no network."""
    if name not in ("auto", "cpu"):
        select_device(name)


def select_device(name: str = "auto") -> Device:
    """Resolve `name` (`auto`, `cpu`, `mps`, `cuda` or `cuda:N`), with bfloat16 where the hardware has it.

    Under `torchrun`, a machine's GPUs are assigned round-robin by local rank.
    """
    import torch

    cuda_devices = [f"cuda:{index}" for index in range(torch.cuda.device_count() * torch.cuda.is_available())]
    available_devices = cuda_devices + ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    if cuda_devices and name in ("auto", "cuda"):
        device_name = cuda_devices[get_local_rank() % len(cuda_devices)]
    else:
        device_name = available_devices[0] if name == "auto" else name
    if device_name not in available_devices:
        raise DeviceError(
            f"`device` must be available, got '{name}'; choose one of auto, {', '.join(available_devices)}."
        )
    torch_device = torch.device(device_name)
    precision = os.environ.get(PRECISION_VARIABLE) or (
        "bfloat16" if _has_bfloat16(torch_device) else "float32"
    )
    if precision not in _PRECISIONS:
        raise DeviceError(f"{PRECISION_VARIABLE} must be float32, bfloat16 or unset, got '{precision}'.")
    return Device(torch_device, getattr(torch, precision))


def _has_bfloat16(torch_device: torch.device) -> bool:
    import torch

    if torch_device.type == "cuda":
        return torch.cuda.get_device_capability(torch_device)[0] >= _MIN_BFLOAT16_COMPUTE_CAPABILITY
    # Without the instructions torch emulates bfloat16, several times slower than float32.
    return torch_device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
