"""Group-wise train/val splitting."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from photograft.generation.split import VAL, count_val_images, get_split, select_val_sources
from tests.generation.helpers import make_item, read_json, seeded, write_inputs, write_roboflow_inputs
from tests.helpers.scenes import save_image


@seeded
@given(st.floats(0, 0.99), st.integers(1, 200))
def test_get_split_numbers_images_per_split_and_meets_fraction(val, count):
    splits = [get_split(index, val) for index in range(count)]
    for name in {name for name, _ in splits}:
        ranks = [rank for split, rank in splits if split == name]
        assert ranks == list(range(len(ranks)))
    assert sum(split == VAL for split, _ in splits) == count_val_images(count, val)
    assert abs(count_val_images(count, val) - val * count) <= 0.5


@seeded
@given(st.lists(st.integers(1, 12), min_size=1, max_size=4), st.floats(0.01, 0.99), st.integers())
def test_select_val_sources_puts_each_group_in_both_splits(sizes, fraction, seed):
    groups = [{f"{group}.{index}" for index in range(size)} for group, size in enumerate(sizes)]
    val_sources = select_val_sources(groups, fraction, seed)
    assert all(group - val_sources and (len(group) == 1 or group & val_sources) for group in groups)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_val_shares_no_source_image_with_train(run, tmp_path, seed):
    options = write_inputs(tmp_path)
    shutil.copy(tmp_path / "items/disc/disc0.png", tmp_path / "items/disc/copy.png")
    for index in range(4):  # as `cut --boxes` names what it cut from the bases
        save_image(tmp_path / f"items/ring/b{index}-{index + 7}.png", make_item("ring", 40 + index))
    output_directory = tmp_path / "out"
    assert (
        run(
            "generate", *options, "-n", 30, "-o", output_directory, "--val", 0.4, "--seed", seed, "--size", 64
        ).status
        == 0
    )
    train, val = (read_json(output_directory, f"instances_{split}.json") for split in ("train", "val"))
    assert (len(train["images"]), len(val["images"]), len(read_json(output_directory)["images"])) == (
        18,
        12,
        30,
    )
    source_stems = []
    for split, coco in (("train", train), ("val", val)):
        assert {image["file_name"] for image in coco["images"]} == {
            f"{split}/{path.name}" for path in output_directory.glob(f"images/{split}/*")
        }
        assert {entry["category_id"] for entry in coco["annotations"]} == {1, 2, 3}
        names = [entry["base"] for entry in coco["images"]] + [entry["item"] for entry in coco["annotations"]]
        source_stems.append(
            {name.split("/")[-1][:-4].split("-")[0].replace("copy", "disc0") for name in names}
        )
    assert not source_stems[0] & source_stems[1]


@pytest.mark.parametrize("seed", range(3))
def test_roboflow_copies_share_split(run, tmp_path, seed):
    run(
        "generate",
        *write_roboflow_inputs(tmp_path),
        "-n",
        24,
        "-o",
        tmp_path / "out",
        "--val",
        0.5,
        "--seed",
        seed,
    )
    train, val = (
        {image["base"][:2] for image in read_json(tmp_path / "out", f"instances_{split}.json")["images"]}
        for split in ("train", "val")
    )
    assert len(train) == len(val) == 2 and not train & val
