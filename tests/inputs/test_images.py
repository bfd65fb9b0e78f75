import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from mmcore import InvalidRequest
from mmcore.inputs.images import RawImage
from support.chats import encoded, picture


def seen(source):
    raw = RawImage(source, 1, 10**6)
    image = raw.decode()
    assert (image.mode, image.size) == ("RGB", raw.size)
    return np.asarray(image)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_image_is_turned_upright(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(picture(size=(24, 16)), format, exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))

    assert expected.shape[:2] == ((24, 16) if orientation > 4 else (16, 24))
    assert np.array_equal(seen(data), expected)
    assert np.array_equal(seen(Image.open(io.BytesIO(data))), expected)


def test_transparency_is_flattened_onto_white():
    image = Image.new("RGBA", (2, 1))
    image.putpixel((0, 0), (0, 0, 0, 255))

    assert seen(encoded(image)).tolist() == [[[0, 0, 0], [255, 255, 255]]]


def test_sixteen_bits_are_scaled_not_clipped():
    image = Image.fromarray(np.array([[0, 0x8080, 0xFFFF]], np.uint16))

    assert seen(encoded(image))[0, :, 0].tolist() == [0, 128, 255]


def test_arrays_are_taken_with_channels_first_or_last():
    pixels = np.asarray(picture())

    assert np.array_equal(seen(pixels), pixels)
    assert np.array_equal(seen(pixels.transpose(2, 0, 1)), pixels)


@pytest.mark.parametrize(
    ("source", "why"),
    [
        (b"<html>", "not an image"),
        (encoded(picture(), "JPEG")[:-128], "damaged"),
        ("photo.jpg", "PIL.Image.open"),
    ],
    ids=["html", "truncated", "path"],
)
def test_a_bad_image_is_refused_by_number(source, why):
    with pytest.raises(InvalidRequest, match=f"Image 2 .*{why}"):
        RawImage(source, 2, 10**6).decode()
