import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from istd_models.workflows.recipes import Recipe
from istd_models.workflows.training.frames import UNLIMITED_RANGE, NormalizedFrame, SensorRange
from istd_models.workflows.training.synthesis import TargetPaster, extract_target_patch
from istd_ops.metrics import find_targets

Y, X = np.indices((40, 40))
BLOB = np.exp(-((Y - 20) ** 2 + (X - 20) ** 2) / 4.0).astype(np.float32)
RAMP = (0.3 * Y - 0.1 * X).astype(np.float32)


def extract_patches(frame, mask):
    normalized = NormalizedFrame(frame, lambda values, polarity: values)
    return [extract_target_patch(normalized, mask, target) for target in find_targets(mask, mask)]


def paste(seed, size=64, sensor_range=UNLIMITED_RANGE, **fields):
    """Return the added signal and the mask, for a background with noise of standard deviation 0.1."""
    rng = np.random.default_rng(seed)
    image, mask = rng.normal(0, 0.1, (size, size)).astype(np.float32), np.zeros((size, size), bool)
    paster = TargetPaster(extract_patches(RAMP + 5 * BLOB, BLOB > 0.5), Recipe(**fields))
    pasted_image, pasted_mask = paster.paste_targets(image, mask, rng, sensor_range)
    assert not mask.any() and pasted_image.dtype == np.float32
    return pasted_image - image, pasted_mask


def test_patch_is_the_target_without_its_background():
    (patch,) = extract_patches(RAMP + 5 * BLOB, BLOB > 0.5)
    assert patch.contrast == pytest.approx(5, rel=0.01) and patch.area == 9
    np.testing.assert_allclose(patch.signal, BLOB[15:26, 15:26], atol=0.03)


def test_dark_crowded_and_cut_targets_are_not_extracted():
    mask = BLOB > 0.5
    assert extract_patches(RAMP - 5 * BLOB, mask) == [None]
    assert extract_patches(5 * BLOB + 5 * np.roll(BLOB, 5, 1), mask | np.roll(mask, 5, 1)) == [None, None]
    assert extract_patches(5 * BLOB[18:], mask[18:]) == extract_patches(5 * BLOB[:23], mask[:23]) == [None]
    with pytest.raises(ValueError, match="cluster_fraction to 0"):
        TargetPaster([], Recipe(paste_fraction=1))


@given(st.integers(0, 9999), st.integers(1, 64))
def test_cluster_members_are_whole_separate_and_close(seed, size):
    signal, mask = paste(seed, size, cluster_fraction=1)
    targets = find_targets(mask, signal)
    assert len(targets) <= 12 and all(target.area == 9 and target.score > 3 for target in targets)
    reach = ndimage.binary_dilation(mask, np.ones((9, 9)))
    assert ndimage.label(reach, np.ones((3, 3)))[1] <= 1 and not signal[~reach].any()


def test_cluster_sizes_cover_the_range():
    counts = {len(find_targets(*[paste(seed, cluster_fraction=1, max_cluster_size=6)[1]] * 2)) for seed in range(40)}
    assert counts == {2, 3, 4, 5, 6}


def test_extended_targets_cover_the_area_range():
    results = [paste(seed, paste_fraction=1, extended_fraction=1) for seed in range(40)]
    areas = [mask.sum() for _, mask in results]
    assert 15 <= min(areas) < 50 and 200 < max(areas) <= 350
    assert all(signal[mask].min() > 0.3 * signal.max() for signal, mask in results)


def test_dim_targets_stay_above_the_noise():
    peaks = [paste(seed, paste_fraction=1, dim_fraction=1)[0].max() for seed in range(20)]
    assert min(peaks) > 0.5 and max(peaks) < 1.5


@given(st.integers(0, 9999))
def test_targets_stay_below_the_saturation_level(seed):
    signal, mask = paste(seed, sensor_range=SensorRange(0, 3), paste_fraction=1)
    assert mask.sum() == 9 and 0.5 < signal.max() <= 3
    assert not paste(seed, sensor_range=SensorRange(0, 0.3), paste_fraction=1)[
        1
    ].any()  # it would be invisible in the noise


def test_dim_targets_span_several_gray_levels():
    options = {"sensor_range": SensorRange(0.5, np.inf), "paste_fraction": 1, "dim_fraction": 1}
    assert min(paste(seed, **options)[0].max() for seed in range(20)) > 8.9 * 0.5


def test_sensor_range_is_known_for_8_bit_frames():
    frame = np.tile(np.arange(40, 120, dtype=np.uint8), (8, 1))
    assert NormalizedFrame(frame, lambda values, polarity: (values.float() - 80) / 25).sensor_range == pytest.approx(
        (0.04, 7)
    )
    for other_frame in (frame.astype(np.uint16), frame.astype(np.float32), np.zeros_like(frame)):
        assert NormalizedFrame(other_frame, lambda values, polarity: values.float()).sensor_range == UNLIMITED_RANGE


@given(st.integers(0, 9999))
def test_speckle_covers_the_crop_and_keeps_its_mean(seed):
    paster = TargetPaster(extract_patches(RAMP + 5 * BLOB, BLOB > 0.5), Recipe(speckle_fraction=1))
    image = paster.add_speckle(np.full((128, 128), 2, np.float32), np.random.default_rng(seed))
    assert image.dtype == np.float32 and image.mean() == pytest.approx(2, abs=0.1)
    assert image.reshape(2, 64, 2, 64).max((1, 3)).min() > 2.3


def test_paste_fraction_is_a_probability():
    assert np.mean([paste(seed, 32, paste_fraction=0.3)[1].any() for seed in range(200)]) == pytest.approx(0.3, abs=0.1)
