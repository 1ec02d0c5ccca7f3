"""Assign the published splits from side files: one list per split, or a table with a split column."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from mtl_core.data.dataset import SPLITS
from mtl_core.data.readers.listing import Listing
from mtl_core.data.readers.side_tables import SideTable, list_named_splits
from mtl_core.data.readers.split_columns import (
    apply_split_column,
    infer_split_mapping,
    is_split_candidate,
    suggest_split_settings,
)
from mtl_core.errors import AmbiguousDataError
from mtl_core.runtime.formatting import format_list
from mtl_core.runtime.text_normalization import parse_split_name, split_words
from mtl_core.settings.data import NO_SPLITS

_SPLIT_FILE_PATTERN = re.compile(r"split|partition|fold(?!er)|subset", re.IGNORECASE)
_MAX_SPLIT_CODE_COUNT = 20
_MAX_CHOICE_COUNT = 10


@dataclass(frozen=True)
class _Partition:
    """One candidate assignment of the images to splits."""

    name: str  # its value of `--split-column`
    files: list[Path]
    cells: dict[int, str]  # image index -> split name or code
    split_by_value: dict[str, str]  # empty if the codes are ambiguous


def apply_side_splits(
    listing: Listing,
    tables: Sequence[SideTable],
    entry_images: Sequence[int],
    setting: str | None,
    *,
    strict: bool,
) -> Listing:
    """Assign the splits that `setting` names, or else those on which all side files agree.

    With `strict`, files that disagree, or whose codes are ambiguous, raise an `AmbiguousDataError`.
    """
    image_count = max(entry_images, default=0) + 1
    partitions = [*_iter_list_partitions(tables, image_count), *_iter_column_partitions(tables, image_count)]
    if setting:
        partitions = _make_names_unique(partitions)
        columns = {item.name: [item.cells.get(image, "") for image in entry_images] for item in partitions}
        assigned = apply_split_column(replace(listing, columns=columns), setting, (), strict_splits=False)
        return replace(assigned, columns=listing.columns)
    if partitions and (separate_splits := _find_separate_splits(listing)):
        partitions = [item for item in partitions if separate_splits.isdisjoint(item.split_by_value.values())]
    split_by_image = _merge_partitions(partitions)
    if split_by_image is None and strict:
        raise _build_ambiguity_error(listing, _make_names_unique(partitions))
    if not split_by_image:
        if strict:
            _reject_unparsed_splits(listing, tables, image_count)
        return listing
    entries = [
        replace(entry, split=split_by_image.get(image, ""))
        for entry, image in zip(listing.entries, entry_images, strict=True)
    ]
    file_names = format_list(dict.fromkeys(file.name for partition in partitions for file in partition.files))
    note = f"Took the splits from {file_names}. To generate new splits, pass --split-column none."
    return replace(listing, entries=entries, notes=[*listing.notes, note])


def is_split_column(table: SideTable, name: str) -> bool:
    """Return whether the column's name and values, or the name of its file, denote splits."""
    values = set(table.columns[name].values())
    if not 1 < len(values) <= _MAX_SPLIT_CODE_COUNT:
        return False
    is_split_file = _SPLIT_FILE_PATTERN.search(table.path.stem) or _has_train_and_test_name(table.path)
    is_only_column = len(table.columns) == 1 and len(list_named_splits(table.path)) != 1
    return is_split_candidate(name, list(values)) or bool(is_split_file and is_only_column)


def get_list_split(file: Path) -> str | None:
    """Return the one split that a file lists. That of `train_val.txt` is train."""
    splits = set(list_named_splits(file)) or set(filter(None, [parse_split_name(file.parent.name)]))
    return "train" if splits == {"train", "val"} else splits.pop() if len(splits) == 1 else None


def _find_separate_splits(listing: Listing) -> set[str]:
    """Return the splits that have directories beside a training directory that holds all of the images.

    A file that assigns those splits describes the images there, whose names may repeat the listing's.
    """
    image_root = Path(os.path.commonpath({entry.path.parent for entry in listing.entries}))
    for directory in [image_root, *image_root.parents][:3]:
        if list_named_splits(directory) == ["train"]:
            with suppress(OSError):
                siblings = filter(Path.is_dir, directory.parent.iterdir())
                return {split for sibling in siblings for split in list_named_splits(sibling)} - {"train"}
    return set()


def _has_train_and_test_name(file: Path) -> bool:
    return {"train", "test"} <= set(list_named_splits(file))


def _iter_list_partitions(tables: Sequence[SideTable], image_count: int) -> Iterator[_Partition]:
    """Group the lists whose paths differ only in the split. An image in several gets the latest split."""
    lists_by_pattern: dict[tuple[str, ...], list[tuple[str, SideTable]]] = defaultdict(list)
    for table in tables:
        has_split_column = any(is_split_column(table, name) for name in table.columns)
        if table.images and (split := get_list_split(table.path)) and not has_split_column:
            words = split_words(f"{table.path.parent.name}/{table.path.name}")
            pattern = (re.sub(r"\D", "", word) if list_named_splits(Path(word)) else word for word in words)
            lists_by_pattern[tuple(filter(None, pattern))].append((split, table))
    for lists in lists_by_pattern.values():
        lists.sort(key=lambda item: SPLITS.index(item[0]))
        cells = {image: split for split, table in lists for image in table.images}
        held_out_count = sum(split != "train" for split in cells.values())
        row_count = sum(table.row_count for _, table in lists)
        # Where every image is held out, the user has chosen to train on a published test set.
        if 0 < held_out_count < image_count and 2 * len(cells) > min(image_count, row_count):
            files = [table.path for _, table in lists]
            yield _Partition(files[-1].name, files, cells, {split: split for split in SPLITS})


def _iter_column_partitions(tables: Sequence[SideTable], image_count: int) -> Iterator[_Partition]:
    for table in tables:
        for name, cells in table.columns.items():
            if 2 * len(cells) > image_count and is_split_column(table, name):
                split_by_value = infer_split_mapping(name, list(cells.values()))
                if parse_split_name(name) or not split_by_value.keys() >= set(cells.values()):
                    split_by_value = {}
                yield _Partition(name, [table.path], cells, split_by_value)


def _make_names_unique(partitions: list[_Partition]) -> list[_Partition]:
    names = [partition.name for partition in partitions]
    return [
        replace(partition, name="/".join(dict.fromkeys([*partition.files[-1].parts[-2:], partition.name])))
        if names.count(partition.name) > 1
        else partition
        for partition in partitions
    ]


def _merge_partitions(partitions: Sequence[_Partition]) -> dict[int, str] | None:
    """Return {image index: split}, or None if a partition is ambiguous or contradicts another."""
    split_by_image: dict[int, str] = {}
    for partition in partitions:
        if not partition.split_by_value:
            return None
        for image, value in partition.cells.items():
            split = partition.split_by_value[value]
            if split_by_image.setdefault(image, split) != split:
                return None
    return split_by_image


def _build_ambiguity_error(listing: Listing, partitions: Sequence[_Partition]) -> AmbiguousDataError:
    lines = [f"These files may hold the published splits of {listing.source}:"]
    choices: dict[str, str] = {}
    for partition in partitions[:_MAX_CHOICE_COUNT]:
        values = sorted(set(partition.cells.values()))
        lines.append(f"  {', '.join(map(str, partition.files))}: {format_list(values)}")
        if partition.split_by_value:
            choices[partition.name] = f"to use {format_list(file.name for file in partition.files)}"
        elif (
            len(values) == 2
        ):  # Either may be the larger: some datasets publish more test than training images.
            for test_value, train_value in (values, values[::-1]):
                choices[f"{partition.name}:test={test_value}"] = (
                    f"if {train_value} is train and {test_value} is test"
                )
        else:
            choices.update(suggest_split_settings(partition.name, list(partition.cells.values())))
    return AmbiguousDataError(
        "\n".join(lines), "split_column", choices | {NO_SPLITS: "to generate new splits"}
    )


def _reject_unparsed_splits(listing: Listing, tables: Sequence[SideTable], image_count: int) -> None:
    """Raise for a file that appears to hold splits, in a format that is not read."""
    files = []
    for table in (table for table in tables if not table.is_parsed):
        has_split_word = bool(_SPLIT_FILE_PATTERN.search(table.path.stem))
        if not table.images:  # a binary file, of which only the name is known
            is_split_file = has_split_word or bool(list_named_splits(table.path))
        else:
            has_evidence = has_split_word or table.has_split_names or _has_train_and_test_name(table.path)
            is_split_file = has_evidence and 2 * len(table.images) > image_count
        if is_split_file:
            files.append(table.path)
    if files:
        raise AmbiguousDataError(
            f"{', '.join(map(str, files[:5]))} may hold the published splits of {listing.source}, "
            "in a format that is not read. To use them, list each split's images in train.txt and test.txt.",
            "split_column",
            {NO_SPLITS: "to generate new splits"},
        )
