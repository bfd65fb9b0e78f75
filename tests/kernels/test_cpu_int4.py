"""Weights that are quantised to 4 bits as they load, against the exact product and against Q4_0."""

from dataclasses import replace

import pytest
import torch

from mmcore_kernels import Routing, StoredMatrix
from mmcore_kernels.calibration import Calibration

# The least that 16 levels and one scale leave on normal values (Max, 1960).
LLOYD_MAX_ERROR = 0.009497**0.5


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def in_q4_0(weight):
    """As llama.cpp defines it: each run of 32 has the scale that puts its largest value at -8."""
    runs = weight.float().reshape(-1, 32)
    scales = runs.gather(1, runs.abs().argmax(1, keepdim=True)) / -8
    return ((runs / scales).round().clamp(-8, 7) * scales).view(weight.shape)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [3, 20, 150])
@pytest.mark.parametrize("inputs", [1280, 1216])
def test_a_product_is_closer_than_any_fixed_levels_allow(native, dtype, rows, inputs):
    torch.manual_seed(0)
    x, weight = torch.randn(rows, inputs).to(dtype), (torch.randn(1024, inputs) / 40).to(dtype)
    matrix = native.pack(weight, scheme="int4")

    actual = native.linear(x, matrix, as_float=True)

    assert relative_error(actual, x.float() @ weight.float().T) < LLOYD_MAX_ERROR
    assert matrix.data.nbytes * 8 <= 4.25 * weight.numel()


def test_heavy_tails_cost_less_than_in_q4_0(native):
    torch.manual_seed(0)
    x, weight = torch.randn(20, 1280), torch.randn(1024, 1280)
    weight *= torch.randn_like(weight).mul(0.5).exp()

    actual, expected = native.linear(x, native.pack(weight, scheme="int4")), x @ weight.T

    assert relative_error(actual, expected) < 0.8 * relative_error(x @ in_q4_0(weight).T, expected)


@pytest.mark.parametrize("as_expert", [False, True])
def test_calibration_spares_the_weights_of_large_inputs(native, monkeypatch, as_expert):
    torch.manual_seed(0)
    sizes, weight = torch.ones(512), torch.randn(512, 512) / 100
    sizes[::50] = 30
    seen, x = torch.randn(2, 300, 512) * sizes
    [part] = StoredMatrix.of_tensor(weight, torch.float32).parts
    stored = StoredMatrix((replace(part, shard=replace(part.shard, layer="a")),), torch.float32)

    def gated(rows, calibration):
        monkeypatch.setattr(native, "_calibration", calibration)
        if not as_expert:
            return native.linear(rows, native.pack(stored, gated=True, scheme="int4"))
        first = native.pack_experts([stored], gated=True, scheme="int4")
        second = native.pack_experts([StoredMatrix.of_tensor(torch.eye(256), torch.float32)])
        routing = Routing(torch.zeros(300, 1, dtype=torch.int32), torch.ones(300, 1))
        return native.experts(rows, routing, first, second, None)

    gated(seen, measuring := Calibration())
    actual = gated(x, Calibration(measuring.measured()))

    expected, rival = (torch.mul(*(x @ own.T).chunk(2, 1)) for own in (weight, in_q4_0(weight)))
    assert relative_error(actual, expected) < 0.5 * relative_error(rival, expected)


@pytest.mark.parametrize("inputs", [7, 100, 1100])
@pytest.mark.parametrize("size", [1e-12, 1, 1e9])
def test_a_gate_of_any_shape_and_size_multiplies_the_right_rows(native, inputs, size):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(200, inputs) / size, torch.randn(42, inputs), torch.randn(42)
    weight[3] = 0

    actual = native.linear(x, native.pack(weight * size, bias, gated=True, scheme="int4"))

    gate, up = (x @ weight.T * size + bias).chunk(2, 1)
    assert relative_error(actual, gate * up) < LLOYD_MAX_ERROR * 2**0.5  # of two factors


def test_a_row_has_the_same_bits_whatever_shares_its_batch(native):
    torch.manual_seed(0)
    x, weight = torch.randn(140, 2200).bfloat16(), torch.randn(70, 2200).bfloat16()
    matrix = native.pack(weight, scheme="int4")

    whole = native.linear(x, matrix, as_float=True)

    for rows in (1, 2, 7, 16, 33):
        assert torch.equal(whole[-rows:], native.linear(x[-rows:], matrix, as_float=True))
