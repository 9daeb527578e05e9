"""Draws the inputs of the stored models, with no product code. Expected outputs depend on every pixel."""

import numpy as np
from PIL import Image

RESOLUTION = 64
_Y, _X = np.indices((RESOLUTION, RESOLUTION))


def draw_ellipse(center_x, center_y, radius_x, radius_y, color):
    """Return an RGBA ellipse with a vertical gradient, which keeps its texture mirror-symmetric."""
    mask = ((_X - 31.5 - center_x) / radius_x) ** 2 + ((_Y - 31.5 - center_y) / radius_y) ** 2 < 1
    return (
        np.dstack([*(channel + _Y for channel in color), np.full_like(_Y, 255)]) * mask[..., None]
    ).astype(np.uint8)


def overlay_layers(back, front):
    return np.where(front[..., 3:] > 0, front, back)


def draw_scene(index):
    """Return an RGB image of one ellipse on a textured background."""
    background = np.dstack([40 + _X + 9 * index, 110 + (_X * _Y) % 23, 150 - _Y, np.full_like(_Y, 255)])
    foreground = draw_ellipse(3 * index - 5, 4 - 2 * index, 17, 13 + index, (180, 20, 30))
    return overlay_layers(background, foreground)[..., :3].astype(np.uint8)


def draw_view(azimuth, color):
    """Return an orthographic view of a spheroid with a sphere attached to its front."""
    offset = round(16 * np.sin(np.radians(azimuth)))
    return overlay_layers(draw_ellipse(0, 0, 13, 26, color), draw_ellipse(offset, 12, 10, 10, color))


def draw_base():
    return draw_ellipse(0, 0, 28, 16, (20, 60, 170))


def draw_item():
    return draw_view(90, (180, 40, 20))


def draw_composite(index):
    """Return the RGBA composite and its label map. The base occludes the item in even examples."""
    base = draw_ellipse(0, 10, 26 - index, 15, (20, 60, 170))
    item = draw_ellipse(4 * index - 6, -6, 9, 19 + index, (180, 40, 20))
    layers = [np.dstack([layer, layer[..., 3] // 255 * label]) for label, layer in ((1, base), (2, item))]
    back, front = layers if index % 2 else layers[::-1]
    composite = np.where(front[..., 3:4] > 0, front, back)
    return composite[..., :4], composite[..., 4]


def save_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def write_cutter_data(directory):
    """Write PNG and TIFF files: a checkpoint stores a second digest for TIFF only."""
    for index, suffix in enumerate(("png", "tif", "png", "tif")):
        save_image(directory / f"{index}.{suffix}", draw_scene(index))
    return directory


def write_composer_data(directory):
    """Write unpaired objects with views, so that training needs the inpainters and the viewpoint network."""
    for index in range(4):
        composite, labels = draw_composite(index)
        save_image(directory / f"composites/{index}.tif", composite)
        save_image(directory / f"masks/{index}.png", labels)
    for azimuth in range(0, 360, 30):
        save_image(directory / f"views/items/a/{azimuth:03}.png", draw_view(azimuth, (180, 40, 20)))
        save_image(directory / f"views/bases/a/{azimuth:03}.png", draw_view(azimuth, (20, 60, 170)))
    return directory
