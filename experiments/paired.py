"""Paired comparison of two methods' accuracy on the same test images."""

import io

import mlflow
import pandas as pd

from mtl_core.artifacts.dataset import read_split_assignments
from mtl_core.runtime.formatting import format_percentage_points
from mtl_core.statistics.intervals import compute_paired_gain
from mtl_core.tracking.runs import Run


def read_study_scores(result):
    """Return a table indexed by path, for the JSON result of `mtl tune`.

    It has each image's `group`, and for each task 1 if the prediction is correct, 0 if not, or NaN.
    """
    mlflow.set_tracking_uri(result["links"]["tracking_uri"])
    run = Run.open(result["run_id"])
    answers, dataset = pd.read_csv(io.StringIO(run.read_artifact("answers.csv"))), read_split_assignments(run)
    groups = dict(zip((image.digest for image in dataset.images), dataset.groups.tolist(), strict=True))
    scores = {
        f"task_{index}": answers[f"{task.name}_correct"].astype(float)
        for index, task in enumerate(dataset.tasks)
    }
    return pd.DataFrame({**scores, "group": answers.sha256.map(groups)}).set_index(answers.path)


def read_peer_scores(path):
    """Return that table, without groups, for a peer's predictions.csv."""
    table = pd.read_csv(path, index_col="path")
    targets = table.filter(like="task_")
    return (targets == table.filter(like="predicted_").to_numpy()).astype(float).where(targets >= 0)


def format_paired_gains(reference, study):
    """Return four cells: both accuracies by task, the study's gains by task, and its mean gain."""
    paths = study.index.intersection(reference.index)
    before, after = (table.loc[paths].filter(like="task_") for table in (reference, study))
    differences, groups = (after - before).to_numpy(), study.group[paths].to_numpy()
    return [
        *(" / ".join(f"{100 * accuracy:.1f}" for accuracy in table.mean()) for table in (before, after)),
        " / ".join(_format_gain(column[:, None], groups) for column in differences.T),
        _format_gain(differences, groups),
    ]


def _format_gain(differences, groups):
    gain = compute_paired_gain(differences, groups)
    return "{} ({} to {})".format(*map(format_percentage_points, (gain.value, *gain.interval)))
