"""Reading the members of zip and tar archives."""

import bz2
import codecs
import gzip
import lzma
import posixpath
import re
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from compression import zstd
from contextlib import contextmanager
from functools import partial
from typing import IO, Any, NamedTuple, Self, cast

from mtl_core.errors import MtlError

ARCHIVE_SUFFIX = re.compile(r"\.(zip|tar|tgz|tbz2?|txz|tzst|tar\.(gz|bz2|xz|zst))$", re.IGNORECASE)
FORMAT_ERRORS = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, zstd.ZstdError, EOFError)
HEADER_BYTES = 512  # that `has_archive_header` needs

_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {  # by magic number
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
}
_ZIP_MAGIC_NUMBER = b"PK\x03\x04"
_TAR_MAGIC_OFFSET = 257
_ZIP_ENCRYPTED_FLAG = 0x1
_MAX_LINK_BYTES = 4096
_EXTENDED_HEADER_TYPES = (
    tarfile.GNUTYPE_LONGNAME,
    tarfile.GNUTYPE_LONGLINK,
    tarfile.XHDTYPE,
    tarfile.XGLTYPE,
    tarfile.SOLARIS_XHDTYPE,
)


class Member(NamedTuple):
    """A file or a link in an archive."""

    name: str
    size: int
    open: Callable[[], IO[bytes]]
    link_target: str = ""  # relative to the archive's root, unless it is absolute


def resolve_name_encoding(encoding: str | None) -> str:
    """Return the codec for member names: `encoding`, unless it is one that only a table can have."""
    try:
        is_ascii_compatible = b"a/".decode(encoding or "utf-8", "replace") == "a/"
    except LookupError, ValueError:
        raise MtlError(f"--encoding {encoding} is not a known encoding. Try gbk, cp932 or cp437.") from None
    return codecs.lookup(encoding).name if encoding and is_ascii_compatible else "utf-8"


def has_archive_header(name: str, header: bytes) -> bool:
    """Return whether a file starts as its archive suffix says. PyTorch's model.pth.tar, for one, doesn't."""
    if _is_zip(name):
        return header.startswith(_ZIP_MAGIC_NUMBER)
    return header.startswith(tuple(_DECOMPRESSORS)) or header.startswith(b"ustar", _TAR_MAGIC_OFFSET)


@contextmanager
def open_members(
    name: str, stream: IO[bytes], encoding: str, check_offset: Callable[[int], None]
) -> Iterator[Iterable[Member]]:
    """Yield a zip's members as a list, or a tar's as an iterator that must be read in order.

    `check_offset` receives each offset in a decompressed tar before it is read. A name that is not in
    `encoding` raises `UnicodeDecodeError`, and an unsupported feature raises `NotImplementedError`.
    """
    stream.seek(0)
    if _is_zip(name):
        is_at_member = stream.read(len(_ZIP_MAGIC_NUMBER)) == _ZIP_MAGIC_NUMBER
        with zipfile.ZipFile(stream, metadata_encoding=encoding) as archive:
            if is_at_member and all(member.header_offset for member in archive.infolist()):
                raise NotImplementedError("several zips in one file, of which only the last can be read")
            yield _list_zip_members(archive, encoding)
    else:
        yield _iter_tar_members(_CheckedStream(_open_decompressed(stream), check_offset), encoding)


def _is_zip(name: str) -> bool:
    return name.lower().endswith(".zip")


def _list_zip_members(archive: zipfile.ZipFile, encoding: str) -> list[Member]:
    members = []
    for member in archive.infolist():
        if member.flag_bits & _ZIP_ENCRYPTED_FLAG:
            raise NotImplementedError("encryption, which needs a password")
        link_target = ""
        if stat.S_ISLNK(member.external_attr >> 16):  # `zip -y` stores the target as the content.
            with archive.open(member) as content:
                target = content.read(_MAX_LINK_BYTES).decode(encoding)
            link_target = posixpath.join(posixpath.dirname(member.filename), target)
        if not member.filename.endswith(("/", "\\")):
            members.append(
                Member(member.filename, member.file_size, partial(archive.open, member), link_target)
            )
    return members


def _iter_tar_members(stream: _CheckedStream, encoding: str) -> Iterator[Member]:
    """Yield the members of each tar in `stream`: `cat` leaves end-of-archive markers between them."""
    with tarfile.open(
        fileobj=cast(IO[bytes], stream),
        mode="r:",
        tarinfo=_make_checked_tarinfo(stream.check_offset),
        ignore_zeros=True,
        encoding=encoding,
    ) as archive:
        for member in archive:
            # errors="strict" would also reject the truncated copy of a long name, and the owner's name.
            if re.search("[\udc80-\udcff]", member.name):
                raw_name = member.name.encode(encoding, "surrogateescape")
                raise UnicodeDecodeError(encoding, raw_name, 0, len(raw_name), "invalid member name")
            if member.isfile() or member.islnk() or member.issym():
                base_directory = posixpath.dirname(member.name) if member.issym() else ""
                link_target = "" if member.isfile() else posixpath.join(base_directory, member.linkname)
                open_content = cast(Callable[[], IO[bytes]], partial(archive.extractfile, member))
                yield Member(member.name, member.size, open_content, link_target)
    if stream.last_read != bytes(tarfile.BLOCKSIZE):  # tarfile accepts an end between two members.
        raise EOFError("no end-of-archive marker")


class _CheckedStream:
    """A decompressed tar stream that checks the target offset before each read and seek."""

    def __init__(self, stream: IO[bytes], check_offset: Callable[[int], None]) -> None:
        self._stream = stream
        self.check_offset = check_offset
        self.tell = stream.tell
        self.last_read = b""  # that was not empty

    def read(self, size: int) -> bytes:
        self.check_offset(self.tell() + size)
        content = self._stream.read(size)
        self.last_read = content or self.last_read
        return content

    def seek(self, offset: int) -> int:
        self.check_offset(offset)
        return self._stream.seek(offset)


def _make_checked_tarinfo(check_offset: Callable[[int], None]) -> type[tarfile.TarInfo]:
    """Return a `TarInfo` class that rejects invalid headers, and checks an extended header's size.

    `tarfile` loads that header's payload in small reads, so the stream never sees the declared size.
    """

    class CheckedTarInfo(tarfile.TarInfo):
        @classmethod
        def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
            try:
                return super().fromtarfile(archive)
            except tarfile.InvalidHeaderError as error:  # type: ignore[attr-defined]
                raise tarfile.ReadError(error) from None  # `ignore_zeros` would skip the member.

        def _proc_member(self, archive: tarfile.TarFile) -> Any:  # tarfile's hook for subclasses
            if self.type in _EXTENDED_HEADER_TYPES:
                check_offset(self.offset + tarfile.BLOCKSIZE + self.size)
            return super()._proc_member(archive)  # type: ignore[misc]

    return CheckedTarInfo


def _open_decompressed(stream: IO[bytes]) -> IO[bytes]:
    header = stream.read(max(map(len, _DECOMPRESSORS)))
    stream.seek(0)
    for magic_number, open_decompressor in _DECOMPRESSORS.items():
        if header.startswith(magic_number):
            return cast(IO[bytes], open_decompressor(stream))
    return stream
