"""Input discovery, and the assignment of categories and composers to items."""

import pytest
import yaml

from tests.generation.helpers import (
    ROBOFLOW_CATEGORIES,
    copy_marker_model,
    make_item,
    read_json,
    write_coco,
    write_inputs,
)
from tests.helpers.scenes import save_image


def test_outputs_inside_input_directory_are_excluded(run, command, tmp_path):
    for _ in range(2):
        status, stdout, _ = run(*command, "-n", 2, "-o", tmp_path / "bases/made")
        assert status == 0 and "Bases: 4." in stdout


def test_unused_parent_category_is_no_class(run, tmp_path):
    path = write_coco(tmp_path / "coco.json", ROBOFLOW_CATEGORIES, [{"category_id": 1}])
    options = [*write_inputs(tmp_path, base_count=1), "--annotations", path, "-n", 1]
    run("generate", *options, "-o", tmp_path / "coco")
    assert read_json(tmp_path / "coco")["categories"][0] == {
        "id": 1,
        "name": "car",
        "supercategory": "things",
    }
    run("generate", *options, "-o", tmp_path / "yolo", "--format", "yolo")
    assert yaml.safe_load((tmp_path / "yolo/data.yaml").read_text())["names"] == [
        "car",
        "disc",
        "pair",
        "ring",
    ]
    assert (tmp_path / "yolo/labels/000000.txt").read_text().startswith("0 ")


def test_item_categories_come_from_instances_json(run, tmp_path):
    options = write_inputs(tmp_path, items_per_category=0)
    expected = {"b0-7.png": "car", "images/b0-8.png": "cone", "other-7.png": "items"}
    for name in expected:
        save_image(tmp_path / "items" / name, make_item("disc"))
    categories = [*ROBOFLOW_CATEGORIES, {"id": 2, "name": "cone"}]
    write_coco(tmp_path / "items/instances.json", categories, [{"category_id": 1}, {"category_id": 2}])
    run("generate", *options, "-n", 6, "-o", tmp_path / "out")
    coco = read_json(tmp_path / "out")
    names = {category["id"]: category["name"] for category in coco["categories"]}
    assert {entry["item"]: names[entry["category_id"]] for entry in coco["annotations"]} == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("categories", "cause"), [(["boot", "boot"], "both place"), (["boot", None], "no category")]
)
def test_conflicting_models_are_rejected(run, marker_inputs, tmp_path, tmp_path_factory, categories, cause):
    first, second = (
        copy_marker_model(name, tmp_path_factory, tmp_path / str(index))
        for index, name in enumerate(categories)
    )
    status, _, error = run("generate", *marker_inputs, "-n", 1, "--model", first, "--model", second)
    assert status == 2 and cause in error
