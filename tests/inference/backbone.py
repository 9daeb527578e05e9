"""The pretrained DINO backbone, loaded once for each test process."""

from functools import cache

from photograft.device import select_device
from photograft.models.backbones import load_dino
from photograft.models.pretrained import load_dino_weights


@cache
def load_backbone():
    return load_dino(load_dino_weights(), select_device("cpu"))
