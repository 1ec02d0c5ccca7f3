"""The version check for stored data: older formats are read, and newer ones are rejected."""

from mtl_core.errors import MtlError


def check_format_version(source: object, version: int, max_version: int) -> None:
    """Raise MtlError if `version` exceeds `max_version`. `source` names the stored data in the message."""
    if version > max_version:
        raise MtlError(
            f"{source} has format version {version}; expected at most {max_version}. Upgrade mtl-core."
        )
