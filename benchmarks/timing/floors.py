"""A job's floor: the time to decode its inputs, run its network passes and encode its outputs.

The passes are recorded while the command runs, then replayed. Pillow decodes and OpenCV encodes, directly.
"""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stdout
from functools import partial, wraps
from unittest.mock import patch

import cv2
import numpy as np
import torch
from PIL import Image
from torch.utils._pytree import tree_leaves, tree_map_only

from photograft.cli import app
from photograft.models.backbones import Dino
from photograft.parallel import get_core_count
from photograft.training.optimization import TrainState

_MIN_TIMING_SECONDS = 1.0


@contextmanager
def wrap_network_calls(hook):
    """Route each outermost forward pass and each optimizer update through `hook`, as a `partial`."""
    state = threading.local()

    def wrap_method(method):
        @wraps(method)
        def call_method(*args, **kwargs):
            if getattr(state, "is_nested", False):
                return method(*args, **kwargs)
            state.is_nested = True
            try:
                return hook(partial(method, *args, **kwargs))
            finally:
                state.is_nested = False

        return call_method

    with (
        patch.object(torch.nn.Module, "__call__", wrap_method(torch.nn.Module.__call__)),
        patch.object(Dino, "encode", wrap_method(Dino.encode)),
        patch.object(TrainState, "apply_gradients", wrap_method(TrainState.apply_gradients)),
    ):
        yield


def measure_floors(arguments, input_paths, output_directory, output_pattern):
    """Return a command's floor in seconds, with its tasks parallel on all cores and with them sequential."""
    passes = []

    def record_call(call):
        inputs = tree_map_only(
            torch.Tensor, lambda tensor: tensor.detach().clone(), (call.args, call.keywords)
        )
        passes.append(partial(_run_pass, call.func, *inputs, torch.is_grad_enabled()))
        return call()

    with wrap_network_calls(record_call):
        _run_command(arguments)
    tasks = [partial(_decode_image, path) for path in input_paths] + passes
    for path in output_directory.glob(output_pattern):
        tasks.append(partial(cv2.imencode, path.suffix, cv2.imread(path, cv2.IMREAD_UNCHANGED)))
    return _time_tasks(tasks, get_core_count()), _time_tasks(tasks, 1)


def measure_training_floor(arguments):
    """Return the seconds that a training command spends in its networks and optimizers."""
    timings = []

    def time_call(call):
        start_time = time.perf_counter()
        result = call()
        timings.append(time.perf_counter() - start_time)
        return result

    with wrap_network_calls(time_call):
        _run_command(arguments)
    return sum(timings)


def _run_command(arguments):
    with redirect_stdout(None):
        app(list(map(str, arguments)), standalone_mode=False)


def _decode_image(path):
    with Image.open(path) as image:
        np.asarray(image)


def _run_pass(network, args, kwargs, is_grad_enabled):
    with torch.set_grad_enabled(is_grad_enabled):
        outputs = [tensor for tensor in tree_leaves(network(*args, **kwargs)) if tensor.requires_grad]
        if outputs:
            sum(tensor.sum() for tensor in outputs).backward()


def _time_tasks(tasks, worker_count):
    """Return the minimum time of at least two repetitions. Results are discarded as they complete."""
    torch.set_num_threads(get_core_count() // worker_count)
    timings = []
    with ThreadPoolExecutor(worker_count) as pool:
        while len(timings) < 2 or sum(timings) < _MIN_TIMING_SECONDS:
            start_time = time.perf_counter()
            for _ in pool.map(lambda task: task() and None, tasks):
                pass
            timings.append(time.perf_counter() - start_time)
    return min(timings)
