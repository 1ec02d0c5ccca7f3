"""Read labels and splits from directory names. Each level of subdirectories is one label column."""

import os
import re
import shlex
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mtl_core.data.readers.diagnosis import describe_annotations, describe_directory
from mtl_core.data.readers.foreign_branches import reject_foreign_branches
from mtl_core.data.readers.image_paths import has_image_suffix, walk_files
from mtl_core.data.readers.limits import MAX_TABLE_BYTES, collect_rows
from mtl_core.data.readers.listing import DirectoryNames, ImageEntry, Listing
from mtl_core.data.readers.side_files import is_excluded
from mtl_core.errors import MtlError
from mtl_core.runtime.formatting import format_count, format_list
from mtl_core.runtime.text_normalization import get_common_prefix_length, parse_split_name
from mtl_core.settings.data import NO_EXCLUSIONS

TABLE_SUFFIXES = {".csv", ".tsv", ".xlsx", ".parquet", ".jsonl"}
# FiftyOne writes the first, and CVAT the second.
_UNLABELLED_NAMES = {"_unlabeled", "no_label", "unlabeled", "unlabelled"}


def read_image_directory(
    root: Path, unlabelled_names: Collection[str] = _UNLABELLED_NAMES, exclude: Collection[str] = ()
) -> Listing:
    """Read the images under `root`, with one column per level of subdirectories.

    A level of split names assigns the splits instead. A directory in `unlabelled_names` is a missing label.
    Paths in `exclude` are skipped. If it is empty, a branch that is unlike the others is an error.
    """
    images, side_files = _scan_directory(root, exclude)
    if not images:
        raise MtlError(
            f"Directory {root} contains no images. Pass a directory of images, or a table.\n"
            + describe_directory(root, side_files)
        )
    relative_files = [file.relative_to(root) for file in side_files]
    tables = [file.as_posix() for file in relative_files if file.suffix.lower() in TABLE_SUFFIXES]
    # Top-level files, such as a licence, are expected.
    other_files = [
        file.as_posix()
        for file in relative_files
        if file.suffix.lower() not in TABLE_SUFFIXES and len(file.parts) > 1
    ]
    notes, hint = [], ""
    if tables:
        examples = format_list(tables, 3)
        hint = f" If the labels are in {examples}, run the command with:\n  {_suggest_options(root, tables)}"
        notes.append(
            f"Took the labels from the names of folders, and not from {examples}. "
            "If the labels are there, give that table as the data."
        )
    if other_files:
        notes.append(
            f"Passed over {format_count(len(other_files), 'file')} in {root.name} without an image's suffix: "
            f"{format_list(other_files, 3)}."
        )

    depth = len(root.parts)
    branch_by_image = {path: path.parts[depth:-1] for path in images}
    assignments = _extract_split_level(set(branch_by_image.values()))
    entries, excluded_directories = [], []
    for path, branch in branch_by_image.items():
        if branch in assignments:
            split, directories = assignments[branch]
            raw_path = "/".join(path.parts[depth:])
            entries.append(ImageEntry(None, raw_path, path, split=split, directories=directories))
        else:
            excluded_directories.append(branch[0] if branch else ".")
    if excluded_directories:
        notes.append(
            f"Left out {format_count(len(excluded_directories), 'image')} outside the splits' folders, "
            f"in {format_list(sorted(set(excluded_directories)))}."
        )

    branches = {entry.directories for entry in entries}
    level_count = _count_label_levels(branches)
    if len({branch[:level_count] for branch in branches}) < 2 and not hint:
        hint = f"\n{description}" if (description := describe_annotations(root, images, side_files)) else ""
    if not level_count:
        raise MtlError(
            f"The images in {root} are not in subdirectories named after their labels. "
            f"Arrange them as Mammals/rabbits/1.jpg, or pass a table.{hint}"
        )
    if truncated := sorted({"/".join(branch) for branch in branches if len(branch) > level_count}):
        notes.append(f"Took {format_list(truncated, 3)} as part of the folder above, and not as a label.")
    if not exclude:
        labelled_images = (
            (entry.directories[:level_count], entry.raw_path)
            for entry in entries
            if entry.split in ("", "train")
            and entry.directories
            and entry.directories[-1].lower() not in unlabelled_names
        )
        reject_foreign_branches(root, labelled_images, relative_files)
    labels_by_branch = _pad_branches({branch[:level_count] for branch in branches})
    levels = zip(*(labels_by_branch[entry.directories[:level_count]] for entry in entries), strict=True)
    columns = {
        f"level{level}": ["" if name.lower() in unlabelled_names else name for name in names]
        for level, names in enumerate(levels, 1)
    }
    return Listing(
        source=root,
        entries=entries,
        columns=columns,
        has_header=False,
        missing_labels_hint=hint,
        tables=tuple(root / table for table in tables),
        side_files=tuple(side_files),
        notes=notes,
    )


def apply_path_splits(listing: Listing) -> Listing:
    """Assign splits to a table that has none, if its image paths include `train/` and another split."""
    if listing.get_splits() or listing.is_image_directory:
        return listing
    branches = {entry.directories for entry in listing.entries}
    split_by_branch: dict[DirectoryNames, str] = {}
    for level in range(get_common_prefix_length(branches), max(map(len, branches))):
        unassigned = [branch for branch in branches if len(branch) > level and branch not in split_by_branch]
        split_by_name = _parse_split_names({branch[level] for branch in unassigned})
        split_by_branch |= {branch: split for branch in unassigned if (split := split_by_name[branch[level]])}
    entries = [replace(entry, split=split_by_branch.get(entry.directories, "")) for entry in listing.entries]
    splits = set(split_by_branch.values())
    # Among many other directories, `train` and `test` are labels.
    is_majority_unassigned = 2 * sum(not entry.split for entry in entries) > len(entries)
    if "train" not in splits or len(splits) < 2 or is_majority_unassigned:
        return listing
    note = f"Took the splits of {listing.source.name} from the folders in its paths."
    return replace(listing, entries=entries, notes=[*listing.notes, note])


def find_label_table(image: Path, root: Path) -> Path | None:
    """Return the nearest table that may hold the label of `image`, searching its parents up to `root`."""
    suffixes = {*TABLE_SUFFIXES, ".txt", ".json"}
    for directory in (parent for parent in image.parents if parent.is_relative_to(root)):
        for table in (file for file in sorted(directory.iterdir()) if file.suffix.lower() in suffixes):
            is_binary = table.suffix.lower() in {".xlsx", ".parquet"}
            with suppress(OSError):
                if table.stat().st_size > MAX_TABLE_BYTES:
                    continue
                if is_binary or os.fsencode(image.stem) in table.read_bytes():
                    return table
    return None


def find_training_directory(root: Path) -> Path | None:
    return next((path for path in sorted(root.iterdir()) if parse_split_name(path.name) == "train"), None)


def _scan_directory(root: Path, exclude: Collection[str]) -> tuple[list[Path], list[Path]]:
    """Return the images and the other files under `root`, without the paths in `exclude`."""
    other_files: list[Path] = []
    excluded_names = () if tuple(exclude) == NO_EXCLUSIONS else exclude
    depth = len(root.parts)

    def iter_images() -> Iterator[Path]:
        for path in walk_files(root):
            if excluded_names and is_excluded(path.parts[depth:], excluded_names):
                continue
            if has_image_suffix(path.name):
                yield path
            else:
                other_files.append(path)

    return collect_rows(iter_images(), root), other_files


def _suggest_options(root: Path, tables: list[str]) -> str:
    """Return options that pass each table for the split in its path, so a test table is never `--data`."""
    table_by_split: dict[str, str] = {}
    for table in tables:
        split = next(filter(None, map(parse_split_name, re.split(r"[/_. -]", table))), "")
        table_by_split.setdefault(split, str(root / table))
    arguments = ["--data", table_by_split.get("train") or table_by_split.get("", "TRAINING_TABLE")]
    for split in ("val", "test"):
        if split in table_by_split:
            arguments += [f"--{split}", table_by_split[split]]
    return shlex.join(arguments)


def _extract_split_level(
    branches: Collection[DirectoryNames],
) -> dict[DirectoryNames, tuple[str, DirectoryNames]]:
    """Map each branch to its split and its remaining names, using the first level that holds splits.

    Branches outside the split directories are omitted. Without such a level, every split is "".
    """
    for level in range(max(map(len, branches))):
        candidates = [branch for branch in branches if len(branch) > level]
        split_by_name = _parse_split_names({branch[level] for branch in candidates})
        nested_splits = {split_by_name[branch[level]] for branch in candidates if len(branch) > level + 1}
        if not _is_split_level(set(split_by_name.values()), nested_splits):
            continue
        # An unpacked archive repeats its name, as in test/test. With train/car, train/train is a label.
        unrepeated_names = {
            branch[level] for branch in candidates if branch[level + 1 : level + 2] != (branch[level],)
        }
        return {
            branch: (
                split,
                branch[:level] + branch[level + (1 if branch[level] in unrepeated_names else 2) :],
            )
            for branch in candidates
            if (split := split_by_name[branch[level]])
        }
    return {branch: ("", branch) for branch in branches}


def _parse_split_names(names: set[str]) -> dict[str, str | None]:
    """Map each name to its split, ignoring words that prefix all names, as in `seg_train`, `seg_test`."""
    prefix = next(iter(names), "")[: get_common_prefix_length(names)]
    prefix = re.sub(r"[^ _-]*$", "", prefix)
    return {name: parse_split_name(name) or parse_split_name(name.removeprefix(prefix)) for name in names}


def _is_split_level(splits: set[str | None], nested_splits: set[str | None]) -> bool:
    """Return whether sibling directories are splits. None stands for a name that is not a split's.

    `train` is a split next to `test`, and a label next to `car` unless it alone has subdirectories.
    `nested_splits` are those of the siblings that have subdirectories.
    """
    if None not in splits:
        return len(splits) > 1 or bool(nested_splits)
    return "train" in splits and bool(nested_splits) and (len(splits) > 2 or None not in nested_splits)


def _count_label_levels(branches: set[DirectoryNames]) -> int:
    """Count the levels that hold labels. A sole subdirectory among images, as `cat/New folder`, is none."""
    depth = max(map(len, branches))
    parents = [branch[:-1] for branch in branches if len(branch) == depth]
    if depth > 1 and len(set(parents)) == len(parents) and branches.issuperset(parents):
        return _count_label_levels({branch[: depth - 1] for branch in branches})
    return depth


def _pad_branches(branches: set[DirectoryNames]) -> dict[DirectoryNames, DirectoryNames]:
    """Pad every branch to the maximum depth.

    A leaf, such as Fruit/Banana next to Fruit/Apple/Gala, repeats its last name. Images that are siblings
    of subdirectories were not classified further, so their deeper labels are missing.
    """
    depth = max(map(len, branches))
    parents = {branch[:level] for branch in branches for level in range(len(branch))} | {()}
    return {
        branch: branch + ("" if branch in parents else branch[-1],) * (depth - len(branch))
        for branch in branches
    }
