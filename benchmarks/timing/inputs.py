"""Builds input directories with any image size and file count."""

import json
import shutil

import numpy as np
from common import reset_directory, run_photograft
from PIL import Image, ImageDraw

SOURCE_COUNT = 25
"""The distinct examples that an input directory repeats. photograft caches no result across files."""
_SEED, _RENDER_SIZE = 77, 512
_NOISE_AMPLITUDE = 3  # 8-bit levels; a smooth upscaled image would encode far faster than a camera's


def collect_sources(kind, data_root, cache_directory):
    """Map each subdirectory of an input directory to `SOURCE_COUNT` files."""
    if kind in ("bottle-basket", "chair-table"):
        directory = cache_directory / kind
        if not directory.exists():
            run_photograft(
                "render", kind, "-o", directory, "-n", SOURCE_COUNT, "--size", _RENDER_SIZE, "--seed", _SEED
            )
        names = ("bases", "items", "composites", "masks")
        return {name: _list_first_files(directory / "train" / name) for name in names}
    if kind == "scenes":
        cars = sorted((data_root / "streets/test/items").iterdir(), key=lambda path: -path.stat().st_size)
        return {"bases": _list_first_files(data_root / "coco/images"), "items": cars[:SOURCE_COUNT]}
    paths = _list_first_files(data_root / "cut/birds/train")
    return {
        "test": paths,
        "truth": [_write_ellipse_mask(path, cache_directory / "ellipses") for path in paths],
    }


def write_inputs(sources, directory, count, pixel_count=None):
    """Write `count` examples, whose files share a stem, and return `directory`.

    With `pixel_count`, an example's files are all scaled by the factor that gives its first file that area.
    """
    reset_directory(directory)
    for index in range(count):
        example = {name: paths[index % len(paths)] for name, paths in sources.items()}
        scale = pixel_count and (pixel_count / np.prod(read_image_size(next(iter(example.values()))))) ** 0.5
        for name, source in example.items():
            destination = directory / name / f"{index:04}{source.suffix}"
            destination.parent.mkdir(exist_ok=True)
            if scale:
                image = _read_scaled_image(source, scale, is_label_map=name in ("masks", "truth"))
                image.save(destination, quality=92, compress_level=1)
            else:
                shutil.copyfile(source, destination)
    if "test" in sources:
        _write_boxes(directory)
    return directory


def read_image_size(path):
    with Image.open(path) as image:
        return image.size


def compute_center_box(path):
    width, height = read_image_size(path)
    return [width // 4, height // 4, 3 * width // 4, 3 * height // 4]


def _list_first_files(directory):
    return sorted(directory.iterdir())[:SOURCE_COUNT]


def _write_ellipse_mask(image_path, directory):
    """Write a placeholder ground truth. Evaluation time does not depend on a mask's content."""
    directory.mkdir(parents=True, exist_ok=True)
    mask, mask_path = Image.new("L", read_image_size(image_path)), directory / f"{image_path.stem}.png"
    ImageDraw.Draw(mask).ellipse(compute_center_box(image_path), 255)
    mask.save(mask_path)
    return mask_path


def _read_scaled_image(path, scale, is_label_map):
    image = Image.open(path)
    size = round(image.width * scale), round(image.height * scale)
    if is_label_map:
        return image.resize(size, Image.Resampling.NEAREST)
    pixels, rng = np.array(image.resize(size, Image.Resampling.BICUBIC)), np.random.default_rng(_SEED)
    noise = rng.integers(-_NOISE_AMPLITUDE, _NOISE_AMPLITUDE + 1, (*pixels.shape[:2], 3), np.int16)
    pixels[..., :3] = (pixels[..., :3] + noise).clip(0, 255)
    return Image.fromarray(pixels)


def _write_boxes(directory):
    images, annotations = [], []
    for index, path in enumerate(sorted((directory / "test").iterdir())):
        x0, y0, x1, y1 = compute_center_box(path)
        bbox = [x0, y0, x1 - x0, y1 - y0]
        images.append({"id": index, "file_name": path.name})
        annotations.append({"id": index, "image_id": index, "category_id": 1, "bbox": bbox})
    (directory / "boxes.json").write_text(json.dumps({"images": images, "annotations": annotations}))
