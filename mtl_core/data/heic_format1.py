"""Adapter for format 1 models, whose code imports pillow-heif as it loads, even if it gets no HEIC image."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from types import ModuleType
from typing import IO, NoReturn

from mtl_core.inference.heic import MISSING_HEIC_DECODER_MESSAGE

_MODULE_NAME = "pillow_heif"


@contextmanager
def patch_format1_heic_import() -> Iterator[None]:
    """Make `import pillow_heif` succeed in the block, with a stub module if it is not installed.

    A model that imports the stub fails only on HEIC images, with the installation advice.
    """
    if _can_import_decoder():
        yield
        return
    stub = ModuleType(_MODULE_NAME)
    vars(stub)["HeifImageFile"] = _raise_missing_decoder
    previous_entries = {name: sys.modules[name] for name in sys.modules.keys() & {_MODULE_NAME}}
    sys.modules[_MODULE_NAME] = stub
    try:
        yield
    finally:
        sys.modules.pop(_MODULE_NAME, None)
        sys.modules.update(previous_entries)


def _can_import_decoder() -> bool:
    try:
        return find_spec(_MODULE_NAME) is not None
    except ValueError:  # An enclosing block installed the stub, which has no spec.
        return False


def _raise_missing_decoder(stream: IO[bytes]) -> NoReturn:
    raise ImportError(MISSING_HEIC_DECODER_MESSAGE)
