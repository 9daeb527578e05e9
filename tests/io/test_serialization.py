from pathlib import Path

import pytest
import torch

from photograft.errors import ModelError, UsageError
from photograft.io.serialization import (
    add_prefix,
    get_sibling_path,
    load_network,
    read_config,
    read_tensors,
    save_model,
    select_prefix,
    validate_save_directory,
)


def load_layer(directory):
    tensors = read_tensors(directory / "model.safetensors")
    return load_network(lambda: torch.nn.Linear(2, 3, bias=False), tensors, directory)


@pytest.fixture
def directory(tmp_path):
    save_model(tmp_path, "cutter", {"size": 5}, {"weight": torch.arange(6.0).view(2, 3).T})
    return tmp_path


def test_saved_model_loads(directory):
    assert read_config(directory, "cutter") == {"size": 5}
    layer = load_layer(directory)
    assert layer.weight.tolist() == [[0, 3], [1, 4], [2, 5]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format_version": 1, "kind": "composer"}', "is a composer.*train cutter"),
        ('{"format_version": 99, "kind": "cutter"}', "newer.*upgrade"),
        ('{"architectures": ["Bert"]}', "damaged"),
        ('{"format_ver', "damaged"),
        ("[1]", "damaged"),
    ],
)
def test_invalid_config_error_gives_cause_and_remedy(directory, text, message):
    (directory / "config.json").write_text(text)
    with pytest.raises(ModelError, match=message):
        read_config(directory, "cutter")


def test_truncated_missing_or_pickled_weights_are_rejected(directory):
    weights = directory / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4])
    torch.save({"weight": torch.ones(1)}, directory / "pickled")
    for path in weights, directory / "missing", directory / "pickled":
        with pytest.raises(ModelError, match=f"{path.name} is damaged"):
            read_tensors(path)


def test_mismatched_weights_are_rejected(directory):
    with pytest.raises(ModelError, match="do not fit"):
        load_network(lambda: torch.nn.Linear(1, 1), {"weight": torch.ones(2, 2)}, directory)


def test_save_replaces_only_same_model_kind(directory):
    validate_save_directory(directory, "cutter")
    with pytest.raises(UsageError, match="another directory"):
        validate_save_directory(directory, "composer")
    (directory / "config.json").unlink()
    with pytest.raises(UsageError, match="another directory"):
        validate_save_directory(directory, "cutter")


def test_select_prefix_matches_whole_components():
    tensors = add_prefix("adam.1", {"step": 1}) | add_prefix("adam.10", {"step": 10})
    assert select_prefix("adam.1", tensors) == {"step": 1}


def test_sibling_path_is_outside_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert get_sibling_path(Path("a/v1.2/"), ".report.html") == Path("a/v1.2.report.html")
    assert get_sibling_path(Path(), ".x", hidden=True) == tmp_path.parent / f".{tmp_path.name}.x"


def test_overwriting_file_in_place_does_not_change_loaded_weights(directory):
    network = load_layer(directory)
    path = directory / "model.safetensors"
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert network.weight.tolist() == [[0, 3], [1, 4], [2, 5]]
