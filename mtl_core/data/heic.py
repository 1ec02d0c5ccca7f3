"""Detection of the data and models that need pillow-heif, the optional HEIC decoder."""

from collections.abc import Iterable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from mtl_core.data.image_ref import ImageRef
from mtl_core.errors import MtlError
from mtl_core.inference.heic import HEIC_HEADER_SIZE, MISSING_HEIC_DECODER_MESSAGE, is_heic
from mtl_core.inference.images import ImageError, open_file


def has_heic_decoder() -> bool:
    """Return whether pillow-heif is installed, without importing it."""
    with suppress(ValueError):  # The format 1 adapter's stub module has no spec.
        return find_spec("pillow_heif") is not None
    return False


def is_heic_file(path: Path) -> bool:
    """Return whether the file's header is HEIC, whatever its suffix. An unreadable file gives False."""
    with suppress(ImageError, OSError), open_file(path) as stream:
        return is_heic(stream.read(HEIC_HEADER_SIZE))
    return False


def find_first_heic_image(images: Iterable[ImageRef]) -> ImageRef | None:
    """Return the first HEIC image, or None."""
    return next((image for image in images if is_heic_file(Path(image.path))), None)


def check_heic_decoder(images: Iterable[ImageRef]) -> None:
    """Raise an `MtlError` if an image is HEIC and pillow-heif is not installed.

    A resumed run's images may have been validated in another environment.
    """
    if not has_heic_decoder() and (image := find_first_heic_image(images)):
        raise MtlError(f"{image.name} is {MISSING_HEIC_DECODER_MESSAGE}")


def get_heic_requirement() -> str:
    """Return the pip requirement for pillow-heif, pinned to the installed version if there is one."""
    try:
        import pillow_heif
    except ImportError:
        return "pillow-heif"
    # Not `importlib.metadata`: the module may come from a distribution of another name.
    return f"pillow-heif=={pillow_heif.__version__}"
