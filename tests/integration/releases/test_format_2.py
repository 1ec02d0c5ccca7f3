"""Data that 0.2.0 stored still opens, and its README and tutorial still run."""

import json
import os
import pickle
import re
import shlex
import shutil
import signal
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import mlflow
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from PIL import Image

import mtl_core
from mtl_core.cli.main import cli

pytestmark = pytest.mark.slow

COMMIT = "a152d05"
TASKS = {"ensemble": "warmth,colour,shape", "mixed": "colour,tags:set,price:number", "folds": "colour,shape"}
every_model = pytest.mark.parametrize("name", TASKS)

# One process, since imports take most of the time. The pickle holds no class of mtl-core.
WRITE_STORE = """
import json, pickle, sys
from dataclasses import asdict
from pathlib import Path
import torch, mtl_core

table, tasks, options = Path(sys.argv[1]), json.loads(sys.argv[2]), json.loads(sys.argv[3])
results = {
    "ensemble": mtl_core.tune(table, tasks=tasks["ensemble"], name="ensemble", trials=5, **options),
    "mixed": mtl_core.train(table, tasks=tasks["mixed"], name="mixed", **options),
    "folds": mtl_core.tune(table, tasks=tasks["folds"], name="folds", trials=2, folds=2, **options),
}
outputs = {}
for name, result in results.items():
    network, images = result.network(), sorted(table.parent.glob("images/*"))
    with torch.no_grad():
        logits = network(network.pixels(images))
    outputs[name] = {
        "result": asdict(result),
        "predictions": mtl_core.predict(result.model_uri, images, target_accuracy=0.8, embedding=True),
        "scores": asdict(mtl_core.evaluate(result.model_uri, table))["scores"],
        "logits": logits,
        "export": Path(mtl_core.export(result.model_uri, out=f"export-{name}").files[0]).absolute().parent,
    }
Path("outputs.pickle").write_bytes(pickle.dumps(outputs))
"""

KILL_AFTER_THREE_EPOCHS = """
import os, signal
from mtl_core.cli.main import main
from mtl_core.pipeline import run_log
log_epoch = run_log.log_epoch
def log_and_kill(run, state, tags):
    log_epoch(run, state, tags)
    if len(state.history) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
run_log.log_epoch = log_and_kill
main()
"""


@pytest.fixture(scope="module")
def table(shapes, tmp_path_factory):
    directory = shutil.copytree(shapes.parent, tmp_path_factory.mktemp("old") / "shapes")
    rows = pd.read_csv(shapes)
    tags = rows.colour.map({"red": "hot", "green": "leaf|cool", "blue": "cool"})
    price = rows.colour.map({"red": 20, "green": 45, "blue": 90}) + rows.index % 7 / 2
    rows.assign(tags=tags, price=price).to_csv(directory / "labels.csv", index=False)
    return directory / "labels.csv"


@pytest.fixture(scope="module")
def images(table):
    return sorted(table.parent.glob("images/*"))


@pytest.fixture(scope="module")
def options(tiny):
    return tiny | {"backbone_file": str(tiny["backbone_file"]), "epochs": 6, "lr": 2e-3}


@pytest.fixture(scope="module")
def release_outputs(release, table, options, to_cli_options):
    release.run_python("-c", WRITE_STORE, table, json.dumps(TASKS), json.dumps(options))
    outputs = pickle.loads((release.store_directory / "outputs.pickle").read_bytes())
    arguments = to_cli_options(options | {"data": table, "tasks": TASKS["mixed"], "name": "killed"})
    log = release.run_python(
        "-c", KILL_AFTER_THREE_EPOCHS, "train", *arguments, expected_status=-signal.SIGKILL
    )
    models = {
        name: SimpleNamespace(**output, uri=output["result"]["model_uri"], run_id=output["result"]["run_id"])
        for name, output in outputs.items()
    }
    return SimpleNamespace(models=models, killed_run_id=re.search(r"--resume (\w+)", log)[1])


def assert_scores_equal(scores, expected):
    """Compare the point estimates. A later release may compute intervals in another way."""
    assert scores.keys() == expected.keys()
    for task, metrics in expected.items():
        names = metrics.keys() & {"accuracy", "balanced_accuracy", "macro_f1", "map", "f1", "mae", "r2"}
        assert names
        for name in names:
            assert getattr(scores[task], name) == pytest.approx(metrics[name], abs=1e-4), (task, name)


def test_store_holds_an_ensemble_a_hierarchy_and_folds(stored):
    ensemble, folds = stored.models["ensemble"].result, stored.models["folds"].result
    assert len(ensemble["blend"]["members"]) > 1
    assert ensemble["blend"]["trained_again_on"] == ["train", "val"]
    assert ensemble["hierarchy"]
    assert folds["folds"] == 2


@every_model
def test_predictions_are_unchanged(stored, images, name):
    model, params = stored.models[name], {"target_accuracy": 0.8, "embedding": True}
    pd.testing.assert_frame_equal(mtl_core.predict(model.uri, images, **params), model.predictions)
    by_pyfunc = mlflow.pyfunc.load_model(model.uri).predict(images, params=params)
    pd.testing.assert_frame_equal(by_pyfunc, model.predictions[by_pyfunc.columns], check_dtype=False)
    assert set(model.predictions) - set(by_pyfunc) == {"path", "error"}


@every_model
def test_evaluate_gives_the_same_scores(stored, table, name):
    model = stored.models[name]
    result = mtl_core.evaluate(model.uri, table)
    assert (result.split, result.images) == ("test", 18)
    assert_scores_equal(result.scores, model.scores)


@every_model
def test_load_network_gives_the_same_logits(stored, images, name):
    model = stored.models[name]
    network = mtl_core.load_network(model.uri)
    with torch.no_grad():
        torch.testing.assert_close(network(network.pixels(images)), model.logits)


@every_model
def test_explain_matches_the_predictions(stored, images, name):
    model = stored.models[name]
    (image,) = mtl_core.explain(model.uri, images[0]).images
    assert image.tasks["colour"].answer == model.predictions.colour[0]
    assert len(image.neighbours) == 4


@every_model
def test_export_gives_the_same_outputs(stored, images, name):
    model, inputs = stored.models[name], {"image": [np.array(Image.open(path)) for path in images[:8]]}
    mtl_core.export(model.uri, out="exported")
    before, after = (
        onnxruntime.InferenceSession(path / "model.onnx") for path in (model.export, Path("exported"))
    )
    names = [output.name for output in before.get_outputs()]
    for actual, expected in zip(after.run(names, inputs), before.run(names, inputs), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)
    labels = json.loads(Path("exported/labels.json").read_bytes())
    assert labels.items() >= json.loads((model.export / "labels.json").read_bytes()).items()


def test_compare_gives_each_model_its_scores(stored, table):
    first, second = stored.models["ensemble"], stored.models["folds"]
    result = mtl_core.compare(first.uri, second.uri, table)
    assert (result.images, list(result.tasks)) == (18, ["colour", "shape"])
    for task, paired in result.tasks.items():
        expected = first.scores[task]["accuracy"], second.scores[task]["accuracy"]
        assert (paired.first, paired.second) == pytest.approx(expected)


@every_model
def test_register_rebuilds_the_model_from_its_run(stored, images, name):
    model = stored.models[name]
    result = mtl_core.register(model.run_id, name=f"{name}-again")
    assert result.images == model.result["images"]
    assert_scores_equal(result.val, model.result["val"])
    assert_scores_equal(result.test, model.result["test"])
    assert list(mtl_core.predict(result.model_uri, images).colour) == list(model.predictions.colour)


def test_register_gives_a_trial_its_logged_accuracy(stored, list_children):
    trial = list_children(mlflow.MlflowClient(), stored.models["ensemble"].run_id)[1]
    result = mtl_core.register(trial.info.run_id, name="trial")
    for task, scores in result.val.items():
        assert scores.accuracy == pytest.approx(trial.data.metrics[f"best_val_accuracy/{task}"])


def test_resumed_run_has_the_losses_of_an_uninterrupted_one(stored, get_losses):
    result = mtl_core.train(resume=stored.killed_run_id)
    assert result.run_id == stored.killed_run_id
    assert get_losses(result.run_id) == pytest.approx(get_losses(stored.models["mixed"].run_id), rel=1e-5)


def test_settings_file_repeats_its_trial(stored, get_losses):
    run_id = stored.models["ensemble"].result["best"]["run_id"]
    config = mlflow.artifacts.download_artifacts(f"runs:/{run_id}/settings.yaml", dst_path=".")
    result = mtl_core.train(config=config, name="repeated")
    assert get_losses(result.run_id) == pytest.approx(get_losses(run_id), rel=1e-5)


def test_new_version_is_compared_with_the_champion_and_promoted_by_hand(stored, table, options):
    model = stored.models["mixed"]
    result = mtl_core.train(
        table, tasks=TASKS["mixed"], name="mixed", promote=True, **options | {"epochs": 1}
    )
    promotion = result.promotion
    assert (promotion.promoted, promotion.images, promotion.new_rows, promotion.corrected_rows) == (
        False,
        18,
        0,
        0,
    )
    assert mtl_core.promote(result.model_uri).previous == 1
    assert mtl_core.promote(model.uri).previous == result.version


@pytest.mark.parametrize("name", ["ensemble", "folds"])
def test_extended_study_keeps_its_trials(stored, images, list_children, name):
    model, client = stored.models[name], mlflow.MlflowClient()
    trial_count = sum(model.result["trials"].values())
    finished = mtl_core.tune(resume=model.run_id)
    assert (finished.model_uri, finished.best.run_id) == (model.uri, model.result["best"]["run_id"])
    before = {
        run.info.run_id: run.data.metrics["best_val_loss"] for run in list_children(client, model.run_id)
    }
    result = mtl_core.tune(resume=model.run_id, trials=trial_count + 2)
    after = {
        run.info.run_id: run.data.metrics["best_val_loss"] for run in list_children(client, model.run_id)
    }
    assert before.items() <= after.items() and len(after) == len(result.trial_table) == trial_count + 2
    assert (result.images, result.version) == (model.result["images"], 2)
    assert set(mtl_core.predict(result.model_uri, images).colour) == {"red", "green", "blue"}


def test_readme_runs(run_readme):
    commands, output = run_readme()
    assert commands == ["check", "tune", "evaluate", "predict"]
    assert pd.read_csv("answers.csv").species[0] in output


def test_tutorial_runs(release, client, tiny, to_cli_options, find_free_port, kill_process_tree, monkeypatch):
    small = tiny | {"depth": "neck"}
    defaults = {"draw_demo": {"count": 90}, "check": small, "tune": small | {"trials": 2, "epochs": 4}}
    for function, keywords in defaults.items():
        monkeypatch.setattr(mtl_core, function, partial(getattr(mtl_core, function), **keywords))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    page = (
        (release.source / "docs/tutorial.md")
        .read_text(encoding="utf-8")
        .replace("5001", str(find_free_port()))
    )
    variables = {}
    try:
        for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
            exec(code, variables)
    finally:
        if "server" in variables:
            kill_process_tree(variables["server"])
    for command, *arguments in map(shlex.split, re.findall(r"In a terminal: `mtl (.*)`", page)):
        result = CliRunner().invoke(cli, [command, *arguments, *to_cli_options(defaults.get(command, {}))])
        assert result.exit_code == 0, result.output
    assert list(pd.read_csv("answers.csv").species) == list(variables["labelled"].species)
