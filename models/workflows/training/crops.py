"""Training batches. Each is a pure function of the seed, the step and the hard negatives, so a run can resume."""

import gc
import os
from collections.abc import Sequence

import numpy as np
import torch

import istd_ops
from istd_ops.metrics import find_targets

from .. import distributed
from ..datasets.samples import Sample
from ..recipes import Recipe
from .augmentation import (
    ImageAndMask,
    apply_compression,
    apply_sensor_jitter,
    random_flip_rotate,
    resize_with_mask,
    sample_scale_factor,
)
from .clouds import add_cloud
from .frames import NormalizedFrame, Normalizer
from .synthesis import TargetPaster, extract_target_patches

SampleLocation = tuple[int, int, int]  # (sample_index, y, x)

MINED_BACKGROUND_FRACTION = 0.75  # of the crops from target-free frames; the others are uniform
MAX_WORKER_COUNT = 4

_ORDER_STREAM, _CROP_STREAM = range(2)  # independent random streams


class CropBatches(torch.utils.data.Dataset):
    """`batches[step]` is normalized crops (float32) and their masks (bool), each (N, 1, crop_size, crop_size).

    Args:
        samples: the labeled frames. An epoch has as many crops.
        recipe: the sizes, the sampling fractions and the augmentations.
        rank: this process, which gets its shard of the global batch.
        world_size: the number of processes.
        backgrounds: target-free frames. Their sample indices follow those of `samples`.
        normalize: applied to each whole frame before it is cropped.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        recipe: Recipe,
        rank: int = 0,
        world_size: int = 1,
        backgrounds: Sequence[Sample] = (),
        normalize: Normalizer = istd_ops.normalize_frames,
    ) -> None:
        if recipe.batch_size % world_size:
            raise ValueError(f"batch_size must be a multiple of the {world_size} processes, got {recipe.batch_size}")
        self.samples, self.labeled_count, self.recipe = [*samples, *backgrounds], len(samples), recipe
        self.global_rows = range(rank, recipe.batch_size, world_size)
        self.steps_per_epoch = -(-len(samples) // recipe.batch_size)
        self.frames = [NormalizedFrame(sample.frame, normalize, recipe.dataset_polarity) for sample in samples]
        self.frames += [NormalizedFrame(sample.frame, normalize, recipe.background_polarity) for sample in backgrounds]
        targets = [find_targets(sample.mask, sample.mask) for sample in samples]
        self.target_centroids = [[(round(target.y), round(target.x)) for target in row] for row in targets]
        self.paster = None
        if recipe.has_synthesis:
            patches = extract_target_patches(self.frames[: len(samples)], [sample.mask for sample in samples], targets)
            self.paster = TargetPaster(patches, recipe)
        self.set_hard_negatives([])

    def set_hard_negatives(self, locations: Sequence[SampleLocation]) -> None:
        """Replace the mined locations, of labeled and of target-free frames."""
        self.hard_negatives = [location for location in locations if location[0] < self.labeled_count]
        self.background_negatives = [location for location in locations if location[0] >= self.labeled_count]

    def __len__(self) -> int:
        return self.steps_per_epoch * self.recipe.epochs

    def __getitem__(self, step: int) -> tuple[torch.Tensor, torch.Tensor]:
        if not 0 <= step < len(self):
            raise IndexError(f"step must be from 0 to {len(self) - 1}, got {step}")
        recipe = self.recipe
        epoch, batch_index = divmod(step, self.steps_per_epoch)
        order = np.random.default_rng([recipe.seed, _ORDER_STREAM, epoch]).permutation(self.labeled_count)
        crop_size = recipe.small_crop if epoch < recipe.small_crop_epoch_count else recipe.crop
        # A small frame is padded at the bottom and right with its mean, as in sliding-window inference.
        images = np.zeros((len(self.global_rows), 1, crop_size, crop_size), np.float32)
        masks = np.zeros(images.shape, bool)
        for row, global_row in enumerate(self.global_rows):
            # The last batch wraps around.
            sample_index = int(order[(batch_index * recipe.batch_size + global_row) % order.size])
            rng = np.random.default_rng([recipe.seed, _CROP_STREAM, step, global_row])
            image, mask = self._sample_crop(sample_index, crop_size, rng)
            height, width = mask.shape
            images[row, 0, :height, :width], masks[row, 0, :height, :width] = image, mask
        return torch.from_numpy(images), torch.from_numpy(masks)

    def _sample_crop(self, sample_index: int, crop_size: int, rng: np.random.Generator) -> ImageAndMask:
        sample_index, anchor = self._sample_anchor(sample_index, rng)
        use_jitter = rng.random() < self.recipe.jitter_share
        scale_factor = sample_scale_factor(rng) if use_jitter else 1.0
        source_size = round(crop_size / scale_factor)
        image, mask = self._extract_region(sample_index, anchor, source_size, rng)
        if scale_factor != 1:
            image, mask = resize_with_mask(image, mask, crop_size / source_size, crop_size)
        if self.paster:
            sensor_range, is_background = self.frames[sample_index].sensor_range, sample_index >= self.labeled_count
            image, mask = self.paster.paste_targets(image, mask, rng, sensor_range, is_background)
            if self.recipe.speckle_fraction and not mask.any() and rng.random() < self.recipe.speckle_fraction:
                image = self.paster.add_speckle(image, rng)
        if self.recipe.cloud_fraction and rng.random() < self.recipe.cloud_fraction:
            image = add_cloud(image, mask, rng)
        if use_jitter:
            image = apply_sensor_jitter(image, bool(mask.any()), rng)
        if self.recipe.compression_fraction and rng.random() < self.recipe.compression_fraction:
            image = apply_compression(image, mask, rng)
        if self.recipe.upright_fraction and rng.random() < self.recipe.upright_fraction:
            return image, mask
        return random_flip_rotate(image, mask, rng)

    def _sample_anchor(self, sample_index: int, rng: np.random.Generator) -> tuple[int, tuple[int, int] | None]:
        """Return the index of the frame to crop, by default `sample_index`, and the (y, x) to include, if any."""
        recipe, centroids = self.recipe, self.target_centroids[sample_index]
        if len(self.samples) > self.labeled_count and rng.random() < recipe.background_fraction:
            if not self.background_negatives or rng.random() >= MINED_BACKGROUND_FRACTION:
                return int(rng.integers(self.labeled_count, len(self.samples))), None
            locations = self.background_negatives
        else:
            selector = rng.random()
            if selector < recipe.target_share and centroids:
                return sample_index, centroids[rng.integers(len(centroids))]
            if selector < 1 - recipe.hard_share or not self.hard_negatives:
                return sample_index, None
            locations = self.hard_negatives
        sample_index, y, x = locations[int(rng.integers(len(locations)))]
        return sample_index, (y, x)

    def _extract_region(
        self, sample_index: int, anchor: tuple[int, int] | None, size: int, rng: np.random.Generator
    ) -> ImageAndMask:
        mask = self.samples[sample_index].mask
        max_origin = np.maximum(np.subtract(mask.shape, size), 0)
        if anchor is None:
            top, left = rng.integers(max_origin + 1)
        else:  # Uniform outside a margin of size / 8: with centered anchors the model would learn their position.
            top, left = np.clip(anchor - rng.integers(size // 8, size - size // 8, size=2), 0, max_origin)
        image = self.frames[sample_index].extract_region(top, left, size, size)
        return image, mask[top : top + size, left : left + size]


def create_loader(batches: CropBatches, step_indices: range, device: torch.device) -> torch.utils.data.DataLoader:
    """Return a loader of the `batches` at `step_indices`. For a single GPU, forked workers prefetch them."""
    is_cuda = device.type == "cuda"
    # A fork after NCCL has started can deadlock, and the other start methods would run the caller's script again and
    # copy all frames to each worker. So under `torchrun` each rank samples its own shard of the batch.
    worker_count = min(MAX_WORKER_COUNT, os.cpu_count() or 1) if is_cuda and not distributed.is_initialized() else 0
    if worker_count:
        gc.collect()  # A forked worker aborts if it collects an inherited CUDA graph, event or pinned tensor.
    return torch.utils.data.DataLoader(
        batches,
        batch_size=None,
        sampler=step_indices,
        num_workers=worker_count,
        pin_memory=is_cuda,
        multiprocessing_context="fork" if worker_count else None,
    )
