import pytest

from mtl_core.data.readers.sources import read_for_training
from mtl_core.errors import AmbiguousDataError
from mtl_core.settings.data import DataSettings
from mtl_core.storage.output_directory import open_output_directory
from mtl_core.storage.output_files import open_output_file

IMAGES = [f"{label}/{index}.jpg" for label in ("cat", "dog") for index in range(6)]


def read_paths(root, **options):
    return [row.raw_path for row in read_for_training(DataSettings(data=root, **options)).rows]


def test_generated_outputs_are_skipped(tmp_path, create_files, monkeypatch):
    monkeypatch.setenv("MTL_CACHE_DIR", str(tmp_path / "cache"))
    create_files(*IMAGES, "mlruns/1/x/curves.png", f"store/{'a' * 32}/artifacts/curves.png")
    create_files("model/MLmodel", "model/example.png", "cache/staging/a/1.jpg")
    with open_output_directory(tmp_path / "dog") as output:
        output.write_file("augmented/1.jpg", b"generated")
    with open_output_file(tmp_path / "cat/suspects.png", "check") as stream:
        stream.write(b"generated")
    assert read_paths(tmp_path) == IMAGES


@pytest.mark.parametrize(
    "files",
    [
        ["runs/classify/exp/batch.jpg"],
        ["runs/loss.png", "runs/accuracy.png"],
        ["runs/batch.jpg", "runs/best.pt"],
    ],
)
def test_foreign_branch_is_asked_about(tmp_path, create_files, files):
    create_files(*IMAGES, *files)
    with pytest.raises(AmbiguousDataError) as raised:
        read_paths(tmp_path)
    assert (raised.value.setting, list(raised.value.choices)) == ("exclude", ["runs", "none"])
    assert read_paths(tmp_path, exclude="runs") == IMAGES
    assert files[0] in read_paths(tmp_path, exclude="none", tasks="level1")


def test_small_class_is_not_foreign(tmp_path, create_files):
    create_files(*IMAGES, "rat/1.JPEG", "rat/notes.txt")
    assert read_paths(tmp_path) == [*IMAGES, "rat/1.JPEG"]
