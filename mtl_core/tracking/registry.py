"""The registry's transactions: registering a version, and replacing the champion."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from mtl_core.inference.task import Task
from mtl_core.tracking import store, version_tags
from mtl_core.tracking.aliases import CHAMPION, get_aliases, select_default_alias, set_alias, validate_alias
from mtl_core.tracking.locks import lock_aliases
from mtl_core.tracking.model_names import (
    require_only_synthetic_versions,
    require_same_tasks,
    require_valid_name,
)
from mtl_core.tracking.version_tags import (
    DUPLICATE_TAG,
    REGISTERED_TAG,
    UNDEPLOYABLE_TAG,
    is_synthetic,
)
from mtl_core.tracking.versions import Version, list_versions

_WRITE_PROBE_TAG = "mtl.write_check"
_NOT_FOUND = "RESOURCE_DOES_NOT_EXIST"
_ALREADY_EXISTS = "RESOURCE_ALREADY_EXISTS"
_MAX_DESCRIPTION_LENGTH = 5000


def validate_model_name(name: str, tasks: Sequence[Task], synthetic: bool = False) -> None:
    """Raise, before training, any error that `register_model` would raise after it.

    Only a write proves that the registry is writable. If it shares a file with the runs, starting a run is
    that write. Otherwise a new registered model is created now, and remains even if it never gets a version.
    """

    def probe_registry(client: MlflowClient) -> None:
        if _validate_existing_model(client, name, tasks, synthetic):
            client.set_registered_model_tag(name, _WRITE_PROBE_TAG, "")
            store.try_delete(lambda: client.delete_registered_model_tag(name, _WRITE_PROBE_TAG))
        elif not store.is_registry_in_same_file():
            with _suppress_error_code(_ALREADY_EXISTS):
                client.create_registered_model(name)

    with _open_registry(name) as client:
        store.require_logged_model_support()
        store.send_with_retries(lambda: probe_registry(client))


def register_model(
    model_uri: str,
    *,
    name: str,
    run_id: str,
    tasks: Sequence[Task],
    scores: Mapping[str, object],
    description: str,
    score_tags: Mapping[str, str] = {},
    alias: str | None = None,
    deployable: bool = True,
    synthetic: bool = False,
) -> Version:
    """Register the run's model as a version of `name`. If not `deployable`, it gets no default alias.

    A run has at most one version per name. A repeated call completes an interrupted one, and otherwise moves
    no alias except `alias`.
    """
    if alias is not None:
        validate_alias(alias)
    tags = {**score_tags, **version_tags.build_metadata_tags(tasks, scores, synthetic)}
    if not deployable:
        tags[UNDEPLOYABLE_TAG] = "true"
    model_id = match[1] if (match := re.fullmatch("models:/([^/@]+)", model_uri)) else None

    def get_or_create_version(client: MlflowClient) -> Version:
        if not _validate_existing_model(client, name, tasks, synthetic):
            with _suppress_error_code(_ALREADY_EXISTS):
                client.create_registered_model(name)
        if not list_versions(client, name, run_id):
            client.create_model_version(
                name,
                model_uri,
                run_id,
                tags=tags,
                description=description[:_MAX_DESCRIPTION_LENGTH],
                await_creation_for=0,  # A version is ready immediately, and waiting logs a message.
                model_id=model_id,
            )
        version = _deduplicate_versions(client, name, run_id)
        if model_id:
            model_tags = client.get_logged_model(model_id).tags
            list_tag = version_tags.build_version_list_tag(model_tags, name, int(version.version))
            client.set_logged_model_tags(model_id, list_tag)
        return _complete_registration(client, version, alias)

    with _open_registry(name) as client:
        return store.send_with_retries(lambda: get_or_create_version(client))


def find_version(name: str, run_id: str) -> Version | None:
    """Return the run's version of `name`, or None if its registration is missing or incomplete."""
    with _open_registry(name) as client:
        versions = list_versions(client, name, run_id)
        if len(versions) != 1 or REGISTERED_TAG not in versions[0].tags:
            return None
        return _get_version(client, name, int(versions[0].version))


def get_champion(name: str) -> Version | None:
    with _open_registry(name) as client, _suppress_error_code(_NOT_FOUND):
        if number := get_aliases(client, name).get(CHAMPION):
            return _get_version(client, name, number)
    return None


def promote_version(version: Version) -> Version:
    """Make `version` the champion. A repeated call completes an interrupted one."""
    with _open_registry(version.name) as client, lock_aliases(client, version.name):
        return _set_champion(client, version)


def replace_champion(version: Version, *, expected: Version | None) -> Version | None:
    """Make `version` the champion if `expected` still is. Otherwise change nothing, and return None."""
    with _open_registry(version.name) as client, lock_aliases(client, version.name):
        if get_aliases(client, version.name).get(CHAMPION) != (expected.number if expected else None):
            return None
        return _set_champion(client, version)


@contextmanager
def _open_registry(name: str) -> Iterator[MlflowClient]:
    require_valid_name(name)
    store.reject_unity_catalog()
    with store.translate_store_errors():
        yield MlflowClient()


@contextmanager
def _suppress_error_code(error_code: str) -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        if error.error_code != error_code:
            raise


def _validate_existing_model(client: MlflowClient, name: str, tasks: Sequence[Task], synthetic: bool) -> bool:
    """Return whether `name` exists. Raise if its consumers expect other columns, or a model of real data."""
    if synthetic:
        require_only_synthetic_versions(client, name)
    with _suppress_error_code(_NOT_FOUND):
        for version in client.get_registered_model(name).latest_versions or []:
            require_same_tasks(name, version_tags.read_task_types(version), tasks)
        return True
    return False


def _get_version(client: MlflowClient, name: str, number: int, preferred_alias: str | None = None) -> Version:
    aliases = [alias for alias, target in get_aliases(client, name).items() if target == number]
    alias = min(aliases, key=lambda alias: (alias != preferred_alias, alias != CHAMPION, alias), default=None)
    return Version(name, number, f"models:/{name}/{number}", alias)


def _deduplicate_versions(client: MlflowClient, name: str, run_id: str) -> ModelVersion:
    """Return the run's first version, and remove any that a concurrent registration added."""
    first, *duplicates = list_versions(client, name, run_id)
    for duplicate in duplicates:
        if not store.try_delete(partial(client.delete_model_version, name, duplicate.version)):
            with _suppress_error_code(_NOT_FOUND):
                client.set_model_version_tag(name, duplicate.version, DUPLICATE_TAG, str(first.version))
    return first


def _complete_registration(client: MlflowClient, version: ModelVersion, alias: str | None) -> Version:
    name, number = version.name, int(version.version)
    with lock_aliases(client, name):
        if alias is None and REGISTERED_TAG not in version.tags:
            alias = select_default_alias(client, name, number)
        alias_note = "" if alias is None else set_alias(client, name, number, alias)
    client.set_model_version_tag(name, str(number), REGISTERED_TAG, "true")
    return replace(_get_version(client, name, number, preferred_alias=alias), alias_note=alias_note)


def _set_champion(client: MlflowClient, version: Version) -> Version:
    if is_synthetic(client.get_model_version(version.name, str(version.number))):
        require_only_synthetic_versions(client, version.name)
    alias_note = set_alias(client, version.name, version.number, CHAMPION)
    return replace(version, alias=CHAMPION, alias_note=alias_note)
