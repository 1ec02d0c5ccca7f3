import importlib
import logging
import os

import pytest

from mtl_core.tracking.verbosity import import_mlflow, silence_mlflow


def test_telemetry_is_disabled_only_during_import(monkeypatch):
    values_during_import = []
    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")
    original_environment = dict(os.environ)
    with monkeypatch.context() as patch:
        patch.setattr(
            importlib,
            "import_module",
            lambda _: values_during_import.append(os.environ["MLFLOW_DISABLE_TELEMETRY"]),
        )
        import_mlflow()
    assert values_during_import == ["true"]
    assert os.environ == original_environment


@pytest.mark.slow
def test_first_import_preserves_environment_and_log_level(start_process):
    script = """
import logging, os
original_names = set(os.environ)
import mtl_core.tracking.models
assert {name for name in os.environ if "MLFLOW" in name} <= original_names, os.environ
assert logging.getLogger("mlflow").level == logging.INFO
"""
    assert start_process("python", "-c", script).communicate() == ("", "")


def test_overlapping_blocks_restore_environment_and_log_level(monkeypatch):
    monkeypatch.setenv("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "true")
    logger = logging.getLogger("mlflow")
    original_state = dict(os.environ), logger.level
    first_block, second_block = silence_mlflow(), silence_mlflow()
    first_block.__enter__()
    with second_block:
        first_block.__exit__(None, None, None)
        assert not logger.isEnabledFor(logging.WARNING)
        assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"
        assert os.environ["MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR"] == "true"
    assert (dict(os.environ), logger.level) == original_state
