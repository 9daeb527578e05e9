"""Object cutout and image composition, learned from your own images."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from photograft.composer import Composer
    from photograft.cutter import Cutter
    from photograft.errors import PhotograftError
    from photograft.generation.dataset import GeneratedDataset
    from photograft.generation.writer import generate_dataset
    from photograft.inference.cut_session import CutSession
    from photograft.inference.pairing import CompositionSession, PreparedBase
    from photograft.progress import Progress
    from photograft.structures import Composite, Cutout, Decomposed, Placement

__all__ = [
    "Composer",
    "Composite",
    "CompositionSession",
    "CutSession",
    "Cutout",
    "Cutter",
    "Decomposed",
    "GeneratedDataset",
    "PhotograftError",
    "Placement",
    "PreparedBase",
    "Progress",
    "generate_dataset",
]

_MODULES = {
    "Composer": "composer",
    "Composite": "structures",
    "CompositionSession": "inference.pairing",
    "CutSession": "inference.cut_session",
    "Cutout": "structures",
    "Cutter": "cutter",
    "Decomposed": "structures",
    "GeneratedDataset": "generation.dataset",
    "PhotograftError": "errors",
    "Placement": "structures",
    "PreparedBase": "inference.pairing",
    "Progress": "progress",
    "generate_dataset": "generation.writer",
}


def __getattr__(name: str) -> object:
    """Import `name` on first use, since importing torch takes seconds."""
    if name not in _MODULES:
        raise AttributeError(f"module 'photograft' has no attribute '{name}'")
    return getattr(import_module(f"photograft.{_MODULES[name]}"), name)
