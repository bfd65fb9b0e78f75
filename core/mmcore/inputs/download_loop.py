"""Runs a request's downloads on an event loop, for the thread that prepares the request."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Coroutine
from concurrent.futures import CancelledError
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

from mmcore.background import in_background
from mmcore.inputs.budget import Abandoned, Reservations

T = TypeVar("T")

# The server sets it for each request that it hands to a thread.
server_loop: ContextVar[asyncio.AbstractEventLoop | None] = ContextVar("server_loop", default=None)


def run_downloads(downloads: Coroutine[Any, Any, T], reservations: Reservations) -> T:
    """Blocks until they are done. Closing `reservations` cancels them, and so does Ctrl-C."""
    running = asyncio.run_coroutine_threadsafe(downloads, server_loop.get() or _library_loop())
    try:
        with reservations.on_close(running.cancel):
            return running.result()
    except CancelledError:
        raise Abandoned from None
    finally:
        running.cancel()
        del running  # a failed future and this frame would hold each other, and the request's body


@cache
def _library_loop() -> asyncio.AbstractEventLoop:
    """It has a thread of its own, since a caller's thread may be running a loop, as in Jupyter."""
    loop = asyncio.new_event_loop()
    in_background(loop.run_forever)
    return loop


os.register_at_fork(after_in_child=_library_loop.cache_clear)  # its thread is not forked
