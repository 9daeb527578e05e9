"""Damaged and edited models, invalid settings, and unusable paths and devices."""

import ctypes
import errno
import json
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, save_file

from tests.helpers.images import save_ball_images
from tests.helpers.scenes import get_marker_model, write_scenes

pytestmark = pytest.mark.slow

WEIGHTS, CONFIG = Path("model/model.safetensors"), Path("model/config.json")
COMPOSE = "compose data/bases/00.png data/items/00.png -o out.png --model model"
TRAIN = "train composer data -o model --config composer.toml --device cpu --steps"


@pytest.fixture(autouse=True)
def data(in_scratch_directory):
    write_scenes(Path("data"), 1)


@pytest.fixture
def composer(tmp_path_factory):
    return shutil.copytree(get_marker_model(tmp_path_factory), "model")


def assert_fails(run, command, status=1):
    result = run(*command.split())
    assert (result.status, result.err.count("\n")) == (status, 1), result
    assert ";" in result.err
    return result.err


def edit_tensors(path, change):
    save_file(change(load(path.read_bytes())), path)


def edit_config(old, new):
    assert old in CONFIG.read_text()
    CONFIG.write_text(CONFIG.read_text().replace(old, new))


def zero_middle_block(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(4096))


def fill_with_nan(tensors):
    return {
        name: tensor * torch.nan if tensor.is_floating_point() else tensor for name, tensor in tensors.items()
    }


def drop_weight(tensors):
    """Drop by name, since the order of loaded tensors varies, and torch tolerates a missing batch counter."""
    return {name: tensor for name, tensor in tensors.items() if name != "placement.head.weight"}


DAMAGE = {
    "truncated": (lambda: os.truncate(WEIGHTS, 10**6), "model.safetensors is damaged"),
    "zeroed block": (lambda: zero_middle_block(WEIGHTS), "differs from what was saved"),
    "nan": (lambda: edit_tensors(WEIGHTS, fill_with_nan), "not finite"),
    "missing weight": (lambda: edit_tensors(WEIGHTS, drop_weight), "do not fit"),
    "no config": (CONFIG.unlink, "has no config.json"),
    "unknown key": (lambda: edit_config('"placement_extent"', '"extnet"'), "statistics.placement_extent"),
    "out of range": (
        lambda: edit_config('"typical_log_aspect_ratio": 0.', '"typical_log_aspect_ratio": 9'),
        "typical_log_aspect_ratio",
    ),
    "newer": (lambda: edit_config('"format_version": 3', '"format_version": 99'), "upgrade"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damaged_composer_is_rejected_by_every_command(run, composer, kind):
    damage, reason = DAMAGE[kind]
    damage()
    for command in COMPOSE, "decompose data/composites -o out --model model", "evaluate model data":
        assert reason in assert_fails(run, command)
    assert not [*Path().glob("out*")]


def test_cutter_with_edited_backbone_is_rejected(run, ball_cutter):
    shutil.copytree(ball_cutter.directory, "model", ignore=shutil.ignore_patterns("checkpoint"))
    edit_tensors(WEIGHTS, lambda tensors: tensors | {"dino.norm.bias": torch.zeros(3)})
    assert "model is damaged" in assert_fails(run, "cut data/bases -o out --model model")


def test_wrong_model_kind_is_rejected(run, composer, ball_cutter):
    assert "is a composer" in assert_fails(run, "cut data/bases -o out --model model")
    assert "is a composer" in assert_fails(run, f"{COMPOSE} --cutter model")
    assert "is a cutter" in assert_fails(run, f"{COMPOSE} --model {ball_cutter.directory}")


def test_half_precision_weights_and_bom_crlf_config_load(run, composer):
    edit_tensors(WEIGHTS, lambda tensors: {name: tensor.half() for name, tensor in tensors.items()})
    CONFIG.write_text(CONFIG.read_text(), "utf-8-sig", newline="\r\n")
    assert run(*COMPOSE.split()) == (0, "Wrote 1 composite to out.png.\n", "")


def test_intact_checkpoint_restores_model_and_damaged_checkpoint_is_named(run):
    Path("composer.toml").write_text("size = 32\nlayer_size = 32\nbatch = 2\n", "utf-8-sig", newline="\r\n")
    assert run(*TRAIN.split(), 1).status == 0
    assert json.loads(CONFIG.read_text())["settings"]["size"] == 32
    weights = WEIGHTS.read_bytes()
    zero_middle_block(WEIGHTS)
    Path(".model.prepared.safetensors").write_bytes(b"torn")
    assert (run(*TRAIN.split(), 1).status, WEIGHTS.read_bytes() == weights) == (0, True)

    checkpoint = Path("model/checkpoint/step-1.safetensors")
    edit_tensors(checkpoint, lambda tensors: {k: v for k, v in tensors.items() if "exp_avg_sq" not in k})
    assert "checkpoint does not fit" in assert_fails(run, f"{TRAIN} 2")
    edit_tensors(checkpoint, fill_with_nan)
    assert "not finite" in assert_fails(run, f"{TRAIN} 2")


@pytest.mark.parametrize("kind", ["cutter data/bases", "composer data"])
def test_unknown_setting_error_lists_valid_keys(run, kind):
    Path("typo.toml").write_text("learning_rat = 0.01")
    message = assert_fails(run, f"train {kind} -o model --config typo.toml", status=2)
    assert "'learning_rat'" in message and "learning_rate," in message
    assert not Path("model").exists()


COMMANDS = [
    "cut data/bases -o {}",
    "cut data/bases/00.png -o {}/a.png",
    "train cutter data/bases -o {}",
    "train composer data -o {}",
    "compose data/bases data/items -o {} --at 1,1,9,9",
    "decompose data/composites -o {} --model model",
    "evaluate model data -o {}/page.html",
    "render chair-table -n 1 -o {}",
]


@contextmanager
def enforce_permissions():
    """Root ignores file permissions unless this thread drops its Linux capabilities."""
    if os.geteuid():
        yield
        return
    library, header, sets = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    library.capget(header, sets)
    effective, sets[0] = sets[0], 0
    library.capset(header, sets)
    try:
        yield
    finally:
        sets[0] = effective
        library.capset(header, sets)


@pytest.mark.parametrize("command", COMMANDS)
def test_unwritable_output_directory_is_reported(run, composer, command):
    Path("read-only").mkdir(0o555)
    Path("closed").mkdir(0)
    with enforce_permissions():
        for directory in "read-only", "closed/out":
            message = assert_fails(run, command.format(directory))
            assert directory in message and "Permission denied" in message


def test_unwritable_report_path_fails_before_training(run):
    Path("read-only/model").mkdir(parents=True)
    Path("read-only").chmod(0o555)
    with enforce_permissions():
        assert "model.report.html" in assert_fails(run, f"{TRAIN} 1 -o read-only/model")
    assert not Path("read-only/model/checkpoint").exists()


@pytest.mark.parametrize("command", COMMANDS)
def test_missing_device_is_reported(run, composer, command):
    assert "got 'cuda:99'" in assert_fails(run, command.format("out") + " --device cuda:99")


@pytest.mark.parametrize("command", ["cut photos -o out", "train cutter photos -o model", f"{TRAIN} 1"])
@pytest.mark.parametrize(
    ("fault", "remedy"),
    [(ConnectionError(), "connect to huggingface.co"), (OSError(errno.ENOSPC, "Full"), "set HF_HOME")],
)
def test_failed_weight_download_gives_remedy(run, monkeypatch, command, fault, remedy):
    def raise_fault(*_, **__):
        raise fault

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", raise_fault)
    save_ball_images(Path("photos"), 3)
    assert remedy in assert_fails(run, command)
    assert not CONFIG.exists() and not [*Path().glob("out/*.png")]


def test_damaged_downloaded_weights_are_named(run, monkeypatch):
    Path("cached").write_bytes(b"torn")
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: "cached")
    assert "cached are damaged; delete that file" in assert_fails(run, "cut data/bases -o out")
