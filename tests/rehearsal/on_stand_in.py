"""Shows that the stand-in and the rehearsal detect each kind of failure. rehearse.py runs these."""

import ctypes
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest
import torch
import triton
import triton.language as tl
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from mmcore_kernels.cuda.graphs import CudaGraphs
from mmcore_kernels.interface import CaptureError
from rehearsal import rehearse, verdict
from rehearsal.cards import CARDS
from rehearsal.counts import Counts, noting_waits, take_peak_bytes, take_violations
from rehearsal.scenarios import SCENARIOS
from rehearsal.under import environment

DEVICE = torch.device("cuda", 0)
H100 = CARDS["h100"]
SMALL = "llama-3.2-3b/h100/drafts-self"


@triton.jit
def _store_one(out):
    tl.store(out, 1.0)


@pytest.fixture
def x():
    take_violations()
    tensor = torch.ones(64, 64, device=DEVICE)
    torch.cuda.synchronize()
    return tensor


def used_by(work):
    before = Counts.now()
    work()
    return Counts.now() - before


def capture(work):
    """Only the capture itself does the work, or mmcore's own check would refuse it earlier."""

    def function():
        if torch.cuda.is_current_stream_capturing():
            work()
        return torch.empty(1, device=DEVICE)

    return CudaGraphs(DEVICE).capture(function, 1)


def test_each_kind_of_launch_is_counted_once(x):
    def work():
        x.add_(1)
        _store_one[(1,)](x)
        x.copy_(x @ x)

    used = used_by(work)

    assert (used.torch, used.triton, used.library, used.copies) == (1, 1, 1, 1)
    assert (used.launches, used.waits) == (4, 0)


def test_captured_work_is_counted_apart_and_a_replay_is_one_launch(x):
    with torch.inference_mode(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        recorded = used_by(lambda: _store_one[(1,)](x.add_(1)))
    replayed = used_by(graph.replay)

    assert (recorded.captured, recorded.launches) == (2, 0)
    assert (replayed.replays, replayed.launches) == (1, 1)
    assert take_violations() == []


@pytest.mark.parametrize("name", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_torchs_own_attention_runs(name):
    heads = torch.ones(1, 4, 256, 64, dtype=torch.bfloat16, device=DEVICE)

    with sdpa_kernel(getattr(SDPBackend, name)):
        used = used_by(lambda: functional.scaled_dot_product_attention(heads, heads, heads))

    assert used.launches > 0


def test_an_upload_from_pinned_memory_is_counted_and_does_not_wait(x):
    pinned = torch.ones(1000, dtype=torch.int32).pin_memory()

    used = used_by(lambda: pinned.to(DEVICE, non_blocking=True))

    assert (used.uploaded_bytes, used.waits) == (4000, 0)


def _recorded(**settings):
    event = torch.cuda.Event(**settings)
    event.record()
    return event


def _free(_):
    torch.empty(1 << 30, device=DEVICE)
    torch.cuda.empty_cache()


@pytest.mark.parametrize(
    ("work", "what"),
    [
        (lambda x: x[0, 0].item(), "cudaStreamSynchronize"),
        (lambda x: x.nonzero(), "cudaStreamSynchronize"),
        (lambda _: torch.cuda.synchronize(), "cudaDeviceSynchronize"),
        (lambda _: _recorded().synchronize(), "cudaEventSynchronize"),
        (lambda x: x.copy_(torch.ones(64, 64), non_blocking=True), "pageable"),
        (_free, "cudaFree"),
    ],
)
def test_a_wait_is_noted_with_its_caller(x, work, what):
    with noting_waits() as waits:
        work(x)

    assert any(what in kind and __file__ in (f.filename for f in stack) for kind, stack in waits)


def test_an_event_is_done_only_after_a_wait_and_has_the_devices_time():
    matrix = torch.empty(8192, 8192, dtype=torch.bfloat16, device=DEVICE)
    matrix @ matrix
    start, _, end = _recorded(enable_timing=True), matrix @ matrix, _recorded(enable_timing=True)
    recorded = time.monotonic()

    assert not end.query() or time.monotonic() - recorded > 0.9  # polling ends after a second
    end.synchronize()
    assert used_by(start.synchronize).waits == 0
    assert start.elapsed_time(end) == pytest.approx(2 * 8192**3 / H100.teraflops / 1e9, rel=0.01)


def _fork_without_joining(x):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.add_(1)


@pytest.mark.parametrize(
    ("work", "rule"),
    [
        (lambda x: x[0, 0].item(), "during a capture"),
        (lambda _: torch.cuda.synchronize(), "cudaDeviceSynchronize during"),
        (lambda _: _recorded().synchronize(), "cudaEventSynchronize during"),
        (lambda _: torch.cuda.current_stream().wait_stream(torch.cuda.Stream()), "uncaptured work"),
        (_fork_without_joining, "unjoined"),
    ],
)
def test_a_broken_rule_fails_the_capture(x, work, rule):
    with pytest.raises(CaptureError):
        capture(lambda: work(x))

    assert any(rule in violation for violation in take_violations())


def test_a_stream_may_join_a_capture_and_leave_it(x):
    def work():
        side, main = torch.cuda.Stream(), torch.cuda.current_stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            x.add_(1)
        main.wait_stream(side)

    assert used_by(lambda: capture(work)).graphs == 1
    assert take_violations() == []


def test_work_that_escapes_a_capture_is_found(x):
    def work():
        x.add_(1)
        with torch.cuda.stream(torch.cuda.Stream()):
            x.add_(1)

    capture(work)

    assert take_violations() == ["work outside the captured streams"]


def test_a_grid_beyond_the_cards_is_refused(x):
    _store_one[1, 65535](x)
    with pytest.raises(RuntimeError):
        _store_one[1, 65536](x)
    with suppress(RuntimeError):  # torch finds the error too, once
        x.add_(1)

    assert take_violations() == ["a grid of 1 x 65536 x 1"]


def test_shared_memory_beyond_the_cards_is_refused(x):
    library, most = ctypes.CDLL(None), H100.shared_kib << 10

    def launch(shared):
        return library.cuLaunchKernel(None, 1, 1, 1, 32, 1, 1, shared, None, None, None)

    assert launch(most) == 0
    assert launch(most + 1) == library.cudaGetLastError() != 0
    assert take_violations() == [f"a block with {most + 1} bytes of shared memory"]


def test_a_kernel_cannot_take_a_tensor_on_the_host():
    with pytest.raises(ValueError, match="cpu tensor"):
        _store_one[(1,)](torch.ones(1))


def test_memory_is_the_cards_and_its_peak_is_kept():
    torch.cuda.empty_cache()
    take_peak_bytes()
    usual = take_peak_bytes()
    torch.empty(40 << 30, dtype=torch.uint8, device=DEVICE)
    torch.cuda.empty_cache()

    assert take_peak_bytes() == usual + (40 << 30)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(H100.memory_mib << 20, dtype=torch.uint8, device=DEVICE)


def test_a_host_that_reads_device_memory_crashes():
    program = (
        "from ctypes import *; address = c_void_p()\n"
        "assert CDLL(None).cudaMalloc(byref(address), c_size_t(8)) == 0; string_at(address, 1)"
    )

    ended = subprocess.run([sys.executable, "-c", program], env=environment("t4"))

    assert ended.returncode == -signal.SIGSEGV


def test_the_rehearsal_fails_on_a_crash():
    [fault] = rehearse.run(SMALL, "rehearsal.no_such_module")

    assert fault.startswith("It crashed")


@pytest.fixture(scope="module")
def sabotaged():
    return rehearse.run(SMALL, "rehearsal.sabotaged")


@pytest.mark.parametrize(
    "fault",
    [
        "A launch waits for the device at sabotaged.py",
        "A rule of CUDA is broken: cudaDeviceSynchronize during a capture",
        "The decode stage is eager",
        "MiB past the plan",
    ],
)
def test_the_rehearsal_finds_what_was_done_to_the_engine(sabotaged, fault):
    assert any(fault in found for found in sabotaged), sabotaged


def test_the_rehearsal_fails_on_another_back_end():
    started = {"event": "started", "backend": "torch", "stages": {}, "attention": {}, "drafts": []}

    faults = verdict.faults(SCENARIOS[SMALL], [started])

    assert "The back end is torch, not cuda." in faults
    assert "Attention does without cudnn: None" in faults
