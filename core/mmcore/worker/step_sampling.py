"""Samples a step's tokens, and accepts each draft that equals the token drawn in its place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate, count

import torch
from torch import Tensor

from mmcore.step import IN_FLIGHT, Chunk, SamplingInput
from mmcore.worker.in_flight import NO_ROW, InFlight, SampledTokens
from mmcore.worker.launched import LaunchedStep
from mmcore.worker.logprobs import SCORED_ROWS, compute_logprobs
from mmcore.worker.sampler import TokenSampler
from mmcore.worker.transfers import read, take


def sample(
    step: LaunchedStep,
    sampler: TokenSampler,
    logits: Tensor,
    previous: SampledTokens | Mapping[int, Tensor],
) -> None:
    """`logits` has a row for each chunk that samples. `previous` is from the step before."""
    chunks = step.plan.chunks
    if inputs := {c.run_id: c.sampling for c in chunks if c.sampling}:
        if isinstance(previous, SampledTokens):
            rows = [
                previous.rows[c.run_id] if c.token_ids[-1] == IN_FLIGHT else NO_ROW
                for c in chunks
                if c.sampling
            ]
            in_flight = InFlight(previous, rows)
        else:
            in_flight = InFlight.of([*map(previous.get, inputs)])
        step.rows = dict(zip(inputs, count()))
        step.set_tokens(*_choose(step, sampler, logits, inputs, in_flight))


def sample_and_accept(
    step: LaunchedStep, sampler: TokenSampler, logits: Tensor, drafts: Sequence[Sequence[int]]
) -> list[list[int]]:
    """`logits` has a row for each token and draft. Returns each chunk's new tokens.

    It goes one position at a time, so the sampler sees just what it would without drafts.
    """
    chunks = step.plan.chunks
    ends = [*accumulate(len(c.token_ids) + len(d) for c, d in zip(chunks, drafts, strict=True))]
    step.drafted = {c.run_id: len(own) for c, own in zip(chunks, drafts, strict=True)}
    chosen: list[list[int]] = [[] for _ in chunks]
    going = [index for index, chunk in enumerate(chunks) if chunk.sampling]
    results: list[tuple[Tensor, Tensor]] = []
    numbers = count()
    while going:
        ahead = len(results)
        inputs = {chunks[i].run_id: _sampling(chunks[i]).after(chosen[i]) for i in going}
        rows = take(logits, [ends[i] - len(drafts[i]) - 1 + ahead for i in going])
        results.append(_choose(step, sampler, rows, inputs, [None] * len(inputs)))
        for index, run_id, token in zip(going, inputs, read(results[-1][0]), strict=True):
            chosen[index].append(token)
            if ahead:
                step.later_rows.setdefault(run_id, []).append(next(numbers))
            else:
                step.rows[run_id] = next(numbers)
        going = [i for i in going if ahead < len(drafts[i]) and drafts[i][ahead] == chosen[i][-1]]
    if results:
        step.set_tokens(*(torch.cat(parts) for parts in zip(*results, strict=True)))
    return chosen


def _sampling(chunk: Chunk) -> SamplingInput:
    assert chunk.sampling
    return chunk.sampling


def _choose(
    step: LaunchedStep,
    sampler: TokenSampler,
    logits: Tensor,
    inputs: Mapping[int, SamplingInput],
    in_flight: Sequence[Tensor | None],
) -> tuple[Tensor, Tensor]:
    """One token for each of `inputs`, which are by run id. Their logprobs go to `step`."""
    run_ids = [*inputs]
    tokens, top_logits = sampler.choose(logits, [*inputs.values()], in_flight)
    scored: dict[int, list[int]] = {}  # rows, by how many alternatives they ask for
    for row, sampling in enumerate(inputs.values()):
        if sampling.params.logprobs is not None:
            scored.setdefault(sampling.params.logprobs, []).append(row)
    for alternatives, rows in scored.items():
        for start in range(0, len(rows), SCORED_ROWS):
            own = rows[start : start + SCORED_ROWS]
            logprobs = compute_logprobs(take(logits, own), take(tokens, own), alternatives)
            step.logprobs.append(([run_ids[row] for row in own], logprobs))
    return tokens, top_logits
