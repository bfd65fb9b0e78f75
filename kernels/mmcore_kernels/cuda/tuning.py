"""What a tuning pass needs: the cases, a way to try each candidate, and a way to keep the best."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from mmcore_kernels.cuda import launches, tuned
from mmcore_kernels.cuda.card import Card
from mmcore_kernels.cuda.kernels import CudaKernels
from mmcore_kernels.cuda.launches import Launch
from mmcore_kernels.cuda.torch_attention import TorchAttention
from mmcore_kernels.interface import Routing, Visibility
from mmcore_kernels.packing import plan_packing
from mmcore_kernels.state import StateArray
from mmcore_kernels.stored import StoredMatrix

Run = Callable[[], Tensor]
_ORDER = (  # by how many models gain, and how much
    *("decode/128", "prefill/128", "vision/64", "vision/96", "quantised/short", "experts/short"),
    *("flash_vision/64", "flash_vision/96", "flash_prefill/128"),  # against the tuned Triton
    *("experts/tall", "quantised/tall", "quantised/wide", "decode/256", "prefill/256"),
    *("delta_step/128", "delta_scan/128", "decode/64", "prefill/64", "vision/128", "decode/96"),
    *("prefill/96", "decode/512", "prefill/512", "flash_prefill/256", "flash_vision/128"),
)


@dataclass(frozen=True)
class Case:
    name: str
    candidates: list[Launch]  # the first is the built-in one

    def prepare(self, device: torch.device) -> Run:
        """A launch on inputs of a typical size, or on tiny ones in the interpreter."""
        kernel, _, size = self.name.partition("/")
        return _PREPARE[kernel](_Bench(device), size)


def cases(device: torch.device) -> list[Case]:
    card = Card.of(device)
    return [Case(name, launches.candidates(card, name)) for name in _ORDER]


@contextmanager
def trying(case: Case, launch: Launch) -> Iterator[None]:
    launches.on_trial[case.name] = launch
    try:
        yield
    finally:
        del launches.on_trial[case.name]


def save(device: torch.device, winners: Mapping[str, Launch]) -> Path:
    """Keeps the `winners`, which are by case name, and puts them into use."""
    card = Card.of(device)
    path = tuned.save(card, winners)
    tuned.load(card)
    return path


@cache
def _kernels(device: torch.device, dtype: torch.dtype) -> CudaKernels:
    kernels = CudaKernels(device, card=replace(Card.of(device), interpreted=False), dtype=dtype)
    # cuDNN would take over a shape that is repeated.
    kernels._torch = TorchAttention(flash=kernels.attention_paths["flash"] == "on", cudnn=False)
    return kernels


class _Bench:
    def __init__(self, device: torch.device) -> None:
        self.device, self._real = device, device.type == "cuda"
        self.dtype = torch.bfloat16 if self._real else torch.float16
        self.kernels = _kernels(device, self.dtype)
        self._draw = torch.Generator(device).manual_seed(0)

    def size(self, real: int, tiny: int) -> int:
        return real if self._real else tiny

    def noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._draw, device=self.device, dtype=self.dtype)

    def numbers(self, count: int) -> Tensor:
        return torch.arange(count, dtype=torch.int32, device=self.device)

    def weight(self, outputs: int, inputs: int) -> StoredMatrix:
        return StoredMatrix.of_tensor(self.noise(outputs, inputs) * inputs**-0.5, self.dtype)


def _paged(bench: _Bench, size: str, *, decode: bool = False, flash: bool = False) -> Run:
    kernels, head_dim, context = bench.kernels, int(size), bench.size(2048, 80)
    runs, rows = (bench.size(64, 1), 1) if decode else (bench.size(2, 1), bench.size(1536, 8))
    kv_heads, pages = bench.size(max(1024 // head_dim, 4), 1), -(-context // kernels.page_size)
    cache = bench.noise(runs * pages, kernels.page_size, 2, kv_heads, head_dim)
    numbers, table = bench.numbers(runs * rows), bench.numbers(runs * pages).view(runs, pages)
    ranges = numbers // rows, numbers * 0, numbers % rows + (context - rows + 1)
    seen = Visibility(table, *ranges, rows, runs, flash, host_runs=[(rows, context)] * runs)
    queries = bench.noise(runs * rows, 4 * kv_heads, head_dim)
    return partial(kernels.attention, queries, cache, seen, head_dim**-0.5)


def _vision(bench: _Bench, size: str, *, flash: bool = False) -> Run:
    head_dim = {"96": 72, "128": 104}.get(size, int(size))  # the published towers'
    lengths = [bench.size(4096, 70), bench.size(729, 5)]
    queries, keys, values = bench.noise(sum(lengths), 3 * bench.size(16, 1), head_dim).chunk(3, 1)
    packing = replace(plan_packing(bench.kernels, lengths), unmasked=flash)
    return partial(bench.kernels.packed_attention, queries, keys, values, packing, head_dim**-0.5)


def _quantised(bench: _Bench, tile: str) -> Run:
    """One of each width of code, together too large for the L2 cache."""
    outputs, inputs, kernels = bench.size(28672, 16), bench.size(4096, 64), bench.kernels
    weight = bench.weight(outputs, inputs)
    matrices = kernels.pack(weight, scheme="int4"), kernels.pack(weight, scheme="int8_fine")
    x = bench.noise({"short": 8, "tall": 64, "wide": 256}[tile], inputs)
    return lambda: kernels.linear(x, matrices[0]) + kernels.linear(x, matrices[1])


def _experts(bench: _Bench, tile: str) -> Run:
    count, top_k, kernels = bench.size(64, 2), bench.size(8, 1), bench.kernels
    width, hidden = bench.size(2048, 32), bench.size(768, 16)
    rows = bench.size(16, 2) if tile == "short" else bench.size(2048, 40)
    gate_up = kernels.pack_experts([bench.weight(2 * hidden, width)] * count, gated=True)
    down = kernels.pack_experts([bench.weight(width, hidden)] * count)
    shares, ids = bench.noise(rows, count).float().softmax(1).topk(top_k)
    routing = Routing(ids.int(), shares)
    return partial(kernels.experts, bench.noise(rows, width), routing, gate_up, down, "silu")


def _delta(bench: _Bench, size: str, *, decode: bool) -> Run:
    runs, length = (bench.size(64, 1), 1) if decode else (1, bench.size(2048, 5))
    heads, depth, rows = bench.size(32, 1), int(size), runs * length
    part, blocks = depth * bench.size(128, 16), bench.numbers(2 * runs)[:, None]
    places = torch.stack([bench.numbers(heads) * 0, bench.numbers(heads) * part], dim=1)
    memory, bounds = bench.noise(2 * runs + 1, heads * part).float(), bench.numbers(runs + 1)
    state = StateArray(memory, blocks[:runs], blocks[runs:], places, part, bounds * length, length)
    queries, keys = bench.noise(2, rows, heads, depth)
    strengths, steps = bench.noise(2, rows, heads).float()
    rates, values = bench.noise(heads).float().abs(), bench.noise(rows, heads, part // depth)
    inputs = queries, keys, values, strengths, steps, rates, rates, state
    return partial(bench.kernels.delta_rule, *inputs)


_PREPARE: dict[str, Callable[[_Bench, str], Run]] = {
    "decode": partial(_paged, decode=True),
    "prefill": _paged,
    "flash_prefill": partial(_paged, flash=True),
    "flash_vision": partial(_vision, flash=True),
    "vision": _vision,
    "quantised": _quantised,
    "experts": _experts,
    "delta_step": partial(_delta, decode=True),
    "delta_scan": partial(_delta, decode=False),
}
