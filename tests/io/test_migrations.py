"""The renaming of keys that formats 1 and 2 stored."""

import copy

import pytest

from photograft.config import DatasetStatistics
from photograft.io.migrations import migrate_model_config, migrate_run_state, migrate_tensor_key
from tests.stored.format_2 import RUNS


@pytest.mark.parametrize(
    ("stored_key", "expected"),
    [
        ("discriminator.network.verdict.bias", "discriminator.network.classifier.bias"),
        ("decomposition.outline.weight", "decomposition.alpha_stem.weight"),
        ("decomposition.average.overall.bias", "decomposition.ema.global_context.bias"),
        ("placer.overall.weight", "placement.global_context.weight"),
        ("placer.network.narrow.weight", "placement.network.projection.weight"),
        ("placer.average.size_by_stretch", "placement.ema.aspect_size_slope"),
        ("placer.adam.3.exp_avg", "placement.adam.3.exp_avg"),
        ("viewpoint.base_compass.whole.0.weight", "viewpoint.base_classifier.context_block.0.weight"),
        ("viewpoint.average.item_compass.head.bias", "viewpoint.ema.item_classifier.head.bias"),
        ("viewpoint.bearing.weight", "viewpoint.azimuth_embedding.weight"),
        ("viewpoint.network.relief.head.bias", "viewpoint.network.depth_decoder.head.bias"),
        ("dino.blocks.0.attn.qkv.weight", "dino.blocks.0.attn.qkv.weight"),
    ],
)
def test_migrate_tensor_key_renames_once(stored_key, expected):
    assert migrate_tensor_key(stored_key) == expected
    assert migrate_tensor_key(expected) == expected


@pytest.mark.parametrize("case", RUNS)
def test_migrate_tensor_key_renames_ema_of_every_stored_network(case):
    for network in RUNS[case]["networks"]:
        assert migrate_tensor_key(f"{network}.average.head.weight").endswith(".ema.head.weight"), network


@pytest.mark.parametrize("case", ["default_composer", "paper_composer"])
def test_migrate_model_config_renames_statistics_without_changing_its_input(case):
    stored = copy.deepcopy(RUNS[case]["config"])
    migrated = migrate_model_config(stored)
    assert stored == RUNS[case]["config"]
    assert migrate_model_config(migrated) == migrated
    assert migrated.keys() == stored.keys() - {"traits"} | {"statistics"}
    assert migrated["statistics"].keys() == DatasetStatistics.model_fields.keys()
    statistics = DatasetStatistics.model_validate(migrated["statistics"])
    assert (statistics.placement_extent, statistics.turntable.has_symmetric_shape) == (1.25, True)
    assert statistics.typical_log_aspect_ratio == stored["traits"]["typical_stretch"]


@pytest.mark.parametrize("value", [None, [], {"turntable": None}])
def test_migrate_model_config_leaves_malformed_statistics_to_validation(value):
    assert migrate_model_config({"traits": value}) == {"statistics": value}


def test_migrate_run_state_renames_settings_once():
    expected = {"settings": {"seed": 0}, "seconds": 9.5}
    assert migrate_run_state({"recipe": {"seed": 0}, "seconds": 9.5}) == expected
    assert migrate_run_state(expected) == expected
