"""One MLflow run, accessed through the client so that the user's active run is never changed."""

import hashlib
import json
import math
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Self

from mlflow import MlflowClient, active_run, entities
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.utils.git_utils import get_git_commit
from mlflow.utils.mlflow_tags import MLFLOW_DATASET_CONTEXT, MLFLOW_GIT_COMMIT, MLFLOW_RUN_NAME
from mlflow.utils.uri import add_databricks_profile_info_to_artifact_uri

from mtl_core.errors import MtlError, StoreError
from mtl_core.runtime import timeouts
from mtl_core.runtime.temporary_directory import (
    create_temporary_directory,
    translate_temporary_directory_errors,
)
from mtl_core.tracking import store
from mtl_core.tracking.artifact_store import transfer_artifacts
from mtl_core.version import VERSION

PARENT_RUN_TAG = "mlflow.parentRunId"
COMMAND_RUN_TAG = "mtl.command_run"  # on a run that a command started, whose parent is never its study

_FORMER_PARENT_TAG = "mtl.interrupted_in"
_INTERRUPTED_SUFFIX = " (interrupted)"
_MAX_TASK_NAME_LENGTH = 150
_MAX_VALUE_LENGTH = 6000
_MIN_BATCH_INTERVAL = 1.0  # seconds


def sanitize_key(key: str) -> str:
    """Return a key that MLflow accepts on every OS. The part after the first `/` or `.` is a task name.

    A name that has to change gets a hash suffix, so that distinct tasks keep distinct keys.
    """
    task_name = re.sub(r"^\w*[/.]?", "", key)
    sanitized = re.sub(r"[^\w\- .]|^[ .]|[ .]$", "_", task_name)[:_MAX_TASK_NAME_LENGTH]
    if sanitized == task_name:
        return key
    return f"{key.removesuffix(task_name)}{sanitized}-{hashlib.sha256(task_name.encode()).hexdigest()[:6]}"


def get_study_run_id(run_id: str, tags: Mapping[str, str]) -> str:
    """Return the ID of the study that a run is part of, or `run_id` if the run is not part of one."""
    return run_id if COMMAND_RUN_TAG in tags else tags.get(PARENT_RUN_TAG, run_id)


class Run:
    """A run's metadata as of when it was opened, updated by this object's writes."""

    def __init__(self, run: entities.Run) -> None:
        self.id: str = run.info.run_id
        self.experiment_id: str = run.info.experiment_id
        self.status: str = run.info.status
        self.tags: dict[str, str] = dict(run.data.tags)
        self.params: dict[str, str] = dict(run.data.params)
        self._start_time = run.info.start_time / 1000
        self.artifact_uri: str = run.info.artifact_uri
        self._client = MlflowClient()
        self._deferred_metrics: list[entities.Metric] = []
        self._last_batch_time = -math.inf

    @classmethod
    def start(cls, experiment_id: str, name: str, tags: Mapping[str, str]) -> Self:
        start_time_ms, attempt_indices = int(time.time() * 1000), count()

        def get_or_create() -> entities.Run:
            client = MlflowClient()
            if next(attempt_indices) > 0:
                for run in client.search_runs([experiment_id], f"start_time = {start_time_ms}"):
                    if run.info.run_name == name and tags.items() <= run.data.tags.items():
                        return run
            return client.create_run(experiment_id, start_time_ms, {**get_source_tags(), **tags}, name)

        return cls(store.send_with_retries(get_or_create))

    @classmethod
    def open(cls, run_id: str) -> Self:
        """Open an existing run. Raise `MtlError` if it is missing or deleted."""

        def get_run() -> entities.Run:
            try:
                return MlflowClient().get_run(run_id)
            except MlflowException as error:
                if error.error_code not in store.NOT_FOUND_ERROR_CODES:
                    raise
                raise MtlError(
                    f"There is no run {run_id!r}. Check the ID, and MLFLOW_TRACKING_URI."
                ) from None

        run = store.send_request(get_run)
        if run.info.lifecycle_stage != "active":
            raise MtlError(f"Run {run_id} was deleted. Restore it in the MLflow UI first.")
        return cls(run)

    def start_child(self, name: str, tags: Mapping[str, str]) -> Self:
        return self.start(self.experiment_id, name, {**tags, PARENT_RUN_TAG: self.id})

    @property
    def study_run_id(self) -> str:
        return get_study_run_id(self.id, self.tags)

    def get_study_run(self) -> Self:
        """Return the run of the study that this run is part of, or else this run."""
        return self if self.study_run_id == self.id else self.open(self.study_run_id)

    def list_children(self) -> list[Self]:
        search = partial(
            self._client.search_runs, [self.experiment_id], f"tags.`{PARENT_RUN_TAG}` = '{self.id}'"
        )
        runs = store.fetch_all_pages(lambda token: store.send_request(partial(search, page_token=token)))
        return [type(self)(run) for run in runs]

    def log(
        self,
        *,
        params: Mapping[str, object] = {},
        metrics: Mapping[str, float] = {},
        tags: Mapping[str, str] = {},
        step: int = 0,
        may_defer: bool = False,
    ) -> None:
        """Log one batch. An existing parameter keeps its value, since MLflow rejects a second one.

        With `may_defer`, metrics alone that come within a second of the last batch go with the next one, or
        with the next change of status.
        """
        formatted_params = {sanitize_key(key): _format_param(value) for key, value in params.items()}
        new_params = {key: value for key, value in formatted_params.items() if key not in self.params}
        timestamp_ms = int(time.time() * 1000)
        new_metrics = self._deferred_metrics + [
            entities.Metric(sanitize_key(key), value, timestamp_ms, step) for key, value in metrics.items()
        ]
        is_too_soon = time.monotonic() - self._last_batch_time < _MIN_BATCH_INTERVAL
        if may_defer and is_too_soon and not (new_params or tags):
            self._deferred_metrics = new_metrics
            return
        store.send_request(
            lambda: self._client.log_batch(
                self.id,
                new_metrics,
                [entities.Param(key, value) for key, value in new_params.items()],
                [entities.RunTag(key, value[:_MAX_VALUE_LENGTH]) for key, value in tags.items()],
                synchronous=True,
            )
        )
        self._deferred_metrics, self._last_batch_time = [], time.monotonic()
        self.params |= new_params
        self.tags |= tags

    def log_dataset(
        self, name: str, digest: str, source: str, row_counts: Mapping[str, int], context: str
    ) -> None:
        dataset = entities.Dataset(
            name, digest, "local", json.dumps({"uri": source}), profile=json.dumps(row_counts)
        )
        inputs = [entities.DatasetInput(dataset, [entities.InputTag(MLFLOW_DATASET_CONTEXT, context)])]
        store.send_with_retries(lambda: self._client.log_inputs(self.id, inputs))

    def log_models_of(self, source: Self) -> None:
        """Add the logged models of `source` to this run's outputs. Its page then shows their versions."""

        def get_model_ids(run_id: str) -> set[str]:
            outputs = self._client.get_run(run_id).outputs
            return {output.model_id for output in outputs.model_outputs} if outputs else set()

        def log_missing_models() -> None:
            if model_ids := sorted(get_model_ids(source.id) - get_model_ids(self.id)):
                outputs = [entities.LoggedModelOutput(model_id, step=0) for model_id in model_ids]
                self._client.log_outputs(self.id, outputs)

        store.send_with_retries(log_missing_models)

    def write_artifact(self, artifact_path: str, content: bytes | str) -> None:
        """Upload `content` as an artifact. `artifact_path` may have one directory level."""
        path = PurePosixPath(artifact_path)
        with create_temporary_directory() as temporary_directory:
            local_file = temporary_directory / path.name
            local_file.write_bytes(
                content.encode(errors="backslashreplace") if isinstance(content, str) else content
            )
            transfer_artifacts(
                self.artifact_uri,
                lambda: self._create_repository().log_artifact(str(local_file), path.parent.name or None),
            )

    def write_artifacts(self, directory: str, content_by_name: Mapping[str, str]) -> None:
        """Upload several text files into the artifact directory `directory`, in one transfer."""
        with create_temporary_directory() as temporary_directory:
            for name, content in content_by_name.items():
                (temporary_directory / name).write_bytes(content.encode(errors="backslashreplace"))
            transfer_artifacts(
                self.artifact_uri,
                lambda: self._create_repository().log_artifacts(str(temporary_directory), directory),
            )

    @contextmanager
    def download_artifact(self, artifact_path: str) -> Iterator[Path]:
        """Download an artifact to a temporary path, which is removed when the block exits."""

        @translate_temporary_directory_errors()
        def download_file() -> Path:
            return Path(self._create_repository().download_artifacts(artifact_path, str(temporary_directory)))

        with create_temporary_directory() as temporary_directory:
            yield transfer_artifacts(self.artifact_uri, download_file)

    def read_artifact(self, artifact_path: str) -> str:
        with self.download_artifact(artifact_path) as local_file:
            return local_file.read_bytes().decode()

    def has_artifacts(self) -> bool:
        """Return whether the run has any artifact, or False if its artifact store is unreachable."""
        with suppress(StoreError):
            return bool(
                transfer_artifacts(self.artifact_uri, lambda: self._create_repository().list_artifacts())
            )
        return False

    def delete_artifact(self, artifact_path: str) -> None:
        """Delete an artifact to save space, ignoring failures.

        Many stores deny it, some with an error that MLflow retries for minutes, so it has a short timeout.
        """
        with suppress(StoreError):
            transfer_artifacts(
                self.artifact_uri,
                lambda: self._create_repository().delete_artifacts(artifact_path),
                timeouts.SHUTDOWN_TIMEOUT,
            )

    def relocate_paths(self, paths: Iterable[Path]) -> list[Path]:
        """Map paths that this run recorded to their locations after later moves or copies of the store."""
        return store.relocate_paths(paths, self._start_time)

    @contextmanager
    def terminate_on_exit(self) -> Iterator[None]:
        """Mark the run FINISHED when the block exits, or FAILED if the block raises."""
        status = "FAILED"
        try:
            yield
            status = "FINISHED"
        finally:
            self.set_status(status)

    def set_status(self, status: str) -> None:
        if self._deferred_metrics:
            self.log()
        update_status = self._client.update_run if status == "RUNNING" else self._client.set_terminated
        store.send_request(lambda: update_status(self.id, status))
        self.status = status

    def delete(self) -> None:
        """Delete an interrupted trial's run. Without permission to delete, detach it from its study."""
        if not store.send_request(lambda: store.try_delete(lambda: self._client.delete_run(self.id))):
            name = self.tags.get(MLFLOW_RUN_NAME, "").removesuffix(_INTERRUPTED_SUFFIX) + _INTERRUPTED_SUFFIX
            self.log(tags={MLFLOW_RUN_NAME: name, _FORMER_PARENT_TAG: self.tags[PARENT_RUN_TAG]})
            store.send_request(
                lambda: self._client.delete_tag(self.id, PARENT_RUN_TAG)
            )  # This needs only EDIT.

    def _create_repository(self) -> ArtifactRepository:
        """Bypass the client's cache, which is keyed by run ID: a store and its copies share those IDs."""
        tracking_uri = self._client.tracking_uri
        return get_artifact_repository(
            add_databricks_profile_info_to_artifact_uri(self.artifact_uri, tracking_uri), tracking_uri
        )


def find_active_run() -> Run | None:
    """Return the caller's active run, unless it was deleted or is in another store."""
    try:
        return Run.open(run.info.run_id) if (run := active_run()) else None
    except StoreError:
        raise
    except MtlError:
        return None


@cache
def get_source_tags() -> dict[str, str]:
    """Return tags with mtl-core's version and, in a checkout, its Git commit."""
    tags = {"mtl.version": VERSION}
    project_root = Path(__file__).parents[2]
    if (project_root / ".git").exists() and (commit := get_git_commit(str(project_root))):
        tags[MLFLOW_GIT_COMMIT] = commit
    return tags


def _format_param(value: object) -> str:
    return (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))[:_MAX_VALUE_LENGTH]
