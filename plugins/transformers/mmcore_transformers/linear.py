"""Puts mmcore's `Linear` in place of torch's."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from mmcore.layers import Linear, RowParallelLinear, Weights


class _UnreadWeight:
    """A model often asks a layer's weight for its dtype, and seldom computes with it.

    Only then is the tensor read, as a second copy.
    """

    def __init__(self, read: Callable[[], Tensor], shape: tuple[int, int], like: Weights) -> None:
        self._read, self.shape = read, torch.Size(shape)
        self.dtype, self.device = like.dtype, like.device

    @cached_property
    def tensor(self) -> Tensor:
        return self._read().to(self.device, self.dtype, copy=True)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "tensor":
            raise AttributeError(name)
        return getattr(self.tensor, name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda weight: weight.tensor, (args, kwargs or {}))
        return func(*args, **kwargs)


class ServedLinear(nn.Module):
    """It gives zeros until it is packed, so that the model can be observed at little cost.

    `stored` names the layer in the checkpoint. It is None if transformers holds the weight, having
    converted or tied it. Such a weight is never quantised if `exact`.
    """

    def __init__(
        self, name: str, layer: nn.Linear, weights: Weights, stored: str | None, *, exact: bool
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.bias = None if layer.bias is None else layer.bias.detach().to(weights.device)
        self._name, self._stored, self._dtype = name, stored, weights.dtype
        self._exact = weights if exact else None
        self._packed: Linear | None = None
        self._pack_with: Weights | None = None
        self.was_called = False
        shape = self.out_features, self.in_features
        self.weight: Any = layer.weight.detach()
        if stored:
            self.weight = _UnreadWeight(
                lambda: weights.read(f"{stored}.weight", shape), shape, weights
            )

    @property
    def can_shard(self) -> bool:
        return self._stored is not None

    def pack(
        self, weights: Weights, rows: range | None = None, columns: range | None = None
    ) -> None:
        """`rows` or `columns` of the weight are this rank's share."""
        inputs, outputs, bias = self.in_features, self.out_features, self.bias is not None
        if self._stored is None:
            biases = self.bias.cpu() if bias else None
            self._packed = Linear(self._exact or weights, self.weight, biases)
        elif columns:
            self._packed = RowParallelLinear(
                weights.at(self._stored), inputs, outputs, columns, bias
            )
        else:
            shares = [rows] if rows else None
            self._packed = Linear.load(
                weights.at(self._stored), inputs, outputs, bias=bias, shares=shares
            )
        self._packed.known_as(self._name)

    def pack_when_needed(self, weights: Weights) -> None:
        """For a layer that no image or text has reached, such as a video tower's."""
        self._pack_with = weights
        if self._stored:
            weights.skip(self._stored)

    def forward(self, x: Tensor) -> Tensor:
        self.was_called = True
        if self._packed is None and self._pack_with:
            self.pack(self._pack_with)
        if self._packed is None or not x.numel():
            return x.new_zeros(*x.shape[:-1], self.out_features)
        rows = x.reshape(-1, x.shape[-1]).to(self._dtype).contiguous()
        result: Tensor = self._packed(rows)
        return result.reshape(*x.shape[:-1], -1).to(x.dtype)
