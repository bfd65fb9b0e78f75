"""Finds the largest step that memory allows, by profiling smaller and smaller ones."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch

from mmcore.args import EngineArgs
from mmcore.errors import StartupError
from mmcore.family import Family
from mmcore.log import logger
from mmcore.worker.cache.layout import CacheLayout
from mmcore.worker.device import Device
from mmcore.worker.faults import is_out_of_memory
from mmcore.worker.loading import LoadedModel
from mmcore.worker.memory import more_memory
from mmcore.worker.profile import Profile, profile, recall_or_measure, rehearse

# A CPU reaches its peak speed on short chunks, which hold running streams up for less time.
_STEP_TOKENS = {"cpu": 512, "cuda": 8192}
_SEQUENCES = {"cpu": 64, "cuda": 256}
# Where a GPU's default step would crowd out the caches, it shrinks as far as this.
_LEAST_TOKENS, _LEAST_SEQUENCES = 512, 32
_CROWDING_SHARE = 0.5  # of the memory beside the weights
_LEAST_SAVING = 0.1  # of what the caches get, for which a step is worth halving


class StepSize(NamedTuple):
    tokens: int
    sequences: int
    measured: Profile  # on the rank that needs the most


def largest_step(
    args: EngineArgs,
    family: Family,
    loaded: LoadedModel,
    device: Device,
    layout: CacheLayout,
    context: int,
    usable: int,
) -> StepSize:
    """Every rank comes to the same one."""
    kind = device.kind
    sequences = args.max_num_seqs or _SEQUENCES[kind]
    tokens = min(
        args.max_num_batched_tokens or max(_STEP_TOKENS[kind], sequences), sequences * context
    )
    is_ours = kind != "cpu" and not args.max_num_batched_tokens
    # Only the true values show whether a damaged tensor is used, or whether float16 overflows.
    values_matter = any(device.all_gather(bool(loaded.faults))) or device.dtype == torch.float16

    def measure() -> Profile | str:
        """Or what memory ran out with."""
        model, eager = loaded.model, args.enforce_eager
        run = partial(profile, family, model, layout, tokens, sequences, eager=eager)
        if kind == "cpu" and not values_matter:
            run = partial(rehearse, device.kernels, run)
        # Only a step that is really run shows which layers adapters can change.
        anew = args.enable_lora or family.source.adapters
        try:
            return run() if anew else recall_or_measure(loaded.trials, device, tokens, run)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return str(error)

    larger: StepSize | None = None
    while True:
        sequences = min(sequences, tokens)
        results = device.all_gather(measure())
        profiles = [result for result in results if isinstance(result, Profile)]
        if len(profiles) == len(results):
            step = StepSize(tokens, sequences, max(profiles, key=lambda one: one.activation_bytes))
            needed = step.measured.activation_bytes
            if larger and larger.measured.activation_bytes - needed < _LEAST_SAVING * (
                usable - needed
            ):
                return larger
            can_shrink = is_ours and tokens // 2 >= max(_LEAST_TOKENS, args.max_num_seqs or 0)
            if not can_shrink or needed <= usable * _CROWDING_SHARE:
                return step
            larger = step
        elif tokens == 1:
            why = next(result for result in results if isinstance(result, str))
            raise StartupError(
                f"Even the smallest step runs out of memory ({why}). {more_memory()}, or choose "
                f"smaller images with --mm-processor-kwargs."
            )
        else:
            logger.warning(
                "The largest step ran out of memory; trying %d tokens a step.", tokens // 2
            )
        device.kernels.release_scratch()  # here, where no traceback holds the tensors
        tokens //= 2
        if is_ours and not args.max_num_seqs:
            sequences = max(sequences // 2, _LEAST_SEQUENCES)
