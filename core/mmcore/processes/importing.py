"""Keeps the garbage collector out of a process's large imports."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def permanent_imports() -> Iterator[None]:
    """Modules last as long as the process, so collecting them only adds a fifth to their time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
