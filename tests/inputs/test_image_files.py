"""Whatever the file, the model sees what a viewer shows."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms

from mmcore import EngineArgs, InvalidRequest
from mmcore.inputs.images import RawImage
from support.chats import encoded, picture

pillow_heif.register_heif_opener()

LIMIT = EngineArgs().max_image_pixels
CORNERS = np.array([[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [220, 220, 220]]], np.uint8)
PIXELS = CORNERS.repeat(32, axis=0).repeat(48, axis=1)
CONTAINERS = ["JPEG", "MPO", "PNG", "WEBP", "GIF", "BMP", "TIFF", "HEIF", "AVIF"]
# From the Exif standard: how to show the stored rows and columns.
UPRIGHT = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: a.swapaxes(0, 1)[:, ::-1],
    7: lambda a: a.swapaxes(0, 1)[::-1, ::-1],
    8: lambda a: a.swapaxes(0, 1)[::-1],
}


@pytest.fixture(params=["file", "opened", "loaded"])
def seen(request):
    """Decodes a file as the server does, or as the library does a caller's PIL image."""

    def see(data):
        source = data if request.param == "file" else Image.open(io.BytesIO(data))
        if request.param == "loaded":
            source.load()
        return decoded(source)

    return see


def decoded(source, limit=LIMIT):
    raw = RawImage(source, 1, limit)
    image = raw.decode()
    assert (image.mode, image.size) == ("RGB", raw.size)
    return np.asarray(image).astype(int)


def assert_same_corners(actual, expected):
    assert actual.shape == expected.shape
    corners = np.ix_([8, -8], [8, -8])
    assert np.abs(actual[corners] - expected[corners]).max() <= 8  # lossy containers


def saved(image, format, **options):
    if format == "MPO":
        options |= {"save_all": True, "append_images": [Image.new("RGB", (20, 20))]}
    return encoded(image, format, **options)


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


def chunk(kind, data=b""):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(size, depth, colour_type, row, before=b"", after=b""):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", *size, depth, colour_type, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(b"\0" + row))
    return b"\x89PNG\r\n\x1a\n" + header + before + pixels + after + chunk(b"IEND")


def linear_profile(space):
    """An ICC profile with gamma 1, of grey or of sRGB's primaries."""

    def xyz(*values):
        return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(v * 65536) for v in values))

    curve, white = b"curv" + bytes(8), xyz(0.9642, 1, 0.8249)
    tags = {b"wtpt": white, b"kTRC": curve}
    if space == b"RGB ":
        tags = {b"wtpt": white, b"rTRC": curve, b"gTRC": curve, b"bTRC": curve}
        tags[b"rXYZ"] = xyz(0.4361, 0.2225, 0.0139)
        tags[b"gXYZ"] = xyz(0.3851, 0.7169, 0.0971)
        tags[b"bXYZ"] = xyz(0.1431, 0.0606, 0.7141)
    table, body, start = struct.pack(">I", len(tags)), b"", 132 + 12 * len(tags)
    for name, data in tags.items():
        table += name + struct.pack(">II", start + len(body), len(data))
        body += data
    header = struct.pack(">I4xI", start + len(body), 0x02100000) + b"mntr" + space + b"XYZ "
    header = (header + bytes(12) + b"acsp").ljust(68, b"\0") + white[8:]
    return header.ljust(128, b"\0") + table + body


def srgb_of_linear(level):
    return 255 * (1.055 * (level / 255) ** (1 / 2.4) - 0.055)


@pytest.mark.parametrize("format", CONTAINERS)
def test_every_container(seen, format):
    assert_same_corners(seen(saved(Image.fromarray(PIXELS), format)), PIXELS)


@pytest.mark.parametrize("format", ["JPEG", "MPO", "PNG", "WEBP", "TIFF", "HEIF", "AVIF"])
def test_every_orientation(seen, format):
    for orientation, upright in UPRIGHT.items():
        data = saved(Image.fromarray(PIXELS), format, exif=exif(orientation))

        assert_same_corners(seen(data), upright(PIXELS))


def test_a_png_may_give_its_orientation_after_its_pixels(seen):
    tag = chunk(b"eXIf", exif(8).removeprefix(b"Exif\0\0"))

    assert seen(png((2, 1), 8, 0, b"\1\2", after=tag))[..., 0].tolist() == [[2], [1]]
    assert seen(png((2, 1), 8, 0, b"\1\2") + tag)[..., 0].tolist() == [[1, 2]]


@pytest.mark.parametrize("tags", [exif(0), exif(9), b"Exif\0\0nonsense"])
def test_a_meaningless_orientation_is_ignored(seen, tags):
    assert_same_corners(seen(encoded(Image.fromarray(PIXELS), "JPEG", exif=tags)), PIXELS)


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "TIFF", "AVIF"])
def test_an_animation_gives_its_first_frame(seen, format):
    later = [Image.fromarray(255 - PIXELS)]
    data = encoded(Image.fromarray(PIXELS), format, save_all=True, append_images=later)

    assert_same_corners(seen(data), PIXELS)


@pytest.mark.parametrize(
    ("format", "mode", "stored", "shown"),
    [
        *((format, "L", 90, (90, 90, 90)) for format in CONTAINERS),
        *((format, "1", 1, (255, 255, 255)) for format in ("PNG", "BMP", "TIFF")),
        *((format, "CMYK", (0, 255, 255, 0), (255, 0, 0)) for format in ("JPEG", "TIFF")),
        *((format, "P", (9, 99, 199), (9, 99, 199)) for format in ("PNG", "GIF", "BMP", "TIFF")),
        *((format, "I;16", 0x4040, (64, 64, 64)) for format in ("PNG", "TIFF", "HEIF")),
        *((f, "RGBA", (0, 0, 0, 0), (255, 255, 255)) for f in ("PNG", "WEBP", "GIF", "AVIF")),
        *((f, "RGBA", (255, 0, 0, 51), (255, 204, 204)) for f in ("PNG", "TIFF", "HEIF", "AVIF")),
        *((format, "LA", (0, 51), (204, 204, 204)) for format in ("PNG", "TIFF")),
        ("TIFF", "YCbCr", (76, 85, 255), (255, 0, 0)),
        ("TIFF", "LAB", (128, 128, 128), (119, 119, 119)),
        ("TIFF", "F", 0.25, (64, 64, 64)),
        ("TIFF", "I", 0x4040, (64, 64, 64)),
    ],
)
def test_every_colour_mode(seen, format, mode, stored, shown):
    options = {"compression": "tiff_lzw"} if format == "TIFF" else {}

    pixels = seen(saved(Image.new(mode, (16, 16), stored), format, **options))

    assert pixels[8, 8] == pytest.approx(shown, abs=3)


@pytest.mark.parametrize(
    ("mode", "stored", "shown"),
    [
        ("RGBa", (51, 0, 0, 51), (255, 204, 204)),
        ("La", (0, 51), (204, 204, 204)),
        ("PA", (0, 51), (204, 204, 204)),
        ("RGBA", (0, 0, 0, 51), (204, 204, 204)),
        ("RGBX", (1, 2, 3, 0), (1, 2, 3)),
        ("HSV", (0, 255, 255), (255, 0, 0)),
        ("I;16B", 0x4040, (64, 64, 64)),
        ("F", 200.0, (200, 200, 200)),
    ],
)
def test_a_callers_image_of_any_mode_is_read_and_left_unchanged(mode, stored, shown):
    image = Image.new(mode, (2, 2), stored)
    before = image.tobytes()

    assert decoded(image)[0, 0] == pytest.approx(shown, abs=1)
    assert (image.mode, image.tobytes()) == (mode, before)


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "clear", "shown"),
    [
        (1, 0, b"\x40", b"\0\0", [255, 255]),
        (2, 0, b"\x60", b"\0\1", [255, 170]),
        (4, 0, b"\x12", b"\0\1", [255, 34]),
        (8, 0, b"\1\2", b"\0\1", [255, 2]),
        (16, 0, b"\x10\x10\x20\x20", b"\x10\x10", [255, 32]),
        (8, 2, b"\1\1\1\2\2\2", b"\0\1" * 3, [255, 2]),
        (16, 2, b"\x10\x20" * 3 + b"\x20" * 6, b"\x10\x20" * 3, [255, 32]),
        (8, 3, b"\0\1", b"\0\xcc", [255, 51]),
        (16, 4, bytes(4) + b"\x20\x20\xff\xff", b"", [255, 32]),
        (16, 6, bytes(8) + b"\x20" * 6 + b"\xff\xff", b"", [255, 32]),
    ],
)
def test_png_transparency_at_every_depth(depth, colour_type, row, clear, shown):
    before = chunk(b"PLTE", bytes(6)) if colour_type == 3 else b""
    before += chunk(b"tRNS", clear) if clear else b""

    assert decoded(png((2, 1), depth, colour_type, row, before))[0, :, 0].tolist() == shown


@pytest.mark.parametrize(
    ("value", "channels", "options", "shown"),
    [
        (np.uint16(0x4040), (), {"byteorder": ">"}, 64),
        (np.uint16(0x4040), (3,), {"photometric": "rgb"}, 64),
        (np.uint16(0x4040), (), {"photometric": "miniswhite"}, 191),
        (np.uint8(64), (), {"photometric": "miniswhite"}, 191),
        (np.float32(0.25), (), {"photometric": "miniswhite"}, 191),
    ],
)
def test_tiffs_as_instruments_write_them(seen, value, channels, options, shown):
    file = io.BytesIO()
    tifffile.imwrite(file, np.full((8, 8, *channels), value), **options)

    assert seen(file.getvalue())[0, 0].tolist() == [shown] * 3


@pytest.mark.parametrize(
    ("format", "mode", "options"),
    [
        *((format, "RGB", {}) for format in CONTAINERS if format not in ("GIF", "BMP")),
        *(("PNG", mode, {}) for mode in ("RGBA", "P", "L", "LA")),
        ("PNG", "L", {"transparency": 1}),
        ("JPEG", "L", {}),
    ],
)
def test_a_colour_profile_is_applied(seen, format, mode, options):
    grey = mode.startswith("L")
    image = Image.new("RGB", (16, 16), (102,) * 3 if grey else (51, 102, 204)).convert(mode)
    profile = linear_profile(b"GRAY" if grey else b"RGB ")

    pixels = seen(saved(image, format, icc_profile=profile, **options))

    expected = srgb_of_linear(np.array(image.convert("RGB").getpixel((0, 0))))
    assert pixels[8, 8] == pytest.approx(expected, abs=4)


@pytest.mark.parametrize(
    "profile",
    [
        ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(),
        linear_profile(b"GRAY"),
        b"?",
    ],
    ids=["sRGB", "unsuitable", "broken"],
)
def test_other_profiles_change_no_pixel(seen, profile):
    assert np.array_equal(seen(encoded(picture(), icc_profile=profile)), picture())


@pytest.mark.parametrize("format", [format for format in CONTAINERS if format != "MPO"])
def test_a_file_cut_short_is_refused(format):
    with pytest.raises(InvalidRequest, match=r"Image 1 .*damaged"):
        decoded(saved(picture(), format)[:-128])


def test_a_callers_damaged_png_is_refused():
    data = bytearray(encoded(picture()))
    data[41:43] = b"\xff\xff"  # where the compressed pixels begin

    with pytest.raises(InvalidRequest, match="damaged"):
        decoded(Image.open(io.BytesIO(data)))


@pytest.mark.parametrize(
    ("data", "why"),
    [(b"", "empty"), (b"<!DOCTYPE html>", "HTML"), (b"<svg/>", "SVG"), (b"%PDF-1.7", "PDF")],
)
def test_another_kind_of_file_is_named(data, why):
    with pytest.raises(InvalidRequest, match=f"not an image.*{why}"):
        decoded(data)


@pytest.mark.parametrize("format", CONTAINERS)
def test_the_pixel_limit_is_checked_before_decoding(format):
    data = saved(Image.fromarray(PIXELS), format)

    assert RawImage(data, 1, 96 * 64).size == (96, 64)
    with pytest.raises(InvalidRequest, match="--max-image-pixels"):
        RawImage(data, 1, 96 * 64 - 1)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(16_001, 16_000), (60_000, 60_000), (2**31 - 1, 1), (10**6, 1)])
def test_a_bomb_is_refused_from_its_header(size):
    with pytest.raises(InvalidRequest, match=r"--max-image-pixels|a side over"):
        RawImage(png(size, 8, 0, b""), 1, LIMIT)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", CONTAINERS)
def test_a_mutated_file_is_decoded_or_refused(format):
    original = saved(picture(size=(24, 16)), format, exif=exif(6))
    edit = st.tuples(st.integers(0, len(original)), st.integers(0, 4), st.binary(max_size=4))

    @settings(max_examples=100)
    @given(st.lists(edit, min_size=1, max_size=3))
    def check(edits):
        data = bytearray(original)
        for start, length, new in edits:
            data[start : start + length] = new
        try:
            decoded(bytes(data), limit=10**6)
        except InvalidRequest as error:
            assert str(error).startswith("Image 1 ")

    check()


@pytest.mark.filterwarnings("ignore")
@given(st.lists(st.tuples(st.sampled_from([b"abCd", b"prVt"]), st.binary())), st.binary())
def test_a_late_orientation_is_found_among_any_chunks(others, trailer):
    after = b"".join(chunk(*other) for other in others)
    tag = chunk(b"eXIf", exif(6).removeprefix(b"Exif\0\0"))

    assert RawImage(png((2, 1), 8, 0, b"ab", after=after + tag) + trailer, 1, 9).size == (1, 2)
    assert RawImage(png((2, 1), 8, 0, b"ab", after=after) + trailer + tag, 1, 9).size == (2, 1)
