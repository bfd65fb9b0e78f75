"""Opens an image from its header, and decodes it later to what a viewer would show."""

from __future__ import annotations

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from mmcore.errors import InvalidRequest

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_TURN = Image.Transpose
_TO_UPRIGHT = {
    2: _TURN.FLIP_LEFT_RIGHT,
    3: _TURN.ROTATE_180,
    4: _TURN.FLIP_TOP_BOTTOM,
    5: _TURN.TRANSPOSE,
    6: _TURN.ROTATE_270,
    7: _TURN.TRANSVERSE,
    8: _TURN.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)
_callers_images = threading.Lock()  # a lazily opened image must not be loaded by two threads


class RawImage:
    """`source` is a file's bytes, a PIL image or an array; `number` counts from 1."""

    def __init__(self, source: Any, number: int) -> None:
        self.name = f"Image {number}"
        self.digest: bytes | None = None
        with self._explaining_failure():
            if isinstance(source, bytes):
                self.digest = sha256(source).digest()
            elif hasattr(source, "__array__") and not isinstance(source, Image.Image):
                source = _from_array(np.asarray(source))
            elif not isinstance(source, Image.Image):
                raise InvalidRequest(
                    f"{self.name} is a {type(source).__name__}. Give a PIL image, as from "
                    f"PIL.Image.open(path), a uint8 array or a file's bytes."
                )
            self._source: bytes | Image.Image = source
            with _callers_images:
                image = self._open()
                turned = _orientation(image) in _SIDEWAYS
            self.size = (image.height, image.width) if turned else image.size
        if not all(self.size):
            raise InvalidRequest(f"{self.name} has no pixels.")

    def decode(self) -> Image.Image:
        """Upright RGB, with transparency flattened onto white."""
        with self._explaining_failure():
            image = self._open()
            if image is self._source:
                with _callers_images:
                    image.load()
            image.load()
            turn = _TO_UPRIGHT.get(_orientation(image))
            image = _to_rgb(image)
            return image if turn is None else image.transpose(turn)

    def _open(self) -> Image.Image:
        if isinstance(self._source, Image.Image):
            return self._source
        Image.init()
        return Image.open(
            io.BytesIO(self._source), formats=[f for f in _FORMATS if f in Image.OPEN]
        )

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except InvalidRequest:
            raise
        except UnidentifiedImageError:
            formats = ", ".join(_FORMATS)
            raise InvalidRequest(
                f"{self.name} is not an image file. Send one of: {formats}."
            ) from None
        except Exception as error:  # decoders raise many kinds on damaged files
            raise InvalidRequest(f"{self.name} is damaged or cannot be read: {error}") from error


def _from_array(array: np.ndarray[Any, Any]) -> Image.Image:
    if array.ndim == 3 and array.shape[0] in (1, 3) and array.shape[2] not in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these itself
        return 1
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers ignore a broken tag too
        return 1


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # converting would clip, not scale
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
