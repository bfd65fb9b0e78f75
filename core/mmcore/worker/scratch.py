"""A runner with a small cache of its own, for the steps that start-up runs."""

from __future__ import annotations

from mmcore.family import Family
from mmcore.layers import Model
from mmcore.step import Capacity
from mmcore.worker.batch import BatchBuffers
from mmcore.worker.cache.layout import CacheLayout
from mmcore.worker.cache.storage import KVCache, dummy_block
from mmcore.worker.drafting.head import HeadDrafter
from mmcore.worker.encoder import LocalEncoderRunner
from mmcore.worker.model_runner import ModelRunner
from mmcore.worker.sampler import TokenSampler


def scratch_runner(
    family: Family,
    model: Model,
    layout: CacheLayout,
    sampler: TokenSampler,
    *,
    entries: int,
    context: int,
    step_tokens: int,
    sequences: int,
    image_blocks: int = 0,
) -> tuple[ModelRunner, BatchBuffers]:
    """The buffers' `dummy_views` place a chunk on some of the cache's `entries`."""
    kernels = layout.kernels
    capacity = Capacity(
        context=context,
        blocks=dummy_block(layout, entries),
        block_size=kernels.page_size,
        step_tokens=step_tokens,
        sequences=sequences,
        groups=layout.groups,
        request_image_blocks=image_blocks,
    )
    cache = KVCache(layout, capacity.blocks)
    cache.clear(entries)  # touched now, so that a profile does not count it as activations
    buffers = BatchBuffers(cache, capacity)
    encoder = LocalEncoderRunner(model.encoder, kernels.device, kernels.on_progress)
    head = HeadDrafter.of(model, buffers, capacity)
    return ModelRunner(family, model, kernels, buffers, encoder, sampler, head=head), buffers
