"""What LoRA needs of the GPU back ends, on a GPU or else in Triton's interpreter."""

import pytest
import torch

from mmcore_kernels.capture_safety import CaptureSafety
from mmcore_kernels.cuda.fallback import TorchKernels
from support.gpu_device import TOLERANCES, device_and_dtypes, seeded, triton_kernels
from support.kernel_cases import ACTIVATIONS, assert_near, exact, noise
from support.packed_cases import LowRankCase

DEVICE, DTYPES = device_and_dtypes()
# Each row's slot, each slot's rank, inputs and outputs.
BATCHES = {
    "empty": ([], [4], 8, 8),
    "one_row": ([1], [3, 8], 1100, 20),
    "mixed_decode": ([2, -1, 0, 3, 1, 1, -1, 2] * 2 + [0, 3], [8, 0, 40, 1], 300, 140),
    "more_slots_than_lanes": ([17, 1, 16, 0, -1] * 4, [2] * 18, 20, 20),
    "prefills": ([1] * 150 + [-1] * 110 + [0] * 30 + [1, 0], [16, 5], 140, 30),
}


@pytest.fixture(params=["triton", "torch"])
def kernels(request):
    return triton_kernels() if request.param == "triton" else TorchKernels(DEVICE, "a test")


@pytest.fixture(params=DTYPES, ids=str)
def dtype(request):
    return request.param


@pytest.mark.parametrize("batch", BATCHES)
def test_each_row_gets_its_own_adapter_with_no_read_on_the_host(kernels, dtype, batch):
    seeded(0)
    case = LowRankCase(kernels, dtype, *BATCHES[batch])
    expected = case.expected()

    with CaptureSafety(DEVICE):
        actual = case.run()

    assert_near(actual, expected, TOLERANCES[dtype])


def test_what_is_not_finite_reaches_only_its_own_rows(kernels):
    seeded(0)
    case = LowRankCase(kernels, torch.float16, [0, 1, -1, 1, 2], [4, 4, 4], 20, 20)
    expected = case.expected()
    case.x[2:4] = torch.nan
    case.weights.up[2, 0] = torch.inf

    actual = case.run()

    assert_near(actual[:3], expected[:3], TOLERANCES[torch.float16])
    assert not actual[3:, 2:-3].isfinite().any()


def test_a_sum_too_large_for_float16_does_not_overflow(kernels):
    case = LowRankCase(kernels, torch.float16, [0], [2], 64, 16)
    case.x.fill_(2000)
    case.weights.down[0] = 2
    case.weights.up[0] = 2**-14

    case.check(TOLERANCES[torch.float16])


def test_an_adapter_of_another_size_is_refused(kernels):
    case = LowRankCase(kernels, torch.float32, [0, 0], [2], 8, 8)

    with pytest.raises(ValueError, match="8 inputs and 8 outputs"):
        kernels.add_low_rank(case.wide, case.x, case.weights, case.slots)


@pytest.mark.parametrize("gated", [False, True])
def test_activate_leaves_its_input_alone(kernels, dtype, gated):
    seeded(0)
    y = noise(kernels, 3, 1200)
    before = exact(y)
    gate, up = before.chunk(2, dim=1) if gated else (before, 1)
    for activation in None, "silu":
        actual = kernels.activate(y, activation, gated=gated, dtype=dtype)

        assert actual.dtype == dtype
        assert_near(actual, ACTIVATIONS[activation](gate) * up, TOLERANCES[dtype])
        assert torch.equal(exact(y), before)
