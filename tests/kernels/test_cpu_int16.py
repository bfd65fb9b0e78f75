"""bfloat16 weights that are multiplied as 16-bit integers, against the product in float64."""

import random

import pytest
import torch
from torch.nn import functional

from mmcore_kernels.cpu import int16
from mmcore_kernels.cpu.kernels import CpuKernels
from mmcore_kernels.cpu.library import load_library, usable_instruction_sets

pytestmark = pytest.mark.skipif(
    "avx512_bf16" not in usable_instruction_sets(), reason="this processor cannot run avx512_bf16"
)


@pytest.fixture(scope="module")
def kernels():
    return CpuKernels(load_library("avx512_bf16"))


def pack(kernels, weight, bias=None, gated=False):
    return int16.convert(kernels._library, kernels.pack(weight.bfloat16(), bias, gated=gated))


def errors(kernels, x, weight):
    """Each row's error, as a share of what rounding the float32 `x` to bfloat16 costs anyway."""
    weight, rounded = weight.bfloat16(), x.bfloat16()
    exact = rounded.double() @ weight.double().T
    actual = kernels.linear(rounded, pack(kernels, weight), as_float=True)
    return (actual - exact).norm(dim=1) / (x.double() @ weight.double().T - exact).norm(dim=1)


def test_small_integers_are_multiplied_exactly_in_every_shape(kernels):
    for seed in range(80):
        draw = random.Random(torch.manual_seed(seed).initial_seed())
        rows = draw.choice([1, draw.randint(2, 12), draw.randint(13, 40), draw.randint(100, 300)])
        inputs = draw.choice([1, 32, 64, 96, draw.randint(2, 200), 1024, draw.randint(1000, 4500)])
        outputs = draw.choice([1, 32, draw.randint(2, 100), draw.randint(500, 700)])
        weight = torch.randint(1, 9, (outputs, inputs)) * torch.randn(outputs, inputs).sign()
        x = torch.randint(-8, 9, (rows, inputs + 3)).bfloat16()[:, :inputs]

        actual = kernels.linear(x, pack(kernels, weight), as_float=True)

        assert torch.equal(actual, x.float() @ weight.T)


def test_the_bias_the_gate_and_the_residual_are_applied(kernels):
    torch.manual_seed(0)
    x, weight = torch.randn(21, 1100).bfloat16(), (torch.randn(100, 1100) / 33).bfloat16()
    bias, residual = torch.randn(100), torch.randn(21, 50)
    gate, up = (x.float() @ weight.float().T + bias).chunk(2, dim=1)

    matrix = pack(kernels, weight, bias, gated=True)
    actual = kernels.linear(x, matrix, activation="silu", add_to=residual.clone())

    torch.testing.assert_close(actual, residual + functional.silu(gate) * up, rtol=0, atol=2**-8)


@pytest.mark.parametrize("size", [2.0**-30, 1, 2.0**30])
@pytest.mark.parametrize("inputs", [576, 4096])
def test_it_errs_far_less_than_rounding_the_input_does(kernels, inputs, size):
    torch.manual_seed(0)

    assert errors(kernels, torch.randn(20, inputs) * size, torch.randn(256, inputs)).max() < 0.25


def test_inputs_whose_squares_overflow_are_still_multiplied(kernels):
    torch.manual_seed(0)

    assert errors(kernels, torch.randn(20, 576) * 2.0**70, torch.randn(256, 576)).max() < 1


@pytest.mark.parametrize("inputs_by", [1, 30, 1e4])
@pytest.mark.parametrize("weights_by", [0, 1e-4, 1, 100])
def test_outlying_channels_cost_less_than_rounding_the_input(kernels, inputs_by, weights_by):
    torch.manual_seed(0)
    x, weight = torch.randn(40, 1024), torch.randn(256, 1024)
    x[:, ::50] *= inputs_by
    weight[:, ::50] *= weights_by

    assert errors(kernels, x, weight).max() < 1


def test_the_largest_sums_do_not_overflow(kernels):
    """A row that equals a column reaches the bound that their norms give."""
    sizes = torch.arange(128, 256.0)[:, None]
    for inputs in (2, 7, 16, 100, 1000, 1024):
        x = torch.cat([sizes, -sizes]).repeat(1, inputs)

        actual = kernels.linear(x.bfloat16(), pack(kernels, x), as_float=True)

        torch.testing.assert_close(actual, x @ x.T, rtol=1e-6, atol=0)


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_only_its_own_row_or_column(kernels, fault):
    x, weight = torch.ones(12, 70), torch.ones(40, 70)
    x[3, 69], x[4], weight[7, 5] = fault, 0, fault

    actual = kernels.linear(x.bfloat16(), pack(kernels, weight), as_float=True)

    expected = x @ weight.T
    torch.testing.assert_close(
        actual, expected.where(expected.isfinite(), torch.nan), equal_nan=True
    )


@pytest.mark.parametrize("threads", [1, 7])
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(kernels, threads):
    torch.manual_seed(0)
    x, matrix = torch.randn(300, 1500).bfloat16(), pack(kernels, torch.randn(300, 1500))
    whole, usual = kernels.linear(x, matrix, as_float=True), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        parts = [kernels.linear(own, matrix, as_float=True) for own in x.split([1, 2, 9, 17, 271])]
    finally:
        torch.set_num_threads(usual)

    assert torch.equal(torch.cat(parts), whole)


def test_its_rows_can_be_looked_up(kernels):
    torch.manual_seed(0)
    table, ids = torch.randn(70, 1100).bfloat16(), torch.tensor([69, 0, 33, 0], dtype=torch.int32)

    actual = kernels.embed(ids, pack(kernels, table))

    torch.testing.assert_close(actual, table[ids].float(), rtol=0, atol=2**-9)


@pytest.mark.parametrize("inputs", [576, 1100])
def test_its_copy_for_drafting_is_as_close_as_that_of_bfloat16(kernels, inputs):
    torch.manual_seed(0)
    weight = (torch.randn(300, inputs) * torch.randn(inputs).exp()).bfloat16()
    x = torch.randn(30, inputs).bfloat16()

    def error(matrix):
        copy = kernels._coarsen(matrix, torch.ones(inputs))
        return (kernels.linear(x, copy, as_float=True) - x.float() @ weight.float().T).norm()

    assert kernels._can_coarsen(pack(kernels, weight))
    assert error(pack(kernels, weight)) < 1.05 * error(kernels.pack(weight))
