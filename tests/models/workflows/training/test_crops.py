import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from istd_models.workflows import distributed
from istd_models.workflows.datasets.samples import Sample
from istd_models.workflows.training.augmentation import apply_compression, resize_with_mask
from istd_models.workflows.training.crops import CropBatches, create_loader
from istd_models.workflows.training.frames import NormalizedFrame
from istd_models.workflows.training.mining import compute_local_contrast, mine_hard_negatives
from istd_ops import normalize_frames
from support.scenes import TINY_RECIPE, make_target_frame


def standardize_frame(frame, polarity):
    """Moves no pixel, unlike the repairs of `normalize_frames`, so that a test can locate targets by value."""
    return (frame - frame.float().mean()) / frame.float().std()


def make_samples(height, width):
    return [Sample(str(seed), *make_target_frame(seed, height, width)) for seed in range(4)]


@given(st.integers(0, 999), st.integers(12, 90), st.integers(12, 90))
def test_masks_align_with_crops(seed, height, width):
    images, masks = CropBatches(
        make_samples(height, width),
        TINY_RECIPE.with_overrides(seed=seed, target_share=1.0),
        normalize=standardize_frame,
    )[0]
    assert images.shape == (4, 1, 32, 32) and masks.sum((1, 2, 3)).tolist() == [9] * 4
    assert torch.equal(images > 2, masks)


@given(st.integers(0, 999), st.integers(12, 90))
def test_jitter_preserves_mask_alignment(seed, height):
    images, masks = CropBatches(
        make_samples(height, 50),
        TINY_RECIPE.with_overrides(seed=seed, target_share=1.0, jitter_share=1.0),
        normalize=standardize_frame,
    )[0]
    assert masks.flatten(1).gather(1, images.flatten(1).argmax(1, keepdim=True)).all()


@given(st.integers(0, 39), st.integers(0, 39), st.floats(0.78, 1.5))
def test_resize_preserves_one_pixel_target(y, x, scale_factor):
    mask = np.zeros((40, 40), bool)
    mask[y, x] = True
    image, resized = resize_with_mask(mask.astype(np.float32), mask, scale_factor, 64)
    assert resized.flat[image.argmax()] and resized.sum() <= 4


def test_ranks_partition_global_batch():
    recipe, samples = TINY_RECIPE.with_overrides(jitter_share=0.5), make_samples(60, 60)
    global_batches = CropBatches(samples, recipe)
    for rank in range(2):
        assert torch.equal(CropBatches(samples, recipe, rank, 2)[1][0], global_batches[1][0][rank::2])
    assert not torch.equal(global_batches[0][0], global_batches[1][0])
    with pytest.raises(ValueError, match="multiple of the 3"):
        CropBatches(samples, recipe, 0, 3)


def test_small_crops_precede_at_least_one_full_size_epoch():
    for fraction, expected_sizes in ((0.5, [32, 32, 64, 64]), (0.99, [32, 32, 32, 64])):
        batches = CropBatches(
            make_samples(70, 70), TINY_RECIPE.with_overrides(epochs=4, crop=64, small_crop=32, small_share=fraction)
        )
        assert [images.shape[-1] for images, _ in batches] == expected_sizes


def test_mining_rounds_alternate_between_subsets():
    samples = make_samples(60, 60)
    index_parities = [
        {index % 2 for index, _, _ in mine_hard_negatives(samples, compute_local_contrast, 0.5, round_index)}
        for round_index in range(3)
    ]
    assert index_parities == [{0}, {1}, {0}]


def test_crops_contain_mined_clutter():
    samples = make_samples(200, 200)
    samples[2].frame[150:152, 100:102] = [[150, 140], [140, 140]]
    locations = mine_hard_negatives(samples, compute_local_contrast)
    assert locations[0] == (2, 150, 100)
    assert all(np.abs(np.argwhere(samples[index].mask) - (y, x)).max(1).min() > 8 for index, y, x in locations)
    batches = CropBatches(samples, TINY_RECIPE.with_overrides(target_share=0.0, hard_share=1.0))
    batches.set_hard_negatives(locations[:1])
    images, masks = batches[0]
    assert (images.masked_fill(masks, 0).amax((1, 2, 3)) > 10).all()


@given(st.sampled_from([np.uint8, np.uint16, np.int16, np.float32]), *[st.integers(0, 59)] * 2, st.integers(1, 70))
def test_region_equals_that_of_normalized_whole_frame(dtype, top, left, size):
    frame = make_target_frame(top, 60, 70)[0].astype(dtype)
    frame[::9, ::7], frame[:, :5] = 255, np.nan if dtype == np.float32 else 0
    expected = normalize_frames(torch.from_numpy(frame))[top : top + size, left : left + size]
    region = NormalizedFrame(frame, normalize_frames).extract_region(top, left, size, size)
    assert np.array_equal(region, expected) and np.isfinite(region).all()


def test_8_bit_frame_is_not_copied():
    frame = make_target_frame(0, 200, 200)[0]
    frame[::50, ::50] = 255
    arrays = [value for value in vars(NormalizedFrame(frame, normalize_frames)).values() if value is not frame]
    assert sum(np.asarray(array).nbytes for array in arrays) < frame.nbytes / 4


def test_background_fraction_of_crops_comes_from_target_free_frames():
    background = Sample("background", *make_target_frame(9, 200, 200))
    (y, x), background.mask = np.argwhere(background.mask)[4], np.zeros((200, 200), bool)
    recipe = TINY_RECIPE.with_overrides(batch_size=400, target_share=1.0, background_fraction=0.5)
    batches = CropBatches(make_samples(60, 60), recipe, backgrounds=[background])
    batches.set_hard_negatives([(4, y, x)])
    images, masks = batches[0]
    is_background = ~masks.flatten(1).any(1)
    assert is_background.float().mean() == pytest.approx(0.5, abs=0.07)
    assert (images[is_background].amax((1, 2, 3)) > 10).float().mean() == pytest.approx(0.75, abs=0.1)


@pytest.mark.parametrize(
    ("field", "expected_counts"), [("paste_fraction", {0, 18}), ("background_paste_fraction", {9})]
)
def test_single_targets_are_pasted_by_frame_kind(field, expected_counts):
    background = Sample("sky", np.full((60, 60), 50, np.uint8), np.zeros((60, 60), bool))
    recipe = TINY_RECIPE.with_overrides(batch_size=20, target_share=1.0, background_fraction=0.5, **{field: 1})
    masks = CropBatches(make_samples(60, 60), recipe, backgrounds=[background])[0][1]
    assert set(masks.sum((1, 2, 3)).tolist()) == expected_counts


def test_speckle_changes_only_crops_without_a_target():
    samples, recipe = make_samples(60, 60), TINY_RECIPE.with_overrides(batch_size=40, target_share=0.5)
    plain_images, plain_masks = CropBatches(samples, recipe)[0]
    images, masks = CropBatches(samples, recipe.with_overrides(speckle_fraction=1))[0]
    is_empty = ~plain_masks.flatten(1).any(1)
    assert 0 < is_empty.sum() < 40 and torch.equal(masks.sum((1, 2, 3)), plain_masks.sum((1, 2, 3)))
    assert torch.equal(~torch.isclose(images.std((1, 2, 3)), plain_images.std((1, 2, 3))), is_empty)


def test_clouds_are_unlabeled():
    samples, recipe = make_samples(60, 60), TINY_RECIPE.with_overrides(batch_size=200, target_share=0.0)
    plain_images, plain_masks = CropBatches(samples, recipe)[0]
    images, masks = CropBatches(samples, recipe.with_overrides(cloud_fraction=0.5))[0]
    assert torch.equal(masks.sum((1, 2, 3)), plain_masks.sum((1, 2, 3)))
    has_cloud = (images - plain_images).sum((1, 2, 3)) > 0.1
    assert has_cloud[~masks.flatten(1).any(1)].float().mean() == pytest.approx(0.5, abs=0.12)


@pytest.mark.parametrize(("upright_fraction", "expected"), [(0.0, 1 / 8), (0.5, 9 / 16), (1.0, 1)])
def test_upright_fraction_of_crops_keeps_its_orientation(upright_fraction, expected):
    (sample, *_) = make_samples(32, 32)
    recipe = TINY_RECIPE.with_overrides(batch_size=400, crop=32, upright_fraction=upright_fraction)
    is_upright = (CropBatches([sample], recipe)[0][0] == normalize_frames(torch.from_numpy(sample.frame))).all(
        (1, 2, 3)
    )
    assert is_upright.float().mean() == pytest.approx(expected, abs=0.06)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("has_process_group", [False, True])
def test_workers_are_not_forked_in_a_process_group(monkeypatch, has_process_group):
    monkeypatch.setattr(distributed, "is_initialized", lambda: has_process_group)
    loader = create_loader(CropBatches(make_samples(40, 40), TINY_RECIPE), range(2), torch.device("cuda"))
    assert (loader.num_workers == 0) == has_process_group


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_workers_inherit_no_unreachable_tensor():
    batches, tensor = CropBatches(make_samples(40, 40), TINY_RECIPE), torch.zeros(1)
    tensor.cycle, reference = tensor, weakref.ref(tensor)
    del tensor
    create_loader(batches, range(2), torch.device("cuda"))
    assert reference() is None


@given(st.integers(0, 9999), st.floats(0.05, 60), st.integers(12, 64))
def test_compression_keeps_targets_visible(seed, contrast, width):
    mask = make_target_frame(seed, 40, width)[1]
    image = apply_compression(np.float32(contrast) * mask + 2, mask, np.random.default_rng(seed))
    assert image.dtype == np.float32 and np.median(image) == pytest.approx(2, abs=0.1 * contrast)
    assert image[mask].mean() - 2 == pytest.approx(contrast, rel=0.45)


def test_compression_reduces_clutter_to_a_few_gray_levels():
    mask, level_counts = np.zeros((48, 48), bool), []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        image = apply_compression(rng.normal(0, 3, mask.shape).astype(np.float32), mask, rng)
        assert image.dtype == np.float32 and np.ptp(image) <= 2
        level_counts.append(len(np.unique(image)))
    assert 2 <= np.median(level_counts) <= 4
    assert np.ptp(apply_compression(np.ones(mask.shape, np.float32), mask, rng)) == 0
