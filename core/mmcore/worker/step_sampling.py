"""Samples a step's tokens, and accepts each draft that equals the token drawn in its place."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, count

import torch
from torch import Tensor

from mmcore.step import IN_FLIGHT, Chunk, SamplingInput
from mmcore.worker.in_flight import NO_ROW, InFlight, SampledTokens
from mmcore.worker.launched import LaunchedStep
from mmcore.worker.logprobs import SCORED_ROWS, compute_logprobs
from mmcore.worker.sampler import TokenSampler
from mmcore.worker.transfers import read, take

_FEW_ALTERNATIVES = 20  # on a GPU, rows that ask for up to this many share their launches


def sample(
    step: LaunchedStep, sampler: TokenSampler, logits: Tensor, previous: SampledTokens
) -> None:
    """`logits` has a row for each chunk that samples. `previous` is from the step before."""
    chunks = step.plan.chunks
    if inputs := {c.run_id: c.sampling for c in chunks if c.sampling}:
        rows = [
            previous.rows[c.run_id] if c.token_ids[-1] == IN_FLIGHT else NO_ROW
            for c in chunks
            if c.sampling
        ]
        step.rows = dict(zip(inputs, count()))
        step.set_tokens(*_choose(step, sampler, logits, inputs, InFlight(previous, rows)))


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
    tokens, top_logits = sampler.choose(logits, [*inputs.values()], in_flight)
    wanted = {
        row: one.params.logprobs
        for row, one in enumerate(inputs.values())
        if one.params.logprobs is not None
    }
    run_ids = [*inputs]
    for rows in _scored_together(wanted, on_cpu=logits.is_cpu):
        counts = [wanted[row] for row in rows]
        logprobs = compute_logprobs(take(logits, rows), take(tokens, rows), max(counts))
        logprobs.alternatives = counts
        step.logprobs.append(([run_ids[row] for row in rows], logprobs))
    return tokens, top_logits


def _scored_together(wanted: Mapping[int, int], *, on_cpu: bool) -> Iterator[list[int]]:
    """`wanted` has each row's number of alternatives. On a CPU no other row may order its ties."""
    groups: dict[int, list[int]] = {}
    for row, number in wanted.items():
        groups.setdefault(number if on_cpu else max(number, _FEW_ALTERNATIVES), []).append(row)
    for rows in groups.values():
        for start in range(0, len(rows), SCORED_ROWS):
            yield rows[start : start + SCORED_ROWS]
