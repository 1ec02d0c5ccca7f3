from contextlib import closing

import pytest

from mtl_core.data.duplicates import inspection
from mtl_core.data.loading import load_inventory
from mtl_core.experiment import features
from mtl_core.experiment.context import ExperimentContext
from mtl_core.experiment.plan import create_plan
from mtl_core.experiment.prefetch import cache_image_checks
from mtl_core.features import extraction
from mtl_core.runtime.background_call import BackgroundCall
from mtl_core.settings.commands import TrainSettings
from tests.child_processes import wait_for_new_children

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _use_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MTL_CACHE_DIR", str(tmp_path / "cache"))


def test_images_checked_in_background_are_not_decoded_again(shapes, monkeypatch):
    settings = TrainSettings(data=shapes)
    with wait_for_new_children():
        call = BackgroundCall(cache_image_checks, settings)
    call.close()
    monkeypatch.setattr(inspection, "compute_fingerprint", pytest.fail)
    assert not load_inventory(settings).errors


def test_trunk_exported_in_background_is_not_exported_again(client, shapes, tiny, monkeypatch):
    monkeypatch.setattr(features, "_MIN_BACKGROUND_EXPORT_CPUS", 1)
    monkeypatch.setattr(extraction, "export_trunk", pytest.fail)
    plan, backbone = create_plan(TrainSettings(data=shapes, **tiny))
    with closing(ExperimentContext(plan, backbone)) as context:
        with wait_for_new_children():
            assert context.features.try_background_export(plan.settings, plan.config.trunk)
        assert context.features.get_trunk_graph(plan.config.trunk)
