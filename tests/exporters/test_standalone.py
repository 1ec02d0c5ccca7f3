import json
import re
import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import Image

import mtl_core
from mtl_core.exporters.precision import build_batch_network
from mtl_core.exporters.standalone import README_FILE, build_standalone_export
from mtl_core.inference.classifier import Classifier
from mtl_core.inference.images import ImageError
from mtl_core.inference.intensity import EIGHT_BIT, IntensityMapping, IntensityRange

pytest_plugins = ["tests.colour_model"]

TWELVE_BIT = IntensityMapping(
    accepts_eight_bit=False, fitted_range=IntensityRange(100.0, 4000.0, 1000.0, 4000.0, 100.0)
)


def write_export_with_script(bundle, directory):
    metadata = Classifier(bundle).metadata
    network = build_batch_network(bundle / "model.onnx")
    files = build_standalone_export(network, metadata.decoder, metadata.intensity).contents
    (files["predict.py"],) = re.findall(rb"```python\n(.*?)```", files[README_FILE], re.DOTALL)
    (directory / "mtl_preprocessing").mkdir()
    for name, content in files.items():
        (directory / name).write_bytes(content)


def make_gradient(maximum):
    return Image.fromarray(np.linspace(0, maximum, 600).reshape(20, 30).astype(np.uint16))


@pytest.mark.parametrize(
    ("intensity", "image"),
    [
        (EIGHT_BIT, Image.new("RGBA", (30, 20), (200, 0, 0, 90))),
        (EIGHT_BIT, make_gradient(65535)),
        (TWELVE_BIT, make_gradient(3000)),
    ],
)
def test_readme_script_matches_classifier(make_bundle, start_process, tmp_path, intensity, image):
    bundle = make_bundle(task_names=("colour", "a\n# <b>`shade`"), image_size=(6, 8), intensity=intensity)
    classifier = Classifier(bundle)
    write_export_with_script(bundle, tmp_path)
    assert '\n    "a\\n# <b>`shade`": a label' in (tmp_path / README_FILE).read_text("utf-8")
    image.save(path := tmp_path / "image.png")
    stdout, stderr = start_process(sys.executable, tmp_path / "predict.py", path).communicate()
    assert stdout, stderr
    expected = classifier.predict(path).iloc[0]
    for task, prediction in json.loads(stdout)["answers"].items():
        assert prediction == [expected[task], pytest.approx(expected[f"{task}_confidence"], abs=1e-4)]


def test_export_without_test_images_records_unmeasured_agreement(shared_model_directory, client, tmp_path):
    result = mtl_core.export(str(shared_model_directory), out=tmp_path / "export", precision="fp16")
    labels = json.loads((result.folder / "labels.json").read_bytes())
    assert [labels[key] for key in ("precision", "scored_precision", "agreement")] == [
        "fp16",
        "fp32",
        "unmeasured",
    ]


def write_sixteen_bit_color_png(path, maximum):
    rows = np.linspace(0, maximum, 1800).reshape(20, 90).astype(">u2")
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", 30, 20, 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)),
        b"IEND",
    ]
    encoded = (struct.pack(f">I{len(chunk)}sI", len(chunk) - 4, chunk, zlib.crc32(chunk)) for chunk in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(encoded))


@pytest.mark.parametrize(
    ("intensity", "file_name", "write_image"),
    [
        (EIGHT_BIT, "gray.png", lambda path: make_gradient(4095).save(path)),
        (EIGHT_BIT, "color.png", lambda path: write_sixteen_bit_color_png(path, 4095)),
        (EIGHT_BIT, "float.tiff", lambda path: make_gradient(4095).convert("F").save(path)),
        (TWELVE_BIT, "other_scale.png", lambda path: make_gradient(65535).save(path)),
        (TWELVE_BIT, "eight_bit.png", lambda path: Image.new("L", (30, 20), 90).save(path)),
    ],
)
def test_readme_script_rejects_wrong_bit_depth(
    make_bundle, start_process, tmp_path, intensity, file_name, write_image
):
    bundle = make_bundle(intensity=intensity)
    write_export_with_script(bundle, tmp_path)
    write_image(path := tmp_path / file_name)
    process = start_process(sys.executable, tmp_path / "predict.py", path)
    stdout, stderr = process.communicate()
    assert (process.returncode, stdout) == (1, "")
    assert file_name in stderr
    with pytest.raises(ImageError) as raised:
        Classifier(bundle).predict(path)
    assert stderr.partition("read: ")[2].strip() == str(raised.value).partition("read: ")[2]
