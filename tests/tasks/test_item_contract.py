"""The contract of every task type with items and inputs, from a table to a served model."""

import base64
import json
import re
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import mlflow
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from mlflow.exceptions import MlflowException
from mlflow.pyfunc import scoring_server
from PIL import Image

import mtl_core
from mtl_core import MtlError
from mtl_core.tasks import TASK_TYPE_NAMES
from tests.conftest import train_until_epoch
from tests.tasks.test_contract import COLUMNS, ORACLES, TASKS

pytestmark = pytest.mark.slow

ITEM_COUNT = 240
REQUEST_COLUMNS = ["image", "house", "area", "zone"]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Houses of one to three images. Three tasks follow their mean redness and the area; `room` varies."""
    rng, directory, rows = np.random.default_rng(0), tmp_path_factory.mktemp("houses"), []
    for house in range(ITEM_COUNT):
        levels, area = rng.uniform(-1, 1, 1 + house % 3), rng.uniform(-1, 1)
        value = float(levels.mean() + 0.8 * area + rng.normal(0, 0.05))
        for index, level in enumerate(levels):
            room = rng.choice(["hall", "bath"])
            color = 128 + 80 * level, 128, 60 if room == "hall" else 190
            pixels = np.clip(color + rng.normal(0, 20, (48, 48, 3)), 0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(directory / f"{house}-{index}.png")
            rows.append(
                {
                    "path": f"{house}-{index}.png",
                    "house": f"h{house}",
                    "area": "" if house % 40 == 7 else round(100 + 50 * area),
                    "zone": f"z{house // 5 % 50}" if house % 5 < 4 else f"z{house}",
                    "room": room,
                    "redness": levels.mean(),
                    "colour": "high" if value > 0 else "low",
                    "tags": "|".join(["warm"] * (value > -0.3) + ["hot"] * (value > 0.3)) or "[]",
                    "cents": round(1e5 * np.exp(value)),
                    "split": ("train", "train", "train", "val", "test")[house % 5],
                }
            )
    pd.DataFrame(rows).sample(frac=1, random_state=0).to_csv(directory / "labels.csv", index=False)
    return directory / "labels.csv"


@pytest.fixture(scope="module")
def test_rows(table):
    rows = pd.read_csv(table, dtype={"cents": str}).query("split == 'test'")
    return rows.assign(image=[table.parent / path for path in rows.path])


@pytest.fixture(scope="module")
def options(tiny):
    columns = {"tasks": f"{TASKS},room", "item": "house", "inputs": "area,zone"}
    return tiny | columns | {"depth": "neck", "epochs": 3, "lr": 3e-3, "name": "houses"}


@pytest.fixture(scope="module")
def tuned(module_client, table, options):
    return mtl_core.tune(table, trials=2, prune=False, **options)


@pytest.fixture(scope="module")
def model(tuned):
    return mlflow.pyfunc.load_model(tuned.model_uri)


@pytest.fixture(scope="module")
def served(model, test_rows):
    return model.predict(test_rows[REQUEST_COLUMNS], params={"probabilities": True})


def assert_same_predictions(actual, expected):
    assert list(actual.colour) == list(expected.colour)
    assert list(actual.room) == list(expected.room)
    assert list(actual.cents) == pytest.approx(list(expected.cents), rel=1e-4)


@pytest.mark.parametrize("type_name", TASK_TYPE_NAMES)
def test_reported_scores_match_served_predictions_of_items(tuned, test_rows, served, type_name):
    column, is_first = COLUMNS[type_name], ~test_rows.house.duplicated()
    expected, reported = (
        ORACLES[type_name](test_rows[column][is_first], served[is_first]),
        asdict(tuned.test[column]),
    )
    assert {metric: reported[metric] for metric in expected} == pytest.approx(expected, rel=1e-3)
    assert reported["images"] == test_rows.house.nunique()
    assert (served[column].astype(str).groupby(test_rows.house).nunique() == 1).all()


def test_varying_task_stays_per_image(tuned, test_rows, served):
    assert tuned.test["room"].images == len(test_rows)
    assert tuned.test["room"].accuracy == (served.room == test_rows.room).mean() > 0.9


def test_summary_and_report_show_a_gain_over_each_source(tuned):
    assert tuned.sources["both"].scores == tuned.test
    assert min(tuned.sources[name].gains["cents"].interval[0] for name in ("table", "images")) > 0
    for text in str(tuned), mlflow.artifacts.load_text(f"runs:/{tuned.run_id}/report.html"):
        assert "cents: table alone" in text


def test_model_holds_no_item_identifier_or_category_of_one_item(tuned):
    directory = Path(mlflow.artifacts.download_artifacts(tuned.model_uri))
    text = (directory / "artifacts" / "bundle" / "model.json").read_text()
    assert '"z47"' in text
    assert not re.search(r'"h\d+"|"z\d{3}"', text)


def test_list_of_images_in_a_cell_is_one_row(model, test_rows, served):
    houses = test_rows.groupby("house", as_index=False).agg({"image": list, "area": "first", "zone": "first"})
    expected = served.cents.groupby(test_rows.house).first()
    assert list(model.predict(houses).cents) == pytest.approx(list(expected), rel=1e-5)


@pytest.mark.parametrize("column", REQUEST_COLUMNS)
def test_missing_column_is_named_by_pyfunc(model, test_rows, column):
    with pytest.raises(MlflowException, match=f"(named|no column) '{column}'"):
        model.predict(test_rows[REQUEST_COLUMNS].drop(columns=column))


def test_rest_matches_pyfunc(model, test_rows, served):
    rows = test_rows[REQUEST_COLUMNS].assign(
        image=[base64.b64encode(path.read_bytes()).decode() for path in test_rows.image]
    )
    records = json.loads(rows.to_json(orient="records"))
    for body in (
        {"dataframe_records": records},
        {"dataframe_split": json.loads(rows.to_json(orient="split", index=False))},
        {"instances": records},
        {"inputs": {name: [record[name] for record in records] for name in rows}},
    ):
        response = scoring_server.invocations(json.dumps(body), "application/json", model, None)
        assert_same_predictions(pd.DataFrame(json.loads(response.response)["predictions"]), served)


def test_predict_reads_a_table_and_skips_an_unreadable_image(tuned, test_rows, served):
    rows = test_rows[REQUEST_COLUMNS].astype({"image": str})
    pd.concat([rows, rows[:1].assign(image="missing.png")]).to_csv("new.csv", index=False)
    predictions = mtl_core.predict(tuned.model_uri, "new.csv")
    assert_same_predictions(predictions[:-1], served)
    assert list(predictions.house[:-1]) == list(rows.house)
    assert predictions.error.iloc[-1]
    with pytest.raises(MtlError, match="house, area, zone"):
        mtl_core.predict(tuned.model_uri, rows.image.iloc[0])


def test_explain_shows_the_prediction_of_the_item(tuned, test_rows, served):
    is_explained = test_rows.house == "h4"
    test_rows[is_explained][REQUEST_COLUMNS].to_csv("one.csv", index=False)
    result = mtl_core.explain(tuned.model_uri, "one.csv", neighbours=0)
    actual = [float(image.tasks["cents"].answer.replace(",", "")) for image in result.images]
    assert actual == pytest.approx(list(served.cents[is_explained]), rel=1e-2)


def test_evaluate_reproduces_test_scores(tuned, table):
    scores = mtl_core.evaluate(tuned.model_uri, table, target_accuracy=0.8).scores
    for task_name, expected in tuned.test.items():
        assert scores[task_name].to_metrics() == pytest.approx(expected.to_metrics(), rel=1e-3)


def test_export_matches_pyfunc(tuned, test_rows, served):
    directory = mtl_core.export(tuned.model_uri, out="exported").folder
    zones = json.loads((directory / "labels.json").read_text())["table"]["columns"][1]["categories"]
    feed = {
        "image": np.stack([np.asarray(Image.open(path)) for path in test_rows.image]),
        "item": pd.factorize(test_rows.house)[0],
        "table": np.column_stack([test_rows.area, pd.Index(zones).get_indexer(test_rows.zone)]),
    }
    (cents,) = onnxruntime.InferenceSession(directory / "model.onnx").run(["cents"], feed)
    assert list(cents[:, 0]) == pytest.approx(list(served.cents), rel=1e-3)

    script = re.search(r"(?s)```python\n(.*?)```", (directory / "README.md").read_text())[1]
    (directory / "predict.py").write_text(script)
    rows = test_rows[test_rows.house == "h4"]
    command = [
        sys.executable,
        directory / "predict.py",
        rows[["area", "zone"]].iloc[0].to_json(),
        *rows.image,
    ]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    actual = [json.loads(line)["answers"]["cents"] for line in lines]
    assert actual == pytest.approx(list(served.cents[rows.index]), rel=1e-3)


def test_resumed_challenger_without_an_input_is_compared_by_item(tuned, table, options):
    edited_table = Path(shutil.copy(table, table.with_name("edited.csv")))
    run_id = train_until_epoch(2, edited_table, promote=True, **options | {"inputs": "zone"})
    edited_table.write_text(table.read_text().replace(",z3,", ",z4,"))
    with pytest.raises(MtlError, match=r"inputs \['z3'\].*\['z4'\]"):
        mtl_core.train(resume=run_id)
    shutil.copy(table, edited_table)

    resumed = mtl_core.train(resume=run_id)
    comparison = mtl_core.compare(tuned.model_uri, resumed.model_uri, table)

    assert not resumed.promotion.promoted
    assert resumed.promotion.gains["cents"].value == pytest.approx(
        comparison.tasks["cents"].gain.value, abs=1e-4
    )
    assert comparison.tasks["cents"].gain.interval[1] < 0
    for scores, result in zip(comparison.scores, (tuned, resumed), strict=True):
        assert scores["cents"].to_metrics() == pytest.approx(result.test["cents"].to_metrics(), rel=1e-3)


def test_input_that_determines_a_task_is_refused(module_client, table, options):
    with pytest.raises(MtlError, match=r"(?s)'cents'.*colour.*--inputs area:number$"):
        mtl_core.train(table, **options | {"tasks": "colour", "inputs": "area,cents"})


def test_table_with_image_columns_is_served_by_row(module_client, table, options):
    rows = pd.read_csv(table).sort_values("path")
    rows["view"] = rows.groupby("house").cumcount().map({0: "front", 1: "back", 2: "side"})
    wide = rows.pivot(index=["house", "redness", "split"], columns="view", values="path").reset_index()
    wide.drop(columns="house").to_csv(table.with_name("wide.csv"), index=False)
    overrides = {"tasks": "redness:number", "item": None, "inputs": (), "folds": 2, "register": False}

    result = mtl_core.train(table.with_name("wide.csv"), **options | overrides)

    test_items = wide.query("split == 'test'")
    model = mlflow.pyfunc.load_model(result.model_uri, model_config={"image_root": str(table.parent)})
    errors = model.predict(test_items).redness - test_items.redness
    assert result.test["redness"].mae == pytest.approx(errors.abs().mean(), rel=1e-3)
    assert result.sources["one_image"].gains["redness"].interval[0] > 0
    assert mtl_core.evaluate(result.model_uri, table.with_name("wide.csv")).scores[
        "redness"
    ].mae == pytest.approx(errors.abs().mean(), rel=1e-3)
    assert len(mtl_core.predict(result.model_uri, table.with_name("wide.csv")).redness.unique()) == len(wide)
