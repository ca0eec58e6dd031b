"""Hard negative mining: the background locations of training frames with the highest scores."""

from collections.abc import Callable, Sequence

import cv2
import numpy as np

import istd_ops

from ..datasets.samples import Sample
from ..distributed import all_gather, get_shard
from ..reporting.progress import create_progress_bar
from .crops import SampleLocation
from .frames import normalize_array

MEAN_PEAKS_PER_FRAME = 2
MAX_PEAKS_PER_FRAME = 12  # prevents one cluttered frame from dominating the pool
BACKGROUND_PEAK_FACTOR = 4  # multiplies both counts for target-free frames, which are few and all clutter
SUPPRESSION_SIZE = 17  # no peak is selected in the square of this size around a target pixel or another peak


def compute_local_contrast(frame: np.ndarray, polarity: str = "white-hot") -> np.ndarray:
    """Return the top-hat transform of `frame`, which ranks clutter before a trained model exists."""
    normalized = normalize_array(frame, istd_ops.normalize_frames, polarity)
    return cv2.morphologyEx(normalized, cv2.MORPH_TOPHAT, np.ones((9, 9), np.uint8))


def mine_hard_negatives(
    samples: Sequence[Sample],
    compute_scores: Callable[[np.ndarray], np.ndarray],
    fraction: float = 1.0,
    round_index: int = 0,
    progress: bool = False,
    peak_factor: int = 1,
) -> list[SampleLocation]:
    """Return (sample_index, y, x) of the highest background peaks of `compute_scores(frame)`.

    Searches `fraction` of `samples`; `round_index` selects the subset. `peak_factor` multiplies the peak counts.
    """
    stride = min(round(1 / fraction), len(samples))
    indices = range(round_index % stride, len(samples), stride)
    max_count = peak_factor * MAX_PEAKS_PER_FRAME
    local_peaks = [
        (-score, index, y, x)
        for index in create_progress_bar(get_shard(indices), "Mining", progress)
        for score, y, x in _find_background_peaks(compute_scores(samples[index].frame), samples[index].mask, max_count)
    ]
    ranked_peaks = sorted(peak for shard in all_gather(local_peaks) for peak in shard)
    return [peak[1:] for peak in ranked_peaks[: peak_factor * MEAN_PEAKS_PER_FRAME * len(indices)]]


def _find_background_peaks(scores: np.ndarray, mask: np.ndarray, max_count: int) -> list[tuple[float, int, int]]:
    near_target = cv2.dilate(mask.astype(np.uint8), np.ones((SUPPRESSION_SIZE, SUPPRESSION_SIZE), np.uint8))
    scores, radius, peaks = np.where(near_target, 0, scores), SUPPRESSION_SIZE // 2, []
    for _ in range(max_count):
        y, x = divmod(int(scores.argmax()), scores.shape[1])
        if scores[y, x] > 0:
            peaks.append((float(scores[y, x]), y, x))
        scores[max(y - radius, 0) : y + radius + 1, max(x - radius, 0) : x + radius + 1] = 0
    return peaks
