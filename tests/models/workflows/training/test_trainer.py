import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from istd_models import CHFNet, register_model
from istd_models.checkpoints import load_checkpoint
from istd_models.serialization import read_tensors, write_tensors
from istd_models.workflows.datasets import open_dataset
from istd_models.workflows.detection.detector import Detector
from istd_models.workflows.evaluation import evaluate
from istd_models.workflows.images import read_frame, write_png
from istd_models.workflows.locking import lock_directory
from istd_models.workflows.training import state, train, trainer
from istd_models.workflows.training.run_directory import BEST_FILE_NAME, LAST_FILE_NAME, STATE_FILE_NAME
from istd_models.workflows.training.trainer import Trainer
from support.scenes import TINY_RECIPE, make_target_frame, write_dataset, write_list

FIXTURES = Path(__file__).parents[2] / "fixtures"
MINING_RECIPE = TINY_RECIPE.with_overrides(
    hard_share=0.3, mine_every=2, jitter_share=0.5, schedule="cosine", loss="ohem-dice", epochs=4
)


@register_model("dropout", output="probabilities")
class DropoutNetwork(torch.nn.Module):
    """Has random numbers, unused parameters, a `view` that needs contiguous memory, and a side output."""

    def __init__(self):
        super().__init__()
        self.stem, self.unused = torch.nn.Conv2d(1, 8, 3, padding=1), torch.nn.Conv2d(8, 8, 1)
        self.head, self.side_head = torch.nn.Conv2d(8, 1, 1), torch.nn.Conv2d(8, 1, 1)

    def forward(self, frames):
        features = F.dropout(self.stem(frames), 0.2, self.training)
        features = features.view(len(frames), -1).view_as(features)
        return self.head(features).sigmoid(), self.side_head(features[..., ::2, ::2]).sigmoid()


@pytest.fixture(autouse=True)
def _save_every_epoch_without_plots(monkeypatch):
    monkeypatch.setattr(trainer, "SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(trainer, "plot_history", lambda *_: None)


def read_state(directory):
    return read_tensors(directory / STATE_FILE_NAME, state.FORMAT, state.VERSION)


def patch_epoch_start(monkeypatch, epoch, callback):
    original = Trainer._run_epoch

    def run_epoch(instance, *arguments):
        if len(instance.state.history) + 1 == epoch:
            callback(instance)
        return original(instance, *arguments)

    monkeypatch.setattr(Trainer, "_run_epoch", run_epoch)


def raise_interrupt(_):
    raise KeyboardInterrupt


def test_training_converges_and_saves_best_validation_epoch(dataset, tmp_path, monkeypatch, device):
    monkeypatch.setattr(trainer, "SAVE_INTERVAL_SECONDS", 1e9)
    data = open_dataset(dataset)
    best = train(
        [data], tmp_path / "run", TINY_RECIPE.with_overrides(epochs=30, val_every=6, lr=0.03, width=8), device=device
    )
    history = json.loads((tmp_path / "run/history.json").read_text())
    ious = {row["epoch"]: row["val"]["iou"] for row in history if "val" in row}
    detector = Detector(best, device)
    record = detector.checkpoint.training
    assert record["stages"][-1]["epoch"] == max(ious, key=ious.get)
    assert sorted(record["datasets"][0]["train"] + record["datasets"][0]["val"]) == [f"f{n}" for n in range(8)]
    assert evaluate(detector, data, "val").compute()["iou"] == pytest.approx(max(ious.values()), abs=0.1)
    assert evaluate(detector, data).compute()["pd"] == 1


@pytest.mark.parametrize(
    "recipe",
    [
        MINING_RECIPE.with_overrides(
            optimizer="muon", width=8, crop=40, small_crop=32, small_share=0.5, mine_share=0.5
        ),
        MINING_RECIPE.with_overrides(precision="float16", ema_decay=0.9, paste_fraction=0.4, cluster_fraction=0.4),
        TINY_RECIPE.with_overrides(model="dropout", model_options={}, epochs=4, optimizer="muon", loss="soft-iou"),
        TINY_RECIPE.with_overrides(model="scuanet", width=2, epochs=4),
    ],
)
def test_resumed_run_is_bit_identical(dataset, tmp_path, monkeypatch, recipe, device):
    data = [open_dataset(dataset)]
    uninterrupted = train(data, tmp_path / "uninterrupted", recipe, device=device)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch_epoch_start(patch, 4, raise_interrupt)
        train(data, tmp_path / "resumed", recipe, device=device)
    assert len(read_state(tmp_path / "resumed")[0]["history"]) == 3
    assert train(data, tmp_path / "resumed", recipe, device=device).read_bytes() == uninterrupted.read_bytes()
    torch.testing.assert_close(
        read_state(tmp_path / "resumed")[1], read_state(tmp_path / "uninterrupted")[1], rtol=0, atol=0
    )


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_keeps_float32_weights(dataset, tmp_path, device, precision):
    recipe = MINING_RECIPE.with_overrides(precision=precision, epochs=2, optimizer="muon")
    weights = load_checkpoint(train([open_dataset(dataset)], tmp_path, recipe, device=device)).model.stem.conv.weight
    assert weights.dtype == torch.float32 and weights.isfinite().all()


def test_non_finite_loss_preserves_last_finite_state(dataset, tmp_path, monkeypatch):
    patch_epoch_start(monkeypatch, 2, lambda instance: instance.model.head[1].bias.data.fill_(torch.nan))
    with pytest.raises(FloatingPointError, match="epoch 2"):
        train([open_dataset(dataset)], tmp_path, TINY_RECIPE)
    header, tensors = read_state(tmp_path)
    assert len(header["history"]) == 1 and all(tensor.isfinite().all() for tensor in tensors.values())
    assert load_checkpoint(tmp_path / BEST_FILE_NAME).training["stages"][-1]["epoch"] == 1


def test_directory_is_reusable_after_failure_in_first_epoch(dataset, tmp_path):
    with pytest.raises(FloatingPointError, match="epoch 1"):
        train([open_dataset(dataset)], tmp_path, TINY_RECIPE.with_overrides(lr=1e38))
    assert train([open_dataset(dataset)], tmp_path, TINY_RECIPE.with_overrides(epochs=1)).exists()


def test_another_run_is_never_overwritten(dataset, tmp_path):
    recipe = TINY_RECIPE.with_overrides(epochs=1)
    original_bytes = train([open_dataset(dataset)], tmp_path, recipe).read_bytes()
    with pytest.raises(ValueError, match="seed was 0, now 1"):
        train([open_dataset(dataset)], tmp_path, recipe.with_overrides(seed=1))
    write_list(dataset / "train.txt", range(7))
    with pytest.raises(ValueError, match="data was"):
        train([open_dataset(dataset)], tmp_path, recipe)
    (tmp_path / STATE_FILE_NAME).unlink()
    with pytest.raises(ValueError, match="no state"):
        train([open_dataset(dataset)], tmp_path, recipe)
    assert (tmp_path / BEST_FILE_NAME).read_bytes() == original_bytes


def test_fine_tuning_inherits_weights_and_seen_fingerprints(dataset, tmp_path):
    recipe = TINY_RECIPE.with_overrides(epochs=1)
    first = train([open_dataset(dataset)], tmp_path / "a", recipe)
    other_datasets = [
        open_dataset(write_dataset(tmp_path / name, first=start)) for name, start in (("x", 20), ("y", 40))
    ]
    second = load_checkpoint(train(other_datasets, tmp_path / "b", recipe.with_overrides(lr=1e-9, seed=5), first))
    torch.testing.assert_close(second.model.stem.conv.weight, load_checkpoint(first).model.stem.conv.weight)
    assert len(second.training["seen"]["train"]) == 18 and len(second.training["stages"]) == 2
    with pytest.raises(ValueError, match="initial weights are of"):
        train(other_datasets, tmp_path / "c", recipe.with_overrides(width=2), first)


def test_version_1_state_resumes(tmp_path):
    """The fixture is this run, interrupted after its first epoch."""
    shutil.copy(FIXTURES / "v1-state.safetensors", tmp_path / STATE_FILE_NAME)
    first_epoch = read_state(tmp_path)[0]["history"]
    train(
        [open_dataset(FIXTURES / "v1-dataset")], tmp_path, TINY_RECIPE.with_overrides(width=2, epochs=2, hard_share=0.3)
    )
    header, tensors = read_state(tmp_path)
    assert header["history"][:-1] == first_epoch and tensors["optimizer.stem.conv.weight.step"] == 2


def test_run_from_earlier_bundled_weights_resumes(dataset, tmp_path):
    def resume_with_stored_digest(digest):
        header, tensors = read_state(output_directory)
        header["identity"]["init"] = digest
        write_tensors(output_directory / STATE_FILE_NAME, state.FORMAT, state.VERSION, header, tensors)
        return train([open_dataset(dataset)], output_directory, recipe, "chfnet")

    output_directory, recipe = tmp_path / "run", TINY_RECIPE.with_overrides(width=16, epochs=1)
    train([open_dataset(dataset)], output_directory, recipe, "chfnet")
    with pytest.raises(ValueError, match="init was 0123456789abcdef"):
        resume_with_stored_digest("0123456789abcdef")
    resume_with_stored_digest("5d86112a96b353fc")  # that of 0.1.0's chfnet
    stages = load_checkpoint(output_directory / LAST_FILE_NAME).training["stages"]
    assert [stage["epoch"] for stage in stages] == [260, 40, 1]


def test_train_command(istd, dataset, tmp_path, monkeypatch):
    monkeypatch.undo()
    settings = ["--preset", "scuanet-nudt", "--epochs", 1, "--crop", 32, "--set", "width=2", "--set", "batch-size = 4"]
    assert "epoch 1 of 1" in istd("train", dataset, "--out", tmp_path / "a", *settings).err
    assert (tmp_path / "a/history.png").stat().st_size > 5000
    istd(
        "train",
        dataset,
        "--out",
        tmp_path / "b",
        "--init",
        tmp_path / "a" / BEST_FILE_NAME,
        "--epochs",
        1,
        "--crop",
        48,
    )
    tuned = load_checkpoint(tmp_path / "b" / BEST_FILE_NAME)
    assert (tuned.architecture, tuned.model.config["width"], tuned.windowing.window) == ("scuanet", 2, 48)
    assert "NAME=VALUE" in istd("train", dataset, "--set", "width", code=1).err
    assert "pass only one" in istd("train", dataset, "--epochs=3", "--set=epochs=4", code=1).err


ONE_EPOCH = TINY_RECIPE.with_overrides(epochs=1, width=2)


def test_config_is_overridden_by_options_and_written_resolved(istd, dataset, tmp_path):
    (tmp_path / "a.toml").write_text('preset = "scuanet"\nepochs = 9\ncrop = 32\nwidth = 1\n')
    istd("train", dataset, "--config", tmp_path / "a.toml", "--epochs=1", "--out", tmp_path / "a")
    stage = load_checkpoint(tmp_path / "a" / BEST_FILE_NAME).training["stages"][0]
    assert [stage["recipe"][name] for name in ("model", "epochs", "crop", "batch_size")] == ["scuanet", 1, 32, 16]
    istd("train", dataset, "--config", tmp_path / "a/resolved-recipe.toml", "--out", tmp_path / "b")
    assert (tmp_path / "a" / BEST_FILE_NAME).read_bytes() == (tmp_path / "b" / BEST_FILE_NAME).read_bytes()


def test_tensorboard_has_each_epoch_once_after_resuming(dataset, tmp_path, monkeypatch):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    arguments = [open_dataset(dataset)], tmp_path / "run", ONE_EPOCH.with_overrides(epochs=2)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch_epoch_start(patch, 2, raise_interrupt)
        train(*arguments, tensorboard=True)
    train(*arguments, tensorboard=True)
    accumulator = events.EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    expected = [row["loss"] for row in read_state(tmp_path / "run")[0]["history"]]
    assert [event.value for event in accumulator.Scalars("train/loss")] == pytest.approx(expected)
    assert [event.step for event in accumulator.Scalars("val/iou")] == [1, 2]


def test_custom_loss_is_averaged_over_outputs_and_identifies_the_run(dataset, tmp_path):
    losses = []

    def compute_loss(logits, masks):
        losses.append(F.binary_cross_entropy_with_logits(logits, masks))
        return losses[-1]

    recipe = ONE_EPOCH.with_overrides(model="dropout", model_options={})
    train([open_dataset(dataset)], tmp_path, recipe, loss=compute_loss)
    assert len(losses) == 4  # two steps with two outputs
    assert read_state(tmp_path)[0]["history"][0]["loss"] == pytest.approx(torch.stack(losses).mean().item())
    with pytest.raises(ValueError, match=r"custom_loss was .*compute_loss, now None"):
        train([open_dataset(dataset)], tmp_path, recipe)


def test_without_validation_all_listed_frames_train_and_last_epoch_is_kept(dataset, tmp_path):
    write_list(dataset / "train.txt", range(6))
    write_list(dataset / "val.txt", range(6, 8))
    path = train([open_dataset(dataset)], tmp_path / "run", ONE_EPOCH.with_overrides(epochs=2, val_fraction=0))
    checkpoint = load_checkpoint(path)
    assert path.name == LAST_FILE_NAME and not path.with_name(BEST_FILE_NAME).exists()
    assert checkpoint.training["stages"][0]["epoch"] == 2 and len(checkpoint.training["seen"]["train"]) == 8
    assert torch.equal(checkpoint.model.stem.conv.weight, read_state(path.parent)[1]["model.stem.conv.weight"])


def test_score_before_fine_tuning_is_reported(istd, dataset, tmp_path):
    stderr = istd("train", dataset, "--init=chfnet", "--epochs=1", "--crop=32", "--lr=1", "--out", tmp_path).err
    stage = load_checkpoint(tmp_path / BEST_FILE_NAME).training["stages"][-1]
    detector = Detector()
    detector.checkpoint.training = load_checkpoint(tmp_path / BEST_FILE_NAME).training
    assert stage["initial_val"]["iou"] == pytest.approx(
        evaluate(detector, open_dataset(dataset), "val").compute()["iou"]
    )
    assert "before fine-tuning: val IoU" in stderr and "lowered the validation IoU" in stderr


def test_fine_tuning_from_plain_state_dict(istd, dataset, tmp_path):
    model = CHFNet(width=2)
    torch.save({"state_dict": model.state_dict()}, tmp_path / "a.pth")
    arguments = ["train", dataset, "--init", tmp_path / "a.pth", "--out", tmp_path, "--epochs=1", "--crop=32"]
    assert "--model" in istd(*arguments, code=1).err
    istd(*arguments, "--model=chfnet", "--set=width=2", "--lr=1e-9")
    weight = load_checkpoint(tmp_path / BEST_FILE_NAME).model.stem.conv.weight
    torch.testing.assert_close(weight, model.stem.conv.weight)


def test_checkpoints_hold_the_weight_average(dataset, tmp_path):
    train([open_dataset(dataset)], tmp_path, ONE_EPOCH.with_overrides(ema_decay=0.9))
    weight, tensors = load_checkpoint(tmp_path / BEST_FILE_NAME).model.stem.conv.weight, read_state(tmp_path)[1]
    assert torch.equal(weight, tensors["average.stem.conv.weight"])
    assert not torch.equal(weight, tensors["model.stem.conv.weight"])


def test_deleted_best_checkpoint_is_replaced(dataset, tmp_path, caplog):
    path = train([open_dataset(dataset)], tmp_path, ONE_EPOCH)
    original_bytes = path.read_bytes()
    path.unlink()
    assert train([open_dataset(dataset)], tmp_path, ONE_EPOCH).read_bytes() == original_bytes
    assert "was deleted" in caplog.text


def test_locked_directory_is_not_written(dataset, tmp_path):
    with lock_directory(tmp_path / "run"), pytest.raises(BlockingIOError, match="locked by another run"):
        train([open_dataset(dataset)], tmp_path / "run", ONE_EPOCH)
    assert not (tmp_path / "run" / STATE_FILE_NAME).exists()


def test_all_unreadable_files_are_named_at_once(dataset, tmp_path):
    names = ["images/f1.png", "masks/f2.png", "images/f9.png", "footage/a.png"]
    (dataset / "footage").mkdir()
    data = open_dataset(dataset)
    for name in names:
        (dataset / name).write_bytes(b"corrupt")
    with pytest.raises(ValueError, match="unreadable") as error:
        train([data], tmp_path / "run", ONE_EPOCH, backgrounds=dataset / "footage")
    assert all(name in str(error.value) for name in names)


def test_backgrounds_are_mined_recorded_and_free_of_test_frames(istd, dataset, tmp_path):
    frames = np.stack([make_target_frame(seed)[0] for seed in range(100, 170)]).astype(np.float32)
    frames[:, :2] = np.nan
    write_png(tmp_path / "footage/test_copy.png", make_target_frame(9)[0])
    np.save(tmp_path / "footage/stack.npy", frames)
    options = ["--preset=adapt", "--epochs=1", "--crop=32", "--set=width=2", "--out", tmp_path / "run"]
    assert "test_copy" in istd("train", dataset, "--backgrounds", tmp_path / "footage", *options).err
    record = load_checkpoint(tmp_path / "run" / BEST_FILE_NAME).training
    assert record["backgrounds"] == sorted(f"stack[{index}]" for index in range(0, 70, 2))
    assert len(record["seen"]["train"]) == 7 + 35
    mined_indices = {index for index, _, _ in read_state(tmp_path / "run")[0]["hard_spots"]}
    assert mined_indices >= set(range(7, 7 + 35))
    assert "data was" in istd("train", dataset, *options, code=1).err


@pytest.mark.parametrize("field", ["dataset_polarity", "background_polarity"])
def test_black_hot_frames_train_like_their_white_hot_originals(dataset, tmp_path, field):
    def run_training(name, **overrides):
        recipe = MINING_RECIPE.with_overrides(
            epochs=2, mine_every=1, val_fraction=0.0, cluster_fraction=0.5, **overrides
        )
        path = train([open_dataset(dataset)], tmp_path / name, recipe, backgrounds=tmp_path / "footage")
        return load_checkpoint(path).model.state_dict(), read_state(tmp_path / name)[0]["hard_spots"]

    write_png(tmp_path / "footage/0.png", make_target_frame(100)[0])
    expected_weights, expected_locations = run_training("white")
    for file in (dataset / "images" if field == "dataset_polarity" else tmp_path / "footage").iterdir():
        write_png(file, 255 - read_frame(file))
    weights, locations = run_training("black", **{field: "black-hot"})
    assert locations == expected_locations
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=1e-3)


def test_validation_uses_dataset_polarity(dataset, tmp_path):
    for file in (dataset / "images").iterdir():
        write_png(file, 255 - read_frame(file))
    recipe = TINY_RECIPE.with_overrides(width=16, epochs=1, dataset_polarity="black-hot")
    path = train([open_dataset(dataset)], tmp_path / "run", recipe, "chfnet")
    assert load_checkpoint(path).training["stages"][-1]["initial_val"]["pd"] == 1


def test_stopped_run_resumes_to_the_same_weights(dataset, tmp_path):
    def run_training(name, **options):
        return train([open_dataset(dataset)], tmp_path / name, MINING_RECIPE, **options)

    stopped = run_training("stopped", stop_epoch=3)
    assert stopped.name == LAST_FILE_NAME and load_checkpoint(stopped).training["stages"][-1]["epoch"] == 3
    for stop_epoch, message in [(0, "at least 1"), (2, "completed 3 epochs")]:
        with pytest.raises(ValueError, match=message):
            run_training("stopped", stop_epoch=stop_epoch)
    assert run_training("stopped", stop_epoch=9).read_bytes() == run_training("whole", stop_epoch=4).read_bytes()
