import random

import pytest

from mtl_core.errors import AmbiguousDataError, MtlError

ROW_COUNT = 120
COLOURS = ["Navy Blue", "Blue", "Off White", "White", "Sea Green"]


def make_column(make_cell):
    return [make_cell(row) for row in range(ROW_COUNT)]


def make_cyclic_column(*values):
    return make_column(lambda row: values[row % len(values)])


def sample_integers(low, high):
    generator = random.Random(0)
    return [generator.randint(low, high) for _ in range(ROW_COUNT)]


PLANTS = make_cyclic_column("moss", "fern")
METADATA_BY_ROLE = {
    "subjects": make_column(lambda row: f"L{row // 3:03}"),
    "dates": make_column(lambda row: f"2024-03-0{row % 3 + 1}"),
    "free text": make_column(lambda row: f"one of the {row % 9} that were seen down by the barn"),
    "nested values": make_column(lambda row: [row % 3, 4, 20, 20]),
}


@pytest.mark.parametrize(
    ("cells", "task_type"),
    [
        (make_cyclic_column(0, 1, 2), "label"),
        (make_cyclic_column("-1", "1.0", ""), "label"),
        (make_cyclic_column(*COLOURS), "label"),
        (make_cyclic_column("hot dog", "tea", "tench, Tinca tinca"), "label"),
        (make_cyclic_column("very low", "low", "high", "very high"), "label"),
        (make_cyclic_column("1a", "1b", "2a"), "label"),
        (make_cyclic_column("Crime|Drama", "Comedy"), "set"),
        (make_cyclic_column("1,4,7", "4", "1,7"), "set"),
        (make_column(lambda row: row % 50 / 8), "number"),
        (make_column(lambda row: f"{row % 50},5 kg"), "number"),
        (make_column(lambda row: f"{row % 50:03}Y"), "number"),
        (make_column(lambda row: f"$1,{row:03}.50" if row % 3 else "N/A"), "number"),
    ],
)
def test_unambiguous_task_type_is_inferred(write_columns, read_task_cells, cells, task_type):
    table = write_columns({"值": cells})
    for tasks in ("", "值"):
        assert list(read_task_cells(table, tasks=tasks)) == [f"值:{task_type}"]


@pytest.mark.parametrize(
    ("cells", "task_types"),
    [
        (sample_integers(18, 90), ["number", "label"]),
        (make_cyclic_column("rust", "spots", "rust spots"), ["set", "label"]),
        (sample_integers(0, 19), ["label", "number"]),
        (make_cyclic_column(640, 800), ["number", "label"]),
        (make_column(lambda row: f"{row % 7 + 1},200"), ["number", "label"]),
        (make_column(lambda row: row * row + 500), ["number", "label"]),
        (make_cyclic_column("1,5", "2", "2,5"), ["number", "set"]),
        (make_cyclic_column("dry moss", "wet fern", "dry fern path", "wet moss"), ["set", "label"]),
    ],
)
def test_ambiguous_task_type_suggests_valid_options(
    write_columns, read_task_cells, parse_suggestions, cells, task_types
):
    table = write_columns({"it's, x": cells})
    for tasks in ([], ["it's, x"]):
        with pytest.raises(AmbiguousDataError) as error:
            read_task_cells(table, tasks=tasks)
        actual = [list(read_task_cells(table, **options)) for options in parse_suggestions(error.value)]
        assert actual == [[f"it's, x:{task_type}"] for task_type in task_types]


def test_numeric_column_with_frequent_text_is_rejected(write_columns, read_task_cells):
    table = write_columns({"price": make_column(lambda row: row / 8 if row % 2 else "ask us")})
    with pytest.raises(MtlError, match=r"'ask us'.*price:label"):
        read_task_cells(table)


def test_integers_with_label_names_are_multiclass(write_columns, read_task_cells):
    table = write_columns({"n": sample_integers(0, 19)})
    label_names = {"n": [f"class {index}" for index in range(20)]}
    assert list(read_task_cells(table, label_names=label_names)) == ["n:label"]


def test_numbered_directories_are_multiclass(create_files, read_task_cells, tmp_path):
    create_files(*(f"{index % 20 * 7}/{index}.jpg" for index in range(40)))
    assert list(read_task_cells(tmp_path)) == ["level1:label"]


@pytest.mark.parametrize(
    "extra_column",
    [
        {"": make_column(lambda row: row * 7 % 50)},
        {"row": make_column(lambda row: row % 80)},
        {"ref": make_column(lambda row: f"x{row}")},
        {"sku": make_column(lambda row: row * row + 500)},
        {"site": make_cyclic_column("Leeds")},
    ],
)
def test_index_identifier_and_constant_columns_are_ignored(write_columns, read_task_cells, extra_column):
    table = write_columns({**extra_column, "plant": PLANTS, "wet": sample_integers(0, 1)})
    assert list(read_task_cells(table)) == ["plant:label", "wet:label"]


@pytest.mark.parametrize("role", METADATA_BY_ROLE)
def test_metadata_is_ignored_with_one_task_candidate(write_columns, read_task_cells, role):
    table = write_columns({"其他": METADATA_BY_ROLE[role], "plant": PLANTS})
    assert list(read_task_cells(table)) == ["plant:label"]


@pytest.mark.parametrize("role", METADATA_BY_ROLE)
def test_metadata_makes_two_task_candidates_ambiguous(
    write_columns, read_task_cells, parse_suggestions, role
):
    table = write_columns({"其他": METADATA_BY_ROLE[role], "plant": PLANTS, "editor": sample_integers(1, 2)})
    with pytest.raises(
        AmbiguousDataError, match=rf"其他 +{role} .*\n  plant +labels +'moss', 'fern'"
    ) as error:
        read_task_cells(table)
    assert list(read_task_cells(table, **parse_suggestions(error.value)[0])) == [
        "plant:label",
        "editor:label",
    ]


def test_numeric_column_is_suggested_as_additional_task(write_columns, read_task_cells, parse_suggestions):
    table = write_columns({"plant": PLANTS, "kg": make_column(lambda row: row / 8)})
    with pytest.raises(AmbiguousDataError) as error:
        read_task_cells(table)
    actual = [list(read_task_cells(table, **options)) for options in parse_suggestions(error.value)]
    assert actual == [["plant:label"], ["plant:label", "kg:number"]]


@pytest.mark.parametrize(
    ("tasks", "pattern"),
    [
        ("plant:tags", "'plant:tags'.*label, set or number"),
        ("t=wet+dry", "'dry'.*plant, wet"),
        ("t=plant+wet", "plant .*fern, moss"),
        ("plant=wet", "plant=wet"),
    ],
)
def test_invalid_task_spec_is_reported(write_columns, read_task_cells, tasks, pattern):
    with pytest.raises(MtlError, match=pattern):
        read_task_cells(write_columns({"plant": PLANTS, "wet": sample_integers(0, 1)}), tasks=tasks)
