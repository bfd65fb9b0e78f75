"""The work that parses a file: count its pages, plan an image, and cut or preview it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

from mmcore.args import EngineArgs
from mmcore.family import Family
from mmcore.inputs.colour import WHITE, Colour
from mmcore.inputs.documents import Document
from mmcore.inputs.images import RawImage, count_pages
from mmcore.inputs.pieces import as_jpeg, keyed_pieces, plan_digest
from mmcore.inputs.video_work import LocalVideoWork, VideoWork
from mmcore.plugin import ImageOptions, ImagePlan
from mmcore.step import Piece

_THUMBNAIL_SIZE = 1024


@dataclass(frozen=True)
class ImageInfo:
    pixels: int
    plan: ImagePlan
    plan_digest: bytes
    background: Colour = WHITE


class ImageWork(VideoWork, Protocol):
    def count_pages(self, document: Document) -> int: ...

    def inspect(self, source: Any, number: int, options: ImageOptions) -> ImageInfo: ...

    def cut(self, source: Any, number: int, inspected: ImageInfo) -> list[Piece]: ...

    def thumbnail(self, source: Any, number: int, inspected: ImageInfo) -> bytes: ...


class LocalImageWork(LocalVideoWork):
    def __init__(self, args: EngineArgs, family: Family) -> None:
        super().__init__(args, family)
        self._max_pixels = args.max_image_pixels

    def count_pages(self, document: Document) -> int:
        return count_pages(document)

    def inspect(self, source: Any, number: int, options: ImageOptions) -> ImageInfo:
        width, height = RawImage(source, number, self._max_pixels).size
        plan = self._family.plan_image(width, height, options)
        return ImageInfo(width * height, plan, plan_digest(plan))

    def cut(self, source: Any, number: int, inspected: ImageInfo) -> list[Piece]:
        image = RawImage(source, number, self._max_pixels).decode(inspected.background)
        return keyed_pieces(self._family.cut_image(image, inspected.plan), inspected.plan)

    def thumbnail(self, source: Any, number: int, inspected: ImageInfo) -> bytes:
        """A JPEG of what `cut` would decode, so it fails on the same files."""
        image = RawImage(source, number, self._max_pixels).decode(inspected.background)
        return as_jpeg(image, _THUMBNAIL_SIZE)
