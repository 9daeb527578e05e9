"""Small synthetic images and datasets with known ground truth."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from photograft import Composer, Cutout, Cutter
from photograft.data.examples import TrainingSet
from photograft.data.index import index_dataset
from photograft.data.labeling import ExampleLabeler
from photograft.data.loading import BudgetedLoader, load_training_set
from photograft.progress import Progress
from photograft.render import render_dataset
from photograft.training.run import TrainingOptions, TrainingRun

TINY_COMPOSER_CONFIG = {"size": 64, "layer_size": 32, "batch": 4, "refine_steps": 4}
RED, GREEN = (220, 30, 40), (20, 230, 40)


class RecordingProgress(Progress):
    def __init__(self):
        self.messages, self.skipped = [], []

    def say(self, line):
        self.messages.append(line)

    def skip(self, reason):
        self.skipped.append(reason)


class RedCutter(Cutter):
    """A fake cutter that segments red pixels."""

    def cut(self, image, box=None):
        return Cutout(np.dstack([image[..., :3], (image[..., 0] // 2 > image[..., 1]) * np.uint8(255)]), 1)


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def load_image(path):
    with Image.open(path) as image:
        return np.array(image)


def compute_box(mask):
    rows, columns = np.nonzero(mask)
    return columns.min(), rows.min(), columns.max() + 1, rows.max() + 1


def draw_background(seed=0, size=(96, 64)):
    """Return smooth gray RGB noise with no red or green pixels."""
    rng = np.random.default_rng(seed)
    coarse = rng.integers(110, 190, (size[1] // 8 + 1, size[0] // 8 + 1, 1)) + np.array([0, 5, 20])
    return cv2.resize(coarse.astype(np.uint8), size, interpolation=cv2.INTER_CUBIC)


def draw_block(width=24, height=16, color=RED, margin=0):
    return pad_image(np.full((height, width, 4), (*color, 255), np.uint8), margin)


def draw_boot(zoom=1, margin=2):
    """Return a two-color RGBA L shape of 24 x 16, which has no rotational or mirror symmetry."""
    pixels = draw_block()
    pixels[:8, 10:] = 0
    pixels[8:, 14:, :3] = 90, 10, 20
    return pad_image(pixels.repeat(zoom, 0).repeat(zoom, 1), margin)


def draw_ball():
    """Return an RGB image of a ball and its ground-truth mask."""
    mask = cv2.circle(np.zeros((96, 128), np.uint8), (70, 50), 24, 1, -1) > 0
    return np.where(mask[..., None], np.uint8(RED), draw_background(size=(128, 96)) // 8 + 170), mask


def pad_image(pixels, margin):
    return np.pad(pixels, ((margin, margin), (margin, margin), (0, 0)))


def warp_nearest(rgba, matrix, size):
    return cv2.warpAffine(rgba, np.array(matrix, float), size, flags=cv2.INTER_NEAREST)


def paste_item(base, rgba, matrix):
    """Return the composite and the item's mask, computed without the product's renderer."""
    layer = warp_nearest(rgba, matrix, base.shape[1::-1])
    mask = layer[..., 3] > 127
    return np.where(mask[..., None], layer[..., :3], base), mask


def draw_marker_scene(seed=0, size=(96, 64), marker_centers=((48, 32),)):
    """Return a scene with green markers. The correct placement is centered on one."""
    scene = draw_background(seed, size)
    for x, y in marker_centers:
        cv2.circle(scene, (int(x), int(y)), 6, GREEN, -1)
    return scene


def write_scenes(directory, count=6, parts=("masks", "bases", "items"), shadow=False, sizes=((96, 64),)):
    """Return the box of the item in each composite, by stem."""
    rng, boxes = np.random.default_rng(0), {}
    for index in range(count):
        size = sizes[index % len(sizes)]
        x, y = rng.integers((14, 10), np.subtract(size, 14)).tolist()
        base = draw_marker_scene(index, size, [(x, y)])
        shadowed_base = base.copy()
        if shadow:
            shadowed_base[y + 8 : y + 12, x - 12 : x + 12] //= 2
        composite, mask = paste_item(shadowed_base, draw_boot(), [[1, 0, x - 14], [0, 1, y - 10]])
        images = {"composites": composite, "masks": mask + np.uint8(1), "bases": base, "items": draw_boot(2)}
        for part in ("composites", *parts):
            save_image(directory / part / f"{index:02}.png", images[part])
        boxes[f"{index:02}"] = compute_box(mask)
    return boxes


def load_dataset(directory, category=None, cutter=None, progress=None) -> TrainingSet:
    index = index_dataset(directory, category, has_cutter=cutter is not None)
    with TrainingRun(TrainingOptions(steps=1, progress=progress or Progress()), {}, {}) as run:
        return load_training_set(
            BudgetedLoader(run),
            index,
            ExampleLabeler(128, index.category_id, cutter, Cutter(device="cpu", quality="fast")),
            100,
        )


def get_cached_directory(factory, name, create) -> Path:
    """Return a directory that is created once per session, under pytest's `tmp_path_factory`."""
    directory = factory.getbasetemp() / name
    if not directory.exists():
        create(directory)
    return directory


def _train_model(factory, name, data, steps) -> Path:
    return get_cached_directory(
        factory,
        name,
        lambda directory: Composer.train(data, steps=steps, config=TINY_COMPOSER_CONFIG, device="cpu").save(
            directory
        ),
    )


def get_basket_dataset(factory, unpaired=False) -> Path:
    return get_cached_directory(
        factory,
        f"baskets-{unpaired}",
        lambda directory: render_dataset("bottle-basket", directory, 8, size=64, unpaired=unpaired),
    )


def get_furniture_dataset(factory) -> Path:
    return get_cached_directory(
        factory, "furniture", lambda directory: render_dataset("chair-table", directory, 3, size=64)
    )


def get_furniture_model(factory) -> Path:
    return _train_model(factory, "furniture-model", get_furniture_dataset(factory) / "train", steps=8)


def get_marker_model(factory) -> Path:
    """Return a model that places the boot on a green marker and has partly learned its shadow."""
    data = get_cached_directory(
        factory, "markers", lambda directory: write_scenes(directory, 24, shadow=True)
    )
    return _train_model(factory, "marker-model", data, steps=130)


def get_basket_model(factory) -> Path:
    return _train_model(factory, "basket-model", get_basket_dataset(factory) / "train", steps=6)
