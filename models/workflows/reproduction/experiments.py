"""The papers' experiments with their published figures, and the project's own.

`istd --help` imports this module, so it must not import torch or the image libraries.
"""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..recipes import PRESETS
from .bundled import BUNDLED_TRAININGS, LEFT_OUT_TRAININGS
from .specs import (
    DATASETS,
    IRSTD,
    NUDT,
    PASTED,
    PASTED_SUBSETS,
    SIRST,
    EvaluationSpec,
    Experiment,
    TrainingSpec,
    derive_recipe,
)


def _define_training(name: str, dataset: str, preset: str, **overrides: Any) -> TrainingSpec:
    parts = [name, dataset.lower(), *(f"{key}-{value}" for key, value in overrides.items())]
    return TrainingSpec("-".join(parts), [dataset], derive_recipe(PRESETS[preset], **({"val_every": 20} | overrides)))


def _define_chfnet_row(
    label: str, iou: float, niou: float, pd: float, fa: float, prefilter: str | None = None, **model_options: Any
) -> EvaluationSpec:
    """The metrics are in the paper's units: percent, and `fa` in 1e-5."""
    paper = {"iou": iou / 100, "niou": niou / 100, "pd": pd / 100, "fa": fa * 1e-5}
    return EvaluationSpec(
        label, _define_training("chfnet", SIRST, "chfnet", **model_options), SIRST, "test", paper, prefilter=prefilter
    )


def _define_scuanet_row(
    label: str, dataset: str, pd: float, fa: float, iou: float, noise: float = 0, **model_options: Any
) -> EvaluationSpec:
    """The metrics are in the paper's units: `pd` in percent, `fa` in 1e-6."""
    training = _define_training(
        "scuanet", dataset, "scuanet-nudt" if dataset == NUDT else "scuanet-irstd", **model_options
    )
    return EvaluationSpec(label, training, dataset, "test", {"iou": iou, "pd": pd / 100, "fa": fa * 1e-6}, noise=noise)


_CHFNET_ROW = _define_chfnet_row("CHFNet", 78.76, 77.65, 98.91, 1.814)
_SCUANET_ROWS = [
    _define_scuanet_row("SCUA-Net", NUDT, 99.15, 0.558, 0.957),
    _define_scuanet_row("SCUA-Net", IRSTD, 91.87, 52.21, 0.628),
]

PAPER_EXPERIMENTS = {
    "chfnet-table1": Experiment("CHFNet, table 1: main result", [_CHFNET_ROW]),
    "chfnet-table2": Experiment(
        "CHFNet, table 2: components",
        [
            _define_chfnet_row("UNet", 69.28, 71.77, 94.50, 2.653, hlf_blocks=0, curvature="none"),
            _define_chfnet_row("UNet + curvature", 75.80, 76.35, 97.91, 3.402, hlf_blocks=0),
            _define_chfnet_row("UNet + HLF", 77.55, 75.38, 98.80, 0.138, curvature="none"),
            replace(_CHFNET_ROW, label="HLF + curvature"),
        ],
    ),
    "chfnet-table3": Experiment(
        "CHFNet, table 3: HLF blocks",
        [
            _define_chfnet_row("0", 75.80, 76.35, 97.90, 3.402, hlf_blocks=0),
            _define_chfnet_row("1", 76.11, 76.47, 97.96, 4.280, hlf_blocks=1),
            _define_chfnet_row("2", 76.89, 77.52, 98.17, 2.129, hlf_blocks=2),
            replace(_CHFNET_ROW, label="3"),
        ],
    ),
    "chfnet-table4": Experiment(
        "CHFNet, table 4: gated layers",
        [
            _define_chfnet_row("0", 76.37, 74.95, 97.77, 0.528, gated_layers=0),
            _define_chfnet_row("1", 76.42, 74.70, 98.52, 3.087, gated_layers=1),
            _define_chfnet_row("2", 77.35, 75.63, 98.65, 2.852, gated_layers=2),
            replace(_CHFNET_ROW, label="3"),
        ],
    ),
    "chfnet-table5": Experiment(
        "CHFNet, table 5: curvatures",
        [
            replace(_CHFNET_ROW, label="WMC"),
            _define_chfnet_row("MC", 74.40, 73.50, 98.80, 2.391, curvature="mc"),
            _define_chfnet_row("DC", 76.97, 74.58, 98.01, 0.408, curvature="dc"),
        ],
    ),
    "chfnet-table6": Experiment(
        "CHFNet, table 6: prefilters",
        [
            _define_chfnet_row("Mean", 72.72, 73.88, 98.08, 5.052, "mean"),
            _define_chfnet_row("Gaussian", 77.90, 75.54, 98.08, 0.634, "gaussian"),
            _define_chfnet_row("DCT", 74.95, 73.75, 98.08, 2.315, "dct"),
            replace(_CHFNET_ROW, label="No filter"),
        ],
    ),
    "scuanet-table1": Experiment("SCUA-Net, table 1: main results", _SCUANET_ROWS),
    "scuanet-table3": Experiment(
        "SCUA-Net, table 3: attention",
        [
            _define_scuanet_row("None", NUDT, 98.63, 1.90, 0.891, attention="none"),
            _define_scuanet_row("GCC", NUDT, 96.99, 0.92, 0.926, attention="gcc"),
            _define_scuanet_row("CA", NUDT, 99.12, 1.56, 0.922, attention="ca"),
            replace(_SCUANET_ROWS[0], label="GCC-CA"),
            _define_scuanet_row("None", IRSTD, 92.26, 113.018, 0.577, attention="none"),
            _define_scuanet_row("GCC", IRSTD, 93.27, 67.981, 0.625, attention="gcc"),
            _define_scuanet_row("CA", IRSTD, 92.26, 53.160, 0.604, attention="ca"),
            replace(_SCUANET_ROWS[1], label="GCC-CA"),
        ],
    ),
    "scuanet-table4": Experiment(
        "SCUA-Net, table 4: noise",
        [
            _define_scuanet_row("Clean", NUDT, 98.66, 0.598, 0.9552),
            _define_scuanet_row("σ = 1", NUDT, 98.71, 0.693, 0.9508, noise=1),
            _define_scuanet_row("σ = 2", NUDT, 97.43, 0.957, 0.9230, noise=2),
            _define_scuanet_row("σ = 3", NUDT, 89.28, 0.797, 0.8203, noise=3),
        ],
    ),
}

_FULL_DETECTOR = TrainingSpec("detector-full", DATASETS, PRESETS["detector"])
_SHORT_RUN_OVERRIDES = {"crop": 48, "epochs": 24, "val_every": 24}


def _define_release(title: str, name: str) -> Experiment:
    subsets = [(dataset, "test") for dataset in DATASETS]
    subsets += [("frames", "occupied"), *((PASTED, subset) for subset in PASTED_SUBSETS)]
    return Experiment(title, [EvaluationSpec(name, BUNDLED_TRAININGS[name], *subset) for subset in subsets])


PROJECT_EXPERIMENTS = {
    "bundled-chfnet": _define_release("The default detector", "chfnet"),
    "bundled-chfnet-fast": _define_release("The fast detector", "chfnet-fast"),
    "bundled-scuanet": _define_release("The narrow SCUA-Net", "scuanet"),
    "left-out": Experiment(
        "Synthesis, scored on a dataset that was left out of training",
        [EvaluationSpec(label, training, SIRST, "train") for label, training in LEFT_OUT_TRAININGS.items()],
    ),
    "detector-full": Experiment(
        "The default detector at full length, beside the bundled one",
        [
            row
            for dataset in DATASETS
            for row in (
                EvaluationSpec("Full length", _FULL_DETECTOR, dataset, "val"),
                EvaluationSpec("Bundled", "chfnet", dataset, "val"),
            )
        ],
    ),
    "blending": Experiment(
        "Gaussian blending, uniform blending and whole frames",
        [
            EvaluationSpec("Gaussian", "scuanet", IRSTD, "val"),
            EvaluationSpec("Uniform", "scuanet", IRSTD, "val", windowing={"sigma": 1e9}),
            EvaluationSpec("Whole frame", "scuanet", IRSTD, "val", windowing={"whole_frame_pixels": sys.maxsize}),
        ],
    ),
    "precision": Experiment(
        "The fused engine and half precision",
        [
            EvaluationSpec(
                f"{name}, {'engine' if engine else 'plain'}, {dtype}",
                name,
                SIRST,
                "val",
                precision=dtype,
                engine=engine,
            )
            for name in ("chfnet", "scuanet")
            for engine, dtype in ((False, "float32"), (True, "float32"), (True, "bfloat16"), (True, "float16"))
        ],
    ),
    "learning-rate": Experiment(
        "SCUA-Net's learning rate of 0.05 against 0.001, in short runs at width 8",
        [
            EvaluationSpec(
                f"{lr:g}",
                _define_training("scuanet", NUDT, "scuanet-nudt", width=8, lr=lr, **_SHORT_RUN_OVERRIDES),
                NUDT,
                "val",
            )
            for lr in (0.05, 1e-3)
        ],
    ),
}

EXPERIMENTS = PAPER_EXPERIMENTS | PROJECT_EXPERIMENTS
GROUPS = {"main": ["scuanet-table1", "chfnet-table1"], "papers": list(PAPER_EXPERIMENTS)}


def select_experiments(names: Sequence[str], with_weights: bool = False) -> dict[str, Experiment]:
    """Return the experiments and groups in `names`. `with_weights` rejects those that compare several models."""
    experiments = {}
    for name in (member for group in names for member in GROUPS.get(group, [group])):
        if name not in EXPERIMENTS:
            raise ValueError(f"experiment must be one of {', '.join([*GROUPS, *EXPERIMENTS])}, got {name!r}")
        rows = EXPERIMENTS[name].rows
        if with_weights and any(a.dataset == b.dataset and a.source != b.source for a in rows for b in rows):
            raise ValueError(f"{name} compares several models, so one --weights cannot replace them")
        experiments[name] = EXPERIMENTS[name]
    return experiments
