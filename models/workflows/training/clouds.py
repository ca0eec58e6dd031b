"""Synthetic negatives: small clouds, which the datasets contain too rarely for a network to learn to reject."""

import math

import cv2
import numpy as np

from .augmentation import sample_log_uniform

MINOR_SIGMA_RANGE = (2.4, 6.0)  # in pixels; narrower clouds would resemble real targets
ELONGATION_RANGE = (1.0, 2.2)
EDGE_EXPONENT_RANGE = (1.0, 1.6)  # 1 is a Gaussian; higher values flatten the top and steepen the edge
CONTRAST_RANGE = (0.1, 2.5)  # in normalized units
TEXTURE_SIGMA_RANGE = (1.2, 3.0)
MAX_TEXTURE_DEVIATION = 0.3  # of the logarithm of the brightness
MAX_TARGET_OVERLAP = 0.02  # of the cloud's peak, at any target pixel


def add_cloud(image: np.ndarray, mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return `image` (H, W) with a diffuse bright patch, or unchanged if the patch would cover a target of `mask`."""
    minor_sigma, angle = sample_log_uniform(MINOR_SIGMA_RANGE, rng), rng.uniform(0, math.pi)
    major_sigma = minor_sigma * sample_log_uniform(ELONGATION_RANGE, rng)
    y, x = (np.arange(length, dtype=np.float32) - rng.uniform(0, length) for length in image.shape)
    minor_offset = (y[:, None] * math.cos(angle) + x * math.sin(angle)) / minor_sigma
    major_offset = (x * math.cos(angle) - y[:, None] * math.sin(angle)) / major_sigma
    envelope = np.exp(-0.5 * (minor_offset**2 + major_offset**2) ** rng.uniform(*EDGE_EXPONENT_RANGE))
    if (envelope[mask] > MAX_TARGET_OVERLAP).any():
        return image
    texture = cv2.GaussianBlur(rng.standard_normal(image.shape, np.float32), (0, 0), rng.uniform(*TEXTURE_SIGMA_RANGE))
    texture = (texture - texture.mean()) * (rng.uniform(0, MAX_TEXTURE_DEVIATION) / max(float(texture.std()), 1e-6))
    return image + sample_log_uniform(CONTRAST_RANGE, rng) * envelope * np.exp(texture)
