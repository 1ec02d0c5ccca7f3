"""A server receives no image and no image's name, and every command works from the digests."""

import io
import re

import mlflow
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import mtl_core
from mtl_core.data.duplicates.fingerprints import FINGERPRINT_DTYPE, compute_fingerprint

pytestmark = pytest.mark.slow

MARKER = "confidential"


def write_marked_table(table_path):
    """Put `MARKER` in each image's directory and name, and add rows that the notes name."""
    root, table = table_path.parent, pd.read_csv(table_path)[["path", "colour"]]
    (root / f"{MARKER}-directory").mkdir()
    paths = [f"{MARKER}-directory/{MARKER}{row:03}.png" for row in table.index]
    for old_path, new_path in zip(table.path, paths, strict=True):
        (root / old_path).rename(root / new_path)
    Image.new("RGB", (48, 48)).save(root / f"{MARKER}-blank.png")
    extra_rows = pd.DataFrame({"path": [f"{MARKER}-blank.png", f"{MARKER}-missing.png"], "colour": "red"})
    pd.concat([table.assign(path=paths), extra_rows]).to_csv(table_path, index=False)
    return [root / path for path in paths]


def read_uploads(tmp_path):
    """Return the content of the server's database and artifacts, with archives of arrays unpacked."""
    paths = [*(tmp_path / "served").rglob("*"), *(tmp_path / "store").glob("mlflow.db*")]
    uploads = {path: path.read_bytes() for path in paths if path.is_file()}
    for path in list(uploads):
        if path.suffix == ".npz":
            with np.load(path) as arrays:
                uploads[path] = b"".join(array.tobytes() for array in arrays.values())
    return uploads


def find_disclosing_files(uploads, image_path):
    thumbnail = np.frombuffer(compute_fingerprint(image_path), FINGERPRINT_DTYPE)["luma"].tobytes()
    pattern = re.compile(b"|".join([MARKER.encode(), rb"data:image/(jpeg|webp)", re.escape(thumbnail)]))
    return {path.name for path, content in uploads.items() if pattern.search(content)}


def read_splits(run_id):
    return pd.read_csv(io.StringIO(mlflow.artifacts.load_text(f"runs:/{run_id}/splits.csv")))


def test_server_receives_no_image_or_name_without_gallery(
    server, writable_shapes, tiny, tmp_path, monkeypatch
):
    image_paths = write_marked_table(writable_shapes)
    options = {"epochs": 1, "depth": "neck", "skip_unreadable": True} | tiny
    study = mtl_core.tune(writable_shapes, trials=1, blend=False, **options)
    assert any(MARKER in note for note in study.notes)

    monkeypatch.setenv("MTL_CACHE_DIR", str(tmp_path / "cache"))
    assert sum(mtl_core.tune(resume=study.run_id, trials=2).trials.values()) == 2
    registered = mtl_core.register(study.run_id, name="registered")
    assert registered.images == study.images
    (explanation,) = mtl_core.explain(study.model_uri, image_paths[0], out=tmp_path / "page.html").images
    assert len(explanation.neighbours) == 4
    assert all(MARKER in neighbor.path for neighbor in explanation.neighbours)

    pd.read_csv(writable_shapes)[10:].to_csv(writable_shapes, index=False)
    with pytest.raises(mtl_core.MtlError, match=r"SHA-256 [0-9a-f]{64} is missing"):
        mtl_core.register(study.run_id, name="registered")
    retrained = mtl_core.train(writable_shapes, promote=True, **options)
    shared_rows = read_splits(retrained.run_id).merge(read_splits(study.run_id), on=["sha256", "split"])
    assert len(shared_rows) == 81
    assert retrained.promotion.images > 0
    evaluation = mtl_core.evaluate(study.model_uri, writable_shapes, skip_unreadable=True)
    comparison = mtl_core.compare(study.model_uri, retrained.model_uri, writable_shapes, skip_unreadable=True)
    assert evaluation.images == comparison.images == retrained.images["test"]

    uploads = read_uploads(tmp_path)
    assert {"splits.csv", "data.json", "fingerprints.npz.aes", "changed.csv"} <= {
        path.name for path in uploads
    }
    assert not any(
        b"keypoints" in content for path, content in uploads.items() if "fingerprints" in path.name
    )
    assert find_disclosing_files(uploads, image_paths[-1]) == set()

    mtl_core.train(writable_shapes, gallery=True, register=False, **options)
    assert find_disclosing_files(read_uploads(tmp_path), image_paths[-1]) == {
        *("splits.csv", "data.json", "fingerprints.npz", "report.html", "answers.csv")
    }
