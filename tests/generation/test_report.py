"""The summary, the warnings and the HTML report."""

import pytest
import yaml

from tests.generation.helpers import make_item, read_json, write_inputs
from tests.helpers.scenes import save_image


@pytest.mark.slow
def test_shortfall_is_reported(run, tmp_path):
    options = [*write_inputs(tmp_path, size=(24, 24)), "-n", 4, "-o", tmp_path / "out"]
    stdout = run("generate", *options, "--per-picture", 20, "--scale", "1.5,2").out
    assert f"Only {len(read_json(tmp_path / 'out')['annotations'])} of 80 requested items" in stdout
    assert "requested items" not in run("generate", *options, "--per-picture", 1, "--overwrite").out


def test_options_without_effect_are_reported(run, tmp_path):
    options = ["--no-shadow", "--no-relight", "--min-confidence", 0.9, "--rotate", 5]
    stdout = run("generate", *write_inputs(tmp_path), "-n", 1, "-o", tmp_path / "out", *options).out
    flags = {line.split()[0] for line in stdout.splitlines() if "has no effect" in line}
    assert flags == {"--no-shadow", "--no-relight", "--min-confidence"}


def test_category_names_are_escaped(run, tmp_path):
    options, names = write_inputs(tmp_path, items_per_category=0), ["1.0", "<b>x: &y", "no", "猫 é"]
    for name in names:
        save_image(tmp_path / "items" / name / "a b.png", make_item("disc"))
    assert run("generate", *options, "-n", 8, "-o", tmp_path / "out", "--format", "yolo").status == 0
    assert yaml.safe_load((tmp_path / "out/data.yaml").read_bytes())["names"] == names
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert "&lt;b&gt;x: &amp;y" in page and "<b>" not in page and "猫 é" in page
