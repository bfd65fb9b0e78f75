"""Finds the build of the native library that suits this processor."""

from __future__ import annotations

import ctypes
from importlib.util import find_spec

import torch  # first, so that the library binds to torch's OpenMP runtime

from mmcore_kernels.cpu.calls import CALL_BYTES, VERSION

INSTRUCTION_SETS = ("portable", "avx2", "avx512", "avx512_bf16", "amx")  # each implies those before


class NotBuiltError(Exception):
    """The native library is missing or cannot be loaded."""


class Library:
    def __init__(self, instruction_set: str, path: str) -> None:
        self.instruction_set = instruction_set
        self.handle = ctypes.CDLL(path)
        # A library left from other sources would skip or misread calls, and answer wrongly.
        if not hasattr(self.handle, "mmcore_version") or self.handle.mmcore_version() != VERSION:
            raise NotBuiltError(
                "the native kernels were built from other sources: reinstall mmcore to rebuild them"
            )
        self.reads_e4m3_pairs = bool(self.handle.mmcore_reads_e4m3_pairs())
        self.prefers_int16 = bool(self.handle.mmcore_prefers_int16())
        self._run = self.handle.mmcore_run
        self._run.argtypes = [ctypes.c_char_p, *[ctypes.c_int64] * 4]

    def run(self, calls: bytes, padded_rows: int = 0, live_rows: int = 0) -> None:
        count = len(calls) // CALL_BYTES
        if self._run(calls, count, padded_rows, live_rows, torch.get_num_threads()):
            raise MemoryError("The CPU kernels could not allocate their scratch memory.")


def _path(instruction_set: str) -> str | None:
    spec = find_spec(f"mmcore_kernels.cpu._{instruction_set}")
    return spec.origin if spec else None


def usable_instruction_sets() -> list[str]:
    """Those that were built and that this processor runs, slowest first."""
    path = _path("portable")
    if path is None:
        raise NotBuiltError(
            "the native kernels were not built: install a C++ compiler with OpenMP, such as g++, "
            "and reinstall mmcore for several times the speed"
        )
    try:
        level = Library("portable", path).handle.mmcore_level()
    except OSError as error:
        raise NotBuiltError(f"the native kernels do not load: {error}") from error
    return [name for name in INSTRUCTION_SETS[: level + 1] if _path(name)]


def load_library(instruction_set: str | None = None) -> Library:
    usable = usable_instruction_sets()
    name = instruction_set or usable[-1]
    path = _path(name) if name in usable else None
    if path is None:
        raise ValueError(
            f"MMCORE_CPU_ISA is {name!r}, which cannot run here. "
            f"Unset it, or choose from: {', '.join(usable)}, reference."
        )
    return Library(name, path)
