"""Parsing a request to a model with items or inputs: a table whose rows each have one or more images."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from .fusion import FusionModel
from .inputs import IMAGE_COLUMN, split_images
from .item_schema import ItemSchema
from .table_encoder import InputError, parse_columns
from .task import Floats, Indices

_MAX_LISTED_COLUMNS = 20


class ItemRequest(NamedTuple):
    """The images of a request, in the order of its rows. The arrays have one element for each image."""

    images: list[object]
    rows: Indices
    item_ids: Indices
    inputs: Floats


def parse_item_request(request: object, model: FusionModel) -> ItemRequest:
    """Parse a DataFrame, a mapping of columns, one record or a list of records."""
    schema = model.schema
    table = _convert_to_table(request, schema)
    for name in schema.required_columns:
        if (count := list(table).count(name)) != 1:
            raise InputError(
                f"The input has {count} columns named {name!r}; expected one, though its cells may be empty. "
                f"{_describe_columns(table, schema)}"
            )
    images, rows = [], []
    for row, cells in enumerate(table[_find_image_columns(table, schema)].itertuples(index=False, name=None)):
        row_images = [image for cell in cells for image in split_images(cell) if not _is_missing(image)]
        if not row_images:
            raise InputError(f"Row {row} (zero-based) has no image; expected at least one.")
        images += row_images
        rows += [row] * len(row_images)
    item_ids = _factorize_items(table[schema.item_column]) if schema.item_column else np.arange(len(table))
    inputs = parse_columns(model.encoders, {name: table[name] for name in model.encoders}, len(table))
    indices = np.array(rows, np.int64)
    return ItemRequest(images, indices, item_ids[indices], inputs[indices])


def _convert_to_table(request: object, schema: ItemSchema) -> pd.DataFrame:
    if isinstance(request, pd.DataFrame):
        return request
    if isinstance(request, Mapping):
        # MLflow's server wraps the values of a single record in arrays without an axis.
        cells = {
            name: value.item() if getattr(value, "ndim", 1) == 0 else value for name, value in request.items()
        }
        lengths = {len(value) if pd.api.types.is_list_like(value) else -1 for value in cells.values()}
        if len(lengths) > 1 and -1 not in lengths:
            raise InputError(f"The input's columns have the lengths {sorted(lengths)}; expected one length.")
        if -1 not in lengths:
            return pd.DataFrame({name: pd.Series(list(value), dtype=object) for name, value in cells.items()})
        request = [cells]
    records = list(split_images(request))
    if not records:
        return pd.DataFrame(columns=[IMAGE_COLUMN, *schema.required_columns])
    if all(isinstance(record, Mapping) for record in records):
        return pd.DataFrame(records, dtype=object)
    return pd.Series(records, dtype=object).to_frame(IMAGE_COLUMN)


def _find_image_columns(table: pd.DataFrame, schema: ItemSchema) -> list[str]:
    """Return the model's image columns, or else the column `image`, or else the only one that is left."""
    other_names = [name for name in table.columns if name not in schema.required_columns]
    if not set(schema.image_columns).isdisjoint(other_names):
        if missing := [name for name in schema.image_columns if name not in other_names]:
            raise InputError(
                f"The input has no column {missing[0]!r}, whose cells may be empty. "
                f"{_describe_columns(table, schema)}"
            )
        return list(schema.image_columns)
    if IMAGE_COLUMN in other_names or len(other_names) == 1:
        return [IMAGE_COLUMN] if IMAGE_COLUMN in other_names else other_names
    raise InputError(f"The input has no column {IMAGE_COLUMN!r}. {_describe_columns(table, schema)}")


def _factorize_items(cells: pd.Series) -> Indices:
    """Number the items. A row with an empty cell is an item by itself."""
    if not all(map(pd.api.types.is_scalar, cells)):
        raise InputError(f"The column {cells.name!r} has a cell that is neither a string nor a number.")
    ids: dict[str | int, int] = {}
    keys = (row if _is_missing(cell) else str(cell).strip() for row, cell in enumerate(cells))
    return np.array([ids.setdefault(key, len(ids)) for key in keys], np.int64)


def _is_missing(cell: object) -> bool:
    if isinstance(cell, str):
        return not cell
    return cell is None or cell is pd.NA or (isinstance(cell, float) and bool(np.isnan(cell)))


def _describe_columns(table: pd.DataFrame, schema: ItemSchema) -> str:
    actual = ", ".join(repr(name)[:40] for name in list(table)[:_MAX_LISTED_COLUMNS]) or "none"
    expected = ", ".join(map(repr, [*(schema.image_columns or [IMAGE_COLUMN]), *schema.required_columns]))
    return f"Its columns are: {actual}. Pass a DataFrame with the columns {expected}."
