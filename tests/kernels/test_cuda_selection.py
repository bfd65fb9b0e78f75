"""Which back end a card gets. The card and the libraries are stand-ins."""

import sys
from types import SimpleNamespace

import pytest
import torch

from mmcore_kernels import CaptureError, select_kernels
from mmcore_kernels.cuda import probes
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
        monkeypatch.setattr(torch.cuda, "get_arch_list", list)  # a CUDA build may lack this card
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
        ((HOPPER, None), "flash", torch.float16, "`flash` extra, .* --no-build-isolation"),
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


PYPI = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "sm_120"]


@pytest.mark.parametrize(
    ("capability", "builds", "remedy"),
    [
        (VOLTA, PYPI, "sm_70: it was built for sm_75, .* an older CUDA"),
        ((12, 0), PYPI[:4], "sm_120: it was built for .* a newer CUDA"),
        ((8, 9), PYPI, None),
        (VOLTA, ["sm_70", *PYPI], None),
        ((12, 0), ["sm_90", "compute_90"], None),
        (HOPPER, ["gfx942"], None),
    ],
)
def test_a_card_that_torch_has_no_kernels_for_is_refused(
    machine, monkeypatch, capability, builds, remedy
):
    machine(capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: builds)

    if remedy:
        with pytest.raises(ValueError, match=remedy):
            select_kernels(GPU, "torch", torch.float16)
    else:
        assert select_kernels(GPU, "torch", torch.float16).name == "torch"


@pytest.fixture
def probed(monkeypatch):
    monkeypatch.setattr(probes, "outcome", lambda device, probe: probes.ON)
    for name in "MMCORE_TMA", "MMCORE_TORCH_ATTENTION":
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("capability", "dtype", "variables", "paths"),
    [
        (HOPPER, torch.bfloat16, {}, {"cudnn", "flash", "tma"}),
        (HOPPER, torch.float32, {}, set()),
        (AMPERE, torch.float16, {}, {"flash"}),
        ((12, 0), torch.float16, {}, {"flash"}),
        (HOPPER, torch.float16, {"MMCORE_TORCH_ATTENTION": "0"}, {"tma"}),
        (HOPPER, torch.float16, {"MMCORE_TORCH_ATTENTION": "cudnn", "MMCORE_TMA": "0"}, {"cudnn"}),
    ],
)
def test_attention_paths_that_pass_their_probes_are_named(
    machine, probed, monkeypatch, capability, dtype, variables, paths
):
    machine(capability)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    kernels = select_kernels(GPU, "auto", dtype)

    assert {path for path, state in kernels.attention_paths.items() if state == "on"} == paths
    assert {p for p in ("cudnn", "flash", "tma") if p in kernels.description.lower()} == paths
    assert kernels.page_size == (64 if "tma" in paths else 32)


def test_an_unknown_attention_path_is_refused(machine, monkeypatch):
    machine(HOPPER)
    monkeypatch.setenv("MMCORE_TORCH_ATTENTION", "fast")

    with pytest.raises(ValueError, match="must be 0, 1, flash or cudnn"):
        select_kernels(GPU, "auto", torch.float16)


@pytest.mark.parametrize(
    ("driver", "description", "speed"),
    [(works, "with Triton for quantised", "above 8 tokens"), (fails, "a C compiler", "several")],
)
def test_turing_says_what_quantised_weights_cost(machine, probed, driver, description, speed):
    machine(TURING, None, driver)

    kernels = select_kernels(GPU, "auto", torch.float16)

    assert description in kernels.description and speed in kernels.quantised_speed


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
