"""torch's flash attention, cuDNN and TMA, on a GPU or else in Triton's interpreter.

On a CPU, torch's two operators have stand-ins behind their real signatures.
"""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from support.attention_cases import FlashStandIn, Paged, check_packed
from support.gpu_device import device_and_dtypes, seeded, triton_kernels

DEVICE, DTYPES = device_and_dtypes()

from mmcore_kernels.capture_safety import CaptureSafety  # noqa: E402
from mmcore_kernels.cuda import (  # noqa: E402
    attention_paths,
    launches,
    probes,
    torch_attention,
    tuning,
)
from mmcore_kernels.cuda.card import Card  # noqa: E402
from mmcore_kernels.cuda.kernels import CudaKernels  # noqa: E402

HALF = DTYPES[-1]
FLASH = torch.ops.aten._flash_attention_forward
CUDNN = torch.ops.aten._scaled_dot_product_cudnn_attention


def flash_stand_in(q, k, v, q_bounds, k_bounds, q_most, k_most, dropout, causal, debug, **named):
    window = named.get("window_size_left", -1), named.get("window_size_right", -1)
    lengths = q_bounds, k_bounds, q_most, k_most
    return FlashStandIn()(q, k, v, *lengths, dropout, named["scale"], causal, window)


def cudnn_stand_in(q, k, v, bias, log_sums, dropout=0.0, causal=False, debug=False, *, scale):
    return functional.scaled_dot_product_attention(
        q.float(), k.float(), v.float(), bias, dropout, causal, scale=scale, enable_gqa=True
    ).to(q.dtype)


class Operators(TorchDispatchMode):
    """Counts the two operators' calls, and runs those that have a stand-in."""

    def __init__(self):
        super().__init__()
        self.calls = Counter()
        on_cpu = DEVICE.type == "cpu"
        self.stand_ins = {FLASH: flash_stand_in, CUDNN: cudnn_stand_in} if on_cpu else {}

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        operator, kwargs = func.overloadpacket, kwargs or {}
        if operator in (FLASH, CUDNN):
            self.calls[operator] += 1
        if operator not in self.stand_ins:
            return func(*args, **kwargs)
        out = self.stand_ins[operator](*args, **kwargs)
        others = (
            0 if "int" in str(r.type).lower() else out.new_empty(0)
            for r in func._schema.returns[1:]
        )
        return out, *others


@pytest.fixture
def operators():
    with Operators() as mode:
        yield mode


def using(path, monkeypatch, tmp_path):
    monkeypatch.setenv("MMCORE_TORCH_ATTENTION", path)
    monkeypatch.setenv("MMCORE_TUNING_DIR", str(tmp_path))
    if DEVICE.type == "cpu":
        monkeypatch.setattr("mmcore_kernels.cuda.kernels.find_paths", lambda *_: {path: probes.ON})
    kernels = triton_kernels()
    if path == "cudnn" and kernels.attention_paths[path] != probes.ON:
        pytest.skip(kernels.attention_paths[path])
    assert kernels.attention_paths[path] == probes.ON
    return kernels


@pytest.fixture
def flash(monkeypatch, tmp_path):
    return using("flash", monkeypatch, tmp_path)


@pytest.fixture
def cudnn(monkeypatch, tmp_path):
    return using("cudnn", monkeypatch, tmp_path)


def prefill(shapes, head_dim=64, window=0, kind="prefill", dtype=HALF, seed=0):
    case = Paged(seeded(seed), kind, head_dim, dtype, shapes, heads=(1, 2))
    case.window = window
    return case


@pytest.mark.parametrize(("head_dim", "window"), [(64, 0), (80, 1), (128, 50), (256, 5000)])
def test_flash_takes_prefills_after_a_prefix_and_among_decoding_rows(
    flash, operators, head_dim, window
):
    shapes = [(260, 130), (70, 1), (9, 9), (33, 1)]

    prefill(shapes, head_dim, window, seed=head_dim).check(flash)

    assert operators.calls == {FLASH: 1}


def test_a_prefill_through_flash_never_waits_for_the_device(flash, operators):
    inputs = prefill([(130, 130), (9, 1)]).inputs(flash)

    with CaptureSafety(DEVICE):
        flash.attention(*inputs)

    assert operators.calls == {FLASH: 1}


@pytest.mark.parametrize("head_dim", [64, 72, 80, 104])
def test_flash_takes_a_towers_images_of_any_sizes(flash, operators, head_dim):
    check_packed(flash, seeded(head_dim), head_dim, HALF, False, [131, 0, 1, 40])

    assert operators.calls == {FLASH: 1}


def test_what_flash_cannot_express_or_would_copy_too_much_for_goes_to_triton(flash, operators):
    prefill([(130, 130)], kind="cross").check(flash)
    prefill([(130, 130)], head_dim=20).check(flash)
    prefill([(130, 130)]).check(flash, hints=False)  # as in a graph
    prefill([(530, 128)]).check(flash)
    prefill([(9, 9)]).check(flash)
    check_packed(flash, seeded(0), 64, HALF, True, [20])
    check_packed(flash, seeded(0), 64, torch.float32, False, [20])

    assert not operators.calls


def test_cudnn_plans_a_shape_only_once_it_has_cost_enough(cudnn, operators, monkeypatch):
    operations = 4 * (2 * 2 * 64) * 40 * 40  # two products, in two heads of two images
    monkeypatch.setattr(torch_attention, "_WORTH_A_PLAN", 2 * operations)
    calls = []

    for lengths in [40, 40], [39, 39], [40, 40], [41, 39], [40, 40]:
        check_packed(cudnn, seeded(0), 64, HALF, False, lengths)
        calls.append(operators.calls[CUDNN])

    assert calls == [0, 0, 1, 1, 2]


@pytest.mark.parametrize("head_dim", [64, 72, 80, 104])
def test_cudnn_plans_a_graphs_shape_at_once(cudnn, operators, head_dim):
    with cudnn._torch.planning():
        check_packed(cudnn, seeded(0), head_dim, HALF, False, [131] * 3)
    check_packed(cudnn, seeded(1), head_dim, HALF, False, [131] * 3)

    assert operators.calls == {CUDNN: 2}


@pytest.mark.parametrize(
    ("shape", "window", "calls"), [((131, 131), 0, 1), ((140, 131), 0, 0), ((131, 131), 130, 0)]
)
def test_cudnn_takes_a_prefill_with_no_prefix_or_window(cudnn, operators, shape, window, calls):
    with cudnn._torch.planning():
        prefill([shape], 128, window).check(cudnn)

    assert operators.calls[CUDNN] == calls


def refuse(*arguments, **named):
    raise RuntimeError("No execution plans support the graph.")


def test_a_shape_that_cudnn_refuses_is_served_and_not_tried_again(cudnn, operators):
    operators.stand_ins[CUDNN] = refuse

    with cudnn._torch.planning():
        for seed in range(2):
            check_packed(cudnn, seeded(seed), 64, HALF, False, [20])

    assert operators.calls == {CUDNN: 1}


def without_window(*arguments, scale, **window):
    return flash_stand_in(*arguments, scale=scale)


def without_mask(q, k, v, *rest, scale):
    return cudnn_stand_in(q, k, v, None, False, scale=scale)


@pytest.mark.parametrize(
    ("operator", "stand_in", "outcome"),
    [
        (FLASH, flash_stand_in, "on"),
        (FLASH, without_window, "it gave a wrong answer"),
        (FLASH, refuse, "it does not run (RuntimeError: No execution plans support the graph.)"),
        (CUDNN, cudnn_stand_in, "on"),
        (CUDNN, without_mask, "it gave a wrong answer"),
        (CUDNN, refuse, "it does not run (RuntimeError: it refuses the probe's shape)"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_probe_tells_a_wrong_kernel(operators, operator, stand_in, outcome, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 91900)
    works = attention_paths.flash_works if operator is FLASH else attention_paths.cudnn_works
    operators.stand_ins[operator] = stand_in

    assert probes.outcome(DEVICE, lambda: works(Card.of(DEVICE), DEVICE, HALF)) == outcome


@pytest.fixture
def hopper():
    if DEVICE.type == "cpu":
        return Card((9, 0), 6, tma=True)
    if Card.of(DEVICE).generation not in (90, 100):
        pytest.skip("this card uses no TMA")
    return replace(Card.of(DEVICE), tma=True)


def test_tma_passes_its_probe(hopper):
    assert attention_paths.tma_works(hopper, DEVICE, HALF)


@pytest.mark.parametrize("head_dim", [64, 72, 80, 96, 104, 128, 256, 320, 512])
def test_tma_loads_the_blocks_that_every_query_sees(hopper, head_dim, monkeypatch):
    monkeypatch.setenv("MMCORE_TORCH_ATTENTION", "0")
    if DEVICE.type == "cpu" and head_dim > 256:  # only sm_100 uses TMA for these
        monkeypatch.setitem(launches.on_trial, "prefill/512", launches.BUILT_IN[100]["prefill/512"])
    kernels = CudaKernels(DEVICE, card=hopper, dtype=HALF)

    prefill([(230 if head_dim <= 128 else 100, 5)], head_dim, 200).check(kernels)
    if head_dim <= 128:
        check_packed(kernels, seeded(0), head_dim, HALF, False, [3, 70])


def test_every_tuning_case_runs_and_its_candidates_agree():
    """A tuning pass tries them all on a card, so here one case of each kernel is enough."""
    triton_kernels()
    cases = {case.name.partition("/")[0]: case for case in reversed(tuning.cases(DEVICE))}
    for case in cases.values():
        run, results = case.prepare(DEVICE), []
        for launch in case.candidates[:2]:
            with tuning.trying(case, launch):
                results.append(run().float())

        assert 0 < results[0].abs().max() < torch.inf
        assert (results[1] - results[0]).abs().max() <= 0.02 * results[0].abs().max(), case.name
