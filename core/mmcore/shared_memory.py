"""Arrays that one process writes once, and others map without copying.

The memory is a Linux memfd, whose descriptor a Channel passes over its Unix socket. It has no
name, so the size of /dev/shm does not limit it, and it is freed with its last descriptor and
mapping, even after SIGKILL. Wherever a descriptor cannot be had or passed, the bytes travel.
"""

from __future__ import annotations

import math
import mmap
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mmcore.machine import max_open_files

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_LEAST_MAPPED_BYTES = 1 << 16  # copying less is cheaper than mapping it
_DESCRIPTOR_SHARE = 0.25  # of a process's limit; the rest is left for its connections and files


class SharedBuffer:
    """Bytes that never change. It holds a descriptor, which it owns, or else the bytes."""

    def __init__(self, content: int | bytearray, size: int) -> None:
        self.size, self._content = size, content
        if isinstance(content, int):
            weakref.finalize(self, os.close, content).atexit = False

    @classmethod
    def adopt(cls, descriptor: int, size: int) -> SharedBuffer:
        """If descriptors are running short, it copies the bytes and closes this one."""
        shared = cls(descriptor, size)
        return shared if _is_spare(descriptor) else cls(shared.read(0, size), size)

    @property
    def descriptor(self) -> int | None:
        return self._content if isinstance(self._content, int) else None

    def read(self, offset: int, size: int) -> bytearray:
        if not isinstance(self._content, int):
            return self._content[offset : offset + size]
        data, done = bytearray(size), 0
        while count := os.preadv(self._content, [memoryview(data)[done:]], offset + done):
            done += count
        return data

    def copy_on_write(self, offset: int, size: int) -> mmap.mmap | bytearray:
        """Those bytes, to write to as if they were a copy. `offset` is on a page's boundary."""
        if isinstance(self._content, int) and size >= _LEAST_MAPPED_BYTES:
            os.close(next_free := os.dup(self._content))
            if _is_spare(next_free):  # a mapping keeps a descriptor of its own
                return mmap.mmap(self._content, size, access=mmap.ACCESS_COPY, offset=offset)
        return self.read(offset, size)

    def __reduce__(self) -> tuple[Any, ...]:
        """Outside a Channel, a descriptor's number would mean nothing to the receiver."""
        return SharedBuffer, (self.read(0, self.size), self.size)


@dataclass(frozen=True)
class SharedArray:
    buffer: SharedBuffer
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def copy_on_write(self) -> NDArray[Any]:
        import numpy as np  # not above, where it would delay the launch of the engine

        memory = self.buffer.copy_on_write(self.offset, self.nbytes)
        return np.frombuffer(memory, self.dtype).reshape(self.shape)


def share(arrays: Sequence[NDArray[Any]]) -> Sequence[NDArray[Any] | SharedArray]:
    """Contiguous arrays in one buffer; or as they are, if none can be had."""
    if not hasattr(os, "memfd_create"):
        return arrays
    try:
        with open(os.memfd_create("mmcore-pixels"), "wb") as file:
            offsets = []
            for array in arrays:
                offsets.append(file.seek(-file.tell() % mmap.ALLOCATIONGRANULARITY, os.SEEK_CUR))
                file.write(array.data)
            size = file.truncate()
            buffer = SharedBuffer(os.dup(file.fileno()), size)
    except OSError:  # a sandbox forbids it, or a limit has been reached
        return arrays
    return [SharedArray(buffer, o, a.shape, a.dtype) for o, a in zip(offsets, arrays, strict=True)]


def _is_spare(descriptor: int) -> bool:
    """A new descriptor gets the lowest free number, so all those below it are in use."""
    return descriptor < max_open_files() * _DESCRIPTOR_SHARE
