import json

import pytest

from photograft import Composer, Cutter
from tests.helpers.scenes import RedCutter, draw_background, draw_boot, get_basket_dataset, write_scenes

pytestmark = pytest.mark.slow


@pytest.fixture
def train(run, tmp_path):
    (tmp_path / "tiny.toml").write_text("layer_size = 32\nbatch = 2")

    def train_tiny(*options, data=tmp_path / "data", out="model"):
        tiny = "--size", 32, "--config", tmp_path / "tiny.toml", "--device", "cpu"
        return run("train", "composer", data, "-o", tmp_path / out, *tiny, *options)

    return train_tiny


@pytest.mark.parametrize(
    ("parts", "counts", "masks", "mode"),
    [
        (("masks", "bases", "items"), "3 bases, 3 items", "label maps (3)", "is paired"),
        (("bases",), "3 bases, 0 items", "the difference from their bases (3)", "is paired"),
        (("masks",), "0 bases, 0 items", "label maps (3)", "is unpaired"),
    ],
)
def test_first_lines_summarize_dataset(train, tmp_path, parts, counts, masks, mode):
    write_scenes(tmp_path / "data", 3, parts)
    status, out, _ = train("--steps", 4)
    assert status == 0
    expected = (
        f"3 composites, {counts}",
        masks,
        mode,
        "whole scenes; the items stay upright, are never hidden",
    )
    for text, line in zip(expected, out.splitlines()[:4], strict=True):
        assert text in line


def test_unlabeled_images_and_cutter_suffice(train, tmp_path, monkeypatch):
    monkeypatch.setattr(Cutter, "load", lambda *_, **__: RedCutter())
    write_scenes(tmp_path / "data", 2, parts=())
    status, out, _ = train("--steps", 1, "--cutter", "red")
    assert status == 0
    assert "Masks come from the cutter (2)." in out
    statistics = json.loads((tmp_path / "model/config.json").read_text())["statistics"]
    assert statistics["typical_size"] == pytest.approx(24 / 96, rel=0.01)


def test_single_composite_gives_model_without_user_data(train, tmp_path):
    write_scenes(tmp_path / "data", 1, ["masks"])
    assert train("--steps", 4, "--category", "boot").status == 0
    files = [path for path in (tmp_path / "model").rglob("[!.]*") if path.is_file()]
    assert {path.suffix for path in files} == {".json", ".safetensors"}
    assert not any(tmp_path.name.encode() in path.read_bytes() for path in files)
    assert "format_version" in json.loads((tmp_path / "model/config.json").read_text())
    assert "<img" in (tmp_path / "model.report.html").read_text()
    composer = Composer.load(tmp_path / "model")
    assert composer.category == "boot"
    assert (composer.compose(draw_background(), draw_boot()).labels == 2).any()


@pytest.mark.parametrize("kind", ["scenes", "objects"])
def test_resumed_run_is_bit_identical(train, tmp_path, tmp_path_factory, kind):
    write_scenes(tmp_path / "data", 3, ["masks"], shadow=True)
    data = (
        tmp_path / "data"
        if kind == "scenes"
        else get_basket_dataset(tmp_path_factory, unpaired=True) / "train"
    )
    assert train("--steps", 14, data=data, out="uninterrupted").status == 0
    train("--steps", 5, data=data)
    assert "Resuming after 5 steps" in train("--steps", 14, data=data).out
    assert (
        len({(tmp_path / out / "model.safetensors").read_bytes() for out in ("uninterrupted", "model")}) == 1
    )
    assert "No budget is left" in train("--steps", 14, data=data).out


def test_broken_image_is_skipped_and_changes_require_overwrite(train, tmp_path):
    write_scenes(tmp_path / "data", 2)
    (tmp_path / "data/composites/01.png").write_bytes(b"not an image")
    status, _, err = train("--steps", 1)
    assert status == 1
    assert "01.png" in err
    assert Composer.load(tmp_path / "model").category is None
    (tmp_path / "data/composites/01.png").unlink()
    status, _, err = train("--steps", 2)
    assert status == 2
    assert "--overwrite" in err
    assert train("--steps", 1, "--overwrite").status == 0


@pytest.mark.parametrize(
    ("parts", "data", "options", "status", "reason"),
    [
        ((), "data/train", (), 1, "--cutter"),
        (["masks"], "data", (), 1, "holds splits"),
        (["masks"], "data/train/masks", (), 1, "no composites/"),
        (["masks"], "data/train", ("--time", "5m"), 2, "not both"),
        (["masks"], "data/train", ("--preset", "huge"), 2, "default"),
        (["masks"], "data/train", ("--size", 3), 2, "size"),
    ],
)
def test_rejected_command_leaves_no_model(train, tmp_path, parts, data, options, status, reason):
    write_scenes(tmp_path / "data/train", 1, parts)
    result = train("--steps", 1, *options, data=tmp_path / data)
    assert result.status == status
    assert reason in result.err
    assert not (tmp_path / "model/config.json").exists()
