"""`mtl clean`: delete pruned trials, old versions and half-logged models from the store."""

import shlex
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from mtl_core.errors import MtlError, redact_credentials
from mtl_core.runtime.formatting import format_byte_size, format_count
from mtl_core.runtime.result import Result
from mtl_core.settings.commands import CleanSettings
from mtl_core.tracking import store
from mtl_core.tracking.cleanup import Deletion, apply_deletions, find_deletions
from mtl_core.tracking.owned_files import measure_directory
from mtl_core.tracking.verbosity import silence_mlflow


@dataclass(frozen=True, kw_only=True)
class CleanItem:
    category: str  # "pruned trial", "old version" or "half-logged model"
    id: str  # a run ID, a version's URI or a logged model's ID
    parent_name: str  # of its study or registered model
    byte_count: int | None  # None if its files stay, because another store or version may use them


@dataclass(frozen=True, kw_only=True)
class CleanResult(Result):
    tracking_uri: str
    deleted: bool  # False for a listing
    items: list[CleanItem]
    skipped: list[CleanItem]  # listed, but then in use or refused by the store
    purge_command: str | None = None  # for a server's administrator: it deletes the files that stay

    @property
    def byte_count(self) -> int:
        """The size of the items' files."""
        return sum(item.byte_count or 0 for item in self.items)

    def format_summary(self) -> list[str]:
        lines = [f"Nothing to delete in {self.tracking_uri}."]
        if self.items:
            heading = f"{'Deleted' if self.deleted else 'To delete'} from {self.tracking_uri}:"
            lines = [heading, *_format_items(self.items), f"Total: {format_byte_size(self.byte_count)}"]
        if self.items and self.purge_command:
            lines += [
                "This frees no space yet. The store's administrator can purge everything that any user has "
                "deleted, if no other store shares its files:",
                f"  {self.purge_command}",
            ]
        elif any(item.byte_count is None for item in self.items):
            lines.append(
                "Files stay if another version or store may use them: in a bucket, outside "
                "this store's mlruns directory, or named by another database beside it."
            )
        if self.skipped:
            lines += ["Skipped, because they are in use or the store refused:", *_format_items(self.skipped)]
        return lines


@silence_mlflow()
def run_clean(settings: CleanSettings, confirm: Callable[[CleanResult], bool]) -> CleanResult:
    """List what can be deleted, and delete it if `confirm(listing)` is true."""
    store.prepare_store(must_exist=True)
    tracking_uri = redact_credentials(store.get_tracking_uri())
    if settings.name is None and not store.get_sqlite_database():
        raise MtlError(
            f"The store at {tracking_uri} may hold other users' models. Name yours: mtl clean --name NAME"
        )
    items = {deletion: _build_item(deletion) for deletion in find_deletions(settings.keep, settings.name)}
    purge_command = f"mlflow gc --tracking-uri {shlex.quote(tracking_uri)} --backend-store-uri DATABASE_URI"
    listing = CleanResult(
        tracking_uri=tracking_uri,
        deleted=False,
        items=list(items.values()),
        skipped=[],
        purge_command=None if store.get_sqlite_database() else purge_command,
    )
    if not items or not confirm(listing):
        return listing
    # The store may have changed while the prompt was open.
    confirmed = [deletion for deletion in find_deletions(settings.keep, settings.name) if deletion in items]
    deleted_items = [items.pop(deletion) for deletion in apply_deletions(confirmed)]
    return replace(listing, deleted=True, items=deleted_items, skipped=list(items.values()))


def _build_item(deletion: Deletion) -> CleanItem:
    return CleanItem(
        category=deletion.category,
        id=deletion.id,
        parent_name=deletion.parent_name,
        byte_count=measure_directory(deletion.directory) if deletion.directory else None,
    )


def _format_items(items: Sequence[CleanItem]) -> list[str]:
    """Format a line for each version, and one for each study's trials or half-logged models."""
    groups = defaultdict(list)
    for item in items:
        groups[item.category, item.id if item.id.startswith("models:/") else item.parent_name].append(item)
    lines = []
    for (category, name), group in groups.items():
        sizes = [item.byte_count for item in group if item.byte_count is not None]
        size = format_byte_size(sum(sizes)) if sizes else "files stay"
        lines.append(f"  {size:>10}  {format_count(len(group), category)}: {name}")
    return lines
