"""The Optuna storage of a study: a journal file on one machine, or a database across several."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, override

from filelock import FileLock
from optuna.exceptions import StorageInternalError
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend
from sqlalchemy.exc import SQLAlchemyError

from mtl_core.errors import StoreError
from mtl_core.runtime import timeouts

type StorageLocation = Path | str  # a journal file, or a database URL


class _JournalLock:
    """A lock that the operating system releases. Optuna's own are files that outlive a killed process."""

    def __init__(self, journal: Path) -> None:
        self._lock = FileLock(journal.with_suffix(".writing"))

    def acquire(self) -> bool:
        self._lock.acquire()
        return True

    def release(self) -> None:
        self._lock.release()


class _CancellableRDBStorage(RDBStorage):
    @override
    def set_trial_intermediate_value(self, trial_id: int, step: int, intermediate_value: float) -> None:
        # This is the call in which a running trial meets a database that has stopped responding.
        timeouts.call_interruptibly(
            partial(super().set_trial_intermediate_value, trial_id, step, intermediate_value)
        )


def open_storage(location: StorageLocation) -> BaseStorage:
    with translate_storage_errors():
        if isinstance(location, str):
            url = location.replace("postgresql://", "postgresql+psycopg://", 1)
            return _CancellableRDBStorage(url, engine_kwargs={"pool_pre_ping": True})
        location.parent.mkdir(parents=True, exist_ok=True)
        lock: Any = _JournalLock(location)  # Optuna's base class for locks is private.
        return JournalStorage(JournalFileBackend(str(location), lock))


def repair_journal(location: StorageLocation) -> None:
    """Truncate the partial line that a full disk leaves. Call it only while no worker is running."""
    if isinstance(location, Path) and location.is_file():
        with translate_storage_errors(), location.open("rb+") as journal:
            journal.truncate(journal.read().rfind(b"\n") + 1)


@contextmanager
def translate_storage_errors() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise StoreError(
            f'MTL_STORAGE needs a driver: {error} For PostgreSQL: pip install "psycopg[binary]"'
        ) from None
    except (OSError, SQLAlchemyError, StorageInternalError) as error:
        cause = str(getattr(error, "orig", None) or error).partition("\n")[0]
        raise StoreError(
            f"The study can't be stored: {cause}. Check the disk, or MTL_STORAGE if it is set."
        ) from None
