"""Writes training runs as the release that introduced format 2 did, with no product code.

Relative to format 1, it adds the paper preset, tensor checksums, second digests and the preparation cache.
`format_2_runs.json` holds that release's `config.json` and `state.json`. Never change what this writes.
"""

import json
import math
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.stored.contents import NOISE, UPDATE_COUNT, compute_digests, create_network_tensors

RUNS = json.loads(Path(__file__).with_name("format_2_runs.json").read_text())
_TRAINING_ONLY = {
    "default_cutter": ["discriminator"],
    "paper_cutter": ["discriminator"],
    "default_composer": ["inpainters"],
    "paper_composer": ["inpainting discriminators"],
}
_INITIAL_AFFINES = np.array([[[0.95, 0, 0], [0, 0.95, 0.38]], [[0.6, 0, 0], [0, 0.6, -0.36]]], np.float32)


def count_steps(case):
    return sum(stage["steps"] for stage in RUNS[case]["state"]["stages"].values())


def write_model(directory, case):
    """Write `config.json` and `model.safetensors`, and return the tensors."""
    tensors = {}
    for network in RUNS[case]["networks"].keys() - _TRAINING_ONLY[case]:
        parameters, buffers = _create_tensors(case, network)
        tensors |= (
            (parameters | buffers) if case == "paper_cutter" else _add_prefix(network, parameters | buffers)
        )
    if case == "default_cutter":
        tensors |= _add_prefix("head", create_network_tensors("head")[0])
        tensors |= {
            f"dino.{name}": value.astype(np.float16)
            for name, value in create_network_tensors("dino")[0].items()
        }
    directory.mkdir(parents=True)
    _save_with_checksum(tensors, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps(RUNS[case]["config"], indent=1) + "\n")
    return tensors


def write_checkpoint(directory, case, data_directory):
    """Write `checkpoint/`, and the preparation cache beside `directory`."""
    tensors = {}
    for network in RUNS[case]["networks"]:
        parameters, buffers = _create_tensors(case, network)
        state = {"updates": np.array(UPDATE_COUNT, np.int64)}
        state |= _add_prefix("network", parameters | buffers) | _add_prefix("average", parameters | buffers)
        for index, value in enumerate(parameters.values()):
            # Moments differ by index, so that swapping two parameters of one shape changes the update.
            # They also outweigh the gradient, whose rounding depends on the CPU.
            state[f"adam.{index}.step"] = np.array(UPDATE_COUNT, np.float32)
            state[f"adam.{index}.exp_avg"] = 1e3 * np.resize(np.roll(NOISE, 31 * index), value.shape)
            state[f"adam.{index}.exp_avg_sq"] = np.full_like(value, 1e6 * (1 + index % 3))
        tensors |= _add_prefix(network, state)
    (directory / "checkpoint").mkdir()
    _save_with_checksum(tensors, directory / f"checkpoint/step-{count_steps(case)}.safetensors")
    digests = compute_digests("photos" if "cutter" in case else "data", data_directory, with_full_digest=True)
    (directory / "checkpoint/state.json").write_text(
        json.dumps(RUNS[case]["state"] | {"data": digests}, indent=1) + "\n"
    )
    cache = _create_cache(case) | {"enough_for_seconds": np.array(math.inf, np.float32)}
    _save_with_checksum(cache, directory.with_name(f".{directory.name}.prepared.safetensors"))


def _create_cache(case):
    """Return values that preparation would not compute, so that ignoring the cache changes the losses."""
    if "composer" in case:
        counts = {
            "bases": 0,
            "items": 0,
            "composites": 3,
            "first views": 1,
            "views of bases": 9,
            "views of items": 1,
        }
        return {name: np.array(count, np.int64) for name, count in counts.items()}
    resolution, cache = 40 if case == "paper_cutter" else 64, {}
    for index in range(4):
        cache[f"mask.{index}"] = mask = np.zeros((resolution, resolution), np.uint8)
        mask[8 + index : 30, 10 : 28 + 2 * index] = 255
    if case == "default_cutter":
        cache |= {f"confidence.{index}": np.array(0.9 + index / 100) for index in range(4)}
        cache |= _add_prefix("head", create_network_tensors("head")[0])
    return cache


def _create_tensors(case, network):
    parameters, buffers = create_network_tensors(RUNS[case]["networks"][network])
    return parameters, buffers | ({"transformer.start": _INITIAL_AFFINES} if network == "generators" else {})


def _add_prefix(prefix, tensors):
    return {f"{prefix}.{name}": value for name, value in tensors.items()}


def _save_with_checksum(tensors, path):
    tensors, checksum = {name: np.asarray(value) for name, value in tensors.items()}, 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].reshape(-1).view(np.uint8), checksum)
    save_file(tensors, path, {"photograft_crc32": f"{checksum:08x}"})
