"""Times Triton's attention against the flash and cuDNN kernels that torch ships.

A prefill's time includes gathering its keys from the pages, which torch's kernels need.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from statistics import median

import torch
from torch import Tensor

from gpu_timing import device_for, rival_seconds
from mmcore_kernels import Visibility
from mmcore_kernels.cuda import attention, probes
from mmcore_kernels.cuda.attention_paths import cudnn_works
from mmcore_kernels.cuda.card import Card
from mmcore_kernels.cuda.kernels import CudaKernels
from mmcore_kernels.cuda.torch_attention import TorchAttention
from mmcore_kernels.packing import plan_packing

Rivals = dict[str, Callable[[], Tensor | None]]

# Each piece's patches, the heads, and their size.
_TOWERS = {
    "Pixtral, one photo": ([3072], 16, 64),
    "Pixtral, 8 sizes": (list(range(300, 1100, 100)), 16, 64),
    "SmolVLM, 8 tiles": ([1024] * 8, 12, 64),
    "Qwen3-VL, one photo": ([7500], 16, 72),
    "Qwen2-VL, one photo": ([5000], 16, 80),
}
# Each prompt's new tokens and all its tokens, the query heads, the KV heads, and their size.
_PREFILLS = {
    "prefill of 4096": ([(4096, 4096)], 32, 8, 128),
    "8 prefills of 512": ([(512, 512)] * 8, 32, 8, 128),
    "2048 after 4096 cached": ([(2048, 6144)], 32, 8, 128),
    "4096 with heads of 256": ([(4096, 4096)], 16, 8, 256),
}
_COLUMNS = ("Triton", "with TMA", "flash", "cuDNN")


class _Bench:
    def __init__(self, device: torch.device, dtype: torch.dtype, stack: ExitStack) -> None:
        self.kernels, card = CudaKernels(device, dtype=dtype), Card.of(device)
        self._noise = partial(torch.randn, device=device, dtype=dtype)
        self._ints = partial(torch.tensor, device=device, dtype=torch.int32)
        works = {name: state == probes.ON for name, state in self.kernels.attention_paths.items()}
        self._cards = {"Triton": card}
        if works["tma"]:
            self._cards["with TMA"] = replace(card, tma=True)
        self._torch = {"flash": TorchAttention(flash=True, cudnn=False)} if works["flash"] else {}
        # Also on a card where it is not expected to win, since that is what this shows.
        cudnn = partial(cudnn_works, card, device, dtype)
        if device.type == "cuda" and probes.outcome(device, cudnn) == probes.ON:
            self._torch["cuDNN"] = TorchAttention(flash=False, cudnn=True)
            stack.enter_context(self._torch["cuDNN"].planning())

    def tower(self, lengths: list[int], heads: int, size: int) -> tuple[Rivals, float]:
        """With the number of operations."""
        queries, keys, values = self._noise(sum(lengths), 3 * heads, size).chunk(3, dim=1)
        inputs = queries, keys, values, plan_packing(self.kernels, lengths).seen, size**-0.5
        rivals: Rivals = {
            name: partial(attention.packed_attention, card, *inputs)
            for name, card in self._cards.items()
        }
        rivals |= {
            name: partial(own.two_way, *inputs, flash=True) for name, own in self._torch.items()
        }
        return rivals, 4 * heads * size * sum(length**2 for length in lengths)

    def prefill(
        self, runs: list[tuple[int, int]], heads: int, kv_heads: int, size: int
    ) -> tuple[Rivals, float]:
        (rows, stop), page = runs[0], self.kernels.page_size
        pages = -(-stop // page)
        table = self._ints(range(len(runs) * pages)).view(len(runs), pages)
        ranges = [(run, 0, at + 1) for run in range(len(runs)) for at in range(stop - rows, stop)]
        sequences, starts, stops = self._ints(ranges).T.contiguous()
        seen = Visibility(table, sequences, starts, stops, rows, len(runs), True, host_runs=runs)
        cache = self._noise(table.numel(), page, 2, kv_heads, size)
        inputs = self._noise(len(ranges), heads, size), cache, seen, size**-0.5, 0
        rivals: Rivals = {
            name: partial(attention.paged_attention, card, *inputs)
            for name, card in self._cards.items()
        }
        rivals |= {
            name: partial(own.prefill, *inputs, flash=True) for name, own in self._torch.items()
        }
        return rivals, 4 * heads * size * sum(keys for _, _, keys in ranges)

    def cases(self, dry_run: bool) -> Iterator[tuple[str, Rivals, float]]:
        for name, tower in ({"a toy tower": ([20, 9], 1, 16)} if dry_run else _TOWERS).items():
            yield name, *self.tower(*tower)
        for name, step in ({"a toy": ([(9, 20)], 2, 1, 16)} if dry_run else _PREFILLS).items():
            yield name, *self.prefill(*step)


def _row(rivals: Rivals, operations: float, device: torch.device) -> tuple[str, list[str]]:
    """Also names those that disagree with Triton's plain kernel."""
    results = {name: out.float() for name, run in rivals.items() if (out := run()) is not None}
    expected = results["Triton"]
    # Each rounds its weights and its result to 8 bits or more.
    limit = 2**-6 * expected.norm()
    wrong = [name for name, out in results.items() if not (out - expected).norm() <= limit]
    figures = rival_seconds({name: rivals[name] for name in results}, device)
    times = {name: median(own) for name, own in figures.items()}
    cells = [f"{times[name] * 1e6:.0f}" if name in times else "-" for name in _COLUMNS]
    best = min((name for name in times if name not in wrong), key=times.__getitem__, default=None)
    verdict = f"{', '.join(wrong)} WRONG; " if wrong else ""
    if best:
        verdict += f"{best}, at {operations / times[best] / 1e12:.0f} TFLOP/s"
    return "".join(f"{cell:>10}" for cell in cells) + f"  {verdict}", wrong


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dry-run", action="store_true", help="with TRITON_INTERPRET=1, on a CPU")
    dry_run, faults = parser.parse_args().dry_run, []
    device, dtype = device_for(parser, dry_run)
    with ExitStack() as stack:
        bench = _Bench(device, dtype, stack)
        print(f"Serving uses {bench.kernels.description}")
        print(f"{'microseconds':<24}" + "".join(f"{name:>10}" for name in _COLUMNS) + "  fastest")
        for name, rivals, operations in bench.cases(dry_run):
            row, wrong = _row(rivals, operations, device)
            print(f"{name:<24}{row}", flush=True)
            faults += [f"{one} for {name}" for one in wrong]
    if faults:
        raise SystemExit(f"These disagree with Triton's kernel: {'; '.join(faults)}.")


if __name__ == "__main__":
    main()
