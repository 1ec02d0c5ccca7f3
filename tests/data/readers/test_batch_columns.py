import pytest

from mtl_core.data.readers.sources import read_for_training
from mtl_core.errors import MtlError
from mtl_core.settings.data import DataSettings

HEADER = "path,y,mtl_suggested_y,mtl_tile,mtl_selected_by\n"


@pytest.fixture
def table(write_columns, create_files):
    create_files("p/0.jpg", "q/1.jpg")
    return write_columns({"y": "aabb"})


def write_batch(directory, text):
    (directory / "batch.csv").write_text(text)
    return directory / "batch.csv"


@pytest.mark.parametrize("label", ["", "b"])
def test_suggestion_is_never_a_label_or_a_task(tmp_path, table, read_task_cells, label):
    batch = write_batch(tmp_path, f"{HEADER}p/0.jpg,{label},a,1,margin\nq/1.jpg,,b,2,random\n")
    assert read_task_cells([table, batch]) == {"y:label": [*"aabb", label, ""]}


def test_selection_mark_survives_joins_and_corrections(tmp_path, write_columns):
    table = write_columns({"y": ["a", "b", "", "", "a"]})
    batch = write_batch(tmp_path, f"{HEADER}2.jpg,a,,1,margin\n3.jpg,b,,2,random\n")
    (tmp_path / "fixes.csv").write_text(f"{HEADER}2.jpg,b,,1,check\n4.jpg,b,,2,check\n")
    rows = read_for_training(DataSettings(data=[table, batch, tmp_path / "fixes.csv"])).rows
    assert [(*row.labels, row.is_training_only) for row in rows[2:]] == [
        ("b", True),
        ("b", False),
        ("b", False),
    ]


@pytest.mark.parametrize(
    "text",
    ["path,y,mtl_suggested_y\np/0.jpg,a,b\nq/1.jpg,a,b\n", f"{HEADER}p/0.jpg,,a,1,a\nq/1.jpg,,a,1,b\n"],
)
def test_batch_without_valid_marks_is_rejected(tmp_path, table, read_task_cells, text):
    with pytest.raises(MtlError, match="mtl_selected_by"):
        read_task_cells([table, write_batch(tmp_path, text)])


def test_unfilled_indicator_row_is_missing(tmp_path, write_columns, read_task_cells):
    table = write_columns({"u": ["x", ""], "v": ["", "x"]})
    batch = write_batch(tmp_path, "path,u,v,mtl_selected_by\n2.jpg,,,margin\n3.jpg,x,,margin\n")
    assert read_task_cells([table, batch], tasks="t=u+v:set") == {"t:set": ['["u"]', '["v"]', "", '["u"]']}


def test_batch_beside_image_directory_is_not_a_side_file(tmp_path, create_files, read_task_cells):
    names = [f"{label}/{label}{index}.jpg" for label in "ab" for index in range(3)]
    create_files(*(f"photos/{name}" for name in names))
    rows = [f"photos/{name},,{'uv'[index % 2]},{index},check\n" for index, name in enumerate(names)]
    write_batch(tmp_path, HEADER + "".join(rows))
    assert read_task_cells(tmp_path / "photos") == {"level1:label": list("aaabbb")}
