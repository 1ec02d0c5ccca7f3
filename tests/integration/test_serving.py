"""A real `mlflow models serve`, on loopback."""

import base64
import re
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import mlflow
import numpy as np
import psutil
import pytest
import requests
from PIL import Image

pytest_plugins = ["tests.colour_model"]
pytestmark = pytest.mark.slow


@pytest.fixture
def post(model_uri, start_server, find_free_port):
    port = find_free_port()
    start_server("models", "serve", "-m", model_uri, "--env-manager", "local", port=port)
    return lambda **body: requests.post(f"http://127.0.0.1:{port}/invocations", json=body, timeout=120)


def encode_files(paths):
    return [base64.b64encode(path.read_bytes()).decode() for path in paths]


def build_request_bodies(texts):
    records = [{"image": text} for text in texts]
    return [
        {"dataframe_records": records},
        {"dataframe_split": {"columns": ["image"], "data": [[text] for text in texts]}},
        {"inputs": texts},
        {"inputs": records},
        {"inputs": {"image": texts}},
        {"instances": texts},
        {"instances": records},
    ]


def test_server_matches_pyfunc(post, model_uri, photos):
    model = mlflow.pyfunc.load_model(model_uri)
    pixels = [np.asarray(Image.open(path)).tolist() for path in photos]
    for params in {}, {"top_k": 2, "probabilities": True, "target_accuracy": 0.95, "embedding": True}:
        expected = model.predict(photos, params).to_dict("records")
        for body in (*build_request_bodies(encode_files(photos)), *build_request_bodies(pixels)):
            assert post(**body, params=params).json() == {"predictions": expected}, list(body)


def test_invalid_image_returns_400_with_its_row(post, photos):
    for invalid_image in base64.b64encode(b"not a picture").decode(), None, 7:
        response = post(
            dataframe_records=[{"image": image} for image in [*encode_files(photos), invalid_image]]
        )
        assert response.status_code == 400
        assert "row 3 " in response.json()["message"]


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the peak of memory from /proc.")
def test_dataframe_memory_is_bounded_and_padded_array_is_rejected(post, photos):
    def get_peak_memory():
        children = psutil.Process().children(recursive=True)
        servers = [child for child in children if "scoring_server" in str(child.as_dict(["cmdline"]))]
        statuses = (Path(f"/proc/{server.pid}/status").read_text() for server in servers)
        return 1024 * max(int(size) for status in statuses for size in re.findall(r"VmHWM:\s*(\d+)", status))

    Image.fromarray(np.random.default_rng(0).integers(0, 256, (1300, 1300, 3), np.uint8)).save(photos[0])
    for body in build_request_bodies(encode_files([photos[0], *[photos[1]] * 99]))[:2]:
        assert len(post(**body).json()["predictions"]) == 100
    assert get_peak_memory() < 700e6
    response = post(inputs=["A" * 750_000, *encode_files(photos) * 33])
    assert response.status_code == 400
    assert "dataframe_records" in response.json()["message"]


WRAPPER = """
import mlflow

class Shop(mlflow.pyfunc.PythonModel):
    def load_context(self, context):
        self.inner = mlflow.pyfunc.load_model(context.artifacts["inner"])

    def predict(self, context, model_input, params=None):
        predictions = self.inner.predict(list(map(str, model_input["photo"])))
        return predictions.assign(code=model_input["code"])

mlflow.models.set_model(Shop())
"""


@pytest.mark.filterwarnings("ignore:.*Add type hints")
def test_wrapping_model_receives_its_request_unchanged(
    model_uri, photos, start_server, find_free_port, tmp_path
):
    (code := tmp_path / "wrapper.py").write_text(WRAPPER)
    directory, port = tmp_path / "wrapper", find_free_port()
    inner = mlflow.artifacts.download_artifacts(model_uri, dst_path=str(tmp_path / "inner"))
    mlflow.pyfunc.save_model(directory, python_model=code, artifacts={"inner": inner}, pip_requirements=[])
    start_server("models", "serve", "-m", directory, "--env-manager", "local", port=port)
    body = {"inputs": {"photo": encode_files(photos), "code": [7, 8, 9]}}
    response = requests.post(f"http://127.0.0.1:{port}/invocations", json=body, timeout=120)
    assert response.ok, response.text
    rows = [(row["code"], row["colour"]) for row in response.json()["predictions"]]
    assert rows == [(7, "red"), (8, "grün"), (9, "blue")]


def test_server_reads_no_path_or_url(post, photos):
    client_addresses = []

    class ImageHandler(SimpleHTTPRequestHandler):
        def setup(self):
            client_addresses.append(self.client_address)
            super().setup()

    with HTTPServer(("127.0.0.1", 0), partial(ImageHandler, directory=photos[0].parent)) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        try:
            for text in str(photos[0]), photos[0].as_uri(), f"http://127.0.0.1:{site.server_port}/a.png":
                for body in (*build_request_bodies([text]), {"inputs": text}):
                    response = post(**body, params={"image_root": str(photos[0].parent)})
                    assert response.status_code == 400
                    assert "base64" in response.json()["message"]
        finally:
            site.shutdown()
    assert not client_addresses
