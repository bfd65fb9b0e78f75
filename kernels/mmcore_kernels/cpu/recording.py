"""The CPU's graph capture: kernel calls are recorded once, then replayed in one native call."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mmcore_kernels.cpu.library import Library
from mmcore_kernels.interface import CaptureError

_HOST_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclass(frozen=True)
class _TorchCall:
    """A torch operation between kernel calls. Later calls read its first results' memory."""

    operation: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Tensor]  # empty if it works in place

    def replay(self) -> None:
        fresh = self.operation(*self.args, **self.kwargs)
        if isinstance(fresh, Tensor):
            fresh = [fresh]
        for index, result in enumerate(self.results):
            result.copy_(fresh[index])


class Recording(TorchDispatchMode):
    """Collects kernel calls and, as a dispatch mode, the torch operations that split them."""

    output: Tensor

    def __init__(self, library: Library, rows: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._library = library
        self._rows = rows
        self._parts: list[bytes | _TorchCall] = []
        self._kept: list[object] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports torch's compiler, which takes seconds

    def add(self, call: bytes, keep: list[object]) -> None:
        """`keep` owns memory that the call points to."""
        self._kept += keep
        if self._parts and isinstance(self._parts[-1], bytes):
            self._parts[-1] += call
        else:
            self._parts.append(call)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if _reads_on_host(func, args):
            raise CaptureError(f"{_caller()} reads a tensor's values on the host ({func})")
        result = func(*args, **kwargs)
        inputs = {_memory(x) for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)}
        outputs = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
        if func._schema.is_mutable:
            self._parts.append(_TorchCall(func, args, kwargs, []))
        elif func is torch.ops.aten.lift_fresh.default:  # torch.tensor(...), perhaps changed later
            self._parts.append(_TorchCall(torch.clone, (result.clone(),), {}, outputs))
        elif any(_memory(x) not in inputs for x in outputs):  # a view needs no replay
            self._parts.append(_TorchCall(func, args, kwargs, outputs))
        return result

    def replay(self, rows: int) -> Tensor:
        for part in self._parts:
            if isinstance(part, bytes):
                self._library.run(part, self._rows, rows)
            else:
                part.replay()
        return self.output


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _reads_on_host(func: Any, args: tuple[Any, ...]) -> bool:
    if func is torch.ops.aten.index.Tensor:  # only a mask makes its shape depend on values
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    aten = torch.ops.aten
    return func in (aten.item.default, aten.is_nonzero.default) or bool(_HOST_READS & {*func.tags})


def _caller() -> str:
    """The innermost line that is neither torch's nor ours."""
    skipped = (str(Path(torch.__file__).parent), __file__)
    frame = next(
        f for f in reversed(traceback.extract_stack()) if not f.filename.startswith(skipped)
    )
    return f"{frame.filename}:{frame.lineno}"
