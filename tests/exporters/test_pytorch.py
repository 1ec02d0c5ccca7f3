"""`load_network` at each depth. `tests/publishing/test_results.py` covers an ensemble of token tails."""

import json
from pathlib import Path

import mlflow
import onnx
import pandas as pd
import pytest

import mtl_core

RESNET = {"backbone": "test_resnet", "backbone_file": None, "pretrained": False}
OPTIONS_BY_CASE = {
    "neck in folds": {"depth": "neck", "folds": 2, "normalise": False},
    "partial": {"depth": "partial", "lr": 1e-3, "image_size": "32x48", "register": False},
    "full": RESNET | {"lr": 3e-3},
}
WEIGHT_KEY = "heads.0.branches.0.weight"


def assert_network_matches_pyfunc(result, shapes):
    paths, network = sorted(shapes.parent.glob("images/*"))[:12], result.network()
    predictions = network.answers(network(network.pixels(paths)))
    served = mlflow.pyfunc.load_model(result.model_uri).predict(paths)
    pd.testing.assert_frame_equal(predictions, served[predictions.columns], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("case", OPTIONS_BY_CASE)
def test_network_predictions_match_pyfunc(client, shapes, tiny, case):
    result = mtl_core.train(shapes, epochs=2, **tiny | OPTIONS_BY_CASE[case])
    if case == "full":  # Another machine may draw other initial weights, so none of them may be needed.
        (file,) = Path().rglob("network.json")
        description = json.loads(file.read_text())
        file.write_text(json.dumps(description | {"settings": description["settings"] | {"seed": 1}}))
    assert_network_matches_pyfunc(result, shapes)


@pytest.mark.slow
def test_network_has_searched_image_size(client, shapes, tiny):
    result = mtl_core.tune(shapes, trials=1, epochs=2, depth="neck", search={"image_size": [32]}, **tiny)
    assert result.network().image_size == (32, 32)
    assert_network_matches_pyfunc(result, shapes)


@pytest.fixture(scope="module")
def model_uri(use_store, tmp_path_factory, shapes, tiny):
    with pytest.MonkeyPatch.context() as patch:
        use_store(tmp_path_factory.mktemp("store"), patch)
        yield mtl_core.train(shapes, epochs=1, depth="neck", gallery=False, **tiny).model_uri


@pytest.mark.parametrize(
    ("new_key", "pattern"),
    [
        (None, f"{WEIGHT_KEY} is missing"),
        ("heads.0.linear.weight", "heads.0.linear.weight.*unexpected"),
        ("classifiers.0.weight", f"{WEIGHT_KEY} is missing"),
    ],
)
def test_graph_with_missing_or_renamed_weight_is_rejected(model_uri, tiny, tmp_path, new_key, pattern):
    directory = mlflow.artifacts.download_artifacts(model_uri, dst_path=str(tmp_path))
    (graph_file,) = Path(directory).rglob("model.onnx")
    model = onnx.load(graph_file)
    (weight,) = (tensor for tensor in model.graph.initializer if tensor.name == f"tail0/{WEIGHT_KEY}")
    # The graph stays valid in every case, so only the check of the keys can reject it.
    new_name = f"tail0/{new_key}" if new_key else "folded_constant"
    for node in model.graph.node:
        node.input[:] = [new_name if name == weight.name else name for name in node.input]
    weight.name = new_name
    onnx.save(model, graph_file)
    with pytest.raises(mtl_core.MtlError, match=pattern):
        mtl_core.load_network(directory, backbone_file=tiny["backbone_file"])
