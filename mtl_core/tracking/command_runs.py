"""The run that a command logs to: a new one, or the one that `mlflow run` created for it."""

import os
from collections.abc import Mapping
from contextlib import suppress

from mlflow import MlflowClient
from mlflow.utils.mlflow_tags import MLFLOW_PROJECT_ENTRY_POINT
from mlflow.utils.uri import append_to_uri_path

from mtl_core.errors import MtlError
from mtl_core.runtime import progress
from mtl_core.tracking import store
from mtl_core.tracking.runs import COMMAND_RUN_TAG, PARENT_RUN_TAG, Run, find_active_run, get_source_tags
from mtl_core.tracking.sqlite import SqliteDatabase
from mtl_core.tracking.ui_links import get_run_route

RUN_TYPE_TAG = "mtl.kind"
LINKED_RUN_TAG = "mtl.linked_run"
RUN_NAME_TAG = "mlflow.runName"
DESCRIPTION_TAG = "mlflow.note.content"

_DEFAULT_EXPERIMENT_ID = "0"


def start_command_run(
    command: str,
    experiment_name: str | None,
    model_name: str,
    run_name: str | None = None,
    user_tags: Mapping[str, str] = {},
) -> Run:
    """Start the run for `command`, as a child of the caller's active run if there is one.

    The experiment defaults to that run's, then to the environment's, then to `model_name`. Under
    `mlflow run`, reuse its run, unless that is in an experiment other than `experiment_name`.
    """
    run_name = run_name or f"{command} {model_name}"
    tags = {**user_tags, RUN_TYPE_TAG: command, COMMAND_RUN_TAG: "true"}
    if parent := find_active_run():
        if not experiment_name:
            return parent.start_child(run_name, tags)
        tags[PARENT_RUN_TAG] = parent.id
    project_run, database = _get_project_run(), store.get_sqlite_database()
    if project_run and database and _is_movable(project_run):
        experiment_id = store.get_or_create_experiment(experiment_name or model_name, model_name)
        project_run = _move_run(database, project_run, experiment_id)
    if project_run and (
        not experiment_name
        or store.get_or_create_experiment(experiment_name, model_name) == project_run.experiment_id
    ):
        store.colocate_artifacts(project_run.experiment_id, project_run.id)
        run = Run.open(project_run.id)  # Its artifact URI may have changed.
        run.log(tags={**get_source_tags(), **tags, RUN_NAME_TAG: run_name})
        if not experiment_name and _has_implicit_experiment(run):
            _link_from_experiment(model_name, run)
        return run
    run = Run.start(store.get_or_create_experiment(experiment_name, model_name), run_name, tags)
    link_project_run(run)
    return run


def link_project_run(run: Run) -> None:
    """Turn the unused run that `mlflow run` created, if any, into a link to `run`."""
    if project_run := _get_project_run():
        _convert_to_link(project_run, run)


def _get_project_run() -> Run | None:
    """Return the run that `mlflow run` created for this process, unless a command or the caller uses it."""
    if not (run_id := os.environ.get("MLFLOW_RUN_ID")) or find_active_run():
        return None
    run = Run.open(run_id)
    return None if RUN_TYPE_TAG in run.tags or LINKED_RUN_TAG in run.tags else run


def _has_implicit_experiment(run: Run) -> bool:
    """Return whether `mlflow run`, which doesn't know the model's name, fell back on Default for `run`."""
    return (
        run.experiment_id == _DEFAULT_EXPERIMENT_ID
        and MLFLOW_PROJECT_ENTRY_POINT in run.tags
        and PARENT_RUN_TAG not in run.tags
        and not os.environ.get("MLFLOW_EXPERIMENT_NAME")
    )


def _is_movable(run: Run) -> bool:
    # An earlier step of a user's project may have added artifacts or children, which would not move.
    return _has_implicit_experiment(run) and not run.has_artifacts() and not run.list_children()


def _move_run(database: SqliteDatabase, run: Run, experiment_id: str) -> Run:
    """Move `run` to another experiment, keeping the ID that its caller has. MLflow has no API for this."""
    with store.translate_store_errors():
        location = MlflowClient().get_experiment(experiment_id).artifact_location
        with database.connect() as connection:
            connection.execute(
                "UPDATE runs SET experiment_id = ?, artifact_uri = ? WHERE run_uuid = ?",
                (experiment_id, append_to_uri_path(location, run.id, "artifacts"), run.id),
            )
    return Run.open(run.id)


def _link_from_experiment(experiment_name: str, run: Run) -> None:
    """Add a link run to the model's experiment, for a run that can't be moved there."""
    with suppress(MtlError):  # The experiment may belong to another user, and the link is optional.
        experiment_id = store.get_or_create_experiment(experiment_name, experiment_name)
        if experiment_id != run.experiment_id:
            progress.log_info(
                f"This run is in the experiment Default. To file it under {experiment_name!r}, "
                "give `mlflow run` that as its --experiment-name."
            )
            _convert_to_link(Run.start(experiment_id, "link", {LINKED_RUN_TAG: run.id}), run)


def _convert_to_link(link_run: Run, target: Run) -> None:
    name = f"link to {target.tags.get(RUN_NAME_TAG, target.id)}"
    markdown_link = f"[run {target.id}]({get_run_route(target)})"
    description = f"This run is only a link. The work and its results are in {markdown_link}."
    link_run.log(tags={LINKED_RUN_TAG: target.id, RUN_NAME_TAG: name, DESCRIPTION_TAG: description})
    link_run.set_status("FINISHED")
