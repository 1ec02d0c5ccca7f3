"""Training and the commands on a simulated GPU."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch
from timm.models.vision_transformer import Block

import mtl_core
from mtl_core import MtlError
from mtl_core.experiment.context import ExperimentContext
from mtl_core.experiment.plan import create_plan
from mtl_core.models.depths import DEPTHS
from mtl_core.settings.commands import TrainSettings
from mtl_core.training.trainer import Trainer
from tests.conftest import train_until_epoch
from tests.simulated_device import SimulatedDevice

DEPTH_OPTIONS = {
    "token": {"augmentation": "flip", "rank": 8},
    "neck": {"optimizer": "sgd", "weighting": "pcgrad"},
    "partial": {"weighting": "uncertainty"},
    "full": {"backbone": "test_resnet", "backbone_file": None, "pretrained": False},
}
DEVICES_AND_DEPTHS = [*(("cuda", depth) for depth in DEPTHS), ("mps", "partial")]


def test_simulated_device_rejects_cross_device_operations():
    with SimulatedDevice("cuda"), ThreadPoolExecutor(1) as pool:
        on_gpu, on_cpu, layer = torch.ones(2, device="cuda"), torch.ones(2), torch.nn.Linear(2, 2).to("cuda")
        layer(on_gpu * on_cpu[0])[torch.tensor([1])].sum().backward()
        invalid_operations = [
            lambda: on_gpu[:1] + on_cpu,
            lambda: layer(on_cpu),
            lambda: layer.bias.grad + on_cpu,
            lambda: torch.cat([on_gpu.half().float(), on_cpu]),
            lambda: on_cpu[on_gpu.long()],
            lambda: on_gpu.numpy(),
            lambda: torch.rand(2, device="cuda", generator=torch.Generator()),
            lambda: pool.submit(torch.add, on_gpu, on_cpu).result(),
        ]
        for operation in invalid_operations:
            with pytest.raises((RuntimeError, TypeError), match="device"):
                operation()
        assert (on_gpu.cpu() + on_cpu).numpy().tolist() == [2, 2]


@pytest.mark.parametrize(("device_type", "depth"), DEVICES_AND_DEPTHS)
def test_trainer_trains_and_resumes_on_device(shapes, tiny, device_type, depth):
    with SimulatedDevice(device_type) as device:
        plan, backbone = create_plan(TrainSettings(data=shapes, depth=depth, **tiny | DEPTH_OPTIONS[depth]))
        with closing(ExperimentContext(plan, backbone)) as context:
            data = context.create_training_data(plan.config, np.arange(6), np.arange(6, 12))
            original, resumed = Trainer(data, [plan.config]), Trainer(data, [plan.config])
            next(original.iter_epochs())
            resumed.restore(0, original.create_snapshot(0))
            device.called_functions.clear()
            history = next(resumed.iter_epochs())[0].history
            assert "baddbmm" in device.called_functions
            assert resumed.folds[0].device.type == device_type
            assert np.isfinite([history[1]["train_loss"], history[1]["val_loss"]]).all()


@pytest.mark.parametrize(
    ("device_type", "depth"),
    [
        pytest.param(*case, marks=() if case == ("cuda", "token") else pytest.mark.slow)
        for case in DEVICES_AND_DEPTHS
    ],
)
def test_train_resumes_and_exports_on_device(client, shapes, tiny, capsys, device_type, depth):
    options = tiny | DEPTH_OPTIONS[depth] | {"depth": depth, "batch_size": 27, "refit": False}
    with SimulatedDevice(device_type) as device:
        run_id = train_until_epoch(1, shapes, epochs=2, **options)
        device.called_functions.clear()
        result = mtl_core.train(resume=run_id)
    assert {"linear", "backward"} & device.called_functions
    assert f"at depth {depth}, on {device_type}" in capsys.readouterr().err
    metrics = client.get_run(result.run_id).data.metrics
    for task, scores in result.val.items():  # The exported model must be the one that the device trained.
        assert scores.accuracy == pytest.approx(metrics[f"best_val_accuracy/{task}"], abs=0.06)


@pytest.mark.slow
def test_tune_cross_validates_every_task_type_on_device(client, list_children, writable_shapes, tiny):
    table = pd.read_csv(writable_shapes)
    table = table.assign(tags=table.warmth + "|" + table["shape"], size=table.index % 3 * 1.5)
    table.to_csv(writable_shapes, index=False)
    options = tiny | {"tasks": "colour,tags:set,size:number", "epochs": 1, "batch_size": 36, "balance": True}
    with SimulatedDevice("cuda") as device:
        result = mtl_core.tune(writable_shapes, trials=2, folds=2, prune=False, **options)
        assert result.trials["complete"] == 2
        assert "linear" in device.called_functions
        device.called_functions.clear()
        mtl_core.register(list_children(client, result.run_id)[1].info.run_id, device="cpu")
        assert not device.called_functions


def test_check_uses_requested_device(shapes, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with SimulatedDevice("cuda") as device:
        cpu_result = mtl_core.check(shapes, device="cpu", **tiny)
        assert not device.called_functions
        assert mtl_core.check(shapes, **tiny).images == cpu_result.images
        assert "layer_norm" in device.called_functions


@pytest.mark.slow
@pytest.mark.parametrize("command", [mtl_core.tune, mtl_core.train])
def test_unexportable_backbone_raises_before_training(client, shapes, tiny, monkeypatch, tmp_path, command):
    real_forward = Block.forward
    monkeypatch.setenv("MTL_CACHE_DIR", str(tmp_path / "cache"))
    # Data-dependent control flow can't be exported.
    monkeypatch.setattr(Block, "forward", lambda self, x: real_forward(self, x) if x.isfinite().all() else x)
    with SimulatedDevice("cuda") as device, pytest.raises(MtlError, match=r"ONNX.*--backbone"):
        command(shapes, depth="neck", **tiny)
    assert "baddbmm" not in device.called_functions


def test_device_out_of_memory_fails_run_and_suggests_cpu(client, shapes, tiny):
    with SimulatedDevice("mps", max_tensor_bytes=100_000), pytest.raises(MtlError, match="--device cpu"):
        mtl_core.train(shapes, depth="partial", **tiny)
    assert set(mlflow.search_runs(search_all_experiments=True).status) == {"FAILED"}
