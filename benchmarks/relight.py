"""Harmonization error on real, unseen cars that are pasted back with their brightness and color perturbed."""

import cv2
import numpy as np
from common import create_parser, report_metrics
from PIL import Image

from photograft import Composer
from photograft.image.geometry import compute_mask_box
from photograft.io.images import read_mask

_MIN_AREA = 400  # pixels


def iter_cars(scene_directory):
    """Yield the scene (H, W, 3) uint8 and the boolean mask (H, W) of each connected car region."""
    for path in sorted((scene_directory / "images").iterdir()):
        scene = np.array(Image.open(path).convert("RGB"))
        truth = read_mask(scene_directory / "truth" / f"{path.stem}.png")
        label_count, labels = cv2.connectedComponents(truth // 255)
        for label in range(1, label_count):
            if (mask := labels == label).sum() >= _MIN_AREA:
                yield scene, mask


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--model", required=True)
    args = parser.parse_args()
    composer, errors = Composer.load(args.model), {}
    for scene, mask in iter_cars(args.data / "streets" / "scenes"):
        rng = np.random.default_rng(int(mask.sum()))
        alpha = mask * np.uint8(255)
        exponent = rng.uniform(-1, 1)
        color_cast = rng.uniform(0.85, 1.15, 3)
        for name, gain in {
            "exactly_2x": 2 ** np.sign(exponent) * color_cast,
            "up_to_2x": 2**exponent * color_cast,
            "up_to_1.4x": 1.4**exponent * color_cast,
            "unperturbed": 1,
        }.items():
            item = np.dstack([(scene * gain).round().clip(0, 255).astype(np.uint8), alpha])
            composites = (
                composer.compose(scene, item, compute_mask_box(alpha), relight=relight, shadow=False)
                for relight in (False, True)
            )
            errors.setdefault(name, []).append(
                [cv2.absdiff(composite.pixels, scene)[mask].mean() for composite in composites]
            )
    for name, pairs in errors.items():
        # The constants of `inference.harmonization` were tuned on the validation split.
        midpoint = len(pairs) // 2
        for split, subset in {"validation": pairs[:midpoint], "test": pairs[midpoint:], "all": pairs}.items():
            before, after = np.mean(subset, 0).tolist()
            report_metrics(f"relight-{name}", split=split, without=before, corrected=after, cars=len(subset))


if __name__ == "__main__":
    main()
