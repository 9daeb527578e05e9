"""SS-CPGAN's losses, on tensors (N, C, H, W). The adversarial ones, Eq. 2 and 3, are in `losses.common`."""

from dataclasses import dataclass

from torch import Tensor

from photograft.losses.common import compute_bce_loss, compute_soft_iou


@dataclass(frozen=True)
class SelfSupervisionSchedule:
    """Lambda of Eq. 5 by the IoU of the decoder's map with the pseudo mask (Section 4.3)."""

    low_iou: float = 0.2
    high_iou: float = 0.8
    weights: tuple[float, float, float] = (0.5, 0.1, 0.0)
    """Below, between and above the two thresholds."""


SCHEDULE = SelfSupervisionSchedule()


def paste_foreground(image: Tensor, mask: Tensor, background: Tensor) -> Tensor:
    """Eq. 1: the composite I_C."""
    return background + mask * (image - background)


def compute_self_supervised_loss(background_logits: Tensor, pseudo_mask: Tensor) -> Tensor:
    """Eq. 4: the decoder predicts the complement of the pseudo mask m_US."""
    return compute_bce_loss(background_logits, 1 - pseudo_mask)


def compute_self_supervised_weight(background_logits: Tensor, pseudo_mask: Tensor) -> float:
    """Return lambda of Eq. 5, by `SCHEDULE`."""
    iou = compute_soft_iou((background_logits < 0).float(), (pseudo_mask > 0.5).float()).mean()
    return SCHEDULE.weights[0 if iou < SCHEDULE.low_iou else 1 if iou <= SCHEDULE.high_iou else 2]


def compute_feedback_loss(mask_logits: Tensor, background_logits: Tensor) -> Tensor:
    """Per-pixel feedback, which the paper does not specify: BCE of the mask against the decoder's map."""
    return compute_bce_loss(mask_logits, 1 - background_logits.detach().float().sigmoid())


def compute_mask_losses(mask_logits: Tensor, pseudo_mask: Tensor) -> dict[str, Tensor]:
    """Return BCE and soft-IoU losses. The IoU term gives a small object as much weight as a large one."""
    iou = compute_soft_iou(mask_logits.sigmoid(), pseudo_mask).mean()
    return {"mask": compute_bce_loss(mask_logits, pseudo_mask), "overlap": 1 - iou}
