"""Synthetic images with ground-truth masks."""

import json
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

TINY_CUTTER_CONFIG = {"size": 64, "teacher_size": 140, "batch": 2, "adversarial_share": 0.4, "sam_size": 0}
"""Cutter settings that train in seconds."""


def draw_grass_background(seed: int, size_wh: tuple[int, int] = (160, 120)) -> np.ndarray:
    rng = np.random.default_rng(seed)
    patches = cv2.resize(rng.normal(0, 7, (6, 8, 3)), size_wh, interpolation=cv2.INTER_CUBIC)
    noise = rng.normal(0, 4, (*size_wh[::-1], 1))
    return (np.array([90, 140, 80]) + patches + noise).clip(0, 255).astype(np.uint8)


def add_ball(image: np.ndarray, center_xy: Sequence[int], radius: int) -> np.ndarray:
    """Draw a shaded red ball on `image`, and return its boolean mask."""
    y, x = (np.indices(image.shape[:2]) - np.reshape(center_xy[::-1], (2, 1, 1))) / radius
    mask = x**2 + y**2 < 1
    shading = np.exp(-((x + 0.3) ** 2 + (y + 0.3) ** 2))[..., None]
    image[mask] = ((150, 10, 20) + shading * (100, 40, 30) + shading**12 * (0, 150, 150))[mask]
    return mask


def add_crate(image: np.ndarray, center_xy: Sequence[int], radius: int) -> np.ndarray:
    """Draw a striped blue square on `image`, and return its boolean mask."""
    y, x = np.indices(image.shape[:2]) - np.reshape(center_xy[::-1], (2, 1, 1))
    mask = np.maximum(abs(x), abs(y)) < radius
    image[mask] = np.where(y[mask, None] % 8 < 4, (30, 50, 200), (90, 120, 250))
    return mask


def draw_ball_image(seed: int) -> tuple[np.ndarray, np.ndarray]:
    image, rng = draw_grass_background(seed), np.random.default_rng(seed)
    return image, add_ball(image, rng.integers((60, 50), (100, 70)), rng.integers(26, 36))


def draw_ball_and_crate(seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return an image and the masks of its ball and crate, which swap sides with the parity of `seed`."""
    image, rng = draw_grass_background(seed), np.random.default_rng(seed)
    centers = [(x, rng.integers(45, 75)) for x in ((42, 118) if seed % 2 else (118, 42))]
    return image, add_ball(image, centers[0], 28), add_crate(image, centers[1], 24)


def compute_box(mask: np.ndarray) -> tuple[int, int, int, int]:
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    return x, y, x + width, y + height


def save_image(path: Path, pixels: np.ndarray) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels * np.uint8(255) if pixels.dtype == bool else pixels).save(path)
    return path


def load_image(path: Path) -> np.ndarray:
    with Image.open(path) as image:
        return np.array(image)


def save_ball_images(directory: Path, count: int) -> Path:
    for seed in range(count):
        save_image(directory / f"{seed}.png", draw_ball_image(seed)[0])
    return directory


def save_coco(path: Path, instances_by_file: dict[str, list[tuple[str, np.ndarray]]]) -> Path:
    """Write (category, mask) pairs as boxes with ids from 1. Category `crowd` is `ball` with iscrowd=1."""
    category_ids, images, annotations = {"ball": 1, "crate": 2}, [], []
    for image_id, (name, instances) in enumerate(instances_by_file.items()):
        images.append({"id": image_id, "file_name": name, "width": 160, "height": 120})
        for category, mask in instances:
            x0, y0, x1, y1 = compute_box(mask)
            entry = {"id": len(annotations) + 1, "image_id": image_id, "bbox": [x0, y0, x1 - x0, y1 - y0]}
            annotations.append(
                entry | {"category_id": category_ids.get(category, 1), "iscrowd": int(category == "crowd")}
            )
    categories = [{"id": key, "name": name} for name, key in category_ids.items()]
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return path
