"""Tells a file's format from its first bytes, without parsing it."""

from __future__ import annotations

import re
from contextlib import suppress
from functools import cache

from PIL import Image

HEAD_BYTES = 1024  # a PDF's signature may be anywhere in these
PAGED_FORMATS = ("PDF", "TIFF")

# Pillow has many more, some of which start other programs. JPEG includes MPO.
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")


@cache
def image_formats() -> tuple[str, ...]:
    Image.init()
    with suppress(ImportError):
        from pillow_heif import register_heif_opener

        register_heif_opener()
    return tuple(name for name in _IMAGE_FORMATS if name in Image.OPEN)


def format_of(data: bytes) -> str | None:
    """One of `image_formats`, or PDF."""
    head = data[:HEAD_BYTES]
    for name in image_formats():
        accepts = Image.OPEN[name][1]
        # A BMP's signature is two letters, which a text may begin with too.
        if accepts and accepts(head) and (name != "BMP" or b"\0" in head):
            return name
    return "PDF" if re.search(rb"%PDF-\d", head) else None
