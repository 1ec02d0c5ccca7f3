"""`mtl explain` and `mtl export`, which share trained models. A colored square determines every target."""

import json
import re
import shutil
import subprocess
import sys
import threading
from dataclasses import dataclass
from functools import cache, partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import compress
from pathlib import Path
from statistics import mode

import mlflow
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from click.testing import CliRunner
from PIL import Image
from scipy.special import expit, softmax

import mtl_core
from mtl_core import MtlError
from mtl_core.attribution.saliency import Misprediction, apply_occlusion, compute_salient_mask
from mtl_core.cli.main import cli
from mtl_core.publishing import publish
from mtl_core.reports.schema import Report
from mtl_core.tracking.models import load_model

RED = "<i>red</i>"
COLORS = {RED: (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}
TASKS = "warmth,color,tags:set,cents:number"
HEIGHT, WIDTH, SQUARE_SIZE = 48, 64, 16
CHROMIUM_ARGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
MODEL_OPTIONS = {
    "token": {"trunk_precision": "int8", "lr": 2e-3},
    "neck": {"depth": "neck", "lr": 3e-3},
    "partial": {"depth": "partial", "lr": 1e-3},
    "float_token": {"trunk_precision": "fp32", "patch_precision": "fp16", "lr": 2e-3},
    "ensemble": {"trials": 3, "prune": False, "lr": 2e-3, "trunk_precision": "int8"},
}
MODEL_NAMES = [
    "token",
    *(pytest.param(name, marks=pytest.mark.slow) for name in ("neck", "partial", "ensemble")),
]
SALIENCY_OVERLAY_HTML = 'alt="Heat map of '


@dataclass(frozen=True)
class TrainedModel:
    uri: str
    run_id: str
    pyfunc_model: mlflow.pyfunc.PyFuncModel
    report: Report


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """90 training, 15 validation and 15 test images. The last two have the wrong color for their targets."""
    directory, rng, records = tmp_path_factory.mktemp("squares"), np.random.default_rng(0), []
    for index in range(120):
        color = list(COLORS)[index % 3]
        noise = Image.fromarray(rng.integers(108, 148, (6, 8, 3), dtype=np.uint8))
        pixels = np.array(noise.resize((WIDTH, HEIGHT)))
        top, left = rng.integers([HEIGHT - SQUARE_SIZE, WIDTH - SQUARE_SIZE])
        pixels[top : top + SQUARE_SIZE, left : left + SQUARE_SIZE] = COLORS[RED if index >= 118 else color]
        Image.fromarray(pixels).save(path := directory / f"{index:03}.png")
        tags, cents = {RED: ("hot", 200), "green": ("leaf|cool", 500), "blue": ("cool", 900)}[color]
        split = "train" if index < 90 else "val" if index < 105 else "test"
        warmth = "warm" if color == RED else "cool"
        records.append((path, split, warmth, color, tags, cents + index % 7, top, left))
    return pd.DataFrame(records, columns=["path", "split", "warmth", "color", "tags", "cents", "top", "left"])


@pytest.fixture(scope="module")
def held_out_rows(rows):
    return rows[105:117]


@pytest.fixture(scope="module")
def table_path(rows):
    path = rows.path[0].with_name("labels.csv")
    rows.drop(columns=["top", "left"]).to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def train_model(use_store, tmp_path_factory, table_path, tiny):
    """A function that trains each model of `MODEL_OPTIONS` once, in a tracking store for this module."""

    @cache
    def train(name) -> TrainedModel:
        reports, log_report = [], publish.log_report

        def record_report(run, report, slices):
            reports.append(report)
            log_report(run, report, slices)

        options = (
            tiny | {"tasks": TASKS, "name": name, "image_size": f"{HEIGHT}x{WIDTH}"} | MODEL_OPTIONS[name]
        )
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(publish, "log_report", record_report)
            result = (mtl_core.tune if "trials" in options else mtl_core.train)(table_path, **options)
        pyfunc_model = mlflow.pyfunc.load_model(result.model_uri)
        return TrainedModel(result.model_uri, result.run_id, pyfunc_model, reports[0])

    with pytest.MonkeyPatch.context() as store_patch:
        use_store(tmp_path_factory.mktemp("store"), store_patch)
        yield train


@pytest.fixture(params=MODEL_NAMES)
def model_name(request):
    return request.param


@pytest.fixture
def any_model(train_model, model_name) -> TrainedModel:
    return train_model(model_name)


@pytest.fixture(scope="module")
def token_model(train_model) -> TrainedModel:
    return train_model("token")


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "page.html"


def measure_prediction_changes(model: TrainedModel, task_name, pixels, masks):
    """Return, for each mask, the drop in the original prediction's probability or the change in its value."""
    images = [pixels, *(apply_occlusion(pixels, mask) for mask in masks)]
    predictions = model.pyfunc_model.predict(images, params={"probabilities": True})
    if task_name == "cents":
        return (predictions.cents - predictions.cents[0]).abs().to_numpy()[1:]
    probabilities = pd.DataFrame(list(predictions[f"{task_name}_probabilities"]))
    confidences = probabilities[np.atleast_1d(predictions[task_name][0])].mean(axis=1).to_numpy()
    return confidences[0] - confidences[1:]


def assert_saliency_is_faithful(model: TrainedModel, rows, saliency_maps_by_task):
    """Assert that the most salient 20% covers the square, and matters more than the same mask shifted."""
    rng = np.random.default_rng(0)
    for task_name, saliency_maps in saliency_maps_by_task.items():
        changes, square_coverages = [], []
        for row, saliency in zip(rows.itertuples(), saliency_maps, strict=True):
            mask = compute_salient_mask(np.array(saliency), HEIGHT, WIDTH)
            assert mask.mean() == pytest.approx(0.2, abs=0.01)
            square_coverages.append(mask[row.top :, row.left :][:SQUARE_SIZE, :SQUARE_SIZE].mean())
            shifted_masks = [np.roll(mask, rng.integers(mask.shape), (0, 1)) for _ in range(4)]
            pixels = np.array(Image.open(row.path))
            changes.append(measure_prediction_changes(model, task_name, pixels, [mask, *shifted_masks]))
        salient_change, *shifted_changes = np.mean(changes, axis=0)
        assert salient_change > 2 * max(np.mean(shifted_changes), 0), task_name
        assert np.mean(square_coverages) > 0.4, task_name  # twice the chance level


def test_explain_matches_pyfunc_and_has_faithful_saliency(
    any_model: TrainedModel, held_out_rows, output_path
):
    explanations = mtl_core.explain(any_model.uri, held_out_rows.path, out=output_path, neighbours=0).images
    expected = any_model.pyfunc_model.predict(list(held_out_rows.path))
    assert [explanation.tasks["color"].answer for explanation in explanations] == list(expected.color)
    task_names = list(explanations[0].tasks)
    assert task_names == ["warmth", "color", "tags", "cents"]
    saliency_maps = {
        name: [explanation.tasks[name].heat for explanation in explanations] for name in task_names
    }
    assert_saliency_is_faithful(any_model, held_out_rows, saliency_maps)


def test_training_report_has_faithful_saliency(any_model: TrainedModel, held_out_rows):
    report = any_model.report
    test_outputs = zip(report.dataset.get_split_rows("test"), report.logits["test"], strict=True)
    outputs_by_path = {Path(report.dataset.images[row].path): (row, logits) for row, logits in test_outputs}
    saliency_maps = {
        task.name: [
            report.saliency_source([Misprediction(row, task_index, logits)])[0]
            for row, logits in map(outputs_by_path.get, held_out_rows.path)
        ]
        for task_index, task in enumerate(report.decoder.tasks)
    }
    assert_saliency_is_faithful(any_model, held_out_rows, saliency_maps)
    assert SALIENCY_OVERLAY_HTML in mlflow.artifacts.load_text(f"runs:/{any_model.run_id}/report.html")


@pytest.mark.parametrize("gallery", [True, False])
def test_evaluation_report_has_saliency_only_with_gallery(token_model: TrainedModel, table_path, gallery):
    run_id = mtl_core.evaluate(token_model.uri, table_path, gallery=gallery).run_id
    assert (SALIENCY_OVERLAY_HTML in mlflow.artifacts.load_text(f"runs:/{run_id}/report.html")) == gallery


def test_neighbors_are_training_images_with_warm_or_cold_cache(
    any_model: TrainedModel, model_name, rows, output_path, tmp_path, monkeypatch, capfd
):
    def find_neighbors():
        """Return the neighbors of a training and of a test image, and whether features were extracted."""
        result = mtl_core.explain(any_model.uri, rows.path[[7, 110]], out=output_path, neighbours=50)
        result.page.unlink()
        assert not result.notes
        return [image.neighbours for image in result.images], "Reading the training" in capfd.readouterr().err

    neighbors, has_extracted = find_neighbors()
    assert has_extracted == (model_name == "partial")
    (nearest, *_), test_image_neighbors = neighbors
    assert (nearest.path, nearest.labels["color"], nearest.similarity) == (str(rows.path[7]), "green", 1)
    assert not {neighbor.path for neighbor in test_image_neighbors} & set(map(str, rows.path[105:]))

    monkeypatch.setenv("MTL_CACHE_DIR", str(tmp_path / "empty"))
    assert find_neighbors() == (neighbors, True)
    assert find_neighbors() == (neighbors, False)


def test_neighbors_are_ranked_by_embedding_cosine(token_model: TrainedModel, rows, output_path):
    (explanation,) = mtl_core.explain(token_model.uri, rows.path[110], out=output_path).images
    paths = [rows.path[110], *(Path(neighbor.path) for neighbor in explanation.neighbours)]
    query, *embeddings = token_model.pyfunc_model.predict(paths, params={"embedding": True}).embedding
    expected = sorted(np.array(embeddings) @ query, reverse=True)
    assert [neighbor.similarity for neighbor in explanation.neighbours] == pytest.approx(expected, abs=1e-3)


def test_explain_flags_out_of_distribution_image(token_model: TrainedModel, rows, output_path, tmp_path):
    paths = [rows.path[0], tmp_path / "magenta.png"]
    Image.new("RGB", (WIDTH, HEIGHT), "magenta").save(paths[1])
    result = mtl_core.explain(token_model.uri, paths, out=output_path, neighbours=0)
    expected = token_model.pyfunc_model.predict(paths)
    assert [image.unfamiliar for image in result.images] == list(expected.unfamiliar) == [False, True]
    assert [image.unfamiliarity for image in result.images] == pytest.approx(list(expected.unfamiliarity))
    assert result.page.read_text(encoding="utf-8").count("This image is unfamiliar") == 1


def test_neighbors_exclude_deleted_and_modified_files(token_model: TrainedModel, rows, output_path, tmp_path):
    moved_paths = [shutil.move(rows.path[row], tmp_path) for row in (3, 4)]
    shutil.copy(rows.path[110], rows.path[4])
    try:
        result = mtl_core.explain(token_model.uri, moved_paths, out=output_path)
    finally:
        for path in moved_paths:
            shutil.copy(path, rows.path[0].parent)
    neighbor_paths = [neighbor.path for image in result.images for neighbor in image.neighbours]
    assert len(neighbor_paths) == 8
    assert not set(neighbor_paths) & set(map(str, rows.path[3:5]))
    (note,) = result.notes
    assert re.findall(r"\d+", note) == ["104", "105"]  # The refit trained on the validation rows too.


def test_explain_model_directory_without_store_lists_unreadable_file(
    token_model: TrainedModel, rows, tmp_path, monkeypatch
):
    model_directory = mlflow.artifacts.download_artifacts(token_model.uri, dst_path=str(tmp_path / "model"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path.as_posix()}/none.db")

    result = CliRunner().invoke(cli, ["explain", model_directory, str(rows.path[0]), "missing.png", "--json"])

    output = json.loads(result.stdout)
    assert (result.exit_code, [image["error"] for image in output["images"]]) == (1, ["", "no such file"])
    assert output["notes"][0].startswith("No training images are shown")
    html = Path(output["page"]).read_text(encoding="utf-8")
    assert "&lt;i&gt;red" in html
    assert RED not in html
    assert str(tmp_path) not in html
    assert {path.name for path in tmp_path.iterdir()} == {"model", "explanation.html"}


def test_invalid_arguments_raise_and_leave_user_files_intact(
    token_model: TrainedModel, rows, output_path, tmp_path
):
    uri, user_file = token_model.uri, tmp_path / "README.md"
    user_file.write_text("user file")
    for call, expected in [
        (lambda: mtl_core.explain(uri, rows.path[0], out=user_file), r"README\.md"),
        (lambda: mtl_core.explain(uri, user_file, out=output_path), r"page\.html.*README\.md"),
        (lambda: mtl_core.explain(uri, tmp_path), "`images`"),
        (lambda: mtl_core.export(uri, out=tmp_path), r"README\.md"),
        (lambda: mtl_core.export(uri, out=user_file), r"README\.md"),
        (lambda: mtl_core.export(uri), "--out"),
        (lambda: mtl_core.export("models:/nothing/1", out=tmp_path / "new"), "models:/nothing/1"),
    ]:
        with pytest.raises(MtlError, match=expected):
            call()
    assert (list(tmp_path.iterdir()), user_file.read_text()) == ([user_file], "user file")


def test_export_readme_example_matches_pyfunc_with_only_onnx_runtime(
    any_model: TrainedModel, held_out_rows, start_process, tmp_path
):
    assert load_model(any_model.uri).decoder.hierarchy_edges
    assert CliRunner().invoke(cli, ["export", any_model.uri, "--out", str(tmp_path)]).exit_code == 0
    (example,) = re.findall(r"```python\n(.*?)```", (tmp_path / "README.md").read_text("utf-8"), re.DOTALL)
    blocker = "import sys; sys.modules.update(dict.fromkeys('mtl_core mlflow torch onnx pandas'.split()))\n"
    (tmp_path / "predict.py").write_text(blocker + example, "utf-8")

    stdout, stderr = start_process(sys.executable, tmp_path / "predict.py", *held_out_rows.path).communicate()

    predictions = [json.loads(line)["answers"] for line in stdout.splitlines()]
    assert len(predictions) == len(held_out_rows), stderr
    expected_rows = any_model.pyfunc_model.predict(list(held_out_rows.path)).to_dict("records")
    for prediction, expected in zip(predictions, expected_rows, strict=True):
        assert prediction == {
            "warmth": [expected["warmth"], pytest.approx(expected["warmth_confidence"], abs=1e-5)],
            "color": [expected["color"], pytest.approx(expected["color_confidence"], abs=1e-5)],
            "tags": expected["tags"],
            "cents": pytest.approx(expected["cents"], rel=1e-5),
        }


def test_int8_export_outputs_are_independent_of_batch(token_model: TrainedModel, held_out_rows, tmp_path):
    mtl_core.export(token_model.uri, out=tmp_path)
    result = mtl_core.export(token_model.uri, out=tmp_path)  # An export may overwrite an earlier export.
    assert b"DynamicQuantizeLinear" in result.files[0].read_bytes()
    session = onnxruntime.InferenceSession(result.files[0])
    images = np.stack([np.array(Image.open(path)) for path in held_out_rows.path])
    images[0] = 255
    batch_outputs = session.run(result.outputs, {result.input: images})
    for index, image in enumerate(images):
        single_outputs = session.run(result.outputs, {result.input: image[None]})
        for single_output, batch_output in zip(single_outputs, batch_outputs, strict=True):
            assert (single_output[0] == batch_output[index]).all()


def run_exported_graph(result, paths, batch_size):
    session = onnxruntime.InferenceSession(result.files[0])
    images = np.stack([np.array(Image.open(path)) for path in paths])
    batches = [
        session.run(None, {result.input: batch}) for batch in np.split(images, len(images) // batch_size)
    ]
    return dict(zip(result.outputs, map(np.concatenate, zip(*batches, strict=True)), strict=True))


def list_operators(result):
    model = onnx.load(result.files[0])
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    return " ".join({node.op_type for node in model.graph.node})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["float_token", "neck", "partial"])
def test_fp32_export_matches_pytorch_at_any_batch_size(train_model, name, rows, tmp_path):
    uri, paths = train_model(name).uri, list(rows.path[-32:])
    network, result = mtl_core.load_network(uri), mtl_core.export(uri, out=tmp_path)
    expected = network.answers(network(network.pixels(paths)))
    assert (result.precision, result.agreement) == ("fp32", None)
    assert not re.search("Loop|Sequence", list_operators(result))
    tags = json.loads((tmp_path / "labels.json").read_bytes())["tasks"][2]
    for batch_size in 1, 32:
        outputs = run_exported_graph(result, paths, batch_size)
        for task in "warmth", "color":
            assert [network.labels[task][index] for index in outputs[task].argmax(1)] == list(expected[task])
            confidences = softmax(outputs[task], axis=1).max(axis=1)
            assert confidences == pytest.approx(expected[f"{task}_confidence"].to_numpy(), abs=1e-3)
        is_predicted = expit(outputs["tags"]) >= tags["thresholds"]
        assert [list(compress(tags["labels"], row)) for row in is_predicted] == list(expected.tags)
        for column in "cents", "cents_low", "cents_high":
            assert outputs[column][:, 0] == pytest.approx(expected[column].to_numpy(), abs=0.1)


@pytest.mark.parametrize(
    ("name", "precision", "weight_type"),
    [
        ("token", "fp32", "FLOAT"),
        pytest.param("ensemble", "fp16", "FLOAT16", marks=pytest.mark.slow),
        pytest.param("partial", "int8", "INT8", marks=pytest.mark.slow),
    ],
)
def test_export_in_other_precision_records_its_agreement(
    train_model, name, precision, weight_type, rows, tmp_path
):
    model, paths = train_model(name), list(rows.path[105:])
    result = mtl_core.export(model.uri, out=tmp_path, precision=precision)
    assert bool(re.search("Loop|Sequence|Integer", list_operators(result))) == (precision == "int8")
    for text in "\n".join(result.notes), (tmp_path / "README.md").read_text("utf-8"):
        assert ("int8 rounding" in text) == (precision != "int8")
    graph = onnx.load(result.files[0]).graph
    graph = next((node.attribute[0].g for node in graph.node if node.op_type == "Loop"), graph)
    matrices = [tensor for tensor in graph.initializer if len(tensor.dims) == 2]
    assert mode(tensor.data_type for tensor in matrices) == getattr(onnx.TensorProto, weight_type)

    batch, single = (run_exported_graph(result, paths, batch_size) for batch_size in (15, 1))
    assert batch["cents"] == pytest.approx(single["cents"], abs=1)
    difference = np.abs(single["cents"][:, 0] - model.pyfunc_model.predict(paths).cents).mean()
    assert 0 < difference < 20
    assert json.loads((tmp_path / "labels.json").read_bytes())["agreement"] == {
        "images": 15,
        "equal_fraction": {"warmth": 1, "color": 1, "tags": 1},
        "mean_absolute_difference": {"cents": pytest.approx(difference, rel=0.01)},
    }


@pytest.mark.slow
def test_exported_page_matches_pyfunc_without_uploading(token_model: TrainedModel, held_out_rows, tmp_path):
    from playwright.sync_api import expect, sync_playwright

    directory, requests = tmp_path / "export", []
    mtl_core.export(token_model.uri, out=directory)
    Image.open(held_out_rows.path.iloc[0]).resize((75, 111)).save(resized := tmp_path / "resized.png")
    Image.fromarray(np.arange(64, dtype=np.uint16).reshape(8, 8)).save(deep := tmp_path / "deep.png")
    paths = [resized, *held_out_rows.path[:3]]
    handler = partial(SimpleHTTPRequestHandler, directory=directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, sync_playwright() as playwright:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_ARGS)
        page, origin = browser.new_page(), f"http://127.0.0.1:{server.server_port}/"
        page.on("request", lambda request: requests.append(request.url))
        page.goto(f"{origin}classify.html")
        status = page.get_by_role("status")
        expect(status).to_contain_text("npm install")
        subprocess.run(re.search("`(npm .*?)`", status.inner_text())[1].split(), cwd=directory, check=True)
        page.reload()
        expect(status).to_have_text("Ready.", timeout=60_000)
        server.shutdown()
        assert all(url.startswith(origin) for url in requests)
        requests.clear()

        for path, expected in zip(paths, token_model.pyfunc_model.predict(paths).itertuples(), strict=True):
            page.get_by_label("Photo", exact=True).set_input_files(path)
            expect(status).to_contain_text(path.name, timeout=60_000)
            warmth, color, tags, cents = page.locator("td").all_inner_texts()
            assert (warmth.split()[0], color.split()[0]) == (expected.warmth, expected.color)
            assert tags.split(", ") == expected.tags
            assert float(cents.split()[0]) == pytest.approx(expected.cents, abs=5)
        page.get_by_label("Photo", exact=True).set_input_files(deep)
        expect(status).to_contain_text("16-bit")
        assert (page.locator("td").count(), requests) == (0, [])


@pytest.mark.slow
def test_explanation_page_is_self_contained_and_fits_phone(
    token_model: TrainedModel, held_out_rows, output_path
):
    from playwright.sync_api import sync_playwright

    page_url = mtl_core.explain(token_model.uri, held_out_rows.path[:2], out=output_path).page.as_uri()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_ARGS)
        page, requested_urls = browser.new_page(), []
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(page_url)
        assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") == 18
        assert [url for url in requested_urls if not url.startswith("data:")] == [page_url]
        assert f"color: {RED}" in page.inner_text("section")
        for width in 1280, 390:
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
