"""A real server on a free loopback port, and image encoding for its requests and responses."""

import threading
from contextlib import contextmanager
from io import BytesIO

import httpx
import numpy as np
from PIL import Image

from photograft.web.app import Listener, create_app
from photograft.web.middleware import RequestLimits


@contextmanager
def serve_app(models, **limits):
    with Listener("127.0.0.1", 0) as listener:
        server = listener.create_server(create_app(models, RequestLimits(**limits)))
        thread = threading.Thread(target=server.run, args=([listener.socket],))
        thread.start()
        try:
            with httpx.Client(base_url=listener.url, trust_env=False, timeout=120) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def encode_png(pixels):
    Image.fromarray(pixels).save(file := BytesIO(), "PNG")
    return file.getvalue()


def post_form(client, path, **fields):
    """POST `fields` as a multipart form. Arrays and bytes are sent as files."""
    files = {
        name: (f"{name}.png", value if isinstance(value, bytes) else encode_png(value))
        for name, value in fields.items()
        if isinstance(value, bytes | np.ndarray)
    }
    return client.post(path, files=files, data={name: fields[name] for name in fields.keys() - files.keys()})


def decode_image(response):
    assert response.status_code == 200, response.text
    return np.array(Image.open(BytesIO(response.content)))


def clear_transparent_pixels(rgba):
    """Zero the color under alpha 0, as the PNG encoder does."""
    return rgba * (rgba[..., 3:] > 0)
