"""Formatting of counts, lists and numbers for log messages, errors and reports."""

import math
from collections.abc import Iterable

_MAX_ITEM_LENGTH = 120


def format_count(number: int, noun: str) -> str:
    """Format a count with its regular noun: `1 image`, `1,200 images`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_list(items: Iterable[object], max_items: int = 5) -> str:
    """Join the first `max_items` items and count the rest: `a, b and 3 more`. Long items are truncated."""
    texts = [
        text if len(text) <= _MAX_ITEM_LENGTH else text[: _MAX_ITEM_LENGTH - 3] + "..."
        for text in map(str, items)
    ]
    suffix = f" and {len(texts) - max_items:,} more" if len(texts) > max_items else ""
    return ", ".join(texts[:max_items]) + suffix


def format_percent(fraction: float | None) -> str:
    """Format a fraction as a percentage with one decimal, never rounded up to 100%.

    None, NaN and infinity give a dash.
    """
    if fraction is None or not math.isfinite(fraction):
        return "–"
    return f"{min(fraction, 0.999) if fraction < 1 - 1e-6 else fraction:.1%}"


def format_significant_digits(value: float, digits: int = 3) -> str:
    """Format `value` to `digits` significant digits, or to all the digits of its integer part, up to 15."""
    integer_digits = len(f"{abs(value):.0f}")
    return f"{value:,.{max(digits, min(integer_digits, 15))}g}"


def format_percentage_points(difference: float) -> str:
    """Format a difference of two fractions as signed percentage points, with two decimals below 0.1."""
    decimals = 2 if 0 < abs(difference) < 0.001 else 1
    return f"{100 * difference:+.{decimals}f}".replace("-", "−")


def format_parameter_name(name: str) -> str:
    """Return the display name of a hyperparameter."""
    if name.startswith("weight."):
        return f"weight of {name.removeprefix('weight.')}"
    return "learning rate" if name == "lr" else name


def format_parameter_value(value: object) -> str:
    """Format the value of a hyperparameter; a float gets three significant digits."""
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def truncate_middle(text: str, max_length: int) -> str:
    """Truncate `text` in the middle, since long names often differ only at the end."""
    if len(text) <= max_length:
        return text
    return f"{text[: (max_length - 1) // 2]}…{text[-(max_length // 2) :]}"


def format_duration(seconds: float) -> str:
    """Format a duration in seconds, minutes or hours."""
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def format_byte_size(byte_count: float) -> str:
    """Format a size in decimal megabytes or gigabytes."""
    return f"{byte_count / 1e6:.0f} MB" if byte_count < 1e9 else f"{byte_count / 1e9:.1f} GB"
