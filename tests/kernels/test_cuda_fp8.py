"""FP8 products on tensor cores. In Triton's interpreter, torch's CUDA product has a stand-in."""

from dataclasses import replace

import pytest
import torch

from mmcore_kernels.capture_safety import CaptureSafety
from mmcore_kernels.cuda.card import Card
from support.gpu_device import TOLERANCES, device_and_dtypes, seeded, triton_kernels
from support.kernel_cases import assert_near, exact, noise
from support.packed_cases import E4M3, FORMATS, QuantisedExpertsCase, draw_matrix, stored

DEVICE, DTYPES = device_and_dtypes()
AMPERE, ADA, HOPPER = (8, 0), (8, 9), (9, 0)
HALF = torch.float16
with_the_stand_in = pytest.mark.skipif(DEVICE.type == "cuda", reason="needs the stand-in")


class ScaledMmStandIn:
    """`torch._scaled_mm` as on a GPU, with the checks of ScaledBlas.cpp and of cuBLAS."""

    def __init__(self):
        self.layouts = []

    def __call__(self, a, b, scale_a, scale_b, out_dtype):
        (m, k), n = a.shape, b.shape[1]
        assert a.dtype == b.dtype == torch.float8_e4m3fn and out_dtype.itemsize == 2
        assert a.stride() == (k, 1) and b.stride() == (1, k) and k % 16 == n % 16 == 0
        assert scale_a.dtype == scale_b.dtype == torch.float32
        if (scale_a.shape, scale_b.shape) == ((m, 1), (1, n)):
            assert scale_a.is_contiguous() and scale_b.is_contiguous()
            self.layouts.append("row")
        else:
            assert scale_a.shape == (m, k / 128) and scale_a.stride() == (1, m) and m % 4 == 0
            if scale_b.shape == (k / 128, n / 128):
                assert scale_b.T.is_contiguous() and k // 128 % 4 == 0
                self.layouts.append("block")
            else:
                assert scale_b.shape == (k / 128, n) and scale_b.is_contiguous()
                self.layouts.append("strip")
        left = a.float() * scale_a.repeat_interleave(k // len(scale_b), 1)
        scale_b = scale_b.repeat_interleave(k // len(scale_b), 0)
        return (left @ (b.float() * scale_b.repeat_interleave(n // scale_b.shape[1], 1))).to(
            out_dtype
        )


@pytest.fixture
def stand_in(monkeypatch):
    made = ScaledMmStandIn()
    if DEVICE.type == "cpu":
        monkeypatch.setattr(torch, "_scaled_mm", made)
    return made


def rounded(x, group):
    """To e4m3, with the largest of each `group` of columns at 448."""
    parts = []
    for part in x.float().cpu().split(group, dim=1):
        scale = part.abs().amax(1, keepdim=True) / 448
        parts.append((part * (1 / scale)).to(torch.float8_e4m3fn).double() * scale)
    return torch.cat(parts, dim=1)


def test_activations_round_to_the_nearest_code_and_ties_to_the_even_one():
    from mmcore_kernels.cuda import fp8

    values = E4M3[:127].float()
    middles = (values[1:] + values[:-1]) / 2
    sizes = torch.cat([values, middles, middles * 1.0001, middles * 0.9999])
    x = torch.stack([sizes, -sizes / 8, sizes * 0, sizes, sizes])
    x[3, 0] = torch.nan

    codes, scales = fp8.quantise(Card(AMPERE, 6), x.to(DEVICE), 512, 1)

    assert codes.shape == (8, 512)
    # A GPU's division is not exact, so there a tie may fall either way.
    kept = torch.ones(505, dtype=torch.bool)
    kept[127:253] = DEVICE.type == "cpu"
    expected = torch.stack([sizes, -sizes, sizes * 0]).to(torch.float8_e4m3fn).double()
    assert torch.equal(exact(codes)[:3, :505][:, kept], expected[:, kept])
    assert_near(scales[:2, 0], torch.tensor([1, 1 / 8]).double(), 1e-6)
    assert (exact(codes)[3] * exact(scales)[3]).isnan().any()
    assert not exact(codes)[5:].any() and not exact(codes)[:3, 505:].any()
    assert scales[5:].isfinite().all()


@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if dtype.itemsize == 2], ids=str)
@pytest.mark.parametrize(
    ("name", "outputs", "inputs", "layout"),
    [
        ("fp8_rows", 48, 200, "row"),
        ("fp8_blocks", 128, 512, "block"),
        ("fp8_blocks", 128, 380, "strip"),  # cuBLAS cannot take three blocks to a row
        ("fp8_blocks", 64, 512, "strip"),  # the two projections share a block
    ],
)
def test_a_large_batch_is_rounded_and_multiplied(stand_in, dtype, name, outputs, inputs, layout):
    seeded(0)
    kernels = triton_kernels(pretended=HOPPER)
    source, weight = draw_matrix(dtype, [name] * 2, outputs, inputs)
    bias, x = torch.randn(2 * outputs).to(dtype), noise(kernels, 67, inputs, dtype=dtype)
    matrix = kernels.pack(source, bias, gated=True)
    if DEVICE.type == "cuda" and not hasattr(matrix, "product_scales"):
        pytest.skip(f"this card and torch have no FP8 product by {layout} in {dtype}")
    gate, up = (rounded(x, inputs if layout == "row" else 128) @ weight.T + bias).chunk(2, dim=1)
    expected = gate * gate.sigmoid() * up

    with CaptureSafety(DEVICE):
        actual = kernels.linear(x, matrix, activation="silu")

    assert (exact(actual) - expected).norm() < TOLERANCES[dtype] * expected.norm()
    assert DEVICE.type == "cuda" or stand_in.layouts == [layout] * 2  # the probe comes first


def assert_weight_only(kernels, dtype, name, rows, outputs=16):
    seeded(0)
    source, weight = draw_matrix(dtype, [name], outputs, 256)
    x = noise(kernels, rows, 256, dtype=dtype)

    assert_near(kernels.linear(x, kernels.pack(source)), exact(x) @ weight.T, TOLERANCES[dtype])


@pytest.mark.parametrize(
    ("dtype", "rows", "outputs"), [(torch.float32, 65, 16), (HALF, 64, 16), (HALF, 65, 17)], ids=str
)
def test_float32_few_rows_and_odd_sizes_keep_their_activations(stand_in, dtype, rows, outputs):
    assert_weight_only(triton_kernels(pretended=HOPPER), dtype, "fp8_rows", rows, outputs)


def test_experts_keep_their_activations(stand_in):
    seeded(0)
    kernels = triton_kernels(pretended=HOPPER)

    QuantisedExpertsCase(kernels, HALF, [["fp8_rows"] * 3] * 2, 3, 32, 16).check(TOLERANCES[HALF])


def test_the_tensor_cores_can_be_turned_off(stand_in, monkeypatch):
    monkeypatch.setenv("MMCORE_FP8_MATMUL", "0")

    assert_weight_only(triton_kernels(pretended=HOPPER), HALF, "fp8_rows", 65)


@with_the_stand_in
@pytest.mark.parametrize(("card", "name"), [(AMPERE, "fp8_rows"), (ADA, "fp8_blocks")])
def test_a_card_is_not_asked_for_what_it_lacks(stand_in, card, name):
    assert_weight_only(triton_kernels(pretended=card), HALF, name, 65)

    assert not stand_in.layouts


@with_the_stand_in
@pytest.mark.parametrize("fault", ["refuses", "misreads_scales"])
def test_a_product_that_fails_its_probe_is_tried_once_and_not_used(monkeypatch, fault):
    calls = []

    def faulty(a, b, scale_a, scale_b, out_dtype):
        calls.append(1)
        if fault == "refuses":
            raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")
        return ScaledMmStandIn()(a, b, scale_a, scale_b.roll(1), out_dtype)

    monkeypatch.setattr(torch, "_scaled_mm", faulty)
    kernels = triton_kernels(pretended=HOPPER)

    for _ in range(2):
        assert_weight_only(kernels, HALF, "fp8_rows", 65)

    assert len(calls) == 1


@with_the_stand_in
def test_torchs_own_product_on_a_cpu_takes_scales_by_row():
    seeded(0)
    kernels = triton_kernels(pretended=ADA)
    format = replace(FORMATS["fp8_rows"], factors=True)
    data, weight = format.draw(32, format.groups(100))
    x = noise(kernels, 65, 100, dtype=HALF)

    actual = kernels.linear(x, kernels.pack(stored(HALF, data)), as_float=True)

    assert actual.dtype == torch.float32
    assert_near(actual, rounded(x, 100) @ weight.T, TOLERANCES[HALF])
