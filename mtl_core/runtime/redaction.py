"""Removing file names from notes before they are uploaded."""

import re
from collections.abc import Iterable

_PATH_PATTERN = re.compile(r"\.\d*[^\W\d]|[/\\]")  # a file extension or a path separator


def redact_file_names(notes: Iterable[str]) -> list[str]:
    """Remove the examples that follow a note's colon, and any note that still contains a path.

    All examples are removed, since a table may identify its images by bare IDs that don't look like paths.
    """
    summaries = [note.partition(": ")[0].rstrip(".") for note in notes]
    return [f"{summary}." for summary in summaries if " " in summary and not _PATH_PATTERN.search(summary)]
