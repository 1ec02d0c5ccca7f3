"""Restoration of the arguments that `mlflow run` splits on Windows.

It quotes each value for cmd, and `subprocess` then quotes the whole line again. The first quotes therefore
arrive as literal characters, and protect no space. Each command in MLproject quotes its first argument, so
that this case can be detected.
"""

import ctypes
import re
import sys
from collections.abc import Sequence
from itertools import zip_longest

import click

_QUOTED_FIRST_ARGUMENT = '"--caller"'
_SEPARATOR = re.compile(r"[ \t]+")
_QUOTED_OR_BARE_VALUE = re.compile(r'"([^"]*)"|([^ \t]+)')
_ESCAPED_QUOTE = re.compile(r'(?<!\\)(\\\\)*\\\^"')


def has_literal_quotes(arguments: Sequence[str]) -> bool:
    """Return whether the quotes of `mlflow run` arrived as text, so that values were split at spaces."""
    return _QUOTED_FIRST_ARGUMENT in arguments[:1]


def get_command_line() -> str:
    """Return the unparsed command line on Windows. Unlike `sys.argv`, it preserves repeated spaces."""
    if sys.platform == "win32":
        read_command_line = ctypes.WINFUNCTYPE(ctypes.c_wchar_p)(("GetCommandLineW", ctypes.windll.kernel32))
        return str(read_command_line())
    return ""


def restore_arguments(fragments: Sequence[str], command_line: str) -> list[str]:
    """Join `fragments` with their separators in `command_line`, and split them again at the right spaces."""
    separators = _SEPARATOR.findall(command_line.partition("--caller")[2])[: len(fragments) - 1]
    pairs = zip_longest(fragments, separators, fillvalue=" ")
    text = "".join(fragment + separator for fragment, separator in pairs).rstrip(" ")
    if _ESCAPED_QUOTE.search(text):  # cmd has already dropped some of the value's quotes.
        raise click.UsageError(
            "On Windows, `mlflow run` can't pass a value that contains a double quote. "
            "Use single quotes, or put the setting in a YAML file and pass -P config=FILE."
        )
    values = _QUOTED_OR_BARE_VALUE.findall(_unescape_trailing_backslashes(text))
    return [bare or _unescape_value(quoted) for quoted, bare in values]


def _unescape_value(value: str) -> str:
    if "%" in value or "!" in value:  # Such a value has a caret before each special character.
        value = re.sub(r"\^(.?)", r"\1", value)
    return _unescape_trailing_backslashes(value)


def _unescape_trailing_backslashes(text: str) -> str:
    """Halve the trailing backslashes, which were doubled because a closing quote followed them."""
    return re.sub(r"(\\+)\1$", r"\1", text)
