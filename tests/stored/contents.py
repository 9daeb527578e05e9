"""Seeded tensors and file digests, shared by the generators. Never change the values."""

import hashlib
import re
from pathlib import Path

import numpy as np

UPDATE_COUNT = 24
NOISE = np.random.default_rng(0).normal(size=10007).astype(np.float32)
_DINO = (
    "cls_token 1x1x384 alone, reg_token 1x4x384 alone, pos_embed 1x1369x384 alone, "
    "patch_embed.proj 384x3x14x14 bias, norm 384 bias"
) + "".join(
    f", blocks.{block}.{layer}"
    for block in range(12)
    for layer in (
        "norm1 384 bias", "attn.qkv 1152x384 bias", "attn.proj 384x384 bias", "ls1.gamma 384 alone",
        "norm2 384 bias", "mlp.fc1 1536x384 bias", "mlp.fc2 384x1536 bias", "ls2.gamma 384 alone",
    )
)  # fmt: skip
_LISTING = "".join(Path(__file__).with_name(f"format_{version}_layers.txt").read_text() for version in (1, 2))
_LAYERS = dict(re.findall(r"^(\w+):\n((?:  .*\n)+)", _LISTING, re.MULTILINE)) | {"dino": _DINO}


def create_network_tensors(name):
    """Return the parameters of network `name`, in optimizer order, and its buffers."""
    parameters, buffers = {}, {}
    for layer, dimensions, *kind in map(str.split, _LAYERS[name].split(",")):
        shape = tuple(map(int, re.findall(r"\d+", dimensions)))
        noise = np.resize(NOISE[len(parameters) :], shape) / np.float32(np.prod(shape[1:]) ** 0.5)
        if kind == ["alone"]:
            parameters[layer] = np.asarray(noise / 10)
            continue
        parameters[f"{layer}.weight"] = 1 + noise / 10 if len(shape) == 1 else noise
        if kind:
            parameters[f"{layer}.bias"] = np.resize(NOISE, shape[0]) / 100
        if kind == ["norm"]:
            buffers[f"{layer}.running_mean"], buffers[f"{layer}.running_var"] = noise / 10, 1 + noise**2
            buffers[f"{layer}.num_batches_tracked"] = np.array(UPDATE_COUNT, np.int64)
    return parameters, buffers


def compute_digests(role, directory, with_full_digest=False):
    """Return the checkpoint's digest of each file. `with_full_digest` appends a second one for TIFF files."""
    digests = {}
    for path in directory.rglob("[!.]*.*"):
        content = path.read_bytes()
        sample = content[:65536] + content[-65536:] + str(len(content)).encode()
        parts = [sample, content] if with_full_digest and path.suffix == ".tif" else [sample]
        name = f"{role}/{path.relative_to(directory).as_posix()}"
        digests[name] = "".join(hashlib.sha256(part).hexdigest()[:16] for part in parts)
    return digests
