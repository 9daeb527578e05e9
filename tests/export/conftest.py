import os

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="module", autouse=True)
def float32_precision():
    """Run the library at the graph's precision: its bfloat16 results differ slightly."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PHOTOGRAFT_PRECISION", "float32")
        yield
