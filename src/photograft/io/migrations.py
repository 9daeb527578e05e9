"""Every key that models and checkpoints of formats 1 and 2 lack or store under another name.

No old name is in use today, so the migrations are idempotent and need no version number. That matters for a
checkpoint, whose `state.json` and tensors are not replaced at the same moment.
"""

import re
from collections.abc import Mapping
from typing import Any

# Applied in order. The optional group is the copy that a checkpoint holds: the network or its EMA.
_COPY = r"(?:network\.|average\.)?"
_TENSOR_KEY_RENAMES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (rf"^(discriminator\.{_COPY})verdict\.", r"\1classifier."),
        (rf"^(decomposition\.{_COPY})outline\.", r"\1alpha_stem."),
        (rf"^((?:decomposition|placer)\.{_COPY})overall\.", r"\1global_context."),
        (rf"^(placer\.{_COPY})narrow\.", r"\1projection."),
        (rf"^(placer\.{_COPY})size_by_stretch$", r"\1aspect_size_slope"),
        (r"^placer\.", "placement."),
        (rf"^(viewpoint\.{_COPY}(?:base|item)_compass\.)whole\.", r"\1context_block."),
        (rf"^(viewpoint\.{_COPY}(?:base|item))_compass\.", r"\1_classifier."),
        (rf"^(viewpoint\.{_COPY})bearing\.", r"\1azimuth_embedding."),
        (rf"^(viewpoint\.{_COPY})relief\.", r"\1depth_decoder."),
        (r"^([^.]+)\.average\.", r"\1.ema."),
    )
]
_STATISTICS_RENAMES = {
    "reach": "placement_extent",
    "tilts": "has_rotation",
    "typical_stretch": "typical_log_aspect_ratio",
    "knows_only_holes": "has_only_erased_bases",
    "is_ever_hidden": "has_occlusion",
    "casts_shadow": "has_shadow",
    "places_by_azimuth": "is_azimuth_conditioned",
}
_TURNTABLE_RENAMES = {"mirrors": "has_symmetric_shape"}

# The values that were constants of each (kind, preset) before they became settings.
_ADDED_SETTINGS: dict[tuple[str, str], dict[str, Any]] = {
    ("cutter", "default"): {
        "self_supervised_weight": "scheduled",
        "feedback_from_photo": False,
        "uses_pseudo_labels": True,
        "discriminates_at_half_size": True,
        "sam_size": 0,
        "freeze_early_layers": False,
        "freeze_last_stage": False,
        "low_resolution_steps": 0,
        "teacher_fraction": 0.0,
    },
    ("cutter", "paper"): {
        "adversarial_share": 1.0,
        "uses_pseudo_labels": False,
        "discriminates_at_half_size": False,
    },
    ("composer", "default"): {"retrieves_shapes": True},
    ("composer", "paper"): {"retrieves_shapes": False},
}
FORMER_CUTTER_DEFAULTS = _ADDED_SETTINGS["cutter", "default"] | {
    "batch": 8,
    "adversarial_share": 0.1,
    "least_agreement": 0.88,
}
"""A run that began with one of these values resumes with it, although the default has changed since."""
UNRECORDED_SETTINGS = frozenset({"freeze_early_layers"})
"""These followed the device of each attempt, so a checkpoint that lacks one resumes with either value."""


def migrate_tensor_key(key: str) -> str:
    """Return the current name of a tensor in `model.safetensors` or in a checkpoint."""
    for pattern, replacement in _TENSOR_KEY_RENAMES:
        key = pattern.sub(replacement, key)
    return key


def migrate_model_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the content of `config.json` under the current keys."""
    config = _rename_keys(config, {"traits": "statistics"})
    if config.get("kind") == "cutter" and isinstance(config.get("settings"), dict):
        config["settings"] = _add_missing_settings("cutter", config["settings"])
    if isinstance(config.get("statistics"), dict):
        statistics = config["statistics"] = _rename_keys(config["statistics"], _STATISTICS_RENAMES)
        if isinstance(statistics.get("turntable"), dict):
            statistics["turntable"] = _rename_keys(statistics["turntable"], _TURNTABLE_RENAMES)
    return config


def migrate_run_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return the content of `checkpoint/state.json` under the current keys."""
    state = _rename_keys(state, {"recipe": "settings"})
    if isinstance(settings := state.get("settings"), dict):
        state["settings"] = _add_missing_settings(str(settings.get("kind")), settings)
    return state


def migrate_journal_header(header: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the first line of a `generate` journal with the keys that version 1 did not store."""
    if "version" in header:
        return header
    # Version 1 always applied relighting and shadows.
    return {**header, "settings": {"relight": True, "shadow": True} | header["settings"], "version": 1}


def _add_missing_settings(kind: str, settings: dict[str, Any]) -> dict[str, Any]:
    return _ADDED_SETTINGS.get((kind, str(settings.get("preset", "default"))), {}) | settings


def _rename_keys(document: Mapping[str, Any], renames: Mapping[str, str]) -> dict[str, Any]:
    return {renames.get(key, key): value for key, value in document.items()}
