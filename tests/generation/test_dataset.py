"""`GeneratedDataset`."""

import pickle
from functools import partial

import numpy as np
import pytest
import torch
from torchvision import tv_tensors

from photograft import GeneratedDataset, generate_dataset
from photograft.errors import UsageError
from tests.generation.helpers import copy_marker_model, iter_labeled_images, write_coco, write_inputs
from tests.helpers.scenes import compute_box


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_samples_equal_written_files_also_in_workers(tmp_path, tmp_path_factory, capfd, request):
    write_inputs(tmp_path)
    directories, model = (
        (tmp_path / "bases", tmp_path / "items"),
        copy_marker_model("disc", tmp_path_factory, tmp_path / "m"),
    )
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # as in a worker, for the same rounding
    options = {"models": [model], "seed": 3, "val": 0.25}
    generate_dataset(*directories, 4, tmp_path / "out", png=True, **options)
    assert capfd.readouterr() == ("", "")
    train, val = (GeneratedDataset(*directories, 4, split=split, **options) for split in ("train", "val"))
    loader = torch.utils.data.DataLoader(train, num_workers=2, collate_fn=list)
    samples = [sample for (sample,) in loader] + list(pickle.loads(pickle.dumps(val)))  # as under spawn
    samples.sort(key=lambda sample: sample[1]["image_id"])
    written = iter_labeled_images(tmp_path / "out")
    for (image, target), (expected_image, masks) in zip(samples, written, strict=True):
        types = [type(value) for value in (image, target["boxes"], target["masks"])]
        assert types == [tv_tensors.Image, tv_tensors.BoundingBoxes, tv_tensors.Mask]
        assert np.array_equal(image.permute(1, 2, 0), expected_image)
        assert np.array_equal(target["masks"], [mask for _, mask in masks])
        assert target["boxes"].tolist() == [list(compute_box(mask)) for _, mask in masks]
        assert [train.categories[label] for label in target["labels"].tolist()] == [name for name, _ in masks]


def test_sample_without_objects_has_empty_tensors(tmp_path):
    write_inputs(tmp_path)
    _, target = GeneratedDataset(tmp_path / "bases", tmp_path / "items", 1, per_picture=0)[0]
    assert (target["boxes"].shape, target["masks"].shape) == ((0, 4), (0, 120, 160))


def test_dataset_never_yields_background_label(tmp_path):
    write_inputs(tmp_path, base_count=1)
    categories = [{"id": 0, "name": "car"}, {"id": 1, "name": "disc"}]
    path = write_coco(tmp_path / "coco.json", categories, [{"category_id": 0}, {"category_id": 1}])
    dataset = GeneratedDataset(tmp_path / "bases", tmp_path / "items", 1, annotations=path, per_picture=0)
    assert dataset.categories == {1: "disc", 2: "pair", 3: "ring", 4: "car"}
    assert dataset[0][1]["labels"].tolist() == [4, 1]


def test_dataset_count_is_limited(tmp_path):
    with pytest.raises(UsageError, match="between 1 and 1000000"):
        GeneratedDataset(tmp_path, tmp_path, 10**12)
