"""Runs encoder jobs a slice at a time, and stores the encoded pieces."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor

from mmcore.layers import Encoder, Stages
from mmcore.shared_memory import SharedArray
from mmcore.step import EncoderJob, Piece
from mmcore_kernels.capture_safety import upload

T = TypeVar("T")


def never() -> bool:
    return False


class Jobs(Generic[T]):
    """The progress of the job that is in turn, and of an express job that has paused it."""

    def __init__(self) -> None:
        self._begun: dict[bool, tuple[int, T | None]] = {}  # by whether it is express

    def resume(self, job: EncoderJob, begin: Callable[[], T]) -> T | None:
        """None if it was finished by the step before, which was in flight at planning."""
        if not job.express:
            self._begun.pop(True, None)
        if job.number != self._begun.get(job.express, (None,))[0]:
            self.finish(job)  # frees the job before, and leaves nothing to resume if `begin` raises
            self._begun[job.express] = job.number, begin()
        return self._begun[job.express][1]

    def finish(self, job: EncoderJob) -> None:
        self._begun[job.express] = job.number, None

    def clear(self) -> None:
        self._begun = {kind: (number, None) for kind, (number, _) in self._begun.items()}


@dataclass
class EncoderUsage:
    """What this rank's encoder has done so far."""

    seconds: float = 0.0  # a GPU's are added once the device has measured them
    work: int = 0  # each stage counts its job's cost


class EncoderRunner(Protocol):
    """On one device, or with each job split among the ranks."""

    encoded: dict[bytes, Tensor]

    @property
    def usage(self) -> EncoderUsage: ...

    @property
    def seconds(self) -> float: ...

    def drop(self, keys: Iterable[bytes]) -> None: ...

    def advance(
        self, job: EncoderJob | None, seconds: float, give_way: Callable[[], bool] = never
    ) -> bool: ...


class LocalEncoderRunner:
    """Holds what the scheduler's piece cache says is there.

    The runner checks the values with the step's results, and only a step that passes lets the
    scheduler count its pieces as encoded.
    """

    def __init__(
        self, encoder: Encoder | None, device: torch.device, on_progress: Callable[[], None]
    ) -> None:
        self.encoded: dict[bytes, Tensor] = {}
        self.usage = EncoderUsage()
        self._encoder = encoder
        self._device = device
        self._on_progress = on_progress
        self._row_format: tuple[torch.Size, torch.dtype] | None = None  # of the first piece stored
        self._jobs: Jobs[Stages[Sequence[Tensor]]] = Jobs()

    @property
    def seconds(self) -> float:
        return self.usage.seconds

    def drop(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            self.encoded.pop(key, None)

    def advance(
        self, job: EncoderJob | None, seconds: float, give_way: Callable[[], bool] = never
    ) -> bool:
        """Work on `job` for at least one stage. Returns whether this call finished it."""
        if job is None or (encoder := self._encoder) is None:
            self._jobs.clear()
            return False
        stages = self._jobs.resume(
            job, lambda: encoder([upload(_own_pixels(p), self._device) for p in job.pieces])
        )
        if stages is None:
            return False
        began, cost = time.perf_counter(), job.cost
        try:
            while True:
                self.usage.work += cost
                next(stages)
                if time.perf_counter() >= began + seconds or give_way():
                    return False
                self._on_progress()
        except StopIteration as finished:
            self._jobs.finish(job)
            self._store(job, finished.value)
            return True
        finally:
            if self._device.type == "cpu":
                self.usage.seconds += time.perf_counter() - began

    def _store(self, job: EncoderJob, outputs: Sequence[Tensor]) -> None:
        produced, planned = [len(rows) for rows in outputs], [piece.rows for piece in job.pieces]
        if produced != planned:
            raise RuntimeError(f"The encoder gave {produced} rows, but {planned} were planned.")
        # Other requests will take these from the cache, so nothing doubtful may enter it.
        row_format = self._row_format or (outputs[0].shape[1:], outputs[0].dtype)
        if any((rows.shape[1:], rows.dtype) != row_format for rows in outputs):
            raise RuntimeError(
                f"The encoder's rows are not all {row_format}, as earlier ones were."
            )
        self._row_format = row_format
        for piece, rows in zip(job.pieces, outputs, strict=True):
            self.encoded[piece.key] = rows.clone()  # a view would keep its whole batch alive


def _own_pixels(piece: Piece) -> Tensor:
    """An encoder may write to its input, while a retry or another request needs the original."""
    if isinstance(piece.pixels, SharedArray):
        return torch.from_numpy(piece.pixels.copy_on_write())
    return torch.tensor(piece.pixels)
