"""Models of earlier formats, assembled from the code that each release shipped."""

import hashlib
import io
import json
import re
import shutil
import subprocess
import tarfile

import mlflow
import numpy as np
import pandas as pd
import pytest

from mtl_core.data.image_ref import ImageRef
from mtl_core.errors import MtlError
from mtl_core.inference.intensity import UNCHECKED
from mtl_core.tracking.models import load_model
from tests.colour_model import PROVENANCE

pytest_plugins = ["tests.colour_model"]

RELEASE_COMMITS = {1: "d98d93a", 2: "a152d05"}
FORMAT_1_DECODER = {
    "tasks": [
        {"name": "colour", "labels": ["red", "grün", "blue"]},
        {"name": "shade", "labels": ["007", "NA"]},
    ],
    "links": [],
    "temperatures": [2.0, 1.0],
}


@pytest.fixture(scope="module")
def released_models(shared_model_directory, project, tmp_path_factory):
    """The default model's directory in each earlier format, by format version."""
    directories = {}
    for version, commit in RELEASE_COMMITS.items():
        directory = shutil.copytree(shared_model_directory, tmp_path_factory.mktemp("release") / "model")
        code_directory = directory / "artifacts/inference"
        shutil.rmtree(code_directory)
        archive = subprocess.check_output(["git", "archive", f"{commit}:mtl_core/inference"], cwd=project)
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            tar.extractall(code_directory)
        (code_directory / "pyfunc.py").replace(directory / "pyfunc.py")
        write_format_files(directory, version)
        directories[version] = directory
    return directories


def write_format_files(directory, version):
    mlmodel_file, metadata_file = directory / "MLmodel", directory / "artifacts/bundle/model.json"
    mlmodel_file.write_text(re.sub(r"(?<=mtl_core_format: )\d+", str(version), mlmodel_file.read_text()))
    metadata = json.loads(metadata_file.read_bytes()) | {"format": version}
    if version == 1:
        metadata = {"format": 1, "image_size": 8, "decoder": FORMAT_1_DECODER}
        provenance = {"trained_on": ["a" * 64], "chosen_on": ["b" * 64], "label_names": {}}
    else:
        provenance = PROVENANCE.to_dict() | {"trained_subjects": [], "chosen_subjects": []}
    (directory / "provenance.json").write_text(json.dumps(provenance))
    metadata_file.write_text(json.dumps(metadata))


def make_image_refs(paths):
    return [ImageRef(str(path), hashlib.sha256(path.read_bytes()).hexdigest()) for path in paths]


@pytest.mark.parametrize("version", RELEASE_COMMITS)
def test_adapter_matches_released_pyfunc(released_models, version, photos, tmp_path):
    expected = mlflow.pyfunc.load_model(str(released_models[version])).predict(photos)
    model = load_model(str(released_models[version]))
    table = pd.concat(model.predict([*photos, tmp_path / "missing.png"]))
    pd.testing.assert_frame_equal(table[:3].drop(columns=["path", "error"]), expected, check_exact=True)
    assert table.error.tolist() == ["", "", "", "no such file"]
    assert model.provenance == PROVENANCE


def test_format_2_provenance_keeps_shipped_subject_hashes(released_models, tmp_path):
    directory = shutil.copytree(released_models[2], tmp_path / "model")
    stored = PROVENANCE.to_dict() | {"trained_subjects": ["0a"], "chosen_subjects": ["0b"]}
    (directory / "provenance.json").write_text(json.dumps(stored))
    provenance = load_model(str(directory)).provenance
    assert (provenance.train_subjects, provenance.validation_subjects) == (["0a"], ["0b"])
    assert provenance.to_dict() == PROVENANCE.to_dict()


def test_format_2_supports_all_current_outputs(released_models, shared_model_directory, photos):
    released, current = load_model(str(released_models[2])), load_model(str(shared_model_directory))
    assert (released.decoder, released.intensity) == (current.decoder, current.intensity)
    assert pd.concat(released.predict(photos, 0.95, True)).equals(
        pd.concat(current.predict(photos, 0.95, True))
    )
    images = make_image_refs(photos)
    np.testing.assert_equal(
        released.compute_logits_and_ood_mask(images), current.compute_logits_and_ood_mask(images)
    )
    assert released.describe_target_accuracy(0.97) == current.describe_target_accuracy(0.97) != []


def test_format_1_metadata_is_migrated(released_models, shared_model_directory, photos):
    released, current = load_model(str(released_models[1])), load_model(str(shared_model_directory))
    assert (released.tasks, released.image_size, released.intensity) == (current.tasks, 8, UNCHECKED)
    assert released.decoder.calibrations == {"colour": {"temperature": 2.0}, "shade": {"temperature": 1.0}}
    images = make_image_refs(photos)
    np.testing.assert_array_equal(released.compute_logits(images), current.compute_logits(images))


@pytest.mark.parametrize(("option", "value"), [("target_accuracy", 0.9), ("embedding", True)])
def test_format_1_rejects_newer_option(released_models, photos, option, value):
    with pytest.raises(MtlError, match=f"format 1.*{option}"):
        load_model(str(released_models[1])).predict(photos, **{option: value})
