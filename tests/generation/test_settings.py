"""Validation of the options, and their agreement with the manual."""

import json
import re
import shlex
from pathlib import Path

import pytest

from photograft import PhotograftError, generate_dataset
from photograft.generation.options import format_value
from photograft.generation.settings import SceneSettings
from tests.generation.helpers import copy_marker_model, read_json, write_inputs
from tests.helpers.scenes import draw_background, save_image

MANUAL = (Path(__file__).parents[2] / "docs/generating.md").read_text()


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        (["--bases", "empty"], 2, "--bases has no images in"),
        (["--items", "missing"], 2, "not a directory"),
        (["--items", "broken"], 1, "No file in --items"),
        (["--bases", "broken"], 1, "No file in --bases"),
        (["-o", "bases"], 2, "would mix outputs"),
        (["--bases", "broken/images", "-o", "broken"], 2, "would mix outputs"),
        (["--annotations", "other.json"], 1, "it lists 'z.png'"),
        (["--annotations", "missing.json"], 1, "cannot be opened"),
        (["--model", "empty"], 1, "no config.json"),
        (["--cutter", "empty"], 1, "no config.json"),
        (["--device", "cuda:99"], 1, "--device must be available"),
        (["--bases", "one", "--val", 0.5], 2, "too few bases"),
        (["--val", 0.01], 2, "leaves one split empty"),
        (["--val", 1], 2, "--val must be"),
        (["--scale", "0.5,0.2"], 2, "--scale must be"),
        (["--scale", "nan"], 2, "--scale must be"),
        (["--per-picture", "many"], 2, "--per-picture cannot be"),
        (["--format", "voc"], 2, "--format must be"),
        (["-n", 0], 2, "between 1 and 1000000, got 0"),
        (["-n", 10**12], 2, "between 1 and 1000000, got 1000000000000"),
        (["--per-picture", "1,501"], 2, "from 0 to 500, or a MIN,MAX pair of them, got 1,501"),
        (["--size", 10_001], 2, "--size must be 1 to 10000 pixels, got 10001"),
    ],
)
def test_invalid_call_reports_cause_and_writes_nothing(
    run, command, tmp_path, monkeypatch, options, status, cause
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    save_image(tmp_path / "broken/images/a.png", draw_background()).write_bytes(b"text")
    save_image(tmp_path / "one/a.png", draw_background())
    (tmp_path / "other.json").write_text('{"images": [{"id": 1, "file_name": "z.png"}], "annotations": []}')
    result = run(*command, "-n", 4, *options)
    assert result.status == status and cause in result.err.splitlines()[-1]
    assert not list(tmp_path.rglob("*.jpg"))


@pytest.mark.parametrize(
    "options", [{"rotation": 5}, {"scale": "big"}, {"per_picture": 1.5}, {"size": (4, 4)}]
)
def test_invalid_option_raises_error_with_parameter_name(tmp_path, options):
    with pytest.raises(PhotograftError, match=next(iter(options))):
        generate_dataset(tmp_path, tmp_path, 1, tmp_path / "out", **options)


@pytest.mark.slow
def test_manual_examples_run(run, tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_inputs(tmp_path)
    copy_marker_model("disc", tmp_path_factory, tmp_path / "car-composer")
    images = [{"id": index, "file_name": f"b{index}.png"} for index in range(4)]
    Path("bases.json").write_text(json.dumps({"images": images, "annotations": []}))
    text = re.sub(r"\b5000\b", "5", MANUAL).replace("\\\n", "")
    commands = re.findall(r"^photograft (.*)", text, re.MULTILINE)
    assert [run(*shlex.split(line)).status for line in commands] == [0] * 3
    (example,) = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    exec(example.replace("num_workers=2", "num_workers=0"), names := {})
    assert names["targets"][0]["boxes"].shape[1] == 4 and len(read_json(tmp_path / "set")["images"]) == 5


def test_manual_lists_every_default():
    for name, value in vars(SceneSettings()).items():
        if name not in ("flip", "relight", "shadow", "size"):
            flag = "--" + name.replace("_", "-")
            assert re.search(rf"\| `{flag}[^`]*` \| `{format_value(value)}` \|", MANUAL), name
