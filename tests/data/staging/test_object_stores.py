"""Bucket mirroring, on fsspec's in-memory file system. tests/integration/test_s3.py uses a real server."""

import hashlib
import shutil
from pathlib import Path
from unittest.mock import Mock

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from mtl_core.data.staging import bucket_client
from mtl_core.errors import MtlError, StoreError
from mtl_core.settings.commands import TrainSettings
from mtl_core.settings.loading import load_settings
from mtl_core.storage import cache
from tests.storage_formats import archive_directory, read_frame, read_frame_with_image_bytes, write_parquet


class RecordingFileSystem(MemoryFileSystem):
    """Records each requested file name, and fails its first `failure_counts[name]` requests."""

    def get_file(self, key, target):
        name = key.rpartition("/")[2]
        self.requested_names.append(name)
        if self.requested_names.count(name) <= self.failure_counts.get(name, 0):
            raise ConnectionError("reset at https://host.invalid/a?Signature=secret")
        super().get_file(key, target)


@pytest.fixture(autouse=True)
def requested_names(monkeypatch):
    monkeypatch.setattr(bucket_client, "_RETRY_DELAYS", (0, 0, 0))
    RecordingFileSystem.requested_names, RecordingFileSystem.failure_counts = [], {}
    fsspec.register_implementation("memory", RecordingFileSystem, clobber=True)
    yield RecordingFileSystem.requested_names
    fsspec.register_implementation("memory", MemoryFileSystem, clobber=True)


def test_remote_table_gives_rows_named_by_url(bucket, load_source, list_rows, expected_rows):
    dataset = load_source(f"{bucket}/shapes/labels.csv")
    assert list_rows(dataset) == expected_rows
    assert dataset.name == "shapes"
    assert f"{bucket}/shapes/images/000.png" in {image.name for image in dataset.images}


def test_every_remote_format_gives_rows_of_table(
    table, bucket, file_system, load_source, list_rows, expected_rows, tmp_path
):
    frame = read_frame(table)
    parent_relative_table = frame.assign(path="../shapes/" + frame.path).to_csv(index=False)
    file_system.pipe(f"{bucket}/up/a.csv", parent_relative_table.encode())
    file_system.put_file(archive_directory(table.parent, tmp_path / "a"), f"{bucket}/a.zip")
    parquet_path = write_parquet(read_frame_with_image_bytes(table), tmp_path / "a.parquet")
    file_system.put_file(parquet_path, f"{bucket}/hub/train-0.parquet")
    for name in ("a.zip", "a.zip/shapes/labels.csv", "hub", "hub/", "hub/train-*.parquet", "up/a.csv"):
        assert list_rows(load_source(f"{bucket}/{name}")) == expected_rows, name


def test_local_table_may_have_remote_root(table, bucket, load_source, list_rows, expected_rows, tmp_path):
    assert list_rows(load_source(shutil.copy(table, tmp_path), root=f"{bucket}/shapes")) == expected_rows
    frame = read_frame(table)
    frame.assign(path=f"{bucket}/shapes/" + frame.path).to_csv(tmp_path / "urls.csv", index=False)
    assert list_rows(load_source(tmp_path / "urls.csv", root=bucket)) == expected_rows


def test_mirror_drops_deleted_objects(table, bucket, file_system, load_source):
    for row in read_frame(table).itertuples():
        file_system.put_file(table.parent / row.path, f"{bucket}/sorted/{row.colour}/{Path(row.path).name}")
    assert load_source(f"{bucket}/sorted").tasks[0].labels == ("blue", "green", "red")
    file_system.rm(f"{bucket}/sorted/blue", recursive=True)
    assert load_source(f"{bucket}/sorted").tasks[0].labels == ("green", "red")
    with pytest.raises(MtlError, match=f"--data {bucket}/sorted/blue"):
        load_source(f"{bucket}/sorted/blue")


def test_referenced_images_are_fetched_and_hashed_once(
    table, bucket, file_system, load_source, requested_names, monkeypatch
):
    url = f"{bucket}/shapes/labels.csv"
    file_system.pipe(f"{bucket}/shapes/images/unreferenced.png", b"x")
    load_source(url)
    assert sorted(requested_names) == [*(f"{index:03}.png" for index in range(36)), "labels.csv"]

    requested_names.clear()
    file_digest = Mock(wraps=hashlib.file_digest)
    monkeypatch.setattr(hashlib, "file_digest", file_digest)
    load_source(url)
    assert (requested_names, file_digest.call_count) == ([], 0)

    new_content = (table.parent / "images/004.png").read_bytes() + b" "
    file_system.pipe(f"{bucket}/shapes/images/004.png", new_content)
    assert new_content in [image.read_bytes() for image in load_source(url).images]
    assert (requested_names, file_digest.call_count) == (["004.png"], 1)


def test_failed_download_is_retried_then_raises_and_can_resume(bucket, load_source, requested_names):
    RecordingFileSystem.failure_counts = {"003.png": 2, "035.png": 4}
    with pytest.raises(StoreError, match=f"{bucket}/shapes/images/035.png") as raised:
        load_source(f"{bucket}/shapes/labels.csv", skip_unreadable=True)
    assert "secret" not in str(raised.value)
    request_count = len(requested_names)
    assert len(load_source(f"{bucket}/shapes/labels.csv").images) == 36
    assert requested_names[request_count:] == ["035.png"]


def test_local_table_cannot_fetch_outside_root(
    table, bucket, file_system, load_source, requested_names, tmp_path
):
    frame, other_root = read_frame(table), f"{bucket}/other"
    file_system.pipe(f"{other_root}/a.png", b"x")
    cases = [(f"{bucket}/shapes/", None), (f"{bucket}/shapes/", other_root), ("../shapes/", other_root)]
    for prefix, root in cases:
        frame.assign(path=prefix + frame.path).to_csv(tmp_path / "a.csv", index=False)
        with pytest.raises(MtlError, match="--root"):
            load_source(tmp_path / "a.csv", root=root)
    assert not requested_names


@pytest.mark.parametrize(
    "url",
    [
        "s3://key:sec/ret@bucket/a.csv",
        "hf://secret@datasets/a/b",
        "az://box/a.csv?sig=secret",
        "https://host.invalid/a.zip?token=secret",
        "simplecache::s3://key:secret@bucket/a.csv",
    ],
)
def test_url_with_credentials_is_rejected_without_echoing_them(url):
    with pytest.raises(MtlError) as raised:
        load_settings(TrainSettings, None, {"data": url})
    assert "sec" not in str(raised.value)
    assert "rotate" in str(raised.value)


def test_url_in_config_file_is_not_resolved_as_relative_path(tmp_path):
    (tmp_path / "a.yaml").write_text("data: s3://bucket/a.csv\nval: b.csv")
    settings = load_settings(TrainSettings, tmp_path / "a.yaml", {})
    assert (settings.data, settings.val) == ("s3://bucket/a.csv", tmp_path / "b.csv")


def test_remote_annotation_file_gets_splits_from_companion_file(table, bucket, file_system, load_source):
    frame = read_frame(table)
    partitions = "\n".join(f"{path} {(0, 0, 1, 2)[index // 9]}" for index, path in enumerate(frame.path))
    file_system.pipe(f"{bucket}/Anno/list_attr_celeba.txt", frame.to_csv(sep=" ", index=False).encode())
    file_system.pipe(f"{bucket}/Eval/list_eval_partition.txt", partitions.encode())
    dataset = load_source(f"{bucket}/Anno/list_attr_celeba.txt", root=f"{bucket}/shapes")
    assert dataset.get_split_sizes() == {"train": 18, "val": 9, "test": 9}


def test_keys_longer_than_file_names_are_read(table, bucket, file_system, load_source):
    frame = read_frame(table)
    names = [f"{row.colour}/{'é' * 130}{row.Index}.png" for row in frame.itertuples()]
    for path, name in zip(frame.path, names, strict=True):
        file_system.put_file(table.parent / path, f"{bucket}/long/{name}")
    table_url = f"{bucket}/long/{'x' * 300}.csv"
    file_system.pipe(table_url, frame.assign(path=names).to_csv(index=False).encode())
    assert len(load_source(f"{bucket}/long").images) == len(load_source(table_url).images) == 36


def test_empty_blob_is_listed_when_driver_returns_list(bucket, file_system, monkeypatch):
    file_system.pipe(f"{bucket}/empty.png", b"")
    monkeypatch.setattr(RecordingFileSystem, "find", lambda self, key, detail: [self.info(key)])
    (remote_object,) = bucket_client.BucketClient(bucket).list_objects("empty.png")
    assert (remote_object.name, remote_object.size) == ("empty.png", 0)


def restrict_access(monkeypatch, method_name, is_allowed):
    """Make the method raise `PermissionError` for each key that `is_allowed` rejects."""

    def call_if_allowed(self, key, **options):
        if not is_allowed(key):
            raise PermissionError("Access Denied")
        return getattr(MemoryFileSystem(), method_name)(key, **options)

    monkeypatch.setattr(RecordingFileSystem, method_name, call_if_allowed)


def test_credentials_for_prefixes_suffice(bucket, load_source, list_rows, expected_rows, monkeypatch):
    restrict_access(monkeypatch, "info", lambda key: key.endswith((".csv", ".png")))
    url = f"{bucket}/shapes/labels.csv"
    assert list_rows(load_source(url, root=f"{bucket}/shapes")) == expected_rows
    for method_name in ("find", "ls"):
        restrict_access(monkeypatch, method_name, lambda key: "/shapes/images" in key)
    cache.clear()
    assert list_rows(load_source(url)) == expected_rows
    with pytest.raises(StoreError, match=f"{bucket}/shapes can't be read: Access Denied"):
        load_source(f"{bucket}/shapes")
