"""Shared fixtures: a tiny ViT with random weights, a synthetic dataset, and MLflow on SQLite."""

import gc
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # A spinning thread would starve the other workers.
# The tensors here are too small for intra-op threads. Unlike OMP_NUM_THREADS, these keep trials concurrent.
os.environ.setdefault("MKL_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import mtl_core.tracking  # before MLflow, to disable its telemetry

# isort: split
import mlflow
import numpy as np
import pandas as pd
import pytest
import sqlalchemy
from PIL import Image, ImageDraw

COLOURS = {"red": (210, 40, 40), "green": (40, 190, 60), "blue": (40, 70, 220)}
WARMTH = {"red": "warm", "green": "cool", "blue": "cool"}
SHAPES_TASKS = ["warmth", "colour", "shape"]


class TrainerCall(NamedTuple):
    row_count: int
    batch_size: int


def pytest_configure():
    # As in `mtl`: imports create millions of long-lived objects, and scanning them would take seconds.
    gc.set_threshold(100_000, 50)


def write_shapes(directory, count, seed=0):
    """Write discs and bars on noise, and return their table. Colour determines warmth, but not shape."""
    rng = np.random.default_rng(seed)
    (directory / "images").mkdir(parents=True)
    lines = ["path,warmth,colour,shape,split"]
    for index in range(count):
        colour, shape = list(COLOURS)[index % 3], ("disc", "bar")[index // 3 % 2]
        noise = Image.fromarray(rng.integers(60, 200, (8, 8, 3), dtype=np.uint8))
        image, (x, y) = noise.resize((48, 48), Image.Resampling.BICUBIC), rng.integers(14, 34, 2)
        if shape == "disc":
            ImageDraw.Draw(image).ellipse((x - 14, y - 14, x + 14, y + 14), COLOURS[colour])
        else:
            ImageDraw.Draw(image).rectangle((0, y - 5, 48, y + 5), COLOURS[colour])
        image.save(directory / "images" / f"{index:03}.png")
        split = ("train", "train", "train", "val", "test")[index // 6 % 5]
        lines.append(f"images/{index:03}.png,{WARMTH[colour]},{colour},{shape},{split}")
    (directory / "labels.csv").write_text("\n".join(lines))
    return directory / "labels.csv"


def get_accuracies(scores):
    return {task: task_scores.accuracy for task, task_scores in scores.items()}


def compute_mean_accuracy(scores):
    return np.mean(list(get_accuracies(scores).values()))


def compute_served_accuracies(model_uri, table_path, split):
    """Return the accuracy of the model's pyfunc on one split of a shapes table, by task."""
    rows = pd.read_csv(table_path).query(f"split == '{split}'")
    predictions = mlflow.pyfunc.load_model(model_uri).predict(
        [table_path.parent / path for path in rows.path]
    )
    return {task: (predictions[task].to_numpy() == rows[task].to_numpy()).mean() for task in SHAPES_TASKS}


def train_until_epoch(epoch, data, **options):
    """Start `train`, interrupt it once it has logged `epoch`, and return the run's ID."""
    from mtl_core.experiment import run_logging

    log_epoch = run_logging.log_epoch

    def log_epoch_and_interrupt(run, state, tags):
        log_epoch(run, state, tags)
        if len(state.history) == epoch:
            raise KeyboardInterrupt(run.id)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt) as interruption:
        patch.setattr(run_logging, "log_epoch", log_epoch_and_interrupt)
        mtl_core.train(data, **options)
    return interruption.value.args[0]


@pytest.fixture(scope="session", autouse=True)
def _isolate_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("MLFLOW_TRACKING_URI", "MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID", "MTL_STORAGE"):
            patch.delenv(name, raising=False)
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")  # for the servers and commands that tests start
        patch.setenv("MTL_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _disable_sqlite_fsync():
    """Skip the fsync of each commit. It protects only against power loss, and locking is unchanged."""

    @sqlalchemy.event.listens_for(sqlalchemy.Engine, "connect")
    def disable_fsync(connection, _):
        if isinstance(connection, sqlite3.Connection):
            # The pragma reads the schema, so it fails on a locked or corrupt file. The product reports those.
            with suppress(sqlite3.DatabaseError):
                connection.execute("PRAGMA synchronous = OFF")


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """The table of a dataset with 54 training, 18 validation and 18 test images."""
    return write_shapes(tmp_path_factory.mktemp("sets") / "shapes", 90)


@pytest.fixture
def writable_shapes(shapes, tmp_path):
    return shutil.copytree(shapes.parent, tmp_path / "shapes") / shapes.name


@pytest.fixture
def readme_images(client, shapes):
    """The files that the README names, in the working directory, with tasks that a tiny model can learn."""
    table_path = shutil.copytree(shapes.parent, Path("photos")) / "labels.csv"
    rows = [line.split(",")[:3] for line in table_path.read_text().splitlines()[1:]]
    table_path.write_text("\n".join(map(",".join, [["path", "classes", "species"], *rows])))
    Path("new-photos").mkdir()
    Image.open(table_path.parent / rows[0][0]).save("new-photos/a.jpg")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The options for a backbone that needs no download."""
    import timm
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    weights_path = tmp_path_factory.mktemp("weights") / "tiny.safetensors"
    save_file(timm.create_model("test_vit", num_classes=0).state_dict(), weights_path)
    return {"backbone": "test_vit", "backbone_file": weights_path, "image_size": 48}


@pytest.fixture(scope="session")
def minimal_options(tiny):
    """The options for a run whose accuracy is irrelevant: one epoch of two steps, on cached features."""
    return tiny | {"depth": "neck", "epochs": 1, "batch_size": 27}


@pytest.fixture(scope="session")
def create_partition(tiny):
    from mtl_core.models.backbones import load_backbone
    from mtl_core.models.partition import BackbonePartition
    from mtl_core.settings.model import ModelSettings
    from mtl_core.training.defaults import resolve_trunk

    def create_partition(**options):
        settings = ModelSettings(**tiny | options)
        backbone = load_backbone(settings, 0)
        return BackbonePartition(backbone, resolve_trunk(settings, backbone, "cpu"))

    return create_partition


@pytest.fixture
def trainer_calls(monkeypatch):
    """A list that gains a `TrainerCall` for each network that the test trains."""
    from mtl_core.training.trainer import Trainer

    iter_epochs, calls = Trainer.iter_epochs, []

    def record_call(trainer, *args):
        calls.extend(TrainerCall(len(trainer.data.train), config.batch_size) for config in trainer.configs)
        return iter_epochs(trainer, *args)

    monkeypatch.setattr(Trainer, "iter_epochs", record_call)
    return calls


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    """An MLflow database to copy, since its migrations take seconds."""
    path = tmp_path_factory.mktemp("template") / "mlflow.db"
    mlflow.MlflowClient(f"sqlite:///{path.as_posix()}").search_registered_models()
    return path


@pytest.fixture(scope="session")
def use_store(empty_database):
    """Create an empty store in a directory, make both current, and return a client."""

    def use_store(directory, patch):
        directory.mkdir(exist_ok=True)
        shutil.copy(empty_database, directory / "mlflow.db")
        mlflow.set_tracking_uri(None)
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{(directory / 'mlflow.db').as_posix()}")
        patch.chdir(directory)
        return mlflow.MlflowClient()

    return use_store


@pytest.fixture
def client(use_store, tmp_path, monkeypatch):
    """A client of an empty store in the test's working directory."""
    return use_store(tmp_path / "store", monkeypatch)


@pytest.fixture(scope="module")
def module_client(use_store, tmp_path_factory):
    """A client of a store that a module's tests share. It is current wherever `client` isn't."""
    with pytest.MonkeyPatch.context() as patch:
        yield use_store(tmp_path_factory.mktemp("store"), patch)


@pytest.fixture(scope="session")
def list_children():
    """Return a run's child runs of one type, sorted by name."""

    def list_children(client, run_id, run_type="trial"):
        experiment_id = client.get_run(run_id).info.experiment_id
        runs = client.search_runs([experiment_id], f"tags.`mlflow.parentRunId` = '{run_id}'")
        runs = [run for run in runs if run.data.tags["mtl.kind"] == run_type]
        return sorted(runs, key=lambda run: run.info.run_name)

    return list_children


@pytest.fixture(scope="session")
def to_cli_options():
    return lambda options: [
        argument for key, value in options.items() for argument in (f"--{key}", str(value))
    ]


@pytest.fixture(scope="session")
def project():
    return Path(__file__).parent.parent


@pytest.fixture(scope="session")
def start_process():
    """Start a command of this environment. Processes that outlive the session are killed."""
    processes = []

    def start_process(*arguments, **options):
        search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        environment = os.environ | {"PATH": search_path} | options.pop("env", {})
        command = [shutil.which(str(arguments[0]), path=search_path), *map(str, arguments[1:])]
        processes.append(subprocess.Popen(command, env=environment, **options))
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.wait()
