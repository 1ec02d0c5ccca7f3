"""The handling of a failed capture, which needs no GPU."""

import weakref

import torch

from mtl_core.training import cuda_graphs, learner_batch
from tests.training.conftest import train_to_end


def test_failed_capture_trains_eagerly_and_leaves_no_reference_cycle(create_trainer, monkeypatch):
    expected, attempts = train_to_end(create_trainer(rank=32, batch_size=27)).history, []

    def fail_capture(function, inputs, generator):
        attempts.append(len(inputs))
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(learner_batch, "supports_capture", lambda device: True)
    monkeypatch.setattr(cuda_graphs, "_warm_up", lambda function, inputs: function(*inputs))
    monkeypatch.setattr(cuda_graphs, "_capture_graph", fail_capture)
    trainer = create_trainer(rank=32, batch_size=27)
    assert (train_to_end(trainer).history, len(attempts)) == (expected, 1)
    reference = weakref.ref(trainer.folds[0])
    del trainer
    assert reference() is None
