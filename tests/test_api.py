import inspect
import re
from annotationlib import Format
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import photograft
from tests.helpers.images import draw_ball_image


def test_public_names_are_exported():
    assert {"Composer", "Cutter", "Cutout", "GeneratedDataset", "generate_dataset"} <= set(photograft.__all__)
    assert [getattr(photograft, name).__name__ for name in photograft.__all__] == photograft.__all__
    assert not hasattr(photograft, "Painter")


@pytest.mark.slow
@pytest.mark.parametrize("network", ["teacher", "student"])
def test_load_and_cut_print_nothing_and_preserve_torch_state(ball_cutter, capfd, network):
    rng_state = torch.get_rng_state()
    cutout = photograft.Cutter.load(str(ball_cutter.directory), network=network).cut(draw_ball_image(0)[0])
    assert (cutout.image.mode, cutout.image.size) == ("RGBA", (160, 120))
    assert torch.get_rng_state().equal(rng_state) and torch.is_grad_enabled()
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_cutter_is_thread_safe(ball_cutter):
    images, cutter = (
        [draw_ball_image(seed)[0] for seed in range(3)],
        photograft.Cutter.load(ball_cutter.directory),
    )
    with ThreadPoolExecutor(3) as pool:
        for image, cutout in zip(images, list(pool.map(cutter.cut, images)), strict=True):
            assert np.array_equal(cutout.pixels, cutter.cut(image).pixels)


@pytest.mark.parametrize("image", ["missing.jpg", 42, np.zeros((0, 5, 3), np.uint8), np.zeros((4, 4, 7))])
def test_invalid_input_raises_photograft_error(image):
    with pytest.raises(photograft.PhotograftError):
        photograft.Cutter().cut(image)


def test_returned_types_are_exported():
    methods = [
        method
        for name in photograft.__all__
        for method_name, method in inspect.getmembers(getattr(photograft, name), inspect.isroutine)
        if not method_name.startswith("_") and getattr(method, "__module__", "").startswith("photograft")
    ]
    annotations = (inspect.get_annotations(method, format=Format.STRING)["return"] for method in methods)
    type_names = set(re.findall(r"\b[A-Z]\w+", " ".join(annotations)))
    assert "CutSession" in type_names
    assert type_names - {"None", "Iterator", "Image"} <= set(photograft.__all__)
