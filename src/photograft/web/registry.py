"""The models that the server has loaded, by name."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from photograft.composer import Composer
from photograft.cutter import Cutter
from photograft.errors import UsageError
from photograft.io.images import ImageLike
from photograft.io.serialization import read_model_kind
from photograft.structures import Cutout

UNTRAINED = "untrained"


class NamedModels[Model]:
    """The models of one kind. The first is the default, and the untrained model is last."""

    def __init__(self, kind: str, trained: Mapping[str, Model], untrained: Model) -> None:
        self._kind, self._models = kind, {**trained, UNTRAINED: untrained}
        self.names = list(self._models)

    def get_model(self, name: str | None = None, field: str = "model") -> Model:
        """Return the model `name`, or the default. Errors name the HTTP `field`."""
        if name is not None and name not in self._models:
            raise UsageError(f"`{field}` must name a {self._kind} ({', '.join(self.names)}), got '{name}'.")
        return self._models[name or self.names[0]]


class ModelRegistry:
    def __init__(self, model_directories: Sequence[Path], device: str = "auto") -> None:
        cutters, composers = {}, {}
        for name, directory in assign_model_names(model_directories).items():
            if read_model_kind(directory) == "cutter":
                cutters[name] = Cutter.load(directory, device=device)
            else:
                composers[name] = Composer.load(directory, device=device)
        self.cutters = NamedModels("cutter", cutters, Cutter(device=device))
        self.composers = NamedModels("composer", composers, Composer(device=device))
        self._device = device

    def cut_item(self, item: ImageLike, cutter_name: str) -> Cutout:
        cutter = self.cutters.get_model(cutter_name, "cutter")
        return Composer(device=self._device, cutter=cutter).cut_item(item)


def assign_model_names(directories: Sequence[Path]) -> dict[str, Path]:
    """Name each directory by its shortest path suffix that is unique and not `UNTRAINED`."""
    directories_by_path = {directory.resolve(): directory for directory in directories}

    def get_suffix(path: Path, part_count: int) -> str:
        return "/".join(path.parts[-part_count:])

    directories_by_name = {}
    for path, directory in directories_by_path.items():
        other_paths = directories_by_path.keys() - {path}
        for part_count in range(1, len(path.parts) + 1):
            name = get_suffix(path, part_count)
            if name not in {UNTRAINED, *(get_suffix(other, part_count) for other in other_paths)}:
                break
        directories_by_name[name] = directory
    return directories_by_name
