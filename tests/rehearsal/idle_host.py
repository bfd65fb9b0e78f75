"""Makes the host skip its arithmetic on weights, as the device skips all of its own.

Loading then takes the real path, with the real shapes and dtypes, but touches no page of a large
tensor. So a model of any size loads in seconds, in little memory.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
_LARGE = 1 << 16  # elements
_LARGE_AND_FLAT = 1 << 21  # tables of indices, whose values matter, are shorter


def _is_weight(value: object) -> bool:
    if not (isinstance(value, Tensor) and value.is_cpu):
        return False
    if value.dim() <= 1:
        return value.numel() > _LARGE_AND_FLAT
    # By its storage, since a rank's small shard of a weight was never written either.
    return max(value.numel(), value.untyped_storage().nbytes() // value.itemsize) > _LARGE


def _blank(like: Tensor) -> Tensor:
    blank = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu")
    return blank if _is_weight(blank) else blank.zero_()


def _shape_only(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


class IdleHost(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports torch's compiler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        values = [x for given in args for x in (given if isinstance(given, list) else [given])]
        if not any(map(_is_weight, values)):
            return func(*args, **kwargs)
        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd"):
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        # An upload first converts and gathers on the host, unless there is nothing to do.
        if func is aten.copy_.default and args[0].is_cuda:
            return func(args[0], torch.empty_like(args[0], device="cpu"), *args[2:], **kwargs)
        if (
            func is aten._to_copy.default
            and torch.device(kwargs.get("device") or "cpu").type != "cpu"
        ):
            return func(torch.empty_like(args[0], dtype=kwargs.get("dtype")), **kwargs)
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            return kwargs.get("out", args[0])
        if any(isinstance(x, Tensor) and x.is_cuda for x in values):
            return func(*args, **kwargs)
        on_meta = kwargs | {"device": "meta"} if "device" in kwargs else kwargs
        try:
            shapes = func(*tree_map_only(Tensor, _shape_only, args), **on_meta)
        except (NotImplementedError, RuntimeError):  # its result depends on values
            return func(*args, **kwargs)
        return tree_map_only(Tensor, _blank, shapes)
