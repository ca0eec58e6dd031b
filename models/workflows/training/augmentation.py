"""Random augmentations of a normalized crop and its mask."""

import math

import cv2
import numpy as np

ImageAndMask = tuple[np.ndarray, np.ndarray]

COMPRESSION_STEP_RANGE = (0.3, 0.5)  # one gray level, in normalized units, of a nearly flat frame
COMPRESSION_QUALITY_RANGE = (75, 100)
COMPRESSED_CLUTTER_RANGE = (1.0, 2.5)  # the peak of a crop without a target, in gray levels
MIN_COMPRESSED_TARGET_CONTRAST = 15  # in gray levels; compression could erase a dimmer target


def random_flip_rotate(image: np.ndarray, mask: np.ndarray, rng: np.random.Generator) -> ImageAndMask:
    """Apply one of the eight combinations of flips and 90° rotations to `image` and `mask`."""
    y_step, x_step, transpose_sign = 1 - 2 * rng.integers(2, size=3)
    image, mask = image[::y_step, ::x_step], mask[::y_step, ::x_step]
    return (image.T, mask.T) if transpose_sign < 0 else (image, mask)


def sample_log_uniform(bounds: tuple[float, float], rng: np.random.Generator) -> float:
    return math.exp(rng.uniform(*np.log(bounds)))


def sample_scale_factor(rng: np.random.Generator) -> float:
    """Simulate another focal length or range. The range is narrow: more downscaling would erase one-pixel targets."""
    return math.exp(rng.uniform(-0.25, 0.4)) if rng.random() < 0.4 else 1.0


def resize_with_mask(image: np.ndarray, mask: np.ndarray, scale_factor: float, max_size: int) -> ImageAndMask:
    """Resize `image` and `mask` by `scale_factor`, to a height and width of at most `max_size`."""
    size = [min(max(round(length * scale_factor), 1), max_size) for length in image.shape[::-1]]
    soft_mask = cv2.resize(mask.astype(np.float32), size)
    # Interpolation can leave a one-pixel target below 0.5, so local maxima stay positive.
    peaks = (soft_mask > 0) & (soft_mask == cv2.dilate(soft_mask, np.ones((3, 3), np.uint8)))
    return cv2.resize(image, size), (soft_mask > 0.5) | peaks


def apply_sensor_jitter(image: np.ndarray, has_target: bool, rng: np.random.Generator) -> np.ndarray:
    """Simulate another sensor, and the gain and offset that normalization gives `image` in another scene."""
    if rng.random() < 0.15:  # optical blur
        image = cv2.GaussianBlur(image, (5, 5), rng.uniform(0.3, 0.7))
    if rng.random() < 0.3:  # temporal noise
        image = image + rng.uniform(0, 0.08) * rng.standard_normal(image.shape, np.float32)
    if rng.random() < 0.15:  # column fixed-pattern noise of uncooled arrays
        image = image + rng.uniform(0, 0.06) * rng.standard_normal(image.shape[1], np.float32)
    if not has_target and rng.random() < 0.2:  # the contrast of walls, windows and sky inverts at night
        image = -image
    return image * math.exp(rng.uniform(-0.6, 0.6)) + rng.normal(0, 0.5)


def apply_compression(image: np.ndarray, mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Simulate a low-contrast scene in an 8-bit JPEG or video, whose flat regions have islands of one gray level.

    Returns `image` unchanged if it has too wide a range for 8 bits that keep the targets of `mask` visible.
    """
    step = sample_log_uniform(COMPRESSION_STEP_RANGE, rng)
    if mask.any():
        background = cv2.morphologyEx(image, cv2.MORPH_OPEN, np.ones((15, 15), np.uint8))
        step = min(step, float((image - background)[mask].mean()) / MIN_COMPRESSED_TARGET_CONTRAST)
    else:
        # The blur and the power leave only the brightest patches above the lowest gray level.
        image = cv2.GaussianBlur(image - cv2.blur(image, (21, 21)), (0, 0), rng.uniform(1, 3)).clip(0)
        image = (image / max(float(image.max()), 1e-6)) ** rng.uniform(1, 5)
        image = (image * rng.uniform(*COMPRESSED_CLUTTER_RANGE) - rng.random()) * step
    if np.ptp(image) >= 254 * step:
        return image
    offset = float(image.min()) - rng.random() * step
    parameters = [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(*COMPRESSION_QUALITY_RANGE))]
    _, encoded = cv2.imencode(".jpg", np.rint((image - offset) / step).astype(np.uint8), parameters)
    return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_GRAYSCALE), np.float32) * step + offset
