"""A bucket on an S3 server on loopback."""

import os
import re
import socket
import threading
import time
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pandas as pd
import pytest

import mtl_core
from mtl_core.commands.predict import find_images
from mtl_core.data.loading import load_dataset
from mtl_core.errors import MtlError, StoreError
from mtl_core.settings.data import DataSettings
from tests.conftest import write_shapes
from tests.storage_formats import (
    archive_directory,
    read_frame,
    read_frame_with_image_bytes,
    upload_directory,
    write_parquet,
)

pytestmark = pytest.mark.slow

SECRET = "dummy-secret-7f3a"


@pytest.fixture
def server(start_process, tmp_path, monkeypatch):
    """The S3 file system, and the request log of its server."""
    import s3fs

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": tmp_path / "none",
        "AWS_SHARED_CREDENTIALS_FILE": tmp_path / "none",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
        "MTL_CACHE_DIR": tmp_path / "cache",
    }.items():
        monkeypatch.setenv(name, str(value))
    log = tmp_path / "requests.log"
    with log.open("w") as stream:
        process = start_process("moto_server", "-H", "127.0.0.1", "-p", port, stdout=stream, stderr=stream)
    while "Running on" not in log.read_text():
        assert process.poll() is None, log.read_text()
        time.sleep(0.1)
    store = s3fs.S3FileSystem(skip_instance_cache=True)
    store.mkdir("photos")
    yield store, log
    process.kill()


class PrefixPolicyHandler(BaseHTTPRequestHandler):
    """Forwards to moto what a policy for photos/team/* allows, and answers 403 otherwise, as S3 does."""

    def do_GET(self):
        url = urlsplit(self.path)
        prefix = parse_qs(url.query).get("prefix", [""])[0]
        status, headers, body = 403, [], b"<Error><Code>AccessDenied</Code></Error>"
        if url.path.startswith("/photos/team/") or prefix.startswith("team/"):
            with closing(HTTPConnection(self.server.upstream_address)) as connection:
                connection.request(self.command, self.path, headers=dict(self.headers))
                response = connection.getresponse()
                if response.status != 404:  # Only a permission to list the entire bucket reveals a 404.
                    status, headers, body = response.status, response.getheaders(), response.read()
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_GET


@pytest.fixture
def prefix_policy(server, monkeypatch):
    """Route new connections through `PrefixPolicyHandler`."""
    proxy = ThreadingHTTPServer(("127.0.0.1", 0), PrefixPolicyHandler)
    proxy.socket.listen(64)  # for the concurrent downloads
    proxy.upstream_address = urlsplit(os.environ["AWS_ENDPOINT_URL"]).netloc
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{proxy.server_port}")
    threading.Thread(target=proxy.serve_forever, args=(0.02,)).start()
    yield
    proxy.shutdown()
    proxy.server_close()


def list_fetched_keys(log):
    return re.findall(r"GET /photos/([^? ]+) ", log.read_text())


def test_every_source_gives_same_splits_and_scores(server, client, tiny, tmp_path, capfd):
    (store, log), table = server, write_shapes(tmp_path / "shapes", 90)
    read_frame(table).drop(columns="split").to_csv(table, index=False)
    upload_directory(store, table.parent, "photos/shapes")
    bucket, archive = "s3://photos/shapes/labels.csv", archive_directory(table.parent, tmp_path / "shapes")
    sources = [
        table,
        read_frame_with_image_bytes(table),
        write_parquet(read_frame_with_image_bytes(table), tmp_path / "a.parquet"),
        archive,
        bucket,
    ]
    results = [mtl_core.train(source, epochs=2, name="shapes", **tiny) for source in sources]
    splits = [pd.read_csv(client.download_artifacts(result.run_id, "splits.csv")) for result in results]
    for result, split_table in zip(results, splits, strict=True):
        assert (result.val, result.test) == (results[0].val, results[0].test)
        pd.testing.assert_frame_equal(split_table.drop(columns="path"), splits[0].drop(columns="path"))
    assert splits[-1].path.str.startswith("s3://photos/shapes/images/").all()
    assert len(list_fetched_keys(log)) == len(set(list_fetched_keys(log))) == 91

    study = mtl_core.tune(bucket, trials=2, epochs=1, workers=2, blend=False, depth="full", **tiny)
    assert len(mtl_core.predict(study.model_uri, "s3://photos/shapes/images").dropna()) == 90
    assert len(list_fetched_keys(log)) == 91
    store.pipe("photos/shapes/images/000.png", (table.parent / "images/001.png").read_bytes())
    with pytest.raises(MtlError, match=r"s3://photos/shapes/images/000\.png has different content"):
        mtl_core.register(study.run_id)
    assert list_fetched_keys(log)[91:] == ["shapes/images/000.png"]

    for missing in ("s3://photos/lost.csv", "s3://no-such-bucket"):
        with pytest.raises(MtlError, match=f"{missing} does not exist"):
            mtl_core.check(missing)
    assert SECRET not in "".join(capfd.readouterr())
    assert not [
        file for file in tmp_path.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()
    ]


def test_prefix_credentials_read_long_keys_and_empty_objects(server, prefix_policy, tmp_path):
    (store, _), table = server, write_shapes(tmp_path / "shapes", 36)
    for row in read_frame(table).itertuples():
        store.put_file(table.parent / row.path, f"photos/team/{row.colour}/{'x' * 300}{row.Index}.png")
    store.pipe({"photos/team/red": b"", "photos/team/_SUCCESS": b""})
    assert len(load_dataset(DataSettings(data="s3://photos/team")).images) == 36
    paths = find_images(["s3://photos/team/_SUCCESS", "s3://photos/team/red/lost.png"])
    assert [path.exists() for path in paths] == [True, False]
    with pytest.raises(StoreError, match="s3://photos/other can't be read"):
        load_dataset(DataSettings(data="s3://photos/other"))
