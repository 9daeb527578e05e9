"""The datasets that `render_dataset` writes."""

import json

import numpy as np
import pytest
import trimesh
from PIL import Image

from photograft.errors import DataError, UsageError
from photograft.image.masks import BACKGROUND_LABEL, BASE_LABEL, ITEM_LABEL
from photograft.render import dataset, render_dataset

TASKS = ["bottle-basket", "chair-table"]
STEMS = [f"{index:05d}" for index in range(18)]


def read_pixels(path):
    return np.asarray(Image.open(path)).astype(int)


def list_stems(directory):
    return sorted(path.stem for path in directory.iterdir())


def read_png_files(directory):
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*.png")}


def read_normalized_crop(path):
    """Return the object's bounding box, premultiplied and resized to (8, 8, 4)."""
    image = Image.open(path)
    image = image.crop(image.getchannel("A").point(lambda alpha: alpha > 60).getbbox())
    return np.asarray(image.convert("RGBa").resize((8, 8), Image.Resampling.BILINEAR)).astype(int)


def iter_examples(directory):
    for stem in STEMS:
        names = f"composites/{stem}", f"masks/{stem}", f"layers/{stem}.base", f"layers/{stem}.item"
        yield [read_pixels(directory / f"{name}.png") for name in names]


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    directories = {task: tmp_path_factory.mktemp(task) for task in TASKS}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dataset, "MAX_TRAIN_ITEMS_WITH_VIEWS", 3)
        patch.setattr(dataset, "MAX_BASES_WITH_VIEWS", {"train": 1, "test": 1})
        for task, directory in directories.items():
            render_dataset(task, directory, len(STEMS), size=64)
    return directories


@pytest.fixture
def meshes(tmp_path):
    """Three meshes per category: pure red, green and blue."""
    shapes = {
        "baskets": trimesh.creation.revolve(
            [(0, 0), (1, 0), (1, 1), (0.9, 1), (0.9, 0.1), (0, 0.1)], sections=12
        ),
        "bottles": trimesh.creation.cylinder(0.15, 1, sections=8),
    }
    for kind, shape in shapes.items():
        (tmp_path / "meshes" / kind).mkdir(parents=True)
        shape.apply_transform(trimesh.transformations.rotation_matrix(-np.pi / 2, (1, 0, 0)))
        for channel in range(3):
            shape.visual.vertex_colors = np.eye(3, dtype=np.uint8)[channel] * 255
            shape.export(tmp_path / "meshes" / kind / f"{channel}.ply")
    return tmp_path / "meshes"


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_render_dataset_writes_documented_layout(datasets, task):
    for name, count in [("train", 18), ("test", 8)]:
        directory = datasets[task] / name
        assert all(
            list_stems(directory / role) == STEMS[:count]
            for role in ("composites", "masks", "bases", "items")
        )
        assert len(list_stems(directory / "layers")) == 2 * count
        assert (
            (directory / "views").exists()
            == (directory / "azimuths.json").exists()
            == (task == "chair-table")
        )


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_labels_and_layers_agree_with_the_composite(datasets, task):
    for composite, labels, base, item in iter_examples(datasets[task] / "train"):
        assert np.array_equal(labels != BACKGROUND_LABEL, composite[..., 3] >= 128)
        assert (composite[..., 3] >= np.maximum(base[..., 3], item[..., 3])).all()
        for label, layer in [(BASE_LABEL, base), (ITEM_LABEL, item)]:
            assert layer[labels == label, 3].min() > 0
            assert np.median(np.abs(composite - layer)[labels == label]) == 0


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_occlusion_order_is_balanced(datasets, task):
    overlap_labels = [
        labels[(base[..., 3] >= 128) & (item[..., 3] >= 128)]
        for _, labels, base, item in iter_examples(datasets[task] / "train")
    ]
    assert 0.3 <= (np.concatenate(overlap_labels) == ITEM_LABEL).mean() <= 0.7


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_reference_images_are_centered_and_fill_the_frame(datasets, task):
    for path in [*datasets[task].glob("*/bases/*.png"), *datasets[task].glob("*/items/*.png")]:
        left, top, right, bottom = Image.open(path).getbbox()
        assert 55 <= max(right - left, bottom - top) <= 59
        assert abs(left + right - 64) <= 2
        assert abs(top + bottom - 64) <= 2


@pytest.mark.slow
@pytest.mark.parametrize(("task", "role"), [(TASKS[0], "base"), (TASKS[0], "item"), (TASKS[1], "base")])
def test_reference_image_matches_its_layer_up_to_scale_and_translation(datasets, task, role):
    directory = datasets[task] / "train"
    references = np.array([read_normalized_crop(directory / f"{role}s/{stem}.png") for stem in STEMS])
    for index, stem in enumerate(STEMS):
        differences = np.abs(references - read_normalized_crop(directory / f"layers/{stem}.{role}.png")).mean(
            (1, 2, 3)
        )
        assert differences.argmin() == index


@pytest.mark.slow
def test_azimuths_point_to_the_matching_views(datasets):
    directory = datasets["chair-table"] / "test"
    for stem, entry in json.loads((directory / "azimuths.json").read_text()).items():
        views = directory / "views/items" / entry["object"]
        assert list_stems(views) == [f"{azimuth:03d}" for azimuth in range(0, 360, 10)]
        for name, azimuth in [(f"items/{stem}", entry["item"]), (f"layers/{stem}.item", entry["base"])]:
            matching_error, rotated_error = (
                np.abs(
                    read_normalized_crop(directory / f"{name}.png")
                    - read_normalized_crop(views / f"{angle % 360:03d}.png")
                ).mean()
                for angle in (azimuth, azimuth + 90)
            )
            assert matching_error < rotated_error / 2
    train = json.loads((datasets["chair-table"] / "train/azimuths.json").read_text())
    referenced_names = [entry["object"] for entry in train.values() if entry["object"]]
    assert referenced_names == list_stems(datasets["chair-table"] / "train/views/items")


@pytest.mark.slow
def test_turntable_views_share_scale_and_center(datasets):
    for views in datasets["chair-table"].glob("*/views/*/*"):
        boxes = np.array([Image.open(views / f"{angle:03d}.png").getbbox() for angle in range(0, 360, 30)])
        assert 0 < boxes.min() < boxes.max() < 64
        # A rotation by 180 degrees mirrors the horizontal extent about the center.
        assert np.abs(boxes[:6, 0] + boxes[6:, 2] - 64).max() <= 2
        if views.parent.name == "items":  # the backrest's top projects lower when it is nearer
            assert boxes[6, 1] > boxes[0, 1] + 4


@pytest.mark.slow
def test_procedural_train_and_test_meshes_are_disjoint(datasets):
    train, test = (
        {path.read_bytes() for path in datasets["chair-table"].glob(f"{name}/views/*/*/000.png")}
        for name in ("train", "test")
    )
    assert len(train) == 4
    assert not train & test


@pytest.mark.slow
def test_an_example_depends_on_the_seed_but_not_on_the_count(datasets, tmp_path):
    progress = []
    render_dataset(TASKS[0], tmp_path / "a", 2, size=64, on_progress=lambda *step: progress.append(step))
    render_dataset(TASKS[0], tmp_path / "b", 2, size=64, seed=-1)
    assert read_png_files(tmp_path / "a").items() <= read_png_files(datasets[TASKS[0]]).items()
    assert not read_png_files(tmp_path / "a").items() & read_png_files(tmp_path / "b").items()
    assert progress == [(6, 24), (12, 24), (18, 24), (24, 24)]


@pytest.mark.slow
def test_unpaired_training_data_has_no_pairs(tmp_path):
    render_dataset("chair-table", tmp_path, 1, size=16, unpaired=True)
    assert not (tmp_path / "train/layers").exists()
    assert [list_stems(tmp_path / "train" / role) for role in ("composites", "bases", "items")] == [
        ["00000"],
        ["base-00000"],
        ["item-00000"],
    ]
    entry = json.loads((tmp_path / "train/azimuths.json").read_text())["item-00000"]
    assert (tmp_path / f"train/views/items/{entry['object']}/{entry['item']:03d}.png").exists()
    assert (tmp_path / "test/layers/00000.item.png").exists()


@pytest.mark.parametrize(("unpaired", "expected"), [(False, [{1, 2}, {1, 2}, {0}]), (True, [{1}, {2}, {0}])])
def test_each_mesh_file_belongs_to_a_single_partition(meshes, tmp_path, unpaired, expected):
    render_dataset("bottle-basket", tmp_path / "data", 4, meshes=meshes, size=16, unpaired=unpaired)
    dominant_channels = [
        {int(read_pixels(path)[..., :3].sum((0, 1)).argmax()) for path in (tmp_path / "data").glob(pattern)}
        for pattern in ("train/composites/*", "train/[bi]*/*", "test/[bci]*/*")
    ]
    assert dominant_channels == expected


def test_too_few_meshes_raise_before_any_output(meshes, tmp_path):
    with pytest.raises(DataError, match=r"0 of the 2 .*tables"):
        render_dataset("chair-table", tmp_path / "data", meshes=meshes)
    (meshes / "bottles/0.ply").unlink()
    with pytest.raises(DataError, match=r"2 of the 3 .*bottles"):
        render_dataset("bottle-basket", tmp_path / "data", meshes=meshes, unpaired=True)
    assert not (tmp_path / "data").exists()


@pytest.mark.parametrize("invalid_arguments", [{"task": "cup-saucer"}, {"count": 0}, {"size": 4}])
def test_invalid_arguments_raise_usage_error(tmp_path, invalid_arguments):
    with pytest.raises(UsageError):
        render_dataset(**{"task": TASKS[0], "out": tmp_path, **invalid_arguments})


def test_changed_settings_require_overwrite_which_removes_only_rendered_files(tmp_path):
    for _ in range(2):
        render_dataset(TASKS[0], tmp_path, 2, size=16)
    (tmp_path / "train/items/user.png").write_bytes(b"user")
    before = read_png_files(tmp_path)
    with pytest.raises(UsageError, match="other settings"):
        render_dataset(TASKS[0], tmp_path, 1, size=16, unpaired=True)
    assert read_png_files(tmp_path) == before
    render_dataset(TASKS[0], tmp_path, 1, size=16, unpaired=True, overwrite=True)
    assert list_stems(tmp_path / "train/items") == ["item-00000", "user"]
    assert not (tmp_path / "train/layers").exists()


def test_user_file_is_not_overwritten(tmp_path):
    (tmp_path / "train/masks").mkdir(parents=True)
    (tmp_path / "train/masks/00000.png").write_bytes(b"user")
    with pytest.raises(UsageError, match="not written by"):
        render_dataset(TASKS[0], tmp_path, 1, size=16)
    assert read_png_files(tmp_path) == {"train/masks/00000.png": b"user"}
