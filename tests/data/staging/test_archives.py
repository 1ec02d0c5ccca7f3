import gzip
import io
import re
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest

from mtl_core.data import digests
from mtl_core.data.staging import archives
from mtl_core.data.staging.archives import stage_archive
from mtl_core.data.staging.stage import lease_stages
from mtl_core.errors import AmbiguousDataError, MtlError
from mtl_core.storage import cache
from tests.storage_formats import archive_directory, read_frame

ARCHIVE_FORMATS = ["zip", "tar", "gztar", "bztar", "xztar", "zstdtar"]


def write_tar(path, members):
    """Write (name, content or link target, member type) triples."""
    with tarfile.open(path, "w") as archive:
        for name, content, member_type in members:
            member = tarfile.TarInfo(name)
            member.type = member_type
            if member_type == tarfile.REGTYPE:
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
            else:
                member.linkname = content
                archive.addfile(member)
    return path


@pytest.mark.parametrize("archive_format", ARCHIVE_FORMATS)
def test_archive_gives_rows_of_its_table(
    table, load_source, list_rows, expected_rows, tmp_path, archive_format
):
    archive = archive_directory(table.parent, tmp_path / "photos", archive_format)
    dataset = load_source(archive)
    assert list_rows(dataset) == expected_rows
    assert dataset.name == "shapes"
    assert f"{archive}/shapes/images/000.png" in {image.name for image in dataset.images}


def test_data_and_root_may_point_into_archive(table, load_source, list_rows, expected_rows, tmp_path):
    archive = archive_directory(table.parent, tmp_path / "photos")
    assert list_rows(load_source(archive / "shapes/labels.csv")) == expected_rows
    assert list_rows(load_source(shutil.copy(table, tmp_path), root=archive / "shapes")) == expected_rows


def test_archive_directories_are_labels_and_its_stem_is_dataset_name(table, load_source, tmp_path):
    with zipfile.ZipFile(tmp_path / "pets.zip", "w") as archive:
        archive.writestr("sample_submission.csv", "path,colour\n000.png,red")
        for row in read_frame(table).itertuples():
            archive.write(table.parent / row.path, f"{row.colour}é/{Path(row.path).name}")
    dataset = load_source(tmp_path / "pets.zip")
    assert (dataset.name, dataset.tasks[0].labels) == ("pets", ("blueé", "greené", "redé"))


def test_error_names_archive_instead_of_cache(table, load_source, tmp_path, cache_directory):
    directory = shutil.copytree(table.parent, tmp_path / "shapes")
    (directory / "images/003.png").unlink()
    archive = archive_directory(directory, tmp_path / "photos")
    with pytest.raises(MtlError) as raised:
        load_source(archive)
    assert f"{archive}/shapes/images" in str(raised.value)
    assert str(cache_directory) not in str(raised.value)


def test_question_options_are_paths_in_archive(table, load_source, tmp_path):
    directory = tmp_path / "pets"
    for name in ("photos", "masks"):
        shutil.copytree(table.parent / "images", directory / name)
    frame = read_frame(table)
    frame.assign(path=frame.path.str.removeprefix("images/")).to_csv(directory / "list.csv", index=False)
    archive = archive_directory(directory, tmp_path / "pets")
    with pytest.raises(AmbiguousDataError) as raised:
        load_source(archive, root=archive)
    question: AmbiguousDataError = raised.value
    assert set(question.choices) == {f"{archive}/pets/photos", f"{archive}/pets/masks"}
    assert len(load_source(archive, root=f"{archive}/pets/photos").images) == 36


def test_archive_is_extracted_again_only_if_it_or_its_stage_changed(
    table, load_source, list_rows, tmp_path, capsys
):
    directory = shutil.copytree(table.parent, tmp_path / "shapes")
    archive = archive_directory(directory, tmp_path / "photos")
    dataset = load_source(archive)
    assert "photos.zip" in capsys.readouterr().err  # in the progress line
    load_source(archive)
    assert "photos.zip" not in capsys.readouterr().err

    shutil.copy(dataset.images[1].path, dataset.images[0].path)
    assert list_rows(load_source(archive)) == list_rows(dataset)

    read_frame(table)[:30].to_csv(directory / "labels.csv", index=False)
    assert len(load_source(archive_directory(directory, tmp_path / "photos")).images) == 30


def test_changed_archive_is_detected_without_reliable_timestamps(tmp_path, monkeypatch):
    def write_archive(content):
        return write_tar(tmp_path / "photos.tar", [("labels.csv", content, tarfile.REGTYPE)])

    archive = write_archive(b"cat")
    frozen_stat, real_stat = archive.stat(), Path.stat
    monkeypatch.setattr(digests, "_CTIME_FILE_SYSTEMS", set())
    monkeypatch.setattr(
        Path, "stat", lambda path, **options: frozen_stat if path == archive else real_stat(path, **options)
    )
    assert stage_archive(archive) == stage_archive(archive)
    assert (stage_archive(write_archive(b"dog")) / "labels.csv").read_bytes() == b"dog"


def test_stage_is_evicted_only_after_its_lease_ends(table, load_source, tmp_path, monkeypatch):
    archive = archive_directory(table.parent, tmp_path / "photos")
    extracted_bytes = sum(path.stat().st_size for path in table.parent.rglob("*.*"))
    monkeypatch.setenv("MTL_CACHE_LIMIT_GB", "0")
    with lease_stages():
        dataset = load_source(archive)
        cache.clear()
        cache.ensure_cache_space(1)
        assert all(image.read_bytes() for image in dataset.images)
        assert cache.get_usage().in_use == extracted_bytes
    assert (cache.get_usage().size, cache.get_usage().in_use) == (extracted_bytes, 0)
    cache.ensure_cache_space(1)
    assert cache.get_usage().size == 0


@pytest.mark.parametrize("name", ["../../../../out.png", "a/../../../../../out.png", "..\\..\\out.png"])
def test_path_traversal_is_rejected(load_source, tmp_path, name):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(name, b"x")
    for path in (tmp_path / "a.zip", write_tar(tmp_path / "a.tar", [(name, b"x", tarfile.REGTYPE)])):
        with pytest.raises(MtlError, match=r"\.\..+out\.png"):
            load_source(path)
    assert not list(tmp_path.rglob("*out.png"))


def test_link_to_outside_is_rejected(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    members = [("shortcut", str(outside), tarfile.SYMTYPE), ("shortcut/a.png", b"x", tarfile.REGTYPE)]
    with pytest.raises(MtlError, match="shortcut"):
        stage_archive(write_tar(tmp_path / "a.tar", members))
    assert not list(outside.iterdir())


def test_links_become_copies_and_absolute_names_stay_in_stage(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    members = [
        (f"{outside}/a.png", b"x", tarfile.REGTYPE),
        ("b/b.png", b"y", tarfile.REGTYPE),
        ("c/soft.png", "../b/b.png", tarfile.SYMTYPE),
        ("c/hard.png", "b/b.png", tarfile.LNKTYPE),
    ]
    directory = stage_archive(write_tar(tmp_path / "a.tar", members))
    assert [path.read_bytes() for path in (directory / "c").iterdir() if not path.is_symlink()] == [b"y"] * 2
    assert not list(outside.iterdir())


@pytest.mark.parametrize("member_type", [tarfile.REGTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.XHDTYPE])
def test_tar_over_compression_ratio_is_rejected_from_its_header(load_source, tmp_path, member_type):
    member = tarfile.TarInfo("a.png")
    member.size, member.type = 4 * 10**9, member_type
    (tmp_path / "a.tgz").write_bytes(gzip.compress(member.tobuf() + bytes(2**20)))
    with pytest.raises(MtlError, match="100:1"):
        load_source(tmp_path / "a.tgz")


@pytest.mark.parametrize(
    ("limit_name", "limit", "expected"),
    [
        ("_RATIO_EXEMPT_BYTES", 10**5, "100:1"),
        ("MAX_EXTRACTED_BYTES", 10**5, "0 GB"),
        ("MAX_FILE_COUNT", 1, "1 files"),
    ],
)
def test_zip_over_limit_is_rejected_before_extraction(
    load_source, tmp_path, monkeypatch, capsys, limit_name, limit, expected
):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("small.png", b"x")
        archive.writestr("large.png", bytes(10**6))
    monkeypatch.setattr(archives, limit_name, limit)
    with pytest.raises(MtlError, match=expected):
        load_source(tmp_path / "a.zip")
    assert cache.get_usage().size == 0
    assert "a.zip" not in capsys.readouterr().err  # no progress line


@pytest.mark.parametrize("archive_format", ARCHIVE_FORMATS)
def test_truncated_archive_is_rejected(table, load_source, tmp_path, archive_format):
    archive = archive_directory(table.parent, tmp_path / "photos", archive_format)
    content = archive.read_bytes()
    midpoint = len(content) // 2
    if archive_format == "tar":  # Truncate between two members, where tarfile reports no error.
        with tarfile.open(archive) as tar:
            midpoint = tar.getmembers()[20].offset
    for length in (midpoint, 3, 0):
        archive.write_bytes(content[:length])
        with pytest.raises(MtlError, match=f"{re.escape(archive.name)} .*truncated"):
            load_source(archive)
    assert cache.get_usage().size == 0
