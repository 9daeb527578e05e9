import pytest
import torch

from photograft.models.tensor_ops import seed_rng


def test_seed_rng_depends_only_on_keys():
    def draw(*keys):
        with seed_rng(*keys) as rng:
            return rng.random(), torch.rand(1).item()

    before = torch.get_rng_state()
    assert draw(-1, 2) == draw(-1, 2)
    assert not set(draw(1, 2)) & set(draw(2, 1))
    assert torch.get_rng_state().equal(before)


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_seed_rng_seeds_and_restores_gpu_generators(monkeypatch, kind):
    generator = torch.Generator().manual_seed(5)
    if kind == "cuda":
        monkeypatch.setattr(torch.cuda, "default_generators", (generator,))
    else:
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
        monkeypatch.setattr(torch._C, "_has_mps", True)
        monkeypatch.setattr(torch.mps, "_default_mps_generator", generator)
    before, samples = generator.get_state(), []
    for key in 1, 1, 2:
        with seed_rng(key):
            samples.append(torch.rand(1, generator=generator).item())
    assert samples[0] == samples[1] != samples[2]
    assert generator.get_state().equal(before)
