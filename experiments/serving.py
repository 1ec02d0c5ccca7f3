"""Measure a default model's speed through each interface, against an eager fp32 timm loop."""

import base64
import os
import socket
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from itertools import batched, islice
from pathlib import Path

import click
import psutil
from measurement import build_search_path, measure_command, print_table

import mtl_core.tracking  # noqa: F401  # before MLflow, to turn its telemetry off

# isort: split
import mlflow
import requests
import timm
import torch
from PIL import Image

from mtl_core.data.readers.image_paths import walk_images
from mtl_core.settings.model import DEFAULT_BACKBONE


@click.command(help=__doc__)
@click.argument("model_uri")
@click.argument("directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(model_uri, directory):
    paths = list(islice(walk_images(directory.resolve()), 256))
    print_throughputs(model_uri, paths)
    print_startup_times(model_uri, paths[0])


def print_throughputs(model_uri, paths):
    workloads = [[path] for path in paths[:48]], [paths]  # Each is a list of batches.
    baselines = [measure_throughput(build_timm_predictor(), batches) for batches in workloads]
    pyfunc_rates = [
        measure_throughput(mlflow.pyfunc.load_model(model_uri).predict, batches) for batches in workloads
    ]
    with serve_model(model_uri) as post_images:
        rest_rates = [measure_throughput(post_images, batches) for batches in workloads]
    rows = [["timm eager loop", *(f"{rate:.1f}" for rate in baselines)]]
    for interface, rates in (("pyfunc", pyfunc_rates), ("REST", rest_rates)):
        pairs = zip(rates, baselines, strict=True)
        rows.append([interface, *(f"{rate:.1f} ({rate / baseline:.2f} times)" for rate, baseline in pairs)])
    print_table(["Images a second", "One at a time", f"{len(paths)} at once"], rows)


def print_startup_times(model_uri, image_path):
    pyfunc_program = (
        "import mlflow, pathlib; "
        f"mlflow.pyfunc.load_model({model_uri!r}).predict(pathlib.Path({str(image_path)!r}))"
    )
    commands = {
        "`import torch, timm`": ["-c", "import torch, timm"],
        "`mtl --help`": ["-m", "mtl_core", "--help"],
        "`mtl predict`, one photo": ["-m", "mtl_core", "predict", model_uri, image_path],
        "pyfunc: load, and predict one photo": ["-c", pyfunc_program],
    }
    variables = {"MLFLOW_TRACKING_URI": mlflow.get_tracking_uri()}
    median_seconds = {
        label: statistics.median(
            measure_command(sys.executable, *arguments, cwd=".", **variables).wall_seconds for _ in range(5)
        )
        for label, arguments in commands.items()
    }
    baseline = next(iter(median_seconds.values()))
    rows = [
        [label, f"{seconds:.2f} s", f"{seconds / baseline:.2f}"] for label, seconds in median_seconds.items()
    ]
    print_table(["New process, median of 5", "Time", "Ratio"], rows)


def measure_throughput(predict, batches):
    """Return the images per second, after a warm-up on one image."""
    predict(batches[0][:1])
    start_time = time.perf_counter()
    for batch in batches:
        predict(batch)
    return sum(map(len, batches)) / (time.perf_counter() - start_time)


def build_timm_predictor():
    model = timm.create_model(DEFAULT_BACKBONE, pretrained=True, img_size=224).eval()
    transform = timm.data.create_transform(224, crop_pct=1.0, crop_mode="squash", interpolation="bicubic")

    @torch.inference_mode()
    def predict(paths):
        for batch in batched(paths, 8, strict=False):
            model(torch.stack([transform(Image.open(path).convert("RGB")) for path in batch]))

    return predict


@contextmanager
def serve_model(model_uri):
    """Start `mlflow models serve` on a free port, and yield a function that posts image files to it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    options = "-m", model_uri, "-p", str(port), "--env-manager", "local"
    server = psutil.Popen(
        [sys.executable, "-m", "mlflow", "models", "serve", *options],
        env=os.environ | {"PATH": build_search_path()},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )

    def post_images(paths):
        records = [{"image": base64.b64encode(path.read_bytes()).decode()} for path in paths]
        requests.post(f"{url}/invocations", json={"dataframe_records": records}).raise_for_status()

    try:
        for _ in range(120):
            with suppress(requests.ConnectionError):
                requests.get(f"{url}/ping")
                break
            time.sleep(0.5)
        yield post_images
    finally:
        for process in (*server.children(recursive=True), server):
            process.kill()


if __name__ == "__main__":
    main()
