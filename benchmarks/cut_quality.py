"""A cutter's IoU on the held-out half of a test set, and how well its confidence detects the worst masks."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from common import HELD_OUT, create_parser, report_metrics, reset_directory, score_predictions, train_model
from PIL import Image

from photograft import Cutter
from photograft.evaluation.metrics import compute_mask_metrics
from photograft.image.codecs import write_image
from photograft.inference.sam_predictor import compute_depth
from photograft.io.images import read_mask
from photograft.parallel import get_worker_count


def build_training_set(source, destination, image_count):
    """Copy the first `image_count` images. If `source` has fewer, random crops supply the remainder."""
    paths, rng = sorted(source.iterdir()), np.random.default_rng(0)
    for index in range(image_count):
        path = paths[index % len(paths)]
        if index < len(paths):
            shutil.copy(path, destination)
            continue
        image = Image.open(path).convert("RGB")
        box = np.add(rng.uniform(0, 0.08, 4), (0, 0, 0.92, 0.92)) * (image.size * 2)
        image.crop(tuple(box)).save(destination / f"{index}.jpg", quality=92)
    return destination


def simulate_click(mask, truth):
    """Return the deepest point of any error, as interactive-segmentation papers do, and its keyword."""
    errors = [(truth == 255) & (mask <= 127), (truth == 0) & (mask > 127)]
    depths = np.array([compute_depth(error) for error in errors])
    kind, y, x = np.unravel_index(depths.argmax(), depths.shape)
    return (x, y), "exclude" if kind else "points"


def cut_image(cutter, path, truth, click_count):
    if not click_count:
        return [cutter.cut(path)]
    session, prompts = cutter.open_session(path), {"points": [], "exclude": []}
    cutouts = [session.cut()]
    for _ in range(click_count):
        point, name = simulate_click(cutouts[-1].mask, truth)
        prompts[name].append(point)
        cutouts.append(session.cut(**prompts))
    return cutouts


def summarize_results(ious, confidences):
    """`ious` is (images, clicks + 1). Recall is the fraction of the worst 10% in the least confident 20%."""
    failures, flagged = np.argsort(ious[:, 0])[: len(ious) // 10], np.argsort(confidences)[: len(ious) // 5]
    return {
        "images": len(ious),
        "iou": float(ious[:, 0].mean()),
        "median_iou": float(np.median(ious[:, 0])),
        "failure_recall": float(np.isin(failures, flagged).mean()),
        **{f"iou_after_{count}_clicks": float(ious[:, count].mean()) for count in range(1, ious.shape[1])},
    }


def main():
    parser = create_parser(__doc__)
    parser.add_argument("set")
    parser.add_argument("--time", default="5m", help="0 for no training")
    parser.add_argument("--photos", dest="image_count", type=int, help="the number of training images")
    parser.add_argument("--adversarial-share", type=float)
    parser.add_argument("--quality", choices=("best", "fast"))
    parser.add_argument("--clicks", type=int, default=0, help="the number of simulated corrections")
    args = parser.parse_args()
    name_parts = args.set, args.time, args.image_count, args.adversarial_share, args.quality
    name = "-".join(str(part) for part in name_parts if part is not None)
    data_directory, output_directory = args.data / "cut" / args.set, reset_directory(args.out / name)
    model_directory, mask_directory = output_directory / "model", output_directory / "masks"
    metrics = {}
    if args.time != "0":
        train_directory, config_path = data_directory / "train", output_directory / "settings.toml"
        if args.image_count:
            subset_directory = reset_directory(output_directory / "photos")
            train_directory = build_training_set(train_directory, subset_directory, args.image_count)
        fraction = args.adversarial_share
        config_path.write_text("" if fraction is None else f"adversarial_share = {fraction}")
        metrics = train_model("cutter", train_directory, model_directory, args.time, "--config", config_path)
    torch.set_num_threads(1)
    cutter = Cutter.load(model_directory, quality=args.quality) if metrics else Cutter(quality=args.quality)

    truth_directory = reset_directory(output_directory / "truth")

    def measure_image(path):
        truth = read_mask(shutil.copy(data_directory / "truth" / f"{path.stem}.png", truth_directory))
        cutouts = cut_image(cutter, path, truth, args.clicks)
        write_image(mask_directory / f"{path.stem}.png", cutouts[0].mask)
        return [compute_mask_metrics(cutout.mask, truth)["iou"] for cutout in cutouts], cutouts[0].confidence

    with ThreadPoolExecutor(get_worker_count()) as pool:
        results = list(pool.map(measure_image, sorted((data_directory / "test").iterdir())[HELD_OUT]))
    ious, confidences = map(np.array, zip(*results, strict=True))
    score = score_predictions(args.data, "cut", mask_directory, truth_directory)
    report_metrics(name, score=score, **summarize_results(ious, confidences), **metrics)


if __name__ == "__main__":
    main()
