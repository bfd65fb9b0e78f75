"""Finds the operations that make the host wait for the device, which no graph can hold."""

from __future__ import annotations

import traceback
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from mmcore_kernels.interface import CaptureError

aten = torch.ops.aten
# Inference mode hands composite operations over whole, without the tags of their parts.
_HOST_READS = {aten.item, aten.is_nonzero}
_SHAPED_BY_VALUES = {aten.where.default, aten.nonzero_numpy.default, aten.argwhere.default}
_REPEATS = {aten.repeat_interleave.Tensor, aten.repeat_interleave.self_Tensor}
_INDEXED_WRITES = {aten.index_put, aten.index_put_, aten._index_put_impl_}
_COPIES = {aten.copy_, aten.to, aten._to_copy}


def upload(values: Tensor | NDArray[Any], device: torch.device) -> Tensor:
    """The values on the device, without waiting for it. On a CPU they are not copied.

    torch keeps a pinned buffer out of use until its copy is done. So a step that is prepared while
    another runs gets a second buffer, and the two then take turns.
    """
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class CaptureSafety(TorchDispatchMode):
    """Raises CaptureError, naming the line, for an operation that would wait for `device`."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._kind = device.type

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports torch's compiler, which takes seconds

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        names = (argument.name for argument in func._schema.arguments)
        named = dict(zip(names, args, strict=False)) | kwargs
        inputs = tensors_in(named)
        if any(x.device.type == self._kind for x in inputs):
            self._refuse(func, _use_of_values(func, named))
        result = func(*args, **kwargs)
        if self._kind != "cpu":
            self._refuse(func, _blocking_copy(func, named, inputs, tensors_in(result)))
        self.after_operation(func, args, kwargs, result)
        return result

    def after_operation(self, func: Any, args: tuple[Any, ...], kwargs: Any, result: Any) -> None:
        """A hook for subclasses, called after each operation that was found safe."""

    def _refuse(self, func: Any, fault: str | None) -> None:
        if fault:
            raise CaptureError(f"{_caller()} {fault} ({func})")


class ReplaySafety(CaptureSafety):
    """Also refuses `upload`: a graph would go on reading the pinned buffer after it is freed."""

    def after_operation(self, func: Any, args: tuple[Any, ...], kwargs: Any, result: Any) -> None:
        if func.overloadpacket in (aten.pin_memory, aten._pin_memory):
            self._refuse(func, "uploads from the host on every run")


def tensors_in(tree: Any) -> list[Tensor]:
    """In an operation's arguments or results. torch's own walk would double a capture's time."""
    if isinstance(tree, Tensor):
        return [tree]
    if isinstance(tree, list | tuple | dict):
        parts = tree.values() if isinstance(tree, dict) else tree
        return [tensor for part in parts for tensor in tensors_in(part)]
    return []


def _use_of_values(func: Any, named: dict[str, Any]) -> str | None:
    if func.overloadpacket in _HOST_READS or torch.Tag.data_dependent_output in func.tags:
        return "reads a tensor's values on the host"
    masked = any(x.dtype in (torch.bool, torch.uint8) for x in tensors_in(named.get("indices")))
    if func is aten.index.Tensor:
        shaped = masked
    elif func.overloadpacket in _INDEXED_WRITES:  # one host value under a mask is a masked fill
        shaped = masked and not (named["values"].numel() == 1 and named["values"].is_cpu)
    elif func in _REPEATS:
        shaped = named.get("output_size") is None
    else:
        shaped = func in _SHAPED_BY_VALUES or torch.Tag.dynamic_output_shape in func.tags
    return "makes a shape that depends on a tensor's values" if shaped else None


def _blocking_copy(
    func: Any, named: dict[str, Any], inputs: list[Tensor], outputs: list[Tensor]
) -> str | None:
    pageable = "copies to the device from pageable host memory, or waits for the copy"
    if func is aten.lift_fresh.default:  # torch.tensor(..., device=...) has made its copy unseen
        return None if outputs[0].is_cpu else pageable
    copies = func.overloadpacket in _COPIES
    # Other operations take a host tensor of no dimensions as a plain number.
    on_host = [x for x in inputs if x.is_cpu and (copies or x.dim())]
    queued = copies and named.get("non_blocking") and all(x.is_pinned() for x in on_host)
    if queued or not outputs:
        return None
    if not outputs[0].is_cpu:
        return pageable if on_host else None
    reads = copies and not all(x.is_cpu for x in inputs)
    return "reads a tensor's values on the host" if reads else None


def _caller() -> str:
    """The innermost line that is neither torch's nor this file's."""
    skipped = (f"{Path(torch.__file__).parent}/", __file__)
    frame = next(
        f for f in reversed(traceback.extract_stack()) if not f.filename.startswith(skipped)
    )
    return f"{frame.filename}:{frame.lineno}"
