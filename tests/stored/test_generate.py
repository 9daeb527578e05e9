"""A `generate` run that the release interrupted must resume with the same command and the same result.

`generate/FORMAT/stopped` is the release's output as a kill leaves it: two complete journal records, and a
third image whose record is truncated. `generate/FORMAT/expected` is its complete output. Never edit either.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

FIXTURE_DIRECTORY = Path(__file__).with_name("generate")
MAX_MEAN_PIXEL_ERROR = 0.5  # JPEG encoders differ in rounding
COORDINATE_TOLERANCE = 1e-5


def list_files(directory):
    return sorted(path.relative_to(directory) for path in directory.rglob("*") if path.is_file())


def resume_run(run, output_directory, label_format, *options):
    """Resume the stored run, check its images, and return the directory of its expected output."""
    stopped, expected = (FIXTURE_DIRECTORY / label_format / name for name in ("stopped", "expected"))
    shutil.copytree(stopped, output_directory, dirs_exist_ok=True)
    inodes = {
        name: (output_directory / "images" / name).stat().st_ino for name in list_files(stopped / "images")
    }
    inputs = ["--bases", FIXTURE_DIRECTORY / "bases", "--items", FIXTURE_DIRECTORY / "items"]

    status, _, stderr = run("generate", *inputs, "-n", 6, "-o", output_directory, *options)

    assert status == 0, stderr
    # Writes are atomic renames, so an unchanged inode shows that a journaled image was not generated again.
    assert (
        sum((output_directory / "images" / name).stat().st_ino == inode for name, inode in inodes.items())
        >= 2
    )
    assert list_files(output_directory / "images") == list_files(expected / "images")
    for name in list_files(expected / "images"):
        with (
            Image.open(output_directory / "images" / name) as actual,
            Image.open(expected / "images" / name) as image,
        ):
            assert np.abs(np.asarray(actual, int) - np.asarray(image)).mean() <= MAX_MEAN_PIXEL_ERROR, name
    return expected


def test_coco_run_resumes_with_released_defaults(run, tmp_path):
    expected_directory = resume_run(run, tmp_path, "coco")
    actual, expected = (
        json.loads((path / "instances.json").read_text()) for path in (tmp_path, expected_directory)
    )
    for key in "images", "annotations", "categories":
        assert actual[key] == expected[key]


def test_yolo_run_resumes_with_validation_split(run, tmp_path):
    expected_directory = resume_run(run, tmp_path, "yolo", "--format", "yolo", "--val", 0.34)
    assert list_files(tmp_path / "labels") == list_files(expected_directory / "labels")
    for name in list_files(expected_directory / "labels"):
        actual, expected = (
            np.array((path / "labels" / name).read_text().split(), float)
            for path in (tmp_path, expected_directory)
        )
        assert actual == pytest.approx(expected, abs=COORDINATE_TOLERANCE), name
    actual, expected = (
        yaml.safe_load((path / "data.yaml").read_text()) for path in (tmp_path, expected_directory)
    )
    for key in "names", "train", "val":
        assert actual[key] == expected[key]
