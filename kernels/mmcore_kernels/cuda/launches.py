"""Triton's launch settings for each generation of card, and the tuned ones that replace them.

A case is named "kernel/size". For attention the size is the widest padded head that it serves, and
for the delta rule the widest key. Every setting here fits its generation's shared memory, and those
for 16-bit models spill no registers. tests/kernels/test_cuda_compile.py checks both.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from mmcore_kernels.cuda.card import Card

# For `maxnreg`. Without it, ptxas may spill a few values to fit in one more program.
ALL_REGISTERS = 255


@dataclass(frozen=True)
class Launch:
    rows: int  # a program's queries, or rows of activations
    columns: int  # the keys at each step, or its outputs
    warps: int
    stages: int  # of loads in flight
    depth: int = 0  # a product's inputs at each step; in a prefill, a program's share of the values
    tma: bool = False  # attention loads whole blocks of keys with the tensor memory accelerator
    flash: bool = False  # attention goes to torch's flash kernel where that can serve

    def __str__(self) -> str:
        if self.flash:
            return "torch's flash kernel"
        tile = "x".join(str(side) for side in (self.rows, self.columns, self.depth) if side)
        return f"{tile}, {self.warps} warps, {self.stages} stages{', TMA' * self.tma}"

    @property
    def options(self) -> dict[str, int]:
        # Triton's default for fusion differs between versions.
        return {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True}


def _tiles(size: int, launch: Launch, tma: bool = False) -> dict[str, Launch]:
    """Cross-attention is a prefill. The last two cases choose between torch's flash and Triton."""
    triton = replace(launch, tma=tma)
    own = {f"prefill/{size}": triton, f"vision/{size}": triton}
    return own | {f"flash_{case}": replace(triton, flash=size <= 256) for case in own}


# 163 KB of shared memory for a program. Queries, keys and sums all pass through registers.
_AMPERE = {
    **_tiles(64, Launch(128, 64, 8, 3)),
    **_tiles(96, Launch(128, 32, 8, 4)),
    **_tiles(128, Launch(128, 32, 8, 4)),
    **_tiles(256, Launch(128, 16, 8, 3, depth=128)),
    **_tiles(512, Launch(16, 16, 8, 3)),
    "prefill/120": Launch(128, 16, 8, 4),  # masking the padding takes registers too
    # Small, so that several programs share a processor and hide each other's loads.
    "decode/64": Launch(16, 64, 4, 2),
    "decode/96": Launch(16, 64, 4, 2),
    "decode/128": Launch(16, 64, 4, 2),
    "decode/256": Launch(16, 32, 4, 2),
    "decode/512": Launch(16, 32, 8, 2),
    # Few rows are bound by memory, and want many small programs.
    "experts/short": Launch(16, 64, 4, 3, depth=128),
    "experts/tall": Launch(64, 128, 8, 3, depth=64),
    "quantised/short": Launch(16, 64, 4, 4, depth=128),
    "quantised/tall": Launch(64, 128, 8, 3, depth=64),
    "quantised/wide": Launch(128, 128, 8, 3, depth=64),
    "delta_step/128": Launch(1, 32, 4, 1),
    "delta_step/256": Launch(1, 32, 8, 1),
    "delta_solve": Launch(32, 32, 4, 1, depth=32),  # the scan's rows decide the chunk
    "delta_scan/128": Launch(32, 32, 8, 2),
    "delta_scan/256": Launch(32, 16, 8, 1),
    # IEEE products run on the ordinary cores, where each thread holds whole rows of both sides.
    "float32/attention": Launch(16, 16, 8, 1),
    "float32/experts": Launch(16, 32, 4, 3, depth=32),
    "float32/quantised": Launch(16, 32, 4, 4, depth=32),
    "float32/delta_scan": Launch(16, 16, 8, 1),
}
# 99 KB.
_ADA = _AMPERE | {
    **_tiles(128, Launch(128, 32, 8, 3)),
}
# 227 KB. Tensor cores read queries and keys from shared memory, which frees registers.
_HOPPER = _AMPERE | {
    **_tiles(64, Launch(128, 64, 8, 3), tma=True),
    **_tiles(96, Launch(128, 64, 8, 3), tma=True),
    **_tiles(128, Launch(128, 64, 8, 3), tma=True),
    **_tiles(256, Launch(128, 32, 8, 3), tma=True),
    **_tiles(512, Launch(128, 32, 8, 2, depth=128)),
    "prefill/120": Launch(128, 64, 8, 3, tma=True),
    "delta_scan/256": Launch(16, 32, 8, 1),
}
# 227 KB, and the sums lie in tensor memory.
_BLACKWELL = _HOPPER | {
    **_tiles(512, Launch(128, 16, 8, 3, depth=128), tma=True),
    "vision/512": _AMPERE["vision/512"],
    # With more stages, Triton is reported to race on a state that one product feeds to another.
    "delta_scan/128": Launch(32, 16, 8, 1),
}
# Much like Ada. It has TMA too, but Triton 3.6 makes each such load a function call.
_SMALL_BLACKWELL = _ADA | {
    "prefill/128": _AMPERE["prefill/120"],
    "quantised/tall": Launch(64, 64, 8, 3, depth=64),
    "quantised/wide": Launch(128, 64, 8, 3, depth=64),
}
BUILT_IN = {80: _AMPERE, 89: _ADA, 90: _HOPPER, 100: _BLACKWELL, 120: _SMALL_BLACKWELL}

tuned: dict[str, dict[str, Launch]] = {}  # by card name, from its file
on_trial: dict[str, Launch] = {}  # while a tuning pass times them


def launch_for(card: Card, case: str) -> Launch:
    launch = on_trial.get(case) or tuned.get(card.name, {}).get(case)
    return launch or BUILT_IN[card.generation][case]


def candidates(card: Card, case: str) -> list[Launch]:
    """The built-in setting, and then its neighbours. Some may spill, or not fit at all."""
    own, kernel = BUILT_IN[card.generation][case], case.partition("/")[0]
    if kernel.startswith("flash_"):
        return [own, replace(own, flash=not own.flash)]
    rows, columns, warps, stages = own.rows, own.columns, own.warps, own.stages
    may_stage = rows > 1 and (kernel, card.generation) != ("delta_scan", 100)
    others = [replace(own, stages=stages - 1 if stages > 2 else stages + 1)] if may_stage else []
    if kernel in ("prefill", "vision"):
        if rows > 16:
            others += [replace(own, rows=rows // 2, warps=max(warps // 2, 4))]
        # Without TMA a block may span pages.
        others += [replace(own, columns=2 * columns, stages=2, tma=own.tma and kernel == "vision")]
        others += [replace(own, tma=False)]
    elif kernel == "decode":
        others += [replace(own, columns=columns // 2), replace(own, columns=2 * columns)]
    elif kernel in ("experts", "quantised"):
        others += [replace(own, columns=2 * columns), replace(own, depth=2 * own.depth)]
        others += [replace(own, warps=4 if warps == 8 else 8)]
    elif kernel in ("delta_scan", "delta_step"):
        others += [replace(own, columns=16), replace(own, columns=2 * columns)]
    return list(dict.fromkeys([own, *others]))
