"""Fake HTTP servers on loopback, for error responses. Tests load this module as a plugin.

PYTEST_DONT_REWRITE, since tests also import it.
"""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


def use_s3(patch, endpoint, config_directory):
    """Restrict boto3 to `endpoint` and to dummy credentials."""
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
        patch.delenv(name, raising=False)
    for name, value in {
        "MLFLOW_S3_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": config_directory / "missing",
        "AWS_SHARED_CREDENTIALS_FILE": config_directory / "missing",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }.items():
        patch.setenv(name, str(value))


@pytest.fixture
def stand_in():
    """Start a server and return its URL. `handle_request(method, path)` returns a status and a body."""
    servers = []

    def start_server(handle_request):
        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"  # boto3 waits for its "100 Continue".

            def send_reply(self):
                self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, body = handle_request(self.command, self.path)
                self.send_response_only(status)
                self.send_header("Content-Length", str(len(body)))
                self.send_header("Connection", "close")
                self.end_headers()
                if self.command != "HEAD":
                    self.wfile.write(body.encode())

            do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = send_reply

        servers.append(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=servers[-1].serve_forever, args=(0.02,)).start()
        return f"http://127.0.0.1:{servers[-1].server_port}"

    yield start_server
    for server in servers:
        server.shutdown()
        server.server_close()
