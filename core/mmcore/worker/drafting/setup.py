"""Decides at start-up which sources will draft, and makes room for the model's coarse copy."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import partial

from mmcore.args import EngineArgs
from mmcore.family import Family
from mmcore.layers import Model
from mmcore.layers.model import head_of
from mmcore.log import logger
from mmcore.speculative_config import MOST_DRAFTS, Speculation
from mmcore.step import Capacity
from mmcore.worker.adapters import AdapterSlots
from mmcore.worker.batch import BatchBuffers
from mmcore.worker.calibration import run_on_text, run_on_tokens
from mmcore.worker.capture import CapturedGraphs
from mmcore.worker.device import Device
from mmcore.worker.drafting.coarse_copy import CoarseCopy
from mmcore.worker.drafting.drafter import Drafter
from mmcore.worker.drafting.head import HeadDrafter
from mmcore.worker.drafting.proposer import Proposer
from mmcore.worker.drafting.rounds import Rounds
from mmcore.worker.drafting.self_drafter import SelfDrafter
from mmcore.worker.faults import is_out_of_memory, raise_if_device_is_lost
from mmcore.worker.loading import LoadedModel
from mmcore.worker.profile import Profile
from mmcore.worker.run_stage import RunStage
from mmcore.worker.sampler import Sampler, TokenSampler

_FIXED_DRAFTS = 3
_CALIBRATION_TOKENS = 64
_MOST_CACHED_BYTES = 1 << 30  # of disk, since nobody asked for the copy
# Smaller weights stay in the processor's caches, where fewer bits save nothing.
_LEAST_STEP_BYTES = 32 << 20
_LARGEST_DRAFT_SHARE = 0.6  # of the bytes that a step reads
_LARGEST_CACHE_SHARE = 0.25  # of the KV cache, that the copy may take


def most_drafts(speculation: Speculation, capacity: Capacity) -> int:
    if not speculation.sources:
        return 0
    wanted = speculation.most_drafts or (MOST_DRAFTS if speculation.adaptive else _FIXED_DRAFTS)
    return min(wanted, MOST_DRAFTS, capacity.step_tokens - 1, capacity.context - 1)


def coarse_copy(
    args: EngineArgs,
    family: Family,
    device: Device,
    loaded: LoadedModel,
    capacity: Capacity,
    measured: Profile | None,
) -> tuple[CoarseCopy | None, Capacity]:
    """With nothing `measured`, the capacity is a predecessor's, which left room for a copy."""
    if not (copy := _plan_copy(args, family, device, loaded.model, loaded.weight_bytes)):
        return None, capacity
    smaller = _make_room(args, device, copy, capacity, measured) if measured else capacity
    if smaller and _build_copy(family, device, loaded, copy):
        return copy, smaller
    return None, capacity


def _plan_copy(
    args: EngineArgs, family: Family, device: Device, model: Model, weight_bytes: int
) -> CoarseCopy | None:
    """Not yet built. Unless it was asked for, there is one only where it is known to pay.

    A multi-token head drafts in its place, since that reads far fewer weights.
    """
    speculation = args._speculation
    suits = device.kernels.name == "cpu" and weight_bytes >= _LEAST_STEP_BYTES
    if "self" not in speculation.sources or head_of(model) or not (speculation.named or suits):
        return None
    copy = CoarseCopy(device.kernels, partial(run_on_tokens, family, device, model, [0, 0]))
    pays = copy.draft_bytes <= copy.step_bytes * _LARGEST_DRAFT_SHARE
    if all(device.all_gather(copy.nbytes and (pays or speculation.named))):
        return copy
    if speculation.named:
        logger.warning("The model cannot draft for itself: it has no weights to put in fewer bits.")
    return None


def _make_room(
    args: EngineArgs, device: Device, copy: CoarseCopy, capacity: Capacity, measured: Profile
) -> Capacity | None:
    """None if memory is short. The copy never costs any context, or a running request."""
    planned = measured.activation_bytes + capacity.piece_rows * measured.row_bytes
    planned += capacity.blocks * measured.block_bytes
    needed = planned + max(device.all_gather(copy.nbytes))
    lacking = max(0, needed - device.usable_memory(args.gpu_memory_utilization))
    blocks = capacity.blocks - -(-lacking // measured.block_bytes)
    least = max(capacity.blocks_for(capacity.context), capacity.sequences * capacity.blocks_for(1))
    least = max(least + measured.image_blocks, int(capacity.blocks * (1 - _LARGEST_CACHE_SHARE)))
    if lacking and (blocks < least or args.kv_cache_memory_bytes or args.num_gpu_blocks_override):
        logger.info("There is too little memory for the model to draft for itself.")
        return None
    image_blocks = min(capacity.request_image_blocks, blocks)
    return replace(capacity, blocks=blocks, request_image_blocks=image_blocks)


def _build_copy(family: Family, device: Device, loaded: LoadedModel, copy: CoarseCopy) -> bool:
    """Whether every rank had the memory for it."""
    store = loaded.store if device.kind == "cpu" and copy.nbytes <= _MOST_CACHED_BYTES else None
    built, kept = True, None
    with suppress(MemoryError):
        kept = store.recall_copy() if store else None
    known = all(device.all_gather(kept is not None and len(kept) == len(copy.matrices)))
    try:
        if known and kept:
            copy.matrices = kept
        else:
            copy.build(partial(run_on_text, family, device, loaded.model, _CALIBRATION_TOKENS))
            if store:
                store.keep_copy(copy.matrices)
    except Exception as error:
        raise_if_device_is_lost(device.kernels.device)
        if not is_out_of_memory(error):
            raise
        logger.warning("The model cannot draft for itself, because memory ran out.")
        built = False
    return all(device.all_gather(built))


def build_rounds(
    speculation: Speculation,
    device: Device,
    model: Model,
    buffers: BatchBuffers,
    adapters: AdapterSlots,
    graphs: CapturedGraphs,
    copy: CoarseCopy | None,
    own_sampler: Sampler,
    sampler: TokenSampler,
    head: HeadDrafter | None = None,
) -> tuple[Rounds, tuple[str, ...]]:
    """Also names the sources. `sampler` is the one that the ranks share."""
    stage = partial(RunStage, head.decoder if head else model.decoder, buffers, adapters)
    drafter: Drafter | None = head
    if head:
        head.use_graphs(graphs.draft)
    elif copy:
        drafter = SelfDrafter(copy, stage(graphs.draft), from_start=buffers.is_sequential)
    elif speculation.named and "mtp" in speculation.sources:
        logger.warning("There is no multi-token head to draft with, so mtp has no effect.")
    rounds = Rounds(
        speculation,
        Proposer(speculation, own_sampler, drafter, model.decoder.output_vocab_size),
        drafter,
        stage(graphs.verify),
        sampler,
        device.group,
        asynchronous=device.kind != "cpu",
        repeats_rows=buffers.is_sequential,
        rows_like_one=device.kernels._most_rows_like_one(device.dtype),
    )
    free = sorted(speculation.sources & {"ngram", "grammar"})
    return rounds, (*([drafter.source] if drafter else ()), *free)
