"""`mtl train`, from a table to a served model."""

import mlflow
import pandas as pd
import pytest
from safetensors.numpy import load_file

import mtl_core
from mtl_core import MtlError
from tests.conftest import compute_mean_accuracy, compute_served_accuracies, get_accuracies, train_until_epoch

RESNET = {"backbone": "test_resnet", "backbone_file": None, "pretrained": False}
DEPTH_OPTIONS = {
    "token": {"epochs": 4, "augmentation": "flip", "lr": 2e-3, "trunk_precision": "int8"},
    "neck": {"epochs": 6, "optimizer": "sgd", "schedule": "step", "step_epochs": 4},
    "partial": {"epochs": 4, "weighting": "uncertainty", "lr": 1e-3},
    "full": RESNET | {"epochs": 6, "lr": 3e-3},
}


def read_val_losses(client, run_id):
    return [(metric.step, metric.value) for metric in client.get_metric_history(run_id, "val_loss")]


def read_checkpoint_bytes(run_id):
    path = mlflow.artifacts.download_artifacts(f"runs:/{run_id}/checkpoint.safetensors")
    return {key: tensor.tobytes() for key, tensor in load_file(path).items()}


@pytest.mark.parametrize("depth", ["token", pytest.param("neck", marks=pytest.mark.slow), "partial", "full"])
def test_resumed_run_equals_uninterrupted_run_and_is_served(module_client, shapes, tiny, depth):
    options = tiny | DEPTH_OPTIONS[depth] | {"depth": depth, "name": depth}
    uninterrupted = mtl_core.train(shapes, **options)
    run_id = train_until_epoch(3, shapes, **options)
    assert module_client.get_run(run_id).info.status == "KILLED"
    assert len(read_val_losses(module_client, run_id)) == 3

    resumed = mtl_core.train(resume=run_id)

    assert (resumed.run_id, resumed.alias) == (run_id, "challenger")
    assert read_val_losses(module_client, run_id) == read_val_losses(module_client, uninterrupted.run_id)
    assert read_checkpoint_bytes(run_id) == read_checkpoint_bytes(uninterrupted.run_id)
    assert resumed.test == uninterrupted.test
    assert compute_served_accuracies(resumed.model_uri, shapes, "test") == get_accuracies(resumed.test)
    # A refit runs to the last epoch, so its validation scores are that epoch's.
    prefix = "val_accuracy" if depth in ("token", "neck") else "best_val_accuracy"
    accuracies, metrics = get_accuracies(resumed.val), module_client.get_run(run_id).data.metrics
    assert {task: metrics[f"{prefix}/{task}"] for task in accuracies} == pytest.approx(accuracies)
    assert accuracies["colour"] > 0.7


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "test_split", "expected_row_counts"),
    [
        ({}, "test", [54, 72]),
        ({}, "val", [54]),
        ({"refit": False}, "test", [54]),
        ({"depth": "partial"}, "test", [54]),
        ({"depth": "partial", "refit": True}, "test", [54, 72]),
    ],
)
def test_refit_needs_test_split_and_is_not_repeated_by_register(
    client, writable_shapes, minimal_options, trainer_calls, options, test_split, expected_row_counts
):
    writable_shapes.write_text(writable_shapes.read_text().replace(",test", f",{test_split}"))
    result = mtl_core.train(writable_shapes, **minimal_options | options)
    registered = mtl_core.register(result.run_id, name="copy")
    assert [call.row_count for call in trainer_calls] == expected_row_counts
    assert (registered.val, registered.test) == (result.val, result.test)


@pytest.fixture(scope="module")
def first_version(module_client, shapes, tiny):
    return mtl_core.train(
        shapes, depth="neck", neck_width=16, epochs=1, name="continued", refit=False, **tiny
    )


@pytest.fixture(scope="module")
def second_version(first_version):
    return mtl_core.train(resume=first_version.run_id, epochs=6, lr=5e-3, promote=True)


def test_resuming_finished_run_with_epochs_starts_new_run(module_client, first_version, second_version):
    assert second_version.run_id != first_version.run_id
    assert len(read_val_losses(module_client, second_version.run_id)) == 6


def test_better_model_is_promoted_on_test_scores(first_version, second_version):
    promotion = second_version.promotion
    assert promotion.score == pytest.approx(compute_mean_accuracy(second_version.test))
    assert promotion.champion_score == pytest.approx(compute_mean_accuracy(first_version.test))
    assert (promotion.promoted, promotion.images, second_version.alias) == (True, 18, "champion")


def test_continued_run_with_unchanged_weights_is_not_promoted(module_client, second_version):
    result = mtl_core.train(resume=second_version.run_id, epochs=1, lr=1e-12, promote=True)
    assert result.val["shape"].log_loss == pytest.approx(second_version.val["shape"].log_loss, abs=1e-4)
    assert (result.promotion.promoted, result.alias) == (False, "challenger")
    assert int(module_client.get_model_version_by_alias("continued", "champion").version) == 2


def test_promotion_excludes_training_images_of_champion(module_client, writable_shapes, tiny):
    options = tiny | {"depth": "neck", "epochs": 1, "name": "overlap"}
    assert mtl_core.train(writable_shapes, **options).alias == "champion"
    table = pd.read_csv(writable_shapes)
    table.loc[:5, "split"] = "test"
    table.to_csv(writable_shapes, index=False)

    result = mtl_core.train(writable_shapes, promote=True, **options)

    assert (result.images["test"], result.promotion.images) == (24, 18)
    assert any("trained on 6 " in note for note in result.notes)


def test_label_names_apply_to_predict_and_evaluate(module_client, writable_shapes, minimal_options):
    table = pd.read_csv(writable_shapes)[["path", "shape", "split"]]
    table.assign(shape=(table["shape"] == "bar").astype(int)).to_csv(writable_shapes, index=False)

    result = mtl_core.train(
        writable_shapes, name="numbered", label_names={"shape": ["disc", "bar"]}, **minimal_options
    )

    predictions = mtl_core.predict(result.model_uri, writable_shapes.parent / "images")
    assert set(predictions["shape"]) <= {"disc", "bar"}
    evaluation = mtl_core.evaluate(result.model_uri, writable_shapes)
    assert get_accuracies(evaluation.scores) == get_accuracies(result.test)


def test_non_square_image_size_is_served_and_continued(module_client, shapes, tiny):
    options = tiny | {"image_size": "32x64", "name": "non-square", "refit": False}
    result = mtl_core.train(shapes, epochs=4, tail_start=2, **options)
    assert compute_served_accuracies(result.model_uri, shapes, "test") == get_accuracies(result.test)
    assert result.test["colour"].accuracy > 0.6

    continued = mtl_core.train(shapes, start_from=result.run_id, epochs=1, lr=1e-12, **options)

    assert get_accuracies(continued.test) == get_accuracies(result.test)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"weights": "color=1"}, "'color'.*'colour'"),
        ({"weights": "colour=1"}, "weights.*warmth, shape"),
        ({"weights": "warmth=0,colour=0,shape=0"}, r"weights.*\b0\b"),
        ({"blocks": 6}, r"blocks.*\b6\b"),
        ({"augmentation": "crop"}, "augmentation.*'crop'"),
        (RESNET | {"depth": "token"}, "token.*ViT"),
        ({"device": "cuda:99"}, "cuda:99"),
        ({"name": "a/b"}, "'a/b'"),
        ({"start_from": "0" * 32}, "0" * 32),
        ({"resume": "unknown-id"}, "unknown-id"),
    ],
)
def test_invalid_setting_raises_before_run_is_created(module_client, shapes, tiny, options, pattern):
    run_count = len(mlflow.search_runs(search_all_experiments=True, output_format="list"))
    with pytest.raises(MtlError, match=pattern):
        mtl_core.train(shapes, **tiny | options)
    assert len(mlflow.search_runs(search_all_experiments=True, output_format="list")) == run_count
