"""Measures what fits in a slice of time on a CPU, and interrupts a step that is in the way."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from mmcore.machine import seconds_waited_for_cores
from mmcore.step import Interrupted, Phase, StepPlan
from mmcore.worker.encoder import never
from mmcore.worker.launched import LaunchedStep
from mmcore.worker.thread_count import ThreadCount
from mmcore_kernels import Kernels

# Prefill and the encoder yield to decoding this often, but keep most of the time where it is slow.
_SLICE_SECONDS = 0.1
SLICE_DECODE_STEPS = 4


class EncoderSlice(NamedTuple):
    """The encoder stops after a stage, once the host's `seconds` are up or it must `give_way`."""

    seconds: float
    give_way: Callable[[], bool]


class TimeSlices:
    def __init__(self, kernels: Kernels) -> None:
        self.newcomer_waits: Callable[[], bool] = never
        self._kernels = kernels
        self._decode_seconds = 0.0  # of the last decode step
        self._lean_seconds = 0.0  # of one with a single row for each caller
        self._began = 0.0

    def share_cores(self) -> None:
        """From now on, use fewer threads while the cores are busy. It sets torch's own number."""
        if (most := torch.get_num_threads()) > 1:
            threads = ThreadCount(most, torch.set_num_threads, seconds_waited_for_cores)
            report = self._kernels.on_progress

            def on_progress() -> None:
                report()
                threads.check()

            self._kernels.on_progress = on_progress

    def begin(self, plan: StepPlan) -> None:
        self._began = time.perf_counter()

    def after_decoder(self, step: LaunchedStep) -> EncoderSlice:
        plan, spent = step.plan, time.perf_counter() - self._began - step.draft_seconds
        step.tokens_per_slice = self.tokens_per_slice(plan, spent)
        shares = has_long_prefill(plan) or (plan.paced and plan.extra_rows > 0)
        return EncoderSlice(self.seconds(paced=plan.paced) - spent * shares, self.newcomer_waits)

    def after_encoder(self) -> None:
        """The encoder has kept to its slice by the clock."""

    def seconds(self, *, paced: bool) -> float:
        decode = self._lean_seconds if paced else self._decode_seconds
        return max(_SLICE_SECONDS, SLICE_DECODE_STEPS * decode)

    def note_decode(self, plan: StepPlan, seconds: float) -> None:
        self._decode_seconds = seconds
        if not (plan.extra_rows and 0 < self._lean_seconds < seconds):
            self._lean_seconds = seconds

    def tokens_per_slice(self, plan: StepPlan, spent: float) -> int | None:
        """None if the step says nothing about the speed of a long one."""
        if not (plan.extra_rows or has_long_prefill(plan)):
            return None
        return int(sum(len(c.token_ids) for c in plan.chunks) * self.seconds(paced=True) / spent)

    def must_run_eagerly(self, plan: StepPlan) -> bool:
        """A graph cannot be interrupted, and saves little of a step that is this slow."""
        can_interrupt = plan.interruptible and self.newcomer_waits is not never
        return can_interrupt and plan.extra_rows > 0 and self._decode_seconds > _SLICE_SECONDS / 2

    @contextmanager
    def interrupting(self, plan: StepPlan) -> Iterator[None]:
        """Inside, the end of any kernel may raise Interrupted."""
        kernels, report = self._kernels, self._kernels.on_progress
        due = time.perf_counter() + (self.seconds(paced=True) if plan.paced else 0)

        def check() -> None:
            report()
            if self.newcomer_waits() and time.perf_counter() > due:
                raise Interrupted

        if plan.interruptible and self.newcomer_waits is not never:
            kernels.on_progress = check
        try:
            yield
        finally:
            kernels.on_progress = report


def has_long_prefill(plan: StepPlan) -> bool:
    return any(c.phase is Phase.PREFILL and len(c.token_ids) > 1 for c in plan.chunks)
