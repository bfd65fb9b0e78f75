"""Products on 8-bit weights, against the exact product and the error that rounding must make."""

import random

import pytest
import torch

from mmcore_kernels.reference import ReferenceKernels

REFERENCE = ReferenceKernels(torch.device("cpu"))
# Rounding to 1/127 of a top value of four deviations leaves 4 / 127 / sqrt(12) = 0.9% on each side.
LARGEST_ERROR = 0.009 * 2**0.5


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def cases(count):
    for seed in range(count):
        torch.manual_seed(seed)
        draw = random.Random(seed)
        rows = draw.choice([1, 2, 3, draw.randint(4, 40), draw.randint(100, 300)])
        inputs = draw.choice([64, draw.randint(30, 200), 1088, draw.randint(1000, 2300)])
        dtype = draw.choice([torch.float32, torch.bfloat16, torch.float16])
        weight = (torch.randn(2 * draw.randint(60, 150), inputs) * inputs**-0.5).to(dtype)
        yield draw, torch.randn(rows, inputs + 3).to(dtype)[:, :inputs], weight


@pytest.mark.parametrize("decoder", [False, True])
def test_a_product_is_as_close_as_eight_bits_allow(native, decoder):
    for _, x, weight in cases(30):
        actual = native.linear(x, native.pack_int8(weight, decoder=decoder), as_float=True)

        assert relative_error(actual, x.float() @ weight.float().T) < LARGEST_ERROR


def test_the_reference_keeps_eight_bits_of_a_decoders_weights():
    for _, x, weight in cases(10):
        matrix = REFERENCE.pack_int8(weight, decoder=True)
        actual = REFERENCE.linear(x.float(), matrix)

        assert matrix.data.dtype == torch.int8
        assert relative_error(actual, x.float() @ weight.float().T) < LARGEST_ERROR / 2


def test_bias_gate_and_residual_apply_to_the_same_product(native):
    for draw, x, weight in cases(12):
        bias, gated = torch.randn(len(weight)), draw.random() < 0.5
        product = native.linear(x, native.pack_int8(weight, decoder=True), as_float=True) + bias
        gate, up = product.chunk(2, 1) if gated else (product, 1)
        matrix = native.pack_int8(weight, bias, gated=gated, decoder=True)

        added = native.linear(x, matrix, activation="silu", add_to=torch.ones(gate.shape))

        torch.testing.assert_close(added, 1 + gate * gate.sigmoid() * up, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("decoder", [False, True])
def test_an_outlier_or_a_mean_does_not_drown_the_other_inputs(native, decoder):
    torch.manual_seed(0)
    x, weight = torch.randn(40, 768), torch.randn(200, 768)
    x[:20, 5] = 300
    weight[:, 5] /= 300
    x[20:] += 3
    weight[:, 6:] -= weight[:, 6:].mean(1, keepdim=True)

    actual, expected = native.linear(x, native.pack_int8(weight, decoder=decoder)), x @ weight.T

    # Unmixed, the outlier leaves steps of 300 / 127 for values of size 1, an error of 70%.
    assert relative_error(actual[:20], expected[:20]) < 0.04
    assert relative_error(actual[20:], expected[20:]) < 10**0.5 * LARGEST_ERROR


def test_a_row_has_the_same_bits_whatever_shares_its_batch(native):
    for draw, x, weight in cases(12):
        matrix = native.pack_int8(weight, decoder=draw.random() < 0.5)
        others = torch.tensor([[torch.nan], [torch.inf], [0]], dtype=x.dtype).expand(3, x.shape[1])

        batch = native.linear(torch.cat([others, x]), matrix)

        assert torch.equal(batch[-1:], native.linear(x[-1:], matrix))
        assert batch[:2].isnan().all()
        assert not batch[2].any()
