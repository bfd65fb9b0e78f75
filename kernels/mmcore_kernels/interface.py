"""What every back end provides. Weights and caches are in layouts that only it understands."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, Protocol

import torch
from torch import Tensor

from mmcore_kernels import defaults
from mmcore_kernels.calibration import Calibration
from mmcore_kernels.state import StateArray
from mmcore_kernels.stored import StoredMatrix
from mmcore_kernels.visibility import Packing as Packing
from mmcore_kernels.visibility import Visibility as Visibility

Activation = Literal["silu", "gelu", "gelu_tanh", "quick_gelu", "sigmoid"]

# What `Kernels.pack` can quantise weights to.
# int8_fine: small groups share a scale. For sensitive weights that are read for every token.
# int8_coarse: large groups share a scale. For products that are bound by arithmetic, so a back end
# that cannot multiply in 8 bits leaves the weights as they are.
# int4: at most 4.5 bits a weight. For the bulk of a decoder.
# int4_if_calibrated: int8_fine, on a back end whose int4 does not know which inputs are large.
# Weights that a checkpoint stores quantised are kept as they are, whatever the scheme.
QuantScheme = Literal["int8_fine", "int8_coarse", "int4", "int4_if_calibrated"]


class CaptureError(Exception):
    """A function cannot be replayed as a graph."""


@dataclass(frozen=True)
class Matrix:
    """A linear layer's weights, packed by `Kernels.pack`."""

    data: Tensor
    bias: Tensor | None
    inputs: int
    outputs: int
    gated: bool


@dataclass(frozen=True)
class SplitMatrix(Matrix):
    """Fused projections whose formats differ, so each is multiplied apart. `data` is empty."""

    pieces: tuple[Matrix, ...]  # none is gated, and each has its own share of the bias


@dataclass(frozen=True)
class LowRank:
    """One projection's LoRA weights, with a slot for each adapter. They are rewritten in place."""

    down: Tensor  # [slots, most ranks, inputs], in the model's dtype: A
    up: Tensor  # [slots, most ranks, outputs], in the model's dtype: B transposed
    scales: Tensor  # [slots] float32
    ranks: Tensor  # [slots] int32: the rows of `down` and `up` that count, which may be none


@dataclass(frozen=True)
class ExpertMatrices:
    """One linear layer of every expert, packed by `Kernels.pack_experts`."""

    # A matrix for each expert, or one whose tensors have the experts as their first axis.
    matrices: Sequence[Matrix]
    count: int


@dataclass(frozen=True)
class Routing:
    """The experts that each row goes to, and how much each one's result counts."""

    ids: Tensor  # [rows, top_k] int32; a row names no expert twice
    shares: Tensor  # [rows, top_k] float32


def check_gate(x: Tensor, by: Tensor) -> None:
    if x.dim() != 2 or by.shape not in (x.shape, (len(x), 1)):
        raise ValueError(f"Cannot gate {tuple(x.shape)} by {tuple(by.shape)}.")


def check_low_rank(total: Tensor, x: Tensor, weights: LowRank, slots: Tensor) -> None:
    rows, inputs, outputs = len(x), weights.down.shape[2], weights.up.shape[2]
    if (x.shape, total.shape, slots.shape) != ((rows, inputs), (rows, outputs), (rows,)):
        raise ValueError(
            f"An adapter of {inputs} inputs and {outputs} outputs cannot take {tuple(x.shape)} to "
            f"{tuple(total.shape)}, with slots {tuple(slots.shape)}."
        )


def check_experts(weights: Sequence[StoredMatrix]) -> None:
    if len({(one.shape, one.dtype) for one in weights}) != 1:
        raise ValueError("The experts' matrices must have one shape and one dtype.")


def check_top_k(logits: Tensor, top_k: int) -> None:
    if not 0 < top_k <= logits.shape[1]:
        raise ValueError(f"Cannot choose {top_k} of {logits.shape[1]} experts.")


class Graph(Protocol):
    def replay(self, rows: int) -> Tensor:
        """Run again on what the inputs now hold. Only the first `rows` rows need be computed.

        The result is valid until any graph of the same back end is replayed.
        """


class PackedStore(Protocol):
    """Keeps matrices that are slow to quantise from one start to the next."""

    def fetch(
        self,
        weight: StoredMatrix,
        bias: Tensor | None,
        gated: bool,
        scheme: QuantScheme | None,
        pack: Callable[[], Matrix],
    ) -> Matrix:
        """What `pack` gives."""


class Kernels(ABC):
    name: str  # as /version reports it
    description: str  # for the start-up log
    device: torch.device
    page_size: int  # tokens in a KV page
    can_capture: bool = False
    quantised_speed: str = ""  # a warning for whoever is advised to quantise, if there is one
    # Called for every matrix packed or multiplied, so that a watchdog can tell slow from stuck.
    on_progress: Callable[[], None] = staticmethod(lambda: None)
    _store: PackedStore | None = None
    _calibration: Calibration | None = None
    # While memory is profiled: the shapes of the products so far. A repeat needs no more memory,
    # so a back end may give zeros for it.
    _rehearsed: set[object] | None = None
    _calibrated_schemes: tuple[QuantScheme, ...] = ()  # those that use a weight's `importance`
    # If set, `linear` shows it each matrix and input, and multiplies by the matrix that it returns.
    _substitute: Callable[[Matrix, Tensor], Matrix] | None = None

    def pack(
        self,
        weight: StoredMatrix | Tensor,
        bias: Tensor | None = None,
        *,
        gated: bool = False,
        scheme: QuantScheme | None = None,
    ) -> Matrix:
        """Pack `weight` [outputs, inputs]. If gated, it is the gate's rows and then the up rows.

        With a `scheme` it is quantised, and then serves `linear` but not `embed`.
        """
        self.on_progress()
        if isinstance(weight, Tensor):
            weight = StoredMatrix.of_tensor(weight, weight.dtype)
        if scheme == "int4_if_calibrated":
            scheme = "int4" if "int4" in self._calibrated_schemes else "int8_fine"
        calibration = self._calibration if scheme in self._calibrated_schemes else None
        if calibration:
            weight = calibration.informed(weight)
        pack = partial(self._pack, weight, bias, gated, scheme)
        matrix = self._store.fetch(weight, bias, gated, scheme, pack) if self._store else pack()
        if calibration and calibration.measuring:
            calibration.watch(weight, getattr(matrix, "pieces", (matrix,)))
        return matrix

    def pack_int8(
        self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False, decoder: bool
    ) -> Matrix:
        """`pack` with a decoder's or a tower's int8 scheme. Released plugins may call this."""
        return self.pack(
            weight, bias, gated=gated, scheme="int8_fine" if decoder else "int8_coarse"
        )

    @abstractmethod
    def _pack(
        self, weight: StoredMatrix, bias: Tensor | None, gated: bool, scheme: QuantScheme | None
    ) -> Matrix:
        """Read the weight's parts, and copy them into this back end's layout."""

    def _can_coarsen(self, matrix: Matrix) -> bool:
        return False

    def _coarsen(self, matrix: Matrix, importance: Tensor) -> Matrix:
        """A copy in 4 bits, for drafting. `importance` is as in `StoredMatrix`."""
        raise NotImplementedError

    def _most_rows_like_one(self, dtype: torch.dtype) -> int | None:
        """Set if a batch of up to so many rows is rounded in one way, and a larger in another."""
        return None

    def _for_products(self, matrix: Matrix) -> Matrix:
        """`matrix` in the form that `linear` multiplies fastest. It must not be used again."""
        return matrix

    @abstractmethod
    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        *,
        activation: Activation | None = None,
        as_float: bool = False,
        add_to: Tensor | None = None,
    ) -> Tensor:
        """activation(x @ weight.T + bias) for x [rows, inputs], times the up half if gated.

        The result has the dtype of x, or float32 with `as_float`. With `add_to`, a float32 tensor,
        it is added there in place.
        """

    @abstractmethod
    def embed(self, ids: Tensor, matrix: Matrix) -> Tensor:
        """The weight rows at int32 `ids`, in float32."""

    @abstractmethod
    def norm(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        epsilon: float,
        *,
        centred: bool,
        dtype: torch.dtype,
    ) -> Tensor:
        """Layer norm if `centred`, else RMS norm, of x [rows, width]. Parameters are float32."""

    @abstractmethod
    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        """Rotate x [rows, heads, head_dim] in place by float32 cos and sin [rows, pairs].

        Channel i is paired with channel i + pairs.
        """

    @abstractmethod
    def new_cache(self, pages: int, heads: int, head_dim: int, dtype: torch.dtype) -> Tensor:
        """KV storage whose first axis is the page."""

    @abstractmethod
    def write_kv(self, cache: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        """Store [rows, heads, head_dim] keys and values at slot = page * page_size + offset.

        A negative slot is skipped. Rows that share a page are adjacent and in order.
        """

    @abstractmethod
    def attention(
        self, queries: Tensor, cache: Tensor, seen: Visibility, scale: float, window: int = 0
    ) -> Tensor:
        """Attend from [rows, heads, head_dim]; returns [rows, heads * head_dim].

        A `window` keeps only that many keys at the end of each range.
        """

    def packed_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, packing: Packing, scale: float
    ) -> Tensor:
        """Like `attention`, on keys and values [rows, heads, head_dim] that are in no cache."""
        _, heads, head_dim = keys.shape
        cache = self.scratch_cache(packing.pages, heads, head_dim, keys.dtype)
        self.write_kv(cache, keys, values, packing.slots)
        return self.attention(queries, cache, packing.seen, scale)

    def add_and_norm(
        self,
        residual: Tensor,
        x: Tensor,
        matrix: Matrix,
        weight: Tensor,
        bias: Tensor | None,
        epsilon: float,
        *,
        centred: bool,
    ) -> Tensor:
        """`linear` of x added to `residual` in place, then the sum's `norm` in the dtype of x."""
        self.linear(x, matrix, add_to=residual)
        return self.norm(residual, weight, bias, epsilon, centred=centred, dtype=x.dtype)

    def add_normalised(
        self, total: Tensor, x: Tensor, weight: Tensor, epsilon: float, then_scale: float = 1.0
    ) -> Tensor:
        """Add the RMS `norm` of x to a float32 `total` in place, and then scale the sum."""
        total.add_(self.norm(x, weight, None, epsilon, centred=False, dtype=torch.float32))
        return total if then_scale == 1 else total.mul_(then_scale)

    def gate(self, x: Tensor, by: Tensor, activation: Activation | None) -> Tensor:
        """x * activation(by) in the dtype of x [rows, width]. `by` may be one column wide."""
        check_gate(x, by)
        return (x * defaults.ACTIVATIONS[activation](by.float())).to(x.dtype)

    def activate(
        self, y: Tensor, activation: Activation | None, *, gated: bool, dtype: torch.dtype
    ) -> Tensor:
        """The end of `linear`, on its own: activation(y), times the second half of y if `gated`."""
        if not gated:
            return defaults.ACTIVATIONS[activation](y).to(dtype)
        gate, up = y.chunk(2, dim=-1)
        return (defaults.ACTIVATIONS[activation](gate) * up).to(dtype)

    def add_low_rank(self, total: Tensor, x: Tensor, weights: LowRank, slots: Tensor) -> None:
        """Add scale * x @ down.T @ up, in float32, to `total` [rows, outputs] in place.

        Each row uses the adapter in its int32 entry of `slots`, or none if that is negative. Other
        slots may hold anything. `total` may be some of a wider tensor's columns.
        """
        check_low_rank(total, x, weights, slots)
        for slot, rank in enumerate(weights.ranks.tolist()):
            rows = (slots == slot).nonzero()[:, 0]
            inner = x[rows].float() @ weights.down[slot, :rank].float().T * weights.scales[slot]
            total.index_add_(0, rows, inner @ weights.up[slot, :rank].float())

    def pack_experts(
        self,
        weights: Sequence[StoredMatrix],
        *,
        gated: bool = False,
        scheme: QuantScheme | None = None,
    ) -> ExpertMatrices:
        """`pack` for matrices of one shape, which are read one at a time."""
        check_experts(weights)
        count = len(weights)
        if self.device.type == "meta":  # with no values, one stands for them all
            return ExpertMatrices(
                [self.pack(weights[0], gated=gated, scheme=scheme)] * count, count
            )
        return ExpertMatrices(
            [self.pack(one, gated=gated, scheme=scheme) for one in weights], count
        )

    def route(
        self, logits: Tensor, top_k: int, *, renormalise: bool, scales: Tensor | None = None
    ) -> Routing:
        """Each row's `top_k` largest of `logits` [rows, experts]. Of equals, the first wins.

        Their shares are a softmax over all experts or, with `renormalise`, over those chosen,
        times the experts' float32 `scales`. A row with a NaN still names experts that exist.
        """
        check_top_k(logits, top_k)
        return Routing(*defaults.route(logits, top_k, renormalise, scales))

    def experts(
        self,
        x: Tensor,
        routing: Routing,
        gate_up: ExpertMatrices,
        down: ExpertMatrices,
        activation: Activation | None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        """The float32 sum, by shares, of the gated MLPs that each row of x is routed to.

        With `add_to`, it is added there in place.
        """

        def expert(index: int, rows: Tensor) -> Tensor:
            hidden = self.linear(rows, gate_up.matrices[index], activation=activation)
            return self.linear(hidden, down.matrices[index], as_float=True)

        if add_to is None:
            add_to = x.new_zeros((len(x), down.matrices[0].outputs), dtype=torch.float32)
        return defaults.mix_experts(x, routing.ids, routing.shares, expert, add_to)

    def convolve(
        self, x: Tensor, weight: Tensor, activation: Activation | None, state: StateArray
    ) -> Tensor:
        """Convolve each channel of x [rows, channels] along each run, and then activate it.

        `weight` is float32 [taps, channels], and its last tap meets the row itself. The state is
        one part, the last [taps - 1, channels] inputs. A row in no run gets arbitrary values.
        """
        return defaults.convolve(x, weight, activation, state)

    def delta_rule(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        strengths: Tensor,
        steps: Tensor,
        rates: Tensor,
        step_bias: Tensor,
        state: StateArray,
    ) -> Tensor:
        """Linear attention by the gated delta rule. Returns float32 in the shape of `values`.

        Queries and keys [rows, key_heads, key_dim] are scaled to length 1, and each head of them
        serves adjacent heads of `values` [rows, heads, value_dim]. `strengths` and `steps` are
        [rows, heads], and `rates` and `step_bias` [heads], all float32. The state has a part
        S [key_dim, value_dim] for each head, in the back end's layout. Each row of a run does

            S *= exp(-rate * softplus(step + step_bias))
            S += outer(key, sigmoid(strength) * (value - key @ S))
            result = query @ S / sqrt(key_dim)

        A row in no run gets arbitrary values.
        """
        return defaults.delta_rule(queries, keys, values, strengths, steps, rates, step_bias, state)

    def scratch_cache(self, pages: int, heads: int, head_dim: int, dtype: torch.dtype) -> Tensor:
        """Like `new_cache`, for keys that live no longer than one layer."""
        return self.new_cache(pages, heads, head_dim, dtype)

    def collective(self, run: Callable[[], None]) -> None:
        """Run an in-place exchange between ranks, as part of any graph being captured."""
        run()

    def release_scratch(self) -> None:
        """Give back memory that is kept for reuse."""
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def argmax(self, logits: Tensor) -> Tensor:
        """Each row's first largest column; a NaN counts as largest."""
        return logits.argmax(dim=-1)

    def sort_descending(self, values: Tensor) -> Tensor:
        return values.sort(dim=-1, descending=True).values

    def capture(self, function: Callable[[], Tensor], rows: int) -> Graph:
        """Record `function`, which works on a batch padded to `rows`. Raises CaptureError."""
        raise CaptureError(f"the {self.name} back end has no graphs")
