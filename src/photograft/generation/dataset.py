"""On-the-fly generation as a torch `Dataset`."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset
from torchvision import tv_tensors

from photograft.errors import UsageError
from photograft.generation.scenes import SceneGenerator
from photograft.generation.settings import SceneSettings, validate_image_count
from photograft.generation.sources import PathLike, SourceFiles
from photograft.generation.split import TRAIN, VAL, get_split
from photograft.image.geometry import get_image_size
from photograft.progress import Progress

DetectionSample = tuple[tv_tensors.Image, dict[str, Any]]


class GeneratedDataset(Dataset[DetectionSample]):
    """The samples that `generate_dataset` would write, in the format of torchvision's detection models.

    Args:
        bases: Directory of base images.
        items: Directory of item images, with one subdirectory per category.
        count: Number of images in both splits together, from 1 to 1,000,000.
        models: Composer directories. Items of other categories are placed at random.
        cutter: Directory of the cutter for items without alpha. The default is the untrained cutter.
        annotations: COCO file with the existing labels of the bases.
        split: "train" or, if the option `val` is set, "val".
        transforms: Applied to each `(image, target)`.
        device: For composers and cutters. The default is the CPU, since a forked worker cannot use CUDA.
        progress: Receives messages and skipped files.
        **options: The fields of `SceneSettings`.
    """

    def __init__(
        self,
        bases: PathLike,
        items: PathLike,
        count: int,
        *,
        models: PathLike | Sequence[PathLike] = (),
        cutter: PathLike | None = None,
        annotations: PathLike | None = None,
        split: str = TRAIN,
        transforms: Callable[[tv_tensors.Image, dict[str, Any]], DetectionSample] | None = None,
        device: str = "cpu",
        progress: Progress | None = None,
        **options: Any,
    ) -> None:
        settings = SceneSettings.from_options(**options)
        validate_image_count(count)
        if split not in (TRAIN, VAL):
            raise UsageError(f"`split` must be '{TRAIN}' or '{VAL}', got {split!r}.")
        is_in_split = (get_split(index, settings.val)[0] == split for index in range(count))
        self._image_indices = np.flatnonzero(np.fromiter(is_in_split, bool))
        if not self._image_indices.size:
            raise UsageError(f"The {split} split is empty with `count={count}` and `val={settings.val}`.")
        sources = SourceFiles.from_paths(bases, items, annotations, models, cutter)
        self._generator = SceneGenerator(sources, settings, device, progress or Progress())
        self.transforms = transforms
        # torchvision reserves label 0 for the background, so ids below 1 move past the highest id.
        category_ids = self._generator.categories.names
        unused_labels = itertools.count(max(0, *category_ids) + 1)
        self._labels_by_category_id = {
            category_id: category_id if category_id > 0 else next(unused_labels)
            for category_id in category_ids
        }

    @property
    def categories(self) -> dict[int, str]:
        """The category name for each value of a target's `labels`."""
        names = self._generator.categories.names
        labels = self._labels_by_category_id
        return dict(sorted((label, names[category_id]) for category_id, label in labels.items()))

    def __len__(self) -> int:
        return len(self._image_indices)

    def __getitem__(self, index: int) -> DetectionSample:
        """Generate the sample at `index` within the split.

        Returns:
            The RGB image (3, H, W) uint8, and a target with `boxes` (N, 4) float32 as XYXY pixels, `masks`
            (N, H, W) uint8 in {0, 1}, `labels` and `iscrowd` (N,) int64, `area` (N,) float32 and `image_id`.
        """
        image_index = int(self._image_indices[index])
        (scene,) = self._generator.generate_scenes([image_index])
        labels, (width, height) = scene.labels, get_image_size(scene.pixels)
        masks = np.zeros((len(labels), height, width), np.uint8)
        for mask, label in zip(masks, labels, strict=True):
            mask[:] = label.to_full_mask((width, height))
        boxes = torch.tensor([label.box_xyxy for label in labels], dtype=torch.float32).reshape(-1, 4)
        image = tv_tensors.Image(torch.from_numpy(scene.pixels).permute(2, 0, 1).contiguous())
        target = {
            "image_id": image_index + 1,
            "boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=(height, width)),
            "masks": tv_tensors.Mask(torch.from_numpy(masks)),
            "labels": torch.tensor(
                [self._labels_by_category_id[label.category_id] for label in labels], dtype=torch.int64
            ),
            "area": torch.tensor([label.area for label in labels], dtype=torch.float32),
            "iscrowd": torch.tensor([label.is_crowd for label in labels], dtype=torch.int64),
        }
        return self.transforms(image, target) if self.transforms else (image, target)
