"""The datasets, training runs and table rows of which an experiment consists.

`istd --help` imports this module, so it must not import torch or the image libraries.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..recipes import Recipe, split_overrides

SIRST, NUDT, IRSTD = DATASETS = ("SIRST", "NUDT-SIRST", "IRSTD-1k")
SPLITS = {SIRST: "idx_427", NUDT: "img_idx", IRSTD: "root"}
PASTED = "pasted-targets"  # generated from backgrounds/val and the targets of SIRST's validation frames
PASTED_SUBSETS = {  # each subset's synthesis settings
    "empty": Recipe(),
    "single": Recipe(paste_fraction=1),
    "dim": Recipe(paste_fraction=1, dim_fraction=1),
    "extended": Recipe(paste_fraction=1, extended_fraction=1),
    "clusters": Recipe(cluster_fraction=1, max_cluster_size=16),
}


@dataclass(frozen=True)
class TrainingSpec:
    """A training run, initialized from the result of `init` if given. Experiments share runs of the same `name`."""

    name: str
    datasets: Sequence[str]
    recipe: Recipe
    init: "TrainingSpec | None" = None
    backgrounds: Sequence[str] = ()  # directories of target-free frames, relative to the data directory
    stop_epoch: int | None = None  # the result is this epoch, not the one with the highest validation IoU


@dataclass(frozen=True)
class EvaluationSpec:
    """One table row. `source` is a training run or the name of bundled weights; `paper` holds fractions."""

    label: str
    source: TrainingSpec | str
    dataset: str
    subset: str = "test"
    paper: Mapping[str, float] = field(default_factory=dict)
    noise: float = 0
    prefilter: str | None = None
    windowing: Mapping[str, Any] = field(default_factory=dict)  # overrides of the checkpoint's settings
    precision: str = "float32"
    engine: bool = True


@dataclass(frozen=True)
class Experiment:
    title: str
    rows: Sequence[EvaluationSpec]


def derive_recipe(recipe: Recipe, **overrides: Any) -> Recipe:
    """`Recipe.with_overrides` without the validation of model options, which imports torch."""
    values, options = split_overrides(overrides)
    return replace(recipe, **values, model_options={**recipe.model_options, **options})
