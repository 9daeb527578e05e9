from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch

from photograft.device import PRECISION_VARIABLE, Device, select_device
from photograft.errors import DeviceError


@pytest.fixture
def mock_hardware(monkeypatch):
    """Mock CUDA devices of the given major compute capabilities, MPS, or bfloat16 instructions."""

    def configure_hardware(capabilities=(), mps=False, bfloat16=False):
        monkeypatch.delenv(PRECISION_VARIABLE, raising=False)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(capabilities))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(
            torch.cuda, "get_device_capability", lambda device: (capabilities[device.index], 0)
        )
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: bfloat16)

    return configure_hardware


@pytest.mark.parametrize(
    ("hardware", "name", "expected"),
    [
        ({}, "auto", "cpu in float32"),
        ({"bfloat16": True}, "auto", "cpu in bfloat16"),
        ({"mps": True, "bfloat16": True}, "auto", "mps in float32"),
        ({"capabilities": (9, 7)}, "auto", "cuda:0 in bfloat16"),
        ({"capabilities": (9, 7)}, "cuda", "cuda:0 in bfloat16"),
        ({"capabilities": (9, 7)}, "cuda:1", "cuda:1 in float32"),
        ({"capabilities": (9, 7)}, "cpu", "cpu in float32"),
    ],
)
def test_select_device_chooses_device_and_precision(mock_hardware, hardware, name, expected):
    mock_hardware(**hardware)
    assert str(select_device(name)) == expected


@pytest.mark.parametrize("name", ["cuda", "mps", "gpu"])
def test_unavailable_device_raises_without_fallback(mock_hardware, name):
    mock_hardware()
    with pytest.raises(DeviceError, match=f"got '{name}'; choose one of auto, cpu"):
        select_device(name)


def test_environment_variable_sets_precision(monkeypatch):
    for name, dtype in ("float32", torch.float32), ("bfloat16", torch.bfloat16):
        monkeypatch.setenv(PRECISION_VARIABLE, name)
        with select_device("cpu").autocast():
            assert (torch.eye(2) @ torch.eye(2)).dtype == dtype
    monkeypatch.setenv(PRECISION_VARIABLE, "half")
    with pytest.raises(DeviceError, match=PRECISION_VARIABLE):
        select_device("cpu")


@pytest.mark.parametrize(
    ("name", "local_rank", "gpu_index"), [("auto", 1, 1), ("cuda", 1, 1), ("auto", 2, 0), ("cuda:0", 1, 0)]
)
def test_gpus_are_assigned_round_robin_by_local_rank(mock_hardware, monkeypatch, name, local_rank, gpu_index):
    mock_hardware(capabilities=(9, 9))
    monkeypatch.setenv("WORLD_SIZE", "8")
    monkeypatch.setenv("LOCAL_RANK", str(local_rank))
    assert select_device(name).torch_device == torch.device("cuda", gpu_index)


@pytest.mark.parametrize(("name", "is_exclusive"), [("mps", True), ("cpu", False), ("cuda", False)])
def test_serialize_access_is_reentrant_and_exclusive_only_on_mps(name, is_exclusive):
    def access_device():
        with Device(torch.device(name), torch.float32).serialize_access():
            return True

    with ThreadPoolExecutor(1) as pool:
        with Device(torch.device(name), torch.float32).serialize_access():
            assert access_device()
            future = pool.submit(access_device)
            wait([future], timeout=0.1 if is_exclusive else 30)
            assert future.done() != is_exclusive
        assert future.result(timeout=30)
