"""Data that 0.1.0 stored still opens, and its README still runs."""

import io
import json
import re
import shutil
import signal
import sys
from types import SimpleNamespace

import mlflow
import numpy as np
import onnxruntime
import pandas as pd
import pillow_heif
import pytest
from PIL import Image, ImageOps
from scipy.special import softmax

import mtl_core

pytestmark = pytest.mark.slow

COMMIT = "d98d93a"
TASKS = ["warmth", "colour", "shape"]
MODEL_URI = "models:/shapes/1"

KILL_AFTER_THREE_EPOCHS = """
import os, signal
from mtl_core.cli.main import main
from mtl_core.workflows import records
log_epoch = records.log_epoch
def log_and_kill(run, state, tags):
    log_epoch(run, state, tags)
    if len(state.history) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
records.log_epoch = log_and_kill
main()
"""


@pytest.fixture(scope="module")
def table(shapes, tmp_path_factory):
    """No split column, and relations that 0.1.0 doesn't detect: mirrored duplicates, and lots of three."""
    directory = shutil.copytree(shapes.parent, tmp_path_factory.mktemp("old") / "shapes")
    rows = pd.read_csv(shapes).drop(columns="split")
    mirrored = rows[:30].assign(path=rows.path[:30].str.replace(".png", "-mirrored.png"))
    for original, duplicate in zip(rows.path, mirrored.path, strict=False):
        ImageOps.mirror(Image.open(directory / original)).save(directory / duplicate)
    rows = pd.concat([rows, mirrored], ignore_index=True)
    rows.assign(lot_id=[f"L{row // 3:03}" for row in rows.index]).to_csv(
        directory / "labels.csv", index=False
    )
    return directory / "labels.csv"


@pytest.fixture(scope="module")
def release_outputs(release, table, tiny, to_cli_options):
    options = to_cli_options(tiny | {"data": table, "epochs": 6, "lr": 2e-3, "trunk_precision": "int8"})
    study = release.run_python("-m", "mtl_core", "tune", "--json", "--trials", 4, "--no-prune", *options)
    log = release.run_python(
        "-c", KILL_AFTER_THREE_EPOCHS, "train", *options, expected_status=-signal.SIGKILL
    )
    predictions = release.run_python("-m", "mtl_core", "predict", MODEL_URI, table.parent / "images")
    return SimpleNamespace(
        study=json.loads(study),
        killed_run_id=re.search(r"--resume (\w+)", log)[1],
        predictions=pd.read_csv(io.StringIO(predictions)),
    )


def test_predictions_are_unchanged(stored, table):
    expected = stored.predictions.drop(columns="error")
    by_command = mtl_core.predict(MODEL_URI, table.parent / "images")
    pd.testing.assert_frame_equal(by_command[expected.columns], expected, check_dtype=False)
    by_pyfunc = mlflow.pyfunc.load_model(MODEL_URI).predict(sorted(table.parent.glob("images/*")))
    pd.testing.assert_frame_equal(by_pyfunc, expected.drop(columns="path"), check_dtype=False)


@pytest.mark.parametrize("options", [{"target_accuracy": 0.9}, {"embedding": True}])
def test_predict_refuses_outputs_that_the_model_lacks(stored, table, options):
    with pytest.raises(mtl_core.MtlError, match=r"(?i)train"):
        mtl_core.predict(MODEL_URI, table.parent / "images", **options)


def test_load_network_matches_the_served_model(stored):
    network = mtl_core.load_network(MODEL_URI)
    predictions = network.answers(network(network.pixels(stored.predictions.path)))
    for column in (f"{task}_confidence" for task in TASKS):  # The served trunk is int8.
        assert list(predictions[column]) == pytest.approx(stored.predictions[column], abs=0.05)


def test_model_loads_without_pillow_heif(stored, table, monkeypatch, tmp_path):
    pillow_heif.from_pillow(Image.new("RGB", (64, 64))).save(tmp_path / "a.heic")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    predictions = mtl_core.predict(MODEL_URI, [table.parent / "images/000.png", tmp_path / "a.heic"])
    expected = stored.predictions.colour[stored.predictions.path.str.endswith("000.png")].item()
    assert predictions.colour[0] == expected
    assert "pip install pillow-heif" in predictions.error[1]
    assert sys.modules["pillow_heif"] is None


def test_evaluate_gives_the_reported_scores(stored, read_splits):
    test_rows = read_splits(stored.study["run_id"]).query("split == 'test'")[["path", *TASKS]]
    test_rows.to_csv("test.csv", index=False)
    result = mtl_core.evaluate(MODEL_URI, "test.csv")
    predictions = stored.predictions.merge(test_rows, on="path", suffixes=("", "_true"))
    # Today's rules may detect relatives of training images among these rows, and exclude them.
    assert result.images + result.trained_on <= len(predictions) == stored.study["images"]["test"]
    for task in TASKS:
        correct_count = (predictions[task] == predictions[f"{task}_true"]).sum()
        assert correct_count / len(predictions) == pytest.approx(stored.study["test"][task]["accuracy"])
        scored_count = round(result.scores[task].accuracy * result.images)
        assert correct_count - (len(predictions) - result.images) <= scored_count <= correct_count


def test_explain_and_export_match_the_predictions(stored):
    first = stored.predictions.iloc[0]
    (image,) = mtl_core.explain(MODEL_URI, first.path).images
    assert [image.tasks[task].answer for task in TASKS] == list(first[TASKS])
    assert len(image.neighbours) == 4
    session = onnxruntime.InferenceSession(mtl_core.export(MODEL_URI, out="exported").files[0])
    outputs = session.run(TASKS, {"image": [np.array(Image.open(path)) for path in stored.predictions.path]})
    for task, logits in zip(TASKS, outputs, strict=True):
        confidences = stored.predictions[f"{task}_confidence"].to_numpy()
        assert softmax(logits, axis=1).max(axis=1) == pytest.approx(confidences, abs=1e-4)


def test_fp32_export_is_true_batch_that_agrees_with_int8_model(stored):
    export = mtl_core.export(MODEL_URI, out="exported-fp32", precision="fp32")
    assert not any("Loop" in note for note in export.notes)
    assert min(export.agreement.equal_fraction.values()) > 0.8


def test_register_gives_a_trial_its_logged_accuracy(stored, list_children):
    trials = list_children(mlflow.MlflowClient(), stored.study["run_id"])
    trial = next(run for run in trials if run.info.run_id != stored.study["best"]["run_id"])
    result = mtl_core.register(trial.info.run_id, alias="other")
    assert (result.images, result.alias) == (stored.study["images"], "other")
    for task in TASKS:
        assert result.val[task].accuracy == pytest.approx(trial.data.metrics[f"best_val_accuracy/{task}"])


def test_resumed_run_has_the_losses_of_trial_0(stored, list_children, get_losses):
    result = mtl_core.train(resume=stored.killed_run_id)
    assert (result.run_id, result.images) == (stored.killed_run_id, stored.study["images"])
    baseline = list_children(mlflow.MlflowClient(), stored.study["run_id"])[0]
    assert get_losses(result.run_id) == pytest.approx(get_losses(baseline.info.run_id), rel=1e-3)


def test_settings_file_gives_the_same_parameters(stored):
    run_id = stored.study["best"]["run_id"]
    config = mlflow.artifacts.download_artifacts(f"runs:/{run_id}/settings.yaml", dst_path=".")
    splits = mlflow.artifacts.download_artifacts(f"runs:/{stored.study['run_id']}/splits.csv", dst_path=".")
    result = mtl_core.train(splits, config=config, tasks=TASKS, name="again")
    before, after = (mlflow.get_run(run).data.params for run in (run_id, result.run_id))
    for key in ("lr", "batch_size", "epochs", "depth"):
        assert before[key] == after[key]


def test_new_run_inherits_the_splits_and_is_compared_with_the_champion(stored, table, tiny, read_splits):
    result = mtl_core.train(table, tasks=TASKS, group="none", epochs=1, depth="neck", promote=True, **tiny)
    before, after = (
        read_splits(run_id).set_index("sha256").split for run_id in (stored.study["run_id"], result.run_id)
    )
    assert after.equals(before[after.index]) and (after == "test").sum() == stored.study["images"]["test"]
    assert (result.promotion.new_rows, result.promotion.corrected_rows) == (0, 0)
    assert result.promotion.images > 0
    assert mtl_core.promote(MODEL_URI).version == 1


def test_extended_study_keeps_its_trials_and_search_space(stored, table, list_children):
    client = mlflow.MlflowClient()
    before = {run.info.run_id: run.data.metrics for run in list_children(client, stored.study["run_id"])}
    result = mtl_core.tune(resume=stored.study["run_id"], trials=6)
    assert (result.trials["complete"], result.images, result.blend) == (6, stored.study["images"], None)
    assert "tail_start" not in result.best.params
    assert (len(result.trial_table), result.study.best_params) == (6, result.best.params)
    assert "\nepochs: 6\n" in mlflow.artifacts.load_text(f"runs:/{result.run_id}/settings.yaml")
    after = {run.info.run_id: run.data.metrics for run in list_children(client, result.run_id)}
    assert all(metrics.items() <= after[run_id].items() for run_id, metrics in before.items())
    assert set(mtl_core.predict(result.model_uri, table.parent / "images").colour) == {"red", "green", "blue"}


def test_readme_runs(run_readme):
    commands, output = run_readme()
    assert commands == ["check", "tune", "evaluate", "predict"]
    assert pd.read_csv("answers.csv").species[0] in output
