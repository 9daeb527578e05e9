import shutil

import pytest


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PHOTOGRAFT_PRECISION", "float32")  # bfloat16 would exceed the tolerances
    yield
    shutil.rmtree(tmp_path, ignore_errors=True)  # checkpoints are large, and pytest would keep them
