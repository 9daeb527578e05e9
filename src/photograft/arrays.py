"""Dispatch that lets geometry code run on NumPy arrays and, unchanged, be traced on tensors.

`xp` is NumPy and a `@primitive` runs its own body, except within `use_backend`. This module imports no torch.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from types import ModuleType
from typing import TYPE_CHECKING, SupportsFloat

import numpy as np

__all__ = ["primitive", "to_scalar", "to_size", "use_backend", "xp"]

_BACKEND: ContextVar[ModuleType] = ContextVar("backend", default=np)


class _ActiveNamespace:
    def __getattr__(self, name: str) -> object:
        return getattr(_BACKEND.get(), name)


if TYPE_CHECKING:
    import numpy as xp
else:
    xp = _ActiveNamespace()


@contextmanager
def use_backend(backend: ModuleType) -> Iterator[None]:
    """Resolve `xp` attributes and primitives in `backend`, for the current thread only."""
    with _BACKEND.set(backend):
        yield


def primitive[**Params, Result](function: Callable[Params, Result]) -> Callable[Params, Result]:
    """Mark `function` as an operation that a backend replaces by its function of the same name."""

    @wraps(function)
    def dispatch(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        backend = _BACKEND.get()
        return (function if backend is np else getattr(backend, function.__name__))(*args, **kwargs)

    return dispatch


@primitive
def to_scalar(value: SupportsFloat) -> float:
    """Convert a zero-dimensional `value` to a float."""
    return float(value)


@primitive
def to_size(size_wh: np.ndarray | Sequence[float]) -> tuple[int, int]:
    """Convert two positive whole numbers to an image's width and height."""
    return int(size_wh[0]), int(size_wh[1])
