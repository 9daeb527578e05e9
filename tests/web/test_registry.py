"""Model names."""

from pathlib import Path

import pytest

from photograft.web.registry import assign_model_names


def test_assign_model_names_uses_shortest_unique_suffix():
    directories = [Path(name) for name in ("/a/x/m", "/b/x/m", "/b/y/m", "/c/untrained", "/c/n", "/c/n")]
    assert list(assign_model_names(directories)) == ["a/x/m", "b/x/m", "y/m", "c/untrained", "n"]


@pytest.mark.slow
def test_models_are_listed_with_untrained_last(client):
    assert client.get("/api/models").json() == {
        "cutters": ["model", "untrained"],
        "composers": ["marker-model", "furniture-model", "untrained"],
    }
