"""The DataFrames and Datasets that runs train on, saved beside the study journals and never uploaded."""

from mtl_core.data.staging.snapshots import restore_in_memory_table, save_in_memory_table
from mtl_core.settings.data import DataSettings
from mtl_core.settings.types import IN_MEMORY_URL_PREFIX, list_locations
from mtl_core.storage.stage_snapshots import SNAPSHOT_DIRECTORY
from mtl_core.tracking import store


def save_tables(settings: DataSettings) -> None:
    """Save the in-memory tables in `settings` outside the cache."""
    for url in _list_table_urls(settings):
        save_in_memory_table(url, store.get_studies_directory() / SNAPSHOT_DIRECTORY)


def restore_tables(settings: DataSettings) -> None:
    """Stage the saved in-memory tables in `settings` that the cache no longer has."""
    for url in _list_table_urls(settings):
        restore_in_memory_table(url, store.get_studies_directory() / SNAPSHOT_DIRECTORY)


def _list_table_urls(settings: DataSettings) -> list[str]:
    locations = map(str, (*list_locations(settings.data), settings.val, settings.test))
    return [location for location in locations if location.startswith(IN_MEMORY_URL_PREFIX)]
