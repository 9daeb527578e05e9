"""How each feature is invoked through the command line, Python and HTTP."""

from dataclasses import dataclass
from itertools import cycle, islice

from timing.inputs import SOURCE_COUNT, compute_center_box

MODEL_RUNS = {
    "cutter": "airplanes-5m",
    "scenes": "streets-boxes",
    "bottle-basket": "bottle-basket",
    "chair-table": "chair-table",
}
"""The runs of the quality benchmarks whose models are timed."""


@dataclass(frozen=True)
class Feature:
    """An example consists of a file from each of the input directory's `subdirectories`."""

    input_kind: str
    subdirectories: tuple[str, ...]
    model: str | None = None

    load_function = build_request = None
    """Methods of the features that have a Python or an HTTP interface."""
    output_pattern = "**/*.png"
    floor_example_count = SOURCE_COUNT

    def list_examples(self, directory):
        return list(zip(*(sorted((directory / name).iterdir()) for name in self.subdirectories), strict=True))

    def count_input_files(self, count):
        return count

    def list_decoded_files(self, directory, count):
        return [path for example in self.list_examples(directory) for path in example]


@dataclass(frozen=True)
class CutFeature(Feature):
    has_boxes: bool = False

    def build_arguments(self, directory, count, output_directory, model_directory):
        box_flags = ["--boxes", directory / "boxes.json"] * self.has_boxes
        return [
            "cut",
            directory / "test",
            "-o",
            output_directory,
            "--quality=fast",
            *box_flags,
            *_make_model_flags(model_directory),
        ]

    def load_function(self, model_directory):
        from photograft import Cutter

        cutter = Cutter.load(model_directory) if model_directory else Cutter(quality="fast")

        def cut(path, output_path):
            cutter.cut(path, compute_center_box(path) if self.has_boxes else None).save(output_path)

        return cut

    def build_request(self, path):
        fields = {"box": _format_box(compute_center_box(path))} if self.has_boxes else {}
        return "/api/cut", {"file": path.read_bytes()}, fields | {"quality": "fast"}


@dataclass(frozen=True)
class ComposeFeature(Feature):
    """Without a model, the item is placed in the base's center box."""

    refine: bool = False

    @property
    def floor_example_count(self):
        return 4 if self.refine else SOURCE_COUNT

    def build_arguments(self, directory, count, output_directory, model_directory):
        box = self._get_box(self.list_examples(directory)[0][0])
        flags = ["--model", model_directory] if model_directory else ["--at", _format_box(box)]
        flags += ["--refine"] * self.refine
        return ["compose", directory / "bases", directory / "items", "-o", output_directory, *flags]

    def load_function(self, model_directory):
        from photograft import Composer

        composer = Composer.load(model_directory) if model_directory else Composer()

        def compose(base_path, item_path, output_path):
            composer.compose(base_path, item_path, self._get_box(base_path), refine=self.refine).save(
                output_path
            )

        return compose

    def build_request(self, base_path, item_path):
        fields = {"refine": self.refine} if self.model else {"at": _format_box(self._get_box(base_path))}
        return "/api/compose", {"base": base_path.read_bytes(), "item": item_path.read_bytes()}, fields

    def _get_box(self, base_path):
        return None if self.model else compute_center_box(base_path)


class DecomposeFeature(Feature):
    def build_arguments(self, directory, count, output_directory, model_directory):
        return ["decompose", directory / "composites", "-o", output_directory, "--model", model_directory]

    def load_function(self, model_directory):
        from photograft import Composer
        from photograft.image.codecs import write_image

        composer = Composer.load(model_directory)

        def decompose(path, output_path):
            for name, pixels in vars(composer.decompose(path)).items():
                write_image(output_path.with_suffix(f".{name}.png"), pixels)

        return decompose


class GenerateFeature(Feature):
    """`count` is the number of output images. They reuse the same inputs, and each decodes a base."""

    output_pattern, floor_example_count = "images/*", 300

    def build_arguments(self, directory, count, output_directory, model_directory):
        sources = "--bases", directory / "bases", "--items", directory / "items"
        return [
            "generate",
            *sources,
            "-n",
            count,
            "-o",
            output_directory,
            *_make_model_flags(model_directory),
        ]

    def list_decoded_files(self, directory, count):
        return list(islice(cycle((directory / "bases").iterdir()), count))

    def count_input_files(self, count):
        return min(count, SOURCE_COUNT)


class EvaluateFeature(Feature):
    def build_arguments(self, directory, count, output_directory, model_directory):
        return ["evaluate", model_directory, directory, "-o", output_directory / "page.html"]


class RenderFeature(Feature):
    """It has no input and no network, so its floor is the encoding time."""

    def build_arguments(self, directory, count, output_directory, model_directory):
        return ["render", "bottle-basket", "-n", count, "-o", output_directory]


_PAIRS = ("bases", "items")
FEATURES = {
    "cut": CutFeature("images", ("test",)),
    "cut-model": CutFeature("images", ("test",), "cutter"),
    "cut-boxes": CutFeature("images", ("test",), has_boxes=True),
    "compose-at": ComposeFeature("scenes", _PAIRS),
    "compose-scene": ComposeFeature("scenes", _PAIRS, "scenes"),
    "compose-objects": ComposeFeature("bottle-basket", _PAIRS, "bottle-basket"),
    "compose-turning": ComposeFeature("chair-table", _PAIRS, "chair-table"),
    "compose-refine": ComposeFeature("bottle-basket", _PAIRS, "bottle-basket", refine=True),
    "decompose": DecomposeFeature("bottle-basket", ("composites",), "bottle-basket"),
    "generate": GenerateFeature("scenes", _PAIRS),
    "generate-model": GenerateFeature("scenes", _PAIRS, "scenes"),
    "evaluate-cutter": EvaluateFeature("images", ("test", "truth"), "cutter"),
    "evaluate-composer": EvaluateFeature("bottle-basket", ("composites", "masks", *_PAIRS), "bottle-basket"),
    "render": RenderFeature("images", ()),
}


def _make_model_flags(model_directory):
    return ["--model", model_directory] if model_directory else []


def _format_box(box):
    return ",".join(map(str, box))
