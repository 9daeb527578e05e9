import signal
import socket
import subprocess
import sys
import tomllib

import httpx
import pytest

from photograft.cli import tools
from photograft.cli.tools import EXTRAS
from tests.test_manual import ROOT


@pytest.mark.slow
def test_server_listens_on_loopback_and_stops_without_output():
    command = [sys.executable, "-m", "photograft", "serve", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[1]
            assert url.startswith("http://127.0.0.1:")
            assert "<title>photograft" in httpx.get(url, trust_env=False, timeout=60).text
        finally:
            server.terminate()
        assert server.communicate() == ("", "")
    assert server.returncode == -signal.SIGTERM


def test_port_in_use_gives_one_line_error(run):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert run("serve", "--port", port) == (
            2, "", f"Port {port} is in use; stop the process that holds it, or choose another --port.\n",
        )  # fmt: skip


def test_invalid_model_directory_is_named(run, tmp_path):
    status, out, err = run("serve", tmp_path, "--port", 0)
    assert (status, out) == (1, "")
    assert err.startswith(f"{tmp_path} has no config.json")


@pytest.mark.parametrize(
    ("command", "module", "packages"),
    [
        ("serve", "python_multipart", "fastapi python-multipart uvicorn"),
        ("export model -o model.onnx", "onnxscript", "onnx onnxruntime onnxscript"),
    ],
)
def test_missing_extra_error_gives_install_command(run, monkeypatch, command, module, packages):
    monkeypatch.setattr(tools, "find_spec", lambda name: name != module)
    status, _, err = run(*command.split())
    assert status == 2
    assert sys.executable in err and err.endswith(f" -m pip install {packages}\n")
    monkeypatch.setattr(tools, "find_spec", lambda name: name not in (module, "pip"))
    assert "run: uv pip install --python " in run(*command.split()).err


def test_extras_match_pyproject():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    packages = {name: tuple(entry.partition(">=")[0] for entry in declared[name]) for name in declared}
    assert packages == EXTRAS
