import csv

import pytest

import mtl_core
from mtl_core.data.demo import write_demo
from mtl_core.errors import MtlError
from mtl_core.inference.images import open_image


def read_visible_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("[!.]*.*")}


def test_demo_has_distinct_images_and_is_marked_synthetic(tmp_path):
    rows = list(csv.DictReader(write_demo(tmp_path, count=12).read_text().splitlines()))
    assert list(rows[0]) == ["path", "classes", "species"]
    label_pairs = {(row["classes"], row["species"]) for row in rows}
    assert label_pairs == {("Mammals", "rabbits"), ("Mammals", "rats"), ("Birds", "chickens")}
    assert len({open_image(tmp_path / row["path"]).tobytes() for row in rows}) == 12
    assert "synthetic" in (tmp_path / "README.txt").read_text()


def test_draw_demo_writes_directory_level_per_task_and_no_table(tmp_path):
    directory = mtl_core.draw_demo(str(tmp_path), count=3)
    expected = ["Birds/chickens/002.jpg", "Mammals/rabbits/000.jpg", "Mammals/rats/001.jpg", "README.txt"]
    assert sorted(path.as_posix() for path in read_visible_files(directory)) == expected


def test_draw_demo_rejects_zero_count(tmp_path):
    with pytest.raises(MtlError, match=r"count .* 0"):
        mtl_core.draw_demo(tmp_path, count=0)


def test_demo_depends_only_on_seed(tmp_path):
    write_demo(tmp_path / "a", seed=1, count=6)
    write_demo(tmp_path / "b", seed=2, count=6)
    assert read_visible_files(tmp_path / "a") != read_visible_files(tmp_path / "b")
    write_demo(tmp_path / "b", seed=1, count=6)
    assert read_visible_files(tmp_path / "a") == read_visible_files(tmp_path / "b")


def test_interrupted_demo_is_completed_without_rewriting_images(tmp_path):
    table = write_demo(tmp_path, count=6)
    expected_files, inode = read_visible_files(tmp_path), (tmp_path / "rats/001.jpg").stat().st_ino
    table.unlink()
    (tmp_path / "rats/004.jpg").unlink()
    with (tmp_path / ".mtl-written").open("a") as manifest:
        manifest.write("\n3f0")
    write_demo(tmp_path, count=6)
    assert read_visible_files(tmp_path) == expected_files
    assert (tmp_path / "rats/001.jpg").stat().st_ino == inode


@pytest.mark.parametrize("name", ["labels.csv", "README.txt", "rats/001.jpg"])
def test_demo_does_not_overwrite_edited_file(tmp_path, name):
    write_demo(tmp_path, count=3)
    (tmp_path / name).write_text("edited")
    with pytest.raises(MtlError, match=name.rpartition("/")[2]):
        write_demo(tmp_path, seed=1, count=3)
    assert (tmp_path / name).read_text() == "edited"


def test_demo_rejects_newer_manifest_format(tmp_path):
    (tmp_path / ".mtl-written").write_text("mtl-core written files, format 2\n")
    with pytest.raises(MtlError, match="newer"):
        write_demo(tmp_path, count=3)
