"""Resuming a version 1 journal."""

import json

import pytest

from photograft import Cutout, Cutter
from tests.generation.helpers import (
    ROBOFLOW_CATEGORIES,
    make_item,
    read_files,
    write_coco,
    write_inputs,
    write_roboflow_inputs,
)
from tests.helpers.scenes import draw_background, save_image


def downgrade_journal(output_directory):
    path = output_directory / ".photograft-journal"
    header, records = path.read_text().split("\n", 1)
    fields = json.loads(header)
    del fields["version"], fields["settings"]["relight"], fields["settings"]["shadow"]
    path.write_text(f"{json.dumps(fields)}\n{records}")


@pytest.mark.slow
def test_version_1_run_with_another_split_ends_consistent(run, tmp_path, monkeypatch):
    command, output = ["generate", *write_roboflow_inputs(tmp_path), "--val", 0.5], tmp_path / "out"
    run(*command, "-n", 8, "-o", tmp_path / "expected", "--flip")
    with monkeypatch.context() as patch:
        patch.setattr("photograft.generation.split._get_source_stem", lambda name: name)
        run(*command, "-n", 4, "-o", output, "--flip")
    downgrade_journal(output)
    assert "--flip, not --no-flip" in run(*command, "-n", 8, "-o", output, "--no-flip").err
    for count in 6, 8:
        assert run(*command, "-n", count, "-o", output).status == 0
    assert read_files(output) == read_files(tmp_path / "expected")


@pytest.mark.slow
@pytest.mark.parametrize("labels", ["boxes", "polygons"])
def test_version_1_yolo_labels_are_renumbered(run, tmp_path, monkeypatch, labels):
    path = write_coco(tmp_path / "coco.json", ROBOFLOW_CATEGORIES, [{"category_id": 1}])
    command = [
        "generate",
        *write_inputs(tmp_path),
        "--annotations",
        path,
        "--format",
        "yolo",
        "--labels",
        labels,
    ]
    run(*command, "-n", 6, "-o", tmp_path / "expected", "--flip")
    with monkeypatch.context() as patch:
        names = dict(enumerate(["things", "car", "disc", "pair", "ring"]))
        patch.setattr("photograft.generation.sources.CategoryTable.names", names)
        run(*command, "-n", 4, "-o", tmp_path / "out", "--flip")
    downgrade_journal(tmp_path / "out")
    assert "4 of the 6 images already exist" in run(*command, "-n", 6, "-o", tmp_path / "out").out
    assert read_files(tmp_path / "out") == read_files(tmp_path / "expected")


def test_version_1_run_resumes_with_fast_quality(run, tmp_path, monkeypatch):
    command = ["generate", *write_inputs(tmp_path, items_per_category=0), "--flip"]
    save_image(tmp_path / "items/opaque.png", draw_background())
    items = {"fast": make_item("disc"), "best": make_item("ring")}
    monkeypatch.setattr(Cutter, "cut", lambda cutter, _: Cutout(items[cutter._quality], 1))
    with monkeypatch.context() as patch:
        patch.setitem(items, "best", items["fast"])  # as in the release, which had one quality
        run(*command, "-n", 6, "-o", tmp_path / "expected")
        run(*command, "-n", 2, "-o", tmp_path / "out")
    downgrade_journal(tmp_path / "out")
    for count in 4, 6:
        assert run(*command, "-n", count, "-o", tmp_path / "out").status == 0
    assert read_files(tmp_path / "out") == read_files(tmp_path / "expected")
    assert run(*command, "-n", 6, "-o", tmp_path / "out", "--overwrite").status == 0
    assert read_files(tmp_path / "out") != read_files(tmp_path / "expected")
