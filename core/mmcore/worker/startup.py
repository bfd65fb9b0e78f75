"""Brings a device up: load, profile, plan memory, capture graphs."""

from __future__ import annotations

import os

import torch

from mmcore.args import EngineArgs
from mmcore.checkpoint.sources import open_tensors
from mmcore.errors import StartupError
from mmcore.family import Family
from mmcore.layers import Model, Weights
from mmcore.log import logger
from mmcore.worker import host
from mmcore.worker.batch import BatchBuffers
from mmcore.worker.cache import KVCache
from mmcore.worker.graphs import DecodeGraphs, batch_sizes
from mmcore.worker.memory import gibibytes, plan_memory, wanted_context
from mmcore.worker.profile import profile
from mmcore.worker.runner import StepRunner
from mmcore.worker.step import Capacity, WorkerInfo
from mmcore_kernels import CaptureError, Kernels, select_kernels

# A CPU reaches its peak speed on short chunks, which hold running streams up for less time.
_STEP_TOKENS = {"cpu": 512, "cuda": 8192}
_SEQUENCES = {"cpu": 64, "cuda": 256}


@torch.inference_mode()
def start_worker(args: EngineArgs, family: Family) -> tuple[StepRunner, WorkerInfo]:
    context = wanted_context(args, family.claim.max_length)
    device = _device(args)
    dtype = _dtype(args, family, device)
    dtype_name = str(dtype).removeprefix("torch.")
    try:
        kernels = select_kernels(device)
    except ValueError as error:
        raise StartupError(str(error)) from None
    logger.info(
        "Loading %s (%s) in %s; back end: %s.",
        *(family.checkpoint.name, family.claim.family, dtype_name, kernels.description),
    )
    tensors = open_tensors(family.checkpoint, family.claim.weights_file)
    model = family.build_model(Weights(tensors, kernels, dtype))

    sequences = args.max_num_seqs or _SEQUENCES[device.type]
    tokens = args.max_num_batched_tokens or max(_STEP_TOKENS[device.type], sequences)
    sequences = min(sequences, tokens)
    tokens = min(tokens, sequences * context)
    usable = _usable_memory(device, args.gpu_memory_utilization)
    measured = profile(family, model, kernels, dtype, tokens, sequences)
    memory = plan_memory(args, measured, usable, context, kernels.page_size, device.type == "cpu")
    cache = KVCache(kernels, model.decoder.kv_layout, dtype, memory.blocks)
    capacity = Capacity(
        context=memory.context,
        blocks=memory.blocks,
        block_size=kernels.page_size,
        step_tokens=tokens,
        sequences=min(sequences, memory.blocks - measured.image_blocks),
        piece_budget=measured.piece_budget,
        piece_rows=memory.piece_rows,
        cross_block_rows=cache.cross_block_rows,
        regime_lengths=tuple(family.claim.regime_lengths),
    )
    cross_blocks = min(args.image_limit * measured.image_blocks, memory.blocks)
    buffers = BatchBuffers(cache, tokens, sequences, capacity.context, cross_blocks)
    graphs = None if args.enforce_eager else _capture(family, model, kernels, buffers, capacity)
    info = WorkerInfo(
        capacity=capacity,
        backend=kernels.name,
        dtype=dtype_name,
        graphs={"decode": "captured" if graphs else "eager", "encoder": "eager"},
        input_vocab_size=model.decoder.input_vocab_size,
        output_vocab_size=model.decoder.output_vocab_size,
        asynchronous=device.type != "cpu",
    )
    logger.info(
        "Context: %d tokens. KV cache: up to %s, for %d tokens. Activations: %s. Decode: %s.",
        *(capacity.context, gibibytes(cache.blocks * cache.block_bytes)),
        *(
            cache.blocks * cache.page_size,
            gibibytes(measured.activation_bytes),
            info.graphs["decode"],
        ),
    )
    return StepRunner(family, model, kernels, buffers, graphs), info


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


def _capture(
    family: Family,
    model: Model,
    kernels: Kernels,
    buffers: BatchBuffers,
    capacity: Capacity,
) -> DecodeGraphs | None:
    declared = family.graphs()
    sizes = batch_sizes(declared.decode_batch_sizes, capacity.sequences)
    if not (declared.decode and sizes and kernels.can_capture):
        return None
    try:
        return DecodeGraphs(kernels, model.decoder, buffers, sizes, capacity)
    except Exception as error:
        cause = error if isinstance(error, CaptureError) else repr(error)
        logger.warning("The decode step runs eagerly, because its capture failed: %s", cause)
        return None
