"""A step that has been launched, and the reading of its results."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile

import torch
from torch import Tensor

from mmcore.grammar.constraint import constraint_of
from mmcore.step import Chunk, ChunkResult, NotFiniteError, StepPlan, StepResult, TokenLogprobs
from mmcore.worker.faults import raise_if_device_is_lost
from mmcore.worker.in_flight import SampledTokens
from mmcore.worker.logprobs import LogprobTensors
from mmcore.worker.transfers import download

_STUCK = "its schema or grammar came to a dead end, or took too long. Simplify it."


@dataclass
class LaunchedStep:
    plan: StepPlan
    output_vocab_size: int
    rows: dict[int, int] = field(default_factory=dict)  # of `tokens`, by run id
    later_rows: dict[int, list[int]] = field(default_factory=dict)  # one for each accepted draft
    drafted: dict[int, int] = field(default_factory=dict)
    draft_seconds: float = 0.0  # what its drafts added to its time
    wants_drafts: bool = True
    tokens: Tensor | None = None
    sampled: SampledTokens = field(default_factory=SampledTokens)  # for the next step
    top_logits: Tensor | None = None  # minus infinity where a grammar allows no token
    finite_checks: list[Tensor] = field(default_factory=list)  # finite unless the model went wrong
    logprobs: list[tuple[list[int], LogprobTensors]] = field(default_factory=list)  # by run id
    prompt_logprobs: dict[int, list[LogprobTensors]] = field(default_factory=dict)
    job_done: bool = False
    tokens_per_slice: int | None = None
    discard: Callable[[], None] | None = None  # forgets what the step stored, if a check fails
    _arrival: tuple[torch.cuda.Event, torch.device] | None = None

    def set_tokens(self, tokens: Tensor, top_logits: Tensor) -> None:
        """Once `rows` is complete."""
        self.tokens, self.top_logits = tokens, top_logits
        self.sampled = SampledTokens(tokens, self.rows)

    def send_to_host(self, device: torch.device) -> None:
        """Queue the step's one read. Reading later would wait for the next step as well."""
        scored = [part for _, part in self.logprobs]
        scored += [part for parts in self.prompt_logprobs.values() for part in parts]
        tensors = [x for x in (self.tokens, self.top_logits) if x is not None]
        tensors += self.finite_checks
        tensors += [x for part in scored for x in (part.token_ids, part.logprobs, part.ranks)]
        copies = iter(download(tensors) if tensors else ())
        self.tokens = None if self.tokens is None else next(copies)
        self.top_logits = None if self.top_logits is None else next(copies)
        self.finite_checks = [next(copies) for _ in self.finite_checks]
        for part in scored:
            part.token_ids, part.logprobs, part.ranks = next(copies), next(copies), next(copies)
        event = torch.cuda.Event()
        event.record(torch.cuda.current_stream(device))
        self._arrival = event, device
        if self.tokens is not None:
            self.sampled.sent = self.tokens, event

    def result(self) -> StepResult:
        if self._arrival:
            event, device = self._arrival
            try:
                event.synchronize()
            except RuntimeError:
                raise_if_device_is_lost(device)
                raise
        tokens = [] if self.tokens is None else self.tokens.tolist()
        top_logits = [] if self.top_logits is None else self.top_logits.tolist()
        stuck = self._stuck_rows(top_logits)
        values = top_logits.copy()
        if stuck or self.later_rows:
            values = [top_logits[row] for row in self.rows.values() if row not in stuck]
        values += [value for check in self.finite_checks for value in check.tolist()]
        if not all(map(math.isfinite, values)):
            if self.discard:
                self.discard()
            raise NotFiniteError
        logprobs: dict[int, list[TokenLogprobs]] = {}
        for run_ids, part in self.logprobs:
            for run_id, own in zip(run_ids, part.read(), strict=True):
                logprobs.setdefault(run_id, []).append(own)
        results, rows, drafted = [], self.rows, self.drafted
        for chunk in self.plan.chunks:
            run_id, result = chunk.run_id, ChunkResult()
            if chunk.sampling:
                # Python reuses small tuples, where lists would bring on a garbage collection.
                result.token_ids = (tokens[rows[run_id]],)
                result.mask_seconds = chunk.sampling.mask_seconds
                if logprobs:
                    result.logprobs = logprobs.get(run_id, ())
                if stuck and rows[run_id] in stuck:
                    result.error = _STUCK
                if drafted:
                    result.drafted = drafted.get(run_id, 0)
                    # A fault after a draft is left for the next step, as it would be without them.
                    later = self.later_rows.get(run_id, ())
                    sound = takewhile(lambda row: math.isfinite(top_logits[row]), later)
                    result.token_ids += tuple(tokens[row] for row in sound)
            if chunk.targets:
                result.prompt_logprobs = self._read_prompt_logprobs(chunk)
            results.append(result)
        return StepResult(results, self.job_done, self.tokens_per_slice, self.wants_drafts)

    def _read_prompt_logprobs(self, chunk: Chunk) -> list[TokenLogprobs | None]:
        scored = [scores for part in self.prompt_logprobs[chunk.run_id] for scores in part.read()]
        if any(math.isnan(scores[0][1]) for scores in scored):
            raise NotFiniteError
        return [
            scores if target < self.output_vocab_size else None
            for target, scores in zip(chunk.targets, scored, strict=True)
        ]

    def _stuck_rows(self, top_logits: list[float]) -> set[int]:
        if -math.inf not in top_logits:
            return set()
        chunks = (c for c in self.plan.chunks if c.sampling and constraint_of(c.sampling.params))
        return {row for c in chunks if top_logits[row := self.rows[c.run_id]] == -math.inf}
