"""Which back end a card gets. The card and the libraries are stand-ins."""

import sys
from types import SimpleNamespace

import pytest
import torch

from mmcore_kernels import CaptureError, select_kernels
from mmcore_kernels.cuda.card import Card

triton = pytest.importorskip("triton")

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
VOLTA, TURING, AMPERE, HOPPER = (7, 0), (7, 5), (8, 0), (9, 0)


def works(*arguments):
    return None


def fails(*arguments):
    raise RuntimeError("no kernel image")


@pytest.fixture
def machine(monkeypatch):
    def set_up(capability, flash=None, driver=works):
        monkeypatch.setattr(Card, "of", lambda device: Card(capability, 100))
        active = SimpleNamespace(active=SimpleNamespace(get_current_target=driver))
        monkeypatch.setattr(triton.runtime, "driver", active)
        module = flash and SimpleNamespace(flash_attn_varlen_func=flash)
        monkeypatch.setitem(sys.modules, "flash_attn", module)

    from mmcore_kernels.cuda import kernels  # noqa: F401  (before torch is patched)

    for name in "zeros", "ones", "full", "tensor":  # the start-up probes' tensors
        make = getattr(torch, name)
        monkeypatch.setattr(torch, name, lambda *a, make=make, device=None, **k: make(*a, **k))
    return set_up


@pytest.mark.parametrize(
    ("card", "wanted", "dtype", "description", "page_size"),
    [
        ((HOPPER, works), "auto", torch.bfloat16, "cuda (flash-attn", 256),
        ((AMPERE, works), "flash", torch.float16, "cuda (flash-attn", 256),
        ((HOPPER, works), "auto", torch.float32, "cuda (Triton)", 32),
        ((HOPPER, works), "triton", torch.bfloat16, "cuda (Triton)", 32),
        ((HOPPER, fails), "auto", torch.bfloat16, "cuda (Triton)", 32),
        ((AMPERE, None), "auto", torch.bfloat16, "cuda (Triton)", 32),
        ((AMPERE, works), "torch", torch.bfloat16, "torch (memory-efficient", 32),
        ((AMPERE, None, fails), "auto", torch.bfloat16, "a C compiler", 32),
        ((TURING, works), "auto", torch.float16, "Ampere card or newer", 32),
        ((VOLTA, None), "auto", torch.float16, "torch (memory-efficient", 32),
    ],
)
def test_the_choice_is_described(machine, card, wanted, dtype, description, page_size):
    machine(*card)

    kernels = select_kernels(GPU, wanted, dtype)

    assert description in kernels.description
    assert kernels.description.startswith(kernels.name)
    assert (kernels.page_size, kernels.can_capture) == (page_size, kernels.name == "cuda")


@pytest.mark.parametrize(
    ("card", "wanted", "dtype", "remedy"),
    [
        ((HOPPER, None), "flash", torch.float16, "`flash` extra"),
        ((HOPPER, fails), "flash", torch.float16, "no kernel image"),
        ((HOPPER, works), "flash", torch.float32, "--dtype float16"),
        ((TURING, works), "flash", torch.float16, "Use --attention-backend auto"),
        ((VOLTA, None), "triton", torch.float16, "Use --attention-backend auto"),
        ((VOLTA, None), "auto", torch.bfloat16, "--dtype float16"),
        ((AMPERE, None, fails), "triton", torch.float16, "pip install triton"),
        ((AMPERE, None), "xformers", torch.float16, "auto, flash, triton, torch"),
    ],
)
def test_a_choice_that_cannot_work_is_refused(machine, card, wanted, dtype, remedy):
    machine(*card)

    with pytest.raises(ValueError, match=remedy):
        select_kernels(GPU, wanted, dtype)


def test_a_cpu_runs_triton_only_in_the_interpreter(machine, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match="needs an NVIDIA GPU"):
        select_kernels(CPU, "triton")

    monkeypatch.setenv("TRITON_INTERPRET", "1")
    kernels = select_kernels(CPU, "triton", torch.float32)

    assert (kernels.description, kernels.can_capture) == ("cuda (Triton, interpreted)", False)
    assert select_kernels(CPU).name != "cuda"
    with pytest.raises(CaptureError):
        kernels.capture(lambda: torch.zeros(1), 1)
    with pytest.raises(ValueError, match="--dtype float32"):
        select_kernels(CPU, "triton", torch.bfloat16)
