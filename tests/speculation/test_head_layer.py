"""`DraftHead` by itself, against the reference."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from mmcore.layer_state import PagedState, RecurrentState
from mmcore.layers.model import cache_states
from mmcore.step import Capacity, Chunk, Phase
from mmcore.testing import BoundPlugin
from mmcore.worker.batch import BatchBuffers
from mmcore.worker.cache.layout import CacheLayout
from mmcore.worker.cache.storage import KVCache, dummy_block
from mmcore.worker.drafting.head_checks import drop_unusable_head
from mmcore_kernels.reference import ReferenceKernels
from qwen3_5_checkpoints import write_checkpoint
from speculation.head_reference import HeadReference

KERNELS = ReferenceKernels(torch.device("cpu"))
TOKENS = torch.randint(300, (50,), generator=torch.Generator().manual_seed(0)).tolist()


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("dense"), head=True, tower=False, tied=True)


def batch_of(model, token_ids):
    layout = CacheLayout(KERNELS, cache_states(model), torch.float32)
    size = {"block_size": KERNELS.page_size, "step_tokens": 64, "sequences": 1}
    capacity = Capacity(context=64, blocks=dummy_block(layout, 8), groups=layout.groups, **size)
    buffers = BatchBuffers(KVCache(layout, capacity.blocks), capacity)
    buffers.cache.floats.zero_()
    buffers.fill([Chunk(0, Phase.PREFILL, 0, token_ids, buffers.dummy_views(range(8))[0])])
    return buffers.batch(len(token_ids), len(token_ids), runs=1)[1]


@pytest.mark.parametrize("experts", [False, True])
@pytest.mark.parametrize("wanted", [None, [], [48]])
def test_it_computes_what_vllm_defines(dense, tmp_path, experts, wanted):
    folder = write_checkpoint(tmp_path, head=True, tower=False, experts=True) if experts else dense
    reference, model = HeadReference(folder), BoundPlugin(folder).build_model()
    inputs, states, positions = reference.decoder_states(TOKENS)
    rows = reference.forward(inputs[1:], states[:-1], positions[:, :-1])
    expected = reference.model.lm_head(rows)[slice(None) if wanted is None else wanted]
    decoder, head, batch = model.decoder, model.draft_head, batch_of(model, TOKENS[:-1])
    embeddings = decoder.embed(torch.tensor(TOKENS, dtype=torch.int32))

    previous = head.from_decoder(decoder.forward(embeddings[:-1].clone(), batch))
    wanted = None if wanted is None else torch.tensor(wanted, dtype=torch.int64)
    logits = head.logits(head.forward(embeddings[1:], previous, replace(batch, wanted=wanted)))

    torch.testing.assert_close(logits, expected, atol=5e-5, rtol=0)


@pytest.mark.parametrize(
    "state", [PagedState(2, 32, window=8), PagedState(1, 32), RecurrentState(((1, 4),))], ids=str
)
def test_a_head_whose_state_does_not_suit_the_cache_is_dropped(dense, state, caplog):
    model = BoundPlugin(dense).build_model()
    model.draft_head.layer_states = [state]

    drop_unusable_head(model, {}, lambda own: [own])

    assert model.draft_head is None and "will not draft" in caplog.text
    assert cache_states(model) == model.decoder.layer_states


def test_a_head_is_dropped_if_another_rank_has_none(dense):
    model = BoundPlugin(dense).build_model()

    drop_unusable_head(model, {}, lambda own: [own, True])
    assert model.draft_head
    drop_unusable_head(model, {}, lambda own: [own, False])
    assert model.draft_head is None


def test_an_older_plugins_model_has_no_head():
    model = SimpleNamespace(decoder=SimpleNamespace(layer_states=[PagedState(1, 8)]))

    drop_unusable_head(model, {}, lambda own: [own])

    assert cache_states(model) == [PagedState(1, 8)]
