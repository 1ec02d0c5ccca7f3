"""`RunData`, and the serializers of the files that store it: splits.csv, data.json and earlier_splits.json.

The literal keys and column names here are a stored format. Changing one needs a new `FORMAT_VERSION`.
"""

import csv
import io
import json
from dataclasses import dataclass, replace

import numpy as np

from mtl_core.data.dataset import SPLITS, Dataset
from mtl_core.data.image_ref import ImageRef
from mtl_core.data.items import EMPTY_ITEM_TABLE, ItemTable
from mtl_core.data.splits.history import EMPTY_SPLIT_HISTORY, SplitHistory
from mtl_core.data.spreadsheet import unescape_cell, write_csv
from mtl_core.inference.decoder import Decoder
from mtl_core.inference.hierarchy import HierarchyEdge
from mtl_core.inference.intensity import UNCHECKED, IntensityMapping
from mtl_core.runtime.redaction import redact_file_names
from mtl_core.tasks import get_task_type_by_name

SPLITS_FILE = "splits.csv"
METADATA_FILE = "data.json"
HISTORY_FILE = "earlier_splits.json"
HISTORY_TAG = "mtl.splits_for"  # the model name that HISTORY_FILE belongs to

_LEADING_COLUMNS = ("path", "split", "sha256")  # followed by one for each task; the path is optional


@dataclass(frozen=True)
class RunData:
    """A run's dataset and hierarchy, with what is needed to detect a change in their source."""

    dataset: Dataset
    hierarchy_edges: tuple[HierarchyEdge, ...]
    source_digest: str  # of the tables' bytes and the directories' listings; empty if the images were staged
    excluded_digests: tuple[str, ...]  # of the images that the source lists and the dataset lacks
    history: SplitHistory = (
        EMPTY_SPLIT_HISTORY  # that the splits were inherited from; empty if they were read from a run
    )


def serialize_splits(dataset: Dataset, *, include_paths: bool) -> str:
    """Return the content of splits.csv."""
    stream, start = io.StringIO(newline=""), 0 if include_paths else 1
    rows = zip(dataset.images, dataset.splits.tolist(), *dataset.cells, strict=True)
    write_csv(
        stream,
        [*_LEADING_COLUMNS[start:], *(task.name for task in dataset.tasks)],
        ([image.name, split, image.digest, *cells][start:] for image, split, *cells in rows),
    )
    return stream.getvalue()


def deserialize_splits(text: str, dataset_name: str) -> Dataset:
    """Return the dataset as far as splits.csv describes it.

    Every task is multiclass, each distinct file is a group, and the bit depth is unchecked. Without a path
    column, every image's path is empty.
    """
    header, *rows = csv.reader(io.StringIO(text, newline=""))
    if header[0] != _LEADING_COLUMNS[0]:
        header, *rows = (["", *row] for row in (header, *rows))
    paths, splits, digests, *columns = (
        tuple(map(unescape_cell, column)) for column in zip(*rows, strict=True)
    )
    train_rows = [row for row, split in enumerate(splits) if split == "train"]
    return Dataset(
        name=dataset_name,
        tasks=tuple(
            get_task_type_by_name("label").create_task(
                unescape_cell(task_name), [cells[row] for row in train_rows]
            )
            for task_name, cells in zip(header[len(_LEADING_COLUMNS) :], columns, strict=True)
        ),
        images=tuple(map(ImageRef, paths, digests, strict=True)),
        cells=tuple(columns),
        splits=np.array(splits),
        groups=np.unique(digests, return_inverse=True)[1],
        intensity=UNCHECKED,
    )


def serialize_metadata(data: RunData, *, include_paths: bool) -> str:
    """Return the content of data.json: all that splits.csv lacks, except for the history."""
    dataset = data.dataset
    return json.dumps(
        {
            "name": dataset.name,
            "split_seed": dataset.split_seed,
            "notes": dataset.notes if include_paths else redact_file_names(dataset.notes),
            "with_relative": dataset.train_related_rows,
            "augmented": dataset.augmented_rows,
            "grouped_by": dataset.grouped_by,
            "subjects": dataset.subject_hashes,
            "groups": dataset.groups.tolist(),
            "source": data.source_digest,
            "left_out": data.excluded_digests,
            "intensity": dataset.intensity.to_dict(),
            **({"items": dataset.items.to_dict()} if dataset.items else {}),
            "decoder": Decoder(dataset.tasks, data.hierarchy_edges).to_dict(),
        }
    )


def deserialize_metadata(text: str, dataset: Dataset) -> RunData:
    """Complete `dataset`, which was read from splits.csv, with the content of data.json."""
    metadata = json.loads(text)
    decoder = Decoder.from_dict(metadata["decoder"])
    dataset = replace(
        dataset,
        name=metadata["name"],
        tasks=decoder.tasks,
        groups=np.array(metadata["groups"]),
        train_related_rows=tuple(metadata["with_relative"]),
        augmented_rows=tuple(metadata["augmented"]),
        grouped_by=tuple(metadata["grouped_by"]),
        subject_hashes=tuple(map(tuple, metadata["subjects"])),
        split_seed=metadata["split_seed"],
        intensity=IntensityMapping.from_dict(metadata["intensity"]),
        items=ItemTable.from_dict(metadata["items"]) if "items" in metadata else EMPTY_ITEM_TABLE,
        notes=tuple(metadata["notes"]),
    )
    return RunData(dataset, decoder.hierarchy_edges, metadata["source"], tuple(metadata["left_out"]))


def deserialize_source_digest(text: str) -> str:
    """Return only the source digest from the content of data.json."""
    return str(json.loads(text)["source"])


def serialize_history(history: SplitHistory) -> str:
    """Return the content of earlier_splits.json. The model name is stored in `HISTORY_TAG` instead."""
    keys_by_split = {
        split: sorted(key for key, key_split in history.split_by_key.items() if key_split == split)
        for split in SPLITS
    }
    return json.dumps(
        {
            **keys_by_split,
            "seed": history.split_seed,
            "trained": sorted(history.trained_keys),
            "versions": history.version_run_ids,
        }
    )


def deserialize_history(text: str, model_name: str) -> SplitHistory:
    """Return the split history in the content of earlier_splits.json."""
    stored = json.loads(text)
    return SplitHistory(
        model_name=model_name,
        split_seed=stored["seed"],
        split_by_key={key: split for split in SPLITS for key in stored[split]},
        trained_keys=frozenset(stored["trained"]),
        version_run_ids=tuple(stored["versions"]),
    )
