"""Finding and deleting what a store no longer needs: old versions, half-logged models and pruned trials.

Studies, training runs, complete trials and ensembles are never deleted. They hold the splits, fingerprints
and weights that kept versions, resumed runs and later versions read.
"""

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar, override

import mlflow
from mlflow import MlflowClient
from mlflow.entities import LoggedModel, Run, ViewType
from mlflow.entities.model_registry import ModelVersion
from mlflow.store.entities import PagedList

from mtl_core.errors import MtlError
from mtl_core.runtime.formatting import format_list
from mtl_core.tracking import store
from mtl_core.tracking.aliases import CHAMPION, get_aliases
from mtl_core.tracking.command_runs import RUN_TYPE_TAG
from mtl_core.tracking.locks import is_run_in_use, lock_aliases
from mtl_core.tracking.models.saving import ROOT_RUN_TAG
from mtl_core.tracking.owned_files import OwnedFiles, delete_directory
from mtl_core.tracking.runs import PARENT_RUN_TAG, get_study_run_id
from mtl_core.tracking.version_tags import PREVIOUS_CHAMPION_TAG, REGISTERED_TAG
from mtl_core.tracking.versions import search_versions

_MAX_UPLOAD_DURATION = 24 * 3600  # seconds
_PAGE_SIZE = 1000


@dataclass(frozen=True, kw_only=True)
class Deletion(ABC):
    """A record of the store that can be deleted, with its files."""

    category: ClassVar[str]
    id: str
    parent_name: str  # of its study or registered model
    root_run_id: str  # of the study or the training run that it belongs to
    directory: Path | None  # None if its files aren't this store's to delete

    @abstractmethod
    def apply(self, client: MlflowClient) -> bool:
        """Delete it. Return False if the store refuses, or if it has come into use."""

    def _delete_files(self) -> None:
        if self.directory:
            delete_directory(self.directory)


@dataclass(frozen=True, kw_only=True)
class _TrialDeletion(Deletion):
    category = "pruned trial"
    is_active: bool

    @override
    def apply(self, client: MlflowClient) -> bool:
        if self.is_active and not store.try_delete(lambda: client.delete_run(self.id)):
            return False
        self._delete_files()
        return True


@dataclass(frozen=True, kw_only=True)
class _ModelDeletion(Deletion):
    category = "half-logged model"

    @override
    def apply(self, client: MlflowClient) -> bool:
        self._delete_files()  # First, because no search finds a deleted model again.
        return store.try_delete(lambda: client.delete_logged_model(self.id))


@dataclass(frozen=True, kw_only=True)
class _VersionDeletion(Deletion):
    category = "old version"
    number: int
    model_id: str | None  # None if its logged model has to stay

    @override
    def apply(self, client: MlflowClient) -> bool:
        name = self.parent_name
        with lock_aliases(client, name):
            if self.number in _find_aliased_numbers(client, name):
                return False
            if not store.try_delete(lambda: client.delete_model_version(name, str(self.number))):
                return False
        if model_id := self.model_id:
            # If this is interrupted, the next call finds a half-logged model, which no resumed run reuses.
            client.finalize_logged_model(model_id, "FAILED")
            self._delete_files()
            store.try_delete(lambda: client.delete_logged_model(model_id))
        return True


def find_deletions(keep_count: int, name: str | None) -> list[Deletion]:
    """List what can be deleted. `name` restricts it to that registered model and its versions' studies."""
    with store.translate_store_errors():
        snapshot = _StoreSnapshot(MlflowClient(), name)
        old_versions = snapshot.select_old_versions(keep_count)
        return [
            *snapshot.iter_version_deletions(old_versions),
            *snapshot.iter_model_deletions(),
            *snapshot.iter_trial_deletions(),
        ]


def apply_deletions(deletions: Iterable[Deletion]) -> list[Deletion]:
    """Apply those `deletions` whose runs are still not in use, and return those that succeeded."""
    with store.translate_store_errors():
        client = MlflowClient()
        return [
            deletion
            for deletion in deletions
            if not is_run_in_use(deletion.root_run_id) and deletion.apply(client)
        ]


class _StoreSnapshot:
    """The runs, logged models and versions of the store, read once."""

    def __init__(self, client: MlflowClient, name: str | None) -> None:
        self._client, self._name, self._files = client, name, OwnedFiles()
        experiments = store.fetch_all_pages(lambda token: client.search_experiments(page_token=token))
        self._runs: dict[str, Run] = {}
        self._models: dict[str, LoggedModel] = {}
        for experiment in experiments:
            ids, run_filter = [experiment.experiment_id], f"tags.`{RUN_TYPE_TAG}` != ''"
            search_runs = partial(client.search_runs, ids, run_filter, ViewType.ALL, _PAGE_SIZE, None)
            self._runs |= {run.info.run_id: run for run in store.fetch_all_pages(search_runs)}
            models = store.fetch_all_pages(partial(_search_models, client, ids))
            self._models |= {model.model_id: model for model in models}
        self._versions = search_versions(client, "")
        if name and name not in (names := sorted({version.name for version in self._versions})):
            raise MtlError(f"--name {name!r} has no versions. Choose from: {format_list(names, 20)}.")
        named_run_ids = (version.run_id or "" for version in self._versions if version.name == name)
        self._named_root_ids = set(map(self._get_root_id, named_run_ids))

    def select_old_versions(self, keep_count: int) -> list[ModelVersion]:
        """Select the versions that mtl-core registered and that nothing refers to, but not the newest."""
        if not (store.is_registry_in_same_file() or mlflow.get_registry_uri() == mlflow.get_tracking_uri()):
            return []  # A separate registry may also serve the store that this one was copied from.
        sources, versions_by_name = {version.source for version in self._versions}, defaultdict(list)
        for version in self._versions:
            if REGISTERED_TAG in version.tags and self._name in (None, version.name):
                versions_by_name[version.name].append(version)
        old_versions: list[ModelVersion] = []
        for name, versions in versions_by_name.items():
            aliased_numbers = _find_aliased_numbers(self._client, name)
            old_versions += (
                version
                for version in versions[:-keep_count]
                if int(version.version) not in aliased_numbers
                and version.current_stage in (None, "None", "Archived")
                and _format_uri(version) not in sources
                and not self._is_in_use(version.run_id or "")
            )
        return old_versions

    def iter_version_deletions(self, old_versions: Sequence[ModelVersion]) -> Iterator[Deletion]:
        """Yield each version, with its logged model unless another version loads that too."""
        for version in old_versions:
            model = self._models.get(str(version.source).removeprefix("models:/"))
            if model and (ROOT_RUN_TAG not in model.tags or self._count_versions(model) > 1):
                model = None
            yield _VersionDeletion(
                id=_format_uri(version),
                parent_name=version.name,
                root_run_id=self._get_root_id(version.run_id or ""),
                number=int(version.version),
                model_id=model.model_id if model else None,
                directory=self._find_model_directory(model) if model else None,
            )

    def iter_model_deletions(self) -> Iterator[Deletion]:
        for model in self._models.values():
            root_id = model.tags.get(ROOT_RUN_TAG)
            if not root_id or model.status == "READY" or not self._is_in_scope(root_id):
                continue
            # Another machine's upload shows in no lock here.
            is_recent = time.time() - model.creation_timestamp / 1000 < _MAX_UPLOAD_DURATION
            may_be_uploading = model.status == "PENDING" and is_recent and not store.get_sqlite_database()
            if not (
                may_be_uploading
                or self._is_in_use(model.source_run_id or root_id)
                or self._count_versions(model)
            ):
                yield _ModelDeletion(
                    id=model.model_id,
                    parent_name=self._describe_run(root_id),
                    root_run_id=root_id,
                    directory=self._find_model_directory(model),
                )

    def iter_trial_deletions(self) -> Iterator[Deletion]:
        """Yield the pruned trials of finished studies, and attempts that a resumed study has replaced."""
        referenced_ids = {
            *(version.run_id for version in self._versions),
            *(model.source_run_id for model in self._models.values() if model.status == "READY"),
            *(run.data.params.get("start_from") for run in self._runs.values()),
        }
        for run_id, run in self._runs.items():
            study = self._runs.get(run.data.tags.get(PARENT_RUN_TAG, ""))
            if (
                run.data.tags[RUN_TYPE_TAG] != "trial"
                or run.data.tags.get("state") not in ("pruned", "interrupted")
                or run_id in referenced_ids
                or study is None
                or study.info.status != "FINISHED"
                or not self._is_in_scope(study.info.run_id)
            ):
                continue
            directory = self._files.find_directory(run_id, run.info.artifact_uri)
            is_active = run.info.lifecycle_stage == "active"
            if (is_active or (directory and directory.exists())) and not self._is_in_use(run_id):
                yield _TrialDeletion(
                    id=run_id,
                    parent_name=self._describe_run(study.info.run_id),
                    root_run_id=study.info.run_id,
                    directory=directory,
                    is_active=is_active,
                )

    def _find_model_directory(self, model: LoggedModel) -> Path | None:
        return self._files.find_directory(model.model_id, model.artifact_location)

    def _get_root_id(self, run_id: str) -> str:
        run = self._runs.get(run_id)
        return get_study_run_id(run_id, run.data.tags) if run else run_id

    def _is_in_scope(self, root_id: str) -> bool:
        return self._name is None or root_id in self._named_root_ids

    def _is_in_use(self, run_id: str) -> bool:
        """A local store's locks are exact. Elsewhere, the status stands for other machines' commands."""
        root_id = self._get_root_id(run_id)
        is_running = root_id in self._runs and self._runs[root_id].info.status == "RUNNING"
        return (is_running and not store.get_sqlite_database()) or is_run_in_use(root_id)

    def _count_versions(self, model: LoggedModel) -> int:
        """Count the versions that may load `model`: by its ID or location, or through `runs:/`."""
        run_uri = f"runs:/{model.source_run_id}/"
        return sum(
            model.model_id in str(version.source)
            or model.model_id == version.model_id
            or (model.status == "READY" and str(version.source).startswith(run_uri))
            for version in self._versions
        )

    def _describe_run(self, run_id: str) -> str:
        return f"{self._runs[run_id].info.run_name} ({run_id[:8]})" if run_id in self._runs else run_id


def _find_aliased_numbers(client: MlflowClient, name: str) -> set[int]:
    """Return the versions that have an alias, and the one that a rollback of the champion restores."""
    aliases = get_aliases(client, name)
    numbers = set(aliases.values())
    if champion := aliases.get(CHAMPION):
        # Earlier releases and the MLflow UI don't record the previous champion.
        previous = client.get_model_version(name, str(champion)).tags.get(PREVIOUS_CHAMPION_TAG)
        numbers.add(int(previous) if previous and previous.isdecimal() else champion - 1)
    return numbers


def _search_models(
    client: MlflowClient, experiment_ids: list[str], token: str | None
) -> PagedList[LoggedModel]:
    return client.search_logged_models(experiment_ids, page_token=token)


def _format_uri(version: ModelVersion) -> str:
    return f"models:/{version.name}/{version.version}"
