"""Depth ordering, occlusion and seam blending."""

import cv2
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from photograft.generation.patches import ItemPatch, PatchStack
from photograft.structures import Label
from tests.generation.helpers import iter_labeled_images, read_json, seeded

CANVAS_SIZE = (24, 24)
box_strategy = st.tuples(st.integers(0, 12), st.integers(0, 12), st.integers(1, 12), st.integers(1, 12))


def make_rectangle_patch(category_id, x, y, width, height):
    label, rgb_shape = Label(category_id, (x, y), np.ones((height, width), bool)), (height, width, 3)
    alpha = np.full((height, width), 255, np.uint8)
    return ItemPatch(label, width * height, y + height, np.full(rgb_shape, category_id, np.uint8), alpha)


@seeded
@given(st.lists(box_strategy, max_size=6), st.floats(0, 1))
def test_stack_assigns_pixels_to_front_item_and_enforces_min_visible(boxes, min_visible):
    stack = PatchStack(min_visible)
    patches = {
        category_id: patch
        for category_id, box in enumerate(boxes, 1)
        if stack.add_patch(patch := make_rectangle_patch(category_id, *box))
    }
    image, labels = (
        stack.render_image(np.zeros((*CANVAS_SIZE, 3), np.uint8), None)[..., 0],
        stack.compute_labels([]),
    )
    assert sorted(label.category_id for label in labels) == list(patches)
    for label in labels:
        patch = patches[label.category_id]
        assert np.array_equal(label.to_full_mask(CANVAS_SIZE), image == label.category_id)
        assert label.area >= max(1, min_visible * patch.amodal_area)
        assert all(
            patches[visible_id].bottom_y >= patch.bottom_y
            for visible_id in image[patch.label.to_full_mask(CANVAS_SIZE)]
        )


def test_shadow_darkens_previously_pasted_pixels():
    base_rgb = np.full((4, 4, 3), 200, np.uint8)
    composed, mask = base_rgb // 2, np.zeros((4, 4), bool)
    composed[0], mask[0] = 7, True
    canvas = np.full((4, 4, 3), (100, 0, 40), np.uint8)
    ItemPatch(Label(1, (0, 0), mask), 4, 1, composed, base_rgb=base_rgb).blend_into(canvas, None)
    assert (canvas[0] == 7).all() and (canvas[1:] == (50, 0, 20)).all()


def test_varied_blend_changes_only_seams(run, inputs, tmp_path):
    for blend in ("plain", "varied"):
        run("generate", *inputs, "-n", 4, "-o", tmp_path / blend, "--blend", blend, "--png")
    assert read_json(tmp_path / "plain") == read_json(tmp_path / "varied")
    changed_count = 0
    for (plain, masks), (varied, _) in zip(
        iter_labeled_images(tmp_path / "plain"), iter_labeled_images(tmp_path / "varied"), strict=True
    ):
        seams = sum(
            cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_GRADIENT, np.ones((9, 9))) for _, mask in masks
        )
        assert np.array_equal(plain[seams == 0], varied[seams == 0])
        changed_count += (plain != varied).sum()
    assert changed_count
