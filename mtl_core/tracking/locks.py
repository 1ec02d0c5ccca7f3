"""Locks between processes that share a store: on a model's aliases, and on the runs that commands use."""

import random
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import mlflow
from filelock import FileLock, Timeout
from mlflow import MlflowClient

from mtl_core.errors import StoreError
from mtl_core.tracking import store
from mtl_core.tracking.sqlite import STUDIES_DIRECTORY, SqliteDatabase

_LOCK_TAG_PREFIX = "mtl.alias_lock."
_HELD = "held"
_LEASE_DURATION = 60.0  # seconds; a holder sends only a few requests
_MAX_BACKOFF = 0.5  # seconds


@contextmanager
def lock_aliases(client: MlflowClient, name: str) -> Iterator[None]:
    """Exclude other holders for the registered model `name`. MLflow has no conditional write of an alias."""
    if database := SqliteDatabase.from_uri(mlflow.get_registry_uri()):
        with FileLock(database.root / STUDIES_DIRECTORY / f"{database.path.name}.aliases.lock"):
            yield
    else:
        with lock_with_tags(client, name):
            yield


@contextmanager
def lock_with_tags(
    client: MlflowClient, name: str, lease_duration: float = _LEASE_DURATION
) -> Iterator[None]:
    """Lock across machines: set a tag, then read the tags, and back off if another process has set one.

    Of two processes that write before they read, at least one sees the other. A tag that stays set for
    `lease_duration` seconds of waiting belongs to a killed process, and is cleared.
    """
    waited_by_key: defaultdict[str, float] = defaultdict(float)

    def list_held_keys() -> list[str]:
        tags = client.get_registered_model(name).tags
        return [key for key, value in tags.items() if key.startswith(_LOCK_TAG_PREFIX) and value == _HELD]

    def clear_tag(key: str) -> None:
        # Deleting a tag may need MANAGE, and overwriting it only EDIT.
        if not store.try_delete(lambda: client.delete_registered_model_tag(name, key)):
            client.set_registered_model_tag(name, key, "")

    def release_tag(key: str) -> None:
        with suppress(StoreError):  # The lease expires, and the caller's write may have succeeded.
            store.send_with_retries(lambda: clear_tag(key))

    while True:
        if not (held_keys := list_held_keys()):
            lock_key = _LOCK_TAG_PREFIX + uuid.uuid4().hex
            try:
                client.set_registered_model_tag(name, lock_key, _HELD)
                if list_held_keys() == [lock_key]:
                    yield
                    return
            finally:
                release_tag(lock_key)
        delay = random.SystemRandom().uniform(0, _MAX_BACKOFF)  # Seeded generators would collide again.
        time.sleep(delay)
        for key in held_keys:
            waited_by_key[key] += delay
            if waited_by_key[key] > lease_duration:
                clear_tag(key)


def get_run_lock_path(run_id: str) -> Path:
    """Return the file that the one process which trains in the run locks."""
    return store.get_studies_directory() / f"{run_id}.lock"


@contextmanager
def mark_run_in_use(run_id: str) -> Iterator[None]:
    """Make `is_run_in_use` true during the block, without excluding other users of the run."""
    path = get_run_lock_path(f"{run_id}.{uuid.uuid4().hex}")
    with ExitStack() as stack:
        with suppress(OSError):  # A client of a server may have no writable data directory.
            stack.callback(_remove_lock_file, path)
            stack.enter_context(FileLock(path))
        yield


def is_run_in_use(run_id: str) -> bool:
    """Return whether a process on this machine trains in the run, or has marked it."""
    lock_path = get_run_lock_path(run_id)
    for path in lock_path.parent.glob(f"{run_id}.*lock"):
        try:
            with FileLock(path, timeout=0):
                pass
        except Timeout, PermissionError:
            return True
    return False


def _remove_lock_file(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
