"""Mixtures of experts: each token goes through a few of many gated MLPs."""

from __future__ import annotations

import torch
from torch import Tensor

from mmcore.checkpoint.quantised.weight import Region
from mmcore.checkpoint.weights import Weights
from mmcore.errors import StartupError
from mmcore.layers.basic import Linear, read_stacked
from mmcore.layers.gating import kernel_activation
from mmcore_kernels.interface import Routing
from mmcore_kernels.stored import MatrixData, MatrixPart, Shard, StoredMatrix

_ROUTER_ALIGNMENT = 8  # cuBLAS has its fast kernels for multiples of this


class _FusedTensor:
    """One linear layer of all the experts, stored as one tensor with the experts first."""

    def __init__(self, weights: Weights, name: str, count: int, shape: tuple[int, int]) -> None:
        self._name = name if weights._stored_shape(name) else f"{name}.weight"
        self._weights, self._count, self._shape = weights, count, shape
        found = weights._stored_shape(self._name)
        # None if it is square, so that its shape does not tell.
        self.transposed = None if shape[0] == shape[1] else found == (count, *shape[::-1])

    def matrices(self, transposed: bool, rows: list[range], columns: range) -> list[StoredMatrix]:
        """For each expert, these ranges of its rows end to end."""
        if self.transposed is not None:
            transposed = self.transposed
        shape, dtype = self._shape, self._weights.dtype
        stored = self._count, *shape[:: -1 if transposed else 1]
        reader = self._weights._reader(self._name, stored)

        def matrix(index: int) -> StoredMatrix:
            def read(rows: range, columns: range) -> MatrixData:
                return reader(Region(rows, columns, index, transposed))

            name = f"{self._weights._full(self._name)}[{index}]"
            parts = (MatrixPart(Shard(name, shape, own, columns), read) for own in rows)
            return StoredMatrix(tuple(parts), dtype)

        return [matrix(index) for index in range(self._count)]


def _stored_experts(
    weights: Weights, width: int, hidden: int, count: int, transposed: bool | None
) -> tuple[list[StoredMatrix], list[StoredMatrix]]:
    """This rank's shard of each expert's gate and up rows, and of its down projection."""
    own = weights.ranks.share(hidden)
    if not weights.has("gate_up_proj"):
        experts = [weights.at(index) for index in range(count)]
        parts = {"gate_proj": hidden, "up_proj": hidden}
        return (
            [read_stacked(expert, width, parts, False, [own, own])[0] for expert in experts],
            [expert.at("down_proj")._matrix((width, hidden), columns=own) for expert in experts],
        )
    gate_up = _FusedTensor(weights, "gate_up_proj", count, (2 * hidden, width))
    down = _FusedTensor(weights, "down_proj", count, (width, hidden))
    if transposed is None:  # at most one of the two is square
        transposed = bool(gate_up.transposed or down.transposed)
    up = range(hidden + own.start, hidden + own.stop)
    return (
        gate_up.matrices(transposed, [own, up], range(width)),
        down.matrices(transposed, [range(width)], own),
    )


def _given_experts(
    weights: Weights, width: int, hidden: int, count: int, gate_up: Tensor, down: Tensor
) -> tuple[list[StoredMatrix], list[StoredMatrix]]:
    """As `_stored_experts`, from tensors in memory."""
    wanted = [count, 2 * hidden, width], [count, width, hidden]
    if (given := (list(gate_up.shape), list(down.shape))) != wanted:
        raise ValueError(f"The experts' tensors have the shapes {given}, and must have {wanted}.")
    share, dtype = weights.ranks.share(hidden), weights.dtype
    own = slice(share.start, share.stop)
    return (
        [
            StoredMatrix.stack([StoredMatrix.of_tensor(half[own], dtype) for half in one.chunk(2)])
            for one in gate_up
        ],
        [StoredMatrix.of_tensor(one[:, own], dtype) for one in down],
    )


class Experts:
    """`count` gated MLPs, of which each row takes the `top_k` with the largest router logits.

    Their results are weighted by a softmax of the logits, which with `renormalise` is over the
    chosen experts only, and then by `expert_scales` [count].

    `weights` holds `N.gate_proj`, `N.up_proj` and `N.down_proj` for each expert N, or else
    `gate_up_proj` and `down_proj` for them all, as [count, outputs, inputs] or transposed to
    [count, inputs, outputs]. Shapes tell which. A square one is taken to lie as the other does,
    unless `transposed` says how it lies.

    `tensors` stand in for the stored ones: the gate and up rows [count, 2 * hidden, width], and the
    down projections [count, width, hidden]. They are whole and on the host.
    """

    def __init__(
        self,
        weights: Weights,
        width: int,
        hidden: int,
        count: int,
        top_k: int,
        activation: str,
        renormalise: bool = True,
        expert_scales: Tensor | None = None,
        *,
        transposed: bool | None = None,
        tensors: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        if not 0 < top_k <= count:
            raise StartupError(
                f"The config sends each token to {top_k} of {count} experts. It must be at least "
                f"one, and at most all of them."
            )
        if hidden < weights.ranks.size:
            raise StartupError(
                f"Experts that are {hidden} wide cannot be split over {weights.ranks.size} ranks. "
                f"Lower --tensor-parallel-size."
            )
        self._kernels, self._ranks = weights.kernels, weights.ranks
        self._top_k, self._renormalise = top_k, renormalise
        self._activation = kernel_activation(activation)
        self._scales = None
        if expert_scales is not None:
            self._scales = expert_scales.to(weights.device, torch.float32, copy=True)
        if tensors is None:
            gate_up, down = _stored_experts(weights, width, hidden, count, transposed)
        else:
            gate_up, down = _given_experts(weights, width, hidden, count, *tensors)
        self._gate_up = self._kernels.pack_experts(gate_up, gated=True, scheme=weights._scheme)
        self._down = self._kernels.pack_experts(down, scheme=weights._scheme)

    def __call__(self, x: Tensor, router_logits: Tensor, add_to: Tensor | None = None) -> Tensor:
        """The float32 result. With `add_to`, a float32 residual, it is added there in place."""
        if self._ranks.size == 1:
            return self._own_share(x, router_logits, add_to)
        return self._sum_over_ranks(self._own_share(x, router_logits, None), x.dtype, add_to)

    def routed(
        self, x: Tensor, ids: Tensor, shares: Tensor, add_to: Tensor | None = None
    ) -> Tensor:
        """Like a call, for a router of your own: each row goes to its experts `ids`, and their
        results are weighted by `shares`. Both are [rows, any number].

        A row's ids must be distinct, and less than `count`. `top_k`, `renormalise` and
        `expert_scales` play no part.
        """
        if ids.dim() != 2 or ids.shape != shares.shape or len(ids) != len(x):
            raise ValueError(
                f"The experts' ids are {list(ids.shape)} and their shares {list(shares.shape)}. "
                f"Both must be [{len(x)}, experts for each row]."
            )
        routing = Routing(ids.int().contiguous(), shares.float().contiguous())
        if self._ranks.size == 1:
            return self._mix(x, routing, add_to)
        return self._sum_over_ranks(self._mix(x, routing, None), x.dtype, add_to)

    def _own_share(self, x: Tensor, logits: Tensor, add_to: Tensor | None) -> Tensor:
        if logits.shape != (len(x), self._down.count):
            raise ValueError(
                f"The router's logits are {list(logits.shape)}, but there are {len(x)} rows and "
                f"{self._down.count} experts."
            )
        routing = self._kernels.route(
            logits, self._top_k, renormalise=self._renormalise, scales=self._scales
        )
        return self._mix(x, routing, add_to)

    def _mix(self, x: Tensor, routing: Routing, add_to: Tensor | None) -> Tensor:
        return self._kernels.experts(
            x, routing, self._gate_up, self._down, self._activation, add_to
        )

    def _sum_over_ranks(self, share: Tensor, dtype: torch.dtype, add_to: Tensor | None) -> Tensor:
        # GPUs exchange bfloat16 if the model has it, as in RowParallelLinear.
        total = share if share.is_cpu or dtype == torch.float16 else share.to(dtype)
        self._ranks.all_reduce(total)
        return total.float() if add_to is None else add_to.add_(total)


class SparseMLP:
    """A router named `gate` and its `experts`, in the place of a decoder layer's MLP.

    With `shared_hidden`, every row also goes through `shared_expert`, whose result is weighted by
    the sigmoid of `shared_expert_gate`.
    """

    def __init__(
        self,
        weights: Weights,
        width: int,
        hidden: int,
        count: int,
        top_k: int,
        activation: str,
        renormalise: bool = True,
        shared_hidden: int = 0,
        *,
        transposed: bool | None = None,
    ) -> None:
        self._kernels, self._ranks, self._count = weights.kernels, weights.ranks, count
        gates = {"gate": count} | ({"shared_expert_gate": 1} if shared_hidden else {})
        router, _ = read_stacked(weights, width, gates, False)
        router = router.pad_rows(-(-router.shape[0] // _ROUTER_ALIGNMENT) * _ROUTER_ALIGNMENT)
        # Never quantised: it is small, and a slight error in it chooses another expert.
        self._router = Linear(weights._in_component("other"), router)
        sizes = width, hidden, count, top_k
        self._experts = Experts(
            weights.at("experts"), *sizes, activation, renormalise, transposed=transposed
        )
        self._shared: tuple[Linear, Linear] | None = None
        if shared_hidden:
            shared, own = weights.at("shared_expert"), weights.ranks.share(shared_hidden)
            parts = {"gate_proj": shared_hidden, "up_proj": shared_hidden}
            gate_up, _ = read_stacked(shared, width, parts, False, [own, own])
            down = shared.at("down_proj")._matrix((width, shared_hidden), columns=own)
            self._shared = (
                Linear(shared, gate_up, activation=activation, gated=True),
                Linear(shared, down),
            )

    def __call__(
        self, x: Tensor, *, as_float: bool = False, add_to: Tensor | None = None
    ) -> Tensor:
        """With `add_to`, a float32 residual, the result is added there in place."""
        logits, alone = self._router(x, as_float=True), self._ranks.size == 1
        total = self._experts._own_share(x, logits[:, : self._count], add_to if alone else None)
        if self._shared:
            gate_up, down = self._shared
            by = logits[:, self._count : self._count + 1]
            down(self._kernels.gate(gate_up(x), by, "sigmoid"), add_to=total)
        if not alone:
            total = self._experts._sum_over_ranks(total, x.dtype, add_to)
        return total if as_float or add_to is not None else total.to(x.dtype)
