"""Chooses the back end for a device."""

from __future__ import annotations

import os
import re

import torch

from mmcore_kernels.cpu.kernels import CpuKernels
from mmcore_kernels.cpu.library import NotBuiltError, load_library
from mmcore_kernels.cuda import probes
from mmcore_kernels.cuda.card import Card
from mmcore_kernels.cuda.fallback import TorchKernels
from mmcore_kernels.cuda.flash import Varlen
from mmcore_kernels.interface import Kernels
from mmcore_kernels.reference import ReferenceKernels

_ATTENTION_BACKENDS = ("auto", "flash", "triton", "torch")


class _UnusableError(Exception):
    """Why a library cannot run here."""


def select_kernels(
    device: torch.device, attention_backend: str = "auto", dtype: torch.dtype | None = None
) -> Kernels:
    """The fastest back end for a model of `dtype`. Raises ValueError if a named one cannot work."""
    if attention_backend not in _ATTENTION_BACKENDS:
        known = ", ".join(_ATTENTION_BACKENDS)
        raise ValueError(
            f"--attention-backend is {attention_backend!r}, but must be one of {known}."
        )
    if device.type not in ("cpu", "cuda"):
        return ReferenceKernels(device)
    if device.type == "cpu" and attention_backend in ("auto", "torch"):
        return _cpu_kernels(device)
    if device.type == "cuda":
        _check_torch_supports(Card.of(device))
    if device.type == "cuda" and dtype == torch.bfloat16 and Card.of(device).capability < (8, 0):
        raise ValueError("Cards older than Ampere have no bfloat16. Use --dtype float16.")
    if attention_backend == "torch":
        return TorchKernels(device, "as --attention-backend asks")
    try:
        return _triton_kernels(device, attention_backend, dtype)
    except _UnusableError as error:
        if attention_backend == "auto":
            return _torch_kernels(device, str(error))
        raise ValueError(
            f"--attention-backend {attention_backend} cannot work: {error}. "
            f"Use --attention-backend auto."
        ) from None


def _check_torch_supports(card: Card) -> None:
    """Otherwise the first operation would fail with "no kernel image is available"."""
    names = torch.cuda.get_arch_list()
    found = (re.fullmatch(r"(sm|compute)_(\d+)[a-z]?", name) for name in names)
    builds = [(match[1], divmod(int(match[2]), 10)) for match in found if match]
    # Machine code runs on later cards of its own family, and PTX on any later card.
    if not builds or any(
        built <= card.capability and (kind == "compute" or built[0] == card.capability[0])
        for kind, built in builds
    ):
        return
    too_old = card.capability < min(built for _, built in builds)
    remedy = "a build for an older CUDA, such as 12.6" if too_old else "a build for a newer CUDA"
    raise ValueError(
        f"torch {torch.__version__} has no kernels for the {card.name or 'GPU'}, which is "
        f"sm_{card.capability[0]}{card.capability[1]}: it was built for {', '.join(names)}. "
        f"Install {remedy}, or use --device cpu."
    )


def _torch_kernels(device: torch.device, reason: str) -> Kernels:
    if device.type != "cuda" or Card.of(device).capability >= (8, 0):
        return TorchKernels(device, reason)
    try:
        _start_triton(device)
    except _UnusableError as error:
        return TorchKernels(device, f"{reason}, and {error}")
    from mmcore_kernels.cuda.turing import TuringKernels

    kernels = TuringKernels(device, reason)
    if (outcome := probes.outcome(device, kernels.works)) == probes.ON:
        return kernels
    return TorchKernels(device, f"{reason}; Triton was tried for quantised weights, but {outcome}")


def _triton_kernels(device: torch.device, wanted: str, dtype: torch.dtype | None) -> Kernels:
    if device.type == "cpu":
        if wanted == "flash" or os.environ.get("TRITON_INTERPRET") != "1":
            raise _UnusableError("it needs an NVIDIA GPU, and the device is the CPU")
        if dtype == torch.bfloat16:
            raise _UnusableError("Triton's interpreter needs --dtype float32 or float16")
    elif Card.of(device).capability < (8, 0):
        raise _UnusableError("Triton's attention and flash-attn need an Ampere card or newer")
    _start_triton(device)
    from mmcore_kernels.cuda.kernels import CudaKernels

    try:
        varlen = None if wanted == "triton" else _load_flash(device, dtype)
    except _UnusableError:
        if wanted == "flash":
            raise
        varlen = None
    return CudaKernels(device, varlen, dtype=dtype)


def _start_triton(device: torch.device) -> None:
    try:
        import triton

        if device.type == "cuda":
            triton.runtime.driver.active.get_current_target()  # builds Triton's C extension
    except Exception as error:
        raise _UnusableError(
            f"Triton does not start ({error}); it needs `pip install triton`, a C compiler and "
            f"Python's headers"
        ) from None


def _load_flash(device: torch.device, dtype: torch.dtype | None) -> Varlen:
    if dtype == torch.float32:
        raise _UnusableError("flash-attn needs --dtype float16 or bfloat16")
    try:
        from flash_attn import flash_attn_varlen_func

        # A build may be for another torch, or hold no code for this card.
        x = torch.zeros(2, 1, 64, dtype=torch.float16, device=device)
        bounds = torch.tensor([0, 2], dtype=torch.int32, device=device)
        flash_attn_varlen_func(x, x, x, bounds, bounds, 2, 2)
    except Exception as error:
        raise _UnusableError(
            f"flash-attn does not run ({error}); install mmcore's `flash` extra, and then run "
            f"`pip install --no-build-isolation 'flash-attn>=2.7'`"
        ) from None
    varlen: Varlen = flash_attn_varlen_func
    return varlen


def _cpu_kernels(device: torch.device) -> Kernels:
    """MMCORE_CPU_ISA may name an instruction set, or `reference`."""
    wanted = os.environ.get("MMCORE_CPU_ISA") or None
    if wanted == "reference":
        return ReferenceKernels(device, "as MMCORE_CPU_ISA asks")
    try:
        return CpuKernels(load_library(wanted))
    except NotBuiltError as error:
        return ReferenceKernels(device, str(error))
