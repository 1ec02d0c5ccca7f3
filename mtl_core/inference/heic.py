"""HEIC detection and decoding. The decoder, pillow-heif, is optional because its wheels are GPLv2."""

from typing import IO

from PIL import Image

HEIC_HEADER_SIZE = 64  # the number of bytes that `is_heic` needs
MISSING_HEIC_DECODER_MESSAGE = (
    "a HEIC image, which needs pillow-heif (GPLv2). Install it with: pip install pillow-heif"
)

_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs")
_BRANDS_SHARED_WITH_AVIF = (b"mif1", b"msf1")


def is_heic(header: bytes) -> bool:
    """Return whether a file that starts with `header` is HEIC, judging by its `ftyp` box."""
    if header[4:8] != b"ftyp":
        return False
    major_brand, compatible_brands = header[8:12], header[16 : int.from_bytes(header[:4])]
    is_avif = b"avif" in compatible_brands or b"avis" in compatible_brands
    return major_brand in _HEIC_BRANDS or (major_brand in _BRANDS_SHARED_WITH_AVIF and not is_avif)


def open_heic(stream: IO[bytes]) -> Image.Image:
    """Open a HEIC image, or raise `ImportError` without pillow-heif.

    The plugin isn't registered, because that would change `Image.open` for the whole process.
    """
    from pillow_heif import HeifImageFile

    return HeifImageFile(stream)  # type: ignore[no-untyped-call]
