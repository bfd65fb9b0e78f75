"""Measures what fits in a slice of time on a GPU, where the host's clock sees only the queueing.

Events mark the parts of each step. They are read at a later launch, once the device has passed
them, so nothing waits. Only rank 0's figure for prefill reaches the scheduler, and each rank paces
its own share of an encoder job, so the ranks have nothing to agree on.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial

import torch

from mmcore.step import Phase, StepPlan
from mmcore.worker.encoder import EncoderUsage, never
from mmcore.worker.launched import LaunchedStep
from mmcore.worker.time_slices import SLICE_DECODE_STEPS, EncoderSlice

_SLICE_SECONDS = 0.05
# Until they are measured. On any card this many tokens take about as long as a few decode steps.
_FIRST_TOKENS, _FIRST_WORK = 512, 1 << 17
_LEAST_TOKENS = 256  # fewer would hardly make a step faster, since it reads all the weights
_UNPACED_SECONDS = 0.1  # of the host's time in the encoder, before it looks for new requests
_DECODES_APART = 8
_LEAN_TOKENS = 16  # of prefill, beside which the encoder still gets a whole slice


class _Pace:
    """How much of some work fits in a slice."""

    def __init__(self, amount: int, least: int) -> None:
        self.amount, self._least = amount, least

    def note(self, amount: int, slices: float) -> None:
        """A small amount is mostly overhead, so only one that overran can lower the figure."""
        fits = int(amount / slices)
        if slices > 1 or fits > self.amount:
            self.amount = max(self._least, min(fits, 2 * max(amount, self.amount)))


class DeviceSlices:
    def __init__(self, device: torch.device, encoder: EncoderUsage) -> None:
        self._device, self._encoder = device, encoder
        self._prefill, self._work = _Pace(_FIRST_TOKENS, _LEAST_TOKENS), _Pace(_FIRST_WORK, 1)
        self._seconds = _SLICE_SECONDS
        # Spans that the device may not have reached, with what to tell of their seconds.
        self._spans: deque[tuple[torch.cuda.Event, torch.cuda.Event, Callable[[float], None]]]
        self._spans = deque()
        self._mark = torch.cuda.Event(enable_timing=True)
        self._is_timed, self._work_before = False, 0
        self._decodes = 0  # steps in a row that had nothing else

    def begin(self, plan: StepPlan) -> None:
        """Decode steps are alike, so only some are timed. A plan has its prefills last."""
        only_decodes = not plan.job and bool(plan.chunks) and plan.chunks[-1].phase is Phase.DECODE
        self._decodes = self._decodes + 1 if only_decodes else 0
        # The first may wait for another rank's encoder.
        self._is_timed = not only_decodes or self._decodes % _DECODES_APART == 2
        while self._spans and self._spans[0][1].query():
            start, stop, note = self._spans.popleft()
            if (seconds := start.elapsed_time(stop) / 1000) > 0:
                note(seconds)
        if self._is_timed:
            self._mark = self._record()

    def after_decoder(self, step: LaunchedStep) -> EncoderSlice:
        plan, step.tokens_per_slice = step.plan, self._prefill.amount
        timed = plan.chunks if self._is_timed else ()
        tokens = sum(len(c.token_ids) for c in timed if c.phase is Phase.PREFILL)
        if tokens:
            self._end_span(partial(self._note_prefill, tokens))
        elif self._is_timed and self._decodes:
            self._end_span(partial(self._note_decode, step.draft_seconds))
        elif plan.job:
            self._mark = self._record()
        usage, self._work_before = self._encoder, self._encoder.work
        if not plan.paced:
            return EncoderSlice(_UNPACED_SECONDS, never)
        share = 1 if tokens <= _LEAN_TOKENS else 0.5
        limit = usage.work + share * self._work.amount
        return EncoderSlice(share * self._seconds, lambda: usage.work >= limit)

    def after_encoder(self) -> None:
        if work := self._encoder.work - self._work_before:
            self._end_span(partial(self._note_encoder, work))

    def _record(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def _end_span(self, note: Callable[[float], None]) -> None:
        start, self._mark = self._mark, self._record()
        self._spans.append((start, self._mark, note))

    def _note_decode(self, draft_seconds: float, seconds: float) -> None:
        """One slow step, as when a kernel is compiled, at most doubles the slice."""
        wanted = SLICE_DECODE_STEPS * (seconds - draft_seconds)
        self._seconds = max(_SLICE_SECONDS, min(wanted, 2 * self._seconds))

    def _note_prefill(self, tokens: int, seconds: float) -> None:
        self._prefill.note(tokens, seconds / self._seconds)

    def _note_encoder(self, work: int, seconds: float) -> None:
        self._encoder.seconds += seconds
        self._work.note(work, seconds / self._seconds)
