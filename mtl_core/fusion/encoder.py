"""Fitting the encoders of the table inputs, and the projection of the frozen image features."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from mtl_core.inference.fusion import Projection
from mtl_core.inference.item_schema import NUMBER
from mtl_core.inference.table_encoder import (
    CategoryEncoder,
    ColumnEncoder,
    NumberEncoder,
    normalize_category,
    parse_number,
)
from mtl_core.inference.task import Floats, Indices
from mtl_core.tasks.regression.target_transform import fit_target_transform

LINEAR_FUNCTION_COUNT = (
    2  # A `NumberEncoder`'s first functions: the number with and without its skew removed.
)

_KNOT_QUANTILES = (0, 0.01, 0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95, 0.99, 1)
_MAX_STANDARD_SCORE = 5.0
_MAX_CATEGORIES = 256
_MIN_CATEGORY_ITEMS = 2  # A value of one item teaches little, and could identify it.
_MAX_COMPONENTS = 64
_MIN_RELATIVE_VARIANCE = 1e-3  # of the first component. Whitening a weaker one would amplify rounding errors.


def fit_column_encoder(input_type: str, cells: Sequence[str], item_ids: Indices) -> ColumnEncoder:
    """Fit the encoder of one column to its training cells. A value counts once for each item."""
    values = [cell for _, cell in dict.fromkeys(zip(item_ids.tolist(), cells, strict=True))]
    return _fit_number_encoder(values) if input_type == NUMBER else _fit_category_encoder(values)


def fit_projection(embeddings: Floats) -> Projection:
    """Fit the whitened principal components of (rows, width) `embeddings`. There may be none."""
    mean = embeddings.mean(axis=0, dtype=np.float64)
    centered = embeddings - mean
    variances, components = np.linalg.eigh(centered.T @ centered / len(centered))
    is_kept = variances > max(_MIN_RELATIVE_VARIANCE * variances.max(initial=0), 1e-12)
    indices = np.flatnonzero(is_kept)[::-1][:_MAX_COMPONENTS]
    matrix = (components[:, indices] / np.sqrt(variances[indices])).round(5)
    return Projection(matrix, -mean @ matrix)


def _fit_number_encoder(cells: Sequence[str]) -> NumberEncoder:
    """Fit two standardized linear functions, and a ramp between each two quantiles."""
    numbers = np.array([parse_number(cell) for cell in cells if cell] or [0.0])
    knots = np.unique(np.quantile(numbers, _KNOT_QUANTILES, method="nearest"))
    transform = fit_target_transform(numbers)
    winsorized = numbers.clip(*np.quantile(numbers, [0.01, 0.99]))
    linear = [transform.apply(knots), (knots - winsorized.mean()) / (winsorized.std() or transform.spread)]
    ramps = np.tri(len(knots), len(knots) - 1, -1)
    values = np.column_stack([*np.clip(linear, -_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE), ramps])
    return NumberEncoder(knots, values - [np.interp(numbers, knots, ys).mean() for ys in values.T])


def _fit_category_encoder(cells: Sequence[str]) -> CategoryEncoder:
    counts = Counter(sorted(map(normalize_category, cells))).most_common(_MAX_CATEGORIES)
    kept = {category: count for category, count in counts if count >= _MIN_CATEGORY_ITEMS}
    return CategoryEncoder(tuple(kept), np.array(list(kept.values()), float) / max(sum(kept.values()), 1))
