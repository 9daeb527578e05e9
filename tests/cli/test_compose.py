import numpy as np
import pytest
import torch

from photograft import Composer, Cutter
from photograft.inference.composer_model import ComposerModel
from tests.helpers.scenes import (
    RedCutter,
    compute_box,
    draw_background,
    draw_block,
    draw_boot,
    draw_marker_scene,
    get_furniture_dataset,
    get_furniture_model,
    get_marker_model,
    load_image,
    save_image,
)

AT = "--at", "10,20,34,36"


@pytest.fixture(autouse=True)
def write_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_image(tmp_path / "bases/a.png", draw_marker_scene(99, marker_centers=[(20, 18), (74, 44)]))
    save_image(tmp_path / "bases/sub/b é.JPG", draw_background(size=(50, 70)))
    save_image(tmp_path / "items/a.png", draw_boot())
    save_image(tmp_path / "items/sub/b é.png", draw_block(color=(0, 0, 255), margin=3))


def list_names(directory):
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*.png"))


def test_single_pair_is_written_to_file(run, tmp_path):
    assert run("compose", "bases/a.png", "items/a.png", "-o", "c.png", "--masks", "masks", *AT).status == 0
    expected = Composer().compose("bases/a.png", draw_boot(), (10, 20, 34, 36))
    assert (load_image("c.png") == expected.pixels).all()
    assert (load_image("masks/a.png") == expected.labels).all()


def test_keep_shape_preserves_aspect_ratio(run):
    run(
        "compose", "bases/a.png", "items/a.png", "-o", "out", "--masks", "m", "--at=0,0,48,64", "--keep-shape"
    )
    assert compute_box(load_image("m/a.png") == 2) == (0, 16, 48, 48)


@pytest.mark.parametrize(
    ("base", "item", "shape", "color"),
    [
        ("bases", "items", (70, 50, 3), (0, 0, 255)),
        ("bases", "items/a.png", (70, 50, 3), (220, 30, 40)),
        ("bases/a.png", "items", (64, 96, 3), (0, 0, 255)),
    ],
)
def test_directories_are_paired_and_mirrored(run, tmp_path, base, item, shape, color):
    status, out, _ = run("compose", base, item, "-o", "out", "--masks", "masks", *AT)
    assert (status, out) == (0, "Wrote 2 composites to out.\n")
    assert list_names(tmp_path / "out") == list_names(tmp_path / "masks") == ["a.png", "sub/b é.png"]
    assert load_image("out/sub/b é.png").shape == shape
    assert tuple(load_image("out/sub/b é.png")[28, 14]) == color


def test_cutter_option_cuts_item_without_alpha(run, tmp_path, monkeypatch):
    monkeypatch.setattr(Cutter, "load", lambda *_, **__: RedCutter())
    photo = draw_marker_scene(marker_centers=[(70, 30)])
    photo[4:20, 4:28] = 200, 0, 0
    save_image(tmp_path / "photo.png", photo)
    assert run("compose", "bases/a.png", "photo.png", "-o", "c.png", "--cutter", "red", *AT).status == 0
    assert (load_image("c.png")[20:36, 10:34] == (200, 0, 0)).all()


def test_previous_outputs_are_not_inputs(run, tmp_path):
    for _ in range(2):
        assert run("compose", "bases", "items/a.png", "-o", "bases/out", *AT).status == 0
    assert list_names(tmp_path / "bases/out") == ["a.png", "sub/b é.png"]


def test_invalid_and_unpaired_files_are_skipped(run, tmp_path):
    save_image(tmp_path / "bases/lonely.png", draw_background())
    save_image(tmp_path / "bases/clear.png", draw_background())
    save_image(tmp_path / "items/clear.png", 0 * draw_boot())
    (tmp_path / "bases/sub/b é.JPG").write_bytes(b"")
    status, _, err = run("compose", "bases", "items", "-o", "out", *AT)
    assert (status, list_names(tmp_path / "out")) == (1, ["a.png"])
    assert all(name in err for name in ("lonely.png", "clear.png", "b é.JPG"))


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("bases items -o out", "--model, --at or both"),
        ("bases items -o out --at 1,2,3", "not a box"),
        ("bases items -o out --at left", "not a box"),
        ("bases items -o out --at 9,9,1,1", "not a box"),
        ("bases items -o out --at 1,1,9,9 --heatmap", "--model"),
        ("bases items -o out --at 1,1,9,9 --variants 2", "not both"),
        ("bases items -o out.png --at 1,1,9,9", "give a directory"),
        ("bases items/sub -o out --at 1,1,9,9", "same name"),
        ("missing items -o out --at 1,1,9,9", "does not exist"),
        ("bases/a.png items/a.png -o bases/a.png --at 1,1,9,9 --overwrite", "a.png"),
        ("bases items -o items --at 1,1,9,9 --overwrite", "a.png"),
        ("bases items -o out --masks out --at 1,1,9,9", "a.png"),
    ],
)
def test_usage_error_changes_no_file(run, tmp_path, arguments, reason):
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.png")}
    status, _, err = run("compose", *arguments.split())
    assert status == 2
    assert reason in err
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.png")} == before


def test_duplicate_item_stems_are_rejected(run, tmp_path):
    save_image(tmp_path / "items/a.tiff", draw_boot())
    assert run("compose", "bases", "items", "-o", "out", *AT).status == 2


def test_foreign_output_file_requires_overwrite(run, tmp_path):
    save_image(tmp_path / "out/a.png", draw_boot())
    assert run("compose", "bases", "items", "-o", "out", *AT).status == 2
    assert (load_image("out/a.png") == draw_boot()).all()
    assert run("compose", "bases", "items", "-o", "out", *AT, "--overwrite").status == 0


def test_missing_model_gives_one_line_error(run):
    status, _, err = run("compose", "bases", "items", "-o", "out", "--model", "nowhere")
    assert status != 0
    assert "nowhere" in err
    assert err.count("\n") == 1


@pytest.mark.parametrize(("option", "color"), [((), 255), (("--background", "black"), 0)])
def test_jpeg_output_is_flattened(run, tmp_path, option, color):
    save_image(tmp_path / "object.png", draw_block(margin=40))
    assert run("compose", "object.png", "items/a.png", "-o", "c.jpg", *AT, *option).status == 0
    assert load_image("c.jpg")[-1, -1].mean() == pytest.approx(color, abs=2)


@pytest.mark.slow
def test_variants_and_heatmap_are_written(run, tmp_path, tmp_path_factory):
    options = "--model", get_marker_model(tmp_path_factory), "--variants", 2, "--heatmap", "--masks", "masks"
    assert run("compose", "bases/a.png", "items/a.png", "-o", "out", *options).status == 0
    assert list_names(tmp_path / "out") == ["a-1.png", "a-2.png", "a.heatmap.png"]
    first, second = (load_image(f"masks/a-{number}.png") == 2 for number in (1, 2))
    assert (first.any(), second.any(), (first & second).any()) == (True, True, False)


@pytest.mark.slow
def test_relight_and_shadow_can_be_disabled(run, tmp_path, tmp_path_factory):
    model = ComposerModel.load(get_marker_model(tmp_path_factory))
    with torch.no_grad():
        model.networks.appearance.lighting.layers[-1].bias[0] = -1
    model.save(tmp_path / "model")
    call = "compose", "bases/a.png", "items/a.png", "--model", "model", "--masks", "masks", *AT
    for name, options in {"both": [], "lit": ["--no-shadow"], "shaded": ["--no-relight"]}.items():
        assert run(*call, "-o", f"{name}.png", *options).status == 0
    labels = load_image("masks/a.png")
    assert set(labels[(load_image("both.png") != load_image("lit.png")).any(2)]) == {1}
    assert set(labels[(load_image("both.png") != load_image("shaded.png")).any(2)]) == {2}


@pytest.mark.slow
def test_low_score_is_reported_without_error(run, tmp_path, tmp_path_factory):
    save_image(tmp_path / "sky.png", np.full((64, 96, 3), (120, 170, 240), np.uint8))
    status, out, _ = run(
        "compose", "sky.png", "items/a.png", "-o", "out", "--model", get_marker_model(tmp_path_factory)
    )
    assert (status, list_names(tmp_path / "out")) == (0, ["sky.png"])
    assert "fits nowhere well" in out


@pytest.mark.slow
def test_refine_output_and_no_turn_reach_composer(run, tmp_path_factory):
    model, data = get_furniture_model(tmp_path_factory), get_furniture_dataset(tmp_path_factory) / "test"
    pair = data / "bases/00000.png", data / "items/00000.png"
    status = run(
        "compose", *pair, "--model", model, "-o", "c.png", "--refine", "--output=masked", "--no-turn"
    ).status
    expected = Composer.load(model).compose(*pair, refine=True, output="masked", turn=False).pixels
    assert status == 0 and np.abs(load_image("c.png").astype(int) - expected)[..., 3].mean() < 0.1
    assert run("compose", *pair, "-o", "d.png", "--refine", *AT).status == 2


@pytest.mark.slow
def test_decompose_writes_three_files_for_each_composite(run, tmp_path, tmp_path_factory):
    model = "--model", get_marker_model(tmp_path_factory)
    assert run("decompose", "bases/a.png", "-o", "one", *model).status == 0
    assert list_names(tmp_path / "one") == ["base.png", "item.png", "labels.png"]
    assert [load_image(path).shape for path in sorted((tmp_path / "one").glob("*.png"))] == [
        (64, 96, 4),
        (64, 96, 4),
        (64, 96),
    ]
    assert run("decompose", "bases", "-o", "all", *model).status == 0
    assert list_names(tmp_path / "all")[2:4] == ["a/labels.png", "sub/b é/base.png"]
    assert run("decompose", "one/base.png", "-o", "one", *model).status == 2
