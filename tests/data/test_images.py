"""Decoding, resizing and augmenting images."""

import io
import struct

import numpy as np
import pytest
import transformers
from helpers import encoded, noise_image
from PIL import Image, ImageOps, PngImagePlugin

from maskmill.core.settings import ImageSettings
from maskmill.data.images.augment import OPERATIONS, rand_augment
from maskmill.data.images.decoding import Unreadable, decode, resized_shape, to_rgb
from maskmill.data.images.patches import to_patches

ORIENTATION_TAG = 274  # in EXIF


@pytest.mark.parametrize(
    ("given", "resized", "patches"),
    [
        ((640, 480), (512, 384), 192),
        ((640, 427), (576, 384), 216),
        ((500, 334), (544, 384), 204),
        ((1920, 1080), (608, 352), 209),
        ((800, 500), (608, 384), 228),
        ((100, 100), (384, 384), 144),
        ((1000, 50), (608, 32), 19),
        ((1000, 49), (608, 32), 19),
    ],
)
def test_vilt_s_resize(given, resized, patches):
    assert resized_shape(*given, 384, 32) == resized
    assert resized_shape(*given[::-1], 384, 32) == resized[::-1]
    assert to_patches(Image.new("RGB", given), ImageSettings())[..., 0].size == patches


@pytest.mark.parametrize("size", [(500, 334), (77, 300)])
def test_patches_hold_the_pixels_of_transformers_processor(size):
    image = noise_image(*size)
    pixels = transformers.ViltImageProcessorPil()(image, return_tensors="pt").pixel_values[0]
    expected = pixels.unfold(1, 32, 32).unfold(2, 32, 32).permute(1, 2, 0, 3, 4).flatten(2)
    np.testing.assert_allclose(to_patches(image, ImageSettings()) / 127.5 - 1, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("mode", "value", "kind", "colour"),
    [
        ("L", 100, "JPEG", (100, 100, 100)),
        ("1", 1, "PNG", (255, 255, 255)),
        ("CMYK", (0, 255, 255, 0), "JPEG", (255, 0, 0)),
        ("RGBA", (10, 20, 30, 255), "PNG", (10, 20, 30)),
        ("RGBA", (0, 0, 0, 0), "PNG", (255, 255, 255)),
        ("LA", (0, 128), "PNG", (127, 127, 127)),
        ("I;16", 100 << 8, "PNG", (100, 100, 100)),
        ("I;16B", 100 << 8, "TIFF", (100, 100, 100)),
        ("I", 100 << 8, "TIFF", (100, 100, 100)),
        ("F", 0.4, "TIFF", (102, 102, 102)),
    ],
)
def test_other_modes_become_rgb(mode, value, kind, colour):
    image = decode(encoded(Image.new(mode, (8, 8), value), kind))
    assert image.mode == "RGB"
    assert image.getpixel((0, 0)) == pytest.approx(colour, abs=1)


def test_a_palette_s_colours_and_its_transparent_entry():
    image = Image.frombytes("P", (2, 1), b"\0\1")
    image.putpalette([9, 8, 7, 0, 0, 0])
    assert np.asarray(decode(encoded(image, transparency=1))).tolist() == [[[9, 8, 7], [255] * 3]]


def test_exif_turns_a_photo_upright():
    image = Image.new("L", (32, 16))
    exif = Image.Exif()
    image.paste(255, (0, 0, 16, 16))
    exif[ORIENTATION_TAG] = 6  # The stored left edge is the top.
    upright = decode(encoded(image, "JPEG", exif=exif))
    assert upright.size == (16, 32)
    assert upright.getpixel((8, 4)) == (255, 255, 255)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
def test_each_orientation_is_turned_as_pillow_turns_it(orientation, kind):
    exif = Image.Exif()
    exif[ORIENTATION_TAG] = orientation
    content = encoded(noise_image(4, 3), kind, exif=exif, lossless=True)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    assert np.array_equal(decode(content), expected)
    assert np.array_equal(to_rgb(decode(content)), expected)


@pytest.mark.parametrize(
    ("tag", "kind", "value"), [(282, 2, b"72\0\0"), (271, 5, b"\x08\0\0\0"), (271, 4, b"\7\0\0\0")]
)
def test_another_tag_of_the_wrong_type_does_not_stop_the_turn(tag, kind, value):
    odd = struct.pack("<HHI", tag, kind, 3 if kind == 2 else 1) + value
    turn = struct.pack("<HHII", ORIENTATION_TAG, 3, 1, 6)
    exif = b"Exif\0\0II*\0\x08\0\0\0\2\0" + odd + turn + bytes(4)
    assert decode(encoded(noise_image(32, 16), "JPEG", exif=exif)).size == (16, 32)


def test_large_metadata_is_no_fault():
    notes = PngImagePlugin.PngInfo()
    notes.add_itxt("XML:com.adobe.xmp", "x" * 10**7, zip=True)
    content = encoded(noise_image(4, 3), pnginfo=notes, icc_profile=bytes(10**7))
    assert decode(content).size == (4, 3)


@pytest.mark.parametrize(
    ("low", "high", "dtype", "kind"),
    [
        *((0, high, np.uint16, "PNG") for high in (255, 1023, 4095, 65535)),
        *((low, high, np.int32, "TIFF") for low, high in ((0, 255), (-1000, 3000), (0, 10**6))),
        *((0, high, np.float32, "TIFF") for high in (1, 255, 4095)),
    ],
)
def test_a_deep_image_keeps_its_contrast(low, high, dtype, kind):
    ramp = Image.fromarray(np.linspace(low, high, 256).astype(dtype)[None])
    assert abs(np.asarray(decode(encoded(ramp, kind)))[0, :, 0] - np.arange(256)).max() <= 1


def test_too_long_a_side_is_refused_from_the_header_alone():
    with pytest.raises(Unreadable, match="1,000,000 on a side"):
        decode(b"P5 1000001 1 255 ")


@pytest.mark.parametrize("size", [(1, 1), (5000, 1), (1, 5000)])
def test_a_very_thin_image_keeps_a_row_of_patches(size):
    patches = to_patches(decode(encoded(Image.new("RGB", size, "white"))), ImageSettings())
    assert patches.size > 0
    assert patches.min() == 255


@pytest.mark.parametrize("side", [10_001, 60_000])
def test_too_many_pixels_are_refused_from_the_header_alone(side):
    with pytest.raises(Unreadable, match="100,000,000 pixels"):
        decode(f"P5 {side} {side} 255 ".encode())


def ramp(operation):
    """Return the value to which an operation maps each grey level from 0 to 255."""
    image = Image.fromarray(np.arange(256, dtype=np.uint8)[None]).convert("RGB")
    return np.asarray(OPERATIONS[operation](image, 1))[0, :, 0].astype(int)


def test_randaugment_s_tone_curves():
    values = np.arange(256)
    added = np.minimum(values + 33, 255)
    assert len(OPERATIONS) == 14
    assert (ramp("posterize") == np.where(values < 128, 0, 128)).all()
    assert (ramp("solarize") == np.where(values < 77, values, 255 - values)).all()
    assert (ramp("solarize_add") == np.where(added < 128, added, 255 - added)).all()
    assert abs(ramp("brightness") - 0.64 * values).max() <= 1


@pytest.mark.parametrize(
    ("operation", "moved"),
    [
        ("translate_x", (70, 100)),
        ("translate_y", (100, 70)),
        ("shear_x", (91, 100)),
        ("shear_y", (100, 91)),
    ],
)
def test_randaugment_s_geometry(operation, moved):
    image = Image.new("RGB", (200, 200))
    image.putpixel((100, 100), (255, 255, 255))
    assert OPERATIONS[operation](image, 1).getbbox()[:2] == moved


def test_randaugment_draws_twice_with_replacement_and_a_coin_each():
    image = Image.new("RGB", (100, 10), "white")
    which = 12.5 / 14  # This draw selects translate_x, the 13th of the 14 operations.
    assert rand_augment(image, np.array([which, 0.1, which, 0.1])).getbbox() == (0, 0, 40, 10)
    assert rand_augment(image, np.array([which, 0.1, which, 0.9])).getbbox() == (30, 0, 100, 10)
