"""Successive versions of one registered model: stable splits, promotion, rollback and comparison."""

import io
import json
import shutil
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import mlflow
import pandas as pd
import pytest
from click.testing import CliRunner

import mtl_core
from mtl_core import MtlError
from mtl_core.cli.main import cli
from mtl_core.experiment.plan import create_plan
from mtl_core.settings.commands import TrainSettings
from tests.conftest import write_shapes

IMAGE_COUNT = 210
HTML_LABEL = "<b>green</b>"


def read_artifact(run_id, name):
    return mlflow.artifacts.load_text(f"runs:/{run_id}/{name}")


def read_split_table(result):
    return pd.read_csv(io.StringIO(read_artifact(result.run_id, "splits.csv")))


def read_splits_by_digest(result):
    return read_split_table(result).set_index("sha256").split.to_dict()


def compute_planned_splits(table, options, **overrides):
    """Return, by digest, the splits that a training run would use."""
    dataset = create_plan(TrainSettings(data=table, **options | {"promote": False} | overrides))[0].dataset
    return dict(zip((image.digest for image in dataset.images), dataset.splits.tolist(), strict=True))


def select_digests(splits_by_digest, split):
    return {digest for digest, assigned_split in splits_by_digest.items() if assigned_split == split}


def compute_mean_accuracy(result):
    return fmean(scores.accuracy for scores in result.test.values())


def get_champion_number():
    return int(mlflow.MlflowClient().get_model_version_by_alias("shop", "champion").version)


def invoke_cli(*arguments):
    result = CliRunner().invoke(cli, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture(scope="module")
def recorded_history(use_store, tmp_path_factory, tiny):
    """Four versions of the model `shop`.

    Version 1 has wrong labels. Version 2 corrects them and adds rows. Version 3 adds the label blue, and is
    rolled back. Version 4 has the data of version 2, with one label renamed.
    """
    directory = tmp_path_factory.mktemp("versions")
    table = write_shapes(directory / "shop", IMAGE_COUNT)
    all_rows = pd.read_csv(table)[["path", "colour", "shape"]].replace("green", HTML_LABEL)
    without_blue = all_rows[all_rows.colour != "blue"]
    mislabeled = without_blue[:90].assign(
        colour=lambda rows: rows.colour.where(rows.index % 12 == 0, HTML_LABEL)
    )
    options = tiny | {"depth": "neck", "epochs": 6, "lr": 5e-3, "promote": True}
    history = SimpleNamespace(table=table, options=options)

    def train_version(rows, **overrides):
        rows.to_csv(table, index=False)
        return mtl_core.train(table, **options | overrides)

    with pytest.MonkeyPatch.context() as patch:
        use_store(directory, patch)
        history.v1 = train_version(mislabeled)
        history.v2 = train_version(without_blue[5:], seed=1)
        history.v3 = train_version(all_rows, seed=2)
        history.champion_before_rollback = get_champion_number()
        table.unlink()
        history.rollback_output = invoke_cli("promote", history.v2.model_uri)
        history.champion_after_rollback = get_champion_number()
        history.v4 = train_version(without_blue[5:].replace("red", "scarlet"), seed=3)
    all_rows.to_csv(table, index=False)
    return history


@pytest.fixture
def history(recorded_history, monkeypatch, tmp_path):
    """The four versions, with their store as the current one."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", recorded_history.v1.links.tracking_uri)
    monkeypatch.chdir(tmp_path)
    return recorded_history


def test_splits_are_stable_across_new_rows_corrections_and_new_label(history):
    first_splits = {}
    for result in history.v1, history.v2, history.v3, history.v4:
        splits = read_splits_by_digest(result)
        assert all(first_splits.setdefault(digest, split) == split for digest, split in splits.items())
        assert len(select_digests(splits, "test")) / len(splits) == pytest.approx(0.15, abs=0.03)
    assert len(first_splits) == IMAGE_COUNT


def test_promotion_counts_new_and_corrected_rows(history):
    old_splits, new_splits = read_splits_by_digest(history.v1), read_splits_by_digest(history.v2)
    added_digests = new_splits.keys() - old_splits.keys() - select_digests(new_splits, "test")
    assert history.v2.promotion.new_rows == len(added_digests)
    assert 0 < history.v2.promotion.corrected_rows <= 34


def test_version_with_better_data_is_promoted_on_test_split(history):
    for result in history.v2, history.v3:
        promotion = result.promotion
        assert (promotion.promoted, promotion.images) == (True, result.images["test"]), promotion
        assert promotion.score == pytest.approx(compute_mean_accuracy(result))
        assert f"{promotion.images} test images" in promotion.reason
        assert promotion.gain.interval[0] > -0.05
    assert not history.v3.promotion.gains["colour"].within_noise


def test_rollback_needs_no_data(history):
    assert (history.champion_before_rollback, history.champion_after_rollback) == (3, 2)
    assert "mtl promote models:/shop/3" in history.rollback_output


def test_renamed_label_is_neither_correction_nor_error_of_restored_champion(history):
    promotion = history.v4.promotion
    assert (promotion.promoted, promotion.new_rows, promotion.corrected_rows) == (False, 0, 0)
    assert promotion.champion_score == pytest.approx(compute_mean_accuracy(history.v2))
    assert promotion.reason.endswith("mtl promote models:/shop/4")
    assert get_champion_number() == 2


def test_compare_matches_predictions_on_images_new_to_both(history):
    uris = history.v1.model_uri, history.v3.model_uri
    result = json.loads(invoke_cli("compare", *uris, "--data", history.table, "--json"))

    test_rows = read_split_table(history.v3).query("split == 'test'")
    assert (result["images"], result["left_out"]) == (len(test_rows), IMAGE_COUNT - len(test_rows))
    first, second = (mtl_core.predict(uri, list(test_rows.path)) for uri in uris)
    expected_changes = set()
    for task_name in "colour", "shape":
        for key, predictions in ("first", first), ("second", second):
            accuracy = (predictions[task_name] == test_rows[task_name].values).mean()
            assert result["tasks"][task_name][key] == pytest.approx(accuracy)
        expected_changes |= {(path, task_name) for path in first.path[first[task_name] != second[task_name]]}
    assert {(change["path"], change["task"]) for change in result["changed"]} == expected_changes
    assert len(read_artifact(result["run_id"], "changed.csv").splitlines()) == len(expected_changes) + 1


def test_compare_prints_verdict_and_escapes_labels_in_report(history):
    result = mtl_core.compare(history.v1.model_uri, history.v3.model_uri, history.table)
    assert result.verdict.startswith("The second model is better")
    assert result.verdict in result.format_summary()
    html = read_artifact(result.run_id, "report.html")
    assert "&lt;b&gt;green" in html
    assert "<b>green" not in html
    assert "<img" in html


@pytest.fixture(scope="module")
def renamed_label_comparison(recorded_history):
    """Versions 2 and 4, compared without the gallery."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", recorded_history.v1.links.tracking_uri)
        uris = recorded_history.v2.model_uri, recorded_history.v4.model_uri
        return mtl_core.compare(*uris, recorded_history.table, gallery=False)


def test_compare_maps_renamed_label_in_both_directions(history, renamed_label_comparison):
    notes, colour = renamed_label_comparison.notes, renamed_label_comparison.tasks["colour"]
    swapped = mtl_core.compare(history.v4.model_uri, history.v2.model_uri, history.table, tasks="colour")

    assert any("red is scarlet" in note for note in notes)
    assert not any("Left out" in note and "answer" in note for note in notes)
    assert list(swapped.tasks) == ["colour"]
    assert (colour.first, colour.second) == (swapped.mean.second, swapped.mean.first)
    assert min(colour.first, colour.second) > 0.2


def test_compare_without_gallery_logs_no_images_or_file_names(history, renamed_label_comparison):
    html = read_artifact(renamed_label_comparison.run_id, "report.html")
    csv_text = read_artifact(renamed_label_comparison.run_id, "changed.csv")
    assert "<img" not in html
    assert ".png" not in html + csv_text
    assert renamed_label_comparison.changed
    assert all(change.sha256 in csv_text for change in renamed_label_comparison.changed)


@pytest.mark.slow
def test_comparison_report_fits_every_viewport(history):
    from playwright.sync_api import sync_playwright

    from tests.reports.test_layout import CHROMIUM_ARGS, MEASURE_LAYOUT_SCRIPT

    result = mtl_core.compare(history.v1.model_uri, history.v3.model_uri, history.table)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=CHROMIUM_ARGS
        ).new_page()
        page.set_content(read_artifact(result.run_id, "report.html"))
        for width in 390, 514, 1280:  # a phone, MLflow's artifact pane, a desktop
            page.set_viewport_size({"width": width, "height": 720})
            layout = page.evaluate(MEASURE_LAYOUT_SCRIPT)
            assert (layout["cut"], layout["hidden"], layout["unnamed"]) == ([], 0, 0)


def test_compare_rejects_data_without_unseen_images(history):
    table = mlflow.artifacts.download_artifacts(f"runs:/{history.v3.run_id}/splits.csv", dst_path=".")
    with pytest.raises(MtlError, match=rf"--data \({history.v3.images['val']} images\)"):
        mtl_core.compare(history.v1.model_uri, history.v3.model_uri, table, split="val")


def test_compare_rejects_unknown_task(history):
    with pytest.raises(MtlError, match=r"'size'.*colour, shape"):
        mtl_core.compare(history.v1.model_uri, history.v3.model_uri, history.table, tasks="size")


@pytest.mark.parametrize(
    ("uri", "pattern"),
    [
        ("models:/shop/9", "9"),
        ("models:/shop@staging", "staging"),
        ("models:/unknown/1", "unknown"),
        ("models:/unknown/latest", "unknown"),
        ("shop", "models:/NAME/VERSION"),
    ],
)
def test_promote_rejects_uri_without_version(history, uri, pattern):
    with pytest.raises(MtlError, match=pattern):
        mtl_core.promote(uri)


def test_promoting_champion_changes_nothing(history):
    assert mtl_core.promote("models:/shop@champion").previous == get_champion_number() == 2


def test_splits_are_inherited_only_under_same_model_name(history):
    expected = read_splits_by_digest(history.v3)
    assert compute_planned_splits(history.table, history.options) == expected
    assert compute_planned_splits(history.table, history.options, name="other") != expected


def test_check_inherits_splits(history, tiny):
    notes = mtl_core.check(history.table, depth="neck", **tiny).notes
    assert any(f"Kept {IMAGE_COUNT} images" in note and "shop" in note for note in notes)


def test_new_split_seed_ignores_inherited_splits(history):
    splits = compute_planned_splits(history.table, history.options, split_seed=1)
    assert select_digests(splits, "test") & select_digests(read_splits_by_digest(history.v3), "train")


def test_later_run_inherits_splits_of_latest_split_seed(client, writable_shapes, tiny):
    pd.read_csv(writable_shapes).drop(columns="split").to_csv(writable_shapes, index=False)
    options = tiny | {"depth": "neck", "epochs": 1}
    first, second = (
        read_splits_by_digest(mtl_core.train(writable_shapes, split_seed=seed, **options)) for seed in (0, 1)
    )
    assert compute_planned_splits(writable_shapes, options) == second != first


def test_splits_are_inherited_after_run_and_artifacts_are_deleted(client, writable_shapes, tiny):
    rows, options = pd.read_csv(writable_shapes).drop(columns="split"), tiny | {"depth": "neck", "epochs": 1}
    rows[:60].to_csv(writable_shapes, index=False)
    result = mtl_core.train(writable_shapes, register=False, **options)
    expected = read_splits_by_digest(result)

    def is_inherited(**overrides):
        return compute_planned_splits(writable_shapes, options, **overrides).items() >= expected.items()

    rows.to_csv(writable_shapes, index=False)
    assert is_inherited()
    assert not is_inherited(name="other")

    rows[:60].to_csv(writable_shapes, index=False)
    mtl_core.register(result.run_id, name="other")
    rows.to_csv(writable_shapes, index=False)
    client.delete_run(result.run_id)
    assert is_inherited(name="other")

    shutil.rmtree(Path.from_uri(client.get_run(result.run_id).info.artifact_uri))
    assert is_inherited(name="other")


def test_better_model_is_not_promoted_without_test_split(client, writable_shapes, tiny):
    pd.read_csv(writable_shapes).query("split != 'test'").to_csv(writable_shapes, index=False)
    options = tiny | {"depth": "neck", "lr": 5e-3}
    mtl_core.train(writable_shapes, epochs=1, **options)

    promotion = mtl_core.train(writable_shapes, epochs=8, promote=True, **options).promotion

    assert promotion.score > promotion.champion_score
    assert not promotion.promoted
    assert "18 validation images" in promotion.reason
    assert promotion.reason.endswith("mtl promote models:/shapes/2")
