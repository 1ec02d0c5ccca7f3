import io
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pillow_heif
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps

from mtl_core.inference.images import ImageError, load_pixels, open_image

pytestmark = pytest.mark.filterwarnings("error::PIL.Image.DecompressionBombWarning")

FORMATS = ["JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF", "AVIF", "HEIF", "JPEG2000", "PPM"]


def make_gradient(size=(96, 64)):
    corners = np.array([[(220, 30, 30), (30, 200, 30)], [(30, 30, 220), (230, 230, 230)]], np.uint8)
    return Image.fromarray(corners).resize(size, Image.Resampling.BILINEAR)


def encode_image(image, image_format, **options):
    stream = io.BytesIO()
    if image_format == "HEIF":
        pillow_heif.from_pillow(image).save(stream, **options)
    else:
        image.save(stream, image_format, **options)
    return stream.getvalue()


def compute_mean_error(actual, expected):
    return np.abs(np.asarray(actual, float) - np.asarray(expected, float)).mean()


@pytest.mark.parametrize("image_format", FORMATS)
def test_format_is_detected_by_content_and_source_types_agree(image_format, tmp_path):
    file = tmp_path / "кролик.jpg"
    file.write_bytes(encode_image(make_gradient((200, 150)), image_format))
    pixels = load_pixels(file, 16)
    assert pixels.shape == (16, 16, 3) and pixels.dtype == np.uint8
    assert compute_mean_error(pixels, make_gradient((200, 150)).resize((16, 16))) < 4
    assert np.array_equal(pixels, load_pixels(file.read_bytes(), 16))
    with pillow_heif.HeifImageFile(file) if image_format == "HEIF" else Image.open(file) as opened:
        with ThreadPoolExecutor(4) as pool:
            assert all(
                np.array_equal(pixels, result) for result in pool.map(load_pixels, [opened] * 8, [16] * 8)
            )
        assert np.asarray(opened).shape[:2] == (150, 200)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(image_format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    tagged = make_gradient()
    tagged.info["exif"] = exif.tobytes()
    upright, content = (
        ImageOps.exif_transpose(tagged),
        encode_image(make_gradient(), image_format, exif=exif.tobytes()),
    )
    assert compute_mean_error(open_image(content), upright) < 4
    assert compute_mean_error(open_image(open_image(content)), upright) < 4
    assert compute_mean_error(load_pixels(content, 16), upright.resize((16, 16))) < 4
    assert compute_mean_error(load_pixels(content, (16, 40)), upright.resize((40, 16))) < 4


def test_mpo_decodes_as_its_first_frame():
    large = make_gradient((400, 300))
    two_frames = encode_image(large, "MPO", save_all=True, append_images=[make_gradient()])
    assert np.array_equal(load_pixels(two_frames, 16), load_pixels(encode_image(large, "JPEG"), 16))


@pytest.mark.parametrize("image_format", ["AVIF", "HEIF"])
def test_mif1_brand_decodes_as_avif_or_heic(image_format):
    content = encode_image(make_gradient(), image_format)
    assert compute_mean_error(open_image(content[:8] + b"mif1" + content[12:]), make_gradient()) < 4


def test_decoding_leaves_global_state_unchanged():
    script = """
import sys, warnings, numpy, pillow_heif
from PIL import Image
Image.init()
get_state = lambda: (Image.MAX_IMAGE_PIXELS, list(Image.OPEN), list(warnings.filters))
before = get_state()
from mtl_core.inference.images import load_pixels
load_pixels(sys.stdin.buffer.read(), 8)
assert get_state() == before
"""
    subprocess.run([sys.executable, "-c", script], input=encode_image(make_gradient(), "HEIF"), check=True)


def test_corrupt_metadata_is_ignored():
    content = encode_image(make_gradient(), "JPEG", exif=b"Exif\0\0junkjunk", icc_profile=b"junk")
    assert compute_mean_error(open_image(content), make_gradient()) < 4


@pytest.mark.parametrize(
    ("image", "image_format", "options", "expected"),
    [
        (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "PNG", {}, (255, 255, 255)),
        (Image.new("RGBA", (8, 8), (255, 0, 0, 128)), "PNG", {}, (255, 127, 127)),
        (Image.new("LA", (8, 8), (0, 128)), "PNG", {}, (127, 127, 127)),
        (Image.new("RGB", (8, 8), (1, 2, 3)), "PNG", {"transparency": (1, 2, 3)}, (255, 255, 255)),
        (Image.new("P", (8, 8), (200, 10, 10)), "GIF", {"transparency": 0}, (255, 255, 255)),
        (Image.new("P", (8, 8), (200, 10, 10)), "TIFF", {}, (200, 10, 10)),
        (Image.new("P", (8, 8), (200, 10, 10)), "TIFF", {"compression": "tiff_lzw"}, (200, 10, 10)),
        (Image.new("1", (8, 8), 1), "TIFF", {"compression": "group4"}, (255, 255, 255)),
        (Image.new("I;16", (8, 8), 100 * 257), "PNG", {}, (100, 100, 100)),
        (Image.new("I;16B", (8, 8), 100 * 257), "TIFF", {}, (100, 100, 100)),
        (Image.new("I;16", (8, 8), 100 * 257), "PPM", {}, (100, 100, 100)),
        (Image.new("F", (8, 8), 0.4), "TIFF", {}, (102, 102, 102)),
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", {}, (255, 0, 0)),
        (Image.new("RGB", (8, 8), "red"), "GIF", {"append_images": [make_gradient((8, 8))]}, (255, 0, 0)),
        (Image.new("RGB", (8, 8), "red"), "TIFF", {"append_images": [make_gradient((8, 8))]}, (255, 0, 0)),
    ],
)
def test_image_mode_converts_to_displayed_colour(image, image_format, options, expected):
    content = encode_image(image, image_format, **options)
    assert compute_mean_error(open_image(content), expected) <= 1
    assert compute_mean_error(load_pixels(content, 1), expected) <= 1


def test_icc_profile_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "BGR ".encode("utf-16-be"))
    content = encode_image(Image.new("RGB", (8, 8), (200, 0, 0)), "PNG", icc_profile=swapped)
    assert compute_mean_error(open_image(content), (0, 0, 200)) <= 1


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_downscaled_decoding_does_not_shift_image(image_format):
    image = Image.new("RGB", (801, 801))
    image.paste("white", (700, 0, 801, 801))
    content = encode_image(image, image_format)
    assert 48 <= open_image(content, min_size=48).width < 200
    assert np.abs(load_pixels(content, 32).astype(int) - image.resize((32, 32))).max() <= 8


def test_load_pixels_validates_array_dtype_and_shape():
    pixels = np.asarray(make_gradient((8, 8)))
    assert np.array_equal(load_pixels(pixels[:, ::-1], 8), pixels[:, ::-1])
    assert np.array_equal(load_pixels(pixels[..., :1], 8), pixels[..., [0, 0, 0]])
    for invalid in (pixels / 255, pixels.transpose(2, 0, 1), pixels[:0], "a.jpg"):
        with pytest.raises(ImageError):
            load_pixels(invalid, 8)


def test_image_error_gives_the_reason(tmp_path):
    reasons = [
        (tmp_path / "lost.jpg", "no such file"),
        (tmp_path, "not a file"),
        (b"", "empty file"),
        (encode_image(make_gradient(), "JPEG")[:30], "truncated"),
        (b"<html>404</html>", "not a JPEG"),
        (encode_image(make_gradient(), "EPS"), "not a JPEG"),
        (Image.open(io.BytesIO(encode_image(make_gradient(), "EPS"))), "not a JPEG"),
    ]
    for source, reason in reasons:
        with pytest.raises(ImageError, match=reason):
            open_image(source)


@pytest.mark.parametrize("image_format", FORMATS)
def test_truncated_file_is_rejected(image_format):
    content = encode_image(make_gradient(), image_format)
    with pytest.raises(ImageError, match="truncated"):
        load_pixels(content[: len(content) * 3 // 4], 8)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.sampled_from(["JPEG", "PNG", "GIF", "WEBP", "BMP"]), st.integers(30, 400), st.integers(0, 255))
def test_corrupt_file_decodes_or_raises_image_error(image_format, offset, value):
    content = bytearray(encode_image(make_gradient(), image_format))
    content[offset % len(content)] = value
    try:
        assert load_pixels(bytes(content), 8).shape == (8, 8, 3)
    except ImageError as error:
        assert str(error)


def test_pixel_limit_is_checked_from_header():
    def make_png_with_declared_size(width, height):
        header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0)
        content = encode_image(make_gradient(), "PNG")
        return content[:12] + header + zlib.crc32(header).to_bytes(4) + content[33:]

    with pytest.raises(ImageError, match="250,000,000"):
        open_image(make_png_with_declared_size(20_000, 20_000))
    with pytest.raises(ImageError, match="250,000,000"):
        open_image(make_png_with_declared_size(90_000, 90_000))
    with pytest.raises(ImageError, match="truncated"):
        open_image(make_png_with_declared_size(16_320, 12_240))


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF"])
def test_pillow_pixel_limit_is_overridden_and_restored(image_format, monkeypatch):
    content = encode_image(make_gradient(), image_format)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    with ThreadPoolExecutor(4) as pool:
        assert {image.size for image in pool.map(open_image, [content] * 40)} == {(96, 64)}
    assert Image.MAX_IMAGE_PIXELS == 10
