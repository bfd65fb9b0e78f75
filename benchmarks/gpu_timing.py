"""Times work on a GPU. On a CPU it uses the host's clock, so that a dry run takes the same way."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Mapping
from functools import partial

import torch

from timing import Figures, in_turns, seconds

_CALLS, _ROUNDS = 8, 5
_HEAD_START_CYCLES = 20_000_000  # about 10 ms


def device_for(parser: argparse.ArgumentParser, dry_run: bool) -> tuple[torch.device, torch.dtype]:
    """With the 16-bit type that a model would have there."""
    if dry_run:
        return torch.device("cpu"), torch.float32
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU; --dry-run rehearses on the CPU")
    has_bfloat16 = torch.cuda.get_device_capability()[0] >= 8
    return torch.device("cuda", 0), torch.bfloat16 if has_bfloat16 else torch.float16


def device_seconds(work: Callable[[], object], device: torch.device) -> float:
    """The device first idles while the calls are queued, so the host's time is left out."""
    if device.type != "cuda":
        return seconds(work)
    began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(_HEAD_START_CYCLES)
    began.record()
    for _ in range(_CALLS):
        work()
    ended.record()
    ended.synchronize()
    return float(began.elapsed_time(ended)) / 1000 / _CALLS


def rival_seconds(rivals: Mapping[str, Callable[[], object]], device: torch.device) -> Figures:
    measures = {name: partial(device_seconds, work, device) for name, work in rivals.items()}
    return in_turns(measures, _ROUNDS if device.type == "cuda" else 1)


def bandwidth(device: torch.device) -> float:
    """Bytes a second, by the faster of a sum and a copy, which both reads and writes."""
    source, target = torch.rand(2, 1 << (28 if device.type == "cuda" else 16), device=device)
    times = rival_seconds({"sum": source.sum, "copy": partial(target.copy_, source)}, device)
    return int(source.nbytes) / min(min(times["sum"]), min(times["copy"]) / 2)
