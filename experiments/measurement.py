"""Measurement of a command's time and peak memory, including its child processes, and tables of results."""

import os
import platform
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

from mtl_core.data.dataset import Dataset
from mtl_core.inference.resources import get_usable_cpu_count

PROJECT_ROOT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True, kw_only=True)
class Measurement:
    wall_seconds: float
    cpu_seconds: float
    peak_memory_gb: float  # of the processes' summed resident memory, including mapped files
    stdout: str


def measure_command(*command, cwd, memory_limit_gb=None, **variables) -> Measurement:
    """Run `command` with the environment `variables`, and without any inherited MLFLOW_ or MTL_ variable.

    The command is killed if it exceeds `memory_limit_gb`. If it fails, this script exits with its log.
    """
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(("MLFLOW_", "MTL_"))}
    environment = inherited | {"PATH": build_search_path(), "MLFLOW_DISABLE_TELEMETRY": "true"} | variables
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start_time = time.perf_counter()
        start_cpu_seconds = _get_children_cpu_seconds()
        process = psutil.Popen(
            list(map(str, command)), cwd=cwd, env=environment, stdout=stdout, stderr=stderr
        )
        peak_memory_gb = _track_peak_memory(process, memory_limit_gb)
        wall_seconds = time.perf_counter() - start_time
        if process.returncode:
            stderr.seek(0)
            sys.exit(f"{stderr.read()[-4000:]}\n{command} failed, at a peak of {peak_memory_gb:.1f} GB.")
        stdout.seek(0)
        return Measurement(
            wall_seconds=wall_seconds,
            cpu_seconds=_get_children_cpu_seconds() - start_cpu_seconds,
            peak_memory_gb=peak_memory_gb,
            stdout=stdout.read(),
        )


def build_search_path():
    """Return a PATH on which `python` and `mlflow` are those of this environment."""
    return f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


def write_peer_table(dataset: Dataset, path):
    """Write the table that the peers read: our rows and splits, with class indices, and -1 for no label."""
    targets = {
        f"task_{index}": np.where(target.is_labeled, target.values, -1)
        for index, target in enumerate(dataset.targets)
    }
    image_paths = [image.name for image in dataset.images]
    pd.DataFrame({"path": image_paths, "split": dataset.splits, **targets}).to_csv(path, index=False)


def print_table(header, rows):
    """Print a description of the machine, and then a Markdown table."""
    print(f"\n{platform.machine()}, {get_usable_cpu_count()} cores, Python {platform.python_version()}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |")


def _track_peak_memory(process, limit_gb):
    """Sample the process tree until `process` exits, and return its peak memory in gigabytes."""
    peak_gb = 0.0
    while process.poll() is None:
        with suppress(psutil.Error, psutil.TimeoutExpired, subprocess.TimeoutExpired):
            process_tree = [process, *process.children(recursive=True)]
            peak_gb = max(peak_gb, sum(member.memory_info().rss for member in process_tree) / 1e9)
            if limit_gb and peak_gb > limit_gb:
                for member in process_tree:
                    member.kill()
            process.wait(0.1)
    return peak_gb


def _get_children_cpu_seconds():
    times = os.times()
    return times.children_user + times.children_system
