"""Model directories: `config.json` and `model.safetensors`. Nothing is ever unpickled."""

import json
import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self

import safetensors.torch
import torch
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from photograft.errors import ModelError, UsageError
from photograft.filesystem import write_bytes
from photograft.io.fingerprints import CONFIG_FILENAME, WEIGHTS_FILENAME
from photograft.io.migrations import migrate_model_config, migrate_tensor_key

FORMAT_VERSION = 3
"""The version of every model and checkpoint written. `io.migrations` converts the older formats."""
CHECKPOINT_DIRECTORY = "checkpoint"
_CHECKSUM_KEY = "photograft_crc32"


class StoredModel[Config: BaseModel](ABC):
    """A config and weights. Subclasses convert to and from a state dict; this class does the file I/O."""

    kind: ClassVar[str]
    config_type: ClassVar[type[Any]]
    config: Config

    @abstractmethod
    def to_state_dict(self) -> Mapping[str, Tensor]: ...

    @classmethod
    @abstractmethod
    def from_state_dict(cls, config: Config, tensors: Mapping[str, Tensor], origin: Path) -> Self:
        """Build the model. `origin` is the path that errors name."""

    def save(self, directory: Path) -> None:
        save_model(directory, self.kind, self.config.model_dump(), self.to_state_dict())

    @classmethod
    def load(cls, directory: Path) -> Self:
        config = read_model_config(directory, cls.kind, cls.config_type)
        return cls.from_state_dict(config, read_migrated_tensors(directory / WEIGHTS_FILENAME), directory)


def save_model(directory: Path, kind: str, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    write_tensors(directory / WEIGHTS_FILENAME, tensors)
    write_json(directory / CONFIG_FILENAME, {"format_version": FORMAT_VERSION, "kind": kind, **config})


def has_model_files(directory: Path) -> bool:
    return any((directory / name).exists() for name in (CONFIG_FILENAME, WEIGHTS_FILENAME))


def validate_save_directory(directory: Path, kind: str) -> None:
    """Saving may replace a model of the same `kind`, but not the other kind or another tool's model."""
    if has_model_files(directory):
        try:
            read_config(directory, kind)
        except ModelError:
            raise UsageError(
                f"{directory} holds a model that is not a photograft {kind}; choose another directory."
            ) from None


def get_sibling_path(directory: Path, suffix: str, hidden: bool = False) -> Path:
    """Return a path beside the model, for files that show the user's images: the model stays shareable."""
    directory = directory.resolve() if directory.name in ("", "..") else directory
    return directory.with_name("." * hidden + directory.name + suffix)


def make_corruption_error(path: Path, cause: str) -> ModelError:
    return ModelError(f"{path} is damaged ({cause}); copy the model again, or retrain it with `overwrite`.")


def read_model_kind(directory: Path) -> str:
    return _read_versioned_config(directory)["kind"]


def read_preset_name(directory: Path, kind: str) -> str:
    """Return the preset that a model was trained with. The default preset stores no name."""
    settings = read_config(directory, kind).get("settings")
    return str(settings.get("preset", "default")) if isinstance(settings, dict) else "default"


def read_config(directory: Path, kind: str) -> dict[str, Any]:
    """Return the migrated content of `config.json`, without `format_version` and `kind`."""
    config = _read_versioned_config(directory)
    if config["kind"] != kind:
        raise ModelError(f"{directory} is a {config['kind']}; give a model from `photograft train {kind}`.")
    return {key: value for key, value in config.items() if key not in ("format_version", "kind")}


def read_model_config[Config: BaseModel](directory: Path, kind: str, config_type: type[Config]) -> Config:
    try:
        return config_type.model_validate(read_config(directory, kind))
    except ValidationError as error:
        detail = error.errors()[0]
        key = ".".join(map(str, detail["loc"]))
        raise make_corruption_error(directory, f"{key}: {detail['msg']}") from error


def _read_versioned_config(directory: Path) -> dict[str, Any]:
    path = directory / CONFIG_FILENAME
    if not os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises where a parent is unreadable
        raise ModelError(
            f"{directory} has no {CONFIG_FILENAME} that can be read; "
            "give a directory that `photograft train` has finished writing."
        )
    config = read_json(path)
    version = config.get("format_version")
    if not isinstance(version, int) or config.get("kind") not in ("cutter", "composer"):
        raise make_corruption_error(path, "it gives no format_version and kind")
    if version > FORMAT_VERSION:
        raise ModelError(
            f"{directory} was made by a newer photograft (format {version}); upgrade to open it."
        )
    return migrate_model_config(config)


def load_network[Network: nn.Module](
    build: Callable[[], Network], tensors: Mapping[str, Tensor], origin: Path
) -> Network:
    """Call `build` without random initialization and assign the state dict `tensors`, converting dtypes."""
    with skip_initialization():
        network = build()
    dtypes = {name: tensor.dtype for name, tensor in network.state_dict().items()}
    tensors = {name: tensor.to(dtypes.get(name)) for name, tensor in tensors.items()}
    validate_finite(tensors, origin)
    try:
        network.load_state_dict(tensors, assign=True)
    except RuntimeError as error:
        raise make_corruption_error(origin, "its weights do not fit its settings") from error
    return network


class _SkipInitializers(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return args[0] if args else (kwargs or {})["tensor"]
        return func(*args, **(kwargs or {}))


@contextmanager
def skip_initialization() -> Iterator[None]:
    """Build modules on the meta device, without random initializers, whose meta kernels import sympy."""
    with torch.device("meta"), _SkipInitializers():
        yield


def validate_finite(tensors: Mapping[str, Tensor], origin: Path) -> None:
    for name, tensor in tensors.items():
        if not tensor.sum(dtype=torch.float32).isfinite():
            raise make_corruption_error(origin, f"its weights {name} are not finite")


def add_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def select_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Invert `add_prefix`, dropping the keys that lack `prefix`."""
    start = prefix + "."
    return {name.removeprefix(start): tensor for name, tensor in tensors.items() if name.startswith(start)}


def encode_tensors(tensors: Mapping[str, Tensor]) -> bytes:
    contiguous = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    return safetensors.torch.save(contiguous, {_CHECKSUM_KEY: _compute_checksum(contiguous)})


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    write_bytes(path, encode_tensors(tensors), durable=True)


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Read a safetensors file and verify its checksum, if any: a corrupt copy can have the right size."""
    try:
        # The default backend memory-maps the file, so overwriting it would change a running model.
        with safe_open(path, "pt", backend="pread") as file:
            tensors = file.get_tensors()
            checksum = (file.metadata() or {}).get(_CHECKSUM_KEY)
    except (OSError, SafetensorError) as error:
        raise make_corruption_error(path, str(error)) from error
    if checksum and checksum != _compute_checksum(tensors):
        raise make_corruption_error(path, "its content differs from what was saved")
    return tensors


def read_migrated_tensors(path: Path) -> dict[str, Tensor]:
    """Read the tensors of a model or checkpoint of any format, under their current keys."""
    return {migrate_tensor_key(key): tensor for key, tensor in read_tensors(path).items()}


def _compute_checksum(tensors: Mapping[str, Tensor]) -> str:
    crc = 0
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].view(-1).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def write_json(path: Path, document: Mapping[str, Any]) -> None:
    write_bytes(path, json.dumps(document, indent=1).encode() + b"\n", durable=True)


def read_json(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_bytes())}
    except (OSError, ValueError, TypeError) as error:
        raise make_corruption_error(path, str(error)) from error
