"""The types of settings. Each also parses the single string that an option or a `-P` parameter provides."""

import csv
import io
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from mtl_core.errors import MtlError

# The supported URL schemes, each with the extra that installs its fsspec driver, if it needs one.
EXTRA_BY_URL_SCHEME = {
    "s3": "s3",
    "gs": "gcs",
    "gcs": "gcs",
    "az": "azure",
    "abfs": "azure",
    "abfss": "azure",
    "hf": "",
    "memory": "",
}
IN_MEMORY_URL_PREFIX = "python://"  # of the URL that identifies a staged in-memory table

_IN_MEMORY_TABLE_CLASSES = {
    ("pandas", "DataFrame"),
    ("datasets", "Dataset"),
    ("datasets", "DatasetDict"),
    ("datasets", "IterableDataset"),
    ("datasets", "IterableDatasetDict"),
}
_MIN_IMAGE_SIZE = 16
_MAX_IMAGE_SIZE = 2048


class SettingsGroup(BaseModel):
    """A group of settings. Its fields define the options, keywords, YAML keys and logged parameters."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False, defer_build=True
    )


class SearchRange(SettingsGroup):
    """The interval from which a study samples a numeric setting."""

    low: float
    high: float
    log: bool = False

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError("low must be below high, and above 0 on a log scale")
        return self


def expand_user(path: str | os.PathLike[str]) -> Path:
    """Expand a leading `~`. Unlike `Path.expanduser`, this doesn't raise for a file named `~1.csv`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def is_url(value: object) -> bool:
    return isinstance(value, str) and bool(re.match(r"[A-Za-z][\w+.:-]+://", value))


def is_remote_url(value: object) -> bool:
    """Return whether `value` is a URL other than that of a staged in-memory table."""
    return is_url(value) and not str(value).startswith(IN_MEMORY_URL_PREFIX)


def is_in_memory_table(value: object) -> bool:
    """Return whether `value` is a pandas DataFrame or a Hugging Face dataset, or of a subclass of one.

    Classes are compared by package and name, so that neither library is imported.
    """
    return any(
        (base.__module__.partition(".")[0], base.__name__) in _IN_MEMORY_TABLE_CLASSES
        for base in type(value).__mro__
    )


def validate_url(url: str) -> str:
    """Return `url` with a lowercase scheme and no trailing slash, or raise MtlError if it is unsupported.

    Settings are logged, so a URL that may hold credentials is rejected, and the message omits it.
    """
    if re.fullmatch(rf"{IN_MEMORY_URL_PREFIX}[0-9a-f]{{24}}/[\w-]+", url):
        return url
    scheme, _, location = url.partition("://")
    scheme = scheme.lower()
    authority = location.partition("/")[0]
    has_userinfo_or_query = "?" in location or ("@" in authority and not scheme.startswith("abfs"))
    may_have_credentials = has_userinfo_or_query or ":" in authority
    rotation_hint = (
        " If the URL has credentials and was passed to `mlflow run`, they may have been logged: rotate them."
    )
    if scheme not in EXTRA_BY_URL_SCHEME:
        raise MtlError(
            f"The URL scheme {scheme}:// is not supported; expected s3://, gs://, az:// or hf://. "
            "Use one of those, or download the data and pass its path."
            + (rotation_hint if may_have_credentials else "")
        )
    if may_have_credentials:
        raise MtlError(
            f"The {scheme}:// URL has credentials, a port or a query, which would be logged. Pass only the "
            "bucket and the path, and set the rest in the environment, as for the store's own tools."
            + rotation_hint
        )
    if not authority.strip(".") or "\\" in location:
        raise MtlError(f"Invalid URL {url}; expected the form {scheme}://bucket/path.")
    return f"{scheme}://{location.rstrip('/')}"


def parse_image_size(size: int | str) -> tuple[int, int]:
    """Return the (height, width) of a validated `image_size`, such as 224 or "224x448"."""
    height, _, width = str(size).partition("x")
    return int(height), int(width or height)


def _normalize_image_size(value: Any) -> int | str:
    """Return an integer for a square, and otherwise "HEIGHTxWIDTH"."""
    if isinstance(value, list | tuple):
        value = "x".join(map(str, value))
    if match := re.fullmatch(r"(\d{1,4})(?:\.0|\s*[xX×]\s*(\d{1,4}))?", str(value).strip()):
        height, width = int(match[1]), int(match[2] or match[1])
        if all(_MIN_IMAGE_SIZE <= length <= _MAX_IMAGE_SIZE for length in (height, width)):
            return height if height == width else f"{height}x{width}"
    raise ValueError(
        f"expected {_MIN_IMAGE_SIZE} to {_MAX_IMAGE_SIZE} pixels, as 224, or a height and a width, as 224x448"
    )


def _parse_data_location(value: Any) -> Path | str:
    if is_url(value):
        return validate_url(value)
    if not isinstance(value, str | os.PathLike):
        raise MtlError(
            f"The data has type {type(value).__name__}; expected a path, a URL, a pandas DataFrame or a "
            "Hugging Face Dataset."
        )
    return expand_user(value).absolute()


class LocationTuple(tuple[Path | str, ...]):
    """Two or more data locations. It prints in the syntax that an option or a parameter accepts."""

    __slots__ = ()

    def __str__(self) -> str:
        buffer = io.StringIO()
        csv.writer(buffer, lineterminator="").writerow(self)
        return buffer.getvalue()


def list_locations(value: Path | str | tuple[Path | str, ...] | None) -> list[Path | str]:
    """Return the locations in a setting that may hold none, one or several."""
    return list(value) if isinstance(value, tuple) else [value] if value else []


def split_locations(value: Any, directory: Path = Path()) -> list[Any]:
    """Return the items of a list, or of `a.csv,b.csv`. A comma in one existing path or URL is literal."""
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, str) and value.startswith('["'):  # as a run logs the parameter
        with suppress(ValueError, RecursionError):
            return list(json.loads(value))

    def is_location(text: str) -> bool:
        path = directory / expand_user(text)
        return os.path.exists(path) or any(map(os.path.isfile, path.parents))  # noqa: PTH110

    if isinstance(value, str) and "," in value and "\n" not in value and not is_location(value):
        first, *others = items = _parse_comma_separated(value) or [value]
        if any(map(is_url, others)) or (
            all(map(is_location, others)) if is_url(first) else is_location(first)
        ):
            return list(items)
    return [value]


def _parse_data_locations(value: Any) -> Any:
    items = split_locations(value)
    if not items or any(isinstance(item, str) and not item.strip() for item in items):
        raise ValueError("expected at least one path, and no empty one")
    locations = tuple(dict.fromkeys(map(_parse_data_location, items)))
    return locations[0] if len(locations) == 1 else locations


def _parse_comma_separated(value: Any) -> Any:
    """Split a string as one CSV row, so that a quoted item may contain a comma."""
    if not isinstance(value, str):
        return value
    items = next(csv.reader([value], skipinitialspace=True), [])
    return [item.strip() for item in items if item.strip()]


def _parse_key_value_pairs(value: Any) -> Any:
    """Parse `a=1,b=2`. A key may contain `=`."""
    if not isinstance(value, str):
        return value
    pairs = [item.rpartition("=") for item in _parse_comma_separated(value)]
    if not all(key for key, _, _ in pairs):
        raise ValueError("expected name=value,name=value")
    return {key.strip(): number.strip() for key, _, number in pairs}


def _parse_inline_yaml(value: Any) -> Any:
    try:
        return yaml.safe_load(value) if isinstance(value, str) else value
    except yaml.YAMLError:
        raise ValueError("it is not valid YAML") from None


# These are not `type` statements, which `get_origin` and `get_args` would not look through.
LocalPath = Annotated[Path, AfterValidator(lambda path: expand_user(path).absolute())]
DataLocation = Annotated[Path | str, BeforeValidator(_parse_data_location)]  # A validated str is a URL.
DataLocations = Annotated[
    Path | str | tuple[Path | str, ...],
    BeforeValidator(_parse_data_locations),
    AfterValidator(lambda value: LocationTuple(value) if isinstance(value, tuple) else value),
]
Device = Annotated[
    str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$", description="One of auto, cpu, mps, cuda, cuda:N.")
]
ImageSize = Annotated[int | str, BeforeValidator(_normalize_image_size)]
NameList = Annotated[tuple[str, ...], BeforeValidator(_parse_comma_separated)]
WeightsByTask = Annotated[dict[str, Annotated[float, Field(ge=0)]], BeforeValidator(_parse_key_value_pairs)]
LabelNames = Annotated[dict[str, list[str] | dict[str, str]], BeforeValidator(_parse_inline_yaml)]
SearchRanges = Annotated[
    dict[str, SearchRange | Annotated[list[Any], Field(min_length=1)]], BeforeValidator(_parse_inline_yaml)
]
