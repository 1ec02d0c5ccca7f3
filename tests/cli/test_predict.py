import csv
import io
import json
import os
import subprocess
import sys

import mlflow
import pytest
from click.testing import CliRunner

import mtl_core
from mtl_core.cli.predict import predict as command
from mtl_core.commands.predict import iter_predictions, run_predict
from mtl_core.errors import MtlError
from mtl_core.tracking.models import Provenance, log_model
from tests.colour_model import swap_red_and_blue

pytest_plugins = ["tests.colour_model"]

PREDICTION_COLUMNS = [
    "colour",
    "colour_confidence",
    "shade",
    "shade_confidence",
    "unfamiliar",
    "unfamiliarity",
]


@pytest.fixture
def model_location(shared_model_directory):
    return str(shared_model_directory)


def invoke_predict(*arguments):
    return CliRunner().invoke(command, [str(argument) for argument in arguments])


def parse_csv(content):
    return list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"), newline="")))


def test_function_command_and_pyfunc_agree(model_uri, photos):
    expected = mlflow.pyfunc.load_model(model_uri).predict(photos)
    table = run_predict(model_uri, photos[0].parent)
    assert list(table) == ["path", *PREDICTION_COLUMNS, "error"]
    assert table.path.tolist() == [str(path) for path in photos]
    assert table[PREDICTION_COLUMNS].equals(expected)
    assert run_predict(model_uri, str(photos[0])).equals(table[:1])
    result = invoke_predict(model_uri, *photos)
    assert (result.exit_code, result.stderr) == (0, "")
    assert parse_csv(result.stdout_bytes) == table.astype(str).to_dict("records")


def test_unreadable_file_gets_error_row_and_exit_status_1(model_location, photos, tmp_path):
    photos[0].write_text("not an image")
    result = invoke_predict(
        model_location, photos[0].parent, tmp_path / "gone.png", "--out", tmp_path / "new/labels.csv"
    )
    assert result.exit_code == 1
    assert "2 of 4" in str(result.exception)
    rows = parse_csv((tmp_path / "new/labels.csv").read_bytes())
    assert [row["colour"] for row in rows] == ["", "grün", "blue", ""]
    assert [bool(row["error"]) for row in rows] == [True, False, False, True]
    assert (rows[3]["error"], rows[3]["shade_confidence"]) == ("no such file", "")
    assert run_predict(model_location, photos[0]).colour.isna().all()


def test_target_accuracy_and_embedding_work_as_option_key_and_keyword(model_location, photos, tmp_path):
    options, config = {"target_accuracy": 0.95, "embedding": True}, tmp_path / "options.yaml"
    expected = mlflow.pyfunc.load_model(model_location).predict(photos, options)
    assert mtl_core.predict(model_location, photos, **options)[list(expected)].equals(expected)
    config.write_text(json.dumps(options))
    for arguments in ("--target_accuracy", "0.95", "--embedding", "true"), ("--config", config):
        *rows, missing_row = parse_csv(
            invoke_predict(model_location, *photos, "lost.png", *arguments).stdout_bytes
        )
        assert [json.loads(row["embedding"]) for row in rows] == list(expected.embedding)
        assert [row["shade_review"] for row in (*rows, missing_row)] == ["False", "False", "True", "True"]
    assert "97%" in invoke_predict(model_location, *photos, "--target-accuracy", "0.97").stderr
    assert "95" in str(invoke_predict(model_location, *photos, "--target-accuracy", "95").exception)


def test_command_runs_shipped_code_without_pyfunc(model_copy, photos):
    (model_copy / "pyfunc.py").write_text("raise SystemExit('it ran')")
    swap_red_and_blue(model_copy)
    assert run_predict(str(model_copy), photos[0]).colour[0] == "blue"


def test_predictions_stream_before_input_ends(model_location, photos):
    paths = iter(photos * 10_000)
    assert next(iter_predictions(model_location, paths)).colour[0] == "red"
    assert len(list(paths)) > 25_000


def test_input_without_images_is_rejected(model_location, tmp_path):
    for images in tmp_path, [], "", b"bytes", [None], 7:
        with pytest.raises(MtlError):
            iter_predictions(model_location, images)


def test_out_never_overwrites_image_or_user_table(model_location, client, photos, tmp_path):
    no_suffix, link, user_table = (
        photos[2].rename(tmp_path / "bare"),
        tmp_path / "link.csv",
        tmp_path / "earlier.csv",
    )
    os.link(photos[0], link)
    user_table.write_text("path,colour")
    original_contents = {path: path.read_bytes() for path in (*photos[:2], no_suffix, user_table)}
    for arguments in (
        (model_location, photos[0], "--out", user_table),
        (model_location, photos[0].parent, "--out", link),
        (model_location, no_suffix, "--out", no_suffix),
        (model_location, "--out", *photos[:2]),  # a shell's expansion of --out *.png
        (model_location, photos[0], "--out", tmp_path),
        ("models:/no@champion", photos[0], "--out", user_table),
    ):
        assert isinstance(invoke_predict(*arguments).exception, MtlError), arguments
    assert {path: path.read_bytes() for path in original_contents} == original_contents


def test_out_replaces_previous_output_unless_edited(model_location, photos, tmp_path):
    out = tmp_path / "answers.csv"
    for count in 1, 3:
        assert invoke_predict(model_location, *photos[:count], "--out", out).exit_code == 0
        assert len(parse_csv(out.read_bytes())) == count
    out.write_bytes(corrected := out.read_bytes().replace(b",red,", b",tan,"))
    assert out.name in str(invoke_predict(model_location, photos[0], "--out", out).exception)
    assert out.read_bytes() == corrected


def test_tasks_named_path_and_error_keep_their_columns(create_run, make_bundle, photos):
    uri = log_model(create_run(), make_bundle(("path", "error"), ("=1+1", "b", "c")), Provenance())
    result = invoke_predict(uri, photos[0])
    assert result.exit_code == 0
    (row,) = parse_csv(result.stdout_bytes)
    assert list(row) == [
        "path_",
        "path",
        "path_confidence",
        "error",
        "error_confidence",
        *PREDICTION_COLUMNS[4:],
        "error_",
    ]
    assert (row["path_"], row["error"], row["error_"]) == (str(photos[0]), "007", "")
    assert row["path"][1:] == "=1+1"  # after a prefix that prevents formula injection


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems reject file names that are not Unicode.")
def test_non_unicode_file_name_gets_a_row(model_location, photos):
    photos[0].rename(photos[0].with_name(os.fsdecode(b"a\xe9.png")))
    assert [
        row["colour"] for row in parse_csv(invoke_predict(model_location, photos[0].parent).stdout_bytes)
    ][:1] == ["red"]
    assert len(run_predict(model_location, photos[0].parent)) == 3


def test_command_needs_no_torch_and_exits_silently_on_closed_pipe(model_copy, photos):
    script = """
import sys
sys.modules["torch"] = None
from mtl_core.cli.predict import predict
assert not {"mlflow", "numpy", "pandas"} & set(sys.modules)
predict()
"""
    arguments = [sys.executable, "-c", script, model_copy, *[photos[0].parent] * 400]
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment
    ) as child:
        first_lines = b"".join(child.stdout.readline() for _ in range(3))
        child.stdout.close()
        assert child.stderr.read() == b""
    assert parse_csv(first_lines)[1]["colour"] == "grün"
