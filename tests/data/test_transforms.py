import torch

from photograft.data.transforms import apply_color_jitter
from photograft.models.tensor_ops import seed_rng


def test_color_jitter_varies_each_image_within_range():
    rgb = torch.tensor([0.9, 0.5, 0.1]).view(1, 3, 1, 1).repeat(50, 1, 2, 2)
    with seed_rng(0):
        jittered, unchanged = apply_color_jitter(rgb), apply_color_jitter(rgb, strength=0)
    torch.testing.assert_close(unchanged, rgb)
    torch.testing.assert_close(jittered.mean(0), rgb[0], atol=0.08, rtol=0)
    assert 0 <= jittered.min() < jittered.max() <= 1
    assert jittered[:, 1, 0, 0].std() > 0.02
