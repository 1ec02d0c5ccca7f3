import csv
from functools import cache
from pathlib import Path
from random import Random
from string import ascii_lowercase

import numpy as np
import pytest
from PIL import Image

from mtl_core import augment
from mtl_core.data.demo_drawing import draw_animal
from mtl_core.data.loading import load_dataset, load_inventory
from mtl_core.errors import MtlError
from mtl_core.settings.data import DataSettings, SourceSettings


def get_species(index):
    return ("rats", "chickens")[index % 2]


@cache
def draw_image(index):
    return draw_animal(get_species(index), Random(index))


def read_jpeg_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*.jpg")}


@pytest.fixture
def table(tmp_path):
    """24 images whose file names repeat, under a path that contains "train", "val" and non-Latin text."""
    directory, lines = tmp_path / "interval training 兔", ["path,species,farm,split"]
    for index in range(24):
        species, split = get_species(index), "val" if index >= 18 else "train"
        path = directory / split / species / f"é{index // 2}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        draw_image(index).resize((64, 48)).save(path)
        label = "=1+1" if species == "rats" else species
        lines.append(f"{path.relative_to(directory)},{label},f{index // 2},{split}")
    (directory / "labels.csv").write_text("\n".join(lines), "utf-8")
    return directory / "labels.csv"


def test_only_training_images_are_augmented_and_table_round_trips(table, tmp_path):
    source_files = read_jpeg_files(table.parent)
    result = augment(table, out=tmp_path / "out", times=2, group="farm")
    assert (result.originals, result.sources, result.copies) == (24, 18, 36)
    assert read_jpeg_files(table.parent) == source_files
    assert len(read_jpeg_files(tmp_path / "out")) == 36
    header = next(csv.reader(result.table.read_text("utf-8-sig").splitlines()))
    assert header == ["path", "species", "farm", "augmented_with_group", "split", "augmented_from"]

    inventory = load_inventory(SourceSettings(data=result.table, group="farm"))
    source_rows = load_inventory(SourceSettings(data=table, group="farm")).rows
    originals = {
        row.path: (row.labels, row.subjects, row.split) for row in inventory.rows if not row.augmented_from
    }
    assert originals == {row.path: (row.labels, row.subjects, row.split) for row in source_rows}
    augmented_rows = [row for row in inventory.rows if row.augmented_from]
    assert len(augmented_rows) == 36
    assert not inventory.errors
    assert all(originals[row.augmented_from] == (row.labels, row.subjects, "train") for row in augmented_rows)


def test_later_split_keeps_augmented_images_in_train_with_their_source(table, tmp_path):
    result = augment(table.parent / "train", out=tmp_path / "out", tasks="level1")
    sources = {row.path: row.augmented_from for row in load_inventory(SourceSettings(data=result.table)).rows}
    dataset = load_dataset(DataSettings(data=result.table))
    splits = {Path(image.name): split for image, split in zip(dataset.images, dataset.splits, strict=True)}
    augmented_paths = [path for path in splits if sources[path]]
    assert augmented_paths
    assert dataset.get_split_sizes()["val"]
    assert all(splits[path] == splits[sources[path]] == "train" for path in augmented_paths)


def test_output_depends_on_seed_but_not_row_order(table, tmp_path):
    augment(table, out=tmp_path / "a")
    augment(table, out=tmp_path / "b", seed=1)
    assert read_jpeg_files(tmp_path / "a") != read_jpeg_files(tmp_path / "b")
    header, *rows = table.read_text("utf-8").splitlines()
    table.write_text("\n".join([header, *reversed(rows)]), "utf-8")
    augment(table, out=tmp_path / "b")
    assert read_jpeg_files(tmp_path / "a") == read_jpeg_files(tmp_path / "b")


def test_inputs_and_edited_files_are_not_overwritten(table, tmp_path):
    result = augment(table, out=tmp_path / "out")
    with pytest.raises(MtlError, match=r"augmented\.csv.*--out"):
        augment(result.table, out=tmp_path / "out")
    result.table.write_text("edited")
    with pytest.raises(MtlError, match=r"augmented\.csv"):
        augment(table, out=tmp_path / "out")
    assert result.table.read_text() == "edited"


def test_invalid_settings_error_names_options(table, tmp_path):
    no_transforms = dict.fromkeys(("crop", "colour", "rotate", "perspective"), False)
    for options, expected in [
        ({"out": None}, "--out"),
        ({"data": table.parent, "out": table.parent / "more"}, "--out .*more.* --data"),
        (no_transforms, "crop, colour, rotate, perspective"),
        ({"rotate": False, "half_turns": True}, "--half-turns.*--no-rotate"),
    ]:
        with pytest.raises(MtlError, match=expected):
            augment(**{"data": table, "out": tmp_path / "out"} | options)


def test_unreadable_image_is_rejected_or_skipped(table, tmp_path):
    (table.parent / "train/rats/é0.jpg").write_text("not an image")
    with pytest.raises(MtlError, match="--skip-unreadable"):
        augment(table, out=tmp_path / "out")
    assert augment(table, out=tmp_path / "out", skip_unreadable=True).copies == 17


def test_table_loads_with_validation_data_that_needs_root(table, tmp_path):
    result = augment(table, out=tmp_path / "out", tasks="species")
    (val_table := tmp_path / "val.csv").write_text("path,species\ntrain/chickens/é0.jpg,chickens", "utf-8")
    dataset = load_dataset(DataSettings(data=result.table, val=val_table, root=table.parent))
    assert dataset.get_split_sizes() == {"train": 34, "val": 1, "test": 0}


def test_default_transforms_preserve_color_and_orientation(tmp_path):
    for label, color in {"red": (200, 60, 60), "blue": (60, 60, 200)}.items():
        image = Image.new("RGB", (64, 64), (128, 128, 128))
        image.paste(color, (0, 0, 32, 64))
        (tmp_path / "data" / label).mkdir(parents=True)
        image.save(tmp_path / "data" / label / "left.png")

    def measure_deviation(**options):
        """Return the largest deviation from gray in the right half of any augmented image."""
        augment(tmp_path / "data", out=tmp_path / "out", times=20, **options)
        images = [np.asarray(Image.open(path), int) for path in (tmp_path / "out/images").iterdir()]
        return max(abs(pixels[32, 54] - 128).max() for pixels in images)

    assert measure_deviation() < 10
    assert measure_deviation(colour=True) > 30
    assert measure_deviation(half_turns=True) > 30


@pytest.mark.parametrize(
    ("columns", "directory_template", "group"),
    [
        (["farm"], "all", "farm"),
        (["farm", "lesion_id"], "all", "farm,lesion_id"),
        (["lesion_id"], "all", ()),
        ([], "pen{subject}", ()),
        ([], "pen{subject}", "level1"),
    ],
)
def test_table_keeps_groups_of_source_without_options(tmp_path, columns, directory_template, group):
    data_directory, lines = tmp_path / "data", [["path", "species", *columns]]
    for index in range(72):
        subject = index // 3
        path = data_directory / directory_template.format(subject=subject) / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        draw_image(index).resize((48, 48)).save(path)
        cells = {"farm": f"{ascii_lowercase[subject]}ington", "lesion_id": f"L{subject:04}"}
        lines.append([str(path.relative_to(data_directory)), get_species(index), *map(cells.get, columns)])
    (data_directory / "labels.csv").write_text("\n".join(map(",".join, lines)))

    result = augment(data_directory / "labels.csv", out=tmp_path / "out", group=group)

    dataset = load_dataset(DataSettings(data=result.table))
    subjects = [int(Path(image.name).stem.partition("-")[0]) // 3 for image in dataset.images]
    assert len(set(zip(subjects, dataset.groups, strict=True))) == len(set(dataset.groups)) == 24
    assert [task.name for task in dataset.tasks] == ["species"]
    ungrouped_dataset = load_dataset(DataSettings(data=result.table, tasks="species", group="none"))
    assert len(set(ungrouped_dataset.groups)) == 72
