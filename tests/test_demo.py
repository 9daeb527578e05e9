import pytest

from photograft import Composer, demo
from tests.helpers.scenes import TINY_COMPOSER_CONFIG


@pytest.mark.slow
def test_demo_writes_page_with_all_sections(run, tmp_path, monkeypatch):
    train = Composer.train
    monkeypatch.setattr(demo, "SAMPLE_IMAGES", demo.SAMPLE_IMAGES[-1:])
    for name, value in {"_EXAMPLE_COUNT": 3, "_RESOLUTION": 48, "_FIGURE_COUNT": 2}.items():
        monkeypatch.setattr(demo, name, value)
    monkeypatch.setattr(
        Composer,
        "train",
        lambda data, time, **options: train(data, steps=4, config=TINY_COMPOSER_CONFIG, **options),
    )
    status, out, _ = run("demo", "-o", tmp_path)
    assert status == 0
    assert out.splitlines()[-1] == f"Open {tmp_path.resolve() / 'index.html'}"
    page = (tmp_path / "index.html").read_text()
    assert page.count("<img") == page.count("data:image/") == 2 + 2 * 4
    assert "Rachel Michetti" in page
    assert "photograft train composer" in page


def test_invalid_budget_is_rejected_before_any_work(run, tmp_path):
    assert run("demo", "-o", tmp_path, "--time", "soon").status == 2
    assert not any(tmp_path.iterdir())
