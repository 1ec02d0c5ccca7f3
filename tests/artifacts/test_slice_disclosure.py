"""A remote store receives no subject or item ID as the name of a slice."""

from dataclasses import replace

import pytest

from mtl_core.artifacts.disclosure import validate_slice_disclosure
from mtl_core.data.items import ItemTable
from mtl_core.errors import MtlError
from mtl_core.inference.item_schema import ItemSchema
from mtl_core.settings.output import OutputSettings
from tests.data.splits.samples import make_balanced_samples, split_samples


@pytest.fixture
def dataset():
    return replace(
        split_samples(make_balanced_samples(20)),
        grouped_by=("patient", "level1/level2"),
        items=ItemTable(ItemSchema(item_source="lesion")),
    )


@pytest.fixture
def remote_store(monkeypatch):
    monkeypatch.setattr("mtl_core.tracking.store.is_local", lambda: False)


@pytest.mark.parametrize("slice_by", ["Patient", "site/patient", "level2", "lesion", "video", "name:^(.+)_"])
def test_id_slice_requires_gallery_on_remote_store(remote_store, dataset, slice_by):
    with pytest.raises(MtlError, match="--gallery"):
        validate_slice_disclosure(slice_by, OutputSettings(), dataset, ["video"])
    validate_slice_disclosure(slice_by, OutputSettings(gallery=True), dataset, ["video"])


@pytest.mark.parametrize("slice_by", [None, "site", "level1"])
def test_other_slice_is_accepted_on_remote_store(remote_store, dataset, slice_by):
    validate_slice_disclosure(slice_by, OutputSettings(), dataset)
