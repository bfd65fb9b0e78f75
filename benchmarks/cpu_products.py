"""The CPU's faster forms of a layer's products and a tower's attention, against plain bfloat16.

Run it in an environment that has zentorch to race that too.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

from mmcore_kernels.cpu.kernels import CpuKernels
from mmcore_kernels.cpu.library import load_library
from mmcore_kernels.packing import plan_packing
from timing import in_turns, ratio, seconds

# SmolVLM-256M's matrices, as (outputs, inputs).
TOWER = (2304, 768), (768, 768), (3072, 768), (768, 3072)
DECODER = (960, 576), (576, 576), (3072, 576), (576, 1536)
PATCHES, HEADS, HEAD_DIM = 1024, 12, 64

Product = Callable[[Tensor], object]


def packers(kernels: CpuKernels) -> dict[str, Callable[[Tensor], Product]]:
    def plain(weight: Tensor) -> Product:
        return partial(kernels.linear, matrix=kernels.pack(weight))

    def default(weight: Tensor) -> Product:
        return partial(kernels.linear, matrix=kernels._for_products(kernels.pack(weight)))

    def zentorch(weight: Tensor) -> Product:
        import_module("zentorch")
        ops = torch.ops.zentorch
        packed = ops.zentorch_weight_prepack_for_linear(weight.clone())
        return lambda x: ops.zentorch_linear_unary(x, packed, None, is_weight_prepacked=True)

    peers = {"zentorch": zentorch} if find_spec("zentorch") else {}
    return {"bfloat16": plain, "default": default, **peers}


def race(name: str, rivals: Mapping[str, Callable[[], object]], rounds: int) -> None:
    """Prints each rival's speed over the first one's."""
    found = in_turns({key: partial(seconds, work) for key, work in rivals.items()}, rounds)
    (_, base), *others = found.items()
    cells = []
    for key, own in others:
        each = [a / b for a, b in zip(base, own, strict=True)]
        cells.append(f"{key} {ratio(base, own):.2f}x ({min(each):.2f}-{max(each):.2f})")
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def multiply(products: Sequence[Product], inputs: Sequence[Tensor]) -> None:
    for product, x in zip(products, inputs, strict=False):
        product(x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9, help="default: %(default)s")
    rounds, kernels = parser.parse_args().rounds, CpuKernels(load_library())
    for part, shapes, layers, counts in (
        ("tower", TOWER, 2, [PATCHES]),
        ("decoder", DECODER, 16, [512, 60, 16, 9, 4, 1]),  # more weights than the caches hold
    ):
        weights = [(torch.randn(shape) / 30).bfloat16() for shape in shapes] * layers
        packed = {name: [*map(pack, weights)] for name, pack in packers(kernels).items()}
        for rows in counts:
            inputs = [torch.randn(rows, width).bfloat16() for _, width in shapes]
            inputs *= layers if rows < 100 else 2
            rivals = {name: partial(multiply, own, inputs) for name, own in packed.items()}
            race(f"{part}, {rows} rows", rivals, rounds)
    fused = kernels._empty((PATCHES, 3, HEADS, HEAD_DIM), torch.bfloat16)  # in huge pages
    queries, keys, values = fused.normal_().unbind(1)
    attend = partial(kernels.packed_attention, queries, keys, values, scale=HEAD_DIM**-0.5)
    packing = plan_packing(kernels, [PATCHES])
    forms = {"bfloat16": packing, "int8": replace(packing, in_8_bits=True)}
    race("tower's attention", {name: partial(attend, own) for name, own in forms.items()}, rounds)


if __name__ == "__main__":
    with torch.inference_mode():
        main()
