import numpy as np
import torch

from mtl_core.training.attention_probe import AttentionProbe


def predict_held_out(patches, targets, groups):
    probe = AttentionProbe(
        torch.tensor(patches, dtype=torch.float32).__getitem__, targets.__getitem__, groups
    )
    return probe.predict_held_out(np.arange(len(groups)))


def test_probe_finds_class_in_one_salient_patch():
    rng, classes = np.random.default_rng(0), np.arange(200) % 2
    patches = rng.normal(size=(200, 40, 8))
    patches[np.arange(200), rng.integers(40, size=200), :2] = np.column_stack(
        [np.full(200, 8), 4 * classes - 2]
    )
    assert ((patches[:, :, 1].mean(axis=1) > 0) == classes).mean() < 0.75
    assert (
        predict_held_out(patches, np.eye(2)[classes], np.arange(200)).argmax(axis=1) == classes
    ).mean() > 0.9


def test_probe_does_not_memorize_held_out_group():
    rng, groups = np.random.default_rng(0), np.arange(120) // 4
    classes = rng.integers(2, size=30)[groups]
    scores = predict_held_out(rng.normal(size=(30, 2, 64))[groups], np.eye(2)[classes], groups)
    assert (scores.argmax(axis=1) == classes).mean() < 0.75
