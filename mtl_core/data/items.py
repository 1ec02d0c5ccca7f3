"""The `ItemTable`: the item and the table inputs of each row of a dataset."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from mtl_core.data.records import ImageRecord
from mtl_core.inference.decoder import Decoder
from mtl_core.inference.fusion import FusionModel, expand_mask_to_items
from mtl_core.inference.item_schema import NO_ITEMS, ItemSchema
from mtl_core.inference.table_encoder import parse_columns
from mtl_core.inference.task import Floats, Indices, Mask


@dataclass(frozen=True)
class ItemTable:
    """A dataset's item and input columns. Without either, it is false and has no rows."""

    schema: ItemSchema = NO_ITEMS
    item_ids: tuple[int, ...] = ()  # numbered in order of first occurrence, so they reveal no identifier
    inputs: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # by column; "" is missing

    @classmethod
    def from_records(cls, schema: ItemSchema, records: Sequence[ImageRecord]) -> Self:
        if not schema:
            return cls()
        columns = zip(*(record.inputs for record in records), strict=True)
        return cls(
            schema,
            assign_item_ids([record.item for record in records]),
            dict(zip(schema.input_types, columns, strict=True)),
        )

    def __bool__(self) -> bool:
        return bool(self.schema)

    def __getitem__(self, rows: Indices) -> Self:
        if not self:
            return self
        inputs = {name: tuple(cells[row] for row in rows) for name, cells in self.inputs.items()}
        return type(self)(self.schema, tuple(self.item_ids[row] for row in rows), inputs)

    def get_ids(self) -> Indices:
        return np.array(self.item_ids, np.int64)

    def fuse_logits(self, model: FusionModel, decoder: Decoder, logits: Floats, embeddings: Floats) -> Floats:
        """Apply a model's fusion stage to the network's outputs for these rows."""
        inputs = parse_columns(model.encoders, self.inputs, len(logits))
        return model.predict(decoder, logits, embeddings, inputs, self.get_ids())

    def clear_repeated_cells(self, task_name: str, cells: Sequence[str]) -> list[str]:
        """Return a task's cells as they are scored: in an item task, each item has its label only once."""
        if task_name not in self.schema.item_tasks:
            return list(cells)
        first_rows: dict[tuple[int, str], int] = {}
        keys = zip(self.item_ids, cells, strict=True)
        return [key[1] if first_rows.setdefault(key, row) == row else "" for row, key in enumerate(keys)]

    def expand_mask(self, task_name: str, mask: Mask) -> Mask:
        """In an item task, extend `mask` to all images of each item that has one in it."""
        return expand_mask_to_items(mask, self.get_ids()) if task_name in self.schema.item_tasks else mask

    def to_dict(self) -> dict[str, Any]:
        return {"schema": self.schema.to_dict(), "item_ids": self.item_ids, "inputs": dict(self.inputs)}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        inputs = {name: tuple(cells) for name, cells in stored["inputs"].items()}
        return cls(ItemSchema.from_dict(stored["schema"]), tuple(stored["item_ids"]), inputs)


EMPTY_ITEM_TABLE = ItemTable()


def describe_item_scores(schema: ItemSchema) -> list[str]:
    """Return a note on how item tasks are scored, if there are any."""
    if not schema.item_tasks:
        return []
    return [
        "A task that is constant within items is scored once for each item, so its `images` counts items."
    ]


def assign_item_ids(items: Sequence[str]) -> tuple[int, ...]:
    """Number the items in order of first occurrence. Each row whose item is "" is an item by itself."""
    ids: dict[str | int, int] = {}
    return tuple(ids.setdefault(item or row, len(ids)) for row, item in enumerate(items))
