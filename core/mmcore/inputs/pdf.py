"""Counts, measures and renders the pages of a PDF, with pdfium."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from PIL import Image

from mmcore.errors import InvalidRequest
from mmcore.inputs.documents import Document, title

_PIXELS_PER_POINT = 2.0  # 144 dpi
_MOST_PIXELS = 8_000_000  # an A2 sheet
_LONGEST_SIDE = 1 << 14
_pdfium = threading.Lock()  # it is not thread-safe, even between documents


def count_pages(document: Document) -> int:
    with _opened(document) as pdf:
        return len(pdf)


def page_size(page: Document, max_pixels: int) -> tuple[int, int]:
    """Of what `render` returns. The page's content is not read."""
    with _opened(page) as pdf:
        points = pdf.get_page_size(page.index)
    return _in_pixels(points, _scale(points, max_pixels))


def render(page: Document, max_pixels: int) -> Image.Image:
    """As a viewer shows it: cropped, turned, on white, with annotations and filled-in fields."""
    with _opened(page) as pdf:
        pdf.init_forms()
        with closing(pdf[page.index]) as loaded:
            scale = _scale(loaded.get_size(), max_pixels)
            with closing(loaded.render(scale=scale)) as bitmap:
                image: Image.Image = bitmap.to_pil()  # a copy, since the bitmap is BGR
                return image


def _scale(points: tuple[float, float], max_pixels: int) -> float:
    limit = min(max_pixels, _MOST_PIXELS)
    fitting = math.sqrt(limit / math.prod(points))
    scale = min(_PIXELS_PER_POINT, fitting, _LONGEST_SIDE / max(points))
    while math.prod(_in_pixels(points, scale)) > limit:  # sides are rounded up
        scale *= 0.999
    return scale


def _in_pixels(points: tuple[float, float], scale: float) -> tuple[int, int]:
    return math.ceil(points[0] * scale), math.ceil(points[1] * scale)


@contextmanager
def _opened(document: Document) -> Iterator[Any]:
    import pypdfium2
    from pypdfium2 import raw

    name = title(document)
    with _pdfium:
        # PdfDocument would blame a file that has no pages for the previous file's error.
        handle = raw.FPDF_LoadMemDocument64(document.data, len(document.data), None)
        if not handle:
            if raw.FPDF_GetLastError() in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
                raise InvalidRequest(f"{name} is an encrypted PDF. Use a copy with no password.")
            raise InvalidRequest(f"{name} is a damaged or incomplete PDF. Export or copy it again.")
        with closing(pypdfium2.PdfDocument(handle)) as pdf:
            if not len(pdf):
                raise InvalidRequest(f"{name} is a PDF with no pages.")
            yield pdf
