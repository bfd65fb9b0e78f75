"""From what each layer declares to the groups that share the block pool."""

import pytest
import torch

from mmcore import StartupError
from mmcore.checkpoint.sources import RandomTensors
from mmcore.layer_state import CrossState, PagedState
from mmcore.layers import Decoder, DecoderLayer, Weights
from mmcore.plugin import ImagePlan, TextConfig
from mmcore.step import image_blocks
from mmcore.worker.cache.storage import KVCache, cache_groups
from mmcore_kernels.reference import ReferenceKernels

KERNELS = ReferenceKernels(torch.device("cpu"))
TEXT, IMAGES = PagedState(2, 8), CrossState(2, 8)


def test_a_block_gives_each_of_the_fewer_cross_layers_several_pages():
    text, images = cache_groups([IMAGES, *[TEXT] * 5, IMAGES], page_size=16)

    assert (text.index, text.layers, text.block_rows) == (0, (1, 2, 3, 4, 5), 16)
    assert (images.index, images.layers, images.block_rows) == (1, (0, 6), 32)


@pytest.mark.parametrize(("windows", "kept"), [([8, 8], 8), ([8, 20], 20), ([8, None], None)])
def test_layers_that_share_a_block_table_keep_what_the_widest_window_sees(windows, kept):
    [group] = cache_groups([PagedState(2, 8, window) for window in windows], page_size=16)

    assert group.layer_state.window == kept


def test_a_plugins_own_layer_keeps_every_key_whatever_the_config_says():
    class Own(DecoderLayer):
        pass

    sizes = {"vocab_size": 9, "width": 16, "mlp_width": 16, "max_length": 99}
    config = TextConfig(**sizes, layers=2, heads=2, kv_heads=2, head_dim=8, sliding_window=5)
    weights = Weights(RandomTensors(), KERNELS, torch.float32)

    decoder = Decoder(weights, weights, config, lambda w, c, n: [DecoderLayer, Own][n](w, c, n))

    assert decoder._states == [PagedState(2, 8, window=5), PagedState(2, 8)]


def test_keys_of_different_shapes_are_refused():
    with pytest.raises(StartupError, match="same kv_heads and head_dim"):
        KVCache(KERNELS, [TEXT, PagedState(1, 8)], torch.float32, blocks=1)


def test_an_image_for_cross_attention_is_not_ignored_by_a_decoder_that_has_none():
    plan = ImagePlan(token_ids=[1], pieces=[], cross_rows=4)

    with pytest.raises(RuntimeError, match="no layer has cross-attention"):
        image_blocks(cache_groups([TEXT], page_size=16), [plan])
