"""Keeps glibc from holding on to memory that a large request needed for a moment."""

from __future__ import annotations

import ctypes

_LIBRARY = ctypes.CDLL(None)
_MOST_ARENAS = -8  # M_ARENA_MAX


def use_one_arena() -> None:
    """Otherwise each thread keeps as much as its largest request took. Call before any starts."""
    if hasattr(_LIBRARY, "mallopt"):
        _LIBRARY.mallopt(_MOST_ARENAS, 1)


def trim() -> None:
    if hasattr(_LIBRARY, "malloc_trim"):
        _LIBRARY.malloc_trim(ctypes.c_size_t(0))
