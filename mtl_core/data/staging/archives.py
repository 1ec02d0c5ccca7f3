"""Extraction of an archive and those in it as regular files, with guards against path traversal and bombs."""

import errno
import filecmp
import json
import os
import posixpath
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from typing import IO

from mtl_core.data.digests import get_file_identities
from mtl_core.data.staging.archive_formats import (
    ARCHIVE_SUFFIX,
    FORMAT_ERRORS,
    HEADER_BYTES,
    Member,
    has_archive_header,
    open_members,
    resolve_name_encoding,
)
from mtl_core.data.staging.names import is_hidden_path, shorten_file_name, split_untrusted_path
from mtl_core.data.staging.origins import Origin, find_stage_directory, get_source_name
from mtl_core.data.staging.stage import Stage, compute_stage_key
from mtl_core.errors import AmbiguousDataError, MtlError
from mtl_core.runtime import progress
from mtl_core.runtime.formatting import format_list

MAX_EXTRACTED_BYTES = 500 * 10**9
MAX_FILE_COUNT = 2_000_000
MAX_COMPRESSION_RATIO = 100
MAX_DIRECTORY_DEPTH = 100
MAX_NESTING_DEPTH = 5
_RATIO_EXEMPT_BYTES = 10**8  # Small sets of flat drawings compress very well, and are harmless.
_CHUNK_BYTES = 2**20

_EXTRACTION_VERSION = 2  # Part of the stage key. Version 1 dropped members.
_RENAMED_MEMBERS_FILE = ".renamed"
_INVALID_PATH_ERRNOS = (errno.ENAMETOOLONG, errno.ENOTDIR, errno.EISDIR, errno.EEXIST)
_LANGUAGE_BY_NAME_ENCODING = {
    "gbk": "simplified Chinese",
    "cp950": "traditional Chinese",
    "cp932": "Japanese",
    "cp949": "Korean",
    "cp866": "Russian",
    "cp850": "a Western European language",
}


def stage_archive(archive_path: Path, encoding: str | None = None) -> Path:
    """Extract an archive into the cache, unless it is there already, and return its directory."""
    encoding = resolve_name_encoding(encoding)
    with archive_path.open("rb") as stream:
        key = compute_stage_key(_EXTRACTION_VERSION, encoding, *get_file_identities([archive_path]))
        with Stage(key).lock() as stage:
            if not stage.is_complete():
                with stage.rebuild():
                    stage.write_origin(Origin(get_source_name(archive_path), archive_path.name))
                    (stage.directory / archive_path.name).mkdir()
                    extraction = _Extraction(stage, encoding, archive_path.stat().st_size)
                    _ArchiveExtractor(extraction, str(archive_path), stream).extract([archive_path.name])
                    if extraction.original_names:
                        content = json.dumps(extraction.original_names).encode()
                        stage.write_file(_RENAMED_MEMBERS_FILE, [content])
    return stage.directory / archive_path.name


def find_renamed_members(path: Path | str) -> dict[Path, Path]:
    """Map each member that was renamed in the stage of `path` to the file that had taken its name."""
    directory = find_stage_directory(path)
    if not directory or not Path(directory, _RENAMED_MEMBERS_FILE).is_file():
        return {}
    original_names = json.loads(Path(directory, _RENAMED_MEMBERS_FILE).read_bytes())
    return {Path(directory, name): Path(directory, original) for name, original in original_names.items()}


def get_nested_directory_name(archive_name: str) -> str:
    """Return the name of the directory that replaces an archive inside another."""
    return ARCHIVE_SUFFIX.sub("", archive_name)


@dataclass
class _Extraction:
    """The state that an archive shares with those nested in it, so that the limits apply to their sum."""

    stage: Stage
    encoding: str
    archive_bytes: int
    extracted_bytes: int = 0
    file_count: int = 0
    original_names: dict[str, str] = field(default_factory=dict)  # by the name of each renamed member


class _ArchiveExtractor:
    """Writes one archive's members to a stage."""

    def __init__(self, extraction: _Extraction, source: str, stream: IO[bytes], depth: int = 0) -> None:
        self._extraction = extraction
        self._stage = extraction.stage
        self._source = source
        self._stream = stream
        self._depth = depth
        self._tar_offset = 0

    def extract(self, directory_parts: list[str]) -> None:
        """Write the members under `directory_parts`, the components of a directory in the stage."""
        extraction, links = self._extraction, []
        with self._translate_errors():
            if self._depth and self._has_sole_directory(directory_parts[-1]):
                directory_parts = directory_parts[:-1]
            with self._open_members() as members:
                named_members: Iterable[tuple[str, Member]] = (
                    (self._register_member(directory_parts, member), member) for member in members
                )
                start_bytes = extraction.extracted_bytes
                if isinstance(members, list):  # A zip's sizes are known before anything is written.
                    named_members = list(named_members)
                    self._stage.reserve_space(extraction.extracted_bytes - start_bytes)
                member_bytes = 0
                for name, member in self._track_progress(named_members):
                    member_bytes += member.size
                    if member.link_target:
                        links.append((name, member))
                    else:
                        with member.open() as content:
                            self._write_member(name, content)
            self._add_bytes(max(self._tar_offset - member_bytes, 0))  # headers and padding
            shared_names = set(extraction.original_names.values()) if links else set()
            for name, link in links:
                self._copy_link_target(directory_parts, name, link, shared_names)

    def _open_members(self) -> AbstractContextManager[Iterable[Member]]:
        def check_offset(offset: int) -> None:
            self._tar_offset = offset
            self._check_size(offset, self._stream.tell())

        return open_members(self._source, self._stream, self._extraction.encoding, check_offset)

    def _has_sole_directory(self, directory_name: str) -> bool:
        with self._open_members() as members:
            paths = (split_untrusted_path(member.name) or [] for member in members)
            return all(parts[:1] == [directory_name] for parts in paths if not is_hidden_path(parts))

    def _track_progress[T](self, members: Iterable[T]) -> Iterator[T]:
        title = f"Unpacking {Path(self._source).name}"
        if self._depth:
            yield from members
        elif isinstance(members, list):
            yield from progress.track_progress(members, title, len(members))
        else:
            total_megabytes = self._extraction.archive_bytes // 10**6
            with progress.show_progress_bar(f"{title} (MB)", total_megabytes) as update_progress:
                for member in members:
                    yield member
                    update_progress(self._stream.tell() // 10**6)

    def _write_member(self, name: str, content: IO[bytes]) -> None:
        chunks = iter(partial(content.read, _CHUNK_BYTES), b"")
        # The file system decides which names collide: those of macOS and Windows ignore case.
        is_taken = os.path.isfile(f"{self._stage.directory}/{name}")  # noqa: PTH113
        has_archive_suffix = ARCHIVE_SUFFIX.search(name) and not is_hidden_path(name.split("/")[1:])
        if not (is_taken or has_archive_suffix):
            self._stage.write_file(name, chunks)
            return
        temporary_path = self._stage.make_temporary_path()
        with temporary_path.open("w+b") as stream:
            stream.writelines(chunks)
            stream.seek(0)
            is_archive = has_archive_suffix and has_archive_header(name, stream.read(HEADER_BYTES))
            if is_archive:
                self._extract_nested(name, stream)
        if is_archive or (is_taken and filecmp.cmp(temporary_path, self._stage.directory / name, False)):
            temporary_path.unlink()
        else:
            self._stage.add_file(temporary_path, self._allocate_name(name) if is_taken else name)

    def _extract_nested(self, name: str, stream: IO[bytes]) -> None:
        if self._depth >= MAX_NESTING_DEPTH:
            raise self._make_error(f"exceeds the limit of {MAX_NESTING_DEPTH} levels of nested archives")
        *parent_parts, archive_name = name.split("/")
        source = get_source_name(self._stage.directory / name)
        extractor = _ArchiveExtractor(self._extraction, source, stream, self._depth + 1)
        extractor.extract([*parent_parts, get_nested_directory_name(archive_name)])

    def _allocate_name(self, name: str) -> str:
        """Return an unused name for a member whose `name` is taken, and record the pair."""
        directory, file_name = posixpath.split(name)
        stem, suffix = posixpath.splitext(file_name)
        candidates = (
            f"{directory}/{shorten_file_name(f'{stem}.duplicate-{number}{suffix}')}"
            for number in count(len(self._extraction.original_names) + 1)
        )
        unique_name = next(name for name in candidates if not (self._stage.directory / name).exists())
        self._extraction.original_names[unique_name] = name
        return unique_name

    def _copy_link_target(
        self, directory_parts: list[str], name: str, link: Member, shared_names: set[str]
    ) -> None:
        parts = split_untrusted_path(posixpath.normpath(link.link_target)) or []
        target_name = "/".join([*directory_parts, *parts])
        is_unique_file = self._stage.has_file(target_name) and target_name not in shared_names
        if link.link_target.startswith("/") or not is_unique_file:
            raise self._make_error(f"contains a link, {link.name}, whose target is not one of its files")
        target = self._stage.directory / target_name
        self._add_bytes(target.stat().st_size)
        with target.open("rb") as content:
            self._write_member(name, content)

    def _register_member(self, directory_parts: list[str], member: Member) -> str:
        """Validate a member, add it to the running totals, and return its name in the stage."""
        if not (parts := split_untrusted_path(member.name)):
            raise MtlError(
                f"{self._source} contains {member.name!r}, which is a path outside the archive. "
                "Create the archive without that member."
            )
        if (depth := len(directory_parts) + len(parts) - 2) > MAX_DIRECTORY_DEPTH:
            raise MtlError(
                f"{self._source} contains a member {depth:,} directories deep, and the limit is "
                f"{MAX_DIRECTORY_DEPTH}: {format_list([member.name])}. Create the archive without it."
            )
        self._extraction.file_count += 1
        if self._extraction.file_count > MAX_FILE_COUNT:
            raise self._make_error(f"exceeds the limit of {MAX_FILE_COUNT:,} files")
        self._add_bytes(member.size)
        return "/".join([*directory_parts, *parts])

    def _add_bytes(self, byte_count: int) -> None:
        self._extraction.extracted_bytes += byte_count
        self._check_size(self._extraction.extracted_bytes, self._extraction.archive_bytes)

    def _check_size(self, extracted_bytes: int, compressed_bytes: int) -> None:
        if extracted_bytes > MAX_EXTRACTED_BYTES:
            raise self._make_error(f"exceeds the limit of {MAX_EXTRACTED_BYTES // 10**9} GB when extracted")
        if extracted_bytes > max(_RATIO_EXEMPT_BYTES, MAX_COMPRESSION_RATIO * compressed_bytes):
            raise self._make_error(f"exceeds the compression ratio limit of {MAX_COMPRESSION_RATIO}:1")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except NotImplementedError as error:
            raise self._make_error(f"uses an unsupported feature ({error})") from None
        except UnicodeDecodeError as error:
            raise _make_encoding_error(self._source, error) from None
        except (*FORMAT_ERRORS, UnicodeError, OSError) as error:
            error_number = getattr(error, "errno", None)
            if error_number in _INVALID_PATH_ERRNOS:
                reason = "contains a name that is too long, or that is both a file and a directory"
                raise self._make_error(reason) from None
            if error_number not in (None, errno.EINVAL):  # The disk failed, not the archive.
                raise
            raise MtlError(
                f"{self._source} is corrupt, truncated or not an archive ({error}). "
                "Download or create it again."
            ) from None

    def _make_error(self, reason: str) -> MtlError:
        return MtlError(f"{self._source} {reason}. If you trust it, extract it and pass the directory.")


def _make_encoding_error(source: str, error: UnicodeDecodeError) -> MtlError:
    """Return an error that shows the undecodable name in each common encoding that accepts it."""
    choices = {}
    for encoding, language in _LANGUAGE_BY_NAME_ENCODING.items():
        if "\ufffd" not in (name := error.object.decode(encoding, "replace")):
            choices[encoding] = f"if it was made in {language}: {format_list([repr(name)])}"
    description = f"{source} has a name that is not {error.encoding} text: {format_list([error.object])}."
    return AmbiguousDataError(description, "encoding", choices)
