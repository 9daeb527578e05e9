"""The training stage of the placement network, with self-training on unlabeled bases."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor

from photograft.config import ComposerSettings
from photograft.data.placement import LabeledInstance, PlacementSample, PlacementSampler
from photograft.data.transforms import apply_color_jitter
from photograft.image.compositing import CompositingParams, render_composite
from photograft.image.geometry import Size, invert_transform
from photograft.image.pose import transform_poses
from photograft.inference.placement_views import erase_region
from photograft.losses.placement import compute_negative_loss, compute_placement_losses
from photograft.models.placement import STRIDE, PlacementMap, PlacementNetwork, encode_items
from photograft.models.tensor_ops import to_batch
from photograft.training.loop import LossUpdates
from photograft.training.optimization import TrainState


@dataclass(frozen=True)
class SelfTrainingConfig:
    start_update: int = 150
    """Earlier predictions are too inaccurate to serve as pseudo-labels."""
    competitor_count: int = 2
    min_competitor_distance: float = 1.5
    """From the best pose, in item sizes."""
    occupancy_penalty: float = 10.0
    """In nats, for a box that covers only occupied cells."""
    log_size_sigma: float = 0.2


CONFIG = SelfTrainingConfig()
_MAX_PREVIEW_COUNT = 10


class PlacementStage:
    """Trains on ground-truth poses. If those lie in erased regions, it adds pseudo-labels on intact bases."""

    name = "placement"

    def __init__(
        self,
        train_state: TrainState[PlacementNetwork],
        sampler: PlacementSampler,
        settings: ComposerSettings,
        budget_weight: float,
    ) -> None:
        self.train_state, self.sampler, self.settings = train_state, sampler, settings
        self.train_states, self.budget_weight = {"placement": train_state}, budget_weight
        self._statistics = train_state.network.statistics
        self._has_self_training = bool(sampler.unlabeled_bases and settings.self_training_weight)

    def step(self, rng: np.random.Generator) -> LossUpdates:
        is_self_training = self._has_self_training and self.train_state.update_count >= CONFIG.start_update
        pseudo_count = self.settings.batch // 2 if is_self_training else 0
        indices = rng.integers(len(self.sampler.instances), size=self.settings.batch - pseudo_count)
        instances = [self.sampler.instances[index] for index in indices]
        size = self.sampler.compute_view_size(instances[0])
        labeled = [self.sampler.sample_labeled(rng, instance, size) for instance in instances]
        pseudo_labeled = (
            self._sample_pseudo_labeled(rng, instances[:pseudo_count], size) if is_self_training else []
        )
        samples = [*labeled, *pseudo_labeled, self.sampler.sample_negative(rng, instances[0], size)]
        prediction = _run_network(self.train_state.network, samples, jitter_strength=1)

        losses = self._compute_losses(prediction.select_views(slice(len(labeled))), labeled, size)
        losses["nowhere"] = compute_negative_loss(prediction, index=-1)
        if pseudo_labeled:
            terms = self._compute_losses(
                prediction.select_views(slice(len(labeled), -1)), pseudo_labeled, size
            )
            losses["self-training"] = (
                self.settings.self_training_weight * torch.stack([*terms.values()]).sum()
            )
        yield self.train_state, losses

    def render_previews(self) -> list[np.ndarray]:
        """Return training views with the item at its predicted pose."""
        rng, images = np.random.default_rng(0), []
        for labeled in self.sampler.instances[:: len(self.sampler.instances) // _MAX_PREVIEW_COUNT + 1]:
            size = self.sampler.compute_view_size(labeled)
            if self._has_self_training:
                index = int(rng.integers(len(self.sampler.unlabeled_bases)))
                sample, _ = self.sampler.sample_unlabeled(rng, index, labeled.geometry, size)
            else:
                sample = self.sampler.sample_labeled(rng, labeled, size)
            logits, poses = _run_network(self.train_state.ema_model, [sample], jitter_strength=0)
            params = CompositingParams(labeled.geometry.to_matrix(poses[0, logits.argmax()].cpu().numpy()))
            images.append(render_composite(sample.view[..., :3], labeled.instance.item.pixels, params)[0])
        return images

    def _compute_losses(
        self, prediction: PlacementMap, samples: Sequence[PlacementSample], size: Size
    ) -> dict[str, Tensor]:
        device = prediction.logits.device
        poses = torch.from_numpy(np.array([sample.pose for sample in samples], np.float32)).to(device)
        ignore_mask = _stack_ignore_masks(samples, device)
        return compute_placement_losses(
            prediction, poses, ignore_mask, size, self._statistics.stands_on_ground
        )

    @torch.no_grad()
    def _sample_pseudo_labeled(
        self, rng: np.random.Generator, instances: Sequence[LabeledInstance], size: Size
    ) -> list[PlacementSample]:
        """Erase candidate poses on unlabeled bases, and let the EMA model rank them, as it was trained to.

        Each pseudo-label is transferred to a new view with nothing erased, so that only scene features help.
        """
        indices = rng.integers(len(self.sampler.unlabeled_bases), size=len(instances))
        samples, matrices, log_sizes = [], [], []
        for index, instance in zip(indices, instances, strict=True):
            sample, matrix = self.sampler.sample_unlabeled(rng, index, instance.geometry, size)
            samples.append(sample)
            matrices.append(matrix)
            log_sizes.append(transform_poses(instance.pose, matrix)[2])
        for sample, logits, poses in zip(samples, *self._predict_candidates(samples, log_sizes), strict=True):
            for pose in self._select_erased_poses(rng, logits, poses, size):
                erase_region(sample.view, sample.geometry, pose, self._statistics.has_rotation, rng)
        pseudo_labeled = []
        for index, sample, matrix, logits, poses in zip(
            indices, samples, matrices, *self._predict_candidates(samples, log_sizes), strict=True
        ):
            cell_index = np.argmax(logits + rng.gumbel(size=len(logits)))
            pose = transform_poses(poses[cell_index], invert_transform(matrix))
            pseudo_labeled.append(self.sampler.sample_unlabeled(rng, index, sample.geometry, size, pose)[0])
        return pseudo_labeled

    def _predict_candidates(
        self, samples: Sequence[PlacementSample], log_sizes: Sequence[float]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the EMA model's penalized logits (N, cells) and its poses (N, cells, 4)."""
        prediction = _run_network(self.train_state.ema_model, samples, jitter_strength=0)
        prediction = prediction.suppress_cells(_stack_ignore_masks(samples, prediction.logits.device))
        poses = prediction.poses.cpu().numpy()
        penalties = np.stack([*map(compute_pseudo_label_penalty, samples, poses, log_sizes, strict=True)])
        return prediction.logits.cpu().numpy() - penalties, poses

    def _select_erased_poses(
        self, rng: np.random.Generator, logits: np.ndarray, poses: np.ndarray, size: Size
    ) -> list[np.ndarray]:
        """Return the best pose last, after competitors sampled from `logits`, so that no mode collapses."""
        sampled_indices = np.argsort(-logits - rng.gumbel(size=len(logits)))[: CONFIG.competitor_count]
        best_pose, *competitors = poses[[logits.argmax(), *sampled_indices]]
        distractors = self.sampler.sample_distractors(rng, best_pose, size)
        min_distance = CONFIG.min_competitor_distance * np.exp(best_pose[2])
        competitors = [pose for pose in competitors if np.hypot(*(pose - best_pose)[:2]) > min_distance]
        return [*[*competitors, *distractors][: len(distractors)], best_pose]


def compute_pseudo_label_penalty(sample: PlacementSample, poses: np.ndarray, log_size: float) -> np.ndarray:
    """Penalize `poses` (N, 4), in nats, for covering occupied cells and for deviating from `log_size`.

    Without this, self-training collapses to the easiest position, such as a road's vanishing point.
    """
    rows, columns = np.array(sample.view.shape[:2]) // STRIDE
    integral = cv2.integral(sample.ignore_mask.reshape(rows, columns).view(np.uint8))
    cell_boxes = np.rint(sample.geometry.compute_boxes(poses) / STRIDE).clip(0, (columns, rows) * 2)
    x0, y0, x1, y1 = cell_boxes.astype(int).T
    occupied_count = integral[y1, x1] - integral[y0, x1] - integral[y1, x0] + integral[y0, x0]
    occupied_fraction = occupied_count / np.maximum((x1 - x0) * (y1 - y0), 1)
    size_penalty = ((poses[:, 2] - log_size) / CONFIG.log_size_sigma) ** 2 / 2
    return CONFIG.occupancy_penalty * occupied_fraction + size_penalty


def _run_network(
    network: PlacementNetwork, samples: Sequence[PlacementSample], jitter_strength: float
) -> PlacementMap:
    views = to_batch([sample.view for sample in samples], network.head.weight.device)
    views[:, :3] = apply_color_jitter(views[:, :3], jitter_strength)
    geometries = [sample.geometry for sample in samples]
    mirror_flags = [sample.is_mirrored for sample in samples]
    return network(views, encode_items(geometries, mirror_flags, network.statistics, views.device))


def _stack_ignore_masks(samples: Sequence[PlacementSample], device: torch.device) -> Tensor:
    return torch.from_numpy(np.stack([sample.ignore_mask for sample in samples])).to(device)
