"""Decodes images and cuts them into keyed pieces, remembering the files that it saw last."""

from __future__ import annotations

import threading
from collections import OrderedDict
from hashlib import sha256

import numpy as np

from mmcore.family import Family
from mmcore.inputs.images import RawImage
from mmcore.plugin import ImagePlan
from mmcore.worker.step import Piece, PlacedImage

_REMEMBERED_BYTES = 128 << 20  # each turn of a conversation brings its images again


class ImageCutter:
    def __init__(self, family: Family) -> None:
        self._family = family
        self._recent: OrderedDict[tuple[bytes, bytes], list[Piece]] = OrderedDict()
        self._recent_bytes = 0
        self._lock = threading.Lock()

    def place(self, image: RawImage, plan: ImagePlan, start: int) -> PlacedImage:
        layout = sha256(repr(plan).encode()).digest()
        pieces = self._recall((image.digest, layout)) if image.digest else None
        if pieces is None:
            pieces = self._cut(image, plan)
            if image.digest:
                self._remember((image.digest, layout), pieces)
        key = sha256(b"".join([layout, *(piece.key for piece in pieces)])).digest()
        return PlacedImage(key, start, plan, pieces)

    def _cut(self, image: RawImage, plan: ImagePlan) -> list[Piece]:
        pieces = []
        cut = self._family.cut_image(image.decode(), plan)
        for pixels, planned in zip(map(np.ascontiguousarray, cut), plan.pieces, strict=True):
            digest = sha256(repr((pixels.shape, pixels.dtype.str, planned)).encode())
            digest.update(pixels.data)
            pieces.append(Piece(digest.digest(), pixels, planned.cost, planned.rows))
        return pieces

    def _recall(self, key: tuple[bytes, bytes]) -> list[Piece] | None:
        with self._lock:
            if key in self._recent:
                self._recent.move_to_end(key)
            return self._recent.get(key)

    def _remember(self, key: tuple[bytes, bytes], pieces: list[Piece]) -> None:
        with self._lock:
            if key not in self._recent:
                self._recent[key] = pieces
                self._recent_bytes += _size(pieces)
            while self._recent_bytes > _REMEMBERED_BYTES:
                self._recent_bytes -= _size(self._recent.popitem(last=False)[1])


def _size(pieces: list[Piece]) -> int:
    return sum(piece.pixels.nbytes for piece in pieces)
