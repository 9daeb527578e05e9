"""Weight downloads, against a mock of the hub on the loopback interface."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from huggingface_hub import constants

from photograft.errors import ModelError
from photograft.io.serialization import encode_tensors
from photograft.models.pretrained import PINNED_WEIGHTS, PinnedWeights, load_pretrained_weights

REPOSITORY, REVISION = "test/weights", "a" * 40
CONTENT = encode_tensors({"weight": torch.tensor(7)})
SHA256 = hashlib.sha256(CONTENT).hexdigest()


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        error_statuses = self.server.error_statuses.get(self.command)
        status = error_statuses.pop() if error_statuses else 200
        body = self.server.content if status == 200 else b""
        self.send_response(status if f"/{REVISION}/" in self.path else 404)
        self.send_header("X-Repo-Commit", REVISION)
        self.send_header("ETag", SHA256)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture
def retry_delays(monkeypatch):
    delays = []
    monkeypatch.setattr("time.sleep", delays.append)
    return delays


@pytest.fixture
def hub(tmp_path, monkeypatch, retry_delays):
    with HTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.content, server.error_statuses = CONTENT, {}
        url_template = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setitem(PINNED_WEIGHTS, REPOSITORY, PinnedWeights(REVISION, SHA256))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize("status", [429, 503])
def test_download_retries_transient_errors(hub, method, status):
    hub.error_statuses[method] = [status] * 3
    assert load_pretrained_weights(REPOSITORY) == {"weight": 7}
    assert hub.error_statuses[method] == []


@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_download_stops_on_persistent_errors(hub, retry_delays, method):
    hub.error_statuses[method] = [503] * 100
    with pytest.raises(ModelError, match="cannot be downloaded"):
        load_pretrained_weights(REPOSITORY)
    assert 0 < sum(retry_delays) < 60


def test_download_accepts_oversized_etag_timeout(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    assert load_pretrained_weights(REPOSITORY) == {"weight": 7}


def test_unreachable_server_fails_without_retries(hub, retry_delays):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(ModelError, match=r"cannot be downloaded \(ConnectError"):
        load_pretrained_weights(REPOSITORY)
    assert retry_delays == []


def test_cached_weights_load_without_server(hub):
    load_pretrained_weights(REPOSITORY)
    hub.shutdown()
    hub.server_close()
    assert load_pretrained_weights(REPOSITORY) == {"weight": 7}


def test_wrong_sha256_is_rejected_until_file_is_deleted(hub, tmp_path):
    hub.content = encode_tensors({"weight": torch.tensor(8)})
    for _ in range(2):
        with pytest.raises(ModelError, match=f"Expected SHA-256 {SHA256}") as failure:
            load_pretrained_weights(REPOSITORY)
    (blob,) = tmp_path.glob("models--*/blobs/*")
    assert str(blob) in str(failure.value)
    blob.unlink()
    hub.content = CONTENT
    assert load_pretrained_weights(REPOSITORY) == {"weight": 7}
