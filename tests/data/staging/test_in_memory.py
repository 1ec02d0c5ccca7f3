import io

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from mtl_core.data.staging.image_cells import get_image_bytes
from mtl_core.data.staging.in_memory import stage_in_memory
from mtl_core.data.staging.tables import StagingOptions
from mtl_core.errors import MtlError
from mtl_core.inference.images import load_pixels
from tests.storage_formats import archive_directory, read_frame, read_frame_with_image_bytes


@pytest.fixture
def load_in_memory(load_source):
    return lambda table, **options: load_source(stage_in_memory(table, StagingOptions()), **options)


@pytest.fixture(scope="module")
def datasets():
    import datasets

    return datasets


@pytest.fixture(scope="module")
def hub_dataset(table, datasets):
    """A Hugging Face Dataset with embedded images and a ClassLabel column."""
    dataset = datasets.Dataset.from_dict(read_frame_with_image_bytes(table).to_dict("list"))
    return dataset.cast_column("image", datasets.Image()).class_encode_column("colour")


def decode_image(path):
    image = Image.open(path)
    image.load()
    return image


CELL_FACTORIES = {
    "str": str,
    "path": lambda path: path,
    "bytes": lambda path: path.read_bytes(),
    "lazy_image": lambda path: Image.open(io.BytesIO(path.read_bytes())),
    "decoded_image": decode_image,
    "mixed": lambda path: path.read_bytes() if path.stem.endswith("7") else f"images/{path.name}",
}


@pytest.mark.parametrize("make_cell", CELL_FACTORIES.values(), ids=CELL_FACTORIES)
def test_dataframe_gives_rows_of_table(
    table, load_in_memory, list_rows, expected_rows, monkeypatch, make_cell
):
    monkeypatch.chdir(table.parent)
    frame = read_frame(table).sample(frac=1, random_state=1).astype({"colour": "category"})
    frame["path"] = pd.Series([make_cell(table.parent / path) for path in frame.path], frame.index, object)
    assert list_rows(load_in_memory(frame)) == expected_rows


def test_root_applies_to_paths_but_not_embedded_images(
    table, load_in_memory, list_rows, expected_rows, tmp_path
):
    assert list_rows(load_in_memory(read_frame(table), root=table.parent)) == expected_rows
    assert list_rows(load_in_memory(read_frame_with_image_bytes(table), root=tmp_path)) == expected_rows


def test_dataframe_index_may_contain_paths(table, load_in_memory, list_rows, expected_rows, monkeypatch):
    monkeypatch.chdir(table.parent)
    assert list_rows(load_in_memory(read_frame(table).set_index("path"))) == expected_rows


def test_dataframe_float_column_is_not_ambiguous(table, load_in_memory):
    frame = read_frame(table)
    frame["mass"] = np.resize([1.125, 950.0], len(frame))
    dataset = load_in_memory(frame, root=table.parent, tasks="mass:number")
    assert set(dataset.cells[0]) == {"1.125", "950.0"}


def test_dataframe_is_staged_again_only_if_edited(table, load_in_memory):
    frame = read_frame(table)
    frame["path"] = [decode_image(table.parent / path) for path in frame.path]
    original_digests = {image.digest for image in load_in_memory(frame).images}
    assert stage_in_memory(frame, StagingOptions()) == stage_in_memory(frame.copy(), StagingOptions())

    frame.path[0].paste((0, 0, 0), (0, 0, 9, 9))
    assert len({image.digest for image in load_in_memory(frame).images} - original_digests) == 1

    frame.loc[:2, "colour"] = [None, pd.NA, np.nan]
    assert load_in_memory(frame).cells[0].count("") == 3


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGBA", "CMYK", "I;16", "I", "F", "YCbCr"])
def test_image_without_file_is_encoded_losslessly(mode):
    image = Image.radial_gradient("L").crop((0, 0, 90, 40)).convert(mode)
    assert (load_pixels(get_image_bytes(image), 32) == load_pixels(image, 32)).all()


def test_mixed_type_column_becomes_text_labels(table, load_in_memory):
    frame = read_frame_with_image_bytes(table).assign(colour=[1, "two", 3.0] * 12)
    assert load_in_memory(frame).tasks[0].labels == ("1", "3", "two")


@pytest.mark.parametrize(
    ("edit_frame", "expected"),
    [
        (lambda frame: frame[:0], "DataFrame has no rows"),
        (lambda frame: frame.rename(columns={"colour": "shape"}), "DataFrame .*: shape"),
        (lambda frame: frame.drop(columns="image"), "DataFrame"),
    ],
    ids=["empty", "duplicate_column", "no_images"],
)
def test_invalid_dataframe_is_rejected(table, load_in_memory, edit_frame, expected):
    with pytest.raises(MtlError, match=expected):
        load_in_memory(edit_frame(read_frame_with_image_bytes(table)))


def test_hub_dataset_gives_rows_of_table(
    hub_dataset, load_source, load_in_memory, list_rows, expected_rows, tmp_path
):
    assert list_rows(load_in_memory(hub_dataset.shuffle(seed=1))) == expected_rows
    assert len(load_in_memory(hub_dataset.select(range(30))).images) == 30
    hub_dataset.to_parquet(tmp_path / "saved.parquet")
    assert list_rows(load_source(tmp_path / "saved.parquet")) == expected_rows


def test_hub_image_column_may_contain_only_paths(table, datasets, load_in_memory, list_rows, expected_rows):
    frame = read_frame(table)
    dataset = datasets.Dataset.from_dict(frame.assign(path=f"{table.parent}/" + frame.path).to_dict("list"))
    assert list_rows(load_in_memory(dataset.cast_column("path", datasets.Image()))) == expected_rows


def test_dataset_dict_keys_must_be_splits(hub_dataset, datasets, load_in_memory):
    assert load_in_memory(hub_dataset.train_test_split(9, seed=0)).get_split_sizes()["test"] == 9
    with pytest.raises(MtlError, match=": extra"):
        load_in_memory(datasets.DatasetDict(train=hub_dataset, extra=hub_dataset))


def test_streamed_dataset_is_rejected(hub_dataset, load_in_memory):
    with pytest.raises(MtlError, match=r"IterableDataset.*streaming=True"):
        load_in_memory(hub_dataset.to_iterable_dataset())


def test_hub_dataset_is_identified_by_content(hub_dataset, load_in_memory):
    def relabel_dataset(label):
        return hub_dataset.map(
            lambda shape: {"shape": shape.replace("bar", label)},
            input_columns="shape",
            new_fingerprint="same",
        )

    for label in ("rod", "stick"):
        assert load_in_memory(relabel_dataset(label), tasks="shape").tasks[0].labels == ("disc", label)


def test_hub_dataset_may_refer_to_zip_members(
    table, datasets, load_in_memory, list_rows, expected_rows, tmp_path
):
    archive = archive_directory(table.parent, tmp_path / "photos")
    frame = read_frame(table)
    columns = frame.assign(path="zip://shapes/" + frame.path + f"::{archive}").to_dict("list")
    dataset = datasets.Dataset.from_dict(columns).cast_column("path", datasets.Image())
    assert list_rows(load_in_memory(dataset)) == expected_rows
    archive.unlink()
    with pytest.raises(MtlError, match=r"shapes/images/\d+\.png in .*photos\.zip"):
        load_in_memory(dataset)
