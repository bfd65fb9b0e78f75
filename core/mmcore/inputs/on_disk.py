"""Keeps a large video on disk, where its decoder reads only the parts that it needs."""

from __future__ import annotations

import io
import os
import tempfile
import weakref
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import IO

from mmcore.errors import Overloaded
from mmcore.inputs.documents import HashedFile
from mmcore.inputs.formats import HEAD_BYTES, format_of
from mmcore.shared_memory import SharedBuffer

PART_BYTES = 1 << 20  # read or written at a time; a smaller file stays in memory


@dataclass(frozen=True)
class FileOnDisk(HashedFile):
    """`data` is empty. An image worker is sent the descriptor, and no copy."""

    content: SharedBuffer = field(repr=False)

    @classmethod
    def of(cls, file: IO[bytes], size: int, digest: bytes) -> FileOnDisk:
        # Workers keep `data` by digest, so it must differ from that of the same file in memory.
        return cls(b"", b"on disk" + digest, SharedBuffer.adopt(os.dup(file.fileno()), size))


class Spool:
    """Gathers a file's parts. With `to_disk`, a large one goes to a nameless temporary file.

    That copy is private, so nobody can change it between its hashing and its decoding.
    """

    def __init__(self, *, to_disk: bool) -> None:
        self._to_disk, self._parts, self._hash = to_disk, list[bytes](), sha256()
        self._file: IO[bytes] | None = None
        self.size = self._written = 0

    @property
    def is_full(self) -> bool:
        """Whether to call `flush`, which may block."""
        return self._to_disk and self.size - self._written >= PART_BYTES

    def add(self, part: bytes) -> None:
        self._parts.append(part)
        self.size += len(part)

    def joined(self) -> bytes:
        """What is still in memory."""
        self._parts = [b"".join(self._parts)]
        return self._parts[0]

    def flush(self) -> None:
        data = self.joined()
        if self._file is None and _is_read_whole(data):
            self._to_disk = False
            return
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            rest = memoryview(data)
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            raise Overloaded(
                f"A video cannot be kept in the temporary folder: {error.strerror}. Make room "
                f"there, or restart with another TMPDIR."
            ) from None
        self._hash.update(data)
        self._parts, self._written = [], self.size

    def finish(self) -> bytes | FileOnDisk:
        if self.is_full or self._file:
            self.flush()
        if self._file is None:
            return self.joined()
        with self._file:
            return FileOnDisk.of(self._file, self.size, self._hash.digest())


def in_place(path: Path) -> FileOnDisk | None:
    """For the user's own file, which needs no copy. None if it is small, or is read whole."""
    with path.open("rb") as file:
        if len(part := file.read(PART_BYTES)) < PART_BYTES or _is_read_whole(part):
            return None
        digest = sha256(part)
        while part := file.read(PART_BYTES):
            digest.update(part)
        return FileOnDisk.of(file, file.tell(), digest.digest())


def _is_read_whole(start: bytes) -> bool:
    """Animations are decoded from their first frame, and from memory."""
    return format_of(start[:HEAD_BYTES]) is not None


class FileView(io.RawIOBase):
    """Reads and slices a file by position, since all its descriptors share one offset."""

    def __init__(self, file: FileOnDisk) -> None:
        self._content, self._position = file.content, 0

    def __len__(self) -> int:
        return self._content.size

    def __getitem__(self, span: slice) -> bytes:
        start, stop, _ = span.indices(len(self))
        return bytes(self._content.read(start, max(0, stop - start)))

    def read(self, size: int = -1) -> bytes:
        data = self[self._position : self._position + size if size >= 0 else None]
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, len(self))[whence])
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
