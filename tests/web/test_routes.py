"""The cut, compose and rembg routes."""

import json
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from photograft.errors import ModelError
from photograft.models import pretrained
from photograft.web.registry import ModelRegistry
from tests.helpers.images import draw_ball_image
from tests.helpers.random_models import save_paper_composer, save_paper_cutter
from tests.helpers.scenes import draw_block, draw_boot, draw_marker_scene, save_image
from tests.test_manual import ROOT, extract_code_blocks
from tests.web.helpers import clear_transparent_pixels, decode_image, encode_png, post_form, serve_app

pytestmark = pytest.mark.slow
IMAGE = draw_ball_image(7)[0]
PAIR = {"base": draw_marker_scene(), "item": draw_boot(2)}


@pytest.fixture(scope="module")
def cutout(models):
    return models.cutters.get_model("model").cut(IMAGE)


def test_cut_matches_library(client, cutout):
    response = post_form(client, "/api/cut", file=IMAGE)
    assert np.array_equal(decode_image(response), clear_transparent_pixels(cutout.pixels))
    assert float(response.headers["X-Confidence"]) == pytest.approx(cutout.confidence, abs=1e-3)
    assert response.headers["X-Box"] == "{},{},{},{}".format(*cutout.box)


def test_cut_applies_result_crop_format_background_and_box(client, models, cutout):
    assert np.array_equal(
        decode_image(post_form(client, "/api/cut", file=IMAGE, result="mask", crop=True)),
        cutout.cropped().mask,
    )
    response = post_form(client, "/api/cut", file=IMAGE, format="webp", background="#00f")
    assert response.headers["Content-Type"] == "image/webp"
    assert decode_image(response)[0, 0].tolist() == [0, 0, 255]
    boxed = decode_image(post_form(client, "/api/cut", file=IMAGE, box="20,10,100,110", result="mask"))
    assert np.array_equal(boxed, models.cutters.get_model("model").cut(IMAGE, (20, 10, 100, 110)).mask)


def test_cut_applies_quality_and_repeated_clicks(client, models):
    fields = {"model": "untrained", "quality": "fast", "point": ["10,10", "150,10"], "exclude": "80,60"}
    mask = decode_image(post_form(client, "/api/cut", file=IMAGE, result="mask", **fields))
    cutter = models.cutters.get_model("untrained").copy_with_quality("fast")
    assert np.array_equal(mask, cutter.cut(IMAGE, points=[(10, 10), (150, 10)], exclude=[(80, 60)]).mask)
    assert (mask[10, 10], mask[10, 150], mask[60, 80]) == (255, 255, 0)


def test_cut_without_object_returns_zero_confidence(client):
    response = post_form(client, "/api/cut", file=np.full((40, 50, 3), 200, np.uint8))
    assert not decode_image(response).any()
    assert (float(response.headers["X-Confidence"]), response.headers["X-Box"]) == (0, "")


def test_compose_matches_library(client, models):
    composer = models.composers.get_model("marker-model")
    expected, response = composer.compose(**PAIR), post_form(client, "/api/compose", **PAIR)
    assert np.array_equal(decode_image(response), expected.pixels)
    assert json.loads(response.headers["X-Placement"])["item"] == expected.placement.item.tolist()
    assert np.array_equal(
        decode_image(post_form(client, "/api/compose", **PAIR, result="labels")), expected.labels
    )
    heatmap = decode_image(post_form(client, "/api/compose", **PAIR, result="heatmap"))
    assert np.array_equal(heatmap, composer.pair(**PAIR).heatmap())


def test_compose_cuts_item_with_selected_cutter(client, models, cutout):
    fields = {"model": "untrained", "cutter": "model", "at": "10,10,50,50"}
    expected = models.composers.get_model("untrained").compose(draw_marker_scene(), cutout, (10, 10, 50, 50))
    assert np.array_equal(
        decode_image(post_form(client, "/api/compose", base=draw_marker_scene(), item=IMAGE, **fields)),
        expected.pixels,
    )


def test_remove_accepts_rembg_fields(client, cutout):
    rembg_fields = {"model": "u2net", "a": True, "af": 240, "ab": 10, "ae": 10, "ppm": False, "extras": "{}"}
    assert np.array_equal(
        decode_image(post_form(client, "/api/remove", file=IMAGE, **rembg_fields)),
        clear_transparent_pixels(cutout.pixels),
    )
    assert np.array_equal(decode_image(post_form(client, "/api/remove", file=IMAGE, om=True)), cutout.mask)
    assert decode_image(post_form(client, "/api/remove?bgc=1,2,3,128", file=IMAGE))[0, 0].tolist() == [
        1,
        2,
        3,
        128,
    ]
    assert decode_image(post_form(client, "/api/remove", file=IMAGE, bgc="1,2,3"))[0, 0].tolist() == [
        1,
        2,
        3,
        255,
    ]


def test_remove_rejects_url(client):
    response = client.get("/api/remove", params={"url": f"{client.base_url}/examples/Cat"})
    assert response.status_code == 405
    assert "fetches no URLs" in response.json()["detail"]


@pytest.mark.parametrize(
    ("path", "fields", "status", "cause"),
    [
        ("cut", {"photo": IMAGE}, 400, "`file` .*required"),
        ("cut", {"file": "photo.png"}, 400, "`file`"),
        ("cut", {"file": b""}, 422, "`file` upload 'file.png' is empty"),
        ("cut", {"file": b"plain words"}, 422, "is not an image"),
        ("cut", {"file": encode_png(IMAGE)[:900]}, 422, "truncated"),
        ("cut", {"file": b"P6 20000 20000 255 "}, 422, "120 megapixels"),
        (
            "cut",
            {"file": IMAGE, "model": "marker-model"},
            400,
            r"`model` must name a cutter \(model, untrained\)",
        ),
        ("compose", PAIR | {"cutter": "missing"}, 400, "`cutter` must name a cutter"),
        ("cut", {"file": IMAGE, "quality": "good"}, 400, "`quality`"),
        ("cut", {"file": IMAGE, "point": ["5,5", "5"]}, 400, "`point` '5' is not a point"),
        ("cut", {"file": IMAGE, "point": "160,5"}, 400, "`point` must be x, y within"),
        ("cut", {"file": IMAGE, "exclude": ["5,5"] * 65}, 400, "at most 64"),
        ("cut", {"file": IMAGE, "format": "exr"}, 400, "`format`"),
        ("cut", {"file": IMAGE, "box": "1,2,3"}, 400, "`box` '1,2,3' is not a box"),
        (
            "cut",
            {"file": IMAGE, "background": str(ROOT / "docs/tasks.png")},
            400,
            "`background` must be a CSS color",
        ),
        ("cut", {"file": IMAGE, "background": "hsl(10,500%,30%)"}, 400, "`background` must be a CSS color"),
        ("remove", {"file": IMAGE, "bgc": "1,2,300"}, 400, "`bgc` must be r,g,b"),
        ("compose", PAIR | {"model": "untrained"}, 400, "pass a box as `at`"),
        ("compose", PAIR | {"at": "nan,0,5,5"}, 400, "expected the finite numbers"),
        ("compose", PAIR | {"at": "0,0,1e30,5"}, 400, "`at` must span at least one pixel"),
        ("compose", PAIR | {"item": draw_block() * 0}, 422, "fully transparent"),
        ("compose", PAIR | {"base": draw_boot(), "at": "90000,90000,90010,90010"}, 422, "nearer the base"),
        ("compose", PAIR | {"result": "labels", "format": "jpeg"}, 400, "label map"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_request_reports_cause(client, path, fields, status, cause):
    response = post_form(client, f"/api/{path}", **fields)
    assert response.status_code == status
    assert re.search(cause, response.json()["detail"])


@pytest.mark.parametrize(
    ("repository", "fields", "status"),
    [
        (pretrained.DINO, {"quality": "fast"}, 503),
        (pretrained.SAM2, {}, 503),
        (pretrained.SAM2, {"quality": "fast", "point": "80,60"}, 503),
        (pretrained.SAM2, {"quality": "fast"}, 200),
    ],
)
def test_missing_weights_return_503_when_needed(monkeypatch, repository, fields, status):
    fetch_weights = pretrained._fetch_weights

    def fetch_other_weights(name, revision):
        if name == repository:
            raise ModelError("The weights cannot be downloaded; connect once.")
        return fetch_weights(name, revision)

    monkeypatch.setattr(pretrained, "_fetch_weights", fetch_other_weights)
    with serve_app(ModelRegistry([], "cpu")) as client:
        response = post_form(client, "/api/cut", file=IMAGE, **fields)
    assert response.status_code == status
    assert status == 200 or response.json()["detail"].startswith("The weights")


def test_concurrent_requests_are_independent(client, models):
    bases = [draw_marker_scene(seed) for seed in range(16)]
    with ThreadPoolExecutor(8) as pool:
        responses = list(
            pool.map(lambda base: post_form(client, "/api/compose", base=base, item=draw_boot()), bases)
        )
    for base, response in zip(bases, responses, strict=True):
        assert np.array_equal(
            decode_image(response), models.composers.get_model().compose(base, draw_boot()).pixels
        )


def test_paper_preset_models_are_served(tmp_path):
    models = ModelRegistry(
        [save_paper_cutter(tmp_path / "cutter"), save_paper_composer(tmp_path / "composer")], "cpu"
    )
    pair = {"base": draw_block(40, 30, (0, 0, 200), margin=8), "item": draw_boot()}
    with serve_app(models) as client:
        mask = decode_image(post_form(client, "/api/cut", file=IMAGE, result="mask"))
        composite = decode_image(post_form(client, "/api/compose", **pair))
        draft = post_form(client, "/api/drafts", **pair).json()
        download = decode_image(client.post(f"/api/drafts/{draft['id']}/picture", json={}))
    assert np.array_equal(mask, models.cutters.get_model("cutter").cut(IMAGE).mask)
    assert np.array_equal(
        composite, clear_transparent_pixels(models.composers.get_model("composer").compose(**pair).pixels)
    )
    assert np.abs(download.astype(int) - composite).mean() < 1


def test_openapi_describes_routes_and_cdn_pages_are_disabled(client):
    api = client.get("/openapi.json").json()
    for name in ("cut", "compose", "remove"):
        operation = api["paths"][f"/api/{name}"]["post"]
        assert "multipart/form-data" in operation["requestBody"]["content"]
        assert set(operation["responses"]) == {"200", "4XX"}
        assert "image/png" in operation["responses"]["200"]["content"]
    schema = api["paths"]["/api/cut"]["post"]["requestBody"]["content"]["multipart/form-data"]["schema"]
    fields = api["components"]["schemas"][schema["$ref"].rpartition("/")[2]]["properties"]
    assert all(fields[name]["description"] for name in ("quality", "point", "exclude"))
    assert client.get("/docs").status_code == client.get("/redoc").status_code == 404


@pytest.mark.skipif(not shutil.which("curl"), reason="there is no curl on PATH")
def test_manual_examples_run(client, tmp_path, monkeypatch):
    for name, pixels in {
        "photo.jpg": IMAGE,
        "base.jpg": draw_marker_scene(),
        "item.png": draw_boot(),
    }.items():
        save_image(tmp_path / name, pixels)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    lines = re.findall(
        r"^curl .*", "".join(extract_code_blocks(ROOT / "docs/serving.md", "sh")), re.MULTILINE
    )
    assert len(lines) >= 3
    for line in lines:
        arguments = line.replace("http://127.0.0.1:7860", str(client.base_url)).split()
        subprocess.run([*arguments, "--fail", "--silent"], check=True)
        assert Path(arguments[-1]).read_bytes().startswith(b"\x89PNG")
