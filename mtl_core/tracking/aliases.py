"""Selecting and moving a registered model's aliases. Callers that move one hold `lock_aliases`."""

import re

from mlflow import MlflowClient

from mtl_core.errors import MtlError, StoreError
from mtl_core.runtime import progress
from mtl_core.tracking import store
from mtl_core.tracking.version_tags import (
    PREVIOUS_CHAMPION_TAG,
    UNDEPLOYABLE_TAG,
    format_version_scores,
    is_synthetic,
)
from mtl_core.tracking.versions import list_versions

CHAMPION = "champion"
CHALLENGER = "challenger"


def validate_alias(alias: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,255}", alias) or re.fullmatch(r"(?i)latest|v\d+", alias):
        raise MtlError(
            f"{alias!r} can't be an alias. Use letters, digits, - and _, as in 'staging'. "
            "MLflow reserves 'latest', 'v1', 'v2' and so on."
        )


def get_aliases(client: MlflowClient, name: str) -> dict[str, int]:
    return {alias: int(number) for alias, number in client.get_registered_model(name).aliases.items()}


def select_default_alias(client: MlflowClient, name: str, number: int) -> str | None:
    """Select by version number: the store assigns each once, so concurrent studies can't both be first."""
    eligible, superseded = _classify_versions(client, name)
    aliases = get_aliases(client, name)
    if number not in eligible or number in aliases.values():
        return None
    if number == eligible[0] and (CHAMPION not in aliases or aliases[CHAMPION] in superseded):
        return CHAMPION
    return CHALLENGER if aliases.get(CHALLENGER, 0) < number else None


def set_alias(client: MlflowClient, name: str, number: int, alias: str) -> str:
    """Move `alias` in one write, and return a sentence on the version that lost it, if there is one.

    A failure after that write is only logged, since the alias has moved.
    """
    previous_number, alias_note = get_aliases(client, name).get(alias), ""
    if previous_number not in (None, number):
        previous, current = (_describe_version(client, name, str(item)) for item in (previous_number, number))
        alias_note = f"@{alias} moved from {previous} to {current}."
        if alias == CHAMPION:
            tag = (PREVIOUS_CHAMPION_TAG, str(previous_number))
            store.send_with_retries(lambda: client.set_model_version_tag(name, str(number), *tag))
    store.send_with_retries(lambda: client.set_registered_model_alias(name, alias, str(number)))
    if alias == CHAMPION:
        try:
            note = store.send_with_retries(lambda: _release_challenger(client, name, number, previous_number))
        except StoreError as error:
            note = f"Version {number} is @{CHAMPION} now, and may still be @{CHALLENGER} too. {error}"
        if note:
            progress.log_info(note)
    return alias_note


def _describe_version(client: MlflowClient, name: str, number: str) -> str:
    scores = format_version_scores(client.get_model_version(name, number))
    return f"version {number} ({scores})" if scores else f"version {number}"


def _classify_versions(client: MlflowClient, name: str) -> tuple[list[int], set[int]]:
    """Return the versions eligible for an alias, ascending, and synthetic ones that a real one supersedes."""
    versions = {int(version.version): version for version in list_versions(client, name)}
    candidates = [number for number, version in versions.items() if not is_synthetic(version)] or list(
        versions
    )
    eligible = [number for number in candidates if UNDEPLOYABLE_TAG not in versions[number].tags]
    return eligible, versions.keys() - candidates


def _release_challenger(client: MlflowClient, name: str, number: int, previous_champion: int | None) -> str:
    """Remove @challenger from version `number`, and return a note for the user or an empty string.

    A user without permission to delete an alias may still move it to another version.
    """
    if get_aliases(client, name).get(CHALLENGER) != number:
        return ""
    if store.try_delete(lambda: client.delete_registered_model_alias(name, CHALLENGER)):
        return ""
    reason = f"The registry wouldn't delete @{CHALLENGER}"
    eligible, superseded = _classify_versions(client, name)
    for candidate in (previous_champion, *reversed(eligible)):
        if candidate not in (None, number, *superseded):
            client.set_registered_model_alias(name, CHALLENGER, str(candidate))
            return f"{reason}, so it has moved to version {candidate}."
    return f"{reason}, and no other version is fit for it, so version {number} has both aliases."
