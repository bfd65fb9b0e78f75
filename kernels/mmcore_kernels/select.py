"""Chooses the back end for a device."""

from __future__ import annotations

import os

import torch

from mmcore_kernels.cpu.kernels import CpuKernels
from mmcore_kernels.cpu.library import NotBuiltError, load_library
from mmcore_kernels.interface import Kernels
from mmcore_kernels.reference import ReferenceKernels


def select_kernels(device: torch.device, attention_backend: str = "auto") -> Kernels:
    """The fastest back end, unless MMCORE_CPU_ISA names an instruction set or `reference`."""
    if device.type != "cpu":
        return ReferenceKernels(device)
    wanted = os.environ.get("MMCORE_CPU_ISA") or None
    if wanted == "reference":
        return ReferenceKernels(device, "as MMCORE_CPU_ISA asks")
    try:
        return CpuKernels(load_library(wanted))
    except NotBuiltError as error:
        return ReferenceKernels(device, str(error))
