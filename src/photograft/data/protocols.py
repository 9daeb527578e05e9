"""What data loading needs from the layers above it: a training run and a cutter."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from torch import Tensor

from photograft.io.images import ImageLike
from photograft.progress import Progress
from photograft.structures import Cutout


class PreparationContext(Protocol):
    """The seed, time budget and cache under which training data is prepared. `TrainingRun` implements it."""

    seed: int
    progress: Progress

    def has_used_budget(self, fraction: float, /) -> bool:
        """Return whether `fraction` of the time budget is spent. Always false under a step budget."""

    def report_preparation(self, activity: str, /) -> None:
        """Report progress and record the elapsed time. Call it often."""

    def load_cache(self) -> dict[str, Tensor]:
        """Return what an earlier attempt of this run passed to `save_cache`, or an empty dict."""

    def save_cache(self, tensors: Mapping[str, Tensor], /) -> None:
        """Store preparation results for a resumed run."""


class CutterProtocol(Protocol):
    """Segments the objects in an image. `Cutter` implements it."""

    @property
    def fingerprint(self) -> str:
        """A digest of the weights."""

    def cut(self, image: ImageLike, box: Sequence[float] | None = None, /) -> Cutout:
        """Segment every object in `image`, or the one in `box` (x0, y0, x1, y1)."""
