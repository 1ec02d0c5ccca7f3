"""A remote run stores pseudonyms of its subjects, and evaluation and promotion use them."""

import pandas as pd
import pytest

import mtl_core
from mtl_core.data.loading import load_dataset
from mtl_core.settings.data import DataSettings
from mtl_core.tracking.runs import Run
from tests.commands.test_subject_overlap import write_table


@pytest.mark.slow
def test_remote_run_stores_pseudonyms_that_only_its_key_matches(client, writable_shapes, tiny, monkeypatch):
    table, directory = pd.read_csv(writable_shapes)[["path", "colour"]], writable_shapes.parent
    writable_shapes.unlink()  # Its splits would apply to training on the tables beside it.
    table["patient_id"] = [f"P{row % 30:03}" for row in table.index]
    old_path, new_path = (
        write_table(table[:60], directory / "old.csv"),
        write_table(table[60:], directory / "new.csv"),
    )
    monkeypatch.setattr("mtl_core.artifacts.dataset.should_store_paths", lambda _: False)
    options = {"epochs": 10, "lr": 3e-3, "depth": "neck", "name": "shapes", "promote": True} | tiny
    first = mtl_core.train(old_path, **options)
    test_subject_count = first.images["test"] // 2
    assert mtl_core.evaluate(first.model_uri, new_path).images == test_subject_count

    second = mtl_core.train(new_path, **options)
    assert second.promotion.images > 0
    assert second.images["test"] == test_subject_count
    files = [Run.open(second.run_id).read_artifact(name) for name in ("data.json", "earlier_splits.json")]
    plain_hashes = set().union(*load_dataset(DataSettings(data=old_path)).subject_hashes)
    assert len(plain_hashes) == 30
    assert not any(plain_hash in content for plain_hash in plain_hashes for content in files)

    monkeypatch.setenv("MTL_SUBJECT_KEY", "the key of another user")
    with pytest.raises(mtl_core.MtlError, match=r"(?s)30 images.*MTL_SUBJECT_KEY"):
        mtl_core.evaluate(first.model_uri, new_path)
    assert mtl_core.train(new_path, **options).promotion.images == 0
