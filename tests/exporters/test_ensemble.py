from dataclasses import replace

import pytest

import mtl_core
from mtl_core.exporters import ensemble
from mtl_core.features import extraction
from mtl_core.inference.session import OnnxSession
from mtl_core.models.onnx_graph import build_ensemble_graph
from tests.simulated_device import SimulatedDevice


def test_scores_match_served_model_if_cached_features_differ(client, shapes, tiny, tmp_path, monkeypatch):
    extract_with_onnx = extraction.extract_with_onnx

    def extract_scaled_features(*arguments):
        """Simulate a cache that a processor with other rounding wrote."""
        return ([features[0] * 1.2, *features[1:]] for features in extract_with_onnx(*arguments))

    monkeypatch.setenv("MTL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(extraction, "extract_with_onnx", extract_scaled_features)
    result = mtl_core.train(shapes, epochs=1, trunk_precision="int8", gallery=False, **tiny)
    served = mtl_core.evaluate(result.model_uri, shapes, gallery=False)
    assert served.scores["shape"].log_loss == pytest.approx(result.test["shape"].log_loss, abs=1e-6)


@pytest.mark.slow
def test_gpu_scores_come_from_cached_features_and_match_served_model(client, shapes, tiny, monkeypatch):
    mapped_input_names, real_map = [], OnnxSession.map

    def record_map(session, *arguments):
        mapped_input_names.extend(session.input_names)
        return real_map(session, *arguments)

    monkeypatch.setattr(OnnxSession, "map", record_map)
    with SimulatedDevice("cuda"):
        result = mtl_core.train(shapes, epochs=1, gallery=False, **tiny)
    assert mapped_input_names and "image" not in mapped_input_names
    served = mtl_core.evaluate(result.model_uri, shapes, gallery=False)
    assert served.scores["shape"].log_loss == pytest.approx(result.test["shape"].log_loss, abs=5e-3)


def test_graph_with_different_logits_is_not_registered(client, shapes, tiny, monkeypatch):
    def build_graph_with_wrong_bias(tails, *arguments):
        key = "heads.0.branches.0.bias"
        tails = [replace(tail, weights=tail.weights | {key: tail.weights[key] + 0.1}) for tail in tails]
        return build_ensemble_graph(tails, *arguments)

    monkeypatch.setattr(ensemble, "build_ensemble_graph", build_graph_with_wrong_bias)
    with pytest.raises(mtl_core.MtlError, match=r"test_vit.*ONNX"):
        mtl_core.train(shapes, epochs=1, depth="neck", **tiny)
    assert not client.search_model_versions()
