"""Opens an image from its header, and decodes it later to what a viewer would show."""

from __future__ import annotations

import io
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import islice
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from mmcore.errors import InvalidRequest
from mmcore.inputs import pdf, tiff
from mmcore.inputs.colour import WHITE, Colour, to_srgb
from mmcore.inputs.documents import Document, HashedFile, title
from mmcore.inputs.formats import format_of, image_formats
from mmcore.inputs.video_files import video_type

_LONGEST_SIDE = 1 << 18  # resizing needs memory in proportion to a side, however thin the image
_PNG_DEPTH_OFFSET = 24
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
_NOT_IMAGES = {
    b"<html": "an HTML page",
    b"<!doctype html": "an HTML page",
    b"<svg": "an SVG drawing",
    b"%pdf-": "a PDF document, which belongs in a `file` part",
}
_callers_images = threading.Lock()  # a lazily opened image must not be loaded by two threads


class RawImage:
    """`source` is a file, a page, a PIL image or an array; `number` counts from 1."""

    def __init__(self, source: Any, number: int, max_pixels: int) -> None:
        self._name, self._max_pixels = title(source, number), max_pixels
        if type(source) is HashedFile:
            source = source.data
        if Image.MAX_IMAGE_PIXELS and max_pixels > Image.MAX_IMAGE_PIXELS:
            Image.MAX_IMAGE_PIXELS = max_pixels  # Pillow's own limit is below a phone's photos
        with self._explaining_failure():
            if hasattr(source, "__array__") and not isinstance(source, Image.Image):
                source = _from_array(np.asarray(source))
            if not isinstance(source, bytes | Document | Image.Image):
                raise InvalidRequest(
                    f"{self._name} is a {type(source).__name__}. Give a PIL image, as from "
                    f"PIL.Image.open(path), a uint8 array or a file's bytes."
                )
            self._source = source
            if isinstance(source, Document) and source.is_pdf:
                self.size = pdf.page_size(source, max_pixels)
                return
            image = self._open()
            self._opened: Image.Image | None = image
            self._check_size(*image.size)
            if image is source and image.format == "PNG":
                with _callers_images:  # reading its tag would load it, and swallow any damage
                    image.load()
            with _callers_images if image is source else nullcontext():
                self._orientation = _orientation(image, source)
                is_sideways = self._orientation in _SIDEWAYS
                self.size = self._decoded_size = image.size[::-1] if is_sideways else image.size
                if isinstance(image, TiffImageFile):
                    self.size = tiff.true_size(image, max_pixels)

    def decode(self, background: Colour = WHITE) -> Image.Image:
        """Upright sRGB; the first frame of an animation."""
        with self._explaining_failure():
            if isinstance(self._source, Document) and self._source.is_pdf:
                return pdf.render(self._source, self._max_pixels)
            # Not kept, so that its memory is freed as soon as it has been converted.
            image, self._opened = self._opened or self._open(), None
            if image is self._source:
                with _callers_images:
                    image.load()
            image.load()
            if image.format == "PNG" and isinstance(self._source, bytes):
                _scale_colour_key(image, depth=self._source[_PNG_DEPTH_OFFSET])
            image = to_srgb(image, background)
            if self._orientation in _TO_UPRIGHT:
                image = image.transpose(_TO_UPRIGHT[self._orientation])
            if image.size != self._decoded_size:
                raise ValueError("its pixels do not have the size that its header states")
            return image if image.size == self.size else image.resize(self.size)

    def _open(self) -> Image.Image:
        if isinstance(self._source, Image.Image):
            return self._source
        if isinstance(self._source, Document):
            return next(islice(tiff.pages(self._source.data), self._source.index, None))
        if format_of(self._source) == "TIFF":
            return next(tiff.pages(self._source))
        return Image.open(io.BytesIO(self._source), formats=image_formats())

    def _check_size(self, width: int, height: int) -> None:
        if not (width and height):
            raise InvalidRequest(f"{self._name} has no pixels.")
        if width * height > self._max_pixels:
            raise Image.DecompressionBombError
        if max(width, height) > _LONGEST_SIDE:
            raise InvalidRequest(f"{self._name} has a side over {_LONGEST_SIDE} pixels. Crop it.")

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except (InvalidRequest, MemoryError):
            raise
        except Image.DecompressionBombError:
            raise InvalidRequest(
                f"{self._name} has more than {self._max_pixels:,} pixels. Scale it down, or "
                f"restart with a larger --max-image-pixels."
            ) from None
        except UnidentifiedImageError:
            raise InvalidRequest(
                f"{self._name} is not an image file{_what_instead(self._source)}. Send one of: "
                f"{', '.join(image_formats())}."
            ) from None
        except Exception as error:  # decoders raise many kinds on damaged files
            raise InvalidRequest(f"{self._name} is damaged or cannot be read: {error}") from error


def count_pages(document: Document) -> int:
    if document.is_pdf:
        return pdf.count_pages(document)
    count = 0
    try:
        for _ in tiff.pages(document.data):
            count += 1
    except Exception:  # the damaged page counts, and says why when it is read
        return count + 1
    return count


def _what_instead(source: Any) -> str:
    head = (source.data if isinstance(source, Document) else source)[:1024]
    if not (start := head.lower()):
        return ": it is empty"
    if video_type(head):
        return " but a video, which belongs in a video_url part"
    found = next((name for mark, name in _NOT_IMAGES.items() if mark in start), None)
    return f" but {found}" if found else ", or its header is damaged"


def _from_array(array: np.ndarray[Any, Any]) -> Image.Image:
    if array.ndim == 3 and array.shape[0] in (1, 3) and array.shape[2] not in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _orientation(image: Image.Image, source: Any) -> int:
    if image.format == "TIFF":  # Pillow turns these itself
        return 1
    try:
        if image.format == "PNG" and isinstance(source, bytes):
            # Pillow would decode the pixels to see whether the tag comes after them.
            image.info.setdefault("exif", _png_chunk(source, b"eXIf"))
            if not image.info["exif"]:
                del image.info["exif"]
            exif = Image.Image.getexif(image)
        else:
            exif = image.getexif()
        return int(exif.get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers ignore a broken tag too
        return 1


def _scale_colour_key(image: Image.Image, depth: int) -> None:
    """Pillow scales a PNG's pixels to 8 bits, but not the colour that stands for transparent."""
    key = image.info.get("transparency")
    if key and image.mode == "L" and depth in (2, 4) and key < 2**depth:
        image.info["transparency"] = key * 255 // (2**depth - 1)
    elif key and image.mode == "RGB" and depth == 16:
        image.info["transparency"] = tuple(level >> 8 for level in key)


def _png_chunk(data: bytes, wanted: bytes) -> bytes:
    offset = 8
    while offset + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, offset)
        if kind == b"IEND" or not kind.isalpha():
            break
        if kind == wanted:
            return data[offset + 8 : offset + 8 + length]
        offset += length + 12
    return b""
