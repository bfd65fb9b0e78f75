"""The CPU's graph capture: kernel calls are recorded once, then replayed in one native call."""

from __future__ import annotations

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mmcore_kernels.capture_safety import CaptureSafety, tensors_in
from mmcore_kernels.cpu.calls import CALL_BYTES
from mmcore_kernels.cpu.library import Library

_FEW_VALUES = 1 << 14  # that torch works on in a replay, such as the rotary angles


@dataclass(frozen=True)
class _TorchCall:
    """A torch operation between kernel calls. A replay writes to the recorded results' memory."""

    operation: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Tensor]  # empty if it works in place

    def __call__(self) -> None:
        fresh = self.operation(*self.args, **self.kwargs)
        if isinstance(fresh, Tensor):
            fresh = [fresh]
        for index, result in enumerate(self.results):
            result.copy_(fresh[index])


class Recording(CaptureSafety):
    """Collects kernel calls and, as a dispatch mode, the torch operations that split them."""

    output: Tensor

    def __init__(self, library: Library, rows: int) -> None:
        super().__init__(torch.device("cpu"))
        self._library = library
        self._rows = rows
        self._parts: list[bytes | Callable[[], object]] = []
        self._kept: list[object] = []

    @property
    def skips_padding(self) -> bool:
        """Whether padding costs a replay next to nothing, so that it can serve smaller sizes."""
        rows, values = struct.pack("=q", self._rows), 0
        for part in self._parts:
            if isinstance(part, _TorchCall):
                values += sum(x.numel() for x in tensors_in((part.args, part.kwargs, part.results)))
            elif not isinstance(part, bytes) or any(
                not part.startswith(rows, at + 8) for at in range(0, len(part), CALL_BYTES)
            ):  # a kernel skips padding only if its rows, which follow its kind, are the graph's
                return False
        return values <= _FEW_VALUES

    def add(self, call: bytes, keep: list[object]) -> None:
        """`keep` owns memory that the call points to."""
        self._kept += keep
        if self._parts and isinstance(self._parts[-1], bytes):
            self._parts[-1] += call
        else:
            self._parts.append(call)

    def add_python(self, function: Callable[[], object]) -> None:
        """Call `function` at this point of every replay, between native calls; but not now."""
        self._parts.append(function)

    def after_operation(self, func: Any, args: tuple[Any, ...], kwargs: Any, result: Any) -> None:
        inputs, outputs = {_memory(x) for x in tensors_in((args, kwargs))}, tensors_in(result)
        if func._schema.is_mutable:
            self._parts.append(_TorchCall(func, args, kwargs, []))
        elif func is torch.ops.aten.lift_fresh.default:  # torch.tensor(...), perhaps changed later
            self._parts.append(_TorchCall(torch.clone, (result.clone(),), {}, outputs))
        elif any(_memory(x) not in inputs for x in outputs):  # a view needs no replay
            self._parts.append(_TorchCall(func, args, kwargs, outputs))

    def replay(self, rows: int) -> Tensor:
        for part in self._parts:
            if isinstance(part, bytes):
                self._library.run(part, self._rows, rows)
            else:
                part()
        return self.output


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
