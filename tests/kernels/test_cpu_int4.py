"""Weights that are quantised to 4 bits as they load, against the exact product and against Q4_0."""

import pytest
import torch


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def in_q4_0(weight):
    """As llama.cpp defines it: each run of 32 has the scale that puts its largest value at -8."""
    runs = weight.float().reshape(-1, 32)
    scales = runs.gather(1, runs.abs().argmax(1, keepdim=True)) / -8
    return ((runs / scales).round().clamp(-8, 7) * scales).view(weight.shape)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [3, 20, 150])
@pytest.mark.parametrize("tails", ["normal", "heavy"])
def test_a_product_is_closer_than_q4_0s_in_fewer_bytes(native, dtype, rows, tails):
    torch.manual_seed(0)
    x, weight = torch.randn(rows, 1280).to(dtype), torch.randn(2048, 1280) / 40
    if tails == "heavy":
        weight *= torch.randn_like(weight).mul(0.5).exp()
    weight = weight.to(dtype)
    matrix = native.pack(weight, scheme="int4")

    actual, expected = native.linear(x, matrix, as_float=True), x.float() @ weight.float().T

    rival = relative_error(x.float() @ in_q4_0(weight).T, expected)
    assert relative_error(actual, expected) < rival * (0.8 if tails == "heavy" else 1)
    assert matrix.data.nbytes * 8 < 4.5 * weight.numel()


@pytest.mark.parametrize("inputs", [7, 100, 1100])
@pytest.mark.parametrize("size", [1e-12, 1, 1e9])
def test_a_gate_of_any_shape_and_size_multiplies_the_right_rows(native, inputs, size):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(200, inputs) / size, torch.randn(42, inputs), torch.randn(42)
    weight[3] = 0

    actual = native.linear(x, native.pack(weight * size, bias, gated=True, scheme="int4"))

    gate, up = (x @ weight.T * size + bias).chunk(2, 1)
    assert relative_error(actual, gate * up) < 0.09 * 2**0.5  # each factor is 8% off


def test_a_row_has_the_same_bits_whatever_shares_its_batch(native):
    torch.manual_seed(0)
    x, weight = torch.randn(140, 2200).bfloat16(), torch.randn(70, 2200).bfloat16()
    matrix = native.pack(weight, scheme="int4")

    whole = native.linear(x, matrix, as_float=True)

    for rows in (1, 2, 7, 16, 33):
        assert torch.equal(whole[-rows:], native.linear(x[-rows:], matrix, as_float=True))
