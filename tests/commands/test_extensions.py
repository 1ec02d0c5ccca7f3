"""Users' own code, grids and objectives, through whole commands."""

import mlflow
import optuna
import pytest
import yaml
from sklearn.metrics import cohen_kappa_score, log_loss
from torch.nn.functional import cross_entropy
from torchvision.transforms import v2

import mtl_core
from mtl_core import MtlError
from tests.conftest import train_until_epoch

pytestmark = pytest.mark.slow

TASKS = ["colour", "shape"]


def compute_doubled_loss(outputs, targets):
    return 2 * cross_entropy(outputs, targets)


def test_grid_reports_means_over_seeds_and_keeps_folds(client, list_children, shapes, tiny):
    options = tiny | {"tasks": TASKS, "epochs": 1, "folds": 2, "blend": False, "register": False}
    search = {"weight.colour": [0.2, 0.8]}
    result = mtl_core.tune(shapes, sampler="grid", repeats=2, search=search, objectives="tasks", **options)
    assert result.trials == {"complete": 5, "pruned": 0, "failed": 0}
    assert [(row.params["weight.colour"], row.trials) for row in result.combinations] == [
        (0.5, [0]),
        (0.2, [1, 3]),
        (0.8, [2, 4]),
    ]
    assert set(result.pareto_trials) == {trial.number for trial in result.study.best_trials}
    charts = [item.path for item in client.list_artifacts(result.run_id, "charts")]
    assert "charts/accuracy-of-colour-over-seeds-by-its-weight.svg" in charts

    trials = list_children(client, result.run_id)
    assert trials[1].data.metrics["val_loss"] != trials[3].data.metrics["val_loss"]
    repeated = mtl_core.train(config=client.download_artifacts(trials[3].info.run_id, "settings.yaml"))
    loss = client.get_run(repeated.run_id).data.metrics["val_loss"]
    assert loss == pytest.approx(trials[3].data.metrics["val_loss"], rel=1e-3)
    assert repeated.out_of_fold.fold.equals(result.out_of_fold.fold)


def test_objects_reach_workers_and_an_error_fails_one_trial(client, list_children, shapes, tiny):
    result = mtl_core.tune(
        shapes,
        **tiny | {"tasks": TASKS, "epochs": 2, "trials": 6, "tail_start": 4, "workers": 2, "refit": False},
        loss={"shape": lambda outputs, targets: cross_entropy(outputs, targets)},
        metrics=cohen_kappa_score,
        score=cohen_kappa_score,
        callbacks=lambda event: 1 / 0 if event.trial == 2 else None,
        transform=v2.RandomHorizontalFlip(),
        views=1,
        sampler=optuna.samplers.RandomSampler(seed=0),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=1),
    )
    failed = result.trial_table.query("state == 'failed'")
    assert failed.index.tolist() == [2]
    assert "ZeroDivisionError" in failed.error[2]
    assert failed.error[2].endswith("in <lambda>")

    (estimate,) = (item for item in result.metrics if (item.task, item.split) == ("colour", "test"))
    logged = client.get_run(result.run_id).data.metrics
    assert logged["test_cohen_kappa_score/colour"] == estimate.value
    assert f"{estimate.value:.4g}" in repr(result)
    assert "cohen_kappa_score" in mlflow.artifacts.load_text(f"runs:/{result.run_id}/report.html")

    registered = mtl_core.register(list_children(client, result.run_id)[0].info.run_id)
    assert (registered.version, registered.metrics) == (2, [])


@pytest.mark.parametrize("depth", ["neck", "partial"])
def test_train_resumes_only_with_the_same_code(client, shapes, minimal_options, depth):
    options = minimal_options | {"depth": depth, "epochs": 2, "register": False}
    code = {"loss": compute_doubled_loss, "transform": v2.RandomRotation(30)}
    run_id = train_until_epoch(1, shapes, **options, **code)
    stored = yaml.safe_load(mlflow.artifacts.load_text(f"runs:/{run_id}/settings.yaml"))
    assert stored["transform"]["args"]["degrees"] == "[-30.0, 30.0]"
    with pytest.raises(MtlError, match="compute_doubled_loss, and code that only a stored run names"):
        mtl_core.train(resume=run_id, transform=code["transform"])
    with pytest.raises(MtlError, match="transform: was"):
        mtl_core.train(resume=run_id, **code | {"transform": v2.RandomRotation(31)})

    run_ids = [
        mtl_core.train(resume=run_id, **code).run_id,
        mtl_core.train(shapes, **options, **code).run_id,
        mtl_core.train(shapes, **options, **code | {"transform": v2.RandomRotation(90)}).run_id,
    ]
    resumed, uninterrupted, other = (client.get_run(item).data.metrics["val_loss"] for item in run_ids)
    assert resumed == uninterrupted != other


def test_score_for_which_lower_is_better_is_rejected(client, shapes, minimal_options):
    with pytest.raises(MtlError, match="expected higher to be better"):
        mtl_core.train(shapes, metrics=log_loss, score="log_loss", **minimal_options)
