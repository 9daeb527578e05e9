import os

import pytest
import torch

from photograft.errors import ModelError, OutputError
from photograft.training import checkpoint
from photograft.training.checkpoint import RunState, StageRecord


def make_state(steps, **fields):
    return RunState(settings={}, data={}, stages={"only": StageRecord(steps=steps)}, **fields)


def test_full_disk_keeps_previous_checkpoint(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OutputError

    checkpoint.write_checkpoint(tmp_path, make_state(1), {"weight": torch.tensor(1)})
    monkeypatch.setattr(checkpoint, "write_json", raise_disk_full)
    with pytest.raises(OutputError):
        checkpoint.write_checkpoint(tmp_path, make_state(2), {"weight": torch.tensor(2)})
    assert checkpoint.read_checkpoint_tensors(tmp_path, checkpoint.read_run_state(tmp_path)) == {"weight": 1}


def test_newer_checkpoint_format_is_rejected(tmp_path):
    checkpoint.write_checkpoint(tmp_path, make_state(0, format_version=99))
    with pytest.raises(ModelError, match="newer"):
        checkpoint.read_run_state(tmp_path)


def test_old_checkpoint_is_deleted_only_after_new_files_and_directory_are_synced(tmp_path, monkeypatch):
    directory = tmp_path / "checkpoint"
    checkpoint.write_checkpoint(tmp_path, make_state(1), {"weight": torch.tensor(1)})
    synced_inodes = []

    def record_sync(descriptor):
        assert (directory / "step-1.safetensors").exists()
        synced_inodes.append(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", record_sync)
    checkpoint.write_checkpoint(tmp_path, make_state(2), {"weight": torch.tensor(2)})
    expected_paths = [directory / "step-2.safetensors", directory, directory / "state.json", directory]
    assert synced_inodes[:4] == [path.stat().st_ino for path in expected_paths]
    assert not (directory / "step-1.safetensors").exists()
