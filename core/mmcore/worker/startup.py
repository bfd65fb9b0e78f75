"""Brings a worker up: load, profile, plan memory, capture graphs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from mmcore.args import EngineArgs
from mmcore.checkpoint.adaptable import AdaptableLayers
from mmcore.errors import StartupError
from mmcore.family import Family
from mmcore.layers.model import cache_states
from mmcore.log import logger
from mmcore.machine import room_under_ulimits
from mmcore.step import Capacity, WorkerInfo
from mmcore.worker.adapters import open_slots, plan_slots
from mmcore.worker.batch import BatchBuffers
from mmcore.worker.cache.layout import CacheLayout
from mmcore.worker.cache.storage import KVCache
from mmcore.worker.capture import capture_graphs
from mmcore.worker.collectives import RankGroup
from mmcore.worker.device import Device, open_device
from mmcore.worker.drafting import setup as drafting
from mmcore.worker.drafting.head import HeadDrafter
from mmcore.worker.encoder import EncoderRunner, LocalEncoderRunner
from mmcore.worker.encoder_parallel import ParallelEncoderRunner
from mmcore.worker.faults import is_out_of_memory
from mmcore.worker.finite_weights import report_faults
from mmcore.worker.loading import LoadedModel, load_model
from mmcore.worker.lockstep import SharedSampler
from mmcore.worker.memory import more_memory, plan_memory, readable, wanted_context
from mmcore.worker.model_runner import ModelRunner
from mmcore.worker.probes import check_probes
from mmcore.worker.profile import Profile
from mmcore.worker.rank_info import CAPTURE, LOADING, PROFILING, Heartbeat, RankInfo
from mmcore.worker.sampler import Sampler, TokenSampler
from mmcore.worker.step_size import largest_step

_CPU_CACHED_TOKENS = 1 << 16  # cached prefixes would otherwise come to touch the whole KV cache


@dataclass(frozen=True)
class Worker:
    runner: ModelRunner
    info: WorkerInfo
    group: RankGroup | None
    sampler: Sampler


@contextmanager
def _explaining_a_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = error.__cause__ if isinstance(error, StartupError) else error  # a hook's is wrapped
        if cause is None or not is_out_of_memory(cause):
            raise
        what = f"Start-up ran out of memory: {error!r}" if cause is error else str(error)
        raise StartupError(
            f"{what.rstrip('.')}. {more_memory()}, or use a smaller model or KV cache."
        ) from error


@_explaining_a_lack_of_memory()
@torch.inference_mode()
def start_worker(
    args: EngineArgs,
    family: Family,
    rank_info: RankInfo | None = None,
    heartbeat: Heartbeat | None = None,
    predecessor: WorkerInfo | None = None,
) -> Worker:
    """A successor keeps its predecessor's capacity, against which requests have been checked."""
    context, heartbeat = (
        wanted_context(args, family.claim.decoder.max_length),
        heartbeat or Heartbeat(),
    )
    device = open_device(args, rank_info or RankInfo(), heartbeat, family.checkpoint.config)
    kernels, group, dtype = device.kernels, device.group, device.dtype
    heartbeat.enter(LOADING)
    room = predecessor.adapter_room if predecessor else None
    adaptable = plan_slots(args, family.source, device, room)
    loaded = load_model(args, family, device, adaptable)
    model, quantised = loaded.model, bool(loaded.quantization)
    # A successor loads an adapter when it is needed, so one that has gone cannot stop it.
    adapters = open_slots(args, family.source, model.decoder, adaptable, fill=not predecessor)

    heartbeat.enter(PROFILING)
    measured, layout = None, CacheLayout(kernels, cache_states(model), dtype)
    if predecessor:
        capacity, per_patch = predecessor.capacity, predecessor.pixel_bytes_per_patch
    else:
        with adapters.measuring():
            capacity, measured = _measure_capacity(args, family, loaded, device, layout, context)
        capacity = replace(capacity, adapter_slots=adaptable.slots if adaptable else 0)
        per_patch = measured.pixel_bytes_per_patch
        faults = {k: v for own in device.all_gather(loaded.faults) for k, v in own.items()}
        report_faults(faults, trial_was_finite=measured.finite, quantised=quantised)
        check_probes(family, model, layout, capacity.step_tokens, quantised=quantised)
        capacity = replace(capacity, most_drafts=drafting.most_drafts(args._speculation, capacity))
    copy = None
    if "self" in predecessor.draft_sources if predecessor else capacity.most_drafts:
        copy, capacity = drafting.coarse_copy(args, family, device, loaded, capacity, measured)
    if device.kind != "cpu":  # or what the profile left in torch's cache would stay beside this
        kernels.release_scratch()
    buffers = BatchBuffers(KVCache(layout, capacity.blocks), capacity)
    head = HeadDrafter.of(model, buffers, capacity) if capacity.most_drafts else None

    device.all_gather(None)  # so that a slow loader is not taken for a hang in capture
    heartbeat.enter(CAPTURE)
    own = replace(capacity, piece_budget=capacity.piece_budget // device.rank_info.size)
    graphs = capture_graphs(
        family,
        model,
        kernels,
        buffers,
        own,
        eager=args.enforce_eager,
        agree=lambda fine: all(device.all_gather(fine)),
        trials=loaded.trials,
        coarse=copy,
        head=head,
    )
    encode = adapters.choosing(graphs.encoder, model.encoder)
    local = LocalEncoderRunner(encode, kernels.device, kernels.on_progress)
    encoder: EncoderRunner = local
    own_sampler = Sampler(kernels, family)
    own_sampler.prepare(capacity.sequences, model.decoder.output_vocab_size)
    sampler: TokenSampler = own_sampler
    if group:
        encoder = ParallelEncoderRunner(local, group, own.piece_budget, kernels.device)
        sampler = SharedSampler(sampler, group)
    rounds = None
    sources: tuple[str, ...] = ()
    if capacity.most_drafts:
        rounds, sources = drafting.build_rounds(
            *(args._speculation, device, model, buffers, adapters),
            *(graphs, copy, own_sampler, sampler, head),
        )
    runner = ModelRunner(
        *(family, model, kernels, buffers, encoder, sampler),
        *(graphs.decode, adapters, rounds, head, graphs.mixed),
    )
    info = WorkerInfo(
        capacity=capacity,
        backend=kernels.name,
        dtype=str(dtype).removeprefix("torch."),
        quantization=loaded.quantization,
        graphs=graphs.statuses,
        input_vocab_size=model.decoder.input_vocab_size,
        output_vocab_size=model.decoder.output_vocab_size,
        asynchronous=device.kind != "cpu",
        pixel_bytes_per_patch=per_patch,
        adapter_room=room or (adaptable.room() if adaptable else None),
        draft_sources=sources,
    )
    if measured:
        logger.info("%s", _table(info, measured, loaded.weight_bytes, adaptable))
    return Worker(runner, info, group, own_sampler)


def _measure_capacity(
    args: EngineArgs,
    family: Family,
    loaded: LoadedModel,
    device: Device,
    layout: CacheLayout,
    context: int,
) -> tuple[Capacity, Profile]:
    model, kind, page = loaded.model, device.kind, device.kernels.page_size
    usable = device.usable_memory(args.gpu_memory_utilization)
    tokens, sequences, measured = largest_step(
        args, family, loaded, device, layout, context, usable
    )
    mappable = min(device.all_gather(min(room_under_ulimits().values(), default=math.inf)))
    wanted = Capacity(
        context=context,
        blocks=0,
        block_size=page,
        step_tokens=tokens,
        sequences=sequences,
        piece_budget=measured.piece_budget * device.rank_info.size,
        pausable_jobs=model.reentrant_encoder,
        regime_lengths=tuple(family.claim.decoder.regime_lengths),
        groups=layout.groups,
        request_image_blocks=args.image_limit * measured.image_blocks,
        longest_span=measured.longest_span,
        steps_in_flight=1 if kind == "cpu" else 2,
        wide_steps=kind != "cpu",
    )
    if kind == "cpu":
        wanted = replace(wanted, max_idle_blocks=_CPU_CACHED_TOKENS // page * wanted.token_blocks)
    advice = loaded.advise(usable + loaded.weight_bytes - measured.activation_bytes)
    return plan_memory(args, measured, usable, wanted, kind == "cpu", mappable, advice), measured


def _table(
    info: WorkerInfo, measured: Profile, weight_bytes: int, adaptable: AdaptableLayers | None
) -> str:
    capacity = info.capacity
    at_full_context = capacity.blocks // capacity.blocks_for(capacity.context)
    tokens = max(capacity.cache_tokens, at_full_context * capacity.context)
    at_full_context = min(capacity.sequences, at_full_context)
    activations, kv_bytes = (
        readable(measured.activation_bytes),
        capacity.blocks * measured.block_bytes,
    )
    rows = {
        "weights": readable(weight_bytes) if weight_bytes else "random",
        "activations": f"{activations} at {capacity.step_tokens} tokens a step",
        "KV cache": f"up to {readable(kv_bytes)}, for {tokens} tokens",
        "piece cache": f"up to {readable(capacity.piece_rows * measured.row_bytes)}",
        "context": f"{capacity.context} tokens",
        "concurrency": f"{capacity.sequences} requests, or {at_full_context} at full context",
        "decode step": info.graphs["decode"],
        "drafts": ", ".join(info.draft_sources) or "none",
    }
    if "mixed" in info.graphs:
        rows["mixed step"] = info.graphs["mixed"]
    if adaptable:
        size, slots, rank = readable(adaptable.nbytes), adaptable.slots, adaptable.rank
        rows["adapters"] = f"{size}, for {slots} at once of rank up to {rank}"
    return "\n".join(["Memory plan:", *(f"  {name:<12} {value}" for name, value in rows.items())])
