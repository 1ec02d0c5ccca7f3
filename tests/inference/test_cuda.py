"""The choice of the execution provider, with a fake CUDA provider that computes on the CPU."""

from types import SimpleNamespace

import mlflow
import onnxruntime
import pandas as pd
import pytest
from mlflow.exceptions import MlflowException

import mtl_core
from mtl_core.errors import MtlError
from mtl_core.inference.classifier import Classifier
from mtl_core.inference.cuda import DeviceError

pytest_plugins = ["tests.colour_model"]

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


@pytest.fixture
def fake_cuda(monkeypatch):
    state = SimpleNamespace(is_loadable=True, options=None, batch_sizes=[])

    class FakeSession(onnxruntime.InferenceSession):
        def __init__(self, model, options, providers, **kwargs):
            self.is_cuda = providers[0][0] == CUDA and state.is_loadable
            if self.is_cuda:
                state.options = providers[0][1]
            super().__init__(model, options, providers=[CPU], **kwargs)

        def get_providers(self):
            return [CUDA, CPU] if self.is_cuda else [CPU]

        def run(self, output_names, inputs):
            if self.is_cuda:
                state.batch_sizes.append(len(inputs["image"]))
            return super().run(output_names, inputs)

    monkeypatch.setattr(onnxruntime, "InferenceSession", FakeSession)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    return state


def test_pyfunc_runs_true_batches_on_requested_gpu(fake_cuda, shared_model_directory, photos):
    expected, actual = (
        mlflow.pyfunc.load_model(str(shared_model_directory), model_config=config).predict(photos * 25)
        for config in ({}, {"device": "cuda:1"})
    )
    pd.testing.assert_frame_equal(actual, expected, atol=1e-6)
    assert (fake_cuda.options["device_id"], fake_cuda.batch_sizes) == (1, [32, 32, 11])


def test_predict_on_gpu_keeps_unreadable_file_in_its_row(fake_cuda, shared_model_directory, photos):
    photos[1].write_bytes(b"junk")
    table = mtl_core.predict(str(shared_model_directory), photos, device="cuda")
    assert table.colour.fillna("").tolist() == ["red", "", "blue"]
    assert fake_cuda.batch_sizes == [2]


def test_provider_that_does_not_load_is_an_error(fake_cuda, make_bundle):
    fake_cuda.is_loadable = False
    with pytest.raises(DeviceError, match="cuda:0"):
        Classifier(make_bundle(), device="cuda")


@pytest.mark.parametrize(("device", "expected"), [("cuda", "onnxruntime-gpu"), ("mps", "'mps'")])
def test_unavailable_device_is_an_error(shared_model_directory, photos, monkeypatch, device, expected):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CPU])
    with pytest.raises(MlflowException, match=expected):
        mlflow.pyfunc.load_model(str(shared_model_directory), model_config={"device": device})
    with pytest.raises(MtlError, match=expected):
        mtl_core.predict(str(shared_model_directory), photos, device=device)
