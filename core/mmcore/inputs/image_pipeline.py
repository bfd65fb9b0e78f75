"""Takes images from their sources to keyed pieces, remembering the files that it saw last."""

from __future__ import annotations

import threading
from dataclasses import dataclass, replace
from typing import Any

from mmcore.inputs.budget import Budget, Reservations
from mmcore.inputs.colour import WHITE, Colour
from mmcore.inputs.documents import Document, HashedFile, hashed
from mmcore.inputs.formats import PAGED_FORMATS, format_of
from mmcore.inputs.image_work import ImageInfo, ImageWork
from mmcore.inputs.pieces import placed, settings_digest
from mmcore.lru import LRUCache
from mmcore.plugin import ImageOptions, ImagePlan
from mmcore.step import Piece, PlacedImage

# Each turn of a conversation brings its images again.
_REMEMBERED_BYTES = 128 << 20
_REMEMBERED_FILES = 256


@dataclass(frozen=True)
class PlannedImage:
    source: Any
    number: int
    inspected: ImageInfo
    file_key: bytes | None  # of the file's bytes and the options
    start: int = 0

    @property
    def plan(self) -> ImagePlan:
        return self.inspected.plan


class ImagePipeline:
    def __init__(self, work: ImageWork, max_pixels: int) -> None:
        self._work = work
        self.decoding = Budget(max_pixels * 5 // 4)  # one of the largest, and small ones beside it
        self._recent: LRUCache[bytes | None, tuple[ImageInfo, list[Piece]]] = LRUCache(
            _REMEMBERED_FILES, _REMEMBERED_BYTES
        )
        self._page_counts: LRUCache[bytes, int] = LRUCache(_REMEMBERED_FILES)
        self._lock = threading.Lock()

    def open_file(self, data: bytes, name: str) -> tuple[Document | None, int]:
        """The document and its number of pages, or (None, 1) if the file is a single image."""
        kind = format_of(data)
        if kind not in PAGED_FORMATS:
            return None, 1
        document = Document.of(data, name)
        with self._lock:
            count = self._page_counts.get(document.digest)
        count = count or self._work.count_pages(document)
        with self._lock:
            self._page_counts.put(document.digest, count)
        return (document if kind == "PDF" or count > 1 else None), count

    def plan(
        self, source: Any, number: int, options: ImageOptions, background: Colour = WHITE
    ) -> PlannedImage:
        source, key = hashed(source), None
        if isinstance(source, HashedFile):
            page = [source.page] if isinstance(source, Document) else []
            key = source.digest + settings_digest(options, background, *page)
        known = self._recall(key)
        inspected = known[0] if known else self._work.inspect(source, number, options)
        return PlannedImage(source, number, replace(inspected, background=background), key)

    def cut(self, image: PlannedImage, reservations: Reservations) -> PlacedImage:
        if known := self._recall(image.file_key):
            pieces = known[1]
        else:
            with reservations.using(self.decoding, image.inspected.pixels):
                pieces = self._work.cut(image.source, image.number, image.inspected)
            self._remember(image, pieces)
        return placed(image.plan, image.inspected.plan_digest, image.start, pieces)

    def thumbnail(self, image: PlannedImage, reservations: Reservations) -> bytes:
        with reservations.using(self.decoding, image.inspected.pixels):
            return self._work.thumbnail(image.source, image.number, image.inspected)

    def _recall(self, key: bytes | None) -> tuple[ImageInfo, list[Piece]] | None:
        with self._lock:
            return self._recent.get(key)

    def _remember(self, image: PlannedImage, pieces: list[Piece]) -> None:
        if image.file_key:
            size = sum(piece.pixels.nbytes for piece in pieces)
            with self._lock:
                self._recent.put(image.file_key, (image.inspected, pieces), size)
