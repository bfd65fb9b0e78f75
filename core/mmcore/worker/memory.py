"""Divides the memory that is left after the weights between the caches."""

from __future__ import annotations

import math
from dataclasses import replace

from mmcore.args import EngineArgs
from mmcore.errors import StartupError
from mmcore.log import logger
from mmcore.machine import available_memory, room_under_ulimits
from mmcore.step import Capacity
from mmcore.worker.profile import Profile

_PIECE_CACHE_BYTES = 256 << 20
_PIECE_CACHE_SHARE = 0.1
_PIECE_CACHE_ROWS = 1 << 17
_GPU_PIECE_CACHE_SHARE = 0.05
_IMAGES_PER_RANK = 4  # one caller may fill half the cache, with a job running and the next waiting
# Free memory drifts, and a length that an error has just suggested must still start.
_DRIFT = 1.02
# Cached prefixes fill whatever they are given, and a CPU's memory is not ours alone.
_CPU_KV_BYTES = 4 << 30
# A ulimit counts all that is mapped, such as each new thread's stack and heap, which no step shows.
_ULIMIT_KV_SHARE = 0.5


def wanted_context(args: EngineArgs, supported: int) -> int:
    if args.max_model_len and args.max_model_len > supported:
        raise StartupError(
            f"--max-model-len is {args.max_model_len}, but the model supports at most {supported} "
            f"tokens. Lower it, or leave it out. To go beyond what the config allows, raise its "
            f"max_position_embeddings with --hf-overrides."
        )
    return args.max_model_len or supported


def plan_memory(
    args: EngineArgs,
    profile: Profile,
    usable: int,
    wanted: Capacity,
    on_cpu: bool,
    mappable: float = math.inf,
    advice: str = "",
) -> Capacity:
    """Gives `wanted` its blocks and piece rows, and cuts its context and sequences to fit them.

    `mappable` is what a ulimit leaves after the profile, which limits only a CPU's caches. `advice`
    says how to leave more room, if there is none for the KV cache.
    """
    context = wanted.context
    if on_cpu:
        usable = int(min(usable, mappable * args.gpu_memory_utilization))
    spare = usable - profile.activation_bytes
    piece_rows = _piece_rows(profile, spare, args.tensor_parallel_size, on_cpu)
    blocks = (spare - piece_rows * profile.row_bytes) // profile.block_bytes
    one_request = wanted.blocks_for(context) + profile.image_blocks
    if not on_cpu and blocks < one_request:  # the context matters more than a large piece cache
        lacking = (one_request - blocks) * profile.block_bytes // max(profile.row_bytes, 1) + 1
        piece_rows = max(piece_rows - lacking, _piece_rows(profile, spare, 1, on_cpu=True))
        blocks = (spare - piece_rows * profile.row_bytes) // profile.block_bytes
    if args.max_model_len and blocks < one_request <= blocks * _DRIFT:
        blocks = one_request
    if on_cpu:
        most = int(min(_CPU_KV_BYTES, mappable * _ULIMIT_KV_SHARE))
        blocks = min(blocks, max(most // profile.block_bytes, one_request))
    if args.kv_cache_memory_bytes:
        blocks = args.kv_cache_memory_bytes // profile.block_bytes
    blocks = args.num_gpu_blocks_override or blocks

    fits = wanted.tokens_within(blocks - profile.image_blocks)
    remedy = f"{more_memory()}, or raise --gpu-memory-utilization"
    if not fits and advice:
        remedy += f", or {advice}"
    if args.kv_cache_memory_bytes or args.num_gpu_blocks_override:
        remedy = "Enlarge the KV cache that you set"
        if not fits and blocks > profile.image_blocks:
            least = wanted.blocks_for(1) + profile.image_blocks
            raise StartupError(
                f"The KV cache has {blocks} blocks, but one request needs at least {least}, or "
                f"{readable(least * profile.block_bytes)}. {remedy}."
            )
    if not fits:
        raise StartupError(
            f"No memory is left for the KV cache: {readable(max(usable, 0))} remain after the "
            f"weights, and a step needs {readable(profile.activation_bytes)}. {remedy}."
        )
    if fits < context and args.max_model_len:
        raise StartupError(
            f"A context of {context} tokens does not fit in memory; the most that does is {fits}. "
            f"{remedy}, or use --max-model-len {fits}."
        )
    if fits < context:
        logger.warning("The context is cut from %d to %d tokens to fit in memory.", context, fits)
    return replace(
        wanted,
        context=fits,
        blocks=blocks,
        piece_rows=piece_rows,
        sequences=min(wanted.sequences, (blocks - profile.image_blocks) // wanted.blocks_for(1)),
        request_image_blocks=min(wanted.request_image_blocks, blocks),
    )


def _piece_rows(profile: Profile, spare: int, ranks: int, on_cpu: bool) -> int:
    """On a GPU it grows with the card, and holds enough images to keep every rank encoding."""
    if not profile.row_bytes:
        return 0
    wanted = min(_PIECE_CACHE_BYTES // profile.row_bytes, _PIECE_CACHE_ROWS)
    if not on_cpu:
        share = int(spare * _GPU_PIECE_CACHE_SHARE) // profile.row_bytes
        wanted = max(wanted, share, _IMAGES_PER_RANK * ranks * profile.image_rows)
    affordable = int(spare * _PIECE_CACHE_SHARE) // profile.row_bytes
    return max(min(wanted, affordable), profile.image_rows)


def more_memory() -> str:
    """How to get some, as the start of a sentence."""
    available = available_memory()
    for name, room in room_under_ulimits().items():
        if room <= available * _DRIFT:
            return f"Raise `{name}`"
    return "Free some memory"


def readable(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
