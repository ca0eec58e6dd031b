"""The training runs that produced the bundled weights. Each stage starts from the result of the previous one.

`istd --help` imports this module, so it must not import torch or the image libraries.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..recipes import PRESETS, Recipe
from .specs import DATASETS, IRSTD, NUDT, SIRST, TrainingSpec, derive_recipe

_OVERSAMPLED_DATASETS = [*DATASETS, SIRST, NUDT]  # the two with fewer pixels, twice
_BACKGROUNDS = ["backgrounds/train"]

_PLAIN_RECIPE = derive_recipe(
    PRESETS["detector"],
    crop=96,
    epochs=260,
    small_share=0.77,
    mine_every=15,
    mine_share=0.25,
    val_every=26,
    precision="bfloat16",
)
_CLOUD_RECIPE = derive_recipe(
    PRESETS["adapt"],
    lr=1.2e-3,
    warmup_steps=200,
    target_share=0.6,
    hard_share=0.3,
    jitter_share=0.15,
    ema_decay=0.999,
    background_fraction=0.15,
    seed=3,
)
_PASTE_RECIPE = derive_recipe(
    _CLOUD_RECIPE,
    ema_decay=0.998,
    paste_fraction=0.0,
    background_paste_fraction=0.35,
    cluster_fraction=0.015,
    extended_fraction=0.2,
    speckle_fraction=0.06,
    cloud_fraction=0.0,
    compression_fraction=0.0,
    upright_fraction=0.0,
    seed=2,
)


def _define_stage(
    name: str, init: TrainingSpec | None, datasets: Sequence[str], recipe: Recipe, **overrides: Any
) -> TrainingSpec:
    """A stage with synthesis also trains on the target-free frames."""
    recipe = derive_recipe(recipe, **overrides)
    return TrainingSpec(name, datasets, recipe, init, _BACKGROUNDS if recipe.has_synthesis else ())


def _define_chfnet() -> TrainingSpec:
    stage = _define_stage("bundled-chfnet-first", None, DATASETS, _PLAIN_RECIPE)
    options = dict(epochs=40, small_crop=56, small_share=0.78, lr=1.2e-3, mine_every=14, val_every=20, seed=1)
    stage = _define_stage("bundled-chfnet", stage, _OVERSAMPLED_DATASETS, _PLAIN_RECIPE, **options)
    options = dict(epochs=40, lr=1e-3, mine_every=10, mine_share=0.5, val_every=8)
    stage = _define_stage("bundled-chfnet-paste", stage, _OVERSAMPLED_DATASETS, _PASTE_RECIPE, **options)
    # An earlier epoch can have a higher IoU, but finds fewer targets and clusters.
    stage = replace(stage, stop_epoch=40)
    options = dict(
        epochs=104, batch_size=12, small_crop=64, small_share=0.46, mine_every=13, mine_share=0.25, val_every=26
    )
    options |= dict(cloud_fraction=0.35, compression_fraction=0.0)
    stage = _define_stage("bundled-chfnet-small-crops", stage, _OVERSAMPLED_DATASETS, _CLOUD_RECIPE, **options)
    stage = replace(stage, stop_epoch=34)
    options = dict(epochs=54, batch_size=12, lr=1e-3, mine_every=11, mine_share=0.34, val_every=18, seed=4)
    return _define_stage("bundled-chfnet-clouds", stage, _OVERSAMPLED_DATASETS, _CLOUD_RECIPE, **options)


_FAST_FIRST_STAGE = _define_stage(
    "bundled-chfnet-fast-first",
    None,
    [NUDT, IRSTD],
    PRESETS["detector"],
    stem_stride=2,
    crop=64,
    epochs=160,
    lr=4e-3,
    min_lr=1.2e-3,
    target_share=0.65,
    hard_share=0.2,
    mine_every=20,
    mine_share=0.34,
    val_every=32,
    ema_decay=0.998,
    background_fraction=0.12,
    paste_fraction=0.15,
    background_paste_fraction=0.15,
    cluster_fraction=0.04,
    extended_fraction=0.3,
    dim_fraction=0.15,
)


def _define_fast_chfnet() -> TrainingSpec:
    options = dict(stem_stride=2, epochs=48, lr=1.5e-3, mine_every=12, val_every=16)
    stage = _define_stage(
        "bundled-chfnet-fast-paste", _FAST_FIRST_STAGE, _OVERSAMPLED_DATASETS, _PASTE_RECIPE, **options
    )
    options = dict(stem_stride=2, epochs=40, mine_every=14, val_every=20, ema_decay=0.998)
    return _define_stage("bundled-chfnet-fast-clouds", stage, _OVERSAMPLED_DATASETS, _CLOUD_RECIPE, **options)


def _define_scuanet() -> TrainingSpec:
    options: dict[str, Any] = dict(model="scuanet", width=8, crop=128)
    stage = _define_stage(
        "bundled-scuanet",
        None,
        DATASETS,
        _PLAIN_RECIPE,
        **options,
        epochs=48,
        small_share=0.89,
        mine_share=0.1,
        val_every=48,
    )
    options |= dict(epochs=12, warmup_steps=50, mine_every=6, mine_share=0.25, val_every=12, ema_decay=0.99)
    options |= dict(background_fraction=0.1, cluster_fraction=0.0, speckle_fraction=0.0)
    stage = _define_stage(
        "bundled-scuanet-paste",
        stage,
        DATASETS,
        _PASTE_RECIPE,
        **options,
        target_share=0.55,
        hard_share=0.4,
        jitter_share=0.12,
    )
    return _define_stage("bundled-scuanet-clouds", stage, DATASETS, _CLOUD_RECIPE, **options)


def _define_left_out_trainings() -> dict[str, TrainingSpec]:
    """Continue the fast detector's first stage, which has not seen SIRST, with one more feature in each run."""
    recipe = derive_recipe(
        _CLOUD_RECIPE, stem_stride=2, epochs=12, mine_every=4, mine_share=0.5, val_every=12, ema_decay=0.99
    )
    without_upright = replace(recipe, upright_fraction=0.0)
    without_clouds = replace(without_upright, cloud_fraction=0.0, compression_fraction=0.0)
    paste_fields = (
        "paste_fraction",
        "background_paste_fraction",
        "cluster_fraction",
        "dim_fraction",
        "speckle_fraction",
    )
    recipes = {
        "Labeled frames": derive_recipe(without_clouds, **dict.fromkeys(paste_fields, 0.0)),
        "+ backgrounds, pasted targets": without_clouds,
        "+ clouds, compression": without_upright,
        "+ upright crops": recipe,
    }
    return {
        label: _define_stage(f"left-out-{index}", _FAST_FIRST_STAGE, [NUDT, IRSTD], recipe)
        for index, (label, recipe) in enumerate(recipes.items())
    }


BUNDLED_TRAININGS = {"chfnet": _define_chfnet(), "chfnet-fast": _define_fast_chfnet(), "scuanet": _define_scuanet()}
LEFT_OUT_TRAININGS = _define_left_out_trainings()
