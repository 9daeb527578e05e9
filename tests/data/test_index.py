"""The cause that is reported when a COCO dataset has no usable instance."""

import numpy as np
import pytest

from photograft.data.index import index_dataset
from photograft.errors import DataError
from tests.helpers.images import save_coco, save_image

MASK = np.ones((120, 160), bool)


@pytest.mark.parametrize(
    ("objects", "expected"),
    [
        ({"b.jpg": [("ball", MASK)]}, r"lists 'b\.jpg'.*a\.png"),
        ({"a.png": [("crowd", MASK)]}, "all crowd regions"),
        ({"a.png": [("crate", MASK)]}, "no instance of that category"),
        ({"a.png": [], "b.jpg": [("ball", MASK)]}, r"missing images, such as 'b\.jpg'"),
    ],
)
def test_index_dataset_reports_why_no_instance_exists(tmp_path, objects, expected):
    save_image(tmp_path / "images/a.png", np.zeros((120, 160, 3), np.uint8))
    save_coco(tmp_path / "instances.json", objects)
    with pytest.raises(DataError, match=expected):
        index_dataset(tmp_path, "ball", has_cutter=False)
