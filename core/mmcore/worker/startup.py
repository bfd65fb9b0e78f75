"""Brings a device up: load, profile, plan memory, capture graphs."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import replace

import torch

from mmcore.args import EngineArgs
from mmcore.checkpoint.sources import TensorSource, open_tensors
from mmcore.errors import StartupError
from mmcore.family import Family
from mmcore.layers import Model, Weights
from mmcore.log import logger
from mmcore.worker import host
from mmcore.worker.batch import BatchBuffers
from mmcore.worker.cache import KVCache
from mmcore.worker.capture import capture_graphs
from mmcore.worker.memory import plan_memory, readable, wanted_context
from mmcore.worker.profile import Profile, profile
from mmcore.worker.runner import StepRunner
from mmcore.worker.step import Capacity, WorkerInfo
from mmcore_kernels import Kernels, select_kernels

# A CPU reaches its peak speed on short chunks, which hold running streams up for less time.
_STEP_TOKENS = {"cpu": 512, "cuda": 8192}
_SEQUENCES = {"cpu": 64, "cuda": 256}
_CPU_CACHED_TOKENS = 1 << 16  # cached prefixes would otherwise come to touch the whole KV cache


@torch.inference_mode()
def start_worker(
    args: EngineArgs,
    family: Family,
    predecessor: WorkerInfo | None = None,
    on_progress: Callable[[], None] | None = None,
) -> tuple[StepRunner, WorkerInfo]:
    """A successor keeps its predecessor's capacity, against which requests have been checked."""
    context = wanted_context(args, family.claim.decoder.max_length)
    device = _device(args)
    dtype = _dtype(args, family, device)
    dtype_name = str(dtype).removeprefix("torch.")
    try:
        kernels = select_kernels(device, args.attention_backend)
    except ValueError as error:
        raise StartupError(str(error)) from None
    logger.info(
        "Loading %s (%s) in %s; back end: %s.",
        *(family.checkpoint.name, family.claim.family, dtype_name, kernels.description),
    )
    kernels.on_progress = on_progress or kernels.on_progress
    tensors = open_tensors(family.checkpoint, family.claim.weights_file)
    weight_bytes = _check_weights_fit(tensors, dtype, device)
    model = family.build_model(Weights(tensors, kernels, dtype))

    measured = None
    if predecessor:
        capacity, per_patch = predecessor.capacity, predecessor.pixel_bytes_per_patch
    else:
        capacity, measured = _measure_capacity(args, family, model, kernels, dtype, context)
        per_patch = measured.pixel_bytes_per_patch
    cache = KVCache(kernels, model.decoder.kv_layout, dtype, capacity.blocks)
    capacity = replace(capacity, cross_block_rows=cache.cross_block_rows)
    buffers = BatchBuffers(
        cache,
        capacity.step_tokens,
        capacity.sequences,
        capacity.context,
        capacity.request_cross_blocks,
    )
    graphs = capture_graphs(family, model, kernels, buffers, capacity, eager=args.enforce_eager)
    info = WorkerInfo(
        capacity=capacity,
        backend=kernels.name,
        dtype=dtype_name,
        graphs=graphs.statuses,
        input_vocab_size=model.decoder.input_vocab_size,
        output_vocab_size=model.decoder.output_vocab_size,
        asynchronous=device.type != "cpu",
        pixel_bytes_per_patch=per_patch,
    )
    if measured:
        logger.info("%s", _table(info, measured, weight_bytes))
    return StepRunner(family, model, kernels, buffers, graphs), info


def _check_weights_fit(tensors: TensorSource, dtype: torch.dtype, device: torch.device) -> int:
    """Returns their size. On a CPU, the system would kill the process without a word."""
    size = sum(map(math.prod, (tensors.shapes or {}).values())) * dtype.itemsize
    if size > (free := _usable_memory(device, 1.0)):
        smaller = "--dtype bfloat16" if dtype.itemsize > 2 else "a smaller model"
        raise StartupError(
            f"The weights need {readable(size)}, but only {readable(free)} of memory is free. "
            f"Free some, or use {smaller}."
        )
    return size


def _measure_capacity(
    args: EngineArgs,
    family: Family,
    model: Model,
    kernels: Kernels,
    dtype: torch.dtype,
    context: int,
) -> tuple[Capacity, Profile]:
    kind, page = kernels.device.type, kernels.page_size
    sequences = args.max_num_seqs or _SEQUENCES[kind]
    tokens = min(
        args.max_num_batched_tokens or max(_STEP_TOKENS[kind], sequences), sequences * context
    )
    usable = _usable_memory(kernels.device, args.gpu_memory_utilization)
    while True:
        sequences = min(sequences, tokens)
        try:
            measured = profile(family, model, kernels, dtype, tokens, sequences)
            break
        except MemoryError as error:
            if tokens == 1:
                raise StartupError(
                    f"Even the smallest step runs out of memory ({error}). Free some memory, or "
                    f"choose smaller images with --mm-processor-kwargs."
                ) from None
            tokens //= 2
            logger.warning("The largest step ran out of memory; trying %d tokens a step.", tokens)
    memory = plan_memory(args, measured, usable, context, page, kind == "cpu")
    capacity = Capacity(
        context=memory.context,
        blocks=memory.blocks,
        block_size=page,
        step_tokens=tokens,
        sequences=min(sequences, memory.blocks - measured.image_blocks),
        piece_budget=measured.piece_budget,
        piece_rows=memory.piece_rows,
        regime_lengths=tuple(family.claim.decoder.regime_lengths),
        request_cross_blocks=min(args.image_limit * measured.image_blocks, memory.blocks),
        idle_blocks=_CPU_CACHED_TOKENS // page if kind == "cpu" else None,
    )
    return capacity, measured


def _table(info: WorkerInfo, measured: Profile, weight_bytes: int) -> str:
    capacity = info.capacity
    tokens = capacity.blocks * capacity.block_size
    at_full_context = min(capacity.sequences, tokens // capacity.context)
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
    }
    return "\n".join(["Memory plan:", *(f"  {name:<12} {value}" for name, value in rows.items())])


def _device(args: EngineArgs) -> torch.device:
    if args.device != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if args.device == "cuda":
        raise StartupError("torch sees no CUDA device. Check the driver, or use --device cpu.")
    quota = host.core_quota()
    if quota and quota < torch.get_num_threads() and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(quota)  # more threads than the quota would be throttled
    return torch.device("cpu")


def _dtype(args: EngineArgs, family: Family, device: torch.device) -> torch.dtype:
    if args.dtype != "auto":
        chosen: torch.dtype = getattr(torch, args.dtype)
        return chosen
    if device.type == "cpu":
        return torch.bfloat16  # the only 16-bit type that processors multiply directly
    config = family.checkpoint.config
    stored_as_half = (config.get("dtype") or config.get("torch_dtype")) == "float16"
    has_bfloat16 = torch.cuda.get_device_capability(device)[0] >= 8
    return torch.bfloat16 if has_bfloat16 and not stored_as_half else torch.float16


def _usable_memory(device: torch.device, share: float) -> int:
    if device.type == "cpu":
        return int(host.available_memory() * share)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return int(min(free * 0.95, total * share - torch.cuda.memory_reserved(device)))
