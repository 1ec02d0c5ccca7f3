"""Reading the item and input columns of a trained model from other data."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from mtl_core.data.dataset import Dataset
from mtl_core.data.items import ItemTable
from mtl_core.data.loading import load_inventory
from mtl_core.data.readers.sources import read_for_prediction
from mtl_core.data.records import ImageRecord
from mtl_core.data.staging.labelled import read_staged
from mtl_core.data.staging.origins import replace_staged_paths_in_errors
from mtl_core.errors import MtlError
from mtl_core.inference.item_schema import ItemSchema
from mtl_core.settings.data import DataSettings, SourceSettings
from mtl_core.settings.loading import replace_settings


@dataclass(frozen=True)
class ItemRows:
    """Images, with the item and the inputs of each."""

    paths: list[Path]
    items: ItemTable
    item_names: list[str]

    @classmethod
    def from_records(cls, records: Sequence[ImageRecord], schema: ItemSchema) -> Self:
        paths, names = [record.path for record in records], [record.item for record in records]
        return cls(paths, ItemTable.from_records(schema, records), names)

    @classmethod
    def from_paths(cls, paths: Sequence[Path], schema: ItemSchema) -> Self:
        """Make each image an item whose inputs are all missing."""
        inputs = dict.fromkeys(schema.input_types, ("",) * len(paths))
        return cls(list(paths), ItemTable(schema, tuple(range(len(paths))), inputs), [""] * len(paths))


@replace_staged_paths_in_errors()
def read_item_rows(settings: SourceSettings, schema: ItemSchema) -> ItemRows:
    """Read every row of `settings.data`, which must have the columns of `schema`."""
    data = read_staged(settings, lambda local_settings: read_for_prediction(local_settings, schema))
    return ItemRows.from_records(data.rows, schema)


def load_item_table(settings: DataSettings, dataset: Dataset, schema: ItemSchema) -> ItemTable:
    """Return the columns of `schema` for the rows of `dataset`, reading its source again if it lacks any."""
    if schema.is_subset_of(dataset.items.schema):
        return dataset.items
    item = schema.item_source if schema.item_column else None
    inputs = [":".join(pair) for pair in schema.input_types.items()]
    inventory = load_inventory(replace_settings(settings, item=item, inputs=inputs))
    # A row is matched by its path, or else by its content, since the files of a resumed run may have moved.
    records = dict(zip(inventory.digests, inventory.rows, strict=True))
    records |= {str(record.path): record for record in inventory.rows}
    if missing := [image for image in dataset.images if image.digest not in records]:
        raise MtlError(f"{missing[0].name} is no longer in the data.")
    return ItemTable.from_records(
        schema, [records.get(image.path) or records[image.digest] for image in dataset.images]
    )
