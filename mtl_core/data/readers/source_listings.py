"""Read the locations in `--data`, `--val` and `--test` into listings, and assign the held-out ones."""

from collections.abc import Sequence
from pathlib import Path

from mtl_core.data.dataset import SPLITS
from mtl_core.data.readers.combination import combine_listings
from mtl_core.data.readers.image_directories import apply_path_splits, read_image_directory
from mtl_core.data.readers.listing import Listing
from mtl_core.data.readers.locations import apply_side_files, read_location, validate_location
from mtl_core.data.readers.tables import read_table
from mtl_core.errors import MtlError
from mtl_core.runtime.formatting import format_list
from mtl_core.settings.data import (
    NO_EXCLUSIONS,
    NO_SPLITS,
    DataSettings,
    SourceSettings,
)
from mtl_core.settings.loading import replace_settings
from mtl_core.settings.types import list_locations


def read_training_listings(
    settings: SourceSettings, run_format: int | None, notes: list[str]
) -> tuple[Listing, list[Listing]]:
    """Return the listing of `--data` and those of `--val` and `--test`, by the rules of `run_format`."""
    read = {1: _read_format_1_listings, 2: _read_format_2_listings}.get(run_format or 0, _read_listings)
    primary, held_out_by_split = read(*_validate_locations(settings), settings)
    _check_split_column(primary, settings)
    return _apply_held_out_sources(primary, held_out_by_split, notes)


def validate_data_locations(settings: SourceSettings) -> list[Path]:
    """Return the paths of `--data`, after checking that they exist."""
    locations: Sequence[Path | str | None] = list_locations(settings.data)
    return [validate_location(location, "--data", settings) for location in locations or [None]]


def _validate_locations(settings: SourceSettings) -> tuple[list[Path], dict[str, Path]]:
    """Return the paths of `--data`, and those of `--val` and `--test` keyed by split."""
    locations = {"val": settings.val, "test": settings.test} if isinstance(settings, DataSettings) else {}
    data_paths = validate_data_locations(settings)
    held_out_paths = {
        split: validate_location(location, f"--{split}", settings)
        for split, location in locations.items()
        if location
    }
    return data_paths, held_out_paths


def _read_locations(
    data_paths: list[Path], held_out_paths: dict[str, Path], settings: SourceSettings
) -> tuple[Listing, dict[str, Listing]]:
    """Read the named locations, without the files near them."""
    primary = combine_listings([read_location(path, settings, strict_splits=True) for path in data_paths])
    held_out = {split: read_location(path, settings) for split, path in held_out_paths.items()}
    # A held-out table with images from both train/ and test/ shows that the user has re-split the data.
    if not settings.split_column and not any(
        apply_path_splits(listing).get_splits() != listing.get_splits()
        for listing in held_out.values()
        if listing.source != primary.source
    ):
        primary = apply_path_splits(primary)
        held_out = {split: apply_path_splits(listing) for split, listing in held_out.items()}
    return primary, held_out


def _read_listings(
    data_paths: list[Path], held_out_paths: dict[str, Path], settings: SourceSettings
) -> tuple[Listing, dict[str, Listing]]:
    primary, held_out = _read_locations(data_paths, held_out_paths, settings)
    # A test set from --test replaces the published splits, unless it is a part of the same source.
    has_separate_test = "test" in held_out and held_out["test"].source != primary.source
    read_splits = not has_separate_test or bool(settings.split_column)
    return apply_side_files(primary, settings, read_splits=read_splits, strict=True), {
        split: apply_side_files(listing, settings, read_splits=listing.source == primary.source, strict=False)
        for split, listing in held_out.items()
    }


def _read_format_2_listings(
    data_paths: list[Path], held_out_paths: dict[str, Path], settings: SourceSettings
) -> tuple[Listing, dict[str, Listing]]:
    """Read as format 2 did: no side files, and no question about a branch that is unlike the others."""
    return _read_locations(data_paths, held_out_paths, replace_settings(settings, exclude=NO_EXCLUSIONS))


def _read_format_1_listings(
    data_paths: list[Path], held_out_paths: dict[str, Path], settings: SourceSettings
) -> tuple[Listing, dict[str, Listing]]:
    """Read as format 1 did: no dataset exports, no splits from paths, and every directory is a label."""

    def read_listing(path: Path) -> Listing:
        if path.is_dir():
            return read_image_directory(path, unlabelled_names=(), exclude=NO_EXCLUSIONS)
        return read_table(path, settings, strict_splits=False)

    return combine_listings(list(map(read_listing, data_paths))), {
        split: read_listing(path) for split, path in held_out_paths.items()
    }


def _check_split_column(listing: Listing, settings: SourceSettings) -> None:
    if settings.split_column not in (None, NO_SPLITS) and not listing.get_splits():
        raise MtlError(
            f"--split-column names {settings.split_column!r}, but that column is missing or empty "
            f"in {listing.source}. Choose from: {format_list(listing.columns, 30)}, none."
        )


def _apply_held_out_sources(
    primary: Listing, held_out_by_split: dict[str, Listing], notes: list[str]
) -> tuple[Listing, list[Listing]]:
    """Assign each held-out listing to its split, and drop the rows of that split from `primary`."""
    held_out = []
    for split, listing in held_out_by_split.items():
        selected = listing.select_splits({split}) if split in listing.get_splits() else listing
        held_out.append(selected.assign_split(split))
        if split in primary.get_splits():
            primary = primary.select_splits({"", *SPLITS} - {split})
            notes.append(f"--{split} takes the place of the {split} rows of {primary.source.name}.")
        if (
            not primary.has_header
            and listing.source.is_dir()
            and any(entry.path.is_relative_to(listing.source) for entry in primary.entries)
        ):
            raise MtlError(
                f"--{split} {listing.source} contains training images of {primary.source}. "
                f"Move it out, or keep the images in directories named train and {split}."
            )
    return primary, held_out
