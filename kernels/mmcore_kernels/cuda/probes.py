"""Start-up probes try what a card and its libraries can do, on a known answer."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

ON = "on"


def agrees(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """`tolerance` is a share of the largest expected value. Only this reads a probe's result."""
    if found.shape != expected.shape:
        return False
    error = (found.cpu().float() - expected).abs().max()
    return bool(error <= tolerance * expected.abs().max())


def outcome(device: torch.device, probe: Callable[[], bool]) -> str:
    """`ON`, or why not."""
    try:
        # Triton launches on the current device, wherever its arguments are.
        with torch.cuda.device(device if device.type == "cuda" else -1):
            return ON if probe() else "it gave a wrong answer"
    except Exception as error:  # torch, cuDNN and Triton's compiler share no class of error
        reason = str(error).strip().partition("\n")[0][:160]
        return f"it does not run ({type(error).__name__}: {reason})"
