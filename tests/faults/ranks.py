"""Two processes on loopback, with the environment that torchrun would give them, but faster start-up."""

import os
import socket

import torch

from benchmarks.faults import ForkedProcess


def run_on_two_ranks(function, *arguments):
    """Run the importable `function` on two ranks, and return each rank's exit status and output."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = torch.distributed.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    ranks = [ForkedProcess(_run_as_rank, rank, store.port, function, *arguments) for rank in range(2)]
    return [rank.wait_for_result(timeout=120) for rank in ranks]


def get_loopback_interface():
    return next(name for _, name in socket.if_nameindex() if name.startswith("lo"))


def _run_as_rank(rank, port, function, *arguments):
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", GLOO_SOCKET_IFNAME=get_loopback_interface()
    )
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    torch.set_num_threads(1)
    function(*arguments)
