"""How the reference back end packs quantised weights, which is also how the GPU's do."""

from dataclasses import dataclass

import pytest
import torch

from mmcore_kernels import packed
from mmcore_kernels.interface import SplitMatrix
from mmcore_kernels.quantised import QuantisedData
from mmcore_kernels.reference import ReferenceKernels
from mmcore_kernels.stored import DenseData
from support.gpu_device import seeded
from support.kernel_cases import assert_near
from support.packed_cases import FORMATS, QuantisedExpertsCase, check_linear, draw_matrix, stored

KERNELS, FLOAT = ReferenceKernels(torch.device("cpu")), torch.float32


def tensors_of(matrix):
    return [field for field in vars(matrix).values() if isinstance(field, torch.Tensor)]


def weights_of(matrix):
    return KERNELS.linear(torch.eye(matrix.inputs), matrix).T


@pytest.mark.parametrize("name", FORMATS)
def test_products_and_embeddings_are_exact(name, monkeypatch):
    monkeypatch.setattr(packed, "_WEIGHTS_AT_ONCE", 1000)
    for seed in range(6):
        draw = seeded(seed)
        sizes = draw.randint(0, 5), draw.randint(1, 40), draw.randint(2, 400)
        check_linear(KERNELS, draw, FLOAT, 2e-5, [name] * draw.randint(1, 3), *sizes)

    source, weight = draw_matrix(FLOAT, [name], 9, 300)
    ids = torch.tensor([8, 0, 8], dtype=torch.int32)
    assert_near(KERNELS.embed(ids, KERNELS.pack(source)), weight[ids], 1e-6)


@pytest.mark.parametrize("scheme", [None, "int8_fine", "int4"])
@pytest.mark.parametrize("name", ["symmetric", "awq", "w8a8", "fp8_blocks", "nvfp4", "nf4"])
def test_weights_keep_their_values_and_their_size_whatever_the_scheme(name, scheme):
    seeded(0)
    source, weight = draw_matrix(FLOAT, [name], 64, 512)
    data = source.parts[0].read()
    zeros = data.zeros.nbytes if isinstance(data.zeros, torch.Tensor) else 0
    size = weight.numel() * data.bits // 8 + data.scales.nbytes + zeros

    matrix = KERNELS.pack(source, scheme=scheme)
    data.codes.zero_()  # as when a checkpoint's file is closed
    data.scales.zero_()

    assert sum(tensor.nbytes for tensor in tensors_of(matrix)) <= size + 64 * 4 + 16 * 4
    assert_near(weights_of(matrix), weight, 1e-6)


def test_groups_too_small_to_pack_become_floats_and_are_not_quantised_again():
    seeded(0)
    codes, scales = torch.randint(16, (8, 64)).byte(), torch.rand(8, 64)
    data = QuantisedData("uint4", codes, scales, torch.arange(64), 8)

    matrix = KERNELS.pack(stored(FLOAT, data), scheme="int4")

    assert torch.equal(matrix.data, (codes - 8.0) * scales)


def test_projections_and_experts_may_differ_in_format():
    names = ["desc_act", "dense", "fp8_rows"]

    assert isinstance(check_linear(KERNELS, seeded(0), FLOAT, 2e-5, names, 3, 9, 200), SplitMatrix)
    QuantisedExpertsCase(KERNELS, FLOAT, [names, ["nf4"] * 3], 5, 130, 70).check(2e-5)


def test_data_of_an_unknown_kind_is_made_dense():
    @dataclass(frozen=True, eq=False)
    class Doubled(DenseData):
        def dense(self):
            return 2 * self.values

    assert torch.equal(KERNELS.pack(stored(FLOAT, Doubled(torch.eye(3)))).data, 2 * torch.eye(3))


def q4_0(weight):
    """ggml's rule: each 32 weights share a float16 scale, which puts the largest at -8."""
    groups = weight.view(-1, 32)
    scales = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
    codes = (groups / scales + 8.5).floor().clamp(max=15)
    return ((codes - 8) * scales.half()).view_as(weight)


@pytest.mark.parametrize("tails", ["normal", "heavy"])
def test_int4_has_less_error_than_q4_0_at_its_size(tails, monkeypatch):
    seeded(0)
    monkeypatch.setattr(packed, "_WEIGHTS_AT_ONCE", 50_000)
    spread = torch.randn(256, 960).mul(0.5).exp() if tails == "heavy" else 1
    weight = 0.02 * torch.randn(256, 960) * spread

    matrix = KERNELS.pack(weight, scheme="int4")

    assert sum(tensor.nbytes for tensor in tensors_of(matrix)) * 8 < 4.54 * weight.numel()
    ratio = (weights_of(matrix) - weight).square().sum() / (q4_0(weight) - weight).square().sum()
    assert ratio < 0.75


def test_int4_takes_zeros_extremes_and_any_width():
    seeded(0)
    weight = torch.randn(4, 45) * torch.tensor([[0], [1e-30], [1], [1e30]])

    errors = (weights_of(KERNELS.pack(weight, scheme="int4")) - weight).abs()

    assert (errors.amax(1) <= weight.abs().amax(1) / 7).all()


def test_the_meta_device_packs_with_no_values():
    kernels = ReferenceKernels(torch.device("meta"))

    matrix = kernels.pack(torch.empty(64, 128, device="meta"), gated=True, scheme="int4")

    assert kernels.linear(torch.empty(3, 128, device="meta"), matrix).shape == (3, 32)
