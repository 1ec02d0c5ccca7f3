"""The ensemble that ends a study, its refit, and cross-validation."""

import io
import json
from pathlib import Path

import mlflow
import numpy as np
import onnx
import pandas as pd
import pytest
from safetensors.numpy import load_file

import mtl_core
from mtl_core import MtlError
from mtl_core.ensemble import builder
from tests.conftest import compute_mean_accuracy, compute_served_accuracies, get_accuracies

INDEX_ENTRY_BYTES = 20  # for each image in a feature cache's index


def get_row_counts(trainer_calls):
    return [call.row_count for call in trainer_calls]


def count_cached_images(cache_directory, tail_start):
    index_paths = cache_directory.rglob(f"patches_{tail_start}.*.index")
    return sum(path.stat().st_size for path in index_paths) // INDEX_ENTRY_BYTES


@pytest.fixture(scope="module")
def study(module_client, shapes, tiny):
    return mtl_core.tune(shapes, trials=4, epochs=4, batch_size=18, lr=2e-3, **tiny)


@pytest.fixture(scope="module")
def trials(module_client, study, list_children):
    """The study's trial runs by number, as the study left them."""
    return list_children(module_client, study.run_id)


def test_each_tail_start_has_complete_trial(trials):
    actual = [(run.data.params["tail_start"], run.data.tags["state"]) for run in trials[:3]]
    assert actual == [("4", "complete"), ("2", "complete"), ("3", "complete")]


def test_members_are_tagged_and_listed_by_rank(study, trials):
    ranked = sorted(trials, key=lambda run: run.data.metrics["place"])
    tagged_ids = [run.info.run_id for run in ranked if "blend" in run.data.tags.get("role", "")]
    assert tagged_ids == [member.run_id for member in study.blend.members]


def test_version_links_to_child_run_that_lists_members(module_client, study, list_children):
    (run,) = list_children(module_client, study.run_id, "blend")
    assert module_client.get_model_version("shapes", "1").run_id == run.info.run_id == study.blend.run_id
    assert json.loads(run.data.tags["mtl.members"]) == [member.run_id for member in study.blend.members]
    assert run.info.status == "FINISHED"
    assert len(study.blend.members) > 1


def test_trials_have_low_rank_tails_and_refit_has_whole_matrices(study, trials):
    def read_keys(run_id, name):
        return load_file(mlflow.artifacts.download_artifacts(f"runs:/{run_id}/{name}")).keys()

    assert "tail.up" in read_keys(trials[0].info.run_id, "checkpoint.safetensors")
    assert "tail.blocks.0.query" in read_keys(study.blend.run_id, "tails/0.safetensors")


def test_served_ensemble_reproduces_test_scores(study, shapes):
    assert compute_served_accuracies(study.model_uri, shapes, "test") == get_accuracies(study.test)


def test_evaluate_counts_refit_rows_as_training_rows(study, shapes):
    result = mtl_core.evaluate(study.model_uri, shapes, split="val")
    assert (result.trained_on, result.split) == (18, "train")
    assert {key.partition("_")[0] for key in mlflow.get_run(result.run_id).data.metrics} == {"train"}
    assert result.scores["shape"].log_loss != pytest.approx(study.val["shape"].log_loss, abs=1e-3)


def test_stage_gains_are_relative_to_trial_zero(study):
    first, *_, last = study.stages
    assert first.score == pytest.approx(compute_mean_accuracy(study.equal_weights.test))
    assert last.score == pytest.approx(compute_mean_accuracy(study.test))
    assert last.gain == study.gain
    assert all(stage.gain.value == pytest.approx(stage.score - first.score) for stage in study.stages[1:])


def test_study_logs_chart_files_and_lists_every_searched_setting(study):
    files = mlflow.artifacts.list_artifacts(run_id=study.run_id, artifact_path="charts")
    assert {"charts/score-and-the-best-so-far.svg", "charts/loss-of-all-tasks.csv"} <= {
        file.path for file in files
    }
    assert {setting.setting for setting in study.effects} == study.best.params.keys()


def test_step_gains_sum_to_total_gain(study):
    steps = [stage.step_gain.value for stage in study.stages if stage.step_gain]
    assert (len(steps), sum(steps)) == (2 + (study.best.number != 0), pytest.approx(study.gain.value))


def test_summary_and_report_list_every_stage_that_changed_the_model(study):
    names = ["trial 0", f"best trial ({study.best.number})", "ensemble", "refit on train + validation"]
    assert [stage.name for stage in study.stages] == names
    for text in repr(study), mlflow.artifacts.load_text(f"runs:/{study.run_id}/report.html"):
        assert [name in text for name in names] == [True, study.best.number != 0, True, True]


def test_register_reuses_refitted_tails(study, trainer_calls):
    result = mtl_core.register(study.run_id, name="copy")
    assert (result.val, result.test, trainer_calls) == (study.val, study.test, [])


def test_extended_study_compares_new_ensemble_on_test_split(module_client, study, trials, list_children):
    mlflow.delete_run(next(run.info.run_id for run in trials[1:3] if run.info.run_id != study.best.run_id))
    extended = mtl_core.tune(resume=study.run_id, trials=5, promote=True)
    assert (len(list_children(module_client, study.run_id, "blend")), extended.version) == (2, 2)
    assert extended.promotion.images == 18
    assert extended.promotion.champion_score == pytest.approx(compute_mean_accuracy(study.test))


def test_low_rank_ensemble_is_refitted_on_training_rows_without_test_split(
    client, writable_shapes, tiny, trainer_calls
):
    pd.read_csv(writable_shapes).query("split != 'test'").to_csv(writable_shapes, index=False)
    result = mtl_core.tune(writable_shapes, trials=2, epochs=2, batch_size=27, **tiny)
    assert (get_row_counts(trainer_calls), result.blend.trained_again_on) == ([54] * 6, ["train"])
    assert compute_served_accuracies(result.model_uri, writable_shapes, "val") == get_accuracies(result.val)
    assert "train + validation" not in str(result)


def test_neck_ensemble_is_not_refitted_without_test_split(client, writable_shapes, tiny, trainer_calls):
    pd.read_csv(writable_shapes).query("split != 'test'").to_csv(writable_shapes, index=False)
    result = mtl_core.tune(
        writable_shapes, trials=3, epochs=3, depth="neck", prune=False, register=False, **tiny
    )
    assert (get_row_counts(trainer_calls), result.blend.trained_again_on, result.stages) == ([54] * 3, [], [])
    assert (result.version, result.alias, list(client.search_registered_models())) == (None, None, [])
    assert compute_served_accuracies(result.model_uri, writable_shapes, "val") == get_accuracies(result.val)


def test_sampled_study_caches_all_rows_only_at_tail_start_of_member(
    client, shapes, tiny, trainer_calls, tmp_path, monkeypatch
):
    monkeypatch.setenv("MTL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(builder, "select_ensemble_weights", lambda *_: np.array([[1.0] * 3, [0.0] * 3]))
    search = {"tail_start": [1, 3], "lr": [3e-3]}

    result = mtl_core.tune(shapes, trials=2, epochs=3, sample=20, blocks=1, search=search, **tiny)

    assert get_row_counts(trainer_calls) == [20, 20, 54, 54, 54, 54]
    (member,) = result.blend.members
    (unused_start,) = set(search["tail_start"]) - {member.tail_start}
    assert count_cached_images(tmp_path / "cache", member.tail_start) == 90
    assert count_cached_images(tmp_path / "cache", 2) == 0
    assert 20 + 18 <= count_cached_images(tmp_path / "cache", unused_start) <= 20 + 18 + 18
    assert [stage.name for stage in result.stages[-2:]] == ["ensemble", "refit on all training rows"]
    assert result.gain == result.stages[-2].gain

    directory = mlflow.artifacts.download_artifacts(result.model_uri, dst_path=str(tmp_path / "model"))
    (model,) = map(onnx.load, Path(directory).rglob("model.onnx"))
    trunk_nodes = [node for node in model.graph.node if "tail" not in node.output[0]]
    assert sum(node.op_type == "Softmax" for node in trunk_nodes) == member.tail_start  # one in each block

    mtl_core.register(result.best.run_id)
    assert get_row_counts(trainer_calls[6:]) == [54]


@pytest.mark.parametrize(("command", "options"), [(mtl_core.train, {}), (mtl_core.tune, {"trials": 2})])
def test_folds_predict_every_row_outside_test_split(
    module_client, shapes, minimal_options, trainer_calls, command, options
):
    result = command(shapes, folds=3, name=command.__name__, **minimal_options | options | {"epochs": 2})
    assert {scores.images for scores in result.val.values()} == set(get_row_counts(trainer_calls)) == {72}
    assert compute_served_accuracies(result.model_uri, shapes, "test") == get_accuracies(result.test)
    assert mtl_core.evaluate(result.model_uri, shapes, split="val").trained_on == 18
    splits = pd.read_csv(io.StringIO(mlflow.artifacts.load_text(f"runs:/{result.run_id}/splits.csv")))
    assert splits.split.value_counts().to_dict() == result.images


def test_folds_train_on_augmented_rows_without_scoring_them(
    module_client, shapes, minimal_options, tmp_path, trainer_calls
):
    table_path = mtl_core.augment(shapes, out=tmp_path / "augmented").table
    result = mtl_core.train(table_path, folds=2, **minimal_options)
    assert (result.val["shape"].images, get_row_counts(trainer_calls)) == (72, [72 + 54] * 2)
    with pytest.raises(MtlError, match=r"2 folds.*--start-from"):
        mtl_core.train(table_path, start_from=result.run_id, **minimal_options)


def test_timeout_before_first_trial_completes_folds_raises(module_client, shapes, minimal_options):
    with pytest.raises(MtlError, match=r"timeout.*2 folds.*--resume"):
        mtl_core.tune(shapes, folds=2, timeout=1e-6, **minimal_options)
