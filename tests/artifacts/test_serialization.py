"""The stored keys and values are those of formats 2 and 3, whatever the fields are called."""

import json

import numpy as np

from mtl_core.artifacts.serialization import (
    deserialize_history,
    deserialize_metadata,
    deserialize_source_digest,
    deserialize_splits,
    serialize_history,
    serialize_metadata,
    serialize_splits,
)
from mtl_core.data.dataset import Dataset
from mtl_core.data.splits.history import SplitHistory
from mtl_core.inference.intensity import UNCHECKED

SPLITS_CSV = """\
path,split,sha256,species,class
/data/0.png,train,aa,rat,mammal
/data/1.png,train,bb,'=hen,bird
/data/2.png,val,aa,,mammal
"""
METADATA = {
    "name": "pets",
    "split_seed": 7,
    "notes": ["A note."],
    "with_relative": [2],
    "augmented": [1],
    "grouped_by": ["owner"],
    "subjects": [["0f"], [], ["0f"]],
    "groups": [4, 5, 6],
    "source": "cc",
    "left_out": ["dd"],
    "intensity": {
        "eight_bit": False,
        "deep": {"black": 1.0, "white": 2.0, "least": 3.0, "most": 4.0, "flattest": 5.0},
        "checked": True,
    },
    "decoder": {
        "tasks": [
            {"name": "species", "labels": ["=hen", "rat"], "kind": "label", "constants": []},
            {"name": "class", "labels": ["bird", "mammal"], "kind": "label", "constants": []},
        ],
        "links": [{"child": 0, "parent": 1, "parents": [0, 1]}],
        "calibrations": {},
        "promises": {},
    },
}


def test_splits_csv_round_trips():
    dataset = deserialize_splits(SPLITS_CSV, "pets")
    assert dataset.cells == (("rat", "=hen", ""), ("mammal", "bird", "mammal"))
    assert (dataset.groups.tolist(), dataset.intensity) == ([0, 1, 0], UNCHECKED)
    assert serialize_splits(dataset, include_paths=True) == SPLITS_CSV


def test_splits_csv_without_paths_keeps_digests_splits_and_labels():
    text = serialize_splits(deserialize_splits(SPLITS_CSV, "pets"), include_paths=False)
    assert text.splitlines() == [line.partition(",")[2] for line in SPLITS_CSV.splitlines()]
    dataset = deserialize_splits(text, "pets")
    assert [(image.path, image.digest) for image in dataset.images] == [("", "aa"), ("", "bb"), ("", "aa")]
    assert dataset.digest == deserialize_splits(SPLITS_CSV, "pets").digest


def test_metadata_json_without_paths_has_no_file_name_in_notes():
    notes = ["Left out 2 unreadable images: 1007 (line 3), a/b.png.", "Did not read x.txt.", "A note."]
    data = deserialize_metadata(json.dumps(METADATA | {"notes": notes}), deserialize_splits(SPLITS_CSV, ""))
    stored = json.loads(serialize_metadata(data, include_paths=False))
    assert stored == METADATA | {"notes": ["Left out 2 unreadable images.", "A note."]}


def test_metadata_json_round_trips():
    text = json.dumps(METADATA)
    data = deserialize_metadata(text, deserialize_splits(SPLITS_CSV, "data"))
    dataset: Dataset = data.dataset
    assert (dataset.name, dataset.split_seed, dataset.grouped_by) == ("pets", 7, ("owner",))
    assert (dataset.train_related_rows, dataset.augmented_rows, dataset.subject_hashes) == (
        (2,),
        (1,),
        (("0f",), (), ("0f",)),
    )
    assert np.array_equal(dataset.groups, [4, 5, 6])
    assert (data.source_digest, data.excluded_digests) == ("cc", ("dd",))
    assert deserialize_source_digest(text) == "cc"
    assert json.loads(serialize_metadata(data, include_paths=True)) == METADATA


def test_history_json_round_trips():
    text = (
        '{"train": ["aa", "bb"], "val": [], "test": ["cc"], "seed": 7, "trained": ["aa"], "versions": ["r1"]}'
    )
    history = SplitHistory(
        model_name="pets",
        split_seed=7,
        split_by_key={"bb": "train", "cc": "test", "aa": "train"},
        trained_keys=frozenset({"aa"}),
        version_run_ids=("r1",),
    )
    assert deserialize_history(text, "pets") == history
    assert serialize_history(history) == text
