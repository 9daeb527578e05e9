"""Object bases and scene bases, as two sets of explicit settings."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class BaseKind:
    """The behavior that differs between object bases (a basket, a table) and scene bases (a street)."""

    plural_name: str
    is_cutout: bool
    """The base is an RGBA object, segmented if it has no alpha. Otherwise it is an opaque, full image."""
    occludes_item: bool
    """An item that is cropped from a composite is assumed to be incomplete until it is known to be amodal."""
    retrieves_shapes: bool
    """A missing amodal layer may be replaced by an unpaired image of the same shape."""
    contains_item: bool
    """Items lie within the base's bounds. Otherwise they lie in a square of measured side around it."""
    has_ground_plane: bool
    """Upright items stand on a ground plane, so that their size depends on their row."""

    frames_union: bool
    """Compositing windows cover base and item together, not only the item or only the scene."""
    base_margin: float
    """Side of a window that shows the whole base, relative to the base's box."""
    window_margin: float
    """Side of the compositing window, relative to the box that it covers."""
    jitters_frame: bool
    """Training may shift and zoom the base input with its composite. An object's input is always centered."""
    localizes_items: bool
    """Decomposition first finds the items in the whole image, then segments them in a closer window."""

    placement_resolution_scale: float
    """Factor on the placement resolution. An object fills its view, and needs fewer pixels than a scene."""
    placement_zoom_range: tuple[float, float]
    """Bounds of the log-uniform zoom augmentation of placement training."""
    replicates_border: bool
    """The placement view is padded with edge pixels. Otherwise it is padded with transparency."""
    has_negative_crops: bool
    """Crops that are far from every item serve as examples with no valid placement."""

    # Weights in the training budget. In a scene, placement is the hard part; between objects, occlusion.
    placement_stage_weight: float
    decomposition_stage_weight: float
    harmonization_stage_weight: float


OBJECT_BASE = BaseKind(
    plural_name="objects",
    is_cutout=True,
    occludes_item=True,
    retrieves_shapes=True,
    contains_item=False,
    has_ground_plane=False,
    frames_union=True,
    base_margin=1.08,
    window_margin=1.08,
    jitters_frame=False,
    localizes_items=False,
    placement_resolution_scale=0.6,
    placement_zoom_range=(0.92, 1.08),
    replicates_border=False,
    has_negative_crops=False,
    placement_stage_weight=0.6,
    decomposition_stage_weight=0.7,
    harmonization_stage_weight=0.12,
)
SCENE_BASE = BaseKind(
    plural_name="whole scenes",
    is_cutout=False,
    occludes_item=False,
    retrieves_shapes=False,
    contains_item=True,
    has_ground_plane=True,
    frames_union=False,
    base_margin=1,
    window_margin=1.6,
    jitters_frame=True,
    localizes_items=True,
    placement_resolution_scale=1,
    placement_zoom_range=(0.85, 1.6),
    replicates_border=True,
    has_negative_crops=True,
    placement_stage_weight=1,
    decomposition_stage_weight=0.08,
    harmonization_stage_weight=0.05,
)
