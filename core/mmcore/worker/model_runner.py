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
from mmcore.layers import Batch, Model
from mmcore.step import IN_FLIGHT, Chunk, EncoderJob, Phase, PlacedImage, StepPlan
from mmcore.worker.adapters import AdapterSlots
from mmcore.worker.batch import BatchBuffers
from mmcore.worker.device_slices import DeviceSlices
from mmcore.worker.drafting.head import HeadDrafter, StepRows
from mmcore.worker.drafting.rounds import Rounds
from mmcore.worker.encoder import EncoderRunner
from mmcore.worker.faults import is_out_of_memory, raise_if_device_is_lost
from mmcore.worker.graphs import DecodeGraphs
from mmcore.worker.in_flight import SampledTokens
from mmcore.worker.launched import LaunchedStep
from mmcore.worker.logprobs import SCORED_ROWS, LogprobTensors, compute_logprobs
from mmcore.worker.mixed_graphs import LayerInputs, MixedGraphs
from mmcore.worker.sampler import TokenSampler
from mmcore.worker.step_sampling import sample
from mmcore.worker.time_slices import TimeSlices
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
        mixed: MixedGraphs | None = None,
    ) -> None:
        self._rounds, self._head = rounds, head
        self._adapters = adapters or AdapterSlots(model.decoder)
        self.encoder, self._sampler = encoder, sampler
        self.time_slices = TimeSlices(kernels)
        self._kernels = kernels
        self._family, self._model, self._decoder = family, model, model.decoder
        self._buffers, self._graphs, self._mixed = buffers, graphs, mixed
        self._asynchronous = kernels.device.type != "cpu"
        self._pacing: TimeSlices | DeviceSlices = self.time_slices
        if self._asynchronous:
            self._pacing = DeviceSlices(kernels.device, encoder.usage)
        self._previous = SampledTokens()

    @property
    def replays(self) -> int:
        """Of the decoder's graphs."""
        return self._buffers.replays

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
        self._pacing.begin(plan)
        step = LaunchedStep(plan, self._decoder.output_vocab_size)
        step.wants_drafts = not self._asynchronous  # a GPU overlaps its steps, unless drafts pay
        self._kernels.on_progress()  # a graph reports none
        self.encoder.drop(plan.dropped)
        for op in plan.cache_ops:
            with self._adapters.for_all(op.adapter):
                features = self._merged(op.image) if op.image else None
                self._buffers.groups[op.group].run(op, self._decoder, features)
            del features  # so that the decoder can use its memory
        if plan.chunks:
            with self.time_slices.interrupting(plan):
                self._run_decoder(step)
        encoder_slice = self._pacing.after_decoder(step)
        with self._adapters.for_all(plan.job.adapter if plan.job else None, "encoder"):
            if plan.finish_job:
                step.job_done = self.encoder.advance(plan.job, math.inf)
            elif not plan.job_waits:
                step.job_done = self.encoder.advance(plan.job, *encoder_slice)
        self._pacing.after_encoder()
        self._previous = step.sampled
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
        decoding = Phase.PREFILL not in [chunk.phase for chunk in plan.chunks]
        replays, began = decoding and not slices.must_run_eagerly(plan), time.perf_counter()
        ends = [*accumulate([len(chunk.token_ids) for chunk in plan.chunks])]
        # After a rejected draft a chunk may have several tokens, which only a round can replay.
        has_runs = ends[-1] > len(ends)
        plain = partial(self._run_without_drafts, step, ends, replays and not has_runs)
        if rounds and replays and not (has_runs and _in_flight(plan.chunks)):
            rounds.run(step, plain, slices.newcomer_waits)
            if self._head and step.drafted:  # or else the round has called `plain`
                self._head.after_step(step)
        else:
            plain()
        if decoding:
            slices.note_decode(plan, time.perf_counter() - began - step.draft_seconds)

    def _run_without_drafts(self, step: LaunchedStep, ends: list[int], replays: bool) -> None:
        """`ends` has the row after each chunk. `replays` allows the decode graphs."""
        chunks, graphs = step.plan.chunks, self._graphs
        size = graphs.size_for(ends[-1]) if graphs and replays else None
        bucket = self._mixed.size_for(ends[-1]) if self._mixed and not size else None
        slots = self._adapters.slots_of(chunks)
        self._buffers.fill(chunks, size or bucket or 0, slots, mixed=bool(bucket))
        self._feed_tokens_in_flight(chunks, ends)
        sampled = [end - 1 for chunk, end in zip(chunks, ends, strict=True) if chunk.sampling]
        if graphs and size:
            logits, rows = graphs.replay(size, ends[-1]), None
        else:
            logits, rows = self._run_in_parts(step, ends, sampled, slots, bucket)
        if sampled:
            _expect(logits, "logits", (len(sampled), self._decoder.output_vocab_size))
        sample(step, self._sampler, logits, self._previous)
        if self._head:
            self._head.after_step(step, rows)

    def _feed_tokens_in_flight(self, chunks: list[Chunk], ends: list[int]) -> None:
        tokens, rows = self._previous.tokens, self._previous.rows
        if tokens is not None and (fed := _in_flight(chunks)):
            values = take(tokens, [rows[chunks[index].run_id] for index in fed])
            put(self._buffers.token_ids, [ends[index] - 1 for index in fed], values)

    def _run_in_parts(
        self,
        step: LaunchedStep,
        ends: list[int],
        sampled: list[int],
        slots: list[int] | None,
        bucket: int | None,
    ) -> tuple[Tensor, StepRows | None]:
        """The logits, and what the multi-token head needs. With a `bucket`, the layers replay."""
        chunks, rows, mixed = step.plan.chunks, ends[-1], self._mixed
        inputs = self._embed(chunks, ends, slots, bucket or rows)
        scored = [(chunk, end) for chunk, end in zip(chunks, ends, strict=True) if chunk.targets]
        embeddings = inputs.hidden[:rows].clone() if self._head else None
        with self._adapters.by_row(self._buffers.adapter_slots[:rows], slots):
            if mixed and bucket and mixed.takes(inputs):
                hidden = mixed.replay(inputs)[:rows]
            else:
                wants_all = self._head or len(sampled) == rows or scored
                wanted = None if wants_all else indices(sampled, inputs.hidden.device)
                batch = self._batch(chunks, rows, inputs, wanted)
                hidden = self._decoder.forward(inputs.hidden[:rows], batch)
            _expect(hidden, "forward", (rows, self._decoder.width))
            step.finite_checks.append(hidden.sum()[None])  # a NaN must not reach the prefix cache
            for chunk, end in scored:
                own = hidden[end - len(chunk.token_ids) : end]
                step.prompt_logprobs[chunk.run_id] = self._prompt_logprobs(chunk, own)
            with self._adapters.narrowed(sampled):
                logits = self._decoder.logits(take(hidden, sampled))
        if embeddings is None:
            return logits, None
        return logits, StepRows(embeddings, hidden, self._batch(chunks, rows, inputs))

    def _embed(
        self, chunks: list[Chunk], ends: list[int], slots: list[int] | None, padded: int
    ) -> LayerInputs:
        buffers = self._buffers
        with self._adapters.by_row(buffers.adapter_slots[:padded], slots):
            hidden = self._decoder.embed(buffers.token_ids[:padded])
        inner = [
            features
            for chunk, end in zip(chunks, ends, strict=True)
            for image in chunk.images
            if (features := self._splice(image, chunk, hidden, end - len(chunk.token_ids)))
        ]
        return LayerInputs(hidden, buffers.coordinates(chunks), inner)

    def _batch(
        self, chunks: list[Chunk], rows: int, inputs: LayerInputs, wanted: Tensor | None = None
    ) -> Batch:
        longest_run = max(len(chunk.token_ids) for chunk in chunks)
        _, batch = self._buffers.batch(rows, longest_run, runs=len(chunks))
        coordinates, inner = inputs.coordinates, inputs.inner_features
        return replace(batch, coordinates=coordinates, inner_features=inner, wanted=wanted)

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


def _in_flight(chunks: list[Chunk]) -> list[int]:
    """The indices of those whose last token the step before has sampled."""
    return [index for index, chunk in enumerate(chunks) if chunk.token_ids[-1] == IN_FLIGHT]


def _expect(tensor: Tensor, method: str, shape: tuple[int, int]) -> None:
    if tensor.shape != shape:
        raise RuntimeError(f"The decoder's {method} returned {tuple(tensor.shape)}, not {shape}.")
