import pytest

from tests.helpers.scenes import load_image

SMALL_OPTIONS = "-n", 2, "--size", 32


def list_stems(directory):
    return {path.stem for path in directory.glob("[!.]*")}


@pytest.mark.parametrize("unpaired", [False, True])
@pytest.mark.slow
def test_render_writes_training_layout(run, tmp_path, unpaired):
    assert (
        run("render", "bottle-basket", "-o", tmp_path, *SMALL_OPTIONS, *["--unpaired"] * unpaired).status == 0
    )
    train = tmp_path / "train"
    assert len(list_stems(train / "composites")) == 2
    assert list_stems(train / "masks") == list_stems(train / "composites")
    assert list_stems(train / "bases").isdisjoint(list_stems(train / "composites")) == unpaired
    assert (train / "layers").exists() != unpaired
    assert {load_image(path).shape for path in tmp_path.glob("*/masks/*.png")} == {(32, 32)}


@pytest.mark.slow
def test_changed_seed_requires_overwrite(run, tmp_path):
    command = "render", "bottle-basket", "-o", tmp_path, *SMALL_OPTIONS
    run(*command)
    first = min(tmp_path.glob("train/masks/*.png"))
    before = first.read_bytes()
    assert (run(*command, "--seed", 1).status, first.read_bytes()) == (2, before)
    assert run(*command, "--seed", 1, "--overwrite").status == 0
    assert first.read_bytes() != before


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["cat-hat"], "bottle-basket or chair-table"),
        (["chair-table", "-n", 0], "between 1 and 100000, got 0"),
    ],
)
def test_usage_error_writes_nothing(run, tmp_path, arguments, reason):
    status, _, err = run("render", *arguments, "-o", tmp_path)
    assert status == 2
    assert reason in err
    assert not any(tmp_path.iterdir())
