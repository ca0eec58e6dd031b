"""Runs experiments. Training resumes and scores are cached, so a repeated command does only the remaining work."""

import functools
import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

import istd_ops

from ...checkpoints import compute_weights_digest, load_checkpoint
from ...networks.registry import get_model_options
from ...serialization import write_atomically
from .. import distributed
from ..datasets import Dataset, open_dataset
from ..datasets.degradations import Degradation
from ..datasets.samples import Sample
from ..detection.detector import Detector
from ..evaluation import evaluate, summarize_metrics
from ..reporting.tables import UNITS, format_markdown_table, format_metric, write_json
from ..training import train
from .pasted_targets import write_pasted_dataset
from .specs import PASTED, SIRST, SPLITS, EvaluationSpec, Experiment, TrainingSpec

TABLE_METRICS = ("iou", "niou", "pd", "fa")


@dataclass
class Reproduction:
    """`settings` override every recipe; `weights`, if given, replace every model."""

    data_directory: Path
    output_directory: Path
    device: torch.device
    settings: Mapping[str, Any] = field(default_factory=dict)
    weights: str | None = None
    compiled: bool = False
    progress: bool = False
    _checkpoint_paths: dict[str, str] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if self.weights and self.settings:
            raise ValueError("--set changes training, and with --weights nothing is trained")

    def run(self, name: str, experiment: Experiment) -> str:
        """Write `name`.json and `name`.md, and return the table."""
        # Opened first, so that a missing dataset raises before any training.
        datasets = {name: self._open_dataset(name) for name in dict.fromkeys(row.dataset for row in experiment.rows)}
        rows = [
            {"label": row.label, **self._evaluate_row(row, datasets[row.dataset]), "paper": dict(row.paper)}
            for row in experiment.rows
        ]
        overrides = [f"{key}={value}" for key, value in self.settings.items()]
        notes = [f"weights {self.weights}"] if self.weights else overrides
        title = experiment.title + (f" (with {', '.join(notes)})" if notes else "")
        text = f"{title}\n\n{_format_table(rows)}\n"
        if distributed.is_main_process():
            write_json(self.output_directory / f"{name}.json", {"title": title, "rows": rows})
            write_atomically(self.output_directory / f"{name}.md", text.encode())
        return text

    def _open_dataset(self, name: str) -> Dataset:
        if name == PASTED:
            sources = [Sample.read(paths) for paths in self._open_dataset(SIRST).subset("val")]
            return write_pasted_dataset(self.data_directory / "backgrounds/val", sources, self.output_directory / name)
        dataset = open_dataset(self.data_directory / name, SPLITS.get(name))
        if dataset.split:
            return dataset
        occupied = [paths for paths in dataset.subset("all") if Sample.read(paths).mask.any()]
        return replace(dataset, subsets={"occupied": occupied})

    def _train_model(self, training: TrainingSpec) -> str:
        if training.name not in self._checkpoint_paths:
            datasets = [self._open_dataset(name) for name in training.datasets]
            directory, recipe = self.output_directory / training.name, training.recipe.with_overrides(**self.settings)
            init = self._train_model(training.init) if training.init else None
            backgrounds = [self.data_directory / name for name in training.backgrounds]
            path = train(
                datasets,
                directory,
                recipe,
                init,
                self.device,
                self.progress,
                self.compiled,
                backgrounds=backgrounds,
                stop_epoch=training.stop_epoch,
            )
            self._checkpoint_paths[training.name] = str(path)
        return self._checkpoint_paths[training.name]

    def _evaluate_row(self, row: EvaluationSpec, dataset: Dataset) -> dict[str, Any]:
        source = self.weights or row.source
        checkpoint = load_checkpoint(source if isinstance(source, str) else self._train_model(source))
        checkpoint.windowing = replace(checkpoint.windowing, **row.windowing)
        degradation = Degradation(row.noise, row.prefilter)
        configuration = {
            "dataset": dataset.name,
            "split": dataset.split,
            "subset": row.subset,
            "model": {"architecture": checkpoint.architecture, "config": get_model_options(checkpoint.model)},
            "weights": compute_weights_digest(checkpoint.model),
            "windowing": asdict(checkpoint.windowing),
            **asdict(degradation),
            "precision": row.precision,
            "engine": row.engine,
            "device": self.device.type,
        }
        files = [_describe_file(file) for paths in dataset.subset("all") for file in (paths.image, paths.mask)]
        subset_sizes = {name: len(paths) for name, paths in dataset.subsets.items()}
        dependencies = [configuration, files, subset_sizes, compute_source_digest()]
        cache_key = hashlib.sha256(json.dumps(dependencies).encode()).hexdigest()[:16]
        cache_path = self.output_directory / "scores" / f"{cache_key}.json"
        if all(distributed.all_gather(cache_path.exists())):
            return json.loads(cache_path.read_bytes())
        detector = Detector(checkpoint, self.device, dtype=getattr(torch, row.precision), fused=row.engine)
        score = configuration | summarize_metrics(
            evaluate(detector, dataset, row.subset, degradation, progress=self.progress)
        )
        if distributed.is_main_process():
            write_json(cache_path, score)
        return score


@functools.cache
def compute_source_digest() -> str:
    """Return a hash of both packages' Python source, which defines decoding, normalization and the metrics."""
    digest = hashlib.sha256()
    for directory in (Path(istd_ops.__file__).parent, Path(__file__).parents[2]):
        for file in sorted(directory.rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()


def _describe_file(path: Path) -> tuple[str, int, int]:
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns


def _format_table(rows: list[dict[str, Any]]) -> str:
    """Return a Markdown table of the measured metrics, each with the paper's value in parentheses."""

    def format_cell(row: dict[str, Any], key: str) -> str:
        return format_metric(row, key) + (f" ({format_metric(row['paper'], key)})" if key in row["paper"] else "")

    header = ["", "Frames", *(f"{UNITS[key].label} {UNITS[key].symbol}" for key in TABLE_METRICS), "Alarms per frame"]
    lines = [
        [
            row["label"],
            f"{row['dataset']} {row['subset']}",
            *(format_cell(row, key) for key in TABLE_METRICS),
            f"{row['alarms_per_frame']:.2f}",
        ]
        for row in rows
    ]
    legend = "\n\nThe paper's figures are in parentheses." if any(row["paper"] for row in rows) else ""
    return format_markdown_table(header, lines) + legend
