import hashlib
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from mtl_core.data.image_ref import ImageRef
from mtl_core.errors import StoreError
from mtl_core.features import extraction, segments
from mtl_core.features.store import FeatureStore
from mtl_core.features.view import ImageView
from mtl_core.models.partition import BackbonePartition
from mtl_core.storage import cache
from tests.simulated_device import SimulatedDevice

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
VIEW_COUNT = 12


@pytest.fixture(scope="module")
def partition(create_partition) -> BackbonePartition:
    return create_partition()


@pytest.fixture(scope="module")
def exported_trunk(partition: BackbonePartition):
    return extraction.get_trunk_graph(partition)


@pytest.fixture(autouse=True)
def feature_directory(partition: BackbonePartition, exported_trunk, tmp_path, monkeypatch):
    """The trunk's directory in a new cache, which contains only the exported graph."""
    monkeypatch.setenv("MTL_CACHE_DIR", str(tmp_path / "cache"))
    extraction.get_or_export_graph(partition, "trunk", lambda: exported_trunk)
    return extraction.get_feature_directory(partition, CPU)


@pytest.fixture
def views(shapes, tmp_path) -> list[ImageView]:
    """Views of copied files, which a test may move or overwrite."""
    paths = sorted(shapes.parent.glob("images/*"))[:VIEW_COUNT]
    return [
        ImageView(ImageRef(str(shutil.copy(path, tmp_path)), hashlib.sha256(path.read_bytes()).hexdigest()))
        for path in paths
    ]


@pytest.fixture
def load_features(partition: BackbonePartition):
    def load(views, lease: cache.Lease | None = None, feature_names=("token_4", "patches_4")):
        """Return each view's features as bytes, and the views that were not cached."""
        extracted_views = []

        def extract(names, missing_views):
            extracted_views.extend(missing_views)
            return extraction.extract_to_cache(partition, CPU, names, missing_views)

        store_lease, indices = lease or cache.Lease(), np.arange(len(views))
        store = FeatureStore(partition, views, CPU, store_lease)
        store.ensure_cached(feature_names, indices, extract)
        features = [
            [store.gather(name, indices[[index]]).tobytes() for name in feature_names] for index in indices
        ]
        if not lease:
            store_lease.close()
        return features, extracted_views

    return load


def concatenate_batches(batches):
    return [np.concatenate(arrays) for arrays in zip(*batches, strict=True)]


def extract_with_torch(partition: BackbonePartition, device, views):
    return concatenate_batches(
        extraction.extract_with_torch(partition, device, partition.feature_names, views)
    )


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def truncate_to_third(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 3])


def delete_file(path):
    path.unlink()


def test_moved_image_is_not_extracted_again(load_features, views: list[ImageView], tmp_path):
    expected, _ = load_features(views[:-1])
    moved_views = [
        ImageView(
            replace(view.image, path=str(shutil.move(view.image.name, tmp_path / f"moved-{index}.png")))
        )
        for index, view in enumerate(views)
    ]
    features, extracted_views = load_features(moved_views)
    assert (features[:-1], extracted_views) == (expected, moved_views[-1:])


def test_features_depend_on_view_and_not_on_batch(load_features, views: list[ImageView]):
    features, _ = load_features(views)
    cache.clear()
    assert load_features(views[5:6]) == (features[5:6], views[5:6])
    assert load_features([replace(views[5], flipped=True)])[0] != features[5:6]


def test_feature_is_independent_of_other_extracted_features(
    load_features, partition: BackbonePartition, feature_directory, views
):
    single_feature, _ = load_features(views, feature_names=["patches_2"])
    assert {path.name.partition(".")[0] for path in feature_directory.glob("*.features")} == {"patches_2"}
    cache.clear()
    all_features, _ = load_features(views, feature_names=["patches_2", *partition.feature_names])
    assert [features[:1] for features in all_features] == single_feature
    assert load_features(views, feature_names=["patches_4", "pooled"])[1] == []


def test_torch_extraction_matches_onnx_and_is_independent_of_batch(partition: BackbonePartition, views):
    torch_features = extract_with_torch(partition, CPU, views)
    onnx_batches = extraction.extract_with_onnx(partition, partition.feature_names, views)
    for actual, expected in zip(torch_features, concatenate_batches(onnx_batches), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1 if actual.dtype == np.int8 else 5e-3)
    expected = [feature[7:8] for feature in torch_features]
    np.testing.assert_equal(extract_with_torch(partition, CPU, views[7:8]), expected)


@pytest.mark.parametrize("depth", ["token", "neck"])
def test_cuda_features_are_cached_in_batches_under_float16_key(create_partition, views, depth, monkeypatch):
    monkeypatch.setattr(extraction, "_MAX_GPU_BATCH_SIZE", 5)
    partition, indices = create_partition(depth=depth), np.arange(VIEW_COUNT)
    expected = extract_with_torch(partition, CPU, views)
    with SimulatedDevice("cuda"):
        store = FeatureStore(partition, views, CUDA, cache.Lease())
        store.ensure_cached(partition.feature_names, indices)
    actual = [store.gather(name, indices) for name in partition.feature_names]
    assert not np.array_equal(actual[0], expected[0])
    for feature, reference in zip(actual, expected, strict=True):
        np.testing.assert_allclose(feature, reference, atol=1 if feature.dtype == np.int8 else 0.02)
    assert "-cuda-fp16-" in extraction.get_feature_directory(partition, CUDA).name


@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device")
@pytest.mark.parametrize("depth", ["token", "neck"])
def test_real_cuda_features_match_cpu_and_are_independent_of_batch(create_partition, views, depth):
    partition = create_partition(depth=depth)
    features = extract_with_torch(partition, CUDA, views)
    for actual, expected in zip(features, extract_with_torch(partition, CPU, views), strict=True):
        assert actual.dtype == expected.dtype
        np.testing.assert_allclose(actual, expected, atol=1 if actual.dtype == np.int8 else 0.02)
    expected = [feature[7:8] for feature in features]
    np.testing.assert_equal(extract_with_torch(partition, CUDA, views[7:8]), expected)


def test_only_image_that_overflows_float16_gets_float32_features(partition, views, monkeypatch):
    monkeypatch.setattr(extraction, "_MAX_GPU_BATCH_SIZE", 3)
    views = views[:3]
    float32_features = extract_with_torch(partition, CPU, views)
    with SimulatedDevice("cuda"):
        expected = extract_with_torch(partition, CUDA, views)

        def overflow_second_image(_module, _inputs, output):
            if output.dtype == torch.float16:
                output[1] = torch.inf

        with partition.trunk.vit.blocks[0].mlp.fc1.register_forward_hook(overflow_second_image):
            actual = extract_with_torch(partition, CUDA, views)
    for feature, float32_feature in zip(expected, float32_features, strict=True):
        feature[1] = float32_feature[1]
    np.testing.assert_equal(actual, expected)


@pytest.mark.parametrize("extension", ["features", "index"])
@pytest.mark.parametrize(
    ("corrupt_file", "lost_count"), [(flip_bit, 1), (truncate_to_third, 8), (delete_file, VIEW_COUNT)]
)
def test_only_corrupt_records_are_extracted_again(
    load_features, feature_directory, views, extension, corrupt_file, lost_count
):
    expected, _ = load_features(views)
    (path,) = feature_directory.glob(f"patches_4.*.{extension}")
    corrupt_file(path)
    features, extracted_views = load_features(views)
    assert (features, len(extracted_views)) == (expected, lost_count)


@pytest.mark.parametrize("corrupt_file", [flip_bit, truncate_to_third, delete_file])
def test_corrupt_graph_is_exported_again(
    partition: BackbonePartition, exported_trunk, feature_directory, corrupt_file
):
    (path,) = feature_directory.glob("*.onnx")
    corrupt_file(path)
    assert extraction.get_or_export_graph(partition, "trunk", lambda: exported_trunk) == exported_trunk
    assert extraction.get_or_export_graph(partition, "trunk", pytest.fail) == exported_trunk


def test_modified_file_is_not_cached_under_stale_digest(load_features, views: list[ImageView]):
    shutil.copy(views[1].image.name, views[0].image.name)
    with pytest.raises(StoreError, match=r"000\.png"):
        load_features(views)


def test_eviction_removes_oldest_segments_and_keeps_leased_ones(load_features, views, monkeypatch):
    lease = cache.Lease()
    load_features(views[:4], lease)
    load_features(views[4:8])
    monkeypatch.setenv("MTL_CACHE_LIMIT_GB", "0")
    load_features(views[8:])
    monkeypatch.delenv("MTL_CACHE_LIMIT_GB")
    assert load_features(views)[1] == views[4:8]
    cache.clear()
    assert cache.get_usage().size == cache.get_usage().in_use > 0
    lease.close()
    cache.clear()
    assert cache.get_usage().size == 0


def test_oversized_request_raises_before_eviction(load_features, views):
    load_features(views)
    with pytest.raises(StoreError, match="--depth neck"):
        cache.ensure_cache_space(10**16)
    assert load_features(views)[1] == []


def test_unwritable_cache_error_names_environment_variable(
    load_features, views: list[ImageView], monkeypatch
):
    monkeypatch.setenv("MTL_CACHE_DIR", f"{views[0].image.name}/cache")
    with pytest.raises(StoreError, match="MTL_CACHE_DIR"):
        load_features(views)


def test_many_small_records_are_read_without_memory_map(load_features, partition, views, monkeypatch):
    load_features(views[3:7])
    mapped_features, _ = load_features(views)
    monkeypatch.setattr(segments, "_MAX_MAPPED_SMALL_RECORD_BYTES", 0)
    monkeypatch.delattr(np, "memmap")
    store = FeatureStore(partition, views * 2, CPU, cache.Lease())
    store.ensure_cached(["token_4"], np.arange(2 * VIEW_COUNT))
    indices = np.array([11, 4, 0, 4, 18])
    expected = [mapped_features[index % VIEW_COUNT][0] for index in indices]
    assert [record.tobytes() for record in store.gather("token_4", indices)] == expected


def test_patch_indices_select_from_correct_image_across_segments(
    load_features, partition, views, monkeypatch
):
    monkeypatch.setattr(segments, "_MAX_MAPPED_BYTES", 2000)
    load_features(views[3:7])
    store = FeatureStore(partition, views, CPU, cache.Lease())
    store.ensure_cached(["patches_4"], np.arange(VIEW_COUNT))
    indices = np.array([11, 4, 0, 4, 6])
    patch_indices = np.random.default_rng(0).integers(9, size=(5, 4))
    expected = [
        store.gather("patches_4", indices[[row]])[0, patches] for row, patches in enumerate(patch_indices)
    ]
    np.testing.assert_array_equal(store.gather("patches_4", indices, patch_indices), expected)
