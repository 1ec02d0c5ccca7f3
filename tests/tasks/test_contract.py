"""The contract of every task type, from a table to a served model. scikit-learn is the oracle for scores."""

import json
from dataclasses import asdict
from functools import cache
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from sklearn import metrics
from sklearn.preprocessing import MultiLabelBinarizer

import mtl_core
from mtl_core import MtlError
from mtl_core.cli.main import cli
from mtl_core.tasks import TASK_TYPE_NAMES
from tests.conftest import train_until_epoch

COLUMNS = {"label": "colour", "set": "tags", "number": "cents"}
TASKS = ",".join(f"{COLUMNS[type_name]}:{type_name}" for type_name in TASK_TYPE_NAMES)
MIN_SCORES = {"label": ("accuracy", 0.8), "set": ("map", 0.85), "number": ("r2", 0.5)}


def compute_multiclass_scores(cells, predictions):
    return {
        "accuracy": metrics.accuracy_score(cells, predictions.colour),
        "balanced_accuracy": metrics.balanced_accuracy_score(cells, predictions.colour),
        "macro_f1": metrics.f1_score(cells, predictions.colour, average="macro"),
    }


def compute_multilabel_scores(cells, predictions):
    probabilities = pd.DataFrame(list(predictions.tags_probabilities))
    binarizer = MultiLabelBinarizer(classes=list(probabilities)).fit([])
    targets = binarizer.transform([[] if cell == "[]" else cell.split("|") for cell in cells])
    predicted_tags = binarizer.transform(predictions.tags)
    return {
        "map": metrics.average_precision_score(targets, probabilities),
        "f1": metrics.f1_score(targets, predicted_tags, average="micro"),
        "macro_f1": metrics.f1_score(targets, predicted_tags, average="macro"),
    }


def compute_regression_scores(cells, predictions):
    targets = cells.str.replace(",", "").astype(float).to_numpy()
    return {
        "mae": metrics.mean_absolute_error(targets, predictions.cents),
        "r2": metrics.r2_score(targets, predictions.cents),
        "median_mae": metrics.mean_absolute_error(targets, np.full_like(targets, np.median(targets))),
        "coverage": np.mean((predictions.cents_low <= targets) & (targets <= predictions.cents_high)),
    }


ORACLES = {
    "label": compute_multiclass_scores,
    "set": compute_multilabel_scores,
    "number": compute_regression_scores,
}


def read_history(run_id):
    return mlflow.artifacts.load_dict(f"runs:/{run_id}/history.json")


@pytest.fixture(scope="module")
def table(shapes, tmp_path_factory):
    """A table with one task of each type. Each has missing labels, and some tag sets are empty."""
    rows = pd.read_csv(shapes)
    cents = rows.colour.map({"red": 2_000, "green": 20_000, "blue": 90_000})
    cents *= np.random.default_rng(0).lognormal(0, 0.1, len(rows))
    rows = rows[["colour", "split"]].assign(
        path=[shapes.parent / path for path in rows.path],
        tags=rows.colour.map({"red": "hot", "green": "leaf|cool", "blue": "[]"}),
        cents=[f"{value:,.0f}" for value in cents],
    )
    for offset, column in enumerate(COLUMNS.values()):
        rows.loc[offset::11, column] = ""
    table_path = tmp_path_factory.mktemp("mixed") / "labels.csv"
    rows.to_csv(table_path, index=False)
    return table_path


@pytest.fixture(scope="module")
def held_out_rows(table):
    return pd.read_csv(table, dtype=str, keep_default_na=False).query("split == 'test'").reset_index()


@pytest.fixture(scope="module")
def options(tiny):
    return tiny | {"tasks": TASKS, "depth": "neck", "epochs": 8, "lr": 3e-3, "name": "mixed"}


@pytest.fixture(scope="module")
def trained(module_client, table, options):
    return mtl_core.train(table, **options)


@pytest.fixture(scope="module")
def tuned(module_client, table, options):
    return mtl_core.tune(table, trials=3, prune=False, importance="cents=3", **options | {"name": "tuned"})


@pytest.fixture(scope="module")
def resumed(trained, table, options):
    """A challenger of `trained` with other importances, interrupted after its third epoch and resumed."""
    run_id = train_until_epoch(3, table, promote=True, importance="cents=0,tags=3", **options)
    return mtl_core.train(resume=run_id)


@pytest.fixture(scope="module")
def predict_held_out(held_out_rows):
    """Return a model's pyfunc predictions for the test split. Each model is loaded once."""

    @cache
    def predict(model_uri):
        model = mlflow.pyfunc.load_model(model_uri)
        return model.predict(list(map(Path, held_out_rows.path)), params={"probabilities": True})

    return predict


@pytest.mark.parametrize("type_name", TASK_TYPE_NAMES)
@pytest.mark.parametrize("result_fixture", ["trained", "tuned"])
def test_reported_scores_match_served_predictions(
    request, held_out_rows, predict_held_out, result_fixture, type_name
):
    result, column = request.getfixturevalue(result_fixture), COLUMNS[type_name]
    is_labeled = held_out_rows[column] != ""
    predictions = predict_held_out(result.model_uri)
    expected = ORACLES[type_name](held_out_rows[column][is_labeled], predictions[is_labeled])

    reported = json.loads(json.dumps(asdict(result.test[column]), allow_nan=False))

    assert {metric: reported[metric] for metric in expected} == pytest.approx(expected, rel=1e-3)
    assert reported["images"] == is_labeled.sum() < len(held_out_rows)
    metric, minimum = MIN_SCORES[type_name]
    assert reported[metric] > minimum


def test_resumed_run_has_identical_losses(trained, resumed):
    expected, actual = (read_history(result.run_id) for result in (trained, resumed))
    assert [epoch["val_loss"] for epoch in actual] == [epoch["val_loss"] for epoch in expected]


def test_validation_score_is_weighted_by_importance(resumed):
    for epoch in read_history(resumed.run_id):
        expected = (epoch["val_accuracy/colour"] + 3 * epoch["val_map/tags"]) / 4
        assert epoch["val_score"] == pytest.approx(expected)


def test_promotion_gain_is_weighted_by_importance(resumed):
    gains = resumed.promotion.gains
    assert resumed.promotion.gain.value == pytest.approx(
        (gains["colour"].value + 3 * gains["tags"].value) / 4
    )


def test_compare_agrees_with_test_scores_and_promotion(trained, resumed, table):
    result = mtl_core.compare(trained.model_uri, resumed.model_uri, table)
    assert result.scores == [trained.test, resumed.test]
    expected = (result.tasks["colour"].first + 3 * result.tasks["tags"].first) / 4
    assert resumed.promotion.champion_score == pytest.approx(expected)


def test_evaluate_reproduces_test_scores(trained, table):
    scores = mtl_core.evaluate(trained.model_uri, table).scores
    for task_name, expected in trained.test.items():
        assert scores[task_name].to_metrics() == pytest.approx(expected.to_metrics(), rel=1e-3)


def test_report_has_details_and_curves_of_every_type(tuned):
    html = mlflow.artifacts.load_text(f"runs:/{tuned.run_id}/report.html")
    for text in "Confusion matrix", "<td>leaf</td>", "Answer by true value", "mAP of tags", "Skill of cents":
        assert text in html
    assert "Accuracy of all tasks" not in html


def test_predict_csv_round_trips_lists_and_numbers(trained, held_out_rows, predict_held_out):
    expected = predict_held_out(trained.model_uri)
    arguments = ["predict", trained.model_uri, *held_out_rows.path, "missing.png", "--out", "answers.csv"]
    CliRunner().invoke(cli, arguments)

    written = pd.read_csv("answers.csv")
    assert list(map(json.loads, written.tags[:-1])) == list(expected.tags)
    assert [] in list(expected.tags)
    assert list(written.cents_high[:-1]) == pytest.approx(list(expected.cents_high))
    assert written.iloc[-1][["tags", "cents"]].isna().all()


def test_train_rejects_type_change_under_one_model_name(trained, table, options):
    with pytest.raises(MtlError, match=r"(?s)tags.*\bset\b"):
        mtl_core.train(table, **options | {"tasks": TASKS.replace("tags:set", "tags:label")})


@pytest.mark.parametrize(
    ("overrides", "pattern"),
    [
        ({"importance": "cent=2"}, r"(?s)\bcent\b.*\bcents\b"),
        ({"importance": "colour=0,tags=0,cents=0"}, "importance"),
        ({"hierarchy": "tags:colour"}, r"(?s)tags.*colour"),
    ],
)
def test_train_rejects_setting_that_fits_no_task(module_client, table, options, overrides, pattern):
    with pytest.raises(MtlError, match=pattern):
        mtl_core.train(table, **options | overrides)


def test_fine_tuning_learns_every_type_without_augmentation(module_client, table, options):
    overrides = {"depth": "partial", "weighting": "uncertainty", "lr": 1e-3, "balance": True}
    result = mtl_core.train(table, register=False, **options | overrides)
    assert module_client.get_run(result.run_id).data.params["augmentation"] == "none"
    for type_name, (metric, minimum) in MIN_SCORES.items():
        assert getattr(result.val[COLUMNS[type_name]], metric) > minimum


def test_check_counts_tags_and_ranges(module_client, table, tiny):
    label_counts = mtl_core.check(table, tasks=TASKS, depth="neck", **tiny).labels
    assert set(label_counts["tags"]) == {"hot", "leaf", "cool"}
    assert (len(label_counts["cents"]), sum(label_counts["cents"].values())) == (5, 82)
