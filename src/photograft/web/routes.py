"""The handlers under `/api`. Their docstrings are the descriptions in the OpenAPI document."""

import json
from typing import Annotated, Literal

import numpy as np
from fastapi import APIRouter, Form, HTTPException, Query
from PIL import Image

from photograft.errors import UsageError
from photograft.io.coordinates import parse_coordinates
from photograft.web.middleware import run_in_worker
from photograft.web.registry import UNTRAINED, ModelRegistry
from photograft.web.schemas import (
    ColorField,
    CutterField,
    DraftResponse,
    DraftTransform,
    FormatField,
    ImageField,
    ImageResponse,
    ModelField,
    parse_box,
    parse_css_color,
    parse_rgba,
    read_upload,
)
from photograft.web.sessions import Draft, DraftCache

_MAX_DRAFT_COUNT, _MAX_DRAFT_BYTES = 16, 600 * 10**6


def create_inference_router(models: ModelRegistry) -> APIRouter:
    """Return the routes `/models`, `/cut` and `/compose`."""
    router = APIRouter()

    @router.get("/models", summary="List the loaded models")
    async def list_models() -> dict[str, list[str]]:
        """The names of the cutters and of the composers. The first of each is the default."""
        return {"cutters": models.cutters.names, "composers": models.composers.names}

    @router.post("/cut", summary="Cut the objects out of an image", response_class=ImageResponse)
    @run_in_worker
    def cut(
        file: ImageField,
        model: ModelField = None,
        quality: Annotated[
            Literal["best", "fast"] | None,
            Form(description="best (SAM 2.1 and matting) or fast. The default is best only for `untrained`."),
        ] = None,
        box: Annotated[str | None, Form(description="x0,y0,x1,y1 around the target object.")] = None,
        point: Annotated[list[str] | None, Form(description="x,y of a part to keep. Repeatable.")] = None,
        exclude: Annotated[list[str] | None, Form(description="x,y of a part to remove. Repeatable.")] = None,
        crop: Annotated[bool, Form(description="Crop the result to its object.")] = False,
        result: Annotated[Literal["cutout", "mask"], Form(description="The image to return.")] = "cutout",
        format: FormatField = "png",
        background: ColorField = None,
    ) -> ImageResponse:
        """The header X-Confidence ranges from 0 (no object) to 1. X-Box holds the object's box."""
        cutter = models.cutters.get_model(model)
        box_prompt, color = parse_box("box", box), parse_css_color("background", background)
        points = [parse_coordinates("point", text, "point") for text in point or ()]
        excluded_points = [parse_coordinates("exclude", text, "point") for text in exclude or ()]
        cutter = cutter.copy_with_quality(quality) if quality else cutter
        image = read_upload("file", file)
        try:
            cutout = cutter.cut(image, box_prompt, points=points, exclude=excluded_points)
        except UsageError as error:
            raise UsageError(str(error).replace("`points`", "`point`")) from error
        headers = {"X-Confidence": f"{cutout.confidence:.3f}", "X-Box": ",".join(map(str, cutout.box or ()))}
        cutout = cutout.cropped() if crop else cutout
        pixels = cutout.mask if result == "mask" else cutout.pixels
        return ImageResponse.from_pixels(pixels, format, color, headers)

    @router.post("/compose", summary="Composite an item with a base", response_class=ImageResponse)
    @run_in_worker
    def compose(
        base: ImageField,
        item: ImageField,
        model: ModelField = None,
        cutter: CutterField = UNTRAINED,
        at: Annotated[
            str | None, Form(description="x0,y0,x1,y1 of the item on the base. Required without a model.")
        ] = None,
        keep_shape: Annotated[bool, Form(description="Preserve the item's aspect ratio in the box.")] = False,
        relight: Annotated[bool, Form(description="Harmonize the item's color and lighting.")] = True,
        shadow: Annotated[bool, Form(description="Add a contact shadow, if the model learned one.")] = True,
        turn: Annotated[bool, Form(description="Match the base's viewpoint, if the model can.")] = True,
        mirror: Annotated[bool, Form(description="Allow turning to mirror the item.")] = False,
        refine: Annotated[bool, Form(description="Run test-time optimization on this input first.")] = False,
        result: Annotated[
            Literal["composite", "labels", "heatmap"], Form(description="The image to return.")
        ] = "composite",
        format: FormatField = "png",
        background: ColorField = None,
    ) -> ImageResponse:
        """The header X-Placement holds JSON: the item's box, its score, and the matrices of base and item."""
        composer = models.composers.get_model(model)
        box, color = parse_box("at", at), parse_css_color("background", background)
        if result == "labels" and format == "jpeg":
            raise UsageError("`format=jpeg` is lossy and would corrupt the label map of `result=labels`.")
        if mirror:
            composer.validate_mirror(turn, box)
        inputs = read_upload("base", base), models.cut_item(read_upload("item", item), cutter)
        if result == "heatmap":
            heatmap = composer.pair(*inputs, turn=turn, mirror=mirror).heatmap()
            return ImageResponse.from_pixels(np.asarray(heatmap), format)
        composite = composer.compose(
            *inputs,
            box,
            relight=relight,
            shadow=shadow,
            keep_shape=keep_shape,
            turn=turn,
            mirror=mirror,
            refine=refine,
        )
        pixels = composite.labels if result == "labels" else composite.pixels
        placement_json = json.dumps(vars(composite.placement), default=lambda array: array.tolist())
        return ImageResponse.from_pixels(pixels, format, color, {"X-Placement": placement_json})

    return router


def create_rembg_router(models: ModelRegistry) -> APIRouter:
    """Return the route `/remove`, which is compatible with the clients of rembg's server."""
    router = APIRouter()

    @router.post("/remove", summary="Remove the background (rembg-compatible)", response_class=ImageResponse)
    @run_in_worker
    def remove_background(
        file: ImageField,
        model: Annotated[
            str, Form(description="A cutter. Any other name, such as u2net, selects the default.")
        ] = "",
        om: Annotated[bool, Form(description="Return only the mask.")] = False,
        bgc: Annotated[str | None, Form(description="A background color: r,g,b or r,g,b,a.")] = None,
        bgc_in_url: Annotated[str | None, Query(alias="bgc", description="The same, in the URL.")] = None,
    ) -> ImageResponse:
        """rembg's a, af, ab, ae, ppm and extras are accepted and have no effect."""
        cutter = models.cutters.get_model(model if model in models.cutters.names else None)
        color = parse_rgba("bgc", text) if (text := bgc or bgc_in_url) else None
        cutout = cutter.cut(read_upload("file", file))
        pixels = cutout.mask if om else cutout.pixels
        if color and not om:
            pixels = np.asarray(
                Image.alpha_composite(Image.new("RGBA", cutout.image.size, color), cutout.image)
            )
        return ImageResponse.from_pixels(pixels)

    @router.get("/remove", include_in_schema=False)
    async def reject_url_request() -> None:
        raise HTTPException(405, "This server fetches no URLs; POST the image as `file`.", {"Allow": "POST"})

    return router


def create_drafts_router(models: ModelRegistry) -> APIRouter:
    """Return the routes under `/drafts`: upload a base and an item once, then render them repeatedly."""
    router, cache = APIRouter(prefix="/drafts"), DraftCache(_MAX_DRAFT_COUNT, _MAX_DRAFT_BYTES)

    def require_draft(draft_id: str) -> Draft:
        if draft := cache.get_draft(draft_id):
            return draft
        raise HTTPException(404, "No draft has this `id`. It may have been evicted; create it again.")

    @router.post("", summary="Create a draft")
    @run_in_worker
    def create_draft(
        base: ImageField, item: ImageField, model: ModelField = None, cutter: CutterField = UNTRAINED
    ) -> DraftResponse:
        """Returns its id and the suggested box. The server evicts the least recently used drafts."""
        composer = models.composers.get_model(model)
        inputs = read_upload("base", base), models.cut_item(read_upload("item", item), cutter)
        draft = Draft(composer, *inputs, is_trained=composer is not models.composers.get_model(UNTRAINED))
        return DraftResponse(
            id=cache.add_draft(draft),
            box=draft.box,
            stage=draft.bounds,
            zooms=draft.zoom_range,
            has_heatmap=draft.heatmap is not None,
        )

    @router.post("/{id}/preview", summary="Render a draft at low resolution", response_class=ImageResponse)
    @run_in_worker
    def render_preview(id: str, transform: DraftTransform) -> ImageResponse:
        """X-Extent holds the image's box in base pixels, and X-Score the placement score, both as JSON."""
        composite, extent = require_draft(id).render_preview(transform)
        headers = {"X-Extent": json.dumps(extent), "X-Score": json.dumps(composite.placement.score)}
        file_format = "png" if composite.pixels.shape[2] == 4 else "jpeg"
        return ImageResponse.from_pixels(composite.pixels, file_format, headers=headers)

    @router.post("/{id}/picture", summary="Render a draft at full size", response_class=ImageResponse)
    @run_in_worker
    def render_full_size(id: str, transform: DraftTransform) -> ImageResponse:
        return ImageResponse.from_pixels(require_draft(id).render_full_size(transform).pixels)

    @router.get("/{id}/heatmap", summary="Get a draft's placement heatmap", response_class=ImageResponse)
    @run_in_worker
    def get_heatmap(id: str) -> ImageResponse:
        if (pixels := require_draft(id).heatmap) is None:
            raise HTTPException(404, "This draft has no heatmap; create it with a trained `model`.")
        return ImageResponse.from_pixels(pixels, "jpeg")

    @router.delete("/{id}", summary="Delete a draft", status_code=204)
    async def delete_draft(id: str) -> None:
        cache.remove_draft(id)

    return router
