"""The server's latency and correctness under load, and the agreement of ONNX exports with the library."""

import os
import shutil
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from common import create_parser, report_metrics, reset_directory, run_photograft, start_server
from playwright.sync_api import sync_playwright

from photograft import Composer, Cutter
from photograft.image.codecs import encode_image, write_image
from photograft.image.geometry import get_image_size
from photograft.image.masks import ITEM_LABEL, compute_mask_iou
from photograft.image.resample import compute_size_for_area, resize_image, warp_rgba
from photograft.io.images import read_image

CLIENT_COUNT, REQUEST_COUNT, KEY_PRESS_COUNT, COMPARISON_COUNT = 8, 500, 30, 40
# Milliseconds from a key press to the frame after the one that paints the new image.
KEY_LATENCY_SCRIPT = """(key) => new Promise((resolve) => {
    const start = performance.now();
    const onLoad = () => requestAnimationFrame(() => setTimeout(() => resolve(performance.now() - start)));
    document.querySelector("#composite").addEventListener("load", onLoad, { once: true });
    document.querySelector("#frame").dispatchEvent(new KeyboardEvent("keydown", { key, shiftKey: true }));
})"""


def read_resized_image(path, megapixels):
    image = read_image(path)
    return resize_image(image, compute_size_for_area(get_image_size(image), 1000 * megapixels**0.5))


def benchmark_cut_latency(client, image_paths):
    latencies = []
    for path in image_paths[:41]:
        jpeg, start_time = encode_image(read_resized_image(path, 1), ".jpg"), time.perf_counter()
        client.post("/api/cut", files={"file": jpeg}).raise_for_status()
        latencies.append(1000 * (time.perf_counter() - start_time))
    cold, *warm = latencies
    report_metrics("api-cut", median_ms=statistics.median(warm), worst_ms=max(warm), first_ms=cold)


def benchmark_move_latency(client, pair, directory):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(f"{client.base_url}/#compose")
        page.wait_for_selector("#compose-view")
        for name, path in zip(("base", "item"), pair, strict=True):
            write_image(directory / f"{name}.png", read_resized_image(path, 24))
        start_time = time.perf_counter()
        for name in ("base", "item"):
            page.set_input_files(f"#{name}", directory / f"{name}.png")
        page.wait_for_selector("#frame", timeout=300_000)
        first_image_seconds = time.perf_counter() - start_time
        keys = ["ArrowLeft", "+", "ArrowUp", "ArrowRight", "-", "ArrowDown"]
        latencies = [
            page.evaluate(KEY_LATENCY_SCRIPT, keys[index % len(keys)]) for index in range(KEY_PRESS_COUNT)
        ]
        start_time = time.perf_counter()
        with page.expect_download(timeout=300_000):
            page.click("#compose-download")
        download_seconds = time.perf_counter() - start_time
    report_metrics(
        "move-at-24-megapixels", median_ms=statistics.median(latencies), worst_ms=max(latencies),
        first_picture_seconds=first_image_seconds, download_seconds=download_seconds,
    )  # fmt: skip


def run_load_test(client, server_pid, image_paths, pairs):
    """A response is correct if it equals the response to the same request sent in isolation."""
    valid = [("/api/cut", {"file": path.read_bytes()}, {}) for path in image_paths[:20]]
    valid += [("/api/remove", {"file": path.read_bytes()}, {}) for path in image_paths[20:30]]
    for base_path, item_path in pairs[:15]:
        valid.append(("/api/compose", {"base": base_path.read_bytes(), "item": item_path.read_bytes()}, {}))
    encoded = image_paths[0].read_bytes()
    invalid = [("/api/cut", {"file": data}, {}) for data in (b"", b"words", encoded[: len(encoded) // 2])]
    invalid += [("/api/cut", {"file": encoded}, {"model": "none"}), ("/api/compose", {"base": encoded}, {})]
    requests = valid + invalid

    def send_request(index):
        route, files, fields = requests[index]
        response = client.post(route, files=files, data=fields)
        return response.status_code, response.content

    def check_request(index):
        response = send_request(index)
        return response[0], response == expected[index]

    expected = [send_request(index) for index in range(len(requests))]
    assert [status // 100 for status, _ in expected] == [2] * len(valid) + [4] * len(invalid)
    assert len(set(expected)) == len(expected)
    rng = np.random.default_rng(0)
    indices = [
        *rng.choice(len(valid), REQUEST_COUNT * 9 // 10),
        *len(valid) + rng.choice(len(invalid), REQUEST_COUNT // 10),
    ]
    results, megabytes, start_time = [], [], time.perf_counter()
    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        for result in pool.map(check_request, rng.permutation(indices)):
            results.append(result)
            if len(results) % 100 == 0:
                megabytes.append(
                    int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(server_pid)])) // 1000
                )
    status_classes = [status // 100 for status, _ in results]
    report_metrics(
        "load", right=sum(is_correct for _, is_correct in results), of=REQUEST_COUNT,
        refused=status_classes.count(4), failed=status_classes.count(5),
        per_second=REQUEST_COUNT / (time.perf_counter() - start_time), megabytes_each_100=megabytes,
    )  # fmt: skip


def create_onnx_session(model_directory, output_directory):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    run_photograft("export", model_directory, "-o", output_directory / "model.onnx")
    return onnxruntime.InferenceSession(output_directory / "model.onnx")


def compare_cutter(model_directory, image_paths, output_directory):
    session = create_onnx_session(model_directory, output_directory)
    cutter, ious = Cutter.load(model_directory), []
    for image in map(read_image, image_paths[:COMPARISON_COUNT]):
        (mask,) = session.run(["mask"], {"photo": image})
        ious.append(compute_mask_iou(mask > 127, cutter.cut(image).mask > 127))
    report_metrics(
        "onnx-cutter", model=str(model_directory), mean_iou=float(np.mean(ious)), least_iou=min(ious)
    )


def compare_composer(model_directory, pairs, output_directory):
    """Compare the item's visible mask, with each runtime's own placement and with a fixed box."""
    session = create_onnx_session(model_directory, output_directory)
    composer, predicted_box_ious, fixed_box_ious = Composer.load(model_directory), [], []
    for pair in pairs[:COMPARISON_COUNT]:
        base, item = map(read_image, pair)
        pairing = composer.pair(base, item, turn=False)
        for ious, box in ((predicted_box_ious, None), (fixed_box_ious, pairing.placements()[0].box)):
            inputs = {"base": base, "item": item} | ({"at": np.float32(box)} if box else {})
            matrix, visibility = session.run(["matrix", "visibility"], inputs)
            composite = pairing.compose(box)
            x, y = composite.placement.base[:, 2].astype(int)
            expected = composite.labels[y : y + base.shape[0], x : x + base.shape[1]] == ITEM_LABEL
            ious.append(compute_mask_iou(compute_visible_item_mask(base, item, matrix, visibility), expected))
    report_metrics(
        "onnx-composer", model=str(model_directory), mean_iou=float(np.mean(predicted_box_ious)),
        least_iou=min(predicted_box_ious), mean_iou_in_given_box=float(np.mean(fixed_box_ious)),
    )  # fmt: skip


def compute_visible_item_mask(base, item, matrix, visibility):
    """Derive the item's boolean label mask from the ONNX outputs, as a client of the export would."""
    item_alpha = warp_rgba(item, matrix.astype(float), get_image_size(base))[..., 3] / 255
    base_alpha, in_front = base[..., 3] / 255 if base.shape[2] == 4 else 1, visibility / 255
    item_weight = item_alpha * (1 - (1 - in_front) * base_alpha)
    base_weight = base_alpha * (1 - in_front * item_alpha)
    return (item_weight > base_weight) & (item_weight + base_weight >= 0.5)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--cutter", type=Path, required=True, help="a model directory")
    parser.add_argument("--photos", dest="dataset", default="horses", help="the cutter's set under DATA/cut")
    parser.add_argument("--composer", type=Path, required=True, help="a model directory")
    parser.add_argument("--pairs", type=Path, required=True, help="a directory with bases/ and items/")
    parser.add_argument("--only", choices=["server", "onnx"])
    args = parser.parse_args()
    output_directory = reset_directory(args.out / "web")
    image_paths = sorted((args.data / "cut" / args.dataset / "test").iterdir())
    pairs = list(zip(*(sorted((args.pairs / role).iterdir()) for role in ("bases", "items")), strict=True))
    if args.only != "onnx":
        with start_server(args.cutter, args.composer) as (client, server_pid):
            benchmark_cut_latency(client, image_paths)
            run_load_test(client, server_pid, image_paths, pairs)
            benchmark_move_latency(client, pairs[0], output_directory)
    if args.only != "server":
        compare_cutter(args.cutter, image_paths, output_directory)
        compare_composer(args.composer, pairs, output_directory)


if __name__ == "__main__":
    main()
