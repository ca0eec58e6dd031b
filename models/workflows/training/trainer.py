"""The training loop: seeded, resumable, and data-parallel under `torchrun`."""

import copy
import functools
import importlib.util
import itertools
import logging
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from istd_ops.metrics import Evaluator

from ...checkpoints import Checkpoint, compute_weights_digest, save_checkpoint
from ...networks.adapter import ModelAdapter
from ...networks.registry import get_model_options
from ...serialization import write_atomically
from .. import distributed
from ..datasets import Dataset
from ..datasets.samples import Sample
from ..detection.detector import Detector
from ..devices import configure_cudnn, select_device
from ..locking import lock_directory
from ..recipe_files import format_recipe
from ..recipes import Recipe
from ..reporting.plots import plot_history
from ..reporting.progress import create_progress_bar
from ..reporting.tables import format_metrics, write_json
from .averaging import WeightAverage
from .crops import CropBatches, SampleLocation, create_loader
from .data import load_training_data
from .initialization import EARLIER_STAGE_COUNTS, create_initial_checkpoint
from .losses import Loss, build_loss, get_loss_name
from .mining import BACKGROUND_PEAK_FACTOR, compute_local_contrast, mine_hard_negatives
from .optimizers import build_optimizers
from .run_directory import RECIPE_FILE_NAME, RunDirectory
from .state import TrainingState, create_identity, read_init_digest
from .step import TrainingStep
from .tensorboard_log import TensorBoardLog

SAVE_INTERVAL_SECONDS = 30  # on a GPU an epoch can take less time than writing the state

logger = logging.getLogger(__name__)


def train(
    datasets: Sequence[Dataset],
    out: str | os.PathLike[str],
    recipe: Recipe,
    init: str | os.PathLike[str] | None = None,
    device: str | torch.device | None = None,
    progress: bool = False,
    compiled: bool = False,
    *,
    backgrounds: Sequence[str | os.PathLike[str]] | str | os.PathLike[str] = (),
    loss: Loss | None = None,
    tensorboard: bool = False,
    stop_epoch: int | None = None,
) -> Path:
    """Train a model, or resume the run in `out`.

    Args:
        datasets: the labeled frames, from `open_dataset`.
        out: the output directory.
        recipe: the model and the hyperparameters.
        init: the initial weights: a checkpoint, the name of bundled weights, or a plain `state_dict` file.
        device: by default a GPU if available.
        progress: show progress bars on a terminal.
        compiled: run the model through `torch.compile`, which is faster for runs of more than a few minutes.
        backgrounds: directories or files of frames without targets.
        loss: replaces the recipe's loss. It maps float32 logits and masks, each `(N, 1, H, W)`, to a scalar.
        tensorboard: also write the history as TensorBoard events.
        stop_epoch: stop after this epoch, without changing the schedule. A later call can resume the run.

    Returns:
        The path of the checkpoint with the highest validation IoU; without validation or with `stop_epoch`, that of
        the last epoch.
    """
    if stop_epoch is not None and stop_epoch < 1:
        raise ValueError(f"stop_epoch must be at least 1, got {stop_epoch}")
    if tensorboard and not importlib.util.find_spec("tensorboard"):
        raise ValueError("tensorboard (--tensorboard) needs another package: pip install tensorboard")
    device = select_device(device)
    background_paths = [*map(Path, [backgrounds] if isinstance(backgrounds, str | os.PathLike) else backgrounds)]
    with (
        lock_directory(out),
        configure_cudnn(deterministic=True),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
    ):
        trainer = Trainer(datasets, Path(out), recipe, init, device, progress, background_paths, loss)
        return trainer.fit(compiled, tensorboard, stop_epoch)


class Trainer:
    """One training run. The constructor reads the data and restores the state in `output_directory`, if any."""

    def __init__(
        self,
        datasets: Sequence[Dataset],
        output_directory: Path,
        recipe: Recipe,
        init: str | os.PathLike[str] | None,
        device: torch.device,
        progress: bool,
        background_paths: Sequence[Path] = (),
        custom_loss: Loss | None = None,
    ) -> None:
        if background_paths and not recipe.background_fraction:
            raise ValueError("backgrounds (--backgrounds) would not be used, since background_fraction is 0")
        self.directory, self.device, self.progress = RunDirectory(output_directory), device, progress
        checkpoint = create_initial_checkpoint(recipe, init)
        self.recipe = recipe = replace(recipe, model_options=get_model_options(checkpoint.model))
        self.is_fine_tuning, self.initial_record, self.custom_loss = init is not None, checkpoint.training, custom_loss
        init_digest = compute_weights_digest(checkpoint.model) if self.is_fine_tuning else None
        is_resuming = self.directory.has_resumable_state()
        if is_resuming and isinstance(init, str):
            stored_digest = read_init_digest(self.directory.state_path)
            if stage_count := EARLIER_STAGE_COUNTS.get((init, stored_digest)):
                init_digest = stored_digest
                self.initial_record = {**self.initial_record, "stages": self.initial_record["stages"][:stage_count]}

        self.model = checkpoint.model.to(device)
        self.adapter = ModelAdapter(self.model)
        self.adapter.check_training_outputs()
        if self.adapter.is_built_in:  # a user's network may call `view`, which can fail in this memory format
            self.model.to(memory_format=torch.channels_last)
        self.dtype = recipe.select_dtype(device)
        self.average = WeightAverage(self.model, recipe.ema_decay) if recipe.ema_decay else None
        self.evaluated_model = self.average.model if self.average else self.model

        self.data = load_training_data(datasets, recipe.val_fraction, self.initial_record, progress, background_paths)
        rank, world_size = distributed.get_rank(), distributed.get_world_size()
        self.crops = CropBatches(
            self.data.train, recipe, rank, world_size, self.data.backgrounds, self.adapter.normalize
        )
        self.state = TrainingState(
            create_identity(recipe, self.data.compute_digest(), init_digest, custom_loss),
            self.model,
            build_optimizers(self.model, recipe, self.dtype),
            torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16),
            self.average.model if self.average else None,
        )
        if is_resuming:
            self.state.restore(self.directory.state_path)
            logger.info("%s: resuming after epoch %d of %d", output_directory, len(self.state.history), recipe.epochs)
        # Every rank must inspect output_directory before rank 0 writes the training state.
        distributed.barrier()
        if distributed.is_main_process():
            write_atomically(output_directory / RECIPE_FILE_NAME, format_recipe(recipe).encode())
        self._save_state()

    def fit(self, compiled: bool = False, tensorboard: bool = False, stop_epoch: int | None = None) -> Path:
        """Run the remaining epochs, and return the resulting checkpoint's path. The arguments are those of `train`."""
        recipe, history = self.recipe, self.state.history
        epochs = range(len(history), min(stop_epoch or recipe.epochs, recipe.epochs))
        if epochs.start > epochs.stop:
            raise ValueError(
                f"stop_epoch is {stop_epoch}, but {self.directory.path} has completed {epochs.start} epochs"
            )
        if self.is_fine_tuning and self.data.val and not history:
            self.state.initial_metrics = self._validate_model()
            logger.info("before fine-tuning: val %s", format_metrics(self.state.initial_metrics["val"]))
        self._replace_missing_best()
        log = self._open_tensorboard_log() if tensorboard and distributed.is_main_process() else None
        with closing(log) if log else nullcontext():
            step, batches = self._create_step(compiled), None
            for epoch in create_progress_bar(epochs, "Epochs", self.progress, initial=epochs.start, total=epochs.stop):
                start_time, start_cpu_time = time.perf_counter(), time.process_time()
                if self._update_hard_negatives(epoch) or batches is None:
                    batches = self._iterate_batches(epoch)
                row = {"epoch": epoch + 1, **self._run_epoch(step, batches)}
                if (epoch + 1) % recipe.val_every == 0 or epoch + 1 == recipe.epochs:
                    row |= self._report_epoch(row)
                row["seconds"] = time.perf_counter() - start_time
                row["cpu_seconds"] = time.process_time() - start_cpu_time
                history.append(row)
                if log:
                    log.add_row(row)
                if epoch + 1 == epochs.stop or time.monotonic() - self.last_save_time >= SAVE_INTERVAL_SECONDS:
                    self._save_state()
        self._replace_missing_best()
        self._warn_if_worse_than_initial()
        distributed.barrier()
        return self.directory.best_path if self.data.val and not stop_epoch else self.directory.last_path

    def _create_step(self, compiled: bool) -> TrainingStep:
        network: Any = self.model.train()
        if distributed.get_world_size() > 1:
            network = nn.parallel.DistributedDataParallel(network, find_unused_parameters=not self.adapter.is_built_in)
        if compiled:
            network = torch.compile(network, dynamic=False)
        # A graph would replay a user's Python control flow as it ran once.
        use_cuda_graph = network is self.model and self.adapter.is_built_in and self.custom_loss is None
        self.adapter.network = network
        loss, custom_loss = build_loss(self.recipe), self.custom_loss
        if isinstance(custom_loss, nn.Module):
            custom_loss = copy.deepcopy(custom_loss).to(self.device)
        return TrainingStep(
            self.adapter.compute_all_logits,
            loss if custom_loss is None else lambda logits, masks: custom_loss(logits, masks.float()),
            self.state.optimizers,
            self.state.scaler,
            self.dtype,
            use_cuda_graph,
        )

    def _open_tensorboard_log(self) -> TensorBoardLog:
        """Return a log that already holds the history, so that it is complete after a run resumes."""
        log = TensorBoardLog(self.directory.path / "tensorboard")
        for row in [{"epoch": 0, **self.state.initial_metrics}, *self.state.history]:
            log.add_row(row)
        return log

    def _iterate_batches(self, epoch: int) -> Iterator[tuple[int, list[torch.Tensor]]]:
        """Return (step_index, batch) from `epoch` to the end."""
        self.crops.set_hard_negatives(self.state.hard_negatives)
        step_indices = range(epoch * self.crops.steps_per_epoch, len(self.crops))
        return zip(step_indices, create_loader(self.crops, step_indices, self.device), strict=True)

    def _run_epoch(self, step: TrainingStep, batches: Iterator[tuple[int, list[torch.Tensor]]]) -> dict[str, Any]:
        """Return the mean loss and the last learning rate. The loss is read once, so no step waits for the GPU."""
        # For a user's network that draws random numbers, as dropout does.
        seeds = np.random.SeedSequence([self.recipe.seed, len(self.state.history), distributed.get_rank()])
        seed = int(seeds.generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda" and not self.adapter.is_built_in:
            torch.cuda.default_generators[self.device.index].manual_seed(seed)

        loss_sum = torch.zeros((), device=self.device)
        for step_index, (frames, masks) in itertools.islice(batches, self.crops.steps_per_epoch):
            learning_rate = self.recipe.compute_learning_rate(step_index, len(self.crops))
            loss_sum += step(frames, masks, learning_rate)
            if self.average:
                self.average.update_weights(step_index)
        # The last step can make the weights non-finite while its loss is still finite.
        is_finite = torch.stack([tensor.isfinite().all() for tensor in self.model.state_dict().values()]).all()
        loss_sums = distributed.all_gather(loss_sum.item() if is_finite else math.nan)
        if not math.isfinite(sum(loss_sums)):
            raise FloatingPointError(
                f"the loss or the weights became non-finite in epoch {len(self.state.history) + 1}; the files in "
                f"{self.directory.path} predate that epoch. Try a lower lr, or float32 precision, with a new --out"
            )
        return {"loss": sum(loss_sums) / len(loss_sums) / self.crops.steps_per_epoch, "lr": learning_rate}

    def _create_detector(self, polarity: Any) -> Detector:
        distributed.broadcast_tensors(self.evaluated_model.buffers())  # each process has its own batch-norm statistics
        # On a GPU the engine warms up for each frame size, which one pass over the frames does not amortize.
        fused = self.device.type == "cpu"
        checkpoint = Checkpoint(self.evaluated_model, self.recipe.windowing)
        return Detector(checkpoint, self.device, dtype=self.dtype, fused=fused, polarity=polarity)

    def _update_hard_negatives(self, epoch: int) -> bool:
        """Mine if `epoch` is due, and return whether it was. Earlier negatives stay, to prevent forgetting."""
        round_index, remainder = divmod(epoch, self.recipe.mine_every)
        if remainder or not (self.recipe.hard_share or self.data.backgrounds):
            return False
        is_untrained = epoch == 0 and not self.is_fine_tuning

        def mine_samples(samples: Sequence[Sample], polarity: str, peak_factor: int = 1) -> list[SampleLocation]:
            compute_scores: Callable[[np.ndarray], Any]
            if is_untrained:
                compute_scores, fraction = functools.partial(compute_local_contrast, polarity=polarity), 1.0
            else:
                compute_scores, fraction = self._create_detector(polarity).probabilities, self.recipe.mine_share
            return mine_hard_negatives(samples, compute_scores, fraction, round_index, self.progress, peak_factor)

        if self.recipe.hard_share:
            self.state.hard_negatives += mine_samples(self.data.train, self.recipe.dataset_polarity)
        if self.data.backgrounds:
            locations = mine_samples(self.data.backgrounds, self.recipe.background_polarity, BACKGROUND_PEAK_FACTOR)
            self.state.hard_negatives += [(len(self.data.train) + index, y, x) for index, y, x in locations]
        return True

    def _validate_model(self) -> dict[str, Any]:
        detector = self._create_detector(self.recipe.dataset_polarity)
        overall_evaluator, metrics_by_dataset = Evaluator(curve_steps=0), {}
        for name, samples in self.data.val.items():
            evaluator = Evaluator(curve_steps=0)
            for sample in distributed.get_shard(samples):
                evaluator.update(detector.probabilities(sample.frame), sample.mask)
            evaluator = distributed.reduce_evaluator(evaluator)
            metrics_by_dataset[name] = evaluator.compute()
            overall_evaluator.merge(evaluator)
        return {"val": overall_evaluator.compute(), "val_by_dataset": metrics_by_dataset}

    def _report_epoch(self, row: dict[str, Any]) -> dict[str, Any]:
        """Log `row`. With validation frames, return their metrics, and save the weights if they are the best."""
        message = f"epoch {row['epoch']} of {self.recipe.epochs}: loss {row['loss']:.4f}"
        if not self.data.val:
            logger.info("%s", message)
            return {}
        metrics = self._validate_model()
        logger.info("%s; val %s", message, format_metrics(metrics["val"]))
        if distributed.is_main_process():
            best_iou = self.directory.read_best_iou()
            if best_iou is None or metrics["val"]["iou"] > best_iou:
                self._save_checkpoint(self.directory.best_path, row | metrics)
        return metrics

    def _replace_missing_best(self) -> None:
        """If the best checkpoint was deleted, save the current weights in its place, with their own metrics."""
        was_saved = any("val" in row for row in self.state.history)
        if was_saved and not distributed.all_gather(self.directory.best_path.exists())[0]:
            row = {"epoch": len(self.state.history), **self._validate_model()}
            if distributed.is_main_process():
                logger.warning("%s was deleted; replacing it with epoch %d", self.directory.best_path, row["epoch"])
                self._save_checkpoint(self.directory.best_path, row)

    def _warn_if_worse_than_initial(self) -> None:
        if self.state.initial_metrics and distributed.is_main_process():
            initial_iou, best_iou = self.state.initial_metrics["val"]["iou"], self.directory.read_best_iou()
            if best_iou is not None and best_iou < initial_iou:
                logger.warning("fine-tuning lowered the validation IoU from %.4f to %.4f", initial_iou, best_iou)

    def _save_checkpoint(self, path: Path, row: dict[str, Any]) -> None:
        stage = {"recipe": asdict(self.recipe), "epoch": row["epoch"], "val": row.get("val")}
        if self.custom_loss is not None:
            stage["custom_loss"] = get_loss_name(self.custom_loss)
        if self.state.initial_metrics:
            stage["initial_val"] = self.state.initial_metrics["val"]
        record = {**self.data.record, "stages": [*self.initial_record.get("stages", []), stage]}
        save_checkpoint(path, Checkpoint(self.evaluated_model, self.recipe.windowing, record))

    def _save_state(self) -> None:
        if distributed.is_main_process():
            self.state.save(self.directory.state_path)
            if history := self.state.history:
                self._save_checkpoint(self.directory.last_path, history[-1])
                write_json(self.directory.path / "history.json", history)
                plot_history(history, self.directory.path / "history.png")
        self.last_save_time = time.monotonic()
