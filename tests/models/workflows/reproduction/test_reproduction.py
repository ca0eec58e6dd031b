import json
from dataclasses import replace

import pytest

from istd_models.checkpoints import list_bundled_weights, load_checkpoint
from istd_models.networks.registry import ARCHITECTURES, complete_options
from istd_models.workflows.images import write_png
from istd_models.workflows.recipes import Recipe
from istd_models.workflows.reproduction import runner
from istd_models.workflows.reproduction.bundled import BUNDLED_TRAININGS
from istd_models.workflows.reproduction.experiments import EXPERIMENTS
from istd_models.workflows.reproduction.specs import SPLITS, TrainingSpec
from istd_models.workflows.training import trainer
from support.scenes import (
    make_background_frame,
    make_target_frame,
    write_dataset,
    write_frames,
    write_list,
)

TINY_SETTINGS = [
    f"--set={setting}" for setting in ("epochs=1", "crop=32", "width=2", "batch_size=8", "precision=float32")
]


@pytest.fixture
def run_reproduce(istd, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "plot_history", lambda *_: None)
    for index, (name, split) in enumerate(SPLITS.items()):
        write_dataset(tmp_path / name, split.replace("root", "."), first=20 * index)
    write_frames(tmp_path / "SIRST/images", tmp_path / "SIRST/masks", range(11, 14))
    write_list(tmp_path / "SIRST/idx_427/val.txt", range(11, 14))
    write_frames(tmp_path / "frames/images", tmp_path / "frames/masks", [98, 99])
    write_png(tmp_path / "frames/masks/f99.png", make_target_frame(0)[0] * 0)
    for index, subset in enumerate(["train", "val"]):
        write_png(tmp_path / f"backgrounds/{subset}/0.png", make_background_frame(index))
    return lambda *arguments, **options: istd(
        "reproduce", *arguments, "--data", tmp_path, "--out", tmp_path / "out", **options
    )


# These three score the bundled weights on their validation frames, which generated datasets lack.
@pytest.mark.parametrize("name", [n for n in EXPERIMENTS if n not in ("detector-full", "blending", "precision")])
def test_each_experiment_on_tiny_settings(run_reproduce, tmp_path, name):
    table = run_reproduce(name, *TINY_SETTINGS).out
    assert table.strip() == (tmp_path / f"out/{name}.md").read_text().strip() and "width=2" in table
    rows = json.loads((tmp_path / f"out/{name}.json").read_text())["rows"]
    for row, spec in zip(rows, EXPERIMENTS[name].rows, strict=True):
        assert row["frames"] and row["paper"] == spec.paper
        assert row["model"]["config"].items() >= {**spec.source.recipe.model_options, "width": 2}.items()


@pytest.mark.parametrize("name", ["detector-full", "blending", "precision"])
def test_experiments_on_validation_frames(run_reproduce, tmp_path, name):
    for dataset, split in SPLITS.items():
        list_directory = tmp_path / dataset / split.replace("root", ".")
        (list_directory / "test.txt").rename(list_directory / "val.txt")
    run_reproduce(name, *TINY_SETTINGS)
    rows = json.loads((tmp_path / f"out/{name}.json").read_text())["rows"]
    assert [row["frames"] for row in rows] == [3] * len(EXPERIMENTS[name].rows) and rows[-1]["pd"] > 0


def test_repeated_command_uses_cached_results(run_reproduce, monkeypatch):
    first = run_reproduce("main", *TINY_SETTINGS).out
    assert "(78.76)" in first and "(95.70)" in first
    monkeypatch.delattr(trainer.Trainer, "_run_epoch")
    monkeypatch.delattr(runner, "evaluate")
    assert run_reproduce("main", *TINY_SETTINGS).out == first


def test_cached_scores_expire_with_source_code_and_masks(run_reproduce, tmp_path, monkeypatch):
    def count_cached_scores():
        run_reproduce("chfnet-table1", "--weights", "chfnet")
        return len(list((tmp_path / "out/scores").iterdir()))

    assert [count_cached_scores(), count_cached_scores()] == [1, 1]
    monkeypatch.setattr(runner, "compute_source_digest", lambda: "another release")
    assert count_cached_scores() == 2
    write_png(tmp_path / "SIRST/masks/f9.png", make_target_frame(0)[0] * 0)
    assert count_cached_scores() == 3


def test_weights_option_requires_single_model_experiment(run_reproduce, tmp_path):
    assert "weights chfnet" in run_reproduce("chfnet-table6", "--weights", "chfnet").out
    assert not list((tmp_path / "out").rglob("*.safetensors"))
    assert "several models" in run_reproduce("chfnet-table2", "--weights", "chfnet", code=1).err
    assert "must be one of" in run_reproduce("table9", code=1).err


def test_training_names_are_unique():
    trainings = [row.source for e in EXPERIMENTS.values() for row in e.rows if isinstance(row.source, TrainingSpec)]
    by_name = {item.name: item for item in trainings}
    assert all(item == by_name[item.name] for item in trainings)


def complete_recipe(recipe):
    return replace(recipe, model_options=complete_options(ARCHITECTURES[recipe.model], recipe.model_options))


def list_stages(training):
    return [*list_stages(training.init), training] if training else []


@pytest.mark.parametrize("name", list_bundled_weights())
def test_bundled_weights_record_published_recipes(name):
    record = load_checkpoint(name).training
    for stage, training in zip(record["stages"], list_stages(BUNDLED_TRAININGS[name]), strict=True):
        assert complete_recipe(Recipe(**stage["recipe"])) == complete_recipe(training.recipe)
        assert training.stop_epoch in (None, stage["epoch"])
    assert {dataset["name"]: dataset["split"] for dataset in record["datasets"]} == SPLITS
