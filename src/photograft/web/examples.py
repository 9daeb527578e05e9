"""The page's example images: those of the demo, and objects that are rendered on first request."""

from functools import cache
from typing import Any

import numpy as np
from fastapi import APIRouter, HTTPException

from photograft.demo import SAMPLE_IMAGES
from photograft.render.mesh_pool import make_keyed_rng
from photograft.render.rasterizer import render_centered
from photograft.render.tasks import TASKS
from photograft.web.middleware import run_in_worker
from photograft.web.schemas import ImageResponse

_RESOLUTION, _SEED, _AZIMUTH = 512, 3, 130
_TASK_NAMES_BY_OBJECT = {name: task_name for task_name in TASKS for name in task_name.split("-")}
_PAIRS = [
    {"title": "Bottle and basket", "base": "basket", "item": "bottle"},
    {"title": "Chair and table", "base": "table", "item": "chair"},
    {"title": "Bottle and coffee", "base": "Coffee", "item": "bottle"},
]


def create_examples_router() -> APIRouter:
    router = APIRouter(prefix="/examples", include_in_schema=False)

    @router.get("")
    async def list_examples() -> dict[str, list[dict[str, Any]]]:
        return {"photos": [example._asdict() for example in SAMPLE_IMAGES], "pairs": _PAIRS}

    @router.get("/{name}")
    @run_in_worker
    def get_example(name: str) -> ImageResponse:
        if name in _TASK_NAMES_BY_OBJECT:
            return ImageResponse.from_pixels(_render_objects(_TASK_NAMES_BY_OBJECT[name])[name])
        for example in SAMPLE_IMAGES:
            if example.title == name:
                return ImageResponse.from_pixels(example.read_pixels())
        raise HTTPException(404, f"No example is named '{name}'; /examples lists them.")

    return router


@cache
def _render_objects(task_name: str) -> dict[str, np.ndarray]:
    """Return RGBA images of the task's base and item, by object name."""
    task, rng = TASKS[task_name], make_keyed_rng(_SEED, "example")
    scene = None
    while scene is None:  # rejection sampling: not every bottle fits every basket
        scene = task.build_scene(task.base.make_mesh(rng), task.item.make_mesh(rng), _AZIMUTH, rng)
    item_name, base_name = task_name.split("-")
    return {
        base_name: render_centered(scene.base, _RESOLUTION),
        item_name: render_centered(scene.item, _RESOLUTION),
    }
