"""`resize` gives Pillow's bytes and `resize_frame` torch's, with the native code or without."""

import random
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from PIL import Image

from mmcore.plugin import resize, resize_frame, resizing

NATIVE = [Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS]
SIDES = [1, 2, 3, 15, 16, 17, 21, 22, 64, 100, 333]


def noise(width, height, levels=range(256)):
    values = np.random.default_rng(width * height).choice(levels, (height, width, 3))
    return values.astype(np.uint8)


def pillows(pixels, size, resample):
    return np.asarray(Image.fromarray(pixels).resize(size, resample))


@pytest.fixture
def fresh_library():
    resizing._library_for.cache_clear()
    yield
    resizing._library_for.cache_clear()


@pytest.mark.parametrize("resample", [*NATIVE, Image.Resampling.NEAREST, Image.Resampling.BOX])
@pytest.mark.parametrize("levels", [range(256), (0, 255)], ids=["noise", "overshooting"])
def test_any_size_to_any_other(resample, levels):
    pick = random.Random(int(resample))
    for _ in range(150):
        width, height, *size = pick.choices(SIDES, k=4)
        pixels = noise(width, height, levels)
        expected = pillows(pixels, size, resample)

        assert np.array_equal(resize(pixels, size, resample), expected), (width, height, size)
        assert np.array_equal(resize(Image.fromarray(pixels), size, resample), expected)


@pytest.mark.parametrize(
    ("before", "after"),
    [((1601, 403), (2048, 516)), ((40_000, 35), (512, 20)), ((5, 2000), (2, 700))],
    ids=["several bands", "very wide", "very tall"],
)
def test_large_and_thin_images(before, after):
    pixels = noise(*before)

    for resample in NATIVE:
        ours = resize(Image.fromarray(pixels), after, resample)
        assert np.array_equal(ours, pillows(pixels, after, resample))


@pytest.mark.parametrize(
    "view",
    [lambda x: x[::-1, 3::2], lambda x: x[..., 0], lambda x: np.dstack([x, x[..., :1]])],
    ids=["strided", "grey", "with alpha"],
)
@pytest.mark.parametrize("size", [(50, 40), (29, 40)])
def test_other_layouts(view, size):
    pixels = view(noise(61, 33))

    assert np.array_equal(resize(pixels, size, NATIVE[1]), pillows(pixels, size, NATIVE[1]))


def test_an_empty_size_is_refused():
    with pytest.raises(ValueError, match="must be > 0"):
        resize(noise(4, 4), (0, 3), NATIVE[0])


@pytest.mark.skipif(not find_spec("mmcore.plugin._resizing"), reason="built without a compiler")
@pytest.mark.parametrize("resample", NATIVE)
def test_a_photo_does_not_go_through_pillow(resample, monkeypatch):
    pixels = noise(160, 120)
    expected = resize(pixels, (205, 154), resample)
    monkeypatch.setattr(Image.Image, "resize", None)

    assert np.array_equal(resize(pixels, (205, 154), resample), expected)


def test_a_pillow_that_rounds_otherwise_does_the_work_itself(monkeypatch, fresh_library):
    real = Image.Image.resize
    monkeypatch.setattr(Image.Image, "resize", lambda *given: real(*given).point(lambda v: v ^ 1))
    pixels = noise(40, 30)

    assert np.array_equal(resize(pixels, (64, 48), 1), pillows(pixels, (64, 48), 1))


@pytest.mark.parametrize("resample", NATIVE)
@pytest.mark.parametrize("native", [True, False], ids=["native", "numpy"])
def test_a_frame_gets_the_bytes_of_torchs_resampling(resample, native, monkeypatch):
    if not native:
        monkeypatch.setattr(resizing, "_library_for", lambda _: None)
    pick = random.Random(int(resample))
    for width, height, *size in [
        (640, 360, 512, 512),
        *(pick.choices(SIDES[1:], k=4) for _ in range(60)),
    ]:
        pixels = noise(width, height)
        expected = torch.nn.functional.interpolate(
            torch.from_numpy(pixels).permute(2, 0, 1)[None].contiguous(),
            size[::-1],
            mode=resample.name.lower(),
            antialias=True,
        )

        found = resize_frame(Image.fromarray(pixels), tuple(size), resample)

        assert np.array_equal(found, expected[0].permute(1, 2, 0)), (width, height, size)
