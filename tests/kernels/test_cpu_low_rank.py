"""LoRA's products, against float64 products taken a row at a time."""

import random

import pytest
import torch
from torch.nn import functional

from mmcore_kernels.interface import LowRank


def cases(count):
    for seed in range(count):
        torch.manual_seed(seed)
        draw = random.Random(seed)
        dtype = (torch.float32, torch.bfloat16, torch.float16)[seed % 3]
        rows, most = draw.choice([1, 7, 16, 75]), draw.choice([1, 6, 16])
        inputs, outputs = (draw.choice([5, 64, 200, 1100]) for _ in range(2))
        ranks = torch.tensor([most, draw.randint(1, most), 0], dtype=torch.int32)
        down, up = (torch.randn(3, most, size).to(dtype) for size in (inputs, outputs))
        for slot, rank in enumerate(ranks):
            down[slot, rank:] = up[slot, rank:] = torch.nan
        x = torch.randn(rows, inputs + 1).to(dtype)[:, :inputs]
        slots = torch.randint(-1, 3, (rows,), dtype=torch.int32)
        yield x, LowRank(down, up, torch.rand(3), ranks), slots


def deltas(x, weights, slots):
    def delta(row, slot):
        rank = weights.ranks[slot] if slot >= 0 else 0
        down, up = weights.down[slot, :rank].double(), weights.up[slot, :rank].double()
        return weights.scales[slot] * (down @ row.double()) @ up

    return torch.stack([*map(delta, x, slots)]).float()


def test_each_row_gets_its_own_adapter_in_its_own_columns(native):
    for x, weights, slots in cases(30):
        expected = functional.pad(deltas(x, weights, slots), (2, 3)) + 1
        total = torch.ones_like(expected)

        native.add_low_rank(total[:, 2:-3], x, weights, slots)

        torch.testing.assert_close(total, expected, rtol=0, atol=2e-6 * expected.abs().max())


def test_a_row_has_the_same_bits_whatever_shares_its_batch(native):
    for x, weights, slots in cases(12):
        slots[-1] = 0
        batch, alone = (torch.zeros(rows, weights.up.shape[2]) for rows in (len(x), 1))

        native.add_low_rank(batch, x, weights, slots)
        native.add_low_rank(alone, x[-1:], weights, slots[-1:])

        assert torch.equal(batch[-1:], alone)


def test_a_recording_follows_rewritten_slots_and_weights(native):
    x, weights, slots = next(case for case in cases(30) if len(case[0]) == 16)
    total = torch.zeros(16, weights.up.shape[2])
    graph = native.capture(lambda: native.add_low_rank(total, x, weights, slots) or total, 16)
    total.zero_()
    slots.copy_(torch.arange(16) % 3)
    weights.down[2], weights.up[2], weights.ranks[2] = 1, 1, 1

    graph.replay(9)

    expected = deltas(x, weights, slots)[:9]
    torch.testing.assert_close(total[:9], expected, rtol=0, atol=2e-6 * expected.abs().max())
    assert not total[9:].any()


def test_a_rank_above_its_slot_is_refused(native):
    x, weights, slots = next(cases(1))
    weights.ranks[0] += 1

    with pytest.raises(ValueError, match="rank is above"):
        native.add_low_rank(torch.zeros(len(x), weights.up.shape[2]), x, weights, slots)


@pytest.mark.parametrize("width", [1, 21, 64])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_activation_on_its_own_equals_torchs(native, width, dtype):
    torch.manual_seed(0)
    y = torch.randn(5, 2 * width + 1)[:, 1:]

    plain = native.activate(y, "gelu", gated=False, dtype=dtype)
    gated = native.activate(y, "silu", gated=True, dtype=dtype)

    torch.testing.assert_close(plain, functional.gelu(y).to(dtype))
    torch.testing.assert_close(gated, (functional.silu(y[:, :width]) * y[:, width:]).to(dtype))
