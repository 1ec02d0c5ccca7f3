"""Out-of-distribution detection, selective prediction and embeddings, with every task type."""

import json
import re
from dataclasses import replace
from pathlib import Path

import mlflow
import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from onnx import numpy_helper
from PIL import Image

import mtl_core
from mtl_core.cli.main import cli
from mtl_core.statistics.ood import OodDetector, fit_ood_detector
from mtl_core.tracking.models import load_model
from tests.conftest import write_shapes

TASKS = {"colour": "label", "seen": "set", "cents": "number"}


def read_rows_with_every_task_type(table):
    rows = pd.read_csv(table)
    return rows[["colour", "split"]].assign(
        path=[str(table.parent / path) for path in rows.path],
        seen=rows.colour.map({"red": "hot", "green": "leaf|cool", "blue": "cool"}),
        cents=rows.colour.map({"red": 20, "green": 50, "blue": 90})
        + np.random.default_rng(0).random(len(rows)),
    )


@pytest.fixture(scope="module")
def rows(shapes):
    return read_rows_with_every_task_type(shapes)


@pytest.fixture(scope="module")
def train_model(use_store, tmp_path_factory, tiny):
    def train_model(rows, **options):
        rows.to_csv("labels.csv", index=False)
        defaults = {
            "tasks": [f"{task}:{suffix}" for task, suffix in TASKS.items()],
            "depth": "neck",
            "lr": 3e-3,
        }
        return mtl_core.train("labels.csv", **tiny | defaults | options)

    with pytest.MonkeyPatch.context() as patch:
        use_store(tmp_path_factory.mktemp("store"), patch)
        yield train_model


@pytest.fixture(scope="module")
def trained(train_model, rows):
    return train_model(rows)


@pytest.fixture(scope="module")
def model(trained):
    return mlflow.pyfunc.load_model(trained.model_uri)


@pytest.fixture(scope="module")
def ood_images():
    return [Image.new("RGB", (48, 48), colour) for colour in ("white", "black", "magenta")]


def list_paths(rows, split="test"):
    return [Path(path) for path in rows.path[rows.split == split]]


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"depth": "token", "tail_start": 1, "blocks": 1}, marks=pytest.mark.slow),
        pytest.param({"depth": "token", "trunk_precision": "int8", "folds": 2}, marks=pytest.mark.slow),
        pytest.param({"depth": "full", "lr": 1e-4, "folds": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_ood_images_are_flagged_and_embeddings_separate_labels(train_model, model, rows, ood_images, options):
    if options:
        model = mlflow.pyfunc.load_model(train_model(rows, epochs=3, **options).model_uri)
    inliers, outliers = model.predict(list_paths(rows), {"embedding": True}), model.predict(ood_images)
    # With few held-out images the threshold is conservative, and an early tail separates outliers least.
    assert outliers.unfamiliar.sum() >= (1 if options.get("tail_start") == 1 else 2)
    assert outliers.unfamiliarity.median() > inliers.unfamiliarity.quantile(0.9)
    assert inliers.unfamiliar.sum() <= 2
    assert outliers.unfamiliar.equals(outliers.unfamiliarity > 1)
    vectors, colours = np.array(list(inliers.embedding)), rows.colour[rows.split == "test"].to_numpy()
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-5)
    assert np.mean(colours[np.argsort(vectors @ vectors.T)[:, -2]] == colours) > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_early_tail_detector_includes_mean_of_deepest_patches(train_model, rows, create_partition, precision):
    options = {"depth": "token", "tail_start": 1, "blocks": 2, "patch_precision": precision}
    model = load_model(train_model(rows, epochs=1, trunk_precision="fp32", **options).model_uri)
    trunk = create_partition(**options | {"patch_precision": "fp16"}).trunk
    files = list_paths(rows, "train") + list_paths(rows, "val")
    outputs = trunk(torch.from_numpy(np.stack([Image.open(path) for path in files])))
    features = {
        name: output.detach().float() for name, output in zip(trunk.output_names, outputs, strict=True)
    }
    vectors = features["token_1"], features["patches_2"].mean(dim=1)
    pooled = torch.cat([torch.nn.functional.normalize(vector) for vector in vectors], dim=1).numpy()
    initializers = onnx.load(model.graph_file).graph.initializer
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in initializers}
    detector = OodDetector(arrays["trust/mean"], arrays["trust/directions"], arrays["trust/cut"])
    expected = detector.compute_scores(pooled)
    served = pd.concat(model.predict(files)).unfamiliarity
    assert list(served) == pytest.approx(expected, abs=0.02)
    assert 0.5 < served.max() <= 1  # The threshold is at least the largest held-out distance.


@pytest.mark.slow
def test_ood_threshold_of_cross_validated_network_comes_from_held_out_fold(train_model, rows, monkeypatch):
    detectors, held_out_sizes = [], []

    def record_detector(train_features, held_out_features, *groups):
        held_out_sizes.append(len(held_out_features))
        detector = fit_ood_detector(train_features, held_out_features, *groups)
        detectors.append(replace(detector, threshold=100) if detectors else detector)
        return detectors[-1]

    monkeypatch.setattr("mtl_core.exporters.ood.fit_ood_detector", record_detector)
    seen_rows = rows[rows.split != "test"]
    trained = train_model(seen_rows, depth="full", lr=1e-4, folds=2, epochs=1)
    assert held_out_sizes[1:] == [len(seen_rows) // 2]
    assert mlflow.pyfunc.load_model(trained.model_uri).predict(list_paths(rows)).unfamiliarity.max() < 0.02


def test_target_accuracy_decides_review_flags_of_every_task_type(model, rows, ood_images):
    review_columns = [f"{task}_review" for task in TASKS]
    table = model.predict([*list_paths(rows), ood_images[0]], {"target_accuracy": 0.5})
    assert all(table[column].equals(table.unfamiliar) for column in review_columns)
    assert table.unfamiliar.iloc[-1]
    with pytest.warns(UserWarning, match="marked for review") as warnings:
        assert model.predict(list_paths(rows), {"target_accuracy": 0.95})[review_columns].all(axis=None)
    assert re.search(r"for colour .* about \d+ more in the test split", str(warnings[0].message))


def test_test_labels_affect_review_thresholds_but_not_predictions(train_model, trained, model, rows):
    mislabeled = rows.assign(colour=rows.colour.where(rows.split != "test", "red"))
    other_model = mlflow.pyfunc.load_model(train_model(mislabeled).model_uri)
    assert other_model.predict(list_paths(rows)).equals(model.predict(list_paths(rows)))
    with pytest.warns(UserWarning, match="for colour"):
        assert other_model.predict(list_paths(rows), {"target_accuracy": 0.5}).colour_review.all()


def test_target_accuracy_without_test_split_has_caveat(train_model, rows):
    result = train_model(rows[rows.split != "test"])
    assert "also chose the model" in load_model(result.model_uri).describe_target_accuracy(0.5)[0]


def test_evaluate_excludes_images_that_set_review_thresholds(trained, model, rows, tmp_path):
    new_rows = read_rows_with_every_task_type(write_shapes(tmp_path / "new", 12, seed=1)).assign(split="test")
    new_rows.loc[0, "colour"] = "blue"
    pd.concat([new_rows, rows[rows.split == "test"]]).to_csv("mixed.csv", index=False)
    arguments = ["evaluate", trained.model_uri, "--data", "mixed.csv", "--target-accuracy", "0.5", "--json"]
    result = json.loads(CliRunner().invoke(cli, arguments).stdout)
    served = model.predict(list_paths(new_rows), {"target_accuracy": 0.5})
    is_accepted = ~served.colour_review
    expected = {
        "images": 12,
        "answered": is_accepted.mean(),
        "accuracy": (served.colour == new_rows.colour)[is_accepted].mean(),
    }
    assert result["unreviewed"]["colour"] == pytest.approx(expected)
    assert list(result["unreviewed"]) == list(TASKS)
    assert "without 18 images" in result["notes"][-1]
    assert (
        f"colour: {is_accepted.mean():.1%} need no review" in CliRunner().invoke(cli, arguments[:-1]).stdout
    )


def test_report_has_lower_bound_of_accuracy(trained):
    assert trained.test["colour"].accuracy == 1
    page = mlflow.artifacts.load_text(f"runs:/{trained.run_id}/report.html")
    assert f"<td>any</td><td>100.0%</td><td>100.0%</td><td>{(0.1 / 7) ** (1 / 18):.1%}</td>" in page


def test_signature_lists_default_output_columns(model, rows):
    outputs = model.metadata.get_output_schema()
    assert outputs.input_names() == list(model.predict(list_paths(rows)[0]))
    types = {
        name: str(dtype) for name, dtype in zip(outputs.input_names(), outputs.input_types(), strict=True)
    }
    assert [types[name] for name in (*TASKS, "unfamiliar")] == [
        "DataType.string",
        "Array(string)",
        "DataType.double",
        "DataType.boolean",
    ]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # from MLflow's evaluators
@pytest.mark.parametrize(
    ("task", "model_type", "mlflow_metric", "mtl_metric"),
    [
        ("colour", "classifier", "accuracy_score", "accuracy"),
        ("cents", "regressor", "mean_absolute_error", "mae"),
    ],
)
def test_documented_mlflow_evaluate_call_matches_test_scores(
    trained, model, rows, project, task, model_type, mlflow_metric, mtl_metric
):
    blocks = re.findall(r"```python\n(.*?)```", (project / "docs/serving.md").read_text("utf-8"), re.DOTALL)
    (code,) = [block for block in blocks if "mlflow.models.evaluate" in block]
    rows[rows.split == "test"].to_csv("test.csv", index=False)
    code = code.replace("species", task).replace("classifier", model_type)
    exec(code, namespace := {"mlflow": mlflow, "model": model, "Path": Path})
    assert namespace["result"].metrics[mlflow_metric] == pytest.approx(
        getattr(trained.test[task], mtl_metric), rel=1e-3
    )
