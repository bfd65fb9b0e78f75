"""Runs one step: the decoder over the plan's chunks, sampling, then a slice of the encoder."""

from __future__ import annotations

import math
import time
from bisect import bisect_left
from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from mmcore.family import Family
from mmcore.layers import Model
from mmcore.step import IN_FLIGHT, Chunk, EncoderJob, Phase, PlacedImage, StepPlan
from mmcore.worker.adapters import AdapterSlots
from mmcore.worker.batch import BatchBuffers
from mmcore.worker.drafting.head import HeadDrafter, StepRows
from mmcore.worker.drafting.rounds import Rounds
from mmcore.worker.encoder import EncoderRunner
from mmcore.worker.faults import is_out_of_memory, raise_if_device_is_lost
from mmcore.worker.graphs import DecodeGraphs
from mmcore.worker.launched import LaunchedStep
from mmcore.worker.logprobs import SCORED_ROWS, LogprobTensors, compute_logprobs
from mmcore.worker.sampler import TokenSampler, reads_history
from mmcore.worker.step_sampling import sample
from mmcore.worker.time_slices import TimeSlices, has_long_prefill
from mmcore.worker.transfers import indices, put, take
from mmcore_kernels import Kernels


class ModelRunner:
    """On a GPU, `launch` only queues work. Only a grammar and drafts wait for the device."""

    def __init__(
        self,
        family: Family,
        model: Model,
        kernels: Kernels,
        buffers: BatchBuffers,
        encoder: EncoderRunner,
        sampler: TokenSampler,
        graphs: DecodeGraphs | None = None,
        adapters: AdapterSlots | None = None,
        rounds: Rounds | None = None,
        head: HeadDrafter | None = None,
    ) -> None:
        self._rounds, self._head = rounds, head
        self._adapters = adapters or AdapterSlots(model.decoder)
        self.encoder, self._sampler = encoder, sampler
        self.time_slices = TimeSlices(kernels)
        self._kernels = kernels
        self._family, self._model, self._decoder = family, model, model.decoder
        self._buffers, self._graphs = buffers, graphs
        self._asynchronous = kernels.device.type != "cpu"
        # The last step's tokens, on the device, and their rows by run id.
        self._previous: tuple[Tensor | None, dict[int, int]] = None, {}

    @torch.inference_mode()
    def launch(self, plan: StepPlan) -> LaunchedStep:
        try:
            return self._launch(plan)
        except Exception as error:
            raise_if_device_is_lost(self._kernels.device)
            if not is_out_of_memory(error):
                raise
            why = str(error) or "out of memory"
        self._kernels.release_scratch()  # here, where the traceback no longer holds the tensors
        raise MemoryError(why)

    def _launch(self, plan: StepPlan) -> LaunchedStep:
        self._adapters.load(plan)  # first, since its time says nothing about a step's
        step, began = LaunchedStep(plan, self._decoder.output_vocab_size), time.perf_counter()
        step.wants_drafts = not self._asynchronous  # a GPU overlaps its steps, unless drafts pay
        self._kernels.on_progress()  # a graph reports none
        self.encoder.drop(plan.dropped)
        for op in plan.cache_ops:
            with self._adapters.for_all(op.adapter):
                features = self._merged(op.image) if op.image else None
                self._buffers.groups[op.group].run(op, self._decoder, features)
            del features  # so that the decoder can use its memory
        slices = self.time_slices
        if plan.chunks:
            with slices.interrupting(plan):
                self._run_decoder(step)
        spent = time.perf_counter() - began - step.draft_seconds
        seconds = slices.seconds(paced=plan.paced)
        if not self._asynchronous:
            step.tokens_per_slice = slices.tokens_per_slice(plan, spent)
            if has_long_prefill(plan) or (plan.paced and plan.extra_rows):
                seconds -= spent
        with self._adapters.for_all(plan.job.adapter if plan.job else None, "encoder"):
            if plan.finish_job:
                step.job_done = self.encoder.advance(plan.job, math.inf)
            elif not plan.job_waits:
                step.job_done = self.encoder.advance(plan.job, seconds, slices.newcomer_waits)
        self._previous = step.tokens, step.rows
        if plan.job and step.job_done:
            self._check_pieces(step, plan.job)
        if self._asynchronous:
            step.send_to_host(self._kernels.device)
        return step

    def _check_pieces(self, step: LaunchedStep, job: EncoderJob) -> None:
        keys = [piece.key for piece in job.pieces]
        step.finite_checks.append(
            torch.cat([self.encoder.encoded[key] for key in keys]).abs_().max()[None]
        )
        step.discard = partial(self.encoder.drop, keys)

    def _run_decoder(self, step: LaunchedStep) -> None:
        plan, rounds, slices = step.plan, self._rounds, self.time_slices
        decoding = all(chunk.phase is Phase.DECODE for chunk in plan.chunks)
        replays, began = decoding and not slices.must_run_eagerly(plan), time.perf_counter()
        # After a rejected draft a chunk may have several tokens, which only a round can replay.
        has_runs = any(len(chunk.token_ids) > 1 for chunk in plan.chunks)
        in_flight = any(chunk.token_ids[-1] == IN_FLIGHT for chunk in plan.chunks)
        plain = partial(self._run_without_drafts, step, replays and not has_runs)
        if rounds and replays and not (in_flight and has_runs):
            rounds.run(step, plain, slices.newcomer_waits)
            if self._head and step.drafted:  # or else the round has called `plain`
                self._head.after_step(step)
        else:
            plain()
        if decoding:
            slices.note_decode(plan, time.perf_counter() - began - step.draft_seconds)

    def _run_without_drafts(self, step: LaunchedStep, replays: bool) -> None:
        chunks = step.plan.chunks
        ends = list(accumulate(len(chunk.token_ids) for chunk in chunks))
        size = self._graphs.size_for(ends[-1]) if self._graphs and replays else None
        slots = self._adapters.slots_of(chunks)
        self._buffers.fill(chunks, size or 0, slots)
        in_flight = self._feed_tokens_in_flight(chunks, ends)
        if self._graphs and size:
            logits, rows = self._graphs.replay(size, ends[-1]), None
        else:
            with self._adapters.by_row(self._buffers.adapter_slots[: ends[-1]], slots):
                logits, rows = self._run_eagerly(step, ends)
        if sampled := sum(1 for chunk in chunks if chunk.sampling):
            _expect(logits, "logits", (sampled, self._decoder.output_vocab_size))
        sample(step, self._sampler, logits, in_flight)
        if self._head:
            self._head.after_step(step, rows)

    def _feed_tokens_in_flight(self, chunks: list[Chunk], ends: list[int]) -> dict[int, Tensor]:
        """Returns, by run id, those that the sampler must know."""
        tokens, rows = self._previous
        fed = [
            (c, end) for c, end in zip(chunks, ends, strict=True) if c.token_ids[-1] == IN_FLIGHT
        ]
        if not fed or tokens is None:
            return {}
        values = take(tokens, [rows[chunk.run_id] for chunk, _ in fed])
        put(self._buffers.token_ids, [end - 1 for _, end in fed], values)
        needed = (c.run_id for c, _ in fed if c.sampling and reads_history(c.sampling.params))
        return {run_id: tokens[rows[run_id]] for run_id in needed}

    def _run_eagerly(self, step: LaunchedStep, ends: list[int]) -> tuple[Tensor, StepRows | None]:
        """The logits, and what the multi-token head needs if there is one."""
        chunks = step.plan.chunks
        longest_run = max(len(chunk.token_ids) for chunk in chunks)
        token_ids, batch = self._buffers.batch(ends[-1], longest_run, runs=len(chunks))
        rows = [slice(end - len(c.token_ids), end) for c, end in zip(chunks, ends, strict=True)]
        hidden = self._decoder.embed(token_ids)
        inner = [
            features
            for chunk, own in zip(chunks, rows, strict=True)
            for image in chunk.images
            if (features := self._splice(image, chunk, hidden, own.start))
        ]
        sampled = [end - 1 for chunk, end in zip(chunks, ends, strict=True) if chunk.sampling]
        wants_all = self._head or len(sampled) == ends[-1] or any(c.targets for c in chunks)
        batch = replace(
            batch,
            coordinates=self._buffers.coordinates(chunks),
            inner_features=inner,
            wanted=None if wants_all else indices(sampled, hidden.device),
        )
        embeddings = hidden.clone() if self._head else None
        hidden = self._decoder.forward(hidden, batch)
        _expect(hidden, "forward", (ends[-1], self._decoder.width))
        step.finite_checks.append(hidden.sum()[None])  # a NaN must not reach the prefix cache
        for chunk, own in zip(chunks, rows, strict=True):
            if chunk.targets:
                step.prompt_logprobs[chunk.run_id] = self._prompt_logprobs(chunk, hidden[own])
        with self._adapters.narrowed(sampled):
            logits = self._decoder.logits(take(hidden, sampled))
        return logits, None if embeddings is None else StepRows(embeddings, hidden, batch)

    def _merged(self, image: PlacedImage) -> Tensor:
        pieces = [self.encoder.encoded[piece.key] for piece in image.pieces]
        return self._family.merge(self._model, image.plan, pieces)

    def _splice(
        self, image: PlacedImage, chunk: Chunk, hidden: Tensor, first_row: int
    ) -> tuple[Tensor, Tensor] | None:
        """Put the chunk's part of an image in `hidden`. Returns what inner layers add, if any."""
        positions, width = image.plan.feature_positions, self._decoder.width
        first, stop = (bisect_left(positions, p - image.start) for p in (chunk.start, chunk.stop))
        rows = [first_row + image.start + offset - chunk.start for offset in positions[first:stop]]
        with self._adapters.for_all(chunk.adapter):
            merged = self._merged(image)[first:stop]
        put(hidden, rows, merged[:, :width])
        if merged.shape[1] == width or not rows:
            return None
        return indices(rows, hidden.device), merged[:, width:]

    def _prompt_logprobs(self, chunk: Chunk, hidden: Tensor) -> list[LogprobTensors]:
        targets = indices(chunk.targets, hidden.device)
        targets.clamp_(max=self._decoder.output_vocab_size - 1)
        parts = zip(
            hidden[: len(targets)].split(SCORED_ROWS), targets.split(SCORED_ROWS), strict=True
        )
        with self._adapters.for_all(chunk.adapter):
            return [
                compute_logprobs(self._decoder.logits(rows), ids, chunk.alternatives)
                for rows, ids in parts
            ]


def _expect(tensor: Tensor, method: str, shape: tuple[int, int]) -> None:
    if tensor.shape != shape:
        raise RuntimeError(f"The decoder's {method} returned {tuple(tensor.shape)}, not {shape}.")
