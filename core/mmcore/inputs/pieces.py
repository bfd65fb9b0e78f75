"""What images and videos both end as: pieces keyed by their content, and thumbnails."""

from __future__ import annotations

import io
from collections.abc import Sequence
from hashlib import sha256

import numpy as np
from PIL.Image import Image

from mmcore.plugin import ImagePlan, Pixels
from mmcore.step import Piece, PlacedImage


def keyed_pieces(cut: Sequence[Pixels], plan: ImagePlan) -> list[Piece]:
    pieces = []
    for pixels, planned in zip(map(np.ascontiguousarray, cut), plan.pieces, strict=True):
        digest = sha256(repr((pixels.shape, pixels.dtype.str, planned)).encode())
        digest.update(pixels.data)
        pieces.append(Piece(digest.digest(), pixels, planned.cost, planned.rows))
    return pieces


def plan_digest(plan: ImagePlan) -> bytes:
    return sha256(repr(plan).encode()).digest()


def placed(plan: ImagePlan, digest: bytes, start: int, pieces: Sequence[Piece]) -> PlacedImage:
    """`digest` is the plan's."""
    key = sha256(b"".join([digest, *(piece.key for piece in pieces)])).digest()
    return PlacedImage(key, start, plan, pieces)


def settings_digest(*settings: object) -> bytes:
    return sha256(ascii(settings).encode()).digest()


def as_jpeg(image: Image, size: int) -> bytes:
    """It shrinks `image` itself."""
    image.thumbnail((size, size))
    image.save(jpeg := io.BytesIO(), "JPEG", quality=85)
    return jpeg.getvalue()
