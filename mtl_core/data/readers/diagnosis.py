"""Explain why a table matches no image, or why a directory has no images or no labels."""

import os
import re
import shlex
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path

from mtl_core.data.readers.image_paths import has_image_suffix, walk_files
from mtl_core.data.readers.image_references import ImageIndex
from mtl_core.data.readers.side_files import BINARY_TABLE_SUFFIXES, TEXT_SUFFIXES
from mtl_core.data.readers.side_tables import match_side_files
from mtl_core.data.staging.archive_formats import ARCHIVE_SUFFIX, FORMAT_ERRORS, open_members
from mtl_core.errors import AmbiguousDataError, MtlError
from mtl_core.runtime.formatting import format_count, format_list

_MAX_SCANNED_FILES = 300_000
_SAMPLE_SIZE = 50
_LABEL_FILE_SUFFIXES = (".cls", ".label", ".txt")
_MAX_LABEL_FILE_BYTES = 64
_MAX_SAMPLED_ARCHIVE_BYTES = 10**8
_DICOM_SUFFIXES = {".dcm", ".dicom", ".ima"}


def list_files(directory: Path) -> list[Path]:
    """Return the files under `directory`, up to a limit or to the first directory that can't be read."""
    files: list[Path] = []
    with suppress(MtlError):
        files.extend(islice(walk_files(directory), _MAX_SCANNED_FILES))
    return files


def format_suffix_counts(files: Iterable[Path]) -> str:
    counts = Counter(file.suffix.lower() or "without a suffix" for file in files)
    return format_list((f"{count:,} {suffix}" for suffix, count in counts.most_common()), 8) or "no files"


def describe_conversion(suffix: str, directory: Path) -> str:
    """Return the advice for images in a format that is not decoded."""
    advice = "Convert them to PNG, JPEG or TIFF with the same names"
    if suffix.lower() not in _DICOM_SUFFIXES:
        return f"{advice}."
    script = 'dcmj2pnm +on2 "$1" "${1%.*}.png"'
    command = shlex.join(
        ["find", str(directory), "-name", f"*{suffix}", "-exec", "sh", "-c", script, "_", "{}", ";"]
    )
    return f"{advice}. For DICOM, with DCMTK:\n  {command}"


def diagnose_references(
    table: Path, columns: Iterable[Sequence[str]], base_directory: Path, files: Sequence[Path]
) -> MtlError | None:
    """Return an error if most values of a column match `files` in another way than as paths of images."""
    files_by_stem: dict[str, list[Path]] = defaultdict(list)
    for file in files:
        if file.suffix.lower() not in TEXT_SUFFIXES | BINARY_TABLE_SUFFIXES:
            files_by_stem[file.name.removesuffix(".gz").rpartition(".")[0].casefold()].append(file)
    image_stems = sorted(stem for stem, paths in files_by_stem.items() if has_image_suffix(paths[0].name))
    samples = [list(dict.fromkeys(filter(None, cells))) for cells in columns]
    for cells in sorted(samples, key=len, reverse=True):
        stems = {cell: _get_reference_stem(cell, files_by_stem) for cell in cells[:_SAMPLE_SIZE]}
        matches = {cell: files_by_stem[stem] for cell, stem in stems.items() if stem in files_by_stem}
        if 2 * len(matches) >= len(stems) > 0:
            return _explain_stem_matches(table, base_directory, matches)
        prefixed = {
            cell: [files_by_stem[name][0].name for name in names]
            for cell, stem in stems.items()
            if (names := _find_prefixed_names(stem, image_stems))
        }
        if 2 * len(prefixed) >= len(stems) > 0 and 2 * len(cells) > max(map(len, samples)):
            return _explain_prefix_matches(table, base_directory, prefixed)
    return None


def describe_directory(directory: Path, files: Sequence[Path]) -> str:
    """List the suffixes under `directory`, the subdirectory of its images, and its archives."""
    sentences = [f"{directory} has {format_suffix_counts(files)}."]
    images = [file for file in files if has_image_suffix(file.name)]
    if images and (parent := Path(os.path.commonpath({image.parent for image in images}))) != directory:
        sentences.append(f"The images are in {parent}, such as {images[0].relative_to(parent)}.")
    elif images:
        sentences.append(f"One of the images is {images[0].relative_to(directory)}.")
    elif archives := [file for file in files if ARCHIVE_SUFFIX.search(file.name)]:
        sentences.append(_describe_archives(directory, archives))
    elif suffix := next((file.suffix for file in files if file.suffix.lower() in _DICOM_SUFFIXES), None):
        sentences.append(f"{suffix} files are not decoded. {describe_conversion(suffix, directory)}")
    return " ".join(sentences)


def describe_annotations(root: Path, images: Sequence[Path], other_files: Collection[Path]) -> str:
    """Describe the files that may hold the labels of `images` in a format that is not read, or return ""."""
    if label_files := find_label_files(images):
        return describe_label_files(root, next(iter(label_files)))
    stems = {image.stem for image in images}
    per_image_files = [file for file in other_files if file.stem in stems]
    example = "write a table with one row per image, such as a.jpg,rat, and pass it as --data."
    if 2 * len(per_image_files) > len(images):
        suffixes = format_suffix_counts(per_image_files)
        return f"Files with one annotation per image are not read ({suffixes}): {example}"
    documents = [
        file for file in other_files if file.suffix.lower() in {".xml", ".json", ".yaml", ".yml", ".txt"}
    ]
    tables = match_side_files(documents[:_SAMPLE_SIZE], ImageIndex(images), None)
    if 2 * len({image for table in tables for image in table.images}) <= len(images):
        return ""
    names = format_list(table.path.relative_to(root) for table in tables)
    if all(table.is_parsed for table in tables):
        option = shlex.join(["--root", str(root)])
        return f"The images are listed in {names}. If that has the labels, pass it as --data, with {option}."
    return (
        f"The images are described in {names}, whose format is not read. From CVAT, export the format "
        f"ImageNet 1.0, which has a directory for each label. Otherwise, {example}"
    )


def find_label_files(images: Sequence[Path]) -> dict[Path, str]:
    """Return a sample of the files that hold one image's label, with their text, if most images have one."""
    sample = images[:: len(images) // _SAMPLE_SIZE + 1]
    for suffix in _LABEL_FILE_SUFFIXES:
        labels = {}
        for file in (image.with_suffix(suffix) for image in sample):
            with suppress(OSError, UnicodeError):
                if (
                    file.stat().st_size <= _MAX_LABEL_FILE_BYTES
                    and len(words := file.read_text("utf-8").split()) == 1
                ):
                    labels[file] = words[0]
        if 2 * len(labels) > len(sample):
            return labels
    return {}


def describe_label_files(root: Path, example: Path) -> str:
    suffix, table = example.suffix, shlex.quote(str(root / "sample_labels.csv"))
    command = (
        f"(cd {shlex.quote(str(root))} && echo path,label && find . -name '*{suffix}' | "
        f"""while read -r f; do echo "${{f%{suffix}}},$(cat "$f")"; done) > {table}"""
    )
    return (
        f"Each image has its label in a {suffix} file, such as {example.name}. Those are not read; "
        f"collect them in a table, and pass it as --data:\n  {command}"
    )


def _get_reference_stem(cell: str, stems: Collection[str]) -> str:
    name = re.split(r"[/\\]", cell)[-1].casefold()
    return name if name in stems else re.sub(r"\.[a-z]\w{1,4}$", "", name)


def _find_prefixed_names(prefix: str, sorted_names: list[str]) -> list[str]:
    """Return the names that are `prefix` followed by a separator and more text."""
    start = bisect_left(sorted_names, prefix)
    names = takewhile(lambda name: name.startswith(prefix), sorted_names[start : start + 1000])
    return [name for name in names if prefix and not name[len(prefix) :][:1].isalnum()]


def _explain_stem_matches(
    table: Path, base_directory: Path, matches: dict[str, list[Path]]
) -> MtlError | None:
    images = {
        cell: found
        for cell, paths in matches.items()
        if (found := [path for path in paths if has_image_suffix(path.name)])
    }
    if 2 * len(images) < len(matches):
        cell, (file, *_) = next(item for item in matches.items() if item[0] not in images)
        suffix = "".join(file.suffixes[-2:]) if file.suffix == ".gz" else file.suffix
        if ARCHIVE_SUFFIX.search(file.name):
            return None
        return MtlError(
            f"The ids in {table} match {suffix} files, as {cell} matches {file}, and that format is not "
            f"decoded. {describe_conversion(suffix, base_directory)}"
        )
    roots: Counter[Path] = Counter()
    for cell, paths in images.items():
        parts = tuple(part.casefold() for part in re.split(r"[/\\]", cell) if part not in ("", "."))
        for path in paths:
            actual = tuple(part.casefold() for part in path.parts[-len(parts) :])
            if actual[:-1] == parts[:-1] and parts[-1] in (actual[-1], path.stem.casefold()):
                roots[path.parents[len(parts) - 1]] += 1
    cell, (image, *_) = next(iter(images.items()))
    candidates = [root for root, count in roots.most_common(5) if count == len(images)]
    if (
        not candidates and roots and not re.search(r"[/\\]", cell)
    ):  # A bare name is searched for below --root.
        candidates = [Path(os.path.commonpath(roots))]
    if candidates:
        return AmbiguousDataError(
            f"The images of {table} are not directly in {base_directory}: {cell} matches {image}.",
            "root",
            {str(root): "the directory that holds the images" for root in candidates},
        )
    return MtlError(
        f"The paths in {table} differ from those of the images in {base_directory}: the table has {cell}, "
        f"and the file is {image.relative_to(base_directory)}. Write that path, or only the id {image.stem}, "
        f"with --root {shlex.quote(str(base_directory))}."
    )


def _explain_prefix_matches(table: Path, base_directory: Path, names_by_id: dict[str, list[str]]) -> MtlError:
    [(count, _)] = Counter(map(len, names_by_id.values())).most_common(1)
    cell, names = next(item for item in names_by_id.items() if len(item[1]) == count)
    advice = (
        f"If they are channels, merge them into one image per id, as {cell}.png. If they are views, "
        "give each file a row with its whole name, and pass the id column as --group."
        if count > 1
        else "Write the whole file names in the table."
    )
    return MtlError(
        f"Each id in {table} starts {format_count(count, 'file name')} in {base_directory}, and equals none: "
        f"{cell} starts {format_list(names)}. {advice}"
    )


def _describe_archives(directory: Path, archives: Sequence[Path]) -> str:
    def check_offset(offset: int) -> None:
        if offset > _MAX_SAMPLED_ARCHIVE_BYTES:
            raise EOFError

    members: list[Path] = []
    with (
        suppress(*FORMAT_ERRORS, EOFError, NotImplementedError, UnicodeError, OSError, MtlError),
        archives[0].open("rb") as stream,
        open_members(archives[0].name, stream, "latin-1", check_offset) as all_members,
    ):
        members.extend(Path(member.name) for member in islice(all_members, 2 * _SAMPLE_SIZE))
    stems = {member.stem for member in members if has_image_suffix(member.name)}
    suffixes = sorted(
        {member.suffix for member in members if member.stem in stems and not has_image_suffix(member.name)}
        - {""}
    )
    labels = (
        f" The labels may be in its {format_list(suffixes)} files, one for each image." if suffixes else ""
    )
    suffix = next(ARCHIVE_SUFFIX.finditer(archives[0].name))[0]
    extract = 'unzip -q "$f" -d' if suffix.lower() == ".zip" else 'tar -xf "$f" -C'
    command = (
        f"for f in {shlex.quote(str(archives[0].parent))}/*{suffix}; "
        f"""do mkdir "${{f%{suffix}}}" && {extract} "${{f%{suffix}}}"; done"""
    )
    names = format_list(file.relative_to(directory) for file in archives)
    return (
        f"Archives in a directory are not read: {names}. The first starts with "
        f"{format_suffix_counts(members)}.{labels} Extract each into a directory of its name:\n  {command}"
    )
