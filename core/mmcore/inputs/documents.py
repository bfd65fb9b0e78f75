"""Files with their digests: single images, and documents that may have pages (PDF and TIFF)."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from hashlib import sha256
from typing import Any

from mmcore.inputs.formats import format_of


@dataclass(frozen=True)
class HashedFile:
    data: bytes = field(repr=False)
    digest: bytes


def hashed(source: Any) -> Any:
    """A file's bytes as a HashedFile; any other source as it is."""
    return HashedFile(source, sha256(source).digest()) if isinstance(source, bytes) else source


@dataclass(frozen=True)
class Document(HashedFile):
    """A whole file, or one `page` of it, counted from 1. Its pages share its bytes and digest."""

    name: str  # can follow "Page 2 of"
    page: int | None = None

    @classmethod
    def of(cls, data: bytes, name: str) -> Document:
        return cls(data, sha256(data).digest(), name)

    @property
    def is_pdf(self) -> bool:
        return format_of(self.data) == "PDF"

    @property
    def index(self) -> int:
        return (self.page or 1) - 1

    def at(self, page: int) -> Document:
        return replace(self, page=page)


def title(source: Any, number: int = 1) -> str:
    """What begins a message about a request's image or document."""
    if not isinstance(source, Document):
        return f"Image {number}"
    if source.page is None:
        return source.name[0].upper() + source.name[1:]
    return f"Page {source.page} of {source.name}"
