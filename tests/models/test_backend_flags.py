import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import numpy as np
import pytest
import torch
from torch import backends
from torch.nn.modules.module import register_module_forward_hook

from mtl_core.experiment.context import ExperimentContext
from mtl_core.experiment.plan import create_plan
from mtl_core.features import extraction
from mtl_core.models.backend_flags import use_deterministic_cudnn, use_ieee_float32
from mtl_core.settings.commands import TrainSettings
from mtl_core.training.data import TrainingData
from mtl_core.training.reproducibility import use_global_seed
from mtl_core.training.trainer import Trainer

CPU = torch.device("cpu")
OPERATIONS = [
    backends.cudnn.conv,
    backends.cudnn.rnn,
    backends.cuda.matmul,
    backends.mkldnn.conv,
    backends.mkldnn.rnn,
    backends.mkldnn.matmul,
]
CALLER_SETTINGS = {
    "defaults": lambda: None,
    "legacy_cudnn_off": partial(setattr, backends.cudnn, "allow_tf32", False),
    "legacy_matmul_tf32": partial(setattr, backends.cuda.matmul, "allow_tf32", True),
    "legacy_matmul_medium": partial(torch.set_float32_matmul_precision, "medium"),
    "global_tf32": partial(setattr, backends, "fp32_precision", "tf32"),
    "global_ieee": partial(setattr, backends, "fp32_precision", "ieee"),
    "conv_ieee": partial(setattr, backends.cudnn.conv, "fp32_precision", "ieee"),
    "matmul_tf32": partial(setattr, backends.cuda.matmul, "fp32_precision", "tf32"),
    "mkldnn_bf16": partial(setattr, backends.mkldnn.matmul, "fp32_precision", "bf16"),
}


def get_precisions():
    return {operation.fp32_precision for operation in OPERATIONS}


def get_flags():
    cudnn = backends.cudnn
    return backends._get_fp32_precision_state(), cudnn.enabled, cudnn.deterministic, cudnn.benchmark


@contextmanager
def record_precisions():
    """Collect the precisions that are in effect in any module's forward pass."""
    precisions = set()
    with register_module_forward_hook(lambda *_: precisions.update(get_precisions())):
        yield precisions


@pytest.fixture(autouse=True)
def _restore_precision():
    state = backends._get_fp32_precision_state()
    yield
    backends._set_fp32_precision_state(state)


@pytest.mark.parametrize("setting", CALLER_SETTINGS)
def test_overrides_apply_and_restore_caller_settings(setting, monkeypatch):
    CALLER_SETTINGS[setting]()
    monkeypatch.setattr(backends.cudnn, "benchmark", True)
    expected = get_flags()
    with suppress(ZeroDivisionError), use_ieee_float32(), use_global_seed(0, CPU):
        assert get_precisions() == {"ieee"}
        assert (backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32) == (False, False)
        assert (backends.cudnn.deterministic, backends.cudnn.benchmark) == (True, False)
        raise ZeroDivisionError
    assert get_flags() == expected


def test_ieee_float32_restores_legacy_flags_that_disagree_with_new_settings():
    torch.set_float32_matmul_precision("high")
    backends.mkldnn.matmul.fp32_precision = "bf16"
    backends.cudnn.conv.fp32_precision = "ieee"
    with use_ieee_float32():
        pass
    backends.mkldnn.matmul.fp32_precision = backends.cudnn.conv.fp32_precision = "tf32"
    assert (torch.get_float32_matmul_precision(), backends.cudnn.allow_tf32) == ("high", True)


def test_overlapping_overrides_last_until_final_exit():
    backends.fp32_precision = "tf32"
    expected = get_flags()
    both_entered, first_exited = threading.Barrier(2, timeout=30), threading.Event()

    def read_flags_after_first_exit():
        with use_ieee_float32(), use_deterministic_cudnn():
            both_entered.wait()
            assert first_exited.wait(30)
            return get_precisions(), backends.cudnn.deterministic

    with ThreadPoolExecutor(1) as pool, ExitStack() as cleanup:
        cleanup.callback(first_exited.set)
        with use_ieee_float32(), use_deterministic_cudnn():
            future = pool.submit(read_flags_after_first_exit)
            both_entered.wait()
    assert future.result() == ({"ieee"}, True)
    assert get_flags() == expected


@pytest.mark.parametrize("depth", ["token", "partial"])
def test_fp32_training_and_feature_extraction_ignore_caller_precision(shapes, tiny, depth):
    backends.fp32_precision = "tf32"
    backends.mkldnn.matmul.fp32_precision = "bf16"
    expected = get_flags()
    plan, backbone = create_plan(TrainSettings(data=shapes, depth=depth, precision="fp32", **tiny))
    context = ExperimentContext(plan, backbone)
    data: TrainingData = context.create_training_data(plan.config, np.arange(8), np.arange(8, 12))
    trainer = Trainer(data, [plan.config])
    with record_precisions() as precisions:
        list(
            extraction.extract_with_torch(
                data.partition, CPU, data.partition.feature_names, context.features.views[:1]
            )
        )
        next(trainer.iter_epochs())
    context.close()
    assert precisions == {"ieee"}
    assert get_flags() == expected
