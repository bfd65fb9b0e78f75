"""Runs one step: the decoder over the plan's chunks, sampling, then a slice of the encoder."""

from __future__ import annotations

import math
import time
from bisect import bisect_left
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

from mmcore.family import Family
from mmcore.layers import Model
from mmcore.worker.batch import BatchBuffers
from mmcore.worker.capture import CapturedGraphs
from mmcore.worker.encoder import PieceStore
from mmcore.worker.sampler import Sampler, ScoredRows, score
from mmcore.worker.step import (
    IN_FLIGHT,
    Chunk,
    ChunkResult,
    NotFiniteError,
    PlacedImage,
    StepPlan,
    StepResult,
)
from mmcore_kernels import Kernels

# The encoder yields to decoding this often, but keeps most of the time where decoding is slow.
_SLICE_SECONDS = 0.08
_SLICE_DECODE_STEPS = 4
_SCORED_ROWS = 64  # prompt logits are computed this many rows at a time, to bound their memory


@dataclass
class LaunchedStep:
    """A step's results, left on the device until they are asked for."""

    plan: StepPlan
    output_vocab_size: int
    rows: dict[int, int] = field(default_factory=dict)  # of `tokens`, by ticket
    tokens: Tensor | None = None
    checks: list[Tensor] = field(default_factory=list)  # finite unless the model went wrong
    scores: dict[int, ScoredRows] = field(default_factory=dict)
    target_scores: dict[int, list[ScoredRows]] = field(default_factory=dict)
    job_done: bool = False

    def result(self) -> StepResult:
        tokens = [] if self.tokens is None else self.tokens.tolist()
        if not all(math.isfinite(value) for check in self.checks for value in check.tolist()):
            raise NotFiniteError
        results = []
        for chunk in self.plan.chunks:
            result = ChunkResult()
            if (row := self.rows.get(chunk.ticket)) is not None:
                result.token_id = tokens[row]
            if chunk.ticket in self.scores:
                [result.scores] = self.scores[chunk.ticket].read()
            if chunk.targets:
                scored = [s for part in self.target_scores[chunk.ticket] for s in part.read()]
                if any(math.isnan(scores[0][1]) for scores in scored):
                    raise NotFiniteError
                result.target_scores = [
                    scores if target < self.output_vocab_size else None
                    for target, scores in zip(chunk.targets, scored, strict=True)
                ]
            results.append(result)
        return StepResult(results, self.job_done)


class StepRunner:
    def __init__(
        self,
        family: Family,
        model: Model,
        kernels: Kernels,
        buffers: BatchBuffers,
        graphs: CapturedGraphs | None = None,
    ) -> None:
        graphs = graphs or CapturedGraphs()
        encoder = graphs.encoder or model.encoder
        self.pieces = PieceStore(encoder, kernels.device, kernels.on_progress)
        self._kernels = kernels
        self._family, self._model, self._decoder = family, model, model.decoder
        self._buffers, self._graphs = buffers, graphs.decode
        self.sampler = Sampler(kernels)
        self._previous = LaunchedStep(StepPlan(), 0)
        self._decode_seconds = 0.0

    @torch.inference_mode()
    def launch(self, plan: StepPlan) -> LaunchedStep:
        try:
            return self._launch(plan)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            why = str(error) or "out of memory"
        self._kernels.release_scratch()  # here, where the traceback no longer holds the tensors
        raise MemoryError(why)

    def _launch(self, plan: StepPlan) -> LaunchedStep:
        step = LaunchedStep(plan, self._decoder.output_vocab_size)
        self.pieces.drop(plan.dropped)
        if write := plan.cross_write:
            slots = self._buffers.cross_slots(write.blocks, write.rows)
            self._decoder.write_cross(self._merged(write.image), self._buffers.cache.layers, slots)
        if plan.chunks:
            self._run_decoder(step)
        seconds = max(_SLICE_SECONDS, _SLICE_DECODE_STEPS * self._decode_seconds)
        step.job_done = self.pieces.advance(plan.job, math.inf if plan.finish_job else seconds)
        self._previous = step
        return step

    def _run_decoder(self, step: LaunchedStep) -> None:
        chunks, began = step.plan.chunks, time.perf_counter()
        decoding = all(len(c.token_ids) == 1 and c.draw and not c.images for c in chunks)
        size = self._graphs.size_for(len(chunks)) if self._graphs and decoding else None
        self._buffers.fill(chunks, size or 0)
        ends = list(accumulate(len(chunk.token_ids) for chunk in chunks))
        in_flight = [self._in_flight(chunk) for chunk in chunks]
        for end, token in zip(ends, in_flight, strict=True):
            if token is not None:
                self._buffers.token_ids[end - 1] = token
        if self._graphs and size:
            logits = self._graphs.replay(size, len(chunks), cross=any(c.cross for c in chunks))
        else:
            logits = self._run_eagerly(step, ends)
        self._sample(step, logits, in_flight)
        if decoding:
            self._decode_seconds = time.perf_counter() - began

    def _in_flight(self, chunk: Chunk) -> Tensor | None:
        if chunk.token_ids[-1] != IN_FLIGHT or self._previous.tokens is None:
            return None
        return self._previous.tokens[self._previous.rows[chunk.ticket]]

    def _run_eagerly(self, step: LaunchedStep, ends: list[int]) -> Tensor:
        chunks = step.plan.chunks
        longest_run, cross = max(len(c.token_ids) for c in chunks), any(c.cross for c in chunks)
        token_ids, batch = self._buffers.batch(ends[-1], longest_run, cross=cross)
        rows = [slice(end - len(c.token_ids), end) for c, end in zip(chunks, ends, strict=True)]
        hidden = self._decoder.embed(token_ids)
        for chunk, own in zip(chunks, rows, strict=True):
            if chunk.images:
                self._splice_images(chunk, hidden[own])
        hidden = self._decoder.forward(hidden, batch)
        _expect(hidden, "forward", (ends[-1], self._decoder.width))
        step.checks.append(hidden.sum()[None])  # guards the prefix cache
        for chunk, own in zip(chunks, rows, strict=True):
            if chunk.targets:
                step.target_scores[chunk.ticket] = self._score_targets(chunk, hidden[own])
        return self._decoder.logits(
            hidden[[e - 1 for c, e in zip(chunks, ends, strict=True) if c.draw]]
        )

    def _merged(self, image: PlacedImage) -> Tensor:
        pieces = [self.pieces.encoded[piece.key] for piece in image.pieces]
        return self._family.merge(self._model, image.plan, pieces)

    def _splice_images(self, chunk: Chunk, hidden: Tensor) -> None:
        for image in chunk.images:
            merged = self._merged(image)
            positions = image.plan.feature_positions
            first, stop = (
                bisect_left(positions, p - image.start) for p in (chunk.start, chunk.stop)
            )
            rows = [image.start + offset - chunk.start for offset in positions[first:stop]]
            hidden[rows] = merged[first:stop].to(hidden.dtype)

    def _score_targets(self, chunk: Chunk, hidden: Tensor) -> list[ScoredRows]:
        targets = torch.tensor(chunk.targets, device=hidden.device)
        targets.clamp_(max=self._decoder.output_vocab_size - 1)
        parts = zip(
            hidden[: len(targets)].split(_SCORED_ROWS), targets.split(_SCORED_ROWS), strict=True
        )
        return [score(self._decoder.logits(rows), ids, chunk.alternatives) for rows, ids in parts]

    def _sample(self, step: LaunchedStep, logits: Tensor, in_flight: list[Tensor | None]) -> None:
        chunks = step.plan.chunks
        drawing = [(c.ticket, c.draw, t) for c, t in zip(chunks, in_flight, strict=True) if c.draw]
        if not drawing:
            return
        tickets, draws, pending = zip(*drawing, strict=True)
        _expect(logits, "logits", (len(draws), self._decoder.output_vocab_size))
        tokens, top_logits = self.sampler.choose(logits, draws, pending)
        step.checks.append(top_logits)
        step.tokens = tokens
        for row, (ticket, draw) in enumerate(zip(tickets, draws, strict=True)):
            step.rows[ticket] = row
            if draw.params.logprobs is not None:
                own = slice(row, row + 1)
                step.scores[ticket] = score(logits[own], tokens[own], draw.params.logprobs)


def is_out_of_memory(error: Exception) -> bool:
    """torch's CPU allocator raises a plain RuntimeError."""
    words = ("can't allocate memory", "out of memory", "not enough memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        w in str(error) for w in words
    )


def _expect(tensor: Tensor, method: str, shape: tuple[int, int]) -> None:
    if tensor.shape != shape:
        raise RuntimeError(f"The decoder's {method} returned {tuple(tensor.shape)}, not {shape}.")
