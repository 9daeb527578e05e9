import pytest
import skimage.data
import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from photograft.device import Device
from photograft.errors import ModelError
from photograft.models.backbones import ResNet, load_dino
from photograft.models.pretrained import DINO, RESNET, load_pretrained_weights
from photograft.models.tensor_ops import to_batch

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cat():
    """A non-square image in [0, 1], and its ImageNet-normalized version for timm."""
    rgb = to_batch([skimage.data.chelsea()[:280:4, :392:4]])
    mean, std = torch.tensor([IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD])[..., None, None]
    return rgb, (rgb - mean) / std


def load_timm_model(repository, **options):
    with torch.device("meta"):
        network = timm.create_model(repository.removeprefix("timm/"), **options)
    network.load_state_dict(load_pretrained_weights(repository), assign=True)
    return network.eval().requires_grad_(False)


def test_dino_matches_timm(cat):
    reference, projections = load_timm_model(DINO, dynamic_img_size=True), []
    reference.blocks[-1].attn.qkv.register_forward_hook(lambda *call: projections.append(call[2]))
    blocks = reference.forward_intermediates(cat[1], indices=[2, 5, 11], norm=True, output_fmt="NLC")[1]
    query, key, _ = projections[0].view(-1, 3, 6, 64).unbind(1)
    attention = (torch.einsum("hd,phd->hp", query[0], key[5:]) / 8).softmax(1).mean(0)

    features = load_dino(load_pretrained_weights(DINO), Device(torch.device("cpu"), torch.float32)).encode(
        cat[0]
    )
    torch.testing.assert_close(features.tokens.float(), torch.stack(blocks, 2), rtol=0.01, atol=1e-3)
    torch.testing.assert_close(features.attention[0], attention, rtol=1e-3, atol=1e-5)


def test_dino_encodes_batch_entries_independently(cat):
    dino = load_dino(load_pretrained_weights(DINO), Device(torch.device("cpu"), torch.float32))
    images = cat[0][..., :56, :84], cat[0][..., -56:, -84:]
    expected = torch.cat([dino(image).attention for image in images])
    torch.testing.assert_close(dino(torch.cat(images)).attention, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("depth", [2, 4])
def test_resnet_matches_timm(cat, depth):
    network = ResNet(depth).eval().requires_grad_(False)
    network.load_pretrained()
    expected = load_timm_model(RESNET).forward_intermediates(cat[1], intermediates_only=True)[: depth + 1]
    torch.testing.assert_close(network(cat[0]), expected, rtol=1e-3, atol=1e-3)


def test_download_failure_names_repository_and_cache(monkeypatch):
    def raise_connection_error(*_, **__):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", raise_connection_error)
    with pytest.raises(ModelError, match=r"resnet18.*cannot be downloaded.*HF_HOME"):
        load_pretrained_weights(RESNET)


def test_dino_bfloat16_matches_float32(cat):
    full_precision, reduced_precision = (
        load_dino(load_pretrained_weights(DINO), Device(torch.device("cpu"), dtype)).encode(cat[0])
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert (
        torch.cosine_similarity(full_precision.tokens.float(), reduced_precision.tokens.float(), 3).mean()
        > 0.995
    )
    assert torch.cosine_similarity(full_precision.attention, reduced_precision.attention, 1) > 0.99


@pytest.mark.parametrize("is_trainable", [True, False])
def test_resnet_early_layers_can_be_frozen(cat, is_trainable):
    network = ResNet(depth=2)
    network.trains_early_layers = is_trainable
    network(cat[0])[-1].sum().backward()
    trained_layers = {
        name.partition(".")[0] for name, parameter in network.named_parameters() if parameter.grad is not None
    }
    assert trained_layers == ({"conv1", "bn1", "layer1", "layer2"} if is_trainable else {"layer2"})
