"""Validation sets that stand in for other cameras: target-free frames with pasted targets and model-made labels."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import istd_ops
from istd_ops.metrics import find_targets

from .. import distributed
from ..datasets import Dataset
from ..datasets.discovery import SamplePaths
from ..datasets.samples import Sample
from ..images import read_frame, scan_directory, write_png
from ..training.frames import NormalizedFrame, SensorRange
from ..training.synthesis import TargetPaster, extract_target_patches
from .specs import PASTED_SUBSETS

TILE_SIZE = 256  # each whole tile of a frame gets one target or one cluster


def write_pasted_dataset(background_directory: Path, sources: Sequence[Sample], output_directory: Path) -> Dataset:
    """Write `PASTED_SUBSETS`: the 8-bit frames in `background_directory` with targets of `sources`."""
    files = scan_directory(background_directory).files
    if not files:
        raise ValueError(f"{background_directory} contains no target-free frame")
    frames = [NormalizedFrame(sample.frame, istd_ops.normalize_frames) for sample in sources]
    masks = [sample.mask for sample in sources]
    patches = extract_target_patches(frames, masks, [find_targets(mask, mask) for mask in masks])
    pasters = {subset: TargetPaster(patches, recipe) for subset, recipe in PASTED_SUBSETS.items()}
    subsets: dict[str, list[SamplePaths]] = {subset: [] for subset in PASTED_SUBSETS}
    for index, file in enumerate(files):
        background = read_frame(file)
        if background.dtype != np.uint8:
            raise ValueError(f"{file} must be an 8-bit frame, got {background.dtype}")
        name = f"{index:04}-{file.stem}"
        for subset, paster in pasters.items():
            image_path, mask_path = (output_directory / subset / kind / f"{name}.png" for kind in ("images", "masks"))
            if distributed.is_main_process():
                frame, mask = _paste_in_tiles(background, paster, np.random.default_rng(index))
                _write_if_changed(image_path, frame)
                _write_if_changed(mask_path, mask * np.uint8(255))
            subsets[subset].append(SamplePaths(image_path, mask_path))
    distributed.barrier()
    return Dataset(output_directory.name, None, subsets)


def _write_if_changed(path: Path, pixels: np.ndarray) -> None:
    """Cached scores expire with a file's modification time, so a file that already holds `pixels` stays."""
    if not path.exists() or not np.array_equal(read_frame(path), pixels):
        write_png(path, pixels)


def _paste_in_tiles(
    background: np.ndarray, paster: TargetPaster, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the uint8 `background` (H, W) after `paster` has changed each tile, and the pasted targets' mask."""
    scale = max(float(background.std()), 1)  # gray levels per normalized unit
    image, mask = background / np.float32(scale), np.zeros(background.shape, bool)
    origins = (range(0, max(length - TILE_SIZE, 0) + 1, TILE_SIZE) for length in background.shape)
    for top, left in itertools.product(*origins):
        # The margin keeps the targets of adjacent tiles apart.
        tile = np.s_[top + 1 : top + TILE_SIZE - 1, left + 1 : left + TILE_SIZE - 1]
        image[tile], mask[tile] = paster.paste_targets(
            image[tile], mask[tile], rng, SensorRange(1 / scale, 255 / scale)
        )
    return np.rint(image * scale).clip(0, 255).astype(np.uint8), mask
