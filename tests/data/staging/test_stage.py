"""The stored forms of a stage, which must not follow the names in the code."""

import hashlib
import json

from mtl_core.data.staging.origins import Origin
from mtl_core.data.staging.stage import Stage, compute_stage_key, get_staged_digests
from mtl_core.data.staging.tables import StagingOptions


def test_stage_key_is_stable_across_releases():
    assert compute_stage_key("photos", StagingOptions("é", ("colour",))) == "3ea47d395260e31181ad53eb"


def test_origin_has_stable_json_keys():
    origin = Origin("a/b.parquet", "b.parquet", ".images", "image")
    stored = {"name": "a/b.parquet", "top": "b.parquet", "start": ".images", "image_column": "image"}
    assert json.loads(origin.to_json()) == stored
    assert Origin.from_json(json.dumps(stored)) == origin


def test_manifest_survives_truncated_line():
    with Stage(compute_stage_key("photos")).lock() as stage:
        stage.write_file("a", [b"first"])
        with (stage.directory / ".ledger").open("a") as manifest:
            manifest.write('\n["b", "3f')
        stage.write_file("c", [b"last"])
    digests = get_staged_digests([stage.directory / name for name in "abc"])
    assert digests == [hashlib.sha256(b"first").hexdigest(), "", hashlib.sha256(b"last").hexdigest()]
