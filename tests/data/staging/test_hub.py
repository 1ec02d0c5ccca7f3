"""`hf://` URLs, against a fake Hugging Face Hub on loopback."""

import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from huggingface_hub import constants

from mtl_core.errors import MtlError, StoreError
from tests.storage_formats import read_frame_with_image_bytes, write_parquet

REPOSITORY_URL = "hf://datasets/owner/shapes"
TOKEN = "dummy"


class HubHandler(BaseHTTPRequestHandler):
    """Serves `server.directory` as every revision of one private dataset."""

    def do_GET(self):
        url = urlsplit(self.path)
        match = re.search(r"/(tree|resolve)/(?:refs/convert/parquet|[^/]+)/?(.*)", url.path)
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.send_body(401, b"{}", "RepoNotFound")
        if not match:
            return self.send_body(200, b'{"id": "owner/shapes"}')
        path = self.server.directory / unquote(match[2])
        if match[1] == "resolve" and path.is_file():
            return self.send_body(200, path.read_bytes())
        if match[1] == "tree" and path.is_dir():
            is_recursive = parse_qs(url.query)["recursive"][0].lower() == "true"
            entries = map(self.describe_path, path.glob("**/*" if is_recursive else "*"))
            return self.send_body(200, json.dumps(list(entries)).encode())
        return self.send_body(404, b"{}", "EntryNotFound")

    do_HEAD = do_GET

    def describe_path(self, path):
        content = path.read_bytes() if path.is_file() else b""
        return {
            "type": "file" if path.is_file() else "directory",
            "path": path.relative_to(self.server.directory).as_posix(),
            "size": len(content),
            "oid": hashlib.sha256(content).hexdigest(),
        }

    def send_body(self, status, body, error_code=None):
        self.send_response_only(status)
        self.send_header("Content-Length", str(len(body)))
        if error_code:
            self.send_header("X-Error-Code", error_code)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


@pytest.fixture(autouse=True)
def repository_directory(table, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), HubHandler)
    server.socket.listen(64)  # for the concurrent downloads
    server.directory = shutil.copytree(table.parent, tmp_path / "repository")
    endpoint = f"http://127.0.0.1:{server.server_port}"
    download_template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    assert download_template.startswith(endpoint)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", download_template)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        monkeypatch.setattr(constants, name, 10)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.setenv(name, "127.0.0.1")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    threading.Thread(target=server.serve_forever, args=(0.02,)).start()
    yield server.directory
    server.shutdown()
    server.server_close()


def test_missing_token_is_named_and_keeps_mirror(load_source, list_rows, expected_rows, monkeypatch):
    dataset = load_source(f"{REPOSITORY_URL}/labels.csv")
    assert list_rows(dataset) == expected_rows
    monkeypatch.delenv("HF_TOKEN")
    for path in ("", "/labels.csv", "/images"):
        with pytest.raises(StoreError, match="HF_TOKEN"):
            load_source(REPOSITORY_URL + path)
    assert all(image.read_bytes() for image in dataset.images)


def test_missing_file_does_not_suggest_token(load_source):
    with pytest.raises(MtlError, match=rf"--data {REPOSITORY_URL}/lost\.csv does not exist"):
        load_source(f"{REPOSITORY_URL}/lost.csv")


def test_partial_parquet_conversion_gives_splits(table, repository_directory, load_source):
    frame = read_frame_with_image_bytes(table)
    for split, rows in {"train": frame[:24], "validation": frame[24:30], "test": frame[30:]}.items():
        write_parquet(rows, repository_directory / f"default/partial-{split}/0000.parquet")
    dataset = load_source(f"{REPOSITORY_URL}@refs/convert/parquet/default")
    assert dataset.get_split_sizes() == {"train": 24, "val": 6, "test": 6}
