"""The page, in a real browser."""

import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from photograft.web.registry import ModelRegistry
from tests.helpers.images import draw_ball_image
from tests.helpers.scenes import compute_box, draw_boot, draw_marker_scene, load_image
from tests.web.helpers import clear_transparent_pixels, encode_png, serve_app

pytestmark = pytest.mark.slow
expect.set_options(timeout=60_000)
DROP_FILE_SCRIPT = """([selector, name, bytes]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    document.querySelector(selector).dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("there is no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser):
    """A page that must raise no error and make no cross-origin request."""
    page, urls, errors = browser.new_page(), [], []
    page.on("request", lambda request: urls.append(request.url.removeprefix("blob:")))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: "Security Policy" in message.text and errors.append(message.text))
    yield page
    page.close()
    assert errors == []
    assert len({url.split("/")[2] for url in urls}) == 1


def open_view(page, client, view):
    page.goto(f"{client.base_url}/#{view}")
    expect(page.locator(f"#{view}-view")).to_be_visible()
    return page.locator(f"#{view}-view .status")


def download_image(page, button):
    with page.expect_download() as download:
        page.get_by_role("button", name=button).click()
    return download.value.suggested_filename, load_image(download.value.path())


def test_cut_view_downloads_cutout_and_reports_invalid_file(page, client, models):
    status, image = open_view(page, client, "cut"), draw_ball_image(7)[0]
    expect(page.locator("#cut-model option")).to_have_text(["model", "untrained"])
    page.evaluate(DROP_FILE_SCRIPT, ["#cut-view .viewport", "<b>ball.jpg", list(encode_png(image))])
    expect(status).to_contain_text("160 × 120 pixels")
    expect(page.get_by_alt_text("The cutout")).to_be_visible()
    name, pixels = download_image(page, "Download PNG")
    assert name.endswith("ball-cut.png")
    assert np.array_equal(
        pixels, clear_transparent_pixels(models.cutters.get_model("model").cut(image).pixels)
    )

    page.evaluate(DROP_FILE_SCRIPT, ["#cut-view .dropzone", "<b>notes.txt", list(b"plain words")])
    expect(status).to_contain_text("'<b>notes.txt' is not an image")
    expect(page.get_by_role("button", name="Download PNG")).to_be_disabled()
    page.get_by_role("button", name="Cat").click()
    expect(status).to_contain_text("451 × 300 pixels")


def test_transform_box_follows_pointer_and_keyboard(page, client):
    status, base = open_view(page, client, "compose"), draw_marker_scene()
    with page.expect_response("**/api/drafts") as draft_response:
        for name, pixels in {"base": base, "item": draw_boot(4)}.items():
            page.set_input_files(
                f"#{name}", {"name": "a.png", "mimeType": "image/png", "buffer": encode_png(pixels)}
            )
    expect(status).to_contain_text("Fit")
    expect(page.locator("#heatmap")).to_be_visible()
    box_element, canvas = page.locator("#transform-box"), page.locator("#compose-canvas").bounding_box()
    zoom, initial_source = canvas["width"] / 96, page.locator("#composite").get_attribute("src")

    def get_box():
        box = box_element.bounding_box()
        corner = np.array([box["x"] - canvas["x"], box["y"] - canvas["y"]])
        return np.array([*corner, *corner + np.array([box["width"], box["height"]])]) / zoom

    def simulate_drag(start, delta):
        x, y = np.multiply(start, zoom) + np.array([canvas["x"], canvas["y"]])
        page.mouse.move(x, y)
        page.mouse.down()
        page.mouse.move(x + delta[0] * zoom, y + delta[1] * zoom, steps=2)
        page.mouse.up()

    suggested = get_box()
    assert suggested == pytest.approx(draft_response.value.json()["box"], abs=0.1)
    simulate_drag((suggested[:2] + suggested[2:]) / 2, (-15, 5))
    assert get_box() == pytest.approx(suggested + np.array([-15, 5] * 2), abs=0.3)
    expect(page.locator("#composite")).not_to_have_attribute("src", initial_source)
    simulate_drag(get_box()[2:], (suggested[2:] - suggested[:2]) / 4)
    assert get_box()[2] - get_box()[0] == pytest.approx(1.5 * (suggested[2] - suggested[0]), abs=0.5)

    client.delete(f"/api/drafts/{draft_response.value.json()['id']}")  # simulate eviction
    before = get_box()
    box_element.press("Shift+ArrowRight")
    assert get_box() == pytest.approx(before + np.array([2.4, 0] * 2), abs=0.1)
    pixels = download_image(page, "Download at full size")[1]
    assert compute_box(pixels[..., 0] // 2 > pixels[..., 1]) == pytest.approx(get_box(), abs=1.5)
    page.get_by_role("button", name="Back to the suggestion").press("Enter")
    assert get_box() == pytest.approx(suggested, abs=0.1)


def test_example_composes_without_model_and_api_view_lists_fields(page):
    with serve_app(ModelRegistry([], "cpu")) as client:
        status = open_view(page, client, "compose")
        page.get_by_role("button", name="Bottle and basket").press("Enter")
        expect(status).to_contain_text("the item goes in front")
        expect(page.locator("#transform-box")).to_be_visible()
        expect(page.locator("#heatmap")).to_be_hidden()
        page.get_by_role("link", name="API").press("Enter")
        expect(page.get_by_role("heading", name="POST /api/compose")).to_be_visible()
        expect(page.get_by_role("cell", name="keep_shape")).to_be_visible()
