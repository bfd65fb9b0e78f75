"""Linear layers, embeddings, norms and MLPs."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from mmcore.checkpoint.weights import Weights
from mmcore.errors import StartupError
from mmcore_kernels import Activation

_ACTIVATIONS: dict[str | None, Activation | None] = {
    None: None,
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}


def read_stacked(
    weights: Weights, inputs: int, parts: Mapping[str, int], bias: bool
) -> tuple[Tensor, Tensor | None]:
    matrices = [weights.at(name).read("weight", (n, inputs)) for name, n in parts.items()]
    biases = [weights.at(name).read("bias", (n,)) for name, n in parts.items() if bias]
    return torch.cat(matrices) if len(parts) > 1 else matrices[0], torch.cat(
        biases
    ) if bias else None


class Linear:
    """activation(x @ weight.T + bias), with the activation named as in transformers.

    If `gated`, the weight's first half gives the gate and its second half what the gate multiplies.
    """

    def __init__(
        self,
        weights: Weights,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        activation: str | None = None,
        gated: bool = False,
    ) -> None:
        if activation not in _ACTIVATIONS:
            known = ", ".join(filter(None, _ACTIVATIONS))
            raise StartupError(f"The activation {activation!r} is not one of {known}.")
        self._activation = _ACTIVATIONS[activation]
        self._kernels = weights.kernels
        self.matrix = weights.kernels.pack(weight.to(weights.dtype), bias, gated=gated)

    @staticmethod
    def load(
        weights: Weights,
        inputs: int,
        outputs: int | Mapping[str, int],
        *,
        bias: bool = False,
        activation: str | None = None,
        gated: bool = False,
    ) -> Linear:
        """Read `weight` and `bias`. Given a mapping, fuse the layers that it names, in order."""
        parts = {"": outputs} if isinstance(outputs, int) else outputs
        return Linear(
            weights, *read_stacked(weights, inputs, parts, bias), activation=activation, gated=gated
        )

    def __call__(
        self, x: Tensor, *, as_float: bool = False, add_to: Tensor | None = None
    ) -> Tensor:
        """With `add_to`, a float32 residual, the result is added there in place."""
        return self._kernels.linear(
            x, self.matrix, activation=self._activation, as_float=as_float, add_to=add_to
        )


class Embedding:
    """Token embeddings. `as_linear` is the same storage used as an output layer."""

    def __init__(self, weights: Weights, weight: Tensor) -> None:
        self._kernels = weights.kernels
        self.as_linear = Linear(weights, weight)

    def __call__(self, ids: Tensor) -> Tensor:
        return self._kernels.embed(ids, self.as_linear.matrix)


class RMSNorm:
    _centred = False

    def __init__(self, weights: Weights, width: int, epsilon: float) -> None:
        self._kernels, self._dtype, self._epsilon = weights.kernels, weights.dtype, epsilon
        self._weight = weights.parameter("weight", (width,))
        self._bias = weights.parameter("bias", (width,)) if self._centred else None

    def __call__(self, x: Tensor, *, as_float: bool = False) -> Tensor:
        dtype = torch.float32 if as_float else self._dtype
        return self._kernels.norm(
            x, self._weight, self._bias, self._epsilon, centred=self._centred, dtype=dtype
        )


class LayerNorm(RMSNorm):
    _centred = True


class MLP:
    """Two linear layers with an activation between them."""

    def __init__(self, first: Linear, second: Linear) -> None:
        self._first, self._second = first, second

    @staticmethod
    def load(
        weights: Weights,
        widths: tuple[int, int, int],
        activation: str,
        *,
        names: tuple[str, str] = ("fc1", "fc2"),
        bias: bool = True,
    ) -> MLP:
        inputs, hidden, outputs = widths
        return MLP(
            Linear.load(weights.at(names[0]), inputs, hidden, bias=bias, activation=activation),
            Linear.load(weights.at(names[1]), hidden, outputs, bias=bias),
        )

    def __call__(
        self, x: Tensor, *, as_float: bool = False, add_to: Tensor | None = None
    ) -> Tensor:
        return self._second(self._first(x), as_float=as_float, add_to=add_to)


class GatedMLP(MLP):
    """down(activation(gate(x)) * up(x))"""

    def __init__(
        self,
        weights: Weights,
        width: int,
        hidden: int,
        activation: str,
        *,
        bias: bool = False,
        fused: bool = False,
    ) -> None:
        parts = {"gate_up_proj": 2 * hidden} if fused else {"gate_proj": hidden, "up_proj": hidden}
        super().__init__(
            Linear.load(weights, width, parts, bias=bias, activation=activation, gated=True),
            Linear.load(weights.at("down_proj"), hidden, width, bias=bias),
        )
