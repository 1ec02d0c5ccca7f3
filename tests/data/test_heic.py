import sys
from importlib import import_module
from pathlib import Path

import mlflow
import pillow_heif
import pytest
from PIL import Image

import mtl_core
from mtl_core import MtlError
from mtl_core.data.heic import get_heic_requirement, has_heic_decoder
from mtl_core.data.heic_format1 import patch_format1_heic_import
from mtl_core.inference.heic import HEIC_HEADER_SIZE, is_heic

INSTALL_COMMAND = "pip install pillow-heif"


def read_requirements(result):
    return Path(mlflow.pyfunc.get_model_dependencies(result.model_uri)).read_text()


@pytest.mark.slow
def test_only_model_trained_on_heic_requires_decoder(client, writable_shapes, tiny, monkeypatch):
    options, path = tiny | {"depth": "neck", "epochs": 1}, writable_shapes.parent / "images/000.png"
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "pillow_heif", None)
        png_result = mtl_core.train(writable_shapes, **options)
    pillow_heif.from_pillow(Image.open(path).copy()).save(path)  # The content counts, not the suffix.
    heic_result = mtl_core.train(writable_shapes, **options)
    assert "heif" not in read_requirements(png_result)
    assert f"pillow-heif=={pillow_heif.__version__}" in read_requirements(heic_result)
    assert not mtl_core.predict(png_result.model_uri, path).error[0]

    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    assert INSTALL_COMMAND in mtl_core.predict(heic_result.model_uri, path).error[0]
    with pytest.raises(MtlError, match=rf"(?s)1 of 90 .*000\.png.*{INSTALL_COMMAND}"):  # despite the cache
        mtl_core.train(writable_shapes, **options)
    with pytest.raises(MtlError, match=rf"000\.png.*{INSTALL_COMMAND}"):
        mtl_core.register(heic_result.run_id)


def test_requirement_is_pinned_to_module_version_if_installed(monkeypatch):
    monkeypatch.setattr(pillow_heif, "__version__", "9.8.7")
    assert get_heic_requirement() == "pillow-heif==9.8.7"
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    assert get_heic_requirement() == "pillow-heif"


def test_format1_adapter_keeps_installed_decoder():
    with patch_format1_heic_import():
        assert import_module("pillow_heif") is pillow_heif


def test_format1_adapter_stubs_missing_decoder_only_in_block(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with patch_format1_heic_import(), patch_format1_heic_import():
        stub = import_module("pillow_heif")
        assert not has_heic_decoder()
    assert sys.modules["pillow_heif"] is None
    with pytest.raises(ImportError, match=INSTALL_COMMAND):
        stub.HeifImageFile(None)


def test_mif1_brand_is_heic_unless_compatible_with_avif(tmp_path):
    image = Image.new("RGB", (64, 64))
    image.save(tmp_path / "a.avif")
    pillow_heif.from_pillow(image).save(tmp_path / "a.heic")
    for name, expected in ("a.avif", False), ("a.heic", True):
        header = (tmp_path / name).read_bytes()[:HEIC_HEADER_SIZE]
        assert is_heic(header) == is_heic(header[:8] + b"mif1" + header[12:]) == expected
