import re
import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import mtl_core
from mtl_core.data.loading import load_dataset
from mtl_core.errors import StoreError
from mtl_core.features import store
from mtl_core.settings.data import DataSettings
from mtl_core.training import defaults

IMAGE_COUNT = 90
SINGLE_TAIL_FEATURE_COUNT = 7


def get_file_names(rows):
    return [Path(row.path).name for row in rows]


def mislabel_image_004(table_path):
    table_path.write_text(table_path.read_text().replace("004.png,cool,green", "004.png,warm,green"))


@pytest.fixture
def extractions(client, tmp_path, monkeypatch):
    """The (feature count, image count) of each feature extraction, starting from an empty cache."""
    monkeypatch.setenv("MTL_CACHE_DIR", str(tmp_path / "cache"))
    calls, extract_features = [], store.extract_to_cache

    def record_extraction(partition, device, feature_names, views):
        calls.append((len(feature_names), len(views)))
        return extract_features(partition, device, feature_names, views)

    monkeypatch.setattr(store, "extract_to_cache", record_extraction)
    return calls


def test_check_reports_each_type_of_data_problem(writable_shapes, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    image_directory = writable_shapes.parent / "images"
    shutil.copy(image_directory / "000.png", image_directory / "copy.png")
    Image.open(image_directory / "018.png").save(image_directory / "leak.jpg", quality=95)
    (image_directory / "broken.png").write_bytes((image_directory / "001.png").read_bytes()[:200])
    mislabel_image_004(writable_shapes)
    extra_rows = [
        "images/copy.png,warm,red,bar,train",
        "images/leak.jpg,warm,red,disc,train",
        "images/broken.png,warm,red,disc,train",
    ]
    writable_shapes.write_text("\n".join([writable_shapes.read_text(), *extra_rows]))
    (tmp_path / "suspects.png").write_text("user file")

    result = mtl_core.check(writable_shapes, depth="neck", **tiny)

    assert result.labels["colour"] == {"red": 33, "green": 30, "blue": 30}
    assert [(row.origin, row.problem) for row in result.unreadable] == [("labels.csv line 94", "truncated")]
    assert list(map(get_file_names, result.copies)) == [["000.png", "copy.png"], ["018.png", "leak.jpg"]]
    assert list(map(get_file_names, result.leaks)) == [["018.png", "leak.jpg"]]
    assert list(map(get_file_names, result.conflicts)) == [["000.png", "copy.png"]]
    assert get_file_names(result.hierarchy_breaks) == ["004.png"]
    assert "green goes with warmth cool, not warm" in repr(result)
    assert "004.png" in get_file_names(result.suspects)
    assert (Path(result.picture).name, Image.open(result.picture).format) == ("suspects-2.png", "PNG")
    assert (tmp_path / "suspects.png").read_text() == "user file"
    assert not (tmp_path / "mlflow.db").exists()


def test_study_after_check_extracts_no_features(shapes, tiny, extractions):
    mtl_core.check(shapes, **tiny)
    assert [image_count for _, image_count in extractions] == [IMAGE_COUNT]
    mtl_core.tune(shapes, **tiny, trials=3, epochs=1, register=False)
    assert len(extractions) == 1


def test_check_extracts_only_required_features_if_cache_is_full(shapes, tiny, extractions, monkeypatch):
    monkeypatch.setattr(
        store, "ensure_cache_space", Mock(side_effect=[StoreError("The cache is full."), None])
    )
    assert mtl_core.check(shapes, **tiny).rows == IMAGE_COUNT
    assert extractions == [(SINGLE_TAIL_FEATURE_COUNT, IMAGE_COUNT)]


def test_check_extracts_only_required_features_if_study_would_subsample(
    shapes, tiny, extractions, monkeypatch
):
    monkeypatch.setattr(defaults, "_DEFAULT_SAMPLE_SIZE", 10)
    assert mtl_core.check(shapes, **tiny).rows == IMAGE_COUNT
    assert extractions == [(SINGLE_TAIL_FEATURE_COUNT, IMAGE_COUNT)]


def test_check_extracts_nothing_if_required_features_are_cached(shapes, tiny, extractions):
    mtl_core.check(shapes, **tiny, tail_start=4)
    mtl_core.check(shapes, **tiny)
    assert extractions == [(SINGLE_TAIL_FEATURE_COUNT, IMAGE_COUNT)]


@pytest.mark.slow
def test_check_does_not_import_mlflow(shapes, tiny, start_process, to_cli_options, tmp_path):
    code = "import sys; sys.modules['mlflow'] = None; from mtl_core.cli.main import main; main()"
    options = to_cli_options(tiny | {"data": shapes, "depth": "neck"})
    process = start_process(
        sys.executable, "-c", code, "check", *options, cwd=tmp_path, env={"OMP_NUM_THREADS": "2,1"}
    )
    _, stderr = process.communicate()
    assert process.returncode == 0, stderr


def test_check_reports_reason_if_training_would_reject_data(writable_shapes, tiny):
    writable_shapes.write_text(writable_shapes.read_text().replace(",train", ",test"))
    result = mtl_core.check(writable_shapes, **tiny)
    assert (result.rows, result.suspects) == (IMAGE_COUNT, [])
    assert "train" in result.refusal
    assert result.refusal in repr(result)


def test_check_lists_similar_pair_that_is_not_a_duplicate(writable_shapes, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    image_directory = writable_shapes.parent / "images"
    # The same patches in another arrangement have similar pooled features, but no alignment matches them.
    patches = np.array(Image.open(image_directory / "000.png")).reshape(3, 16, 3, 16, 3).swapaxes(1, 2)
    shuffled = patches.reshape(9, 16, 16, 3)[[4, 8, 1, 6, 0, 3, 2, 5, 7]].reshape(patches.shape)
    Image.fromarray(shuffled.swapaxes(1, 2).reshape(48, 48, 3)).save(image_directory / "024.png")

    result = mtl_core.check(writable_shapes, depth="neck", **tiny)

    assert result.copies == result.leaks == []
    assert get_file_names(result.lookalikes[0].images) == ["024.png", "000.png"]
    assert "images/024.png (labels.csv line 26) in test and images/000.png" in repr(result)


def test_check_lists_subject_that_spans_user_splits(writable_shapes, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = pd.read_csv(writable_shapes)
    table["patient"] = [f"p{row // 2}" for row in table.index]
    table.loc[[24, 25], "patient"] = "p0"
    table.to_csv(writable_shapes, index=False)

    result = mtl_core.check(writable_shapes, tasks="warmth,colour,shape", depth="neck", **tiny)

    assert list(map(get_file_names, result.leaks)) == [["000.png", "001.png", "024.png", "025.png"]]
    assert (sum(result.images.values()), result.with_relative) == (result.rows - 2, [])


def test_contact_sheet_overwrites_only_its_unmodified_earlier_output(writable_shapes, tiny, tmp_path):
    mislabel_image_004(writable_shapes)
    output_path = tmp_path / "issues.png"
    for _ in range(2):
        assert mtl_core.check(writable_shapes, picture=output_path, depth="neck", **tiny).picture == str(
            output_path
        )

    Image.open(output_path).rotate(90).save(output_path)
    for path in output_path, writable_shapes, writable_shapes.parent / "images/000.png":
        original_content = path.read_bytes()
        with pytest.raises(mtl_core.MtlError, match=re.escape(path.name)):
            mtl_core.check(writable_shapes, picture=path, depth="neck", **tiny)
        assert path.read_bytes() == original_content


@pytest.mark.slow
def test_filled_cell_of_check_batch_replaces_label(writable_shapes, tiny, tmp_path):
    mislabel_image_004(writable_shapes)
    result = mtl_core.check(writable_shapes, out=tmp_path / "fixes.csv", **tiny)
    original = load_dataset(DataSettings(data=writable_shapes))
    assert load_dataset(DataSettings(data=[writable_shapes, result.batch])).digest == original.digest

    batch = pd.read_csv(result.batch, dtype=str, keep_default_na=False).set_index("path")
    row = batch.loc["shapes/images/004.png"]
    assert (row.warmth, row.mtl_current_warmth, row.mtl_suggested_warmth) == ("", "warm", "cool")
    batch.loc[row.name, "warmth"] = "cool"
    batch.to_csv(result.batch)
    corrected = load_dataset(DataSettings(data=[writable_shapes, result.batch]))
    writable_shapes.write_text(writable_shapes.read_text().replace("warm,green", "cool,green"))
    assert corrected.digest == load_dataset(DataSettings(data=writable_shapes)).digest
