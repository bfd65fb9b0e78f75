"""The CPU's 4-bit copies of packed weights, and their products with a few rows."""

import pytest
import torch

# The least that 16 levels and one scale leave on normal values (Max, 1960).
LLOYD_MAX_ERROR = 0.009497**0.5
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize("scheme", [None, "int8_fine", "int8_coarse"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("inputs", [100, 576, 1280])
def test_a_copy_is_as_close_as_16_levels_can_be(native, dtype, inputs, scheme):
    torch.manual_seed(0)
    x, weight = torch.randn(20, inputs).to(dtype), (torch.randn(1000, inputs) / 40).to(dtype)
    bias = torch.randn(1000).to(dtype)

    copy = native._coarsen(native.pack(weight, bias, scheme=scheme), torch.ones(inputs))

    actual = native.linear(x, copy, as_float=True) - bias.float()
    assert relative_error(actual, x.float() @ weight.float().T) < LLOYD_MAX_ERROR


@pytest.mark.parametrize("scheme", [None, "int8_fine"])
def test_a_gated_copy_spares_the_weights_of_large_inputs(native, scheme):
    torch.manual_seed(0)
    sizes, weight = torch.ones(512), torch.randn(600, 512) / 100
    sizes[::50], weight[:3] = 30, 0
    x = torch.randn(50, 512) * sizes
    matrix, expected = native.pack(weight, gated=True, scheme=scheme), x @ weight.T

    blind, informed = (
        relative_error(
            native.linear(x, native._coarsen(matrix, own)), torch.mul(*expected.chunk(2, 1))
        )
        for own in (torch.ones(512), sizes**2)
    )

    assert informed < 0.5 * blind


@pytest.mark.parametrize("scheme", ["int8_fine", "int4"])
def test_quantised_rows_have_the_same_bits_however_many_there_are(native, scheme):
    torch.manual_seed(0)
    x, matrix = torch.randn(12, 1216), native.pack(torch.randn(700, 1216), scheme=scheme)

    expected = native.linear(x, matrix)

    assert all(torch.equal(native.linear(x[:n], matrix), expected[:n]) for n in range(1, 12))
