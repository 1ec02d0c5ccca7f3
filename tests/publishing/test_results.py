"""The Python interface of a result, for one ensemble with every task type."""

import io
import json
import pickle
import shutil
from dataclasses import asdict, replace

import mlflow
import numpy as np
import optuna
import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file, save_file

import mtl_core
from mtl_core import MtlError
from mtl_core.cli.main import cli
from mtl_core.data.spreadsheet import unescape_cell

TASKS = "colour,seen:set,cents:number"


@pytest.fixture(scope="module")
def table(shapes, tmp_path_factory):
    """A table with missing cells, and with one label that a spreadsheet would evaluate as a formula."""
    file = shutil.copytree(shapes.parent, tmp_path_factory.mktemp("mixed") / "mixed") / "labels.csv"
    rows = pd.read_csv(file)
    rows = rows[["path", "split"]].assign(
        colour=rows.colour.replace("red", "=red"),
        seen=rows.warmth + "|" + rows["shape"],
        cents=rows.colour.map({"red": 20.5, "green": 200, "blue": 900}) + rows.index,
    )
    for start, column in enumerate(["colour", "seen", "cents"]):
        rows.loc[start::7, column] = None
    rows.to_csv(file, index=False)
    return file


@pytest.fixture(scope="module")
def store(use_store, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        yield use_store(tmp_path_factory.mktemp("store"), patch)


@pytest.fixture(scope="module")
def tuned(store, table, tiny):
    return mtl_core.tune(table, tasks=TASKS, trials=6, epochs=3, lr=3e-3, batch_size=16, **tiny)


@pytest.fixture(scope="module")
def evaluated(tuned, table):
    return mtl_core.evaluate(tuned.model_uri, table, gallery=False)


@pytest.fixture(scope="module")
def served(tuned, table):
    rows = pd.read_csv(table).query("split == 'test'").reset_index()
    paths = [table.parent / path for path in rows.path]
    return (
        rows,
        paths,
        mlflow.pyfunc.load_model(tuned.model_uri).predict(paths).filter(regex="colour|seen|cents"),
    )


def read_logged_predictions(result):
    return mlflow.artifacts.load_text(f"runs:/{result.run_id}/answers.csv")


def test_result_repr_is_its_summary(tuned, evaluated):
    assert repr(tuned).startswith(f"Trial {tuned.best.number} is the best of 6 (")
    assert "\nOn 18 test images:\n" in str(tuned)
    assert repr(evaluated).startswith(f"{tuned.model_uri} on 18 images:\n")


def test_command_prints_repr_of_its_result(shapes, tmp_path):
    printed = CliRunner().invoke(cli, ["augment", "--data", str(shapes), "--out", str(tmp_path)]).stdout
    assert printed == f"{mtl_core.augment(shapes, out=tmp_path)!r}\n"


def test_python_only_fields_are_copied_but_not_in_json(tuned):
    fields = json.loads(json.dumps(asdict(tuned)))
    assert not {"answers", "study", "trial_table"} & fields.keys()
    assert sum(fields["trials"].values()) == 6
    for copy in pickle.loads(pickle.dumps(tuned)), replace(tuned):
        assert (copy, repr(copy)) == (tuned, repr(tuned))
        pd.testing.assert_frame_equal(copy.answers, tuned.answers)
        pd.testing.assert_frame_equal(copy.trial_table, tuned.trial_table)


def test_trial_table_and_study_match_logged_runs(tuned, store):
    trials, study = tuned.trial_table, tuned.study
    assert isinstance(study, optuna.Study)
    assert trials.index[0] == study.best_trial.number == tuned.best.number
    assert study.best_params == tuned.best.params
    assert trials.state.value_counts().to_dict() == {
        state: count for state, count in tuned.trials.items() if count
    }
    assert trials["weight.seen"].nunique() > 1
    for number, row in trials.iterrows():
        run = store.get_run(row.run_id).data
        assert (row.score, row["val.seen"]) == (
            run.metrics["best_val_score"],
            run.metrics["best_val_map/seen"],
        )
        assert row.epochs_run == len(store.get_metric_history(row.run_id, "val_score"))
        for key in "lr", "tail_start", "weight.colour", "weight.seen", "weight.cents":
            assert row[key] == study.trials[number].params[key] == float(run.params[key])


@pytest.mark.parametrize("source", ["tuned", "evaluated"])
def test_answers_have_served_predictions_and_targets(request, source, tuned, served):
    answers, (rows, paths, expected) = request.getfixturevalue(source).answers, served
    assert (list(answers.path), set(answers.split)) == (list(map(str, paths)), {"test"})
    pd.testing.assert_frame_equal(answers[expected.columns], expected, rtol=1e-3)
    for task in "colour", "seen", "cents":
        assert rows[task].isna().any()
        assert list(answers[f"{task}_true"].isna()) == list(rows[task].isna())
        assert list(answers[f"{task}_correct"].isna()) == list(rows[task].isna())
    assert list(answers.cents_true.dropna()) == list(rows.cents.dropna())
    assert list(answers.seen_true.dropna()) == [sorted(cell.split("|")) for cell in rows.seen.dropna()]
    assert answers.colour_correct.mean() == pytest.approx(tuned.test["colour"].accuracy)
    assert answers.cents_correct.mean() == pytest.approx(tuned.test["cents"].coverage)
    labeled = answers.dropna(subset="seen_true")
    assert list(labeled.seen_correct) == list(labeled.seen == labeled.seen_true)


def test_logged_predictions_escape_spreadsheet_formulas(tuned):
    written = pd.read_csv(io.StringIO(read_logged_predictions(tuned)), dtype=str, keep_default_na=False)
    assert list(written) == list(tuned.answers)
    assert set(written.colour_true) == {"'=red", "green", "blue", ""}
    assert set(written.colour_correct) - {"True", "False"} == {""}
    assert list(map(unescape_cell, written.colour)) == list(tuned.answers.colour)
    assert list(map(json.loads, written.seen)) == list(tuned.answers.seen)


def test_file_names_are_not_logged_without_gallery(tuned, evaluated):
    assert (".png" in read_logged_predictions(tuned), ".png" in read_logged_predictions(evaluated)) == (
        True,
        False,
    )
    assert list(pd.read_csv(io.StringIO(read_logged_predictions(evaluated))).sha256) == list(
        tuned.answers.sha256
    )


def test_ensemble_network_matches_pyfunc_and_is_differentiable(tuned, served):
    _, paths, expected = served
    state, network = torch.get_rng_state(), tuned.network()
    assert torch.equal(state, torch.get_rng_state())
    assert len({member.tail_start for member in tuned.blend.members}) > 1
    pixels = network.pixels(map(str, paths)).requires_grad_()
    logits = network(pixels)
    assert {task: tensor.shape for task, tensor in logits.items()} == {
        "colour": (18, 3),
        "seen": (18, 4),
        "cents": (18, 1),
    }
    answers = network.answers(logits)
    pd.testing.assert_frame_equal(answers, expected[answers.columns], rtol=0.01)
    assert [network.labels["colour"][index] for index in logits["colour"].argmax(1)] == list(expected.colour)
    uint8_logits = network((pixels * 255).round().byte())
    torch.testing.assert_close(uint8_logits, logits, atol=1e-3, rtol=1e-3)

    logits["cents"].sum().backward()
    step = 0.002 * pixels.grad.sign()
    finite_difference = (network(pixels + step)["cents"] - network(pixels - step)["cents"]).sum().item()
    assert finite_difference == pytest.approx(2 * (step * pixels.grad).sum().item(), rel=0.1)


def test_network_loads_without_data_or_store(tuned, table, served, tiny, tmp_path, monkeypatch):
    model_directory = mlflow.artifacts.download_artifacts(tuned.model_uri, dst_path=str(tmp_path / "model"))
    pixels = torch.from_numpy(np.random.default_rng(0).integers(256, size=(2, 3, 48, 48), dtype=np.uint8))
    expected = tuned.network()(pixels)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{(tmp_path / 'none.db').as_posix()}")
    monkeypatch.setenv("MTL_CACHE_DIR", str(tmp_path / "cache"))
    renamed_directory = table.parent.rename(tmp_path / "renamed")
    try:
        network = mtl_core.load_network(model_directory, backbone_file=tiny["backbone_file"])
    finally:
        renamed_directory.rename(table.parent)
    torch.testing.assert_close(network(pixels), expected)
    with pytest.raises(MtlError, match="backbone_file="):
        mtl_core.load_network(model_directory)
    with pytest.raises(MtlError, match="set_tracking_uri"):
        tuned.network()
    assert not (tmp_path / "none.db").exists()


def test_network_rejects_other_backbone_weights_and_invalid_images(tuned, tiny, tmp_path):
    def load_with_scaled_weights(factor):
        weights, file = load_file(tiny["backbone_file"]), tmp_path / f"{factor}.safetensors"
        save_file(weights | {"pos_embed": weights["pos_embed"] * factor}, file)
        return mtl_core.load_network(tuned.model_uri, backbone_file=file)

    with pytest.raises(MtlError, match=r"digest.*backbone_file"):
        load_with_scaled_weights(1.001)
    network = load_with_scaled_weights(1 + 2e-7)  # as another processor rounds them
    with pytest.raises(MtlError, match=r"\(1, 48, 48, 3\).*\(images, 3, 48, 48\)"):
        network(torch.zeros(1, 48, 48, 3))
    with pytest.raises(MtlError, match="can't be read"):
        network.pixels("missing.png")
