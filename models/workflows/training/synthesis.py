"""Synthetic samples: real targets, separated from their backgrounds and added to other crops."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from istd_ops.metrics import Target

from ..recipes import Recipe
from .augmentation import ImageAndMask, random_flip_rotate, resize_with_mask, sample_log_uniform
from .frames import UNLIMITED_RANGE, NormalizedFrame, SensorRange

MARGIN = 4  # pixels around a target's bounding box: its halo, then the ring that estimates its background
MAX_SOURCE_SIZE = 32
MIN_SOURCE_SCR = 5.0  # signal-to-clutter ratio: the peak over the standard deviation of the local background
MIN_PASTED_SCR = 6.0  # an invisible target would be a wrong label
DIM_SCR_RANGE = (MIN_PASTED_SCR, 10.0)
MIN_PASTED_CONTRAST = 0.4  # in normalized units: five times the strongest noise of the sensor jitter
MIN_CLUTTER_STEP_COUNT = 1.5  # in gray levels; a flat region measures 0, and its quantization steps are not targets
MIN_DIM_GAIN = 0.2  # relative to the source's contrast; bounds a dim target on a background without noise
MIN_HEADROOM_FRACTION = 0.3  # a target that would saturate gets from this fraction to all of the available range
EXTENDED_AREA_RANGE = (25, 300)
MIN_EXTENDED_SOURCE_AREA = 16
MAX_CLUSTER_MEMBER_AREA = 30
CLUSTER_GAP_RANGE = (1.0, 6.0)  # pixels between the edges of neighboring members
SPECKLE_DENSITY_RANGE = (1 / 120, 1 / 20)  # spots per pixel
SPECKLE_CONTRAST_RANGE = (0.8, 6.0)  # of the brightest spots, in normalized units
POSITION_CANDIDATE_COUNT = 4
PLACEMENT_ATTEMPT_COUNT = 8


@dataclass(frozen=True)
class TargetPatch:
    """A target without its background. `signal` has a peak of 1; `contrast` is the real peak, in normalized units."""

    signal: np.ndarray
    mask: np.ndarray
    contrast: float

    @property
    def area(self) -> int:
        return int(np.count_nonzero(self.mask))

    @property
    def radius(self) -> float:
        return math.sqrt(self.area / math.pi)

    def resize_to_area(self, area: float) -> "TargetPatch":
        scale_factor = math.sqrt(area / self.area)
        signal, mask = resize_with_mask(self.signal, self.mask, scale_factor, max_size=8 * MAX_SOURCE_SIZE)
        if scale_factor > 1.5:  # removes the facets of bilinear interpolation
            signal = cv2.GaussianBlur(signal, (0, 0), scale_factor / 4)
        return replace(self, signal=signal / signal.max(), mask=mask) if mask.any() else self


def extract_target_patch(frame: NormalizedFrame, frame_mask: np.ndarray, target: Target) -> TargetPatch | None:
    """Return `target` minus a plane fitted around it, or None unless it is isolated, bright and clear of the edges."""
    top, left = target.top - MARGIN, target.left - MARGIN
    height, width = target.height + 2 * MARGIN, target.width + 2 * MARGIN
    if min(top, left) < 0 or max(target.height, target.width) > MAX_SOURCE_SIZE:
        return None
    mask = frame_mask[top : top + height, left : left + width]
    if mask.shape != (height, width) or np.count_nonzero(mask) != target.area:
        return None
    pixels = frame.extract_region(top, left, height, width)
    distances = cv2.distanceTransform((~mask).astype(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    is_ring = distances > MARGIN - 1.5
    basis = np.dstack([*np.indices(mask.shape), np.ones(mask.shape)])
    residual = pixels - basis @ np.linalg.lstsq(basis[is_ring], pixels[is_ring], rcond=None)[0]
    contrast = float(residual[mask].max())
    if contrast <= max(MIN_SOURCE_SCR * residual[is_ring].std(), 1e-3):
        return None
    opacity = np.clip((MARGIN - 0.5 - distances) / 2, 0, 1)  # 1 up to 1.5 pixels from the mask, then fades out
    return TargetPatch((residual * opacity / contrast).astype(np.float32), mask, contrast)


def extract_target_patches(
    frames: Sequence[NormalizedFrame], masks: Sequence[np.ndarray], targets: Sequence[Sequence[Target]]
) -> list[TargetPatch]:
    """Return the patches of those `targets`, a list for each frame, that `extract_target_patch` accepts."""
    patches = (
        extract_target_patch(frame, mask, target)
        for frame, mask, frame_targets in zip(frames, masks, targets, strict=True)
        for target in frame_targets
    )
    return [patch for patch in patches if patch]


class TargetPaster:
    """Adds targets from `patches` to crops, as the synthesis fields of `recipe` specify."""

    def __init__(self, patches: Sequence[TargetPatch], recipe: Recipe) -> None:
        if not patches:
            raise ValueError(
                "synthesis needs an isolated, bright target in the training frames, and there is none; set "
                "paste_fraction, background_paste_fraction, speckle_fraction and cluster_fraction to 0"
            )
        self.patches, self.recipe = patches, recipe
        self.small_patches = [patch for patch in patches if patch.area <= MAX_CLUSTER_MEMBER_AREA] or [
            patch.resize_to_area(MAX_CLUSTER_MEMBER_AREA / 2) for patch in patches
        ]
        self.large_patches = [patch for patch in patches if patch.area >= MIN_EXTENDED_SOURCE_AREA] or patches

    def paste_targets(
        self,
        image: np.ndarray,
        mask: np.ndarray,
        rng: np.random.Generator,
        sensor_range: SensorRange = UNLIMITED_RANGE,
        is_background: bool = False,
    ) -> ImageAndMask:
        """Return `image` and `mask` (H, W) with one more target, with a cluster, or unchanged.

        Each target is one that a camera with `sensor_range` could have recorded. `is_background` means that
        `image` is from a target-free frame.
        """
        recipe, selector = self.recipe, rng.random()
        single_fraction = recipe.background_paste_fraction if is_background else recipe.paste_fraction
        if selector < single_fraction:
            if rng.random() < recipe.extended_fraction:
                area = sample_log_uniform(EXTENDED_AREA_RANGE, rng)
                patches = [_choose_item(self.large_patches, rng).resize_to_area(area)]
            else:
                patches = [_choose_item(self.patches, rng)]
        elif selector < single_fraction + recipe.cluster_fraction:
            # A formation of one type of target is as likely as a mixed one.
            sources = [_choose_item(self.small_patches, rng)] if rng.random() < 0.5 else self.small_patches
            patches = [_choose_item(sources, rng) for _ in range(rng.integers(2, recipe.max_cluster_size + 1))]
        else:
            return image, mask
        image, mask = image.copy(), mask.copy()
        self._paste_group(image, mask, patches, sensor_range, rng)
        return image, mask

    def add_speckle(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return `image` (H, W) covered with spots that are not targets, as on sunlit water or foliage.

        They have the shapes of cluster members, so that only their surroundings distinguish the two.
        """
        density, contrast = (
            sample_log_uniform(bounds, rng) for bounds in (SPECKLE_DENSITY_RANGE, SPECKLE_CONTRAST_RANGE)
        )
        peaks = (rng.random(image.shape) < density) * rng.uniform(0.1, 1, image.shape)
        spots = cv2.filter2D(peaks.astype(np.float32), -1, _choose_item(self.small_patches, rng).signal)
        texture = cv2.GaussianBlur(rng.standard_normal(image.shape, np.float32), (0, 0), rng.uniform(0.6, 1.5))
        return image + contrast * (spots - spots.mean() + rng.uniform(0, 0.4) * texture)

    def _paste_group(
        self,
        image: np.ndarray,
        mask: np.ndarray,
        patches: list[TargetPatch],
        sensor_range: SensorRange,
        rng: np.random.Generator,
    ) -> None:
        """Paste the first of `patches` anywhere, and each other one next to an earlier one, in place."""
        clutter = _measure_clutter(image, max(patches[0].mask.shape))
        is_dim, group_contrast = rng.random() < self.recipe.dim_fraction, patches[0].contrast
        members: list[tuple[np.ndarray, float]] = []  # (center, radius)
        for patch in patches:
            signal, patch_mask = random_flip_rotate(patch.signal, patch.mask, rng)
            for _ in range(PLACEMENT_ATTEMPT_COUNT):
                center = _sample_neighbor(members, patch.radius, rng) if members else _sample_position(clutter, rng)
                if regions := _find_free_regions(mask, patch_mask, center):
                    region, patch_region = regions
                    noise = max(float(clutter[region].mean()), MIN_CLUTTER_STEP_COUNT * sensor_range.quantization_step)
                    headroom = sensor_range.saturation_level - float(image[region][patch_mask[patch_region]].max())
                    contrast = _sample_contrast(group_contrast, noise, headroom, is_dim, rng)
                    if contrast is None:
                        continue
                    image[region] += contrast * signal[patch_region]
                    mask[region] |= patch_mask[patch_region]
                    members.append((center, patch.radius))
                    break


def _choose_item[Item](items: Sequence[Item], rng: np.random.Generator) -> Item:
    return items[int(rng.integers(len(items)))]


def _measure_clutter(image: np.ndarray, size: int) -> np.ndarray:
    """Return the local root mean square of the structures in `image` that are smaller than `size` pixels."""
    kernel_size = (size | 1, size | 1)
    residual = image - cv2.blur(image, kernel_size)
    return np.sqrt(np.maximum(cv2.blur(residual * residual, kernel_size), 0))


def _sample_position(clutter: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the (y, x) with the least `clutter` of a few. Targets among lamps and windows would teach false alarms."""
    candidates = rng.integers(clutter.shape, size=(POSITION_CANDIDATE_COUNT, 2))
    return candidates[clutter[candidates[:, 0], candidates[:, 1]].argmin()]


def _sample_neighbor(members: list[tuple[np.ndarray, float]], radius: float, rng: np.random.Generator) -> np.ndarray:
    center, member_radius = _choose_item(members, rng)
    distance, angle = member_radius + radius + rng.uniform(*CLUSTER_GAP_RANGE), rng.uniform(0, 2 * math.pi)
    return center + np.array([round(distance * math.sin(angle)), round(distance * math.cos(angle))])


def _sample_contrast(
    source_contrast: float, clutter: float, headroom: float, is_dim: bool, rng: np.random.Generator
) -> float | None:
    """Return a contrast of at most `headroom`, or None if that is too low to be visible in `clutter`."""
    min_contrast = max(MIN_PASTED_SCR * clutter, MIN_PASTED_CONTRAST)
    if headroom < min_contrast:
        return None
    contrast = source_contrast * math.exp(rng.uniform(-0.4, 0.3))
    if contrast > headroom:
        contrast = headroom * rng.uniform(MIN_HEADROOM_FRACTION, 1)
    if is_dim:
        contrast = min(contrast, max(rng.uniform(*DIM_SCR_RANGE) * clutter, MIN_DIM_GAIN * source_contrast))
    return max(contrast, min_contrast)


def _find_free_regions(
    mask: np.ndarray, patch_mask: np.ndarray, center: np.ndarray
) -> tuple[tuple[slice, slice], tuple[slice, slice]] | None:
    """Return the overlap of a patch at `center` as regions of `mask` and of `patch_mask`.

    Returns None if the target would be cut by an edge, or 8-connected to another one.
    """
    height, width = patch_mask.shape
    top, left = int(center[0]) - height // 2, int(center[1]) - width // 2
    y0, x0, y1, x1 = max(top, 0), max(left, 0), min(top + height, mask.shape[0]), min(left + width, mask.shape[1])
    if y0 >= y1 or x0 >= x1:
        return None
    region, patch_region = np.s_[y0:y1, x0:x1], np.s_[y0 - top : y1 - top, x0 - left : x1 - left]
    if np.count_nonzero(patch_mask[patch_region]) < np.count_nonzero(patch_mask):
        return None
    neighborhood = cv2.dilate(patch_mask.astype(np.uint8), np.ones((3, 3), np.uint8))
    return None if neighborhood[patch_region][mask[region]].any() else (region, patch_region)
