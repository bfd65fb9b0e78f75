"""Keeps the engine busy without holding the whole input."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Coroutine
from contextlib import aclosing
from typing import Any

Work = Coroutine[Any, Any, None]


async def run_all(works: AsyncGenerator[Work, None], at_once: int) -> None:
    """The first exception ends the rest."""
    running: set[asyncio.Task[None]] = set()

    def reap() -> None:
        for task in [task for task in running if task.done()]:
            running.remove(task)
            task.result()

    async def until_at_most(count: int) -> None:
        reap()
        while len(running) > count:
            await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            reap()

    try:
        async with aclosing(works):
            async for work in works:
                running.add(asyncio.create_task(work))
                await until_at_most(at_once - 1)
        await until_at_most(0)
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)


class Backlog:
    """Bounds the total size of what has been let in. The first `least` may be of any size."""

    def __init__(self, size: int, least: int) -> None:
        self._size, self._least = size, least
        self._inside: dict[str, int] = {}
        self._left = asyncio.Event()
        self._turn = asyncio.Lock()

    async def enter(self, name: str, size: int) -> None:
        async with self._turn:
            while len(self._inside) >= self._least and sum(self._inside.values()) >= self._size:
                self._left.clear()
                await self._left.wait()
            self._inside[name] = size

    def leave(self, name: str) -> None:
        if self._inside.pop(name, None) is not None:
            self._left.set()
