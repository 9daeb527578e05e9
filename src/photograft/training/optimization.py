"""Adam with its learning-rate schedule and EMA, and the collectives that keep all ranks identical.

`DistributedDataParallel` does not fit: a step may call a network twice, or only a part of it. In a single
process the collectives do nothing.
"""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, distributed, nn

from photograft.device import Device
from photograft.distributed import (
    broadcast_bytes,
    gather_objects,
    get_process_group,
    get_rank,
    get_world_size,
    require_equal_across_ranks,
    wrap_connection_errors,
)
from photograft.io.serialization import add_prefix, encode_tensors, select_prefix
from photograft.models.blocks import move_to_device

_WARMUP_STEPS = 20
_EMA_INTERVAL = 4
_EMA_POWER = 7  # a power-function EMA (Karras et al., 2024), dominated by about the last fifth of the steps
_PAPER_BETAS = (0.5, 0.999)


class TrainState[Network: nn.Module]:
    """A network with its Adam optimizer and its EMA, which is the model that is saved.

    The learning rate warms up, stays constant, and after `decay_start_step` has inverse-square-root decay.
    It and the EMA depend on the step alone, never on the budget, so a run can be extended.
    `learning_rate_factors` scale the learning rate of submodules.
    """

    def __init__(
        self,
        network: Network,
        device: Device,
        learning_rate: float,
        decay_start_step: float = 300,
        betas: tuple[float, float] = (0.9, 0.99),
        learning_rate_factors: Mapping[nn.Module, float] | None = None,
    ) -> None:
        self.network = move_to_device(network, device).train()
        self.ema_model = copy.deepcopy(network).eval().requires_grad_(False)
        self.update_count = 0
        self._decay_start_step = decay_start_step
        self._parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        factors = {
            parameter: factor
            for module, factor in (learning_rate_factors or {}).items()
            for parameter in module.parameters()
        }
        groups: dict[float, list[nn.Parameter]] = {}
        for parameter in self._parameters:
            groups.setdefault(learning_rate * factors.get(parameter, 1), []).append(parameter)
        self._peak_learning_rates = list(groups)
        self._optimizer = torch.optim.Adam(
            [{"params": group} for group in groups.values()], betas=betas, fused=True
        )

    def apply_gradients(self, loss: Tensor | None) -> bool:
        """Update this network only. Return False, with no update, if `loss` or a gradient is not finite.

        All ranks apply the mean of their gradients. A rank with no loss to contribute passes None.
        """
        self._optimizer.zero_grad()
        is_finite = True
        if loss is not None:
            loss.backward(inputs=self._parameters)
            total = sum(parameter.grad.sum() for parameter in self._parameters if parameter.grad is not None)
            is_finite = bool((loss + total).isfinite())
        if not all(gather_objects(is_finite)):
            return False
        all_reduce_gradients(self._parameters)
        self.update_count += 1
        warmup, decay = self.update_count / _WARMUP_STEPS, (self._decay_start_step / self.update_count) ** 0.5
        for group, peak in zip(self._optimizer.param_groups, self._peak_learning_rates, strict=True):
            group["lr"] = peak * min(warmup, 1, decay)
        self._optimizer.step()
        if self.update_count % _EMA_INTERVAL == 1:
            self._update_ema()
        return True

    def restore_buffers(self) -> None:
        """Copy the EMA's buffers back: a NaN forward pass corrupts batch-norm statistics with no update."""
        for buffer, ema_buffer in zip(self.network.buffers(), self.ema_model.buffers(), strict=True):
            buffer.copy_(ema_buffer)

    def to_state_dict(self) -> dict[str, Tensor]:
        """Return the checkpoint tensors. Adam's state is keyed by parameter index."""
        tensors = {"updates": torch.tensor(self.update_count)}
        tensors |= add_prefix("network", self.network.state_dict())
        tensors |= add_prefix("ema", self.ema_model.state_dict())
        for index, parameter in enumerate(self._parameters):
            tensors |= add_prefix(f"adam.{index}", self._optimizer.state.get(parameter, {}))
        return tensors

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        self.update_count = int(tensors["updates"])
        self.network.load_state_dict(select_prefix("network", tensors))
        self.ema_model.load_state_dict(select_prefix("ema", tensors))
        for index, parameter in enumerate(self._parameters):
            moments = select_prefix(f"adam.{index}", tensors)
            # Fused Adam reads raw memory, so moments need their parameter's layout, which files do not keep.
            self._optimizer.state[parameter] = {
                name: moments[name].to(parameter.device, copy=True)
                if name == "step"
                else torch.empty_like(parameter).copy_(moments[name])
                for name in (("step", "exp_avg", "exp_avg_sq") if moments else ())
            }

    def _update_ema(self) -> None:
        weight = 1 - max(0, 1 - _EMA_INTERVAL / self.update_count) ** (_EMA_POWER + 1)
        pairs = zip(self.ema_model.state_dict().values(), self.network.state_dict().values(), strict=True)
        for ema_tensor, tensor in pairs:
            if ema_tensor.is_floating_point():
                ema_tensor.lerp_(tensor, weight)


def create_paper_train_state[Network: nn.Module](
    network: Network, device: Device, learning_rate: float
) -> TrainState[Network]:
    """Configure Adam as both papers do: no learning-rate decay, and the low momentum that GANs need."""
    return TrainState(network, device, learning_rate, decay_start_step=math.inf, betas=_PAPER_BETAS)


def broadcast_tensors(source_rank: int, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the `tensors` of `source_rank` on every rank."""
    if get_world_size() == 1:
        return dict(tensors)
    data = encode_tensors(tensors) if get_rank() == source_rank else b""
    return safetensors.torch.load(broadcast_bytes(source_rank, data))


def all_reduce_gradients(parameters: Sequence[Tensor]) -> None:
    """Average gradients over ranks. A missing one counts as zero; missing on every rank, Adam skips it."""
    if get_world_size() == 1:
        return
    local_indices = [index for index, parameter in enumerate(parameters) if parameter.grad is not None]
    gradients = []
    for index in sorted(set().union(*gather_objects(local_indices))):
        parameter = parameters[index]
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        gradients.append(parameter.grad.div_(get_world_size()))
    _run_collective(gradients, distributed.all_reduce)


def broadcast_buffers(networks: Sequence[nn.Module]) -> None:
    """Copy rank 0's batch-norm statistics, which a checkpoint holds: each rank sees only its own batch."""
    if get_world_size() > 1:
        buffers = [buffer for network in networks for buffer in network.buffers()]
        float_buffers = [buffer for buffer in buffers if buffer.is_floating_point()]
        _run_collective(float_buffers, partial(distributed.broadcast, src=0))


@torch.no_grad()
def _run_collective(tensors: Sequence[Tensor], collective: Callable[..., Any]) -> None:
    """Apply `collective` to `tensors` in place, through one flat buffer."""
    if not tensors:
        return
    uses_nccl = _has_dedicated_gpus(tensors[0].device)
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    flat = flat if uses_nccl else flat.cpu()
    require_equal_across_ranks("their networks", len(flat))
    with wrap_connection_errors():
        collective(flat, group=get_process_group("nccl" if uses_nccl else "gloo"))
    chunks = flat.to(tensors[0].device).split([tensor.numel() for tensor in tensors])
    for tensor, chunk in zip(tensors, chunks, strict=True):
        tensor.copy_(chunk.view(tensor.shape))


@cache
def _has_dedicated_gpus(device: torch.device) -> bool:
    """NCCL is the fast backend between CUDA GPUs, but rejects two ranks on the same GPU."""
    can_use_nccl = device.type == "cuda" and distributed.is_nccl_available()
    gpu_ids = gather_objects(str(torch.cuda.get_device_properties(device).uuid) if can_use_nccl else None)
    return None not in gpu_ids and len(set(gpu_ids)) == len(gpu_ids)
