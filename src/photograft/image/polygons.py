"""Lossless conversion of masks to polygons. Holes and components are joined by zero-width bridges."""

from collections.abc import Sequence

import cv2
import numpy as np

_MAX_BRIDGE_CANDIDATES = 64  # points of each ring that are tried as a bridge's endpoint


def trace_center_polygons(mask: np.ndarray) -> list[np.ndarray]:
    """Return each component of bool `mask` as (N, 2) boundary pixels (x, y). OpenCV fills these exactly."""
    rings, hierarchy = cv2.findContours(mask.view(np.uint8), cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    rings_by_component: dict[int, list[np.ndarray]] = {}
    for index, ring in enumerate(rings):
        parent = hierarchy[0, index, 3]
        rings_by_component.setdefault(index if parent < 0 else parent, []).append(ring.reshape(-1, 2))
    return [join_rings(component_rings) for component_rings in rings_by_component.values()]


def trace_edge_polygons(mask: np.ndarray) -> list[np.ndarray]:
    """As `trace_center_polygons`, but through pixel corners. pycocotools fills these exactly."""
    polygons = []
    for upsampled_polygon in trace_center_polygons(mask.repeat(2, 0).repeat(2, 1)):
        corners = (upsampled_polygon + 1) // 2
        polygons.append(corners[(corners != np.roll(corners, 1, 0)).any(1)])
    return polygons


def join_rings(rings: Sequence[np.ndarray]) -> np.ndarray:
    """Return one ring (N, 2): the longest, with each other ring spliced in at their nearest points."""
    joined, *other_rings = sorted(rings, key=len, reverse=True)
    for ring in other_rings:
        joined_indices, ring_indices = (
            np.arange(0, len(points), -(-len(points) // _MAX_BRIDGE_CANDIDATES)) for points in (joined, ring)
        )
        distances = np.abs(joined[joined_indices, None] - ring[ring_indices]).sum(2)
        row, column = np.unravel_index(distances.argmin(), distances.shape)
        start, end = joined_indices[row], ring_indices[column]
        joined = np.concatenate([joined[: start + 1], ring[end:], ring[: end + 1], joined[start:]])
    return joined
