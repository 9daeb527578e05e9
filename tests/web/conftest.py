"""A model registry and a server shared by the web tests."""

import pytest

from photograft.web.registry import ModelRegistry
from tests.helpers.scenes import get_furniture_model, get_marker_model
from tests.web.helpers import serve_app


@pytest.fixture(scope="session")
def models(ball_cutter, tmp_path_factory):
    """A registry with the names model, marker-model and furniture-model."""
    return ModelRegistry(
        [ball_cutter.directory, get_marker_model(tmp_path_factory), get_furniture_model(tmp_path_factory)],
        "cpu",
    )


@pytest.fixture(scope="session")
def client(models):
    with serve_app(models, max_upload_megabytes=2, allowed_hosts=("photos.test",)) as client:
        yield client
