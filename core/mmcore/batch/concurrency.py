"""Keeps the engine busy without holding the whole input."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Coroutine
from contextlib import aclosing
from typing import Any

Work = Coroutine[Any, Any, None]


async def run_all(tasks: AsyncGenerator[Work, None], concurrency: int) -> None:
    """Runs up to `concurrency` tasks at a time. The first exception cancels the rest."""
    running: set[asyncio.Task[None]] = set()

    def collect_finished() -> None:
        for task in [task for task in running if task.done()]:
            running.remove(task)
            task.result()

    async def until_at_most(count: int) -> None:
        collect_finished()
        while len(running) > count:
            await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            collect_finished()

    try:
        async with aclosing(tasks):
            async for work in tasks:
                running.add(asyncio.create_task(work))
                await until_at_most(concurrency - 1)
        await until_at_most(0)
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)


class SizeLimiter:
    """A semaphore that counts sizes. It admits `min_items` items however large they are."""

    def __init__(self, limit: int, min_items: int) -> None:
        self._limit, self._min_items = limit, min_items
        self._sizes: dict[str, int] = {}
        self._room_freed = asyncio.Event()
        self._queue = asyncio.Lock()

    async def enter(self, name: str, size: int) -> None:
        async with self._queue:
            while len(self._sizes) >= self._min_items and sum(self._sizes.values()) >= self._limit:
                self._room_freed.clear()
                await self._room_freed.wait()
            self._sizes[name] = size

    def leave(self, name: str) -> None:
        if self._sizes.pop(name, None) is not None:
            self._room_freed.set()
