"""Drafts change no answer. A step that checks them has several decode rows for one request."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from mmcore.engine.draft_counts import DraftCounts
from mmcore.layers.model import head_of
from mmcore.speculative_config import Source
from mmcore.step import Chunk
from mmcore.testing.engines import Drafting, fresh_engine, head_drafting
from mmcore.testing.harness import SLOW, Harness
from mmcore.testing.invariance import compare, expected
from mmcore.testing.verdicts import DECODER, MODEL, Skipped
from mmcore.worker.graphs import DecodeGraphs, batch_sizes
from mmcore_kernels.capture_safety import upload

_HEAD = f"{MODEL} (its draft head)"
_MISTAKES = ({2, 6}, {5})  # the indices of the answer at which requests take turns to be wrong


class _KnownAnswers:
    """A `Drafter` that is right but for `_MISTAKES`, so that any model accepts and rejects some."""

    source: Source = "self"

    def __init__(self, harness: Harness) -> None:
        self._width = harness.worker.info.output_vocab_size
        self._device, engine = harness.built.kernels.device, fresh_engine(harness)
        self._next: dict[tuple[int, ...], int] = {}  # by the prompt's length and the answer so far
        for probe, reply in expected(harness).items():
            length = len(engine.prompt(probe).token_ids)
            for index, token in enumerate(reply.token_ids):
                self._next[(length, *reply.token_ids[:index])] = token

    def begin(self) -> None:
        pass

    def can_draft(self, chunks: Sequence[Chunk], drafts: Sequence[Sequence[int]]) -> list[bool]:
        return [True] * len(chunks)

    def logits(self, chunks: Sequence[Chunk], drafts: Sequence[Sequence[int]]) -> Tensor:
        logits = torch.zeros(len(chunks), self._width)
        for row, chunk, own in zip(logits, chunks, drafts, strict=True):
            assert chunk.sampling
            length, number = chunk.sampling.prompt_length, chunk.sampling.request_id
            answer = [*chunk.sampling.tokens[length:], *own]
            wrong = len(answer) in _MISTAKES[number % len(_MISTAKES)]
            row[(self._next.get((length, *answer), 0) + wrong) % self._width] = 1
        return upload(logits, self._device)


def drafted(harness: Harness) -> str:
    if not harness.worker.info.capacity.most_drafts:
        raise Skipped("drafting is off, or a step has no room for drafts")
    known, how = _KnownAnswers(harness), "with drafts"
    counts = _compare(harness, Drafting(known), how, DECODER)
    if graphs := _graphs(harness):
        hook = "mmcore_graphs (the decode step)"
        _compare(harness, Drafting(known, graphs), f"{how}, in a replayed step", hook)
    shown = f"the answers are the same with {_share(counts)} drafts accepted"
    if head_of(harness.built.model):
        counts = _compare(harness, head_drafting(harness), "with the head's drafts", _HEAD)
        shown += f", and with {_share(counts)} of the head's"
    return shown


def _compare(harness: Harness, drafting: Drafting, how: str, hook: str) -> DraftCounts:
    probes, engine = list(expected(harness)), fresh_engine(harness, drafting=drafting)
    for batch in (*([probe] for probe in probes[:4]), probes):
        compare(harness, engine, batch, how, hook)
    return engine.draft_counts


def _graphs(harness: Harness) -> DecodeGraphs | None:
    built, capacity = harness.built, harness.worker.info.capacity
    with harness.track("mmcore_graphs", "the checkpoint's config"):
        declared = harness.family.graphs()
    run = 1 + capacity.most_drafts
    sizes = batch_sizes(declared.decode_batch_sizes, max(capacity.sequences, run))[-1:]
    if not (declared.decode and sizes and built.kernels.can_capture) or harness.asked.enforce_eager:
        return None
    with harness.track("mmcore_graphs (the decode step)", "a step that checks drafts", SLOW):
        return DecodeGraphs(
            built.kernels, built.model.decoder, harness.buffers, sizes, capacity, longest_run=run
        )


def _share(counts: DraftCounts) -> str:
    return f"{counts.accepted_tokens} of {counts.draft_tokens}"
