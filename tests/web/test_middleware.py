"""Host and origin checks, and the upload and queue limits."""

import socket
from contextlib import ExitStack

import pytest

from photograft.parallel import get_worker_count
from tests.helpers.scenes import draw_boot, draw_marker_scene
from tests.web.helpers import post_form, serve_app

pytestmark = pytest.mark.slow
MULTIPART = {"Content-Type": "multipart/form-data; boundary=b"}
PART_HEADER = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a.png"\r\n\r\n'


def start_upload(client):
    """Return a connection whose request was admitted, and whose body is not sent yet."""
    connection = socket.create_connection((client.base_url.host, client.base_url.port), timeout=60)
    connection.sendall(
        b"POST /api/cut HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\nExpect: 100-continue\r\n"
        b"Content-Type: multipart/form-data; boundary=b\r\n\r\n"
    )
    assert b"100 Continue" in connection.recv(25, socket.MSG_WAITALL)
    return connection


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:7860", "Origin": "http://localhost:7860"}, 200),
        ({"Host": "[::1]:7860"}, 200),
        ({"Host": "Photos.test"}, 200),
        ({"Origin": "https://photos.test"}, 200),
        ({"Host": "other.test", "Origin": "http://other.test"}, 403),
        ({"Host": "127.0.0.1.other.test"}, 403),
        ({"Host": "[broken"}, 403),
        ({"Origin": "https://other.test"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_foreign_host_or_origin_is_rejected(client, headers, status):
    assert client.get("/api/models", headers=headers).status_code == status


@pytest.mark.parametrize("is_chunked", [False, True])
def test_oversized_upload_is_rejected(client, is_chunked):
    parts = [PART_HEADER, *[bytes(500_000)] * 5]
    response = client.post(
        "/api/cut", headers=MULTIPART, content=iter(parts) if is_chunked else b"".join(parts)
    )
    assert response.status_code == 413
    assert "over 2 MB" in response.json()["detail"]


def test_malformed_multipart_is_rejected(client):
    response = client.post("/api/cut", headers=MULTIPART, content=b"no parts here")
    assert (response.status_code, response.json()["detail"]) == (400, "Invalid multipart data.")


@pytest.mark.parametrize("path", ["/app.py", "/static/%2e%2e/app.py", "/examples/rocket.jpg", "/static/"])
def test_only_static_files_are_served(client, path):
    assert client.get(path).status_code == 404


def test_full_queue_returns_429_until_slot_is_free(models):
    pair = {"base": draw_marker_scene(), "item": draw_boot()}
    with serve_app(models, max_queue_length=1) as client, ExitStack() as stack:
        connections = [stack.enter_context(start_upload(client)) for _ in range(get_worker_count() + 1)]
        response = post_form(client, "/api/compose", **pair)
        assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
        assert client.get("/").status_code == 200
        connections[0].sendall(bytes(99))
        assert b" 400 " in connections[0].recv(999)
        assert post_form(client, "/api/compose", **pair).status_code == 200


def test_stalled_upload_times_out(models):
    with serve_app(models, receive_timeout=0.05) as client, start_upload(client) as connection:
        assert b" 408 " in connection.recv(999)
