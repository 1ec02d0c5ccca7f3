"""A pytest plugin with a tiny model that classifies an image's mean colour.

Tests also import this module before pytest registers it, hence: PYTEST_DONT_REWRITE
"""

import shutil

import mlflow
import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from mtl_core.inference.bundle import write_bundle
from mtl_core.inference.decoder import Decoder
from mtl_core.inference.images import get_height_and_width
from mtl_core.inference.intensity import EIGHT_BIT
from mtl_core.inference.selective_prediction import ACCEPT_ALL_THRESHOLD, RiskCoverageCurve
from mtl_core.inference.task import Task
from mtl_core.models.onnx_graph import add_ood_outputs
from mtl_core.statistics.ood import OodDetector
from mtl_core.tracking.models import Provenance, log_model

PROVENANCE = Provenance(["a" * 64], ["b" * 64])


@pytest.fixture
def create_run(client, tmp_path):
    """A function that creates a finished run in the test's store, and returns its ID."""
    experiment_id = client.create_experiment("colours", (tmp_path / "artifacts").as_uri())

    def create_finished_run():
        run_id = client.create_run(experiment_id).info.run_id
        client.set_terminated(run_id)
        return run_id

    return create_finished_run


@pytest.fixture(scope="session")
def make_bundle(tmp_path_factory):
    """A function that writes a bundle with two tasks, and returns its directory.

    The first task predicts the strongest channel, and reaches 95% accuracy above a confidence of 0.55. The
    second predicts NA for bright images and 007 for dark ones, and always reaches 95%. Pure blue is OOD.
    """

    def write_colour_bundle(
        task_names=("colour", "shade"), colours=("red", "grün", "blue"), image_size=8, intensity=EIGHT_BIT
    ):
        constants = {
            "axes": np.array([1, 2]),
            "weights": np.float32([[1, 0, 0, 0, 1], [0, 1, 0, 0, 1], [0, 0, 1, 0, 1]]) / 100,
            "bias": np.float32([0, 0, 0, 3, 0]),
        }
        input_shape = [1, *get_height_and_width(image_size), 3]
        graph = helper.make_graph(
            [
                helper.make_node("Cast", ["image"], ["floats"], to=TensorProto.FLOAT),
                helper.make_node("ReduceMean", ["floats", "axes"], ["mean"], keepdims=0),
                helper.make_node("Gemm", ["mean", "weights", "bias"], ["logits"]),
            ],
            "colours",
            [helper.make_tensor_value_info("image", TensorProto.UINT8, input_shape)],
            [helper.make_tensor_value_info("logits", TensorProto.FLOAT, [1, 5])],
            [numpy_helper.from_array(value, name) for name, value in constants.items()],
        )
        add_ood_outputs(graph, build_ood_detector(), "mean", "mean")
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
        tasks = Task(task_names[0], colours), Task(task_names[1], ("007", "NA"))
        curves = {
            name: RiskCoverageCurve((threshold,), (0.95,), (0.98,), (200,), 200, 0.02)
            for name, threshold in zip(task_names, (0.55, ACCEPT_ALL_THRESHOLD), strict=True)
        }
        decoder = Decoder(tasks, (), {task_names[0]: {"temperature": 2.0}}, curves)
        directory = tmp_path_factory.mktemp("bundle")
        write_bundle(directory, model.SerializeToString(), decoder, image_size, intensity)
        return directory

    return write_colour_bundle


def build_ood_detector():
    return OodDetector(np.float32([0.6, 0.5, 0.4]), np.float32([[0.3], [0], [0]]), 0.9)


@pytest.fixture
def model_uri(create_run, make_bundle):
    """The default model, logged in the test's store."""
    return log_model(create_run(), make_bundle(), PROVENANCE)


@pytest.fixture(scope="session")
def shared_model_directory(use_store, make_bundle, tmp_path_factory):
    """The default model, logged once and downloaded. Tests must not modify it."""
    directory = tmp_path_factory.mktemp("colour-model")
    with pytest.MonkeyPatch.context() as patch:
        store_client = use_store(directory / "store", patch)
        experiment_id = store_client.create_experiment("colours", (directory / "artifacts").as_uri())
        uri = log_model(store_client.create_run(experiment_id).info.run_id, make_bundle(), PROVENANCE)
        mlflow.artifacts.download_artifacts(uri, dst_path=str(directory / "downloaded"))
    return directory / "downloaded"


@pytest.fixture
def model_copy(shared_model_directory, tmp_path):
    """A copy of the default model that the test may modify."""
    return shutil.copytree(
        shared_model_directory, tmp_path / "moved módel", ignore=shutil.ignore_patterns("__pycache__")
    )


def swap_red_and_blue(model_directory):
    """Patch a model's shipped code, so that its predictions show which copy of the code ran."""
    with (model_directory / "artifacts/inference/images.py").open("a", encoding="utf-8") as source:
        source.write("\n_load = load_pixels\nload_pixels = lambda *args: _load(*args)[..., ::-1].copy()\n")


@pytest.fixture
def photos(tmp_path):
    """The paths of a dark red, a bright green and a dark blue image, in sorted order."""
    (tmp_path / "photos").mkdir()
    colours = {"a.png": (200, 0, 0), "b 写真.png": (100, 250, 100), "c.png": (0, 0, 100)}
    for name, colour in colours.items():
        Image.new("RGB", (20, 12), colour).save(tmp_path / "photos" / name)
    return [tmp_path / "photos" / name for name in colours]
