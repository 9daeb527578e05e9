"""Mask metrics (IoU, boundary F-score, MAE), pixel metrics (L1, SSIM) and distribution metrics (FID, KID)."""

from collections.abc import Callable

import cv2
import numpy as np
import torch
from scipy.spatial import KDTree
from skimage.metrics import structural_similarity
from torch.nn import functional

from photograft.device import Device
from photograft.image.masks import compute_mask_iou, dilate_mask, find_nonzero_pixels
from photograft.image.resample import limit_longest_side, resize_image
from photograft.models.backbones import ResNet
from photograft.models.blocks import move_to_device, prepare_for_inference
from photograft.models.pretrained import INCEPTION, load_pretrained_weights
from photograft.models.tensor_ops import normalize_imagenet, to_batch

_TRIMAP_UNKNOWN = 128
_BOUNDARY_TOLERANCE = 0.008  # of the image's diagonal, as in the DAVIS benchmark
_EPSILON = 1e-9
_SSIM_WINDOW, _SSIM_MAX_SIDE = 7, 512
_INCEPTION_SIZE, _RESNET_SIZE = (299, 299), (128, 128)

FeatureExtractor = Callable[[np.ndarray], np.ndarray]
"""Maps an RGB image (H, W, 3) to a feature vector."""


def compute_mask_metrics(mask: np.ndarray, ground_truth: np.ndarray) -> dict[str, float]:
    """Compare two uint8 masks (H, W), ignoring the unknown region if `ground_truth` is a trimap."""
    known = get_known_region(ground_truth)
    prediction, target = mask > 127, ground_truth > 127
    return {
        "iou": compute_mask_iou(prediction & known, target & known),
        "boundary_f": compute_boundary_f_score(prediction, np.where(known, target, prediction)),
        "mae": float(cv2.mean(cv2.absdiff(mask, ground_truth), known.view(np.uint8))[0] / 255),
    }


def get_known_region(ground_truth: np.ndarray) -> np.ndarray:
    """Return bool (H, W), false where a trimap is 128. In a soft mask, 128 is an ordinary value."""
    known = ground_truth != _TRIMAP_UNKNOWN
    is_soft = (known & (ground_truth > 0) & (ground_truth < 255)).any()
    return np.ones_like(known) if is_soft else known


def compute_boundary_f_score(prediction: np.ndarray, target: np.ndarray) -> float:
    """Return the harmonic mean of boundary precision and recall for two bool masks (H, W)."""
    boundaries = [mask & ~dilate_mask(mask.view(np.uint8), -1).view(bool) for mask in (prediction, target)]
    if not (boundaries[0].any() and boundaries[1].any()):
        return float((prediction == target).all())
    tolerance = np.ceil(_BOUNDARY_TOLERANCE * np.hypot(*prediction.shape))
    points = [np.column_stack(find_nonzero_pixels(boundary)) for boundary in boundaries]
    precision, recall = (
        np.mean(KDTree(references).query(queries, distance_upper_bound=tolerance + 1)[0] <= tolerance)
        for queries, references in (points, points[::-1])
    )
    return float(2 * precision * recall / max(precision + recall, _EPSILON))


def compute_pixel_metrics(image: np.ndarray, ground_truth: np.ndarray) -> dict[str, float]:
    """Return L1 in [0, 1] for two uint8 RGB images, and SSIM unless they are smaller than its window."""
    metrics = {"l1": float(cv2.absdiff(image, ground_truth).mean() / 255)}
    first, second = (limit_longest_side(pixels, _SSIM_MAX_SIDE) for pixels in (image, ground_truth))
    if min(first.shape[:2]) >= _SSIM_WINDOW:
        metrics["ssim"] = float(structural_similarity(first, second, channel_axis=2))
    return metrics


def load_inception_extractor(device: Device) -> FeatureExtractor:
    """Load torchvision's Inception v3. Its FID is not comparable with published scores."""
    import timm

    with torch.device("meta"):
        network = timm.create_model("inception_v3", num_classes=0)
    weights = load_pretrained_weights(INCEPTION)
    network.load_state_dict({name: weights[name] for name in network.state_dict()}, assign=True)
    with device.serialize_access():
        network = move_to_device(network.eval().requires_grad_(False), device)

    def extract_features(rgb: np.ndarray) -> np.ndarray:
        with device.serialize_access():
            batch = normalize_imagenet(to_batch([resize_image(rgb, _INCEPTION_SIZE)], device.torch_device))
            return network(batch)[0].float().cpu().numpy()

    return extract_features


def load_spatial_extractor(device: Device) -> FeatureExtractor:
    """Load an extractor of ResNet-18 feature maps, flattened to unit vectors that keep the spatial layout."""
    encoder = ResNet(depth=3)
    encoder.load_pretrained()
    with device.serialize_access():
        encoder = prepare_for_inference(encoder, device.to_float32())

    def extract_features(rgb: np.ndarray) -> np.ndarray:
        with device.serialize_access():
            features = encoder(to_batch([resize_image(rgb, _RESNET_SIZE)], device.torch_device))[-1]
            return functional.normalize(functional.avg_pool2d(features, 2).flatten(), dim=0).cpu().numpy()

    return extract_features


def compute_fid(first: np.ndarray, second: np.ndarray) -> float:
    """Return the FID of features (N, D) and (M, D). It factors an N x M matrix, not the usual D x D one."""
    a, b = ((features - features.mean(0, float)) / np.sqrt(len(features) - 1) for features in (first, second))
    covariance_term = np.square(a).sum() + np.square(b).sum() - 2 * np.linalg.norm(a @ b.T, "nuc")
    return float(np.square(first.mean(0, float) - second.mean(0, float)).sum() + covariance_term)


def compute_kid(first: np.ndarray, second: np.ndarray) -> float:
    """Return the KID of features (N, D) and (M, D): unbiased squared MMD with a cubic kernel, no subsets."""

    def compute_kernel(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return (a.astype(float) @ b.T / a.shape[1] + 1) ** 3

    within_set_means = [
        compute_kernel(features, features)[~np.eye(len(features), dtype=bool)].mean()
        for features in (first, second)
    ]
    return float(sum(within_set_means) - 2 * compute_kernel(first, second).mean())
