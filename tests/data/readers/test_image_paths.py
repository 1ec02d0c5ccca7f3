import pytest

from mtl_core.data.readers.image_paths import ImageLocator, walk_images


@pytest.mark.parametrize(
    "raw_path",
    [
        "my 照片/café.jpg",
        "my 照片\\café.jpg",
        "./x/../my 照片/café.jpg",
        "MY 照片/Cafe\u0301.JPG",
        "my 照片/café",
        "café",
    ],
)
def test_locate_resolves_spelling_variants(create_files, tmp_path, raw_path):
    create_files("my 照片/café.jpg")
    path, error = ImageLocator(tmp_path, allow_search=True).locate(raw_path)
    assert not error
    assert path.samefile(tmp_path / "my 照片/café.jpg")


def test_locate_ignores_base_directory_for_absolute_path(create_files, tmp_path):
    create_files("a.jpg")
    locator = ImageLocator(tmp_path / "other", allow_search=False)
    assert locator.locate(str(tmp_path / "a.jpg")) == (tmp_path / "a.jpg", "")


@pytest.mark.parametrize(
    ("raw_path", "error_fragment"),
    [
        pytest.param("1", "1.png", id="ambiguous suffix"),
        pytest.param("2.jpg", "2.jpg or ", id="ambiguous directory"),
        pytest.param("c/2.jpg", "no such file", id="wrong directory"),
        pytest.param("a", "no such file", id="directory"),
        pytest.param("x" * 5000, "no such file", id="name too long"),
        pytest.param("a\0/1.jpg", "no such file", id="null byte"),
        pytest.param("~a\0.jpg", "no such file", id="null byte in user name"),
        pytest.param("", "no image", id="empty"),
        pytest.param("https://example.invalid/1.jpg", "URL", id="URL"),
    ],
)
def test_locate_returns_error_unless_exactly_one_file_matches(
    create_files, tmp_path, raw_path, error_fragment
):
    create_files("1.jpg", "1.png", "a/2.jpg", "b/2.jpg")
    _, error = ImageLocator(tmp_path, allow_search=True).locate(raw_path)
    assert error_fragment in error


def test_locate_does_not_rebase_deleted_local_file(create_files, tmp_path):
    create_files("train/cat/1.jpg", "val/cat/2.jpg")
    _, error = ImageLocator(tmp_path / "train", allow_search=True).locate(f"{tmp_path}/val/cat/1.jpg")
    assert "no such file" in error


def test_walk_images_is_sorted_and_skips_system_files_and_cycles(create_files, tmp_path):
    create_files("b/2.PNG", "a/1.jpg", "a/._1.jpg", "a/Thumbs.db", "__MACOSX/1.jpg", ".cache/1.jpg")
    (tmp_path / "a/up").symlink_to(tmp_path)
    assert list(walk_images(tmp_path)) == [tmp_path / "a/1.jpg", tmp_path / "b/2.PNG"]
