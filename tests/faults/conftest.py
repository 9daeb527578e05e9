import shutil

import pytest


@pytest.fixture(autouse=True)
def in_scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cutter.toml").write_text("size = 64\nteacher_size = 112\nbatch = 2\nadversarial_share = 0.4")
    (tmp_path / "composer.toml").write_text("size = 32\nlayer_size = 32\nbatch = 2")
    yield
    shutil.rmtree(tmp_path, ignore_errors=True)  # checkpoints are large, and pytest would keep them
