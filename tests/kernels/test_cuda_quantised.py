"""Products on quantised weights, on a GPU or else in Triton's interpreter."""

from collections import defaultdict
from dataclasses import replace

import pytest
import torch

from mmcore_kernels.capture_safety import CaptureSafety
from mmcore_kernels.cuda.card import Card
from mmcore_kernels.cuda.fallback import TorchKernels
from mmcore_kernels.interface import SplitMatrix
from mmcore_kernels.packed import QuantisedMatrix
from mmcore_kernels.quantised import QuantisedData
from mmcore_kernels.reference import ReferenceKernels
from support.gpu_device import TOLERANCES, device_and_dtypes, seeded, triton_kernels
from support.kernel_cases import ExpertsCase, assert_near, exact, noise
from support.packed_cases import (
    E4M3,
    FORMATS,
    FP4,
    QuantisedExpertsCase,
    check_linear,
    draw_matrix,
    stored,
)

DEVICE, DTYPES = device_and_dtypes()
# Each case compiles on a GPU, and is slow in the interpreter. So each format gets one dtype.
FORMATS_AND_DTYPES = [(name, DTYPES[-1 - i % len(DTYPES)]) for i, name in enumerate(FORMATS)]


@pytest.fixture
def kernels(monkeypatch):
    monkeypatch.setenv("MMCORE_FP8_MATMUL", "0")
    return triton_kernels()


@pytest.fixture(params=DTYPES, ids=str)
def dtype(request):
    return request.param


@pytest.mark.parametrize("name", FORMATS)
def test_few_rows_are_multiplied_as_the_weights_are_read(kernels, dtype, name):
    draw = seeded(len(name))
    inputs = 200 if dtype == torch.float32 else 1100  # in several splits

    matrix = check_linear(
        kernels, draw, dtype, TOLERANCES[dtype], [name] * draw.randint(1, 2), 3, 40, inputs
    )

    assert isinstance(matrix, QuantisedMatrix)


@pytest.mark.parametrize("zeros", [8, None])
def test_scales_in_the_models_dtype(kernels, dtype, zeros, monkeypatch):
    monkeypatch.setitem(FORMATS, "own", replace(FORMATS["symmetric"], scales=dtype, zeros=zeros))

    check_linear(kernels, seeded(0), dtype, TOLERANCES[dtype], ["own"], 2, 20, 256)


@pytest.mark.parametrize("rows", [70, 257], ids=["tall_tiles", "restored"])
@pytest.mark.parametrize(("name", "dtype"), FORMATS_AND_DTYPES, ids=str)
def test_many_rows(kernels, dtype, name, rows, monkeypatch):
    monkeypatch.setattr("mmcore_kernels.cuda.quantised._MOST_FUSED_ROWS", defaultdict(lambda: 256))
    draw = seeded(rows + len(name))

    # cuBLAS rounds a gate and its up half to 16 bits before they meet.
    check_linear(
        kernels, draw, dtype, 2 * TOLERANCES[dtype], [name] * draw.randint(1, 2), rows, 35, 150
    )


@pytest.mark.parametrize("name", list(FORMATS)[::3])
def test_wide_tiles(kernels, name):
    dtype = DTYPES[-1]

    check_linear(kernels, seeded(len(name)), dtype, TOLERANCES[dtype], [name], 200, 35, 150)


@pytest.mark.parametrize("name", ["awq", "w8a8"])
def test_hoppers_steps_that_wait_for_their_products(name, monkeypatch):
    monkeypatch.setenv("MMCORE_FP8_MATMUL", "0")
    kernels, dtype = triton_kernels(pretended=(9, 0)), DTYPES[-1]

    check_linear(kernels, seeded(0), dtype, TOLERANCES[dtype], [name], 3, 20, 300)
    QuantisedExpertsCase(kernels, dtype, [[name] * 3] * 2, 3, 140, 9).check(TOLERANCES[dtype])


@pytest.fixture
def turing():
    from mmcore_kernels.cuda.turing import TuringKernels

    return TuringKernels(DEVICE, "a test", Card((7, 5), 6) if DEVICE.type == "cpu" else None)


@pytest.mark.parametrize("rows", [0, 2, 9], ids=["none", "vectors", "restored"])
@pytest.mark.parametrize("name", FORMATS)
def test_turing(turing, name, rows):
    half = torch.float16

    check_linear(turing, seeded(rows + len(name)), half, 2 * TOLERANCES[half], [name], rows, 9, 300)


def test_turing_passes_its_probe_on_int8_unless_a_product_is_wrong(turing, monkeypatch):
    from mmcore_kernels.cuda.dequantise import arguments

    assert turing.works()

    monkeypatch.setattr(
        "mmcore_kernels.cuda.dequantise.arguments", lambda *given: arguments(*given) | {"ZERO": 120}
    )

    assert not turing.works()


@pytest.mark.parametrize("rows", [0, 2, 300])
def test_the_torch_back_end(dtype, rows):
    kernels = TorchKernels(DEVICE, "a test")
    for name in FORMATS:
        check_linear(kernels, seeded(rows), dtype, 2 * TOLERANCES[dtype], [name], rows, 20, 150)


@pytest.mark.parametrize("rows", [0, 5])
@pytest.mark.parametrize("names", [["awq", "dense", "fp8_rows"], ["dense", "nf4"]], ids="-".join)
def test_projections_in_different_formats(kernels, dtype, names, rows):
    matrix = check_linear(kernels, seeded(rows), dtype, TOLERANCES[dtype], names, rows, 20, 130)

    assert isinstance(matrix, SplitMatrix)


@pytest.mark.parametrize("card", [(8, 0), (8, 9)], ids=["ampere", "ada"])
def test_every_float_code_and_scale_has_its_exact_value(dtype, card, monkeypatch):
    monkeypatch.setenv("MMCORE_FP8_MATMUL", "0")
    kernels = triton_kernels(pretended=card)
    codes, ones = torch.arange(256).byte(), torch.ones(1, 1)
    codes[127::128] = 0  # not NaN
    values, one_group = E4M3[codes.long()], torch.zeros(256, dtype=torch.int64)
    as_codes = QuantisedData("e4m3", codes[None], ones, one_group)
    scales = codes.view(torch.float8_e4m3fn)[:, None]
    nibbles = torch.arange(16).byte().expand(256, 16)
    as_scales = QuantisedData("table", nibbles, scales, one_group[:16], table=FP4)

    for data, expected in (
        (as_codes, values[:, None]),
        (as_scales, torch.tensor(FP4)[:, None] * values),
    ):
        x = torch.eye(len(expected), dtype=dtype, device=DEVICE)
        assert torch.equal(exact(kernels.linear(x, kernels.pack(stored(x.dtype, data)))), expected)


def test_a_row_that_is_not_finite_spoils_no_other(kernels):
    seeded(0)
    source, weight = draw_matrix(torch.float16, ["desc_act"], 20, 100)
    wide = torch.full((3, 110), torch.nan, dtype=torch.float16, device=DEVICE)
    wide[1, 5:105].normal_()

    y = kernels.linear(wide[:, 5:105], kernels.pack(source))

    assert y[::2].isnan().all()
    assert_near(y[1], weight @ exact(wide[1, 5:105]), TOLERANCES[torch.float16])


def test_int4_multiplies_the_weights_that_the_reference_has(kernels, dtype):
    seeded(0)
    weight, x = (torch.randn(70, 300) / 17).to(dtype), noise(kernels, 4, 300, dtype=dtype)
    matrix = kernels.pack(weight, scheme="int4")
    ids = torch.arange(70, device=DEVICE)
    rounded = exact(ReferenceKernels(DEVICE).embed(ids, matrix))

    assert (rounded - weight).norm() < 0.085 * weight.double().norm()
    assert_near(kernels.linear(x, matrix), exact(x) @ rounded.T, TOLERANCES[dtype])


def test_sizes_that_do_not_fit_are_refused(kernels):
    matrix = kernels.pack(draw_matrix(torch.float32, ["desc_act"], 8, 64)[0])

    with pytest.raises(ValueError, match="by 64 inputs"):
        kernels.linear(noise(kernels, 2, 63), matrix)
    with pytest.raises(ValueError, match="Cannot add"):
        kernels.linear(noise(kernels, 2, 64), matrix, add_to=noise(kernels, 1, 8))


@pytest.mark.parametrize(("name", "dtype"), FORMATS_AND_DTYPES, ids=str)
def test_experts_are_grouped_and_can_be_captured(kernels, dtype, name):
    """Each `desc_act` expert has its own order, and its own padding."""
    seeded(0)
    case = QuantisedExpertsCase(kernels, dtype, [[name] * 3] * 3, 3, 140, 40)

    with CaptureSafety(DEVICE):
        actual = case.run()

    assert_near(actual, case.expected(), TOLERANCES[dtype])


def test_experts_in_tall_tiles(kernels):
    seeded(0)

    QuantisedExpertsCase(kernels, torch.float16, [["awq"] * 3] * 2, 70, 70, 9).check(4e-3)


def test_experts_of_one_encoding_are_grouped_whatever_their_groups(kernels, monkeypatch):
    seeded(0)
    monkeypatch.setitem(FORMATS, "factors", replace(FORMATS["symmetric"], zeros=7, factors=True))
    names = "symmetric", "symmetric", "4_bit_rows", "desc_act", "factors", "awq"
    case = QuantisedExpertsCase(kernels, torch.float16, [[n] * 3 for n in names], 12, 150, 40)

    with CaptureSafety(DEVICE):
        actual = case.run()

    assert case.routing.ids.unique().tolist() == list(range(6))
    assert_near(actual, case.expected(), TOLERANCES[torch.float16])


@pytest.mark.parametrize(
    "experts",
    [
        [["awq"] * 3, ["awq"] * 3, ["dense"] * 3],
        [["awq", "awq", "nf4"], ["awq", "awq", "fp8_rows"]],
        [["awq", "w8a8", "awq"]] * 2,
        [["awq"] * 3, ["dense", "awq", "awq"]],
    ],
    ids=["one_dense", "down_differs", "all_split", "one_split"],
)
def test_experts_that_are_not_alike(kernels, experts):
    seeded(0)

    QuantisedExpertsCase(kernels, torch.float16, experts, 6, 64, 40).check(4e-3)


def test_int4_experts(kernels):
    seeded(0)
    case = ExpertsCase(kernels, torch.float16, 5, 64, 32, 3, 2, "int4")
    expected = case.expected()

    # Three matrices, each rounded to 1 part in 12.
    assert 0.02 < (exact(case.run()) - expected).norm() / expected.norm() < 0.2


def test_products_and_embeddings_can_be_captured(kernels):
    seeded(0)
    x, ids = noise(kernels, 2, 100), torch.tensor([7, 0], dtype=torch.int32, device=DEVICE)
    for name in "desc_act", "nvfp4":
        source, weight = draw_matrix(torch.float32, [name], 8, 100)
        matrix = kernels.pack(source)

        with CaptureSafety(DEVICE):
            y, rows = kernels.linear(x, matrix), kernels.embed(ids, matrix)

        assert_near(y, exact(x) @ weight.T, TOLERANCES[torch.float32])
        assert_near(rows, weight[[7, 0]], 1e-6)
