"""A run stores the hashes of its subjects, and evaluation and promotion use them."""

import shlex
from pathlib import Path
from types import SimpleNamespace

import mlflow
import pandas as pd
import pytest

import mtl_core
from mtl_core.artifacts.dataset import read_split_assignments
from mtl_core.evaluation.overlap import require_known_subjects
from mtl_core.settings.data import SourceSettings
from mtl_core.tracking.models import Provenance
from mtl_core.tracking.runs import Run


def write_table(table, path):
    table.to_csv(path, index=False)
    return path


def test_evaluation_excludes_new_images_of_trained_subjects(client, writable_shapes, tiny):
    table, directory = pd.read_csv(writable_shapes)[["path", "colour"]], writable_shapes.parent
    writable_shapes.unlink()  # Its splits would apply to training on the tables beside it.
    # Thirty subjects with three images each. The column is recognized by its values, not by its name.
    table["fall"] = [f"P{row % 30:03}" for row in table.index]
    old_path = write_table(table[(table.index < 60) & (table.index % 30 < 24)], directory / "old.csv")
    new_path = write_table(table[60:], directory / "new.csv")
    trained = mtl_core.train(old_path, epochs=1, depth="neck", **tiny)
    # Registering reads the subjects back from the run.
    registered_uri = mtl_core.register(trained.run_id, name="registered").model_uri
    for model_uri in trained.model_uri, registered_uri:
        result = mtl_core.evaluate(model_uri, new_path)
        assert result.images == 6 + trained.images["test"] // 2
        assert result.trained_on == (trained.images["train"] + trained.images["val"]) // 2

    assert mtl_core.evaluate(registered_uri, new_path, group="none").images == 30
    ungrouped_path = write_table(table[60:].drop(columns="fall"), directory / "ungrouped.csv")
    assert mtl_core.evaluate(registered_uri, ungrouped_path).images == 30


def test_model_without_its_run_has_no_subject_hash_and_refuses_unverified_subjects(
    client, writable_shapes, tiny, use_store, tmp_path, monkeypatch
):
    table, directory = pd.read_csv(writable_shapes)[["path", "colour"]], writable_shapes.parent
    writable_shapes.unlink()  # Its splits would apply to training on the tables beside it.
    table["patient_id"] = [f"P{row % 30:03}" for row in table.index]
    old_path = write_table(table[:60], directory / "old.csv")
    new_path = write_table(table[60:], directory / "new.csv")
    trained = mtl_core.train(old_path, epochs=1, depth="neck", **tiny)
    subject_hashes = set().union(*read_split_assignments(Run.open(trained.run_id)).subject_hashes)
    model_directory = mlflow.artifacts.download_artifacts(trained.model_uri, dst_path=str(tmp_path / "model"))
    content = b"".join(path.read_bytes() for path in Path(model_directory).rglob("*") if path.is_file())
    assert len(subject_hashes) >= 30
    assert not any(subject_hash.encode() in content for subject_hash in subject_hashes)

    use_store(tmp_path / "other", monkeypatch)
    with pytest.raises(mtl_core.MtlError, match=rf"(?s)30 images.*{trained.run_id}.*--group patient_id"):
        mtl_core.evaluate(model_directory, new_path)
    with pytest.raises(mtl_core.MtlError, match="--group patient_id"):
        mtl_core.compare(model_directory, model_directory, new_path)
    assert mtl_core.evaluate(model_directory, new_path, group="patient_id").images == 30
    # Beside the model's own files, the digests identify every subject.
    combined_path = write_table(table, directory / "combined.csv")
    assert mtl_core.evaluate(model_directory, combined_path).images == trained.images["test"] * 3 // 2


def test_suggested_group_option_parses_to_model_groups():
    columns = [r"name:^(\d{1,3})_", "Name, first", "lesion"]
    model = SimpleNamespace(run_id="run", provenance=Provenance(group_columns=columns))
    with pytest.raises(mtl_core.MtlError) as raised:
        require_known_subjects(model, SimpleNamespace(unverified_count=1), ())
    (value,) = shlex.split(str(raised.value).rpartition("--group ")[2])
    assert sorted(SourceSettings(group=value).group) == sorted(columns)


def test_ungrouped_promotion_uses_test_rows_whose_subjects_cross_splits(client, writable_shapes, tiny):
    table = pd.read_csv(writable_shapes)
    write_table(table.assign(fall=[f"P{row // 30}-{row % 6}" for row in table.index]), writable_shapes)
    options = {"tasks": "colour", "group": "none", "depth": "neck"} | tiny
    mtl_core.train(writable_shapes, epochs=1, **options)
    result = mtl_core.train(writable_shapes, epochs=2, promote=True, **options)
    assert result.promotion.images == 18
