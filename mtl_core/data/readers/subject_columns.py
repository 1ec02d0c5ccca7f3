"""Resolve the `group` setting to subject columns, or list the candidates for detection."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from mtl_core.data.readers.file_name_parts import list_name_patterns
from mtl_core.data.readers.label_normalization import merge_spellings
from mtl_core.data.readers.listing import Listing
from mtl_core.data.readers.subject_detection import CandidateScreen, has_low_cardinality_codes
from mtl_core.data.records import SubjectCandidate, SubjectColumn
from mtl_core.errors import MtlError
from mtl_core.inference.task import Task
from mtl_core.runtime.formatting import format_list
from mtl_core.runtime.text_normalization import normalize_name, normalize_text
from mtl_core.settings.data import FILE_NAME_PREFIX, NO_GROUP, split_name_pattern

type SubjectCells = dict[SubjectColumn, list[str]]  # one cell per entry of the concatenated listings


def resolve_group_columns(listing: Listing, group: Sequence[str]) -> list[str]:
    """Return the columns, directory levels and name patterns in `group`, as `listing` spells them."""
    if tuple(group) == NO_GROUP:
        return []
    # The comma in `--group "Name, first"` may be part of one column name.
    for column in listing.columns:
        if list(map(normalize_name, column.split(","))) == list(map(normalize_name, group)):
            return [column]
    columns = []
    for name in group:
        group_column = listing.find_group_column(name)
        if group_column and split_name_pattern(name) and not any(listing.get_group_cells(name)):
            raise MtlError(
                f"--group {name} matches no file name in {listing.source}, such as "
                f"{format_list(listing.file_names, 3)}. Correct the pattern, and put any columns before it."
            )
        if not group_column:
            choices = format_list(listing.columns | listing.metadata_columns | listing.directory_levels, 30)
            raise MtlError(
                f"--group names {name!r}, but that column or directory level is missing or empty "
                f"in {listing.source}. Choose from: {choices}, {FILE_NAME_PREFIX}REGEX, none."
            )
        columns.append(group_column)
    # A pattern extends to the end of a comma-separated list.
    return sorted(dict.fromkeys(columns), key=lambda name: bool(split_name_pattern(name)))


def read_named_subjects(listings: Sequence[Listing], group: Sequence[str]) -> SubjectCells:
    """Return the cells of the columns that `group` names in the first listing."""
    names = resolve_group_columns(listings[0], group)
    return {SubjectColumn(name, "named"): _read_subject_cells(listings, name) for name in names}


def list_subject_candidates(
    listings: Sequence[Listing], excluded_names: Collection[str], cells_by_task: Mapping[Task, Sequence[str]]
) -> list[SubjectCandidate]:
    """Return the columns, directory levels and file name parts that may identify subjects, best first."""
    levels = listings[0].directory_levels
    columns = {
        name: _read_subject_cells(listings, name)
        for name in listings[0].columns | listings[0].metadata_columns
        if name not in excluded_names
    }
    entries = [entry for listing in listings for entry in listing.entries]
    screen = CandidateScreen(entries, cells_by_task, columns)
    candidates = [
        screen.build_candidate(name, cells) for name, cells in columns.items() if name not in levels
    ]
    candidates += _list_level_candidates(listings, excluded_names, screen)
    candidates += _list_name_candidates(listings, columns, screen)
    return sorted(filter(None, candidates), key=lambda candidate: candidate.is_numeric)


def match_model_subjects(
    listing: Listing,
    model_group: Sequence[str],
    candidates: Sequence[SubjectCandidate],
    labels_by_task: Mapping[str, Sequence[str]],
) -> list[SubjectCandidate]:
    """Return the columns of `model_group` that `listing` has, as certain candidates, or else `candidates`."""
    plausible_levels = {
        candidate.name: replace(candidate, prior="certain")
        for candidate in candidates
        if candidate.prior == "plausible" and SubjectColumn(candidate.name, "likely").is_directory_level
    }
    known_labels = {normalize_text(label) for labels in labels_by_task.values() for label in labels}
    matches: dict[str, SubjectCandidate] = {}
    for name in filter(None, map(listing.find_group_column, model_group)):
        candidate = SubjectCandidate(name, _read_subject_cells([listing], name), "certain")
        values = set(map(normalize_text, set(candidate.cells))) - {""}
        # In a different layout, the same part of a path may hold labels or a constant.
        if SubjectColumn(name, "likely").is_directory_level and plausible_levels:
            matches |= plausible_levels
        elif not candidate.is_path_part or (len(values) > 1 and values.isdisjoint(known_labels)):
            matches[name] = candidate
    return list(matches.values()) or [candidate for candidate in candidates if candidate.prior != "ambiguous"]


def _list_level_candidates(
    listings: Sequence[Listing], excluded_names: Collection[str], screen: CandidateScreen
) -> Iterator[SubjectCandidate | None]:
    levels = list(listings[0].directory_levels)
    for depth, name in enumerate(levels, 1):
        if name in excluded_names:
            continue
        cells = _read_subject_cells(listings, name)
        yield screen.build_candidate(name, cells)
        if depth > 1 and has_low_cardinality_codes(cells):
            composite = "/".join(levels[:depth])
            yield screen.build_candidate(
                composite, _read_subject_cells(listings, composite), is_composite=True
            )


def _list_name_candidates(
    listings: Sequence[Listing], column_names: Collection[str], screen: CandidateScreen
) -> Iterator[SubjectCandidate | None]:
    levels, seen_parts = list(listings[0].directory_levels), set()
    for pattern in list_name_patterns([name for listing in listings for name in listing.file_names]):
        name = FILE_NAME_PREFIX + pattern.regex
        cells = _read_subject_cells(listings, name)
        if name in column_names or (parts := tuple(cells)) in seen_parts:
            continue
        seen_parts.add(parts)
        yield screen.build_candidate(name, cells, is_composite=pattern.is_composite)
        if levels and not pattern.is_composite and has_low_cardinality_codes(cells):
            composite = "/".join([*levels, name])
            yield screen.build_candidate(
                composite, _read_subject_cells(listings, composite), is_composite=True
            )


def _read_subject_cells(listings: Sequence[Listing], name: str) -> list[str]:
    raw_cells = [cell for listing in listings for cell in listing.get_group_cells(name)]
    return raw_cells if split_name_pattern(name) else merge_spellings(name, raw_cells)[0]
