"""A tower's attention in 8 bits, against the formula in float64."""

import random
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from mmcore_kernels.cpu.kernels import CpuKernels
from mmcore_kernels.cpu.library import load_library, usable_instruction_sets
from mmcore_kernels.packing import plan_packing

pytestmark = pytest.mark.skipif(
    "avx512_bf16" not in usable_instruction_sets(), reason="this processor cannot run avx512_bf16"
)
# Each of the queries, keys, weights and values is rounded to about 1% of its spread.
TOLERANCE = 0.03


@pytest.fixture(scope="module")
def kernels():
    return CpuKernels(load_library("avx512_bf16"))


def attend(kernels, parts, lengths, in_8_bits=True):
    """`parts` is [rows, 3, heads, head_dim]: queries, keys and values."""
    packing = replace(plan_packing(kernels, lengths), in_8_bits=in_8_bits)
    return kernels.packed_attention(*parts.bfloat16().unbind(1), packing, parts.shape[3] ** -0.5)


def exact(parts, lengths):
    own = parts.bfloat16().double().permute(1, 2, 0, 3).split(lengths, dim=2)
    results = [functional.scaled_dot_product_attention(*one) for one in own]
    return torch.cat(results, 1).transpose(0, 1).flatten(1)


def error(kernels, parts, lengths):
    expected = exact(parts, lengths)
    return (attend(kernels, parts, lengths) - expected).norm() / expected.norm()


def test_any_lengths_and_heads(kernels):
    for seed in range(16):
        draw = random.Random(torch.manual_seed(seed).initial_seed())
        lengths = [draw.choice([5, 128, draw.randint(129, 600)]) for _ in range(draw.randint(1, 3))]
        parts = torch.randn(sum(lengths), 3, draw.randint(1, 3), draw.choice([8, 64, 72, 104, 128]))

        assert error(kernels, parts, lengths) < TOLERANCE


@pytest.mark.parametrize("part", [0, 1, 2], ids=["queries", "keys", "values"])
def test_a_large_mean_costs_no_precision(kernels, part):
    torch.manual_seed(0)
    parts = torch.randn(300, 3, 2, 64)
    parts[:, part, :, 3] += 20

    assert error(kernels, parts, [300]) < TOLERANCE


def test_a_channel_that_is_large_only_in_the_keys_costs_no_precision(kernels):
    torch.manual_seed(0)
    parts = torch.randn(300, 3, 2, 64)
    parts[:, 0, :, 3] /= 100
    parts[:, 1, :, 3] *= 100

    assert error(kernels, parts, [300]) < TOLERANCE


def test_rows_that_are_all_alike_give_their_value(kernels):
    torch.manual_seed(0)
    parts = torch.randn(1, 3, 2, 64).mul(30).repeat(150, 1, 1, 1)

    assert torch.equal(attend(kernels, parts, [150]), parts[:, 2].flatten(1).bfloat16())


def test_a_sequence_has_the_same_bits_alone_and_beside_one_with_a_nan(kernels):
    torch.manual_seed(0)
    parts, lengths = torch.randn(550, 3, 1, 72), [200, 50, 300]
    parts[7, 1, 0, 0] = torch.nan

    spoilt, short, long = attend(kernels, parts, lengths).split(lengths)

    assert spoilt.isnan().all()
    assert torch.equal(short, attend(kernels, parts[200:250], [50]))
    assert torch.equal(long, attend(kernels, parts[250:], [300]))
    assert not torch.equal(long, attend(kernels, parts[250:], [300], in_8_bits=False))
