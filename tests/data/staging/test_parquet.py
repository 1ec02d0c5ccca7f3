import re
import shutil

import pytest

from mtl_core.errors import MtlError
from tests.storage_formats import archive_directory, read_frame, read_frame_with_image_bytes, write_parquet

CLASS_NAMES = ["red", "green", "blue"]
FEATURES = {"image": {"_type": "Image"}, "colour": {"_type": "ClassLabel", "names": CLASS_NAMES}}


@pytest.fixture
def hub_frame(table):
    """The table in the Hub's form: class indices, and file names that repeat."""
    frame = read_frame_with_image_bytes(table)
    images = [{"bytes": content, "path": f"{index % 5}.png"} for index, content in enumerate(frame.image)]
    return frame.assign(image=images, colour=frame.colour.map(CLASS_NAMES.index))


def test_bytes_column_gives_rows_of_table(table, load_source, list_rows, expected_rows, tmp_path):
    assert (
        list_rows(load_source(write_parquet(read_frame_with_image_bytes(table), tmp_path / "a.parquet")))
        == expected_rows
    )


def test_hub_parquet_gives_rows_of_table(hub_frame, load_source, list_rows, expected_rows, tmp_path):
    path = write_parquet(hub_frame, tmp_path / "pets/train.parquet", FEATURES)
    dataset = load_source(path)
    assert list_rows(dataset) == expected_rows
    assert dataset.name == "pets"
    assert f"{path}/0.png" in {image.name for image in dataset.images}
    assert list_rows(load_source(archive_directory(path.parent, tmp_path / "pets"))) == expected_rows


def test_label_names_override_hub_class_names(hub_frame, load_source, tmp_path):
    path = write_parquet(hub_frame, tmp_path / "a.parquet", FEATURES)
    assert load_source(path, label_names={"colour": list("xyz")}).tasks[0].labels == ("x", "y", "z")


def test_hub_class_names_apply_to_lists_and_minus_one_is_missing(hub_frame, load_source, tmp_path):
    tag_feature = {"_type": "List", "feature": {"_type": "ClassLabel", "names": ["old", "wet", "far"]}}
    frame = hub_frame.assign(tags=[[0, 1], [1], [0, 2]] * 12, colour=[-1, *hub_frame.colour[1:]])
    path = write_parquet(frame, tmp_path / "a.parquet", FEATURES | {"tags": tag_feature})
    dataset = load_source(path, tasks="colour,tags")
    assert dataset.cells[0].count("") == 1
    assert set(dataset.tasks[1].labels) == {"old", "wet", "far"}


@pytest.mark.parametrize("template", ["data/{}-0000{}-of-00002.parquet", "default/{}/000{}.parquet"])
def test_shard_names_determine_splits(hub_frame, load_source, tmp_path, template):
    shards = [
        ("train", 0, hub_frame[:12]),
        ("train", 1, hub_frame[12:24]),
        ("validation", 0, hub_frame[24:30]),
        ("test", 0, hub_frame[30:]),
    ]
    for split, number, frame in shards:
        write_parquet(frame, tmp_path / "set" / template.format(split, number), FEATURES)
    (tmp_path / "set/teaser.png").write_bytes(hub_frame.image.iloc[0]["bytes"])
    dataset = load_source(tmp_path / "set")
    assert dataset.name == "set"
    assert dataset.get_split_sizes() == {"train": 24, "val": 6, "test": 6}
    test_images = {dataset.images[index].read_bytes() for index in dataset.get_split_rows("test")}
    assert test_images == {cell["bytes"] for cell in hub_frame.image[30:]}


def test_ambiguous_shards_error_suggests_working_source(hub_frame, load_source, tmp_path):
    for name in ("full/train-0", "full/extra-0", "small/train-0"):
        write_parquet(hub_frame, tmp_path / f"set/{name}.parquet", FEATURES)
    with pytest.raises(MtlError, match=r"set.full, .*set.small") as raised:
        load_source(tmp_path / "set")
    suggested_directory = re.search(r": (.*?full),", str(raised.value))[1]
    with pytest.raises(MtlError, match=r"extra-0\.parquet") as raised:
        load_source(suggested_directory)
    suggested_glob = re.search(r"--data '(.*?)'", str(raised.value))[1]
    assert len(load_source(suggested_glob).images) == 36


def test_image_directory_takes_precedence_over_smaller_parquet(table, hub_frame, load_source, tmp_path):
    for row in read_frame(table).itertuples():
        (directory := tmp_path / "set" / row.colour).mkdir(parents=True, exist_ok=True)
        shutil.copy(table.parent / row.path, directory)
    write_parquet(hub_frame[:9], tmp_path / "set/sample.parquet", FEATURES)
    assert len(load_source(tmp_path / "set").images) == 36


def test_unsafe_image_names_neither_escape_nor_collide(
    table, load_source, list_rows, expected_rows, tmp_path
):
    frame = read_frame_with_image_bytes(table)
    names = ["../../../../x.png", f"{tmp_path}/x.png", "A.png", "a.png", "a.png/b.png", "x" * 300, "~", ""]
    names += [None, "https://host.invalid/a.png?signature=secret", " a.png", "C:\\a.png"]
    images = [{"bytes": content, "path": name} for content, name in zip(frame.image, names * 3, strict=True)]
    path = write_parquet(frame.assign(image=images, file_name="a.png"), tmp_path / "a.parquet")
    dataset = load_source(path, group="none")
    assert list_rows(dataset) == expected_rows
    assert not (tmp_path / "x.png").exists()
    assert not any("secret" in image.name for image in dataset.images)


def test_path_column_determines_splits_of_embedded_images(table, load_source, tmp_path):
    paths = [f"{'test' if index < 9 else 'train'}/{index}.png" for index in range(36)]
    path = write_parquet(read_frame_with_image_bytes(table).assign(path=paths), tmp_path / "a.parquet")
    assert load_source(path).get_split_sizes()["test"] == 9


def test_path_only_cell_is_read_and_invalid_cells_are_reported(hub_frame, load_source, tmp_path):
    (tmp_path / "external.png").write_bytes(hub_frame.image.iloc[0]["bytes"])
    cells = [{"bytes": None, "path": "external.png"}, {"bytes": b"junk", "path": "junk.png"}, None]
    frame = hub_frame.assign(image=[*cells, *hub_frame.image[3:]])
    path = write_parquet(frame, tmp_path / "a.parquet", FEATURES)
    with pytest.raises(MtlError, match=r"2 of 36 .*a\.parquet.*\n.*2: junk\.png.*\n.*3: "):
        load_source(path)
    assert len(load_source(path, skip_unreadable=True).images) == 34


def test_several_image_columns_require_path_column(table, load_source, list_rows, expected_rows, tmp_path):
    frame = read_frame_with_image_bytes(table)
    frame = frame.assign(mask=frame.image.iloc[0], sound=b"RIFF")
    path = write_parquet(frame, tmp_path / "a.parquet")
    assert list_rows(load_source(path, tasks="colour,shape")) == expected_rows  # `image` is preferred.

    path = write_parquet(frame.rename(columns={"image": "left"}), tmp_path / "b.parquet")
    with pytest.raises(MtlError, match="--path-column left"):
        load_source(path)
    assert list_rows(load_source(path, tasks="colour,shape", path_column="left")) == expected_rows


def test_corrupt_shard_is_named_in_error(hub_frame, load_source, tmp_path):
    write_parquet(hub_frame, tmp_path / "set/train-0.parquet", FEATURES)
    (tmp_path / "set/train-1.parquet").write_bytes(b"PAR1")
    with pytest.raises(MtlError, match=r"train-1\.parquet .*Parquet"):
        load_source(tmp_path / "set")


def test_empty_parquet_is_rejected(hub_frame, load_source, tmp_path):
    with pytest.raises(MtlError, match=r"empty\.parquet.* rows"):
        load_source(write_parquet(hub_frame[:0], tmp_path / "empty.parquet", FEATURES))
