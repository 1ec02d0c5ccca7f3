"""Read-only queries for a registered model's versions and the runs that produced them."""

import os
import re
from dataclasses import dataclass, field

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from mtl_core.errors import MtlError
from mtl_core.tracking import store
from mtl_core.tracking.runs import Run, find_active_run
from mtl_core.tracking.version_tags import DUPLICATE_TAG

_VERSION_URI_PATTERN = re.compile(r"models:/([^/@']+)(?:/([0-9]{1,9}|latest)|@([\w-]+))/?")


@dataclass(frozen=True)
class Version:
    name: str
    number: int
    uri: str
    alias: str | None  # None once another version has taken its alias
    alias_note: str = field(default="", compare=False)  # which version lost the alias that this one just got


def search_versions(client: MlflowClient, filter_string: str) -> list[ModelVersion]:
    """Return every version that matches `filter_string`, in ascending order."""
    versions = store.fetch_all_pages(
        lambda token: client.search_model_versions(filter_string, page_token=token)
    )
    return sorted(versions, key=lambda version: int(version.version))


def list_versions(client: MlflowClient, name: str, run_id: str | None = None) -> list[ModelVersion]:
    """Return the versions of `name` in ascending order, without those that are tagged as duplicates."""
    filter_string = f"name = '{name}'"
    if run_id is not None:
        if not re.fullmatch(r"[\w-]+", run_id):
            raise MtlError(f"{run_id!r} isn't a run ID. Copy one from the run's page in the MLflow UI.")
        filter_string += f" AND run_id = '{run_id}'"
    return [
        version for version in search_versions(client, filter_string) if DUPLICATE_TAG not in version.tags
    ]


def parse_model_name(model_uri: str) -> str | None:
    """Return the registered model's name in `model_uri`, or None for any other type of URI."""
    return match[1] if (match := _VERSION_URI_PATTERN.fullmatch(model_uri)) else None


def resolve_version(model_uri: str) -> Version:
    """Resolve `models:/NAME/VERSION`, `models:/NAME/latest` or `models:/NAME@ALIAS`."""
    if not (match := _VERSION_URI_PATTERN.fullmatch(model_uri)):
        raise MtlError(
            f"{model_uri} isn't a registered version; expected models:/NAME/VERSION or models:/NAME@ALIAS. "
            "`mtl register RUN_ID` creates a version from a run."
        )
    name, number, alias = match.groups()
    with store.translate_store_errors():
        client = MlflowClient()
        try:
            if alias:
                number = client.get_model_version_by_alias(name, alias).version
            elif number == "latest":
                number = max(get_version_run_ids(name), default=1)
            number = int(client.get_model_version(name, str(number)).version)
        except MlflowException as error:
            if error.error_code not in store.NOT_FOUND_ERROR_CODES:
                raise
            raise MtlError(
                f"There is no {model_uri} in {store.get_tracking_uri()}. Check the name and the version on "
                "the UI's Models page, or set MLFLOW_TRACKING_URI."
            ) from None
    return Version(name, number, f"models:/{name}/{number}", alias)


def get_version_run_ids(name: str) -> dict[int, str]:
    """Return the run ID of each version number, in ascending order."""
    with store.translate_store_errors():
        versions = search_versions(MlflowClient(), f"name = '{name}'")  # Valid names contain no quote.
    return {int(version.version): version.run_id for version in versions if version.run_id}


def find_latest_run(tag: str, model_name: str, experiment_name: str | None) -> Run | None:
    """Return the newest run whose `tag` equals `model_name`, in any experiment that the model may use."""
    with store.translate_store_errors():
        client = MlflowClient()
        names = filter(None, {experiment_name, os.environ.get("MLFLOW_EXPERIMENT_NAME"), model_name})
        experiments = filter(None, map(client.get_experiment_by_name, names))
        experiment_ids = {experiment.experiment_id for experiment in experiments}
        if environment_id := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            experiment_ids.add(environment_id)
        if parent := find_active_run():
            experiment_ids.add(parent.experiment_id)
        if not experiment_ids:
            return None
        runs = client.search_runs(sorted(experiment_ids), f"tags.`{tag}` = '{model_name}'", max_results=1)
    return Run(runs[0]) if runs else None


def get_dataset_run(run_id: str) -> Run:
    """Return the run that stores the dataset of `run_id`: its study, or the run itself.

    It may be deleted: MLflow keeps a deleted run's artifacts until `mlflow gc`.
    """
    with store.translate_store_errors():
        client = MlflowClient()
        run = Run(client.get_run(run_id))
        return run if run.study_run_id == run_id else Run(client.get_run(run.study_run_id))
