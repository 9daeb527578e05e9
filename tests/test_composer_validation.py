"""Arguments that composing rejects, and serialized access to the device."""

from contextlib import contextmanager

import pytest

from photograft import Composer
from photograft.batch.compose import ComposeJob
from photograft.device import Device
from photograft.errors import UsageError
from photograft.inference.composer_model import ComposerModel
from photograft.progress import Progress
from photograft.render import render_dataset
from photograft.structures import Cutout, Decomposed
from tests.helpers.scenes import draw_background, draw_block, draw_boot, get_marker_model, save_image


@pytest.mark.parametrize("at", [(500, 500, 540, 540), (-40, 0, 0, 30), (0, -30, 30, 0)])
def test_compose_rejects_box_outside_scene(at):
    with pytest.raises(UsageError, match=r"at=.* base of \d+ x \d+ pixels"):
        Composer().compose(draw_background(), draw_boot(), at)


def test_compose_rejects_box_with_only_transparent_pixels_inside():
    item = draw_block(40, 40, margin=0)
    item[10:, 10:] = 0
    with pytest.raises(UsageError, match="no pixel"):
        Composer().compose(draw_background(), item, (-20, -20, 20, 20))


@pytest.mark.parametrize(
    ("base", "at"), [(draw_background(), (-20, 0, 20, 30)), (draw_boot(), (100, 0, 140, 30))]
)
def test_compose_accepts_partial_overlap_and_box_beside_object(base, at):
    assert (Composer().compose(base, draw_boot(), at).labels == 2).any()


def test_directory_run_skips_base_that_box_misses(tmp_path):
    save_image(tmp_path / "bases/large.png", draw_background())
    save_image(tmp_path / "bases/small.png", draw_background()[:16, :16])
    save_image(tmp_path / "item.png", draw_boot())
    progress, messages = Progress(), []
    progress.skip = messages.append
    paths = (tmp_path / name for name in ("bases", "item.png", "output"))
    ComposeJob(*paths, None, (30, 30, 50, 50), 1, False, None).run(Composer(), False, progress, True)
    assert [path.name for path in (tmp_path / "output").glob("*.png")] == ["large.png"]
    assert len(messages) == 1 and "small.png: at=30,30,50,50 is outside" in messages[0]


def test_results_have_no_color_under_zero_alpha():
    image = draw_boot(margin=6)
    image[image[..., 3] == 0, :3] = 200
    session = Composer().pair(image, image)
    parts = Decomposed(image, image, image[..., 3])
    composite, cutout = session.compose((0, 0, 12, 8)), Composer().cut_item(image)
    for pixels in (session.item.pixels, composite.pixels, cutout.pixels, parts.base, parts.item):
        is_transparent = pixels[..., 3] == 0
        assert is_transparent.any() and not pixels[is_transparent].any()


def test_counts_are_limited(tmp_path):
    session = Composer().pair(draw_background(), draw_boot())
    with pytest.raises(UsageError, match="count must be between 1 and 100, got 101"):
        session.placements(101)
    with pytest.raises(UsageError, match="count must be between 1 and 10000, got 10001"):
        session.sample(10_001)
    with pytest.raises(UsageError, match="`variants` must be between 1 and 100, got 1000000000"):
        ComposeJob(tmp_path, tmp_path, tmp_path, None, None, 10**9, False, None)
    with pytest.raises(UsageError, match="`count` must be between 1 and 100000, got 100001"):
        render_dataset("chair-table", tmp_path, 100_001)


@pytest.mark.slow
def test_model_is_called_only_under_device_lock(tmp_path_factory, tmp_path, monkeypatch):
    model_directory, held_locks, calls = get_marker_model(tmp_path_factory), [], {}

    @contextmanager
    def record_lock(device):
        held_locks.append(device)
        yield
        held_locks.pop()

    def record_calls(name):
        method = getattr(ComposerModel, name)

        def call_method(*arguments):
            calls[name] = calls.get(name, True) and bool(held_locks)
            return method(*arguments)

        monkeypatch.setattr(ComposerModel, name, call_method)

    monkeypatch.setattr(Device, "serialize_access", record_lock)
    names = (
        "prepare_inference",
        "rotate_item",
        "predict_placements",
        "predict_compositing",
        "decompose",
        "save",
    )
    for name in names:
        record_calls(name)
    composer = Composer.load(model_directory, device="cpu")
    composer.decompose(composer.compose(draw_background(), Cutout(draw_boot(), 1)).pixels)
    composer.save(tmp_path / "model")
    assert calls == dict.fromkeys(names, True)
