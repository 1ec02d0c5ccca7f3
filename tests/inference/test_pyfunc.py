import ast
import base64
import json
import os
import re
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from mlflow.exceptions import MlflowException
from mlflow.pyfunc import scoring_server
from PIL import Image

import mtl_core
from mtl_core.inference.classifier import Classifier
from mtl_core.inference.intensity import IntensityMapping, IntensityRange
from mtl_core.tracking.models import Provenance, log_model
from tests.colour_model import build_ood_detector, swap_red_and_blue

pytest_plugins = ["tests.colour_model"]

COLUMNS = ["colour", "colour_confidence", "shade", "shade_confidence", "unfamiliar", "unfamiliarity"]
CONVERTERS = {
    "path": lambda path: path,
    "bytes": Path.read_bytes,
    "bytearray": lambda path: bytearray(path.read_bytes()),
    "base64": lambda path: base64.b64encode(path.read_bytes()).decode(),
    "base64 bytes": lambda path: base64.b64encode(path.read_bytes()),
    "base64 lines": lambda path: base64.encodebytes(path.read_bytes()).decode(),
    "data URI": lambda path: "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode(),
    "PIL": lambda path: Image.open(path).copy(),
    "array": lambda path: np.asarray(Image.open(path)),
    "lists": lambda path: np.asarray(Image.open(path)).tolist(),
}


@pytest.fixture(scope="module")
def model(shared_model_directory):
    return mlflow.pyfunc.load_model(str(shared_model_directory), suppress_warnings=True)


def get_error_message(model, images, **params):
    with pytest.raises(MlflowException) as raised:
        model.predict(images, params)
    assert raised.value.get_http_status_code() == 400
    return raised.value.message


def test_predict_returns_labels_verbatim_with_calibrated_confidence(model, photos):
    table = model.predict(photos)
    assert list(table) == COLUMNS
    assert table.colour.tolist() == ["red", "grün", "blue"]
    assert table.shade.tolist() == ["007", "NA", "007"]
    assert table.colour_confidence[0] == pytest.approx(np.e / (np.e + 2))  # logits 2, 0, 0 at temperature 2


def test_all_input_forms_give_same_table(model, photos):
    expected = model.predict(photos)
    for name, convert in CONVERTERS.items():
        images = [convert(path) for path in photos]
        column = pd.Series(images, dtype=object)
        tables = (
            pd.DataFrame({"id": 1, "image": column}),
            {"image": images},
            [{"image": image} for image in images],
        )
        tables += pd.DataFrame({"0": column}), pd.DataFrame({0: column}), {"photo": images}
        for model_input in (images, tuple(images), iter(images), column, *tables):
            assert model.predict(model_input).equals(expected), name
        assert model.predict(images[0]).equals(expected[:1]), name
    for name in "array", "base64":
        assert model.predict(np.array([CONVERTERS[name](path) for path in photos])).equals(expected)
    assert model.predict([]).equals(expected[:0])


def test_predict_preserves_input_index(model, photos):
    table = pd.DataFrame({"image": photos}).iloc[[2, 0]]
    assert table.join(model.predict(table)).colour.tolist() == ["blue", "red"]


def test_params_add_top_k_and_probabilities(model, photos):
    row = model.predict(photos, {"top_k": 2, "probabilities": True}).iloc[1]
    assert row.colour_top_k[0] == {"label": "grün", "confidence": row.colour_confidence}
    assert len(row.colour_top_k) == 2
    assert list(row.colour_probabilities) == ["red", "grün", "blue"]
    assert sum(row.colour_probabilities.values()) == pytest.approx(1)
    assert len(model.predict(photos, {"top_k": 99}).shade_top_k[0]) == 2
    assert "-1" in get_error_message(model, photos, top_k=-1)


def test_low_confidence_and_ood_rows_are_marked_for_review(model, photos):
    table = model.predict(photos, {"target_accuracy": 0.95, "embedding": True})
    embeddings = np.array([[1, 0, 0], np.array([2, 5, 2]) / 33**0.5, [0, 0, 1]])
    assert list(table.unfamiliarity) == pytest.approx(build_ood_detector().compute_scores(embeddings))
    assert np.array(list(table.embedding)) == pytest.approx(embeddings, abs=1e-6)
    assert list(table.unfamiliar) == list(table.shade_review) == [False, False, True]
    assert list(table.colour_review) == [False, True, True]
    for target in 1.0, 95.0, -0.1, float("nan"):
        assert f"target_accuracy is {target}" in get_error_message(model, photos, target_accuracy=target)


def test_task_names_take_precedence_over_ood_columns(make_bundle, photos):
    table = Classifier(make_bundle(("unfamiliar", "embedding"))).predict(photos, embedding=True)
    assert list(table)[4:] == ["unfamiliar_", "unfamiliarity", "embedding_"]
    assert table.unfamiliar[0] == "red"


def test_grayscale_lists_are_one_image_or_a_batch(model):
    dark, bright = ([[value] * 8] * 8 for value in (20, 250))
    assert list(model.predict(bright).shade) == ["NA"]
    assert list(model.predict([dark, bright]).shade) == ["007", "NA"]


def test_invalid_input_error_names_the_row(model, photos):
    floats, truncated = np.zeros((8, 8, 3)), photos[0].read_bytes()[:50]
    for invalid in (
        b"junk",
        b"",
        truncated,
        "",
        "\ud800",
        None,
        np.nan,
        7,
        [1],
        floats,
        Path("no.png"),
        Path("\0"),
    ):
        assert "row 2 " in get_error_message(model, [*photos[:2], invalid, photos[2]]), repr(invalid)
    assert "'photo'" in get_error_message(model, pd.DataFrame({"id": 1, "photo": photos}))
    for pixels in [[[0.5] * 3] * 8] * 8, [[[256] * 3] * 8] * 8, [[1, 2], [3]], [[None]], [[10**400]]:
        assert "base64" in get_error_message(model, [pixels])
    assert "2 columns" in get_error_message(model, pd.DataFrame([photos[:2]], columns=["image", "image"]))


def test_string_is_not_a_path_and_leaks_no_file_existence(model, photos):
    for text in str(photos[0]), photos[0].as_uri():
        assert "pathlib.Path" in get_error_message(model, [text])
    present = get_error_message(model, str(photos[0]))
    photos[0].unlink()
    assert get_error_message(model, str(photos[0])) == present


def test_string_is_a_path_only_under_image_root(shared_model_directory, photos, tmp_path):
    model_uri = str(shared_model_directory)
    root, outside = photos[0].parent, tmp_path / "photos-private"
    outside.mkdir()
    secret = photos[2].rename(outside / "secret.png")
    (root / "file.png").symlink_to(secret)
    (root / "directory").symlink_to(outside)
    (root / "loop").symlink_to(root / "loop")
    (root / "inner.png").symlink_to(photos[0])
    (tmp_path / "link").symlink_to(root)
    model = mlflow.pyfunc.load_model(model_uri, model_config={"image_root": str(tmp_path / "link")})

    inside = [
        "a.png",
        "inner.png",
        str(photos[0]),
        str(tmp_path / "link/a.png"),
        CONVERTERS["base64"](photos[0]),
    ]
    assert model.predict(inside).colour.tolist() == ["red"] * 5
    escapes = str(secret), "../photos-private/secret.png", "file.png", "directory/secret.png", secret.as_uri()
    for text in (*escapes, "loop", "a.png\0", ".", "x" * 999):
        assert "image_root" in get_error_message(model, [text]), text
    with pytest.raises(MlflowException, match=r"image_root.*secret\.png"):
        mlflow.pyfunc.load_model(model_uri, model_config={"image_root": str(secret)})


def test_predict_is_thread_safe(model, photos):
    batches = [photos[offset % 3 :] * 3 for offset in range(12)]
    with ThreadPoolExecutor(4) as pool:
        for batch, table in zip(batches, pool.map(model.predict, batches), strict=True):
            assert table.equals(model.predict(batch))


def test_predict_holds_few_images_in_memory(make_bundle):
    live_images, counts = weakref.WeakValueDictionary(), []

    def generate_images():
        for row in range(600):
            live_images[row] = image = np.roll(np.uint8([[[255, 0, 0]]]), row, axis=2)
            counts.append(len(live_images))
            yield image

    table = Classifier(make_bundle(), threads=2).predict(generate_images())
    assert table.colour.tolist() == ["red", "grün", "blue"] * 200
    assert max(counts) < 20


def test_classifier_accepts_non_square_size(make_bundle, photos):
    classifier = Classifier(make_bundle(image_size=(4, 10)))
    assert classifier.metadata.image_size == (4, 10)
    assert classifier.predict(photos).colour.tolist() == ["red", "grün", "blue"]


def test_model_applies_its_intensity_range_and_rejects_other_depths(create_run, make_bundle, model, photos):
    bundle = make_bundle(intensity=IntensityMapping(False, IntensityRange(7900, 8300, 8000, 8300, 40)))
    thermal = mlflow.pyfunc.load_model(log_model(create_run(), bundle, Provenance()))
    cold, warm = (np.tile(np.arange(low, low + 50, dtype=np.uint16), (50, 1)) for low in (7950, 8200))
    Image.fromarray(warm).save(photos[1])
    for name, convert in CONVERTERS.items():
        assert thermal.predict([cold, convert(photos[1])]).shade.tolist() == ["007", "NA"], name
        assert re.search("8 bits.*7900 to 8300", get_error_message(thermal, [convert(photos[0])])), name
        assert re.search(r"8249.*8-bit images\.$", get_error_message(model, [convert(photos[1])])), name


def test_each_model_runs_its_shipped_code(model, model_copy, photos):
    swap_red_and_blue(model_copy)
    patched = mlflow.pyfunc.load_model(str(model_copy), suppress_warnings=True)
    assert [loaded.predict(photos[0]).colour[0] for loaded in (model, patched, model)] == [
        "red",
        "blue",
        "red",
    ]


def test_task_name_takes_precedence_over_confidence_column(create_run, make_bundle, photos):
    uri = log_model(create_run(), make_bundle(("a", "a_confidence")), Provenance())
    table = mlflow.pyfunc.load_model(uri).predict(photos)
    assert list(table) == ["a", "a_confidence_", "a_confidence", "a_confidence_confidence", *COLUMNS[4:]]
    assert table.a_confidence.tolist() == ["007", "NA", "007"]


def test_model_has_pinned_requirements_and_no_pickle_or_local_path(model_copy, tmp_path_factory):
    lines = (model_copy / "requirements.txt").read_text().split()
    names = [re.fullmatch(r"(.+)==[\w.]+", line)[1] for line in lines]
    assert names == ["mlflow-skinny", "numpy", "onnxruntime", "pandas", "pillow"]
    files = [path for path in model_copy.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    assert {path.suffix for path in files} == {"", ".json", ".onnx", ".py", ".txt", ".yaml"}
    for directory in tmp_path_factory.getbasetemp().parent.parent, Path(mtl_core.__file__).parent:
        assert not [path for path in files if os.fsencode(directory) + os.sep.encode() in path.read_bytes()]


def test_copied_model_runs_without_torch_or_mtl_core(model_copy, photos, tmp_path):
    script = """
import json, pathlib, sys
sys.modules.update(dict.fromkeys(["torch", "timm", "mtl_core", "onnx", "cv2", "pillow_heif"]))
import mlflow
model = mlflow.pyfunc.load_model(sys.argv[1])
assert len(model.predict(model.input_example)) == 1
print(json.dumps(model.predict([pathlib.Path(name) for name in sys.argv[2:]]).colour.tolist()))
"""
    command = [sys.executable, "-c", script, model_copy, *photos]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=False)
    assert result.stderr == ""
    assert json.loads(result.stdout) == ["red", "grün", "blue"]


def test_shipped_code_parses_on_python_3_12_and_imports_no_mtl_core(shared_model_directory):
    for file in shared_model_directory.rglob("*.py"):
        tree = ast.parse(file.read_bytes(), file, feature_version=(3, 12))
        modules = [
            node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and not node.level
        ]
        assert not [module for module in modules if module.startswith("mtl_core")], file


@pytest.mark.parametrize("key", ["inputs", "instances"])
def test_predict_accepts_arrays_from_mlflow_request_parser(model, photos, key):
    gray_pixels = [np.asarray(Image.open(path).convert("L")).tolist() for path in photos]
    for images in *([CONVERTERS[name](path) for path in photos] for name in ("base64", "lists")), gray_pixels:
        for body in images, {"image": images}, [{"image": image} for image in images]:
            parsed = scoring_server.infer_and_parse_data({key: body})
            assert model.predict(parsed).equals(model.predict(images))


@pytest.mark.parametrize("form", ["base64", "lists"])
def test_inputs_records_accept_images_of_different_sizes_without_padding(model, photos, tmp_path, form):
    Image.open(photos[0]).resize((7, 5)).save(small_path := tmp_path / "small.png")
    images = [CONVERTERS[form](path) for path in (photos[0], small_path)]
    parsed = scoring_server.infer_and_parse_data({"inputs": [{"image": image} for image in images]})
    assert parsed[1]["image"].nbytes == np.array(images[1]).nbytes
    assert model.predict(parsed).equals(model.predict([photos[0], small_path]))


def test_heavily_padded_string_array_is_rejected(model, photos):
    images = np.zeros(100, "U1000000")  # as for one 750 kB image among 99 small ones
    assert "dataframe_records" in get_error_message(model, images)
