"""Combine the listings of a repeated `--data` into one."""

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import accumulate, chain, groupby, pairwise, product
from pathlib import Path

from mtl_core.data.readers.column_roles import IGNORABLE_ROLES, infer_column_role
from mtl_core.data.readers.listing import SELECTED_BY_CHECK, ImageEntry, Listing, concatenate_listings
from mtl_core.data.readers.tag_syntax import unify_tag_syntax
from mtl_core.data.readers.task_matching import match_tasks
from mtl_core.runtime.formatting import format_count, format_list
from mtl_core.runtime.text_normalization import normalize_text


def combine_listings(listings: list[Listing]) -> Listing:
    """Concatenate `listings`, and join their rows for one image. A later source's cell takes precedence."""
    if len(listings) == 1:
        return listings[0]
    # A batch has the columns of the data that it was selected for, but only those that were filled in.
    sources = [listing for listing in listings if not _is_batch(listing)] or listings
    reference = next((listing for listing in sources if listing.has_header), sources[0])
    aligned = [_align_columns(listing, reference) for listing in listings]
    combined = concatenate_listings(aligned, listings[0].source)
    spans = list(pairwise(accumulate((len(listing.entries) for listing in listings), initial=0)))
    columns = {
        name: list(chain(*unify_tag_syntax([cells[start:end] for start, end in spans])))
        for name, cells in combined.columns.items()
    }
    sizes = format_list((f"{listing.source.name} ({len(listing.entries):,})" for listing in listings), 20)
    notes = [f"Combined the rows of {sizes}."]
    for listing in aligned:
        missing = [name for name in columns if not listing.find_column(name)]
        if missing and not _is_batch(listing):
            notes.append(f"{listing.source.name} has no column {format_list(missing)}.")
    joined = _join_repeated_images(replace(combined, columns=columns), notes)
    return replace(
        joined,
        has_header=reference.has_header,
        side_files=tuple(file for listing in listings for file in listing.side_files),
        notes=[*notes, *combined.notes],
    )


def _is_batch(listing: Listing) -> bool:
    return all(entry.selected_by for entry in listing.entries)


def _align_columns(listing: Listing, reference: Listing) -> Listing:
    """Name the generated columns of `listing` after the columns of `reference` that have the same labels."""
    if listing.has_header or _is_batch(listing) or listing.columns.keys() == reference.columns.keys():
        return listing
    labels_by_column = {
        name: set(cells)
        for name, cells in reference.columns.items()
        if infer_column_role(cells) not in IGNORABLE_ROLES
    }
    notes = list(listing.notes)
    columns, _ = match_tasks(listing, labels_by_column or reference.columns, notes, by_name=False)
    return replace(listing, columns={name: list(cells) for name, cells in columns.items()}, notes=notes)


def _join_repeated_images(listing: Listing, notes: list[str]) -> Listing:
    """Join each image's rows from different tables, unless their splits differ. Appends to `notes`."""
    if not listing.has_repeated_images:
        return listing
    indices_by_path: dict[Path, list[int]] = defaultdict(list)
    for index, entry in enumerate(listing.entries):
        indices_by_path[entry.path].append(index)
    joiner, kept_indices = _RowJoiner(listing), []
    for indices in indices_by_path.values():
        joined: list[int] = []
        for _, table_indices in groupby(indices, lambda index: listing.entries[index].table):
            joined = joiner.join_rows(joined, list(table_indices))
        kept_indices += joined
    if joined_count := len(listing.entries) - len(kept_indices):
        notes.append(
            f"Joined {format_count(joined_count, 'row')} to another source's row for the same image."
        )
    notes += [
        f"{table_name} replaced {format_count(count, 'earlier value')} of {column}."
        for (table_name, column), count in joiner.replacement_counts.items()
    ]
    return replace(listing, entries=joiner.entries, columns=joiner.columns).select_rows(sorted(kept_indices))


class _RowJoiner:
    """A mutable copy of a listing's rows. A table in long format has several rows for one image."""

    def __init__(self, listing: Listing) -> None:
        self.entries = list(listing.entries)
        self.columns = {name: list(cells) for name, cells in listing.columns.items()}
        self.replacement_counts: Counter[tuple[str, str]] = Counter()  # by table name and column

    def join_rows(self, earlier: list[int], later: list[int]) -> list[int]:
        """Join a `later` table's rows for an image to the `earlier` ones, and return the rows that remain."""
        if not earlier or len({self.entries[index].split for index in (*earlier, *later)} - {""}) > 1:
            return [*earlier, *later]
        kept = earlier if len(later) == 1 else later if len(earlier) == 1 else [*earlier, *later]
        later_table = self.entries[later[0]].table
        for name, cells in self.columns.items():
            old_values, new_values = (
                {normalize_text(cells[index]) for index in indices} - {""} for indices in (earlier, later)
            )
            if name.startswith("Unnamed: ") or old_values == new_values:
                continue
            if old_values and new_values and later_table:
                self.replacement_counts[later_table.name, name] += 1
            winners = later if new_values else earlier
            for index in set(kept).difference(winners):
                cells[index] = cells[winners[0]] if len(winners) == 1 else ""
        for index, other_index in product(kept, (earlier[0], later[0])):
            self.entries[index] = _join_entries(self.entries[index], self.entries[other_index])
        return kept


def _join_entries(entry: ImageEntry, other: ImageEntry) -> ImageEntry:
    """Give `entry` the split and the selection method of `other`. A correction changes neither."""
    is_method_inherited = other.is_training_only or not (
        entry.is_training_only or other.selected_by in ("", SELECTED_BY_CHECK)
    )
    return replace(
        entry,
        split=entry.split or other.split,
        selected_by=other.selected_by if is_method_inherited else entry.selected_by,
    )
