"""Start-up probes try what a card and its libraries can do, on a known answer."""

from __future__ import annotations

from torch import Tensor


def agrees(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """`tolerance` is a share of the largest expected value. Only this reads a probe's result."""
    if found.shape != expected.shape:
        return False
    error = (found.cpu().float() - expected).abs().max()
    return bool(error <= tolerance * expected.abs().max())
