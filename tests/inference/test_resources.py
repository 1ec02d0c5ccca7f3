"""CPU and memory limits. A container is simulated by its cgroup files."""

import json
import os
import sys
from types import SimpleNamespace

import pytest
import torch

from mtl_core.inference import resources as resources
from mtl_core.inference.pixel_limits import get_max_concurrent_pixels
from mtl_core.inference.resources import get_usable_cpu_count
from mtl_core.models.devices import get_memory_budget
from mtl_core.training.threads import get_threads_per_trial, use_thread_count

pytest_plugins = ["tests.colour_model"]

CGROUP_V2, CGROUP_V1 = (
    "0::/pods/one\n",
    "5:memory:/docker/ab\n3:cpu,cpuacct:/docker/ab\n1:name=systemd:/docker/ab\n",
)
CFS_PERIOD = {"cpu/cpu.cfs_period_us": 100_000}


@pytest.fixture
def simulate_container(tmp_path, monkeypatch):
    """A function that writes cgroup files, on a simulated host with 64 CPUs."""

    def write_cgroup_files(membership, files):
        for name, content in (files | {"cgroup": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    monkeypatch.setattr(resources, "_CGROUP_MEMBERSHIP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    return write_cgroup_files


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        (CGROUP_V2, {"pods/one/cpu.max": "max 100000", "pods/one/memory.max": "max"}, 64),
        (CGROUP_V2, {"pods/one/cpu.max": "150000 100000"}, 2),
        (CGROUP_V2, {"pods/one/cpu.max": "800000 100000", "pods/cpu.max": "300000 100000"}, 3),
        ("0::/", {"cpu.max": "5000 100000"}, 1),
        ("0::/", {"memory.max": 2**29}, 4),
        ("0::/", {"cpu.max": "", "memory.max": "junk"}, 64),
        (CGROUP_V1, CFS_PERIOD | {"cpu/cpu.cfs_quota_us": 400_000}, 4),
        (
            CGROUP_V1,
            CFS_PERIOD | {"cpu/cpu.cfs_quota_us": -1, "memory/memory.limit_in_bytes": 2**63 - 4096},
            64,
        ),
        (CGROUP_V1, {"memory/docker/ab/memory.limit_in_bytes": 2**26}, 1),
    ],
)
def test_thread_count_follows_tightest_cgroup_limit(simulate_container, membership, files, expected):
    simulate_container(membership, files)
    assert get_usable_cpu_count() == expected


@pytest.mark.parametrize(
    ("variable", "expected"), [("4,2", 4), (" 3 ", 3), ("64", 8), ("0", 8), ("x", 8), ("", 8)]
)
def test_omp_num_threads_applies_within_quota(simulate_container, monkeypatch, variable, expected):
    simulate_container("0::/", {"cpu.max": "800000 100000"})
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    assert get_usable_cpu_count() == expected


def test_thread_count_without_cgroups_is_cpu_count(simulate_container):
    assert get_usable_cpu_count() == 64


def test_thread_count_works_without_process_cpu_count(simulate_container, monkeypatch):
    monkeypatch.delattr(os, "process_cpu_count")
    monkeypatch.setattr(resources, "sys", SimpleNamespace(version_info=(3, 12)))
    assert get_usable_cpu_count() == 64


def test_training_and_decoding_respect_container_limits(simulate_container):
    initial_thread_count = torch.get_num_threads()
    host_budget, host_pixels = get_memory_budget(torch.device("cpu")), get_max_concurrent_pixels()
    simulate_container("0::/", {"cpu.max": "100000 100000", "memory.max": 2**29})
    assert get_memory_budget(torch.device("cpu")) == 2**26 < host_budget
    assert get_max_concurrent_pixels() == 2**24 < host_pixels
    torch.set_num_threads(8)
    try:
        with use_thread_count(get_threads_per_trial(1)):
            assert torch.get_num_threads() == 1
    finally:
        torch.set_num_threads(initial_thread_count)


def test_cli_sets_thread_variables_before_importing_numpy(simulate_container, start_process, tmp_path):
    simulate_container("0::/", {"cpu.max": "100000 100000"})
    code = f"""
import atexit, os, pathlib, sys
from mtl_core.cli.main import main
import {resources.__name__} as resources
resources._CGROUP_ROOT = pathlib.Path(sys.argv.pop())
resources._CGROUP_MEMBERSHIP_FILE, os.cpu_count = resources._CGROUP_ROOT / "cgroup", lambda: 64
assert "numpy" not in sys.modules
atexit.register(lambda: print(os.environ["OMP_NUM_THREADS"], os.environ["OPENBLAS_NUM_THREADS"]))
main()
"""
    process = start_process(sys.executable, "-c", code, "--version", tmp_path, env={"OMP_NUM_THREADS": "4,2"})
    stdout, stderr = process.communicate()
    assert stdout.splitlines()[-1:] == ["1 1"], stderr


def test_shipped_code_respects_omp_num_threads_and_quota(
    simulate_container, model_copy, start_process, tmp_path
):
    simulate_container("0::/", {"cpu.max": "300000 100000"})
    code = f"""
import pathlib, sys
artifacts = pathlib.Path(sys.argv[1], "artifacts")
sys.path.insert(0, str(artifacts))
from inference.classifier import Classifier
import {resources.__name__.removeprefix("mtl_core.")} as resources
resources._CGROUP_ROOT = pathlib.Path(sys.argv[2])
thread_counts = []
for file_name in "absent", "cgroup":
    resources._CGROUP_MEMBERSHIP_FILE = resources._CGROUP_ROOT / file_name
    thread_counts.append(Classifier(artifacts / "bundle")._session.threads)
print(thread_counts)
"""
    process = start_process(sys.executable, "-c", code, model_copy, tmp_path, env={"OMP_NUM_THREADS": "4,2"})
    stdout, stderr = process.communicate()
    assert json.loads(stdout or "0") == [4, 3], stderr
