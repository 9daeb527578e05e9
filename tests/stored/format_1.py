"""Writes model directories as the first release did, with no product code. Never edit what it writes."""

import json

import numpy as np
from safetensors.numpy import save_file

from tests.stored.contents import UPDATE_COUNT, compute_digests, create_network_tensors

STEPS = 50
CUTTER_SETTINGS = {
    "size": 64, "teacher_size": 112, "batch": 2, "learning_rate": 0.002, "pasted_share": 0.33,
    "adversarial_share": 0.4, "adversarial_weight": 0.02, "feedback_weight": 0.1, "most_photos": 2000,
    "least_agreement": 0.88,
}  # fmt: skip
COMPOSER_SETTINGS = {
    "size": 32, "layer_size": 32, "batch": 2, "learning_rate": 0.002, "decoys": 3,
    "self_training_weight": 1.0, "decomposition_weight": 1.0, "mask_weight": 0.5, "most_turn": 50.0,
    "refine_steps": 20, "refine_rate": 4e-05, "most_examples": 1500,
}  # fmt: skip
_TRAITS = {
    "base_is_object": True, "reach": 1.25, "tilts": False, "typical_size": 0.52, "typical_stretch": -0.29,
    "knows_only_holes": False, "is_ever_hidden": True, "casts_shadow": False,
    "turntable": {"elevation": 19.0, "mirrors": True}, "places_by_azimuth": True,
}  # fmt: skip


def write_cutter(directory, image_directory):
    """Returns the model's tensors."""
    config = {"kind": "cutter", "settings": CUTTER_SETTINGS, "agreement": 0.9}
    recipe = {"kind": "cutter", "category": None, **CUTTER_SETTINGS}
    stages = {"masks": 30, "cut and paste": 20}
    _write_checkpoint(
        directory, recipe, compute_digests("photos", image_directory), stages, ["student", "discriminator"]
    )
    return _write_model(directory, config, ["student", "head", "dino"])


def write_composer(directory, data):
    """`data` has views. Returns the model's tensors."""
    config = {"kind": "composer", "category": None, "settings": COMPOSER_SETTINGS, "traits": _TRAITS}
    recipe = {"kind": "composer", "category": None, "cutter": None, **COMPOSER_SETTINGS}
    stages = {"placement": 5, "decomposition": 6, "composition": 8, "appearance": 1, "viewpoint": 30}
    networks = ["viewpoint", "placer", "appearance", "composition", "decomposition"]
    _write_checkpoint(directory, recipe, compute_digests("data", data), stages, [*networks, "inpainters"])
    return _write_model(directory, config, networks)


def _write_model(directory, config, networks):
    tensors = {
        f"{network}.{name}": value.astype(np.float16) if network == "dino" else value
        for network in networks
        for part in create_network_tensors(network)
        for name, value in part.items()
    }
    save_file(tensors, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps({"format_version": 1, **config}))
    return tensors


def _write_checkpoint(directory, recipe, data, stages, learners):
    tensors = {}
    for learner in learners:
        parameters, buffers = create_network_tensors(learner)
        tensors[f"{learner}.updates"] = np.array(UPDATE_COUNT, np.int64)
        for name, value in (parameters | buffers).items():
            tensors[f"{learner}.network.{name}"] = tensors[f"{learner}.average.{name}"] = value
        for index, value in enumerate(parameters.values()):
            tensors[f"{learner}.adam.{index}.step"] = np.array(UPDATE_COUNT, np.float32)
            tensors[f"{learner}.adam.{index}.exp_avg"] = np.zeros_like(value)
            tensors[f"{learner}.adam.{index}.exp_avg_sq"] = np.ones_like(value)
    records = {
        name: {"steps": steps, "seconds": steps / 10, "curves": {"loss": [[0, 0.7], [1, 0.6]]}}
        for name, steps in stages.items()
    }
    state = {"format_version": 1, "recipe": recipe | {"seed": 0}, "data": data, "stages": records}
    state |= {"seconds": 9.5, "skipped_steps": 0, "finished_at_seconds": 0}
    (directory / "checkpoint").mkdir(parents=True)
    save_file(tensors, directory / f"checkpoint/step-{STEPS}.safetensors")
    (directory / "checkpoint/state.json").write_text(json.dumps(state))
