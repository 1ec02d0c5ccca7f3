"""`mtl tune`: what a study logs, selects, registers and resumes."""

import csv
import json
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import mlflow
import pandas as pd
import pytest
from safetensors import safe_open

import mtl_core
from mtl_core import MtlError
from mtl_core.artifacts import dataset
from mtl_core.experiment import run_logging
from mtl_core.experiment.context import ExperimentContext
from mtl_core.experiment.plan import create_plan
from mtl_core.settings.commands import TuneSettings
from mtl_core.tuning.objective import resolve_trial_settings
from mtl_core.tuning.schedule import TrialGroup
from mtl_core.tuning.search import build_search_space
from mtl_core.tuning.study import Study
from tests.conftest import SHAPES_TASKS, compute_mean_accuracy, get_accuracies, write_shapes

TRIAL_COUNT, EPOCH_COUNT = 8, 4
STUDY_OPTIONS = {"trials": TRIAL_COUNT, "epochs": EPOCH_COUNT, "lr": 2e-3, "blend": False}


def read_artifact_text(run_id, name):
    return mlflow.artifacts.load_text(f"runs:/{run_id}/{name}")


def count_runs():
    return len(mlflow.search_runs(search_all_experiments=True, output_format="list"))


@pytest.fixture(scope="module", autouse=True)
def _run_two_trials_concurrently():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "2")
        yield


@pytest.fixture(scope="module")
def study(module_client, shapes, tiny):
    return mtl_core.tune(shapes, **STUDY_OPTIONS, **tiny)


@pytest.fixture(scope="module")
def trials(module_client, study, list_children):
    """The study's trial runs by number, as the study left them."""
    return list_children(module_client, study.run_id)


def test_complete_and_pruned_trials_log_same_keys(study, trials):
    assert [run.data.tags["trial"] for run in trials] == list(map(str, range(TRIAL_COUNT)))
    assert {run.data.tags["state"] for run in trials} == {"complete", "pruned"}
    other_trials = [run for run in trials if run.info.run_id != study.best.run_id]
    assert len({(*sorted(run.data.params), *sorted(run.data.metrics)) for run in other_trials}) == 1


def test_trial_logs_every_epoch_and_its_best(module_client, trials):
    for run in trials:
        history = module_client.get_metric_history(run.info.run_id, "val_accuracy/shape")
        assert [metric.step for metric in history] == list(range(1, len(history) + 1))
        assert (len(history) == EPOCH_COUNT) == (run.data.tags["state"] == "complete")
        best_epoch = int(run.data.metrics["best_epoch"])
        assert run.data.metrics["best_val_accuracy/shape"] == history[best_epoch - 1].value


def test_trial_logs_dataset_curves_and_checkpoint(module_client, trials, tmp_path):
    for run in trials:
        assert run.inputs.dataset_inputs[0].dataset.name == "shapes"
        directory = Path(module_client.download_artifacts(run.info.run_id, "", str(tmp_path)))
        assert (directory / "curves.png").read_bytes().startswith(b"\x89PNG")
        with safe_open(directory / "checkpoint.safetensors", "np") as checkpoint:
            assert json.loads(checkpoint.metadata()["backbone"]).startswith("test_vit")
            assert {key.split(".")[0] for key in checkpoint.keys()} == {"tail", "heads"}  # noqa: SIM118


def test_best_trial_has_highest_validation_score(study, trials):
    best = max(
        trials,
        key=lambda run: (round(run.data.metrics["best_val_score"], 7), -run.data.metrics["best_val_loss"]),
    )
    assert best.info.run_id == study.best.run_id
    for task in SHAPES_TASKS:
        assert study.val[task].accuracy == pytest.approx(best.data.metrics[f"best_val_accuracy/{task}"])
    assert study.test["colour"].accuracy > 0.8


def test_trial_zero_has_equal_loss_weights(trials):
    weights = [float(trials[0].data.params[f"weight.{task}"]) for task in SHAPES_TASKS]
    assert weights == pytest.approx([1 / 3] * 3)


def test_trials_are_ranked_by_state_then_score(study, trials):
    ranked = sorted(trials, key=lambda run: run.data.metrics["place"])
    assert [run.data.metrics["place"] for run in ranked] == list(range(1, TRIAL_COUNT + 1))
    sort_keys = [(run.data.tags["state"], -round(run.data.metrics["best_val_score"], 7)) for run in ranked]
    assert sort_keys == sorted(sort_keys)
    assert ranked[0].info.run_id == study.best.run_id
    assert [run.data.tags.get("role") for run in ranked] == ["winner"] + [None] * (TRIAL_COUNT - 1)


def test_trial_names_hold_rank_state_and_score(trials):
    for number, run in enumerate(trials):
        state = "pruned, " if run.data.tags["state"] == "pruned" else ""
        rank, score = run.data.metrics["place"], run.data.metrics["best_val_score"]
        assert run.info.run_name == f"trial {number:02}: #{rank:.0f}, {state}{score:.1%}"


def test_pyfunc_and_predict_reproduce_test_scores(study, shapes):
    rows = pd.read_csv(shapes).query("split == 'test'")
    paths = [shapes.parent / path for path in rows.path]
    served = mlflow.pyfunc.load_model("models:/shapes@champion").predict(paths)
    pd.testing.assert_frame_equal(mtl_core.predict(study.model_uri, paths)[served.columns], served)
    for task in SHAPES_TASKS:
        assert (served[task].to_numpy() == rows[task].to_numpy()).mean() == study.test[task].accuracy
    assert study.hierarchy
    assert ((served.warmth == "warm") == (served.colour == "red")).all()


def test_evaluate_reproduces_test_scores(study, shapes):
    scores = mtl_core.evaluate(study.model_uri, shapes).scores
    assert get_accuracies(scores) == get_accuracies(study.test)
    for task in SHAPES_TASKS:
        assert scores[task].log_loss == pytest.approx(study.test[task].log_loss, abs=1e-3)


def test_evaluate_excludes_training_and_validation_images(study, writable_shapes):
    pd.read_csv(writable_shapes).drop(columns="split").to_csv(writable_shapes, index=False)
    result = mtl_core.evaluate(study.model_uri, writable_shapes)
    assert (result.images, result.trained_on) == (18, 54)
    assert result.scores["shape"].accuracy == study.test["shape"].accuracy


def test_evaluate_notes_that_validation_images_selected_model(study, shapes):
    result = mtl_core.evaluate(study.model_uri, shapes, split="val")
    assert result.scores["shape"].accuracy == study.val["shape"].accuracy
    assert "chose the model" in result.notes[-1]


def test_study_run_holds_splits_and_report(study):
    rows = list(csv.DictReader(read_artifact_text(study.run_id, "splits.csv").splitlines()))
    assert {split: sum(row["split"] == split for row in rows) for split in study.images} == study.images
    html = read_artifact_text(study.run_id, "report.html")
    assert all(text in html for text in ("<svg", study.run_id, study.model_uri))


def test_result_is_json_serializable(study):
    assert json.loads(json.dumps(asdict(study), allow_nan=False))["model_uri"] == "models:/shapes/1"


def test_study_run_shows_test_score_and_best_trial(study):
    run, score = mlflow.get_run(study.run_id), compute_mean_accuracy(study.test)
    assert (run.info.status, run.info.run_name) == ("FINISHED", f"v1: {score:.1%} (tune shapes)")
    assert run.data.tags["mlflow.note.content"].startswith(f"**Mean test score {score:.1%}.**")
    assert f"Trial {study.best.number} is the best" in run.data.tags["mlflow.note.content"]
    assert {key: run.data.metrics[f"best_{key}"] for key in study.best.params} == study.best.params
    assert not study.best.params.keys() & run.data.params.keys()


def test_source_run_of_version_has_test_scores_and_study_link(module_client, study):
    source = mlflow.get_run(module_client.get_model_version("shapes", "1").run_id).data
    assert source.metrics["test_accuracy/shape"] == study.test["shape"].accuracy
    assert f"[Study](#{study.links.run.partition('#')[2]})" in source.tags["mlflow.note.content"]


def test_model_contains_no_local_path(study, project, shapes):
    directory = Path(mlflow.artifacts.download_artifacts(study.model_uri))
    content = b"".join(
        path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.suffix != ".pyc"
    )
    assert all(str(path).encode() not in content for path in (project, shapes.parent, "site-packages"))


def test_settings_file_reproduces_trial(study, tmp_path):
    config = mlflow.artifacts.download_artifacts(
        f"runs:/{study.best.run_id}/settings.yaml", dst_path=str(tmp_path)
    )
    result = mtl_core.train(config=config, name="reproduced")
    assert (result.val, result.test) == (study.val, study.test)


def test_sequential_trials_equal_concurrent_trials(module_client, trials, list_children, shapes, tiny):
    sequential = mtl_core.tune(shapes, workers=1, name="sequential", **STUDY_OPTIONS, **tiny)
    actual = [run.data.metrics for run in list_children(module_client, sequential.run_id)]
    assert actual == [run.data.metrics for run in trials]


def test_register_accepts_pruned_trial(module_client, trials):
    pruned = next(run for run in trials if run.data.tags["state"] == "pruned")
    result = mtl_core.register(pruned.info.run_id, alias="challenger")
    assert (result.model_uri, result.alias) == ("models:/shapes/2", "challenger")
    epoch_count = len(module_client.get_metric_history(pruned.info.run_id, "val_score"))
    assert epoch_count in (1, 2)
    assert any(f"pruned after {epoch_count} of its {EPOCH_COUNT} " in caveat for caveat in result.caveats)
    assert result.val["shape"].accuracy == pytest.approx(pruned.data.metrics["best_val_accuracy/shape"])
    assert module_client.get_model_version("shapes", "2").run_id == pruned.info.run_id


def test_register_reuses_existing_version(study):
    assert mtl_core.register(study.run_id, alias="staging").model_uri == "models:/shapes/1"


def test_register_reads_stored_splits_and_hierarchy(study, monkeypatch):
    for name in ("load_inventory", "split_inventory", "fit_hierarchy"):
        monkeypatch.setattr(dataset, name, lambda *_: pytest.fail("The stored data was recomputed."))
    result = mtl_core.register(study.best.run_id, name="read back")
    assert (result.images, result.hierarchy, result.test) == (study.images, study.hierarchy, study.test)


def test_other_tasks_under_model_name_raise_before_run_is_created(study, shapes, tiny):
    run_count = count_runs()
    with pytest.raises(MtlError, match=r"'shapes'.*--name"):
        mtl_core.tune(shapes, tasks="shape", **tiny)
    assert count_runs() == run_count


def test_rejected_resume_leaves_study_unchanged(study):
    settings = read_artifact_text(study.run_id, "settings.yaml")
    with pytest.raises(MtlError, match=rf"trials.*\b2\b.*\b{TRIAL_COUNT}\b"):
        mtl_core.tune(resume=study.run_id, trials=2)
    assert mlflow.get_run(study.run_id).info.status == "FINISHED"
    assert read_artifact_text(study.run_id, "settings.yaml") == settings


def test_start_from_rejects_other_architecture(study, shapes, tiny):
    with pytest.raises(MtlError, match=r"blocks: .*\b2\b.*\b1\b"):
        mtl_core.train(shapes, start_from=study.best.run_id, blocks=1, **tiny)


def test_extended_study_updates_best_trial_and_keeps_custom_run_name(
    module_client, list_children, shapes, tiny
):
    options = {"search": {"lr": [1e-9, 3e-3]}, "depth": "neck", "blend": False, "register": False}
    run_id = mtl_core.tune(shapes, trials=1, epochs=2, prune=False, **options, **tiny).run_id
    assert module_client.get_run(run_id).info.run_name.startswith(f"{run_id[:6]}: ")
    assert list_children(module_client, run_id)[0].data.params["lr"] == "0.000000001"
    module_client.update_run(run_id, name="tune shapes, renamed")

    result = mtl_core.tune(resume=run_id, trials=4)

    trials, study_run = list_children(module_client, run_id), module_client.get_run(run_id)
    assert result.best.number > 0
    assert [run.info.run_id for run in trials if run.data.tags.get("role")] == [result.best.run_id]
    assert sorted(run.data.metrics["place"] for run in trials) == [1, 2, 3, 4]
    assert study_run.info.run_name == "tune shapes, renamed"
    assert study_run.data.metrics["best_lr"] == result.best.params["lr"] == 3e-3
    expected_gain = compute_mean_accuracy(result.test) - compute_mean_accuracy(result.equal_weights.test)
    assert result.gain.value == pytest.approx(expected_gain)
    assert result.gain.value > 0.1


def test_each_searched_optimizer_gets_its_defaults(module_client, shapes, tiny, tmp_path):
    settings = TuneSettings(data=shapes, trials=6, search={"optimizer": ["adamw", "sgd"]}, **tiny)
    with closing(ExperimentContext(*create_plan(settings))) as context:
        space = build_search_space(context)
        study = Study(tmp_path / "study.journal", "optimizers", space)
        group = TrialGroup(numbers=range(6), role="coverage")
        configs = [
            resolve_trial_settings(context, space, study.ask(number, group).overrides).config
            for number in range(6)
        ]
    assert {(config.optimizer, config.weight_decay) for config in configs} == {("adamw", 0.05), ("sgd", 0.0)}
    assert all(2.5e-3 <= config.lr <= 4e-2 for config in configs if config.optimizer == "sgd")


def test_diverged_trial_does_not_fail_study(module_client, list_children, shapes, minimal_options):
    search = {"lr": [0.01, 1e30]}
    result = mtl_core.tune(
        shapes, name="diverged", trials=4, optimizer="sgd", search=search, **minimal_options
    )
    failed = [run for run in list_children(module_client, result.run_id) if run.info.status == "FAILED"]
    assert 0 < len(failed) == result.trials["failed"] < 4
    assert all("diverged" in run.data.tags["error"] and run.data.params["lr"] == "1e+30" for run in failed)


def test_study_without_complete_trial_raises_with_cause(client, shapes, minimal_options):
    with pytest.raises(MtlError, match=r"2 of 2.*diverged"):
        mtl_core.tune(shapes, trials=2, optimizer="sgd", lr=1e30, **minimal_options)
    assert set(mlflow.search_runs(search_all_experiments=True).status) == {"FAILED"}
    assert not client.search_registered_models()


def test_interrupted_study_resumes_only_unchanged_and_extends(
    client, list_children, writable_shapes, tiny, monkeypatch
):
    log_epoch = run_logging.log_epoch

    def interrupt_third_trial(run, state):
        if run.tags["trial"] == "2":
            raise KeyboardInterrupt
        log_epoch(run, state)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(run_logging, "log_epoch", interrupt_third_trial)
        mtl_core.tune(writable_shapes, trials=4, epochs=2, batch_size=54, workers=1, **tiny)
    runs = mlflow.search_runs(search_all_experiments=True).set_index("tags.mlflow.runName")
    assert runs.status.to_dict() == {
        "tune shapes": "KILLED",
        "trial 00": "FINISHED",
        "trial 01": "FINISHED",
        "trial 02": "KILLED",
    }
    run_id = runs.run_id["tune shapes"]

    with pytest.raises(MtlError, match=r"epochs: .*\b2\b.*\b3\b"):
        mtl_core.tune(resume=run_id, epochs=3)
    with pytest.raises(MtlError, match=run_id):
        mtl_core.tune(resume=runs.run_id["trial 00"])
    table_text = writable_shapes.read_text()
    writable_shapes.write_text(table_text.replace("000.png,warm,red,disc", "000.png,warm,red,bar"))
    with pytest.raises(MtlError, match=r"000\.png.*label"):
        mtl_core.tune(resume=run_id)
    writable_shapes.write_text(table_text)

    moved_directory = writable_shapes.parent.rename(writable_shapes.parent.with_name("moved"))
    assert (
        mtl_core.tune(moved_directory / writable_shapes.name, resume=run_id).model_uri == "models:/shapes/1"
    )
    trials = list_children(client, run_id)
    assert [run.info.status for run in trials] == ["FINISHED"] * 4
    assert [run.info.run_id for run in trials[:2]] == [runs.run_id["trial 00"], runs.run_id["trial 01"]]

    extended = mtl_core.tune(resume=run_id, trials=5)
    assert sum(extended.trials.values()) == len(list_children(client, run_id)) == 5


def test_timeout_registers_partial_model_without_gain(module_client, shapes, minimal_options):
    result = mtl_core.tune(shapes, name="timed out", timeout=1e-6, **minimal_options | {"epochs": 2})
    assert (result.trials["complete"], result.gain, result.alias) == (1, None, None)
    assert "the timeout stopped its training" in " ".join(result.caveats)
    assert "1 of 30 trials" in " ".join(result.caveats)
    resumed = mtl_core.tune(resume=result.run_id, trials=2)
    assert (sum(resumed.trials.values()), resumed.gain) == (2, None)


def test_sampled_search_refits_best_trial_on_all_rows(
    module_client, list_children, tmp_path, tiny, trainer_calls
):
    table_path = write_shapes(tmp_path / "sampled", 240)
    result = mtl_core.tune(table_path, trials=2, epochs=1, sample=20, blend=False, **tiny)
    (refit_run,) = list_children(module_client, result.run_id, "train")
    best_trial = list_children(module_client, result.run_id)[result.best.number]
    assert module_client.get_model_version("sampled", "1").run_id == refit_run.info.run_id
    assert refit_run.data.params["lr"] == best_trial.data.params["lr"]
    assert trainer_calls == [(20, 8), (20, 8), (144, 12)]


def test_task_names_with_special_characters_get_distinct_keys(
    client, list_children, writable_shapes, minimal_options
):
    names = {"warmth": "../a//b", "colour": "रंग (%)", "shape": "रंग [%]"}
    table = pd.read_csv(writable_shapes).rename(columns=names)
    table.loc[table.split == "val", "../a//b"] = None
    table.query("split != 'test'").to_csv(writable_shapes, index=False)

    result = mtl_core.tune(writable_shapes, trials=2, search={"image_size": [32, 48]}, **minimal_options)

    assert list(result.val) == ["रंग (%)", "रंग [%]"]
    assert (result.test, result.gain) == (None, None)
    trial = list_children(client, result.run_id)[0]
    assert sum(key.startswith("weight.") for key in trial.data.params) == 3
    assert sum(key.startswith("train_loss/") for key in trial.data.metrics) == 3


def test_unreadable_images_raise_before_run_is_created(module_client, writable_shapes, tiny):
    (writable_shapes.parent / "images/003.png").unlink()
    (writable_shapes.parent / "images/070.png").write_text("not an image")
    run_count = count_runs()
    with pytest.raises(MtlError, match=r"(?s)2 of 90 .*line 5: images/003.png.*line 72: images/070.png"):
        mtl_core.tune(writable_shapes, **tiny)
    assert count_runs() == run_count
