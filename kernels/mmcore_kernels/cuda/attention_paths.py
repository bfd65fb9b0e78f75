"""Finds at start-up which of the faster ways to attend work: torch's flash, cuDNN and TMA.

Each is given small inputs that use all that serving asks of it, and must equal the reference.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from mmcore_kernels.cuda import attention, probes
from mmcore_kernels.cuda.card import Card
from mmcore_kernels.cuda.torch_attention import TorchAttention
from mmcore_kernels.interface import Visibility
from mmcore_kernels.packing import plan_packing
from mmcore_kernels.reference import ReferenceKernels

NAMES = {"cudnn": "cuDNN", "flash": "torch's flash kernel", "tma": "TMA"}
TMA_PAGE_SIZE = 64  # TMA loads a block of keys from one page, and Hopper wants blocks of 64
_CHOICES = {"0": (), "1": ("flash", "cudnn"), "flash": ("flash",), "cudnn": ("cudnn",)}
_OLDEST_CUDNN = 91501  # earlier ones are wrong at some lengths that are no multiple of 128
_HEAD, _SCALE, _TOLERANCE = 72, 0.25, 0.03
_CPU = torch.device("cpu")
_Prefill = Callable[[Tensor, Tensor, Visibility, float, int], Tensor | None]
_TwoWay = Callable[[Tensor, Tensor, Tensor, Visibility, float], Tensor | None]


def find_paths(card: Card, device: torch.device, dtype: torch.dtype | None) -> dict[str, str]:
    """For each path, `probes.ON` or why not. With no `dtype`, both 16-bit types must work."""
    choice = os.environ.get("MMCORE_TORCH_ATTENTION") or "1"
    if choice not in _CHOICES:
        raise ValueError(f"MMCORE_TORCH_ATTENTION is {choice!r}, but must be 0, 1, flash or cudnn.")
    dtypes = [dtype] if dtype else [torch.float16, torch.bfloat16]

    def outcome(path: str, works: Callable[[Card, torch.device, torch.dtype], bool]) -> str:
        if path == "tma" and os.environ.get("MMCORE_TMA") == "0":
            return "MMCORE_TMA turns it off"
        if path != "tma" and path not in _CHOICES[choice]:
            return "MMCORE_TORCH_ATTENTION turns it off"
        if device.type != "cuda" or dtype == torch.float32:
            return "it needs a GPU, and float16 or bfloat16"
        if path != "flash" and card.generation not in (90, 100):
            return "it is faster only on Hopper and on Blackwell for data centres"
        found = probes.outcome(device, lambda: all(works(card, device, one) for one in dtypes))
        if found != probes.ON:
            logging.getLogger("mmcore").info("Attention does without %s: %s.", NAMES[path], found)
        return found

    paths = {"cudnn": cudnn_works, "flash": flash_works, "tma": tma_works}
    return {path: outcome(path, works) for path, works in paths.items()}


def flash_works(card: Card, device: torch.device, dtype: torch.dtype) -> bool:
    kernels, runs = TorchAttention(flash=True, cudnn=False), [(1, 70), (131, 200), (9, 9)]
    prefill = partial(kernels.prefill, flash=True)
    return _two_way_agrees(partial(kernels.two_way, flash=True), device, dtype, [131, 7]) and all(
        _prefill_agrees(prefill, device, dtype, runs, window) for window in (0, 5)
    )


def cudnn_works(card: Card, device: torch.device, dtype: torch.dtype) -> bool:
    if (version := torch.backends.cudnn.version() or 0) < _OLDEST_CUDNN:
        raise RuntimeError(f"cuDNN is version {version}, and {_OLDEST_CUDNN} is needed")
    kernels = TorchAttention(flash=False, cudnn=True)
    with kernels.planning():
        return _two_way_agrees(
            partial(kernels.two_way, flash=False), device, dtype, [131, 131]
        ) and _prefill_agrees(partial(kernels.prefill, flash=False), device, dtype, [(131, 131)], 0)


def tma_works(card: Card, device: torch.device, dtype: torch.dtype) -> bool:
    prefill = partial(attention.paged_attention, replace(card, tma=True))
    return _prefill_agrees(prefill, device, dtype, [(40, 400)], 0)


def _noise(dtype: torch.dtype, *shape: int) -> Tensor:
    draw = torch.Generator().manual_seed(len(shape))
    return torch.randn(*shape, _HEAD, generator=draw, dtype=torch.float32, device=_CPU).to(dtype)


def _agrees(found: Tensor | None, expected: Tensor, first_row: int = 0) -> bool:
    if found is None:
        raise RuntimeError("it refuses the probe's shape")
    return probes.agrees(found[first_row:], expected[first_row:], _TOLERANCE)


def _two_way_agrees(
    attend: _TwoWay, device: torch.device, dtype: torch.dtype, lengths: list[int]
) -> bool:
    reference, heads = ReferenceKernels(_CPU), _noise(dtype, sum(lengths), 6)
    queries, keys, values = heads.float().chunk(3, dim=1)
    packing = plan_packing(reference, lengths)
    expected = reference.packed_attention(queries, keys, values, packing, _SCALE)
    queries, keys, values = heads.to(device).chunk(3, dim=1)
    seen = plan_packing(ReferenceKernels(device), lengths).seen
    return _agrees(attend(queries, keys, values, seen, _SCALE), expected)


def _prefill_agrees(
    attend: _Prefill,
    device: torch.device,
    dtype: torch.dtype,
    runs: list[tuple[int, int]],
    window: int,
) -> bool:
    """`runs` are as `Visibility.host_runs`. If the first has one row, it is not compared."""
    pages = -(-max(stop for _, stop in runs) // TMA_PAGE_SIZE)
    table = torch.arange(len(runs) * pages, dtype=torch.int32).flip(0).view(len(runs), pages)
    ranges = [
        (sequence, 0, position + 1)
        for sequence, (rows, stop) in enumerate(runs)
        for position in range(stop - rows, stop)
    ]
    cache, heads = _noise(dtype, table.numel(), TMA_PAGE_SIZE, 2, 2), _noise(dtype, len(ranges), 6)

    def seen(on: torch.device) -> Visibility:
        sequences, starts, stops = torch.tensor(ranges, dtype=torch.int32).T.contiguous().to(on)
        longest = max(rows for rows, _ in runs)
        return Visibility(
            table.to(on), sequences, starts, stops, longest, len(runs), True, host_runs=runs
        )

    reference = ReferenceKernels(_CPU)
    reference.page_size = TMA_PAGE_SIZE
    expected = reference.attention(heads[:, :4].float(), cache.float(), seen(_CPU), _SCALE, window)
    found = attend(heads.to(device)[:, :4], cache.to(device), seen(device), _SCALE, window)
    return _agrees(found, expected, first_row=int(runs[0][0] == 1))
