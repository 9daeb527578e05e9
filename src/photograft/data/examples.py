"""Training examples: composites with their labels and, where the data allows, their amodal layers."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from photograft.base_kind import OBJECT_BASE, SCENE_BASE, BaseKind
from photograft.image.masks import BASE_LABEL, ITEM_LABEL
from photograft.structures import Layer

_MULTI_INSTANCE_FRACTION = (
    0.1  # of the examples; above it, a composite is assumed to have room for more items
)


@dataclass
class Instance:
    """One item in a composite."""

    visible: Layer
    """The visible part, cropped from the composite."""
    item: Layer
    """Upright in its own pixels. It includes the occluded parts if `is_amodal`."""
    is_amodal: bool = False
    is_original: bool = True
    """False if `item` was retrieved: it shows another item of the same shape."""


@dataclass
class Example:
    """One composite with its label map and layers."""

    composite: np.ndarray
    """RGBA (H, W, 4), transparent where the label is `BACKGROUND_LABEL`."""
    labels: np.ndarray
    """uint8 (H, W)."""
    instances: list[Instance]
    base: Layer | None = None
    """The amodal base, with no trace of the item. None if only the composite shows the base."""
    is_base_retrieved: bool = False
    ignore_mask: np.ndarray | None = None
    """uint8 (H, W), non-zero where the presence of items is unknown, as in a crowd region."""
    azimuth: float | None = None
    """The item's azimuth in degrees."""

    @property
    def is_paired(self) -> bool:
        """Whether the original amodal layers of the base and of every item are known."""
        return (
            self.base is not None
            and not self.is_base_retrieved
            and all(instance.is_amodal and instance.is_original for instance in self.instances)
        )

    def get_label_mask(self, label: int) -> np.ndarray:
        """Return uint8 (H, W), 255 where the label map equals `label`."""
        return (self.labels == label) * np.uint8(255)

    def get_known_base_mask(self) -> np.ndarray:
        """Return uint8 (H, W), non-zero where the base is known to be visible."""
        mask = self.get_label_mask(BASE_LABEL)
        return mask if self.ignore_mask is None else mask & ~self.ignore_mask

    def get_occupied_mask(self) -> np.ndarray:
        """Return uint8 (H, W), non-zero where there is or may be an item."""
        mask = self.get_label_mask(ITEM_LABEL)
        return mask if self.ignore_mask is None else mask | self.ignore_mask

    def crop_visible_base(self) -> Layer:
        return Layer.from_alpha(self.composite, self.get_label_mask(BASE_LABEL))

    def crop_visible_item(self) -> Layer:
        return Layer.from_alpha(self.composite, self.get_label_mask(ITEM_LABEL))


@dataclass
class TrainingSet:
    """The loaded examples, and the RGBA bases and items that appear in no composite."""

    examples: list[Example]
    base_is_object: bool
    unpaired_bases: list[np.ndarray] = field(default_factory=list)
    unpaired_items: list[np.ndarray] = field(default_factory=list)

    @property
    def base_kind(self) -> BaseKind:
        return OBJECT_BASE if self.base_is_object else SCENE_BASE

    @property
    def has_occluded_bases(self) -> bool:
        """Whether most bases are known only with the item on them."""
        return 2 * sum(example.base is None for example in self.examples) > len(self.examples)

    @cached_property
    def available_bases(self) -> list[tuple[np.ndarray, np.ndarray | None]]:
        """RGBA images with room for an item, each with the mask of the items that it already contains."""
        unpaired = [(base, None) for base in self.unpaired_bases]
        has_several_items = [
            len(example.instances) > 1 or example.ignore_mask is not None for example in self.examples
        ]
        if np.mean(has_several_items) > _MULTI_INSTANCE_FRACTION:
            return [
                *unpaired,
                *((example.composite, example.get_occupied_mask()) for example in self.examples),
            ]
        return [*unpaired]

    def get_base_layer(self, example: Example) -> Layer:
        """Return the amodal base of `example` if it is known, or else its visible part."""
        return example.base or (
            example.crop_visible_base() if self.base_kind.is_cutout else Layer(example.composite)
        )
