"""Memory for the CPU back end, mapped directly so that pages are touched only when used."""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Block = NDArray[np.uint8]

_LIBC = ctypes.CDLL(None)
_HUGE_PAGE = 2 << 20
_ARENA_BYTES = 256 << 20
_TOUCHED_AHEAD = 16 << 20


def map_block(size: int, *, huge_pages: bool = False) -> Block:
    """Zeroed memory. Huge pages avoid most TLB misses when weights are streamed."""
    slack = _HUGE_PAGE if huge_pages else 1
    try:
        mapping = mmap.mmap(-1, size + slack, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"Could not map {size / 2**20:,.0f} MiB: {error}") from error
    with contextlib.suppress(AttributeError, OSError):  # only Linux takes this advice
        mapping.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    block = np.frombuffer(mapping, dtype=np.uint8)
    start = -block.ctypes.data % slack
    return block[start : start + size]


def trim_heap() -> None:
    """Return the C heap's free pages to the system. Only glibc has this call, or needs it."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(ctypes.c_size_t(0))


def as_tensor(block: Block, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(block, dtype=dtype, count=math.prod(shape)).view(shape)


class Arena:
    """Weights, laid end to end in the order that a step reads them."""

    def __init__(self) -> None:
        self._rest: Block = np.empty(0, np.uint8)
        self._touched = 0  # bytes at the start of the rest
        self._ahead = _HUGE_PAGE  # grows, so that a tiny model takes no more than it needs

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = -(-math.prod(shape) * dtype.itemsize // 64) * 64
        if size > len(self._rest):
            self._rest, self._touched = map_block(max(size, _ARENA_BYTES), huge_pages=True), 0
        if size > self._touched:
            self._touch(min(len(self._rest), max(size, self._touched + self._ahead)))
        block, self._rest = self._rest[:size], self._rest[size:]
        self._touched -= size
        return as_tensor(block, shape, dtype)

    def _touch(self, end: int) -> None:
        """Faults in many pages at once. Over one small matrix, threads would wait for one page."""
        torch.from_numpy(self._rest[self._touched : end]).zero_()
        self._touched, self._ahead = end, min(_TOUCHED_AHEAD, 2 * self._ahead)


class _PooledView(np.ndarray[Any, np.dtype[np.uint8]]):
    """A view of a block, which returns the block to its pool once no tensor refers to it."""

    block: Block
    free_list: list[Block]

    def __del__(self) -> None:
        self.free_list.append(self.block)


class Pool:
    """Activations. The C allocator would unmap large ones, and fault them in again every layer."""

    def __init__(self) -> None:
        self._free_lists: defaultdict[int, list[Block]] = defaultdict(list)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        needed = math.prod(shape) * dtype.itemsize
        if not needed:
            return torch.empty(shape, dtype=dtype)
        size = max(4096, 1 << (needed - 1).bit_length())
        free_list = self._free_lists[size]
        block = free_list.pop() if free_list else map_block(size, huge_pages=size >= _HUGE_PAGE)
        view = block.view(_PooledView)
        view.block, view.free_list = block, free_list
        return as_tensor(view, shape, dtype)
