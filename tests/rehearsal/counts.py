"""Reads what the stand-in has seen in this process."""

import ctypes
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

_library = ctypes.CDLL(None)
_library.stand_in_counts.restype = ctypes.POINTER(ctypes.c_longlong)
_library.stand_in_violations.restype = ctypes.c_char_p
_library.stand_in_take_peak_bytes.restype = ctypes.c_size_t
_counters = _library.stand_in_counts()
_OnWait = ctypes.CFUNCTYPE(None, ctypes.c_char_p)


class Counts(NamedTuple):
    """In the order of `Counter` in cuda/stand_in.h. The first six leave out what is captured."""

    torch: int
    triton: int
    library: int  # cuBLAS and cuDNN
    nccl: int
    replays: int
    copies: int
    captured: int
    graphs: int
    uploaded_bytes: int
    downloaded_bytes: int
    waits: int
    allocations: int
    kernel_loads: int
    device_nanoseconds: int

    @staticmethod
    def now() -> "Counts":
        return Counts(*_counters[: len(Counts._fields)])

    def __sub__(self, earlier: "Counts") -> "Counts":
        return Counts(*(own - other for own, other in zip(self, earlier, strict=True)))

    @property
    def launches(self) -> int:
        """All that the host queued, with a graph's replay as one."""
        return self.torch + self.triton + self.library + self.nccl + self.replays + self.copies


def take_violations() -> list[str]:
    """The limits and capture rules that were broken since the last call."""
    found: list[str] = _library.stand_in_violations().decode().splitlines()
    _library.stand_in_forget_violations()
    return found


def take_peak_bytes() -> int:
    """The most of the card that was in use since the last call, the driver's part included."""
    return int(_library.stand_in_take_peak_bytes())


@contextmanager
def noting_waits() -> Iterator[list[tuple[str, traceback.StackSummary]]]:
    """Lists this thread's waits for the device, each with the calls that led to it."""
    waits: list[tuple[str, traceback.StackSummary]] = []

    def note(what: bytes) -> None:
        stack = traceback.extract_stack()
        stack.pop()
        waits.append((what.decode(), stack))

    callback = _OnWait(note)
    _library.stand_in_on_wait(callback)
    try:
        yield waits
    finally:
        _library.stand_in_on_wait(None)
