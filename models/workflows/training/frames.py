"""Normalized frames in little memory."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from ..images.frames import convert_to_tensor

Normalizer = Callable[..., torch.Tensor]  # called as `istd_ops.normalize_frames(frame, polarity=polarity)`


class SensorRange(NamedTuple):
    """One gray level, and the highest value that the camera can record, in normalized units."""

    quantization_step: float
    saturation_level: float


UNLIMITED_RANGE = SensorRange(0.0, math.inf)


def normalize_array(frame: np.ndarray, normalize: Normalizer, polarity: str) -> np.ndarray:
    """Return `normalize(frame)` for a NumPy `frame` (H, W)."""
    return normalize(convert_to_tensor(frame), polarity=polarity).numpy()


class NormalizedFrame:
    """Regions of `normalize(frame)`, exactly, where `normalize` needs the whole frame.

    A float32 copy would take four times the memory of an 8-bit frame. But except for repaired pixels, the result is a
    function of the pixel's value. So for 8- and 16-bit frames this holds a lookup table and a list of exceptions.

    `sensor_range` is known only for an 8-bit frame: other dtypes do not give the sensor's bit depth.
    """

    def __init__(self, frame: np.ndarray, normalize: Normalizer, polarity: str = "white-hot") -> None:
        normalized = normalize_array(frame, normalize, polarity)
        self._pixels, self._table = normalized, None
        self.sensor_range = UNLIMITED_RANGE
        if frame.dtype == np.uint8 and (deviation := frame.std()):
            step = float(normalized.std() / deviation)
            unused_level_count = int(frame.min()) if polarity == "black-hot" else 255 - int(frame.max())
            self.sensor_range = SensorRange(step, float(normalized.max()) + unused_level_count * step)
        if frame.dtype not in (np.uint8, np.uint16):
            return
        table = np.zeros(int(frame.max()) + 1, np.float32)
        table[frame] = normalized
        # An entry may come from a repaired pixel. If most pixels of its value disagree, one of those replaces it.
        is_exception = table[frame] != normalized
        values, results = frame[is_exception], normalized[is_exception]
        if values.size:
            pixel_counts = np.bincount(frame.ravel())
            is_majority = (2 * np.bincount(values, minlength=table.size) > pixel_counts)[values]
            table[values[is_majority]] = results[is_majority]
        indices = np.flatnonzero(table[frame] != normalized)
        if table.nbytes + 12 * indices.size < normalized.nbytes:
            self._pixels, self._table = frame, table
            self._exception_indices, self._exception_values = indices, normalized.ravel()[indices]

    def extract_region(self, top: int, left: int, height: int, width: int) -> np.ndarray:
        """Return a new float32 array of the region, clipped at the frame's bottom and right edges."""
        pixels = self._pixels[top : top + height, left : left + width]
        if self._table is None:
            return pixels.copy()
        region, frame_width = self._table.take(pixels), self._pixels.shape[1]
        begin, end = self._exception_indices.searchsorted([top * frame_width, (top + height) * frame_width])
        if begin < end:
            y, x = np.divmod(self._exception_indices[begin:end], frame_width)
            is_inside = (x >= left) & (x < left + width)
            region[y[is_inside] - top, x[is_inside] - left] = self._exception_values[begin:end][is_inside]
        return region
