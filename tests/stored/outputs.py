"""Compact summaries of what a stored model computes, and their comparison with the release's.

`expected_outputs.json` was recorded with these functions from the release that introduced format 2.
Never record it again from later code.
"""

import json
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from photograft import Composer, Cutter
from photograft.io.migrations import migrate_tensor_key
from tests.stored import inputs
from tests.stored.contents import NOISE

EXPECTED_PATH = Path(__file__).with_name("expected_outputs.json")
TOLERANCES = {
    "mask": {"atol": 4},  # levels out of 255, averaged over a grid cell
    "pixels": {"atol": 2},
    "labels": {"atol": 0.005},  # fraction of the image
    "box": {"atol": 0.25},  # pixels
    "score": {"atol": 0.01},
    "losses": {"rtol": 0.01, "atol": 1e-4},
    "update": {"rtol": 0.02, "atol": 0.02},
}
# At this size RAFN batch-normalizes two values per channel, which amplifies rounding. Its two losses
# and the direction of its encoder's update then depend on the thread count.
STABLE_ENTRIES = {
    ("resumed paper composer", "losses"): slice(2, None),
    ("resumed paper composer", "update viewpoint.encoder"): slice(1),
}


def assert_matches_release(name, outputs):
    """Compare `outputs`, whose keys start with a key of `TOLERANCES`, with the recorded entry `name`."""
    for key, expected in json.loads(EXPECTED_PATH.read_text())[name].items():
        stable = STABLE_ENTRIES.get((name, key), slice(None))
        actual, expected = np.ravel(outputs[key])[stable], np.ravel(expected)[stable]
        np.testing.assert_allclose(actual, expected, err_msg=key, **TOLERANCES[key.split()[0]])


def pool_grid(pixels, cell_count=4):
    """Return the flattened means of `pixels` (H, W, ...) over a `cell_count` x `cell_count` grid."""
    rows = np.array_split(pixels, cell_count)
    return np.ravel([cell.mean((0, 1)) for row in rows for cell in np.array_split(row, cell_count, axis=1)])


def compute_label_fractions(labels):
    return np.bincount(labels.ravel(), minlength=3) / labels.size


def summarize_cutter(directory, networks):
    outputs = {}
    for network in networks:
        cutter = Cutter.load(directory, device="cpu", network=network)
        for name, box in ("image", None), ("box", (8, 12, 52, 54)):
            cutout = cutter.cut(inputs.draw_scene(1), box)
            outputs[f"mask {network} {name}"] = pool_grid(cutout.mask)
            outputs[f"score {network} {name}"] = cutout.confidence
    return outputs


def summarize_composer(directory):
    """Relighting and mirroring are not part of the stored format, so both are turned off."""
    config = json.loads((directory / "config.json").read_text())
    config["traits"]["turntable"]["mirrors"] = False
    directory = Path(shutil.copytree(directory, "unmirrored", ignore=shutil.ignore_patterns("checkpoint")))
    (directory / "config.json").write_text(json.dumps(config))
    composer = Composer.load(directory, device="cpu")
    base, item = inputs.draw_base(), inputs.draw_item()
    placed = composer.compose(base, item, relight=False, turn=False)
    fixed = composer.compose(base, item, at=(18, 6, 46, 52), relight=False)
    parts = composer.decompose(inputs.draw_composite(1)[0])
    outputs = {
        "box": placed.placement.box,
        "score": placed.placement.score,
        "pixels composite": pool_grid(fixed.pixels[..., :3] * (fixed.pixels[..., 3:] / 255), 3),
        "labels composite": compute_label_fractions(fixed.labels),
        "labels decomposed": compute_label_fractions(parts.labels),
        "mask decomposed base": pool_grid(parts.base[..., 3]),
        "mask decomposed item": pool_grid(parts.item[..., 3]),
    }
    return outputs | {"mask turned item": pool_grid(composer.pair(base, item).item.pixels[..., 3])}


def summarize_resumed_run(directory, initial_tensors):
    """Return the new losses, which depend on each stage's batch, and the weight updates of each module.

    An update is the mean log norm of the tensors' changes and the sum of their projections on fixed noise.
    """
    stages = json.loads((directory / "checkpoint/state.json").read_text())["stages"].values()
    curves = [curve for stage in stages for curve in stage["curves"].values()]
    tensors, updates = load_file(directory / "model.safetensors"), defaultdict(list)
    for index, (name, initial) in enumerate(sorted(initial_tensors.items())):
        if name.endswith(("weight", "bias")) and not name.startswith("dino"):
            delta = (tensors[migrate_tensor_key(name)] - initial).ravel()[: len(NOISE)].astype(float)
            if norm := np.linalg.norm(delta):
                projection = delta @ np.roll(NOISE, -index)[: delta.size] / norm
                updates["update " + ".".join(name.split(".")[:2])].append((np.log(norm), projection))
    outputs = {name: [np.mean(rows, 0)[0], np.sum(rows, 0)[1]] for name, rows in updates.items()}
    return outputs | {"losses": sorted(curve[-1][1] for curve in curves if len(curve) > 1)}
