"""Linear layers, embeddings, norms and MLPs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from mmcore.checkpoint.adaptable import AdaptedLayer
from mmcore.checkpoint.weights import Weights
from mmcore.errors import StartupError
from mmcore_kernels import Activation, Matrix, StoredMatrix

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
    weights: Weights,
    inputs: int,
    parts: Mapping[str, int],
    bias: bool,
    shares: Sequence[range] | None = None,
    stored_as: str | None = None,
) -> tuple[StoredMatrix, Tensor | None]:
    """The weight and bias that fuse several layers. `parts` gives their names and outputs.

    `shares` are the rows of each that this rank takes. If the checkpoint has already fused them,
    `stored_as` names that layer.
    """
    matrices, biases, start = [], [], 0
    for (name, size), own in zip(parts.items(), shares or map(range, parts.values()), strict=True):
        if stored_as:
            layer, outputs = weights.at(stored_as), sum(parts.values())
            rows = range(start + own.start, start + own.stop)
        else:
            layer, outputs, rows = weights.at(name), size, own
        matrices.append(layer._matrix((outputs, inputs), rows))
        if bias:
            biases.append(layer.read("bias", (outputs,), rows))
        start += size
    return StoredMatrix.stack(matrices), torch.cat(biases) if bias else None


class Linear:
    """activation(x @ weight.T + bias), with the activation named as in transformers.

    If `gated`, the weight's first half gives the gate and its second half what the gate multiplies.
    """

    _adapted: AdaptedLayer | None = None  # set if adapters are enabled
    _gates_apart = False

    def __init__(
        self,
        weights: Weights,
        weight: Tensor | StoredMatrix,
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
        if isinstance(weight, Tensor):
            weight = StoredMatrix.of_tensor(weight, weights.dtype)
        self._shards = weight.shards  # where in the checkpoint the rows came from, in order
        if weights._adaptable:
            in_decoder = weights._component in ("decoder", "head")
            self._adapted = AdaptedLayer(weights._adaptable, in_decoder=in_decoder)
            self._adapted.add_parts(self._shards)
        # An adapter's update goes between the product and the gate, so those are taken apart.
        self._gates_apart = gated and self._adapted is not None
        self._matrix = weights._pack(weight, bias, gated=gated and not self._gates_apart)
        if weights._component in ("decoder", "tower"):
            self._matrix = self._kernels._for_products(self._matrix)
        if self._gates_apart:
            self._pack_gated = cache(partial(weights._pack, weight, bias, gated=True))

    @property
    def matrix(self) -> Matrix:
        """For a plugin that calls the kernels itself. No adapter can then change this layer."""
        if self._adapted:
            self._adapted.note_bypass()
        return self._pack_gated() if self._gates_apart else self._matrix

    @matrix.setter
    def matrix(self, matrix: Matrix) -> None:
        if self._adapted:
            self._adapted.note_bypass()
        self._matrix, self._gates_apart = matrix, False

    def known_as(self, module: str) -> None:
        """Give the name that adapters have for this one projection, if not the checkpoint's."""
        self._name_for_adapters(module)

    def _name_for_adapters(self, module: str, shape: tuple[int, ...] | None = None) -> None:
        if len(self._shards) != 1:
            raise ValueError("A layer that fuses several projections cannot have one name.")
        if self._adapted and self._adapted.parts:
            self._adapted.aliases.append(module)
        elif self._adapted:
            self._adapted.add_parts([replace(self._shards[0], layer=module)], shape)

    def _is_plain(self, rows: int) -> bool:
        """Whether `_matrix` alone gives its result for the rows at hand."""
        return not (self._gates_apart or (self._adapted and self._adapted.due(rows)))

    @staticmethod
    def load(
        weights: Weights,
        inputs: int,
        outputs: int | Mapping[str, int],
        *,
        bias: bool = False,
        activation: str | None = None,
        gated: bool = False,
        shares: Sequence[range] | None = None,
        order: Tensor | None = None,
    ) -> Linear:
        """Read `weight` and `bias`. Given a mapping, fuse the layers that it names, in order.

        `shares` are the outputs that this rank takes of each, from `weights.ranks.share`. With
        an `order`, output i is what output `order[i]` of the same layer would have been.
        """
        parts = {"": outputs} if isinstance(outputs, int) else outputs
        weight, biases = read_stacked(weights, inputs, parts, bias, shares)
        if order is not None:
            weight, biases = weight.permute_rows(order), None if biases is None else biases[order]
        return Linear(weights, weight, biases, activation=activation, gated=gated)

    def __call__(
        self, x: Tensor, *, as_float: bool = False, add_to: Tensor | None = None
    ) -> Tensor:
        """With `add_to`, a float32 residual, the result is added there in place."""
        kernels, adapted, activation = self._kernels, self._adapted, self._activation
        parts = adapted.due(len(x)) if adapted else ()
        if not (adapted and (parts or self._gates_apart)):
            return kernels.linear(
                x, self._matrix, activation=activation, as_float=as_float, add_to=add_to
            )
        is_linear = activation is None and not self._gates_apart
        total = kernels.linear(x, self._matrix, as_float=True, add_to=add_to if is_linear else None)
        if parts:
            adapted.add_updates(parts, x, total)
        dtype = torch.float32 if as_float or add_to is not None else x.dtype
        if is_linear and dtype == torch.float32:
            return total
        result = kernels.activate(total, activation, gated=self._gates_apart, dtype=dtype)
        return result if add_to is None else add_to.add_(result)


class RowParallelLinear(Linear):
    """Each rank multiplies its `own` range of the inputs, and an all-reduce sums the results."""

    def __init__(
        self, weights: Weights, inputs: int, outputs: int, own: range, bias: bool = False
    ) -> None:
        self._ranks = weights.ranks
        weight = weights._matrix((outputs, inputs), columns=own)
        biases = weights.read("bias", (outputs,)) if bias else None
        super().__init__(weights, weight, biases if self._ranks.rank == 0 else None)

    def __call__(
        self, x: Tensor, *, as_float: bool = False, add_to: Tensor | None = None
    ) -> Tensor:
        if self._ranks.size == 1:
            return super().__call__(x, as_float=as_float, add_to=add_to)
        # On GPUs, halving the traffic is worth bfloat16's rounding, but not float16's overflow.
        total = super().__call__(x, as_float=x.is_cpu or x.dtype == torch.float16)
        self._ranks.all_reduce(total)
        if add_to is not None:
            return add_to.add_(total)
        return total.to(torch.float32 if as_float else x.dtype)


class RMSNorm:
    """`weight`, a tensor or a number, stands in for the stored one. `offset` is added to it."""

    _centred = False

    def __init__(
        self,
        weights: Weights,
        width: int,
        epsilon: float,
        *,
        offset: float = 0.0,
        weight: Tensor | float | None = None,
    ) -> None:
        self._kernels, self._dtype, self._epsilon = weights.kernels, weights.dtype, epsilon
        if weight is None:
            weight = weights.parameter("weight", (width,))
        elif not isinstance(weight, Tensor):
            weight = torch.full((width,), weight)
        self._weight = weight.to(weights.device, torch.float32) + offset
        self._bias = weights.parameter("bias", (width,)) if self._centred else None

    def __call__(
        self,
        x: Tensor,
        *,
        as_float: bool = False,
        add_to: Tensor | None = None,
        then_scale: float = 1.0,
    ) -> Tensor:
        """With `add_to`, the result is added there in place, and the sum times `then_scale`."""
        if add_to is not None:
            if self._centred:
                return add_to.add_(self(x, as_float=True)).mul_(then_scale)
            self._kernels.add_normalised(add_to, x, self._weight, self._epsilon, then_scale)
            return add_to
        if then_scale != 1:
            raise ValueError("then_scale applies to the sum, so it needs add_to.")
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
        own, parts = weights.ranks.share(hidden), {"gate_proj": hidden, "up_proj": hidden}
        stacked = read_stacked(
            weights, width, parts, bias, [own, own], "gate_up_proj" if fused else None
        )
        super().__init__(
            Linear(weights, *stacked, activation=activation, gated=True),
            RowParallelLinear(weights.at("down_proj"), hidden, width, own, bias),
        )
