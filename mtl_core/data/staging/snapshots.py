"""Saving and restoring the stage of an in-memory table, by the URL that represents it in settings."""

import zipfile
from pathlib import Path

from mtl_core.data.staging.names import split_untrusted_path
from mtl_core.data.staging.origins import Origin
from mtl_core.data.staging.stage import Stage
from mtl_core.errors import MtlError, StoreError
from mtl_core.settings.types import IN_MEMORY_URL_PREFIX
from mtl_core.storage.stage_snapshots import (
    DISPOSABLE_MARKER,
    ORIGIN_FILE,
    get_snapshot_path,
    get_user_snapshot_directory,
    write_snapshot,
)

_PASS_AGAIN_ADVICE = (
    "Pass it again, as in mtl_core.tune(table, resume=RUN_ID) or mtl_core.register(RUN_ID, data=table), and "
    "likewise any val= and test=."
)


def resolve_in_memory_url(url: str) -> Path:
    """Return the staged table for a URL from `stage_in_memory`. Raise an `MtlError` if it has no copy."""
    key, name = _parse_url(url)
    if not restore_in_memory_table(url, get_user_snapshot_directory()):
        raise MtlError(
            f"The data was an in-memory table ({name}), and this machine has no copy of it. "
            f"{_PASS_AGAIN_ADVICE}"
        )
    return Stage(key).directory / name


def save_in_memory_table(url: str, snapshot_directory: Path) -> None:
    """Write the table's snapshot to `snapshot_directory`, unless it is there already."""
    table = resolve_in_memory_url(url)
    try:
        write_snapshot(table.parent, snapshot_directory)
    except OSError as error:
        raise StoreError(
            f"The {table.name} can't be saved in {snapshot_directory}: {error.strerror}. Free some space "
            "there, or write it to a Parquet file and pass that."
        ) from None


def restore_in_memory_table(url: str, snapshot_directory: Path) -> bool:
    """Stage the table from its snapshot if the cache lacks it. Return whether it is staged."""
    with Stage(_parse_url(url)[0]).lock() as stage:
        if stage.is_complete():
            return True
        snapshot_path = get_snapshot_path(snapshot_directory, stage.directory)
        if not snapshot_path.is_file():
            return False
        try:
            with zipfile.ZipFile(snapshot_path) as snapshot, stage.rebuild():
                _extract_snapshot(snapshot, stage)
        except (zipfile.BadZipFile, EOFError, KeyError, ValueError) as error:
            raise MtlError(
                f"The table's copy {snapshot_path} is corrupt ({error}). Delete it. {_PASS_AGAIN_ADVICE}"
            ) from None
    return True


def _extract_snapshot(snapshot: zipfile.ZipFile, stage: Stage) -> None:
    stage.reserve_space(sum(member.file_size for member in snapshot.infolist()))
    stage.write_origin(Origin.from_json(snapshot.read(ORIGIN_FILE)))
    for name in snapshot.namelist():
        if name != ORIGIN_FILE and (parts := split_untrusted_path(name)):
            stage.write_file("/".join(parts), [snapshot.read(name)])
    (stage.directory / DISPOSABLE_MARKER).touch()


def _parse_url(url: str) -> tuple[str, str]:
    """Return the stage key and the table's name."""
    key, _, name = url.removeprefix(IN_MEMORY_URL_PREFIX).partition("/")
    return key, name
