"""Training hyperparameters and their presets. `istd --help` imports this module, so torch is imported lazily."""

import ast
import math
import numbers
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

    from ..checkpoints import Windowing

CHOICES = {
    "loss": ("iou", "soft-iou", "ohem-dice"),
    "optimizer": ("adam", "adamw", "muon"),
    "schedule": ("constant", "cosine", "step"),
    "precision": ("auto", "float32", "bfloat16", "float16"),
    **dict.fromkeys(("dataset_polarity", "background_polarity"), ("white-hot", "black-hot")),
}
MINIMUMS = {
    **dict.fromkeys(("epochs", "batch_size", "val_every", "mine_every"), 1),
    **dict.fromkeys(("min_lr", "weight_decay", "ohem_weight", "warmup_steps", "seed"), 0),
    **dict.fromkeys(("crop", "small_crop"), 32),  # batch norm needs several values per channel at the deepest level
    "max_cluster_size": 2,
}
FRACTION_FIELDS = (
    "target_share",
    "hard_share",
    "jitter_share",
    "background_fraction",
    "paste_fraction",
    "background_paste_fraction",
    "cluster_fraction",
    "extended_fraction",
    "dim_fraction",
    "speckle_fraction",
    "cloud_fraction",
    "compression_fraction",
    "upright_fraction",
)


@dataclass(frozen=True)
class Recipe:
    """All settings that determine a run's result. The defaults are CHFNet's recipe.

    A training state that lacks a field resumes with its default, so a new field's default must change no result.
    """

    model: str = "chfnet"
    model_options: Mapping[str, Any] = field(default_factory=dict)
    loss: str = "iou"
    ohem_keep: float = 0.05
    ohem_weight: float = 1.0
    optimizer: str = "adam"
    lr: float = 1e-3
    schedule: str = "constant"
    min_lr: float = 1e-5
    warmup_steps: int = 0
    weight_decay: float = 0.0
    epochs: int = 800
    batch_size: int = 8  # over all processes together
    crop: int = 256
    small_crop: int = 48
    small_share: float = 0.0  # fraction of the epochs, at the start, that use small_crop
    target_share: float = 0.65  # fraction of the crops that are sampled around a target
    hard_share: float = 0.0  # fraction of the crops that are sampled around a hard negative
    mine_every: int = 50  # epochs between rounds of hard negative mining
    mine_share: float = 1.0  # fraction of the frames that each mining round searches
    jitter_share: float = 0.0  # fraction of the crops with sensor jitter
    val_fraction: float = 0.1  # held out of a dataset with no validation list; 0: no validation
    val_every: int = 5
    precision: str = "auto"
    seed: int = 0
    lr_milestones: tuple[int, ...] = ()  # the step schedule multiplies lr by lr_gamma after these epochs
    lr_gamma: float = 0.1
    ema_decay: float = 0.0  # per step, of the weight average that is validated and saved; 0 disables it
    background_fraction: float = 0.2  # fraction of the crops that come from target-free frames, if there are any
    paste_fraction: float = 0.0  # fraction of the labeled frames' crops with one pasted target
    background_paste_fraction: float = 0.0  # the same for the target-free frames' crops
    cluster_fraction: float = 0.0  # fraction of all crops with a pasted cluster
    max_cluster_size: int = 12
    extended_fraction: float = 0.0  # fraction of the single pasted targets that are resized to 25 to 300 pixels
    dim_fraction: float = 0.0  # fraction of the pasted targets and clusters that have a low contrast
    speckle_fraction: float = 0.0  # fraction of the crops without a target that are covered with unlabeled spots
    cloud_fraction: float = 0.0  # fraction of all crops that get a small, diffuse, unlabeled cloud
    compression_fraction: float = 0.0  # fraction of the crops that are coarsely quantized and JPEG-compressed
    upright_fraction: float = 0.0  # fraction of the crops that are not randomly flipped and rotated
    dataset_polarity: str = "white-hot"  # of the labeled frames
    background_polarity: str = "white-hot"  # of the target-free frames

    def __post_init__(self) -> None:
        object.__setattr__(self, "lr_milestones", tuple(self.lr_milestones))  # JSON and TOML give a list
        for name, choices in CHOICES.items():
            self._check_field(name, getattr(self, name) in choices, f"one of {', '.join(choices)}")
        for name, minimum in MINIMUMS.items():
            self._check_field(name, minimum <= getattr(self, name) < math.inf, f"at least {minimum}")
        self._check_field("lr", 0 < self.lr < math.inf, "positive")
        self._check_field("min_lr", self.schedule != "cosine" or self.min_lr <= self.lr, f"at most lr ({self.lr})")
        for name in ("ohem_keep", "mine_share", "lr_gamma"):
            self._check_field(name, 0 < getattr(self, name) <= 1, "above 0 and at most 1")
        for name in ("small_share", "val_fraction", "ema_decay"):
            self._check_field(name, 0 <= getattr(self, name) < 1, "at least 0 and below 1")
        for name in FRACTION_FIELDS:
            self._check_field(name, 0 <= getattr(self, name) <= 1, "from 0 to 1")
        self._check_field("hard_share", self.target_share + self.hard_share <= 1, "at most 1 - target_share")
        single_names = "paste_fraction or background_paste_fraction"
        single_fraction = max(self.paste_fraction, self.background_paste_fraction)
        is_valid = single_fraction + self.cluster_fraction <= 1
        self._check_field("cluster_fraction", is_valid, f"at most 1 - {single_names}")
        is_valid = single_fraction > 0 or not self.extended_fraction
        self._check_field("extended_fraction", is_valid, f"0 without {single_names}")
        is_valid = single_fraction + self.cluster_fraction > 0 or not self.dim_fraction
        self._check_field("dim_fraction", is_valid, f"0 without cluster_fraction, {single_names}")
        if self.schedule == "step":
            self._check_field("lr_milestones", min(self.lr_milestones, default=0) > 0, "epochs, as in 200,300")
        else:
            self._check_field("lr_milestones", not self.lr_milestones, "empty unless schedule is step")

    def _check_field(self, name: str, is_valid: bool, expected: str) -> None:
        if not is_valid:
            raise ValueError(f"{name} must be {expected}, got {getattr(self, name)!r}")

    def with_overrides(self, **overrides: Any) -> "Recipe":
        """Return a copy with other fields or model options. Strings are parsed as the type of the default value.

        `model` may also be a class. A "package.module:Class" is imported.
        """
        from ..networks.registry import get_option_defaults, resolve_model

        values, options = split_overrides(overrides)
        if isinstance(values.get("model"), type):
            values["model"] = resolve_model(values["model"]).name
        defaults = vars(Recipe())
        recipe = replace(self, **{name: _parse_value(name, value, defaults[name]) for name, value in values.items()})
        option_defaults = get_option_defaults(resolve_model(recipe.model).model_class)
        options = {**recipe.model_options, **options}
        if unknown_names := options.keys() - option_defaults.keys():
            names = ", ".join(name for name in (*defaults, *option_defaults) if name != "model_options")
            raise ValueError(f"{', '.join(sorted(unknown_names))} is not a setting; {recipe.model} has: {names}")
        options = {name: _parse_option(name, value, option_defaults[name]) for name, value in options.items()}
        return replace(recipe, model_options=options)

    @property
    def windowing(self) -> "Windowing":
        """The sliding-window settings for validation and for the checkpoint."""
        from ..checkpoints import Windowing

        return Windowing.for_architecture(self.model, self.crop)

    @property
    def has_synthesis(self) -> bool:
        return bool(
            self.paste_fraction or self.background_paste_fraction or self.cluster_fraction or self.speckle_fraction
        )

    @property
    def small_crop_epoch_count(self) -> int:
        return min(round(self.small_share * self.epochs), self.epochs - 1)

    def compute_learning_rate(self, step_index: int, step_count: int) -> float:
        """The cosine is a function of the pixels seen, so the few epochs of large crops still get a useful rate."""
        small_step_count = self.small_crop_epoch_count * step_count // self.epochs

        def count_pixels(steps: int) -> int:
            return min(steps, small_step_count) * self.small_crop**2 + max(steps - small_step_count, 0) * self.crop**2

        final_lr = self.min_lr if self.schedule == "cosine" else self.lr
        epoch = step_index * self.epochs // step_count
        step_factor = self.lr_gamma ** sum(epoch >= milestone for milestone in self.lr_milestones)
        cosine = math.cos(math.pi * count_pixels(step_index) / count_pixels(step_count))
        warmup_factor = min((step_index + 1) / (min(self.warmup_steps, step_count // 10) + 1), 1)
        return (final_lr + (self.lr - final_lr) * (1 + cosine) / 2) * step_factor * warmup_factor

    def select_dtype(self, device: "torch.device") -> "torch.dtype":
        """Return the autocast dtype on `device`. "auto" is half precision on a GPU and float32 on a CPU."""
        import torch

        from ..networks.registry import resolve_model

        if self.precision != "auto":
            return getattr(torch, self.precision)
        # A half-precision sigmoid rounds to 1 early, which leaves confident false alarms without a gradient.
        if device.type == "cpu" or resolve_model(self.model).output == "probabilities":
            return torch.float32
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16


def split_overrides(overrides: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Partition `overrides` into fields of `Recipe` and model options."""
    values = {item.name: overrides[item.name] for item in fields(Recipe) if item.name in overrides}
    return values, {name: value for name, value in overrides.items() if name not in values}


def _parse_value(name: str, value: Any, default: Any) -> Any:
    """Return `value`, which may be a string, as the type of `default`."""
    if isinstance(default, tuple):
        items = re.findall(r"[^\s,()\[\]]+", value) if isinstance(value, str) else value
        return tuple(_parse_value(name, item, 0) for item in (items if isinstance(items, list | tuple) else [items]))
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    with suppress(ValueError, OverflowError):
        if isinstance(default, bool):
            return bool(("false", "true").index(str(value).lower()))
        if isinstance(default, str | dict):
            if isinstance(value, str if isinstance(default, str) else Mapping):
                return value
        elif isinstance(value, str) or (is_number and (isinstance(default, float) or float(value).is_integer())):
            return type(default)(value)
    expected = {bool: "true or false", int: "an integer", float: "a number, as in 0.001", str: "a string"}
    raise ValueError(f"{name} must be {expected.get(type(default), 'a table')}, got {value!r}")


def _parse_option(name: str, value: Any, default: Any) -> Any:
    """Parse a string `value` as the type of a scalar `default`, or else as a Python literal if it is one."""
    if not isinstance(value, str):
        return value
    if value != "None" and type(default) in (bool, int, float, str):
        return _parse_value(name, value, default)
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    except (ValueError, SyntaxError):
        return value


_SCUANET = Recipe(
    model="scuanet", loss="ohem-dice", optimizer="adamw", lr=0.05, schedule="cosine", epochs=160, batch_size=16
)
PRESETS = {
    "chfnet": Recipe(),
    "scuanet-nudt": replace(_SCUANET, weight_decay=1e-4),
    "scuanet-irstd": replace(_SCUANET, weight_decay=1e-2),
    "scuanet": replace(_SCUANET, weight_decay=1e-2, lr=1e-3),
    "detector": Recipe(
        loss="ohem-dice",
        optimizer="muon",
        lr=3e-3,
        schedule="cosine",
        warmup_steps=200,
        weight_decay=0.05,
        epochs=300,
        batch_size=16,
        crop=128,
        target_share=0.55,
        hard_share=0.35,
        mine_every=24,
        jitter_share=0.12,
        val_every=10,
    ),
}
PRESETS["adapt"] = replace(
    PRESETS["detector"],
    lr=5e-4,
    warmup_steps=50,
    epochs=10,
    crop=96,
    hard_share=0.2,
    mine_every=3,
    val_every=5,
    ema_decay=0.99,
    background_fraction=0.4,
    paste_fraction=0.06,
    background_paste_fraction=0.55,
    cluster_fraction=0.02,
    dim_fraction=0.1,
    speckle_fraction=0.04,
    cloud_fraction=0.45,
    compression_fraction=0.05,
    upright_fraction=0.8,
)


def from_preset(name: str, **overrides: Any) -> Recipe:
    """Return the preset `name` with `overrides`: recipe fields, or arguments of the model's constructor."""
    if not isinstance(name, str) or name not in PRESETS:
        raise ValueError(f"preset must be one of {', '.join(PRESETS)}, got {name!r}")
    return PRESETS[name].with_overrides(**overrides)
