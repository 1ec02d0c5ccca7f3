"""Run names, tags, nesting, slices, model cards and out-of-fold predictions, through whole commands."""

import json
import shutil
from pathlib import Path

import mlflow
import pandas as pd
import pytest
from click.testing import CliRunner

import mtl_core
from mtl_core import MtlError
from mtl_core.cli.main import cli
from tests.conftest import SHAPES_TASKS, get_accuracies

pytestmark = pytest.mark.slow

SITES = ["<b>north</b>", "=south", ""]


@pytest.fixture(scope="module")
def table_path(shapes, tmp_path_factory):
    path = shutil.copytree(shapes.parent, tmp_path_factory.mktemp("sites") / "sites") / shapes.name
    table = pd.read_csv(path)
    table.assign(site=[SITES[index // 2 % 3] for index in table.index]).to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def parent_id(module_client):
    return module_client.create_run(module_client.create_experiment("pipeline")).info.run_id


@pytest.fixture(scope="module")
def trained(parent_id, table_path, minimal_options):
    with mlflow.start_run(parent_id) as parent:
        result = mtl_core.train(
            table_path, slice_by="site", run_name="first", tag={"owner": "ana"}, **minimal_options
        )
        assert mlflow.active_run() is parent
        assert mlflow.get_run(parent_id).info.status == "RUNNING"
    return result


def test_run_nests_under_active_run_and_leaves_it_empty(module_client, parent_id, trained):
    parent, run = module_client.get_run(parent_id), module_client.get_run(trained.run_id)
    assert (run.data.tags["mlflow.parentRunId"], run.data.tags["owner"]) == (parent_id, "ana")
    assert (run.info.experiment_id, run.info.run_name) == (parent.info.experiment_id, "first")
    assert (parent.data.params, parent.data.metrics, module_client.list_artifacts(parent_id)) == ({}, {}, [])


def test_nested_run_is_resumed_with_new_labels_and_slices(module_client, trained):
    resumed = mtl_core.train(resume=trained.run_id, run_name="second", tag="stage=2", slice_by="colour")
    run = module_client.get_run(trained.run_id)
    assert (run.info.run_name, run.data.tags["owner"], run.data.tags["stage"]) == ("second", "ana", "2")
    assert (resumed.version, resumed.test) == (trained.version, trained.test)
    assert list(resumed.slices.scores) == ["blue", "green", "red"]


def test_slice_scores_equal_accuracy_of_their_rows(module_client, table_path, trained):
    assert list(trained.test) == SHAPES_TASKS
    table = pd.read_csv(table_path).fillna("(missing)")
    table["path"] = [str(table_path.parent / path) for path in table.path]
    expected = trained.answers.merge(table[["path", "site"]]).groupby("site").shape_correct.mean().to_dict()
    assert len(expected) == 3
    assert {site: scores["shape"].accuracy for site, scores in trained.slices.scores.items()} == expected
    metrics = module_client.get_run(trained.run_id).data.metrics
    logged = [value for key, value in metrics.items() if key.startswith("test_slice_accuracy/shape._")]
    assert sorted(logged) == pytest.approx(sorted(expected.values()))
    assert all(site in repr(trained) for site in expected)


def test_evaluate_has_slices_of_training_run_and_repeated_tags(module_client, table_path, trained):
    arguments = ["--data", str(table_path), "--slice-by", "site", "--tag", "a=1", "--tag", "b=2,c=3"]
    output = CliRunner().invoke(cli, ["evaluate", trained.model_uri, *arguments, "--run-name", "x", "--json"])
    result = json.loads(output.stdout)
    for site, scores in trained.slices.scores.items():
        actual = {task: values["accuracy"] for task, values in result["slices"]["scores"][site].items()}
        assert actual == get_accuracies(scores)
    run = module_client.get_run(result["run_id"])
    assert [run.info.run_name, *(run.data.tags[key] for key in "abc")] == ["x", "1", "2", "3"]
    report = Path(result["links"]["report_file"]).read_text(encoding="utf-8")
    assert "&lt;b&gt;north" in report
    assert "<b>north" not in report


def test_model_has_card_without_slice_values_or_paths(module_client, table_path, trained):
    directory = Path(mlflow.artifacts.download_artifacts(trained.model_uri))
    card = next(directory.rglob("model_card.md")).read_text(encoding="utf-8")
    assert module_client.get_model_version(trained.name, "1").description == card
    assert "3 slices by site" in card
    assert trained.run_id[:6] in card[:32]  # as much as the registry's list shows
    content = b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())
    assert not any(text.encode() in content for text in ("north", "=south", str(table_path.parent)))


def test_slice_column_without_test_values_raises_before_run_is_created(
    client, writable_shapes, minimal_options
):
    table = pd.read_csv(writable_shapes)
    table.assign(site=table["shape"].where(table.split == "train")).to_csv(writable_shapes, index=False)
    for column, pattern in ("site", "18 test images"), ("sight", "'sight'.*site"):
        with pytest.raises(MtlError, match=pattern):
            mtl_core.train(writable_shapes, slice_by=column, **minimal_options)
    assert not mlflow.search_runs(search_all_experiments=True, output_format="list")


@pytest.fixture(scope="module")
def study(parent_id, trained, table_path, minimal_options):
    with mlflow.start_run(parent_id):
        return mtl_core.tune(table_path, trials=2, folds=2, slice_by="site", **minimal_options)


def test_nested_study_lists_its_model_once(module_client, study, trained):
    mtl_core.tune(resume=study.run_id)
    version = module_client.get_model_version(study.name, str(study.version))
    outputs = module_client.get_run(study.run_id).outputs.model_outputs
    assert [f"models:/{output.model_id}" for output in outputs] == [version.source]
    assert study.slices.scores.keys() == trained.slices.scores.keys()


def test_out_of_fold_table_joins_to_every_row(table_path, study):
    stored = pd.read_csv(mlflow.artifacts.download_artifacts(f"runs:/{study.run_id}/out_of_fold.csv"))
    table = pd.read_csv(table_path)
    table["path"] = [str(table_path.parent / path) for path in table.path]
    joined = table.merge(stored, on="path", suffixes=("_source", ""), validate="1:1")
    assert len(joined) == len(table) == len(study.out_of_fold)
    assert list(joined.colour_true) == list(joined.colour_source)
    assert list(joined.fold.isna()) == list(joined.split_source == "test")
    assert joined.fold.value_counts().to_dict() == {0: 36, 1: 36}
    assert joined.dropna(subset="fold").colour_correct.mean() == pytest.approx(study.val["colour"].accuracy)
    assert sum(json.loads(joined.colour_probabilities[0]).values()) == pytest.approx(1)


def test_register_names_version_that_loses_alias_with_both_scores(module_client, trained, study):
    mtl_core.register(trained.run_id, alias="staging")
    result = mtl_core.register(study.best.run_id, alias="staging")
    (note,) = (line for line in repr(result).splitlines() if line.startswith("@staging"))
    for version in trained, result:
        score = version.test["colour"].format_cells()["accuracy"]
        assert f"version {version.version} (test/colour {score}" in note
