"""Similarity alignment, shape retrieval, rotation estimation and amodal completion."""

import shutil

import cv2
import numpy as np
import pytest

from photograft.data.alignment import AlignmentTarget, ShapeRetriever
from photograft.data.statistics import compute_dataset_statistics
from photograft.image.geometry import (
    compute_transform_angle,
    make_similarity,
    make_translation,
    transform_points,
)
from photograft.image.masks import compute_mask_iou
from photograft.structures import Layer
from tests.helpers.scenes import (
    draw_background,
    draw_block,
    draw_boot,
    get_basket_dataset,
    load_dataset,
    load_image,
    paste_item,
    save_image,
    warp_nearest,
)

CORNERS = np.array([[0, 0], [76, 0], [0, 52], [76, 52]])


def make_target(reference, matrix, first_occluded_row=None):
    layer, occluder_mask = warp_nearest(reference, matrix, (128, 128)), None
    if first_occluded_row:
        occluder_mask = np.zeros((128, 128), np.uint8)
        occluder_mask[first_occluded_row:], layer[first_occluded_row:] = 255, 0
    return AlignmentTarget(Layer.from_alpha(layer, layer[..., 3]), occluder_mask)


@pytest.mark.parametrize(
    ("scale", "angle", "first_occluded_row"),
    [(1, 0, None), (0.5, 0.4, None), (1.2, -2.8, None), (0.9, 0.15, 74)],
)
def test_align_reference_recovers_similarity_transform(scale, angle, first_occluded_row):
    matrix = make_similarity((38, 26), (60, 66), scale, angle)
    alignment = make_target(draw_boot(3), matrix, first_occluded_row).align_reference(
        draw_boot(3), use_color=True
    )
    assert transform_points(alignment.layer.matrix, CORNERS) == pytest.approx(
        transform_points(matrix, CORNERS), abs=2
    )
    assert alignment.iou > 0.9


@pytest.mark.parametrize("first_occluded_row", [None, 74])
@pytest.mark.parametrize("index", range(4))
def test_shape_retriever_selects_matching_shape(index, first_occluded_row):
    disc = cv2.circle(np.zeros((52, 52, 4), np.uint8), (26, 26), 23, (9, 9, 9, 255), -1)
    references = [draw_boot(3), draw_boot(3)[:, ::-1].copy(), disc, draw_block(20, 60, margin=2)]
    matrix = make_similarity(np.divide(references[index].shape[1::-1], 2), (60, 66), 0.9)
    recolored = references[index] ^ np.uint8([255, 255, 255, 0])
    alignment = ShapeRetriever(references).find_best_alignment(
        make_target(recolored, matrix, first_occluded_row), allow_rotation=False, candidate_count=2
    )
    assert alignment.layer.pixels is references[index]
    assert compute_transform_angle(alignment.layer.matrix) == 0


@pytest.mark.parametrize("has_reference", [True, False])
@pytest.mark.parametrize("max_angle", [0, 0.4])
def test_normalize_item_rotations_recovers_angles(tmp_path, max_angle, has_reference):
    angles = np.linspace(-max_angle, max_angle, 7)
    for index, angle in enumerate(angles):
        matrix = make_similarity((26, 18), (36 + 8 * index, 48), 1, angle)
        composite, mask = paste_item(draw_background(index, (128, 96)), draw_boot(2), matrix)
        save_image(tmp_path / f"composites/{index}.png", composite)
        save_image(tmp_path / f"masks/{index}.png", mask * np.uint8(255))
    if has_reference:
        save_image(tmp_path / "items/other.png", draw_boot(3))
    data = load_dataset(tmp_path)
    estimated_angles = sorted(
        compute_transform_angle(example.instances[0].item.matrix) for example in data.examples
    )
    assert estimated_angles == pytest.approx(angles, abs=0.05)
    assert compute_dataset_statistics(data, False, None).has_rotation == bool(max_angle)
    for example in data.examples:
        alpha = example.instances[0].item.render_alpha(example.labels)
        assert compute_mask_iou(alpha > 127, example.labels == 2) > 0.92


@pytest.mark.parametrize(("removed_directory", "min_iou"), [("items", 0.99), ("layers", 0.8)])
@pytest.mark.slow
def test_amodal_layers_come_from_layer_files_or_references(
    tmp_path, tmp_path_factory, removed_directory, min_iou
):
    source = get_basket_dataset(tmp_path_factory) / "train"
    shutil.copytree(source, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns(removed_directory))
    data, ious = load_dataset(tmp_path), []
    for path in (source / "masks").iterdir():
        [example] = [example for example in data.examples if (example.labels == load_image(path)).all()]
        for name, layer in (
            ("base", example.base or example.crop_visible_base()),
            ("item", example.instances[0].item),
        ):
            expected_mask = load_image(source / f"layers/{path.stem}.{name}.png")[..., 3] > 127
            ious.append(compute_mask_iou(layer.render_alpha(example.labels) > 127, expected_mask))
    assert (np.reshape(ious, (-1, 2)).mean(0) > min_iou).all()
    statistics = compute_dataset_statistics(data, False, None)
    assert statistics.base_is_object
    assert statistics.has_occlusion


@pytest.mark.slow
def test_shape_retrieval_preserves_original_labels(tmp_path_factory):
    data = load_dataset(get_basket_dataset(tmp_path_factory, unpaired=True) / "train")
    assert not any(example.is_paired for example in data.examples)
    assert any(example.is_base_retrieved for example in data.examples)
    retrieved_examples = [example for example in data.examples if not example.instances[0].is_original]
    assert retrieved_examples
    for example in retrieved_examples:
        [instance] = example.instances
        assert any(instance.item.pixels is reference for reference in data.unpaired_items)
        assert ((instance.visible.render_alpha(example.labels) > 0) == (example.labels == 2)).all()


def test_amodal_completion_detects_occlusion_by_scene(tmp_path):
    matrix, base = make_translation(30, 20), draw_background(size=(128, 96))
    composite, mask = paste_item(base, draw_boot(2), matrix)
    composite[46:], mask[46:] = base[46:], False
    for part, pixels in {
        "composites": composite,
        "masks": mask * np.uint8(255),
        "items": draw_boot(2),
    }.items():
        save_image(tmp_path / part / "a.png", pixels)
    data = load_dataset(tmp_path)
    assert data.examples[0].instances[0].item.box == pytest.approx((32, 22, 80, 54), abs=2)
    assert compute_dataset_statistics(data, False, None).has_occlusion
