import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from istd_models.workflows.training.clouds import add_cloud


def make_cloud(seed, mask):
    image = np.zeros(mask.shape, np.float32)
    cloud = add_cloud(image, mask, np.random.default_rng(seed))
    assert not image.any()
    return cloud


@given(st.integers(0, 9999), st.integers(1, 64), st.integers(1, 64))
def test_cloud_is_bright_and_bounded_at_any_crop_size(seed, height, width):
    cloud = make_cloud(seed, np.zeros((height, width), bool))
    assert cloud.dtype == np.float32 and cloud.shape == (height, width)
    assert cloud.min() >= 0 and 0.03 < cloud.max() < 8


def test_clouds_are_wider_than_point_targets():
    clouds = [make_cloud(seed, np.zeros((200, 200), bool)) for seed in range(50)]
    areas = [(cloud > cloud.max() / 2).sum() for cloud in clouds]
    assert np.percentile(areas, 10) > 20 and max(areas) > 150


def test_clouds_do_not_cover_targets():
    mask = np.pad(np.ones((4, 4), bool), 22)
    clouds = [make_cloud(seed, mask) for seed in range(100)]
    assert 20 < sum(cloud.any() for cloud in clouds) < 90
    assert all(cloud[mask].max() <= 0.05 * cloud.max() for cloud in clouds)
