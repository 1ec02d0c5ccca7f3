"""Every member of an archive is read under its name, or the archive is rejected."""

import gzip
import io
import os
import random
import stat
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from mtl_core.data.loading import load_inventory
from mtl_core.data.staging import archives
from mtl_core.data.staging.archives import stage_archive
from mtl_core.errors import AmbiguousDataError, MtlError
from mtl_core.settings.data import DataSettings

pytestmark = pytest.mark.filterwarnings("ignore:Duplicate name")


def pack_zip(members, compression=zipfile.ZIP_STORED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", compression) as archive:
        for name, content in members:
            archive.writestr(name, content)
    return stream.getvalue()


def pack_tar(members, encoding="utf-8"):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", format=tarfile.GNU_FORMAT, encoding=encoding) as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return stream.getvalue()


def pack_legacy_zip(members, encoding):
    """Write each name in `encoding` without the UTF-8 flag, by replacing a placeholder of its length."""
    placeholders = {
        name: f"<{index}>".ljust(len(name.encode(encoding))) for index, (name, _) in enumerate(members)
    }
    content = pack_zip([(placeholders[name], content) for name, content in members])
    for name, placeholder in placeholders.items():
        content = content.replace(placeholder.encode(), name.encode(encoding))
    return content


def read_files(directory):
    paths = filter(Path.is_file, directory.rglob("*"))
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def read_labels(data, **options):
    return sorted(row.labels[0] for row in load_inventory(DataSettings(data=data, **options)).rows)


@pytest.fixture
def write_file(tmp_path):
    def write_content(name, content):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return write_content


@pytest.fixture(scope="module")
def images(table):
    return [path.read_bytes() for path in sorted(table.parent.glob("images/*"))]


@pytest.mark.parametrize("seed", range(10))
def test_extraction_keeps_every_distinct_member(write_file, seed):
    generator, contents = random.Random(seed), []

    def generate_archive(depth):
        members = []
        for _ in range(generator.randint(1, 6)):
            if depth < 2 and generator.random() < 0.3:
                members.append(generate_archive(depth + 1))
            else:
                contents.append(generator.randbytes(8))
                members.append(
                    (generator.choice(["a/1.png", "a/1.PNG", "1.png", "a/1.duplicate-1.png"]), contents[-1])
                )
        if generator.random() < 0.5:
            return "a.zip", pack_zip(members)
        return "a.tgz", gzip.compress(pack_tar(members[:2])) + gzip.compress(pack_tar(members[2:]))

    directory = stage_archive(write_file(*generate_archive(0)))
    assert sorted(read_files(directory).values()) == sorted(contents)


def test_duplicate_names_in_label_directories_are_rows(write_file, images):
    members = zip(["cat/0.png", "dog/0.png"] * 3, images, strict=False)
    path = write_file("a.zip", pack_zip([*members, ("cat/0.png", images[0])]))
    assert read_labels(path) == ["cat"] * 3 + ["dog"] * 3


def test_names_that_differ_in_case_survive_case_insensitive_file_system(write_file, monkeypatch):
    def is_file_ignoring_case(path, is_file=os.path.isfile):
        return is_file(path) or is_file(Path(path).with_name(Path(path).name.lower()))

    monkeypatch.setattr(os.path, "isfile", is_file_ignoring_case)
    monkeypatch.setattr(archives.filecmp, "cmp", lambda *_: False)
    directory = stage_archive(write_file("a.zip", pack_zip([("a.png", b"x"), ("A.png", b"y")])))
    assert read_files(directory) == {"a.png": b"x", "A.duplicate-1.png": b"y"}


@pytest.mark.parametrize("name", ["0.png", "labels.csv"])
def test_table_is_rejected_if_its_name_or_image_is_ambiguous(write_file, images, name):
    table = "path,animal\n" + "".join(f"{index}.png,{('cat', 'dog')[index % 2]}\n" for index in range(8))
    members = [("labels.csv", table.encode()), *((f"{index}.png", images[index]) for index in range(8))]
    members += [("README.md", b"first"), ("README.md", b"second")]
    assert len(read_labels(write_file("a.tar", pack_tar(members)))) == 8
    with pytest.raises(MtlError, match=rf"b\.tar/{name}"):
        read_labels(write_file("b.tar", pack_tar(members) + pack_tar([(name, images[9])])))


def test_nested_archive_becomes_directory(write_file):
    members = [
        ("bird.zip", pack_zip([("bird/0.png", b"a"), ("__MACOSX/._bird", b"")])),
        ("train/cat.tar", pack_tar([("0.png", b"b")])),
        ("model.pth.tar", b"PK\x03\x04"),
    ]
    files = read_files(stage_archive(write_file("a.zip", pack_zip(members))))
    assert files.keys() == {"bird/0.png", "__MACOSX/._bird", "train/cat/0.png", "model.pth.tar"}


@pytest.mark.parametrize("prefix", ["", "pets/"])
def test_path_may_point_into_nested_archive(write_file, images, prefix):
    members = [(f"{prefix}train/cat/0.png", images[0]), (f"{prefix}train/dog/0.png", images[1])]
    path = write_file("a.zip", pack_zip([("pets.zip", pack_zip(members))]))
    assert read_labels(path / "pets.zip") == read_labels(path / f"pets.zip/{prefix}train") == ["cat", "dog"]


def test_limits_apply_to_sum_of_nested_archives(write_file, monkeypatch):
    content = pack_zip([("0.png", b"x"), ("1.png", b"y")])
    monkeypatch.setattr(archives, "MAX_FILE_COUNT", 5)
    with pytest.raises(MtlError, match="5 files"):
        stage_archive(write_file("a.zip", pack_zip([("b.zip", content), ("c.zip", content)])))
    monkeypatch.setattr(archives, "MAX_NESTING_DEPTH", 1)
    with pytest.raises(MtlError, match="1 levels"):
        stage_archive(write_file("a.zip", pack_zip([("b.zip", pack_zip([("c.zip", content)]))])))


def test_archive_among_label_directories_is_rejected_unless_extracted(write_file, images, tmp_path):
    members = [("cat/0.png", images[0]), ("dog/0.png", images[1])]
    for name, content in [*members, ("backup.zip", pack_zip(members))]:
        write_file(f"pets/{name}", content)
    assert read_labels(tmp_path / "pets") == ["cat", "dog"]
    bird_zip = pack_zip([("0.png", images[2])])
    for content in (bird_zip, bird_zip[:100]):
        write_file("pets/bird.zip", content)
        with pytest.raises(MtlError, match=r"bird\.zip"):
            read_labels(tmp_path / "pets")
    with pytest.raises(MtlError, match=r"a\.zip/bird\.7z"):
        read_labels(write_file("a.zip", pack_zip([*members, ("bird.7z", b"7z")])))


def test_zip_link_becomes_copy(write_file):
    link = zipfile.ZipInfo("b/0.png")
    link.external_attr = stat.S_IFLNK << 16
    directory = stage_archive(write_file("a.zip", pack_zip([(link, "../a/0.png"), ("a/0.png", b"x")])))
    assert read_files(directory) == {"a/0.png": b"x", "b/0.png": b"x"}


@pytest.mark.parametrize(("name", "pack"), [("a.zip", pack_legacy_zip), ("a.tar", pack_tar)])
def test_legacy_names_require_encoding(write_file, images, name, pack):
    members = [("小花猫/0.png", images[0]), ("小黄狗/0.png", images[1])]
    path = write_file(name, pack(members, "gbk"))
    with pytest.raises(AmbiguousDataError, match=r"--encoding gbk .*小花猫"):
        read_labels(path)
    assert read_labels(path, encoding="gbk") == ["小花猫", "小黄狗"]
    with pytest.raises(MtlError, match="--encoding unknown"):
        read_labels(path, encoding="unknown")
    path = write_file(name, pack(members, "utf-8"))
    assert read_labels(path) == read_labels(path, encoding="utf-16") == ["小花猫", "小黄狗"]


@pytest.mark.skipif(sys.platform != "linux", reason="Other file systems reject such names.")
def test_undecodable_label_directory_is_rejected(write_file, images, tmp_path):
    write_file(os.fsdecode(b"pets/caf\xe9/0.png"), images[0])
    write_file("pets/dog/0.png", images[1])
    with pytest.raises(MtlError, match=r"caf\\udce9"):
        read_labels(tmp_path / "pets")


TAR = pack_tar([("0.png", b"x"), ("1.png", b"y")])
ZSTANDARD_ZIP = pack_zip([("0.png", bytes(100))], zipfile.ZIP_ZSTANDARD)
INVALID_ARCHIVES = {
    "zstandard": ("a.zip", ZSTANDARD_ZIP.replace(b"\x28\xb5\x2f\xfd", b"XXXX"), "corrupt"),
    "deep_member": ("a.zip", pack_zip([("a/" * 1200 + "0.png", b"x")]), "1,200 directories"),
    "concatenated_zips": ("a.zip", ZSTANDARD_ZIP * 2, "several zips"),
    "nested": ("a.zip", pack_zip([("b.zip", ZSTANDARD_ZIP[:50])]), r"a\.zip/b\.zip is corrupt"),
    "tar_header": ("a.tar", TAR.replace(b"1.png", b"2.png"), "corrupt"),
    "second_tar_truncated": ("a.tar", TAR + TAR[:1024], "truncated"),
}


@pytest.mark.parametrize(("name", "content", "expected"), INVALID_ARCHIVES.values(), ids=INVALID_ARCHIVES)
def test_invalid_archive_is_rejected_with_cause(write_file, name, content, expected):
    with pytest.raises(MtlError, match=expected):
        stage_archive(write_file(name, content))
