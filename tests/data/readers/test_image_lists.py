import pytest

from mtl_core.data.readers.sources import read_for_training
from mtl_core.settings.data import DataSettings


def read_items(table, **options):
    """Return the images and the label of each item."""
    items = {}
    for row in read_for_training(DataSettings(data=table, **options)).rows:
        items.setdefault((row.item, row.labels), []).append(row.raw_path)
    return [(paths, *labels) for (_, labels), paths in items.items()]


@pytest.mark.parametrize(
    "cell",
    ["b 1.jpg;c.jpg", "b 1.jpg c.jpg", "b 1.jpg | c.jpg", "\"['b 1.jpg', 'c.jpg']\"", '"b 1.jpg,c.jpg"'],
)
def test_list_in_cell_is_one_item(create_files, tmp_path, cell):
    create_files("a.jpg", "b 1.jpg", "c.jpg")
    (tmp_path / "t.csv").write_text(f"Images,y\na.jpg,x\n{cell},z\n")
    assert read_items(tmp_path / "t.csv") == [(["a.jpg"], "x"), (["b 1.jpg", "c.jpg"], "z")]


def test_image_columns_are_one_item_even_if_sparse(create_files, tmp_path):
    create_files(*(f"{name}.jpg" for name in "abcdefg"))
    rows = ["front,back,side,y", "a.jpg,b.jpg,,x", ",c.jpg,,z", "d.jpg,e.jpg,f.jpg,x", "g.jpg,,,z"]
    (tmp_path / "t.csv").write_text("\n".join(rows))
    assert read_items(tmp_path / "t.csv") == [
        (["a.jpg", "b.jpg"], "x"),
        (["c.jpg"], "z"),
        (["d.jpg", "e.jpg", "f.jpg"], "x"),
        (["g.jpg"], "z"),
    ]
    schema = read_for_training(DataSettings(data=tmp_path / "t.csv")).item_schema
    assert (schema.image_columns, schema.item_tasks, schema.item_column) == (
        ("front", "back", "side"),
        ("y",),
        "",
    )


def test_conventional_path_header_excludes_other_image_columns(create_files, tmp_path):
    create_files("a.jpg", "b.jpg", "c.jpg", "d.jpg")
    (tmp_path / "t.csv").write_text("image,crop,y\na.jpg,b.jpg,x\nc.jpg,d.jpg,z\n")
    assert read_items(tmp_path / "t.csv") == [(["a.jpg"], "x"), (["c.jpg"], "z")]
    assert read_items(tmp_path / "t.csv", path_column="image,crop")[0] == (["a.jpg", "b.jpg"], "x")


def test_file_name_with_two_suffixes_is_one_image(create_files, tmp_path):
    create_files("a.png copy.jpg", "b.jpg")
    (tmp_path / "t.csv").write_text("path,y\na.png copy.jpg,x\nb.jpg,z\n")
    data = read_for_training(DataSettings(data=tmp_path / "t.csv"))
    assert ([row.raw_path for row in data.rows], bool(data.item_schema)) == (
        ["a.png copy.jpg", "b.jpg"],
        False,
    )


def test_column_that_repeats_a_few_images_is_no_part_of_the_item(create_files, tmp_path):
    create_files("a.jpg", "b.jpg", "c.jpg", "t.jpg")
    (tmp_path / "t.csv").write_text("scan,template,y\na.jpg,t.jpg,x\nb.jpg,t.jpg,z\nc.jpg,t.jpg,z\n")
    data = read_for_training(DataSettings(data=tmp_path / "t.csv"))
    assert [(row.raw_path, row.item) for row in data.rows] == [("a.jpg", ""), ("b.jpg", ""), ("c.jpg", "")]
