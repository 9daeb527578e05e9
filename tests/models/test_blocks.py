import pytest
import torch
from torch import nn

from photograft.device import Device
from photograft.models.backbones import ResNet
from photograft.models.blocks import (
    ResNetGenerator,
    UNetDecoder,
    UNetEncoder,
    apply_half_dropout,
    prepare_for_inference,
    to_premultiplied_rgba,
)
from photograft.models.discriminators import PatchDiscriminator
from photograft.models.tensor_ops import seed_rng


def list_batch_norms(network):
    return [module for module in network.modules() if isinstance(module, nn.BatchNorm2d)]


@torch.no_grad()
def test_batch_norm_fusion_preserves_output_and_original():
    with seed_rng(0):
        network = nn.Sequential(ResNet(2), UNetDecoder((64, 64, 128), (8, 8), out_channels=1))
        for norm in list_batch_norms(network):
            for values in norm.weight, norm.bias, norm.running_mean, norm.running_var:
                values.uniform_(0.5, 1.5)
        rgb = torch.rand(2, 3, 32, 48)
    fused = prepare_for_inference(network, Device(torch.device("cpu"), torch.float32))
    assert list_batch_norms(network) and network.training and not list_batch_norms(fused)
    torch.testing.assert_close(fused(rgb), network.eval()(rgb), rtol=1e-3, atol=1e-3)


def test_unet_restores_input_resolution():
    levels = UNetEncoder(3, (4, 6, 8))(torch.zeros(2, 3, 20, 36))
    assert [level.shape[1:] for level in levels] == [(4, 10, 18), (6, 5, 9), (8, 3, 5)]
    assert UNetDecoder((4, 6, 8), (5, 7), out_channels=3)(levels).shape == (2, 3, 20, 36)


def test_parameter_counts_match_paper():
    with torch.device("meta"):
        networks = ResNetGenerator(6, 3), PatchDiscriminator(9)
    millions = [sum(parameter.numel() for parameter in network.parameters()) / 1e6 for network in networks]
    assert millions == pytest.approx([7.85, 2.77], abs=0.02)


def test_generator_dropout_is_active_only_in_training():
    torch.manual_seed(0)
    network, image = ResNetGenerator(3, 4, width=2), torch.rand(2, 3, 16, 16)
    assert not torch.equal(network(image)[0], network(image)[0])
    assert torch.equal(network.eval()(image)[0], network(image)[0])
    dropped = apply_half_dropout(torch.ones(3, 5, 41, 41))
    assert dropped.unique().tolist() == [0, 2]
    assert dropped.mean((0, 2, 3)).tolist() == pytest.approx([1] * 5, abs=0.05)


def test_to_premultiplied_rgba_multiplies_by_alpha():
    assert to_premultiplied_rgba(
        torch.tensor([0, 99, -99, 0.0]).view(1, 4, 1, 1)
    ).flatten().tolist() == pytest.approx([0.25, 0.5, 0, 0.5])
