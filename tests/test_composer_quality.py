"""The quality at which a composer cuts each kind of input."""

import pytest

from photograft import Composer, Cutter
from tests.helpers.scenes import RedCutter, draw_ball, get_basket_model


@pytest.mark.slow
def test_items_are_cut_at_best_and_object_bases_at_fast_quality(tmp_path_factory, monkeypatch):
    composer, qualities = Composer.load(get_basket_model(tmp_path_factory)), []
    monkeypatch.setattr(
        Cutter, "cut", lambda cutter, image: qualities.append(cutter._quality) or RedCutter.cut(cutter, image)
    )
    composer.cut_item(draw_ball()[0])
    composer.read_base(draw_ball()[0])
    assert qualities == ["best", "fast"]


def test_training_data_is_cut_at_fast_quality(tmp_path, monkeypatch):
    qualities = []

    def record_qualities(_data, _category, cutter, default_cutter, _options):
        qualities.extend([cutter._quality, default_cutter._quality])

    monkeypatch.setattr("photograft.training.composer.train_composer", record_qualities)
    Composer.train(tmp_path, cutter=Cutter(quality="best"))
    assert qualities == ["fast", "fast"]
