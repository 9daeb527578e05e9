"""The interface between `Composer` and a trained model of any preset. Imports no torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from photograft.device import Device
from photograft.errors import UsageError
from photograft.image.color import zero_transparent_pixels
from photograft.image.compositing import CompositingParams
from photograft.image.geometry import make_translation
from photograft.image.pose import ItemGeometry
from photograft.structures import Decomposed, Layer

if TYPE_CHECKING:
    from photograft.config import DatasetStatistics
    from photograft.inference.placement import PlacementDistribution


@dataclass(frozen=True)
class ComposeOptions:
    """The keywords of `Composer.compose` that affect the placed item's appearance."""

    relight: bool = True
    shadow: bool = True
    refine: bool = False
    output: str = "generated"

    def __post_init__(self) -> None:
        if self.output not in ("generated", "masked"):
            raise UsageError(f"`output` must be 'generated' or 'masked', got {self.output!r}.")

    def validate_without_model(self) -> None:
        """Raise `UsageError` for the options that require a model."""
        if self.refine or self.output == "masked":
            raise UsageError("`refine` and `output` 'masked' require a trained composer; load a `model`.")


@dataclass(frozen=True, eq=False)
class RotatedItem:
    """The item after view synthesis, or the unchanged item if its view is kept."""

    pixels: np.ndarray = field(repr=False)
    """(H, W, 4) uint8 RGBA, black where alpha is 0."""
    matrix: np.ndarray = field(default_factory=make_translation)
    """(2, 3), from the input item's pixels to `pixels`. Excludes the out-of-plane rotation."""
    azimuth: float | None = None
    """The azimuth of the view in `pixels`, in degrees, if known."""
    degrees: float = 0
    """The out-of-plane rotation that was applied."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "pixels", zero_transparent_pixels(self.pixels))


class ComposerConfigProtocol(Protocol):
    @property
    def category(self) -> str | None: ...

    @property
    def statistics(self) -> DatasetStatistics: ...


class ComposerModelProtocol(Protocol):
    @property
    def config(self) -> ComposerConfigProtocol: ...

    def save(self, directory: Path) -> None: ...

    def prepare_inference(self, device: Device) -> ComposerModelProtocol:
        """Return a frozen copy on `device`. The methods below are called on that copy."""

    def rotate_item(self, item: np.ndarray, base: np.ndarray | None) -> RotatedItem:
        """Rotate the RGBA `item` to match the azimuth of `base`. Keep its view if `base` is None."""

    def predict_placements(
        self, base: Layer, item: np.ndarray, geometry: ItemGeometry
    ) -> PlacementDistribution:
        """Predict the distribution of poses on `base` for the RGBA `item`, which has `geometry`."""

    def predict_compositing(
        self, base: Layer, item: Layer, has_background: bool, options: ComposeOptions
    ) -> CompositingParams:
        """Predict visibility, shadow and tone for the placed `item`.

        With `has_background`, `base` was cut from an image whose background never occludes the item.
        """

    def decompose(self, composite: np.ndarray) -> Decomposed:
        """Split `composite` (H, W, 4) uint8 into amodal layers and a label map."""
