"""Quantised matrices and adapters for the reference and GPU back ends, with answers in float64."""

import math
from dataclasses import dataclass, replace

import torch

from mmcore_kernels import Routing, StoredMatrix
from mmcore_kernels.interface import LowRank
from mmcore_kernels.quantised import QuantisedData
from mmcore_kernels.stored import DenseData, MatrixPart, Shard
from support.kernel_cases import ACTIVATIONS, ExpertsCase, assert_near, exact, noise

FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
UNEVEN = tuple(math.sinh(code / 5 - 1.4) for code in range(16))  # a table with no pattern, as NF4


def e4m3_value(code):
    exponent, fraction = code >> 3 & 15, code & 7
    size = (1 + fraction / 8) * 2.0 ** (exponent - 7) if exponent else fraction / 8 * 2.0**-6
    return -size if code & 128 else size


E4M3 = torch.tensor([e4m3_value(code) for code in range(256)], dtype=torch.float64)


@dataclass(frozen=True)
class Format:
    encoding: str
    group: int | None  # None for one to a row
    scales: torch.dtype = torch.float32
    zeros: int | None = 0  # None for one to a group
    table: tuple = ()
    factors: bool = False
    shuffled: bool = False
    offset: int = 0  # where a shard begins, in its first group
    shared_rows: int = 1

    def groups(self, inputs):
        if self.shuffled:  # half of the columns of a wider matrix
            return torch.randperm(2 * inputs)[:inputs] // self.group
        return (torch.arange(inputs) + self.offset) // (self.group or inputs)

    def draw(self, rows, groups):
        """Random data, and the weights that it stands for. Products are near 1."""
        shape = rows, int(groups.max()) + 1
        levels = 16 if self.encoding in ("uint4", "table") else 256
        codes = torch.randint(levels, (rows, len(groups)))
        zeros = (
            torch.randint(levels, shape) if self.zeros is None else torch.full(shape, self.zeros)
        )
        if self.encoding == "e4m3":
            codes[codes % 128 == 127] = 3  # not NaN
            values = E4M3[codes]
        elif self.encoding == "table":
            values = torch.tensor(self.table, dtype=torch.float64)[codes]
        else:
            values = (codes - zeros[:, groups]).double()
        size = float(values.std()) * len(groups) ** 0.5
        scales = (torch.rand(shape) + 0.5)[torch.arange(rows) // self.shared_rows]
        factors = (torch.rand(rows) + 0.5) / size / 100 if self.factors else None
        scales = (scales * 100 if self.factors else scales / size).to(self.scales)
        weight = values * scales.double()[:, groups] * (factors[:, None] if self.factors else 1)
        zeros = zeros.byte() if self.zeros is None else self.zeros
        data = QuantisedData(
            self.encoding, codes.byte(), scales, groups, zeros, self.table, factors
        )
        return data, weight


FORMATS = {
    "symmetric": Format("uint4", 32, torch.bfloat16, 8),
    "awq": Format("uint4", 128, torch.float16, None),
    "desc_act": Format("uint4", 64, torch.float16, None, shuffled=True),
    "cut_shard": Format("uint4", 128, torch.float16, 8, offset=70),
    "4_bit_rows": Format("uint4", None, zeros=None),
    "w8a8": Format("uint8", None, torch.bfloat16, 128),
    "8_bit_groups": Format("uint8", 32, torch.float16, None),
    "fp8_rows": Format("e4m3", None),
    "fp8_blocks": Format("e4m3", 128, shared_rows=128),
    "nvfp4": Format("table", 16, torch.float8_e4m3fn, table=FP4, factors=True),
    "nf4": Format("table", 64, table=UNEVEN),
}


def stored(dtype, *parts, padding=0):
    """A matrix of these `MatrixData`."""

    def part(data):
        shape = tuple(data.values.shape if isinstance(data, DenseData) else data.codes.shape)
        return MatrixPart(Shard("layer", shape, *map(range, shape)), lambda rows, columns: data)

    return StoredMatrix(tuple(map(part, parts)), dtype, padding)


def draw_matrix(dtype, names, rows, inputs, padding=0):
    """A part of `rows` for each name, which may be "dense". Parts of one format share groups."""
    groups = {name: FORMATS[name].groups(inputs) for name in sorted({*names} - {"dense"})}
    parts, weights = [], []
    for name in names:
        if name == "dense":
            values = (torch.randn(rows, inputs) * inputs**-0.5).to(dtype)
            data, weight = DenseData(values), values.double()
        else:
            data, weight = FORMATS[name].draw(rows, groups[name])
        parts.append(data)
        weights.append(weight)
    weight = torch.cat([*weights, torch.zeros(padding, inputs)])
    return stored(dtype, *parts, padding=padding), weight


def check_linear(kernels, draw, dtype, tolerance, names, rows, outputs, inputs):
    """With a random choice of bias, activation, gate and result. Returns the packed matrix."""
    gated, result = len(names) == 2, draw.choice(["own", "float", "add"])
    activation = draw.choice(list(ACTIVATIONS))
    source, weight = draw_matrix(dtype, names, outputs, inputs, 0 if gated else draw.choice([0, 3]))
    bias = torch.randn(len(weight)).to(dtype) if draw.random() < 0.5 else None
    x = noise(kernels, rows, inputs, dtype=dtype)
    y = exact(x) @ weight.T + (0 if bias is None else exact(bias))
    gate, up = y.chunk(2, dim=1) if gated else (y, 1)
    expected = ACTIVATIONS[activation](gate) * up
    residual = noise(kernels, *expected.shape) if result == "add" else None
    expected += 0 if residual is None else exact(residual)

    matrix = kernels.pack(source, bias, gated=gated)
    actual = kernels.linear(
        x, matrix, activation=activation, as_float=result == "float", add_to=residual
    )

    assert actual.dtype == (dtype if result == "own" else torch.float32)
    assert residual is None or actual is residual
    assert_near(actual, expected, tolerance)
    return matrix


class QuantisedExpertsCase(ExpertsCase):
    """`experts` names each one's formats, for its gate, up and down projections."""

    def __init__(self, kernels, dtype, experts, rows, width, hidden):
        self.kernels, self.x = kernels, noise(kernels, rows, width, dtype=dtype)
        gate_up, self.gate_up = self._drawn(dtype, [one[:2] for one in experts], hidden, width)
        down, self.down = self._drawn(dtype, [one[2:] for one in experts], width, hidden)
        self.logits = torch.randn(rows, len(experts)).to(kernels.device)
        shares, ids = self.logits.softmax(-1).topk(2)
        self.routing = Routing(ids.int(), shares)
        self.packed = kernels.pack_experts(gate_up, gated=True), kernels.pack_experts(down)

    @staticmethod
    def _drawn(dtype, experts, rows, inputs):
        drawn = [draw_matrix(dtype, names, rows, inputs) for names in experts]
        return [source for source, _ in drawn], torch.stack([weight for _, weight in drawn])


class LowRankCase:
    """Every unused rank holds NaN, as does the whole of a last slot, which no row uses."""

    def __init__(self, kernels, dtype, slots, ranks, inputs, outputs):
        self.kernels, self.x = kernels, noise(kernels, len(slots), inputs, dtype=dtype)
        self.wide = torch.randn(len(slots), outputs + 5).to(kernels.device)
        down = torch.full((len(ranks) + 1, max(ranks), inputs), torch.nan, dtype=dtype)
        up = torch.full((len(ranks) + 1, max(ranks), outputs), torch.nan, dtype=dtype)
        for slot, rank in enumerate(ranks):
            down[slot, :rank] = torch.randn(rank, inputs) * inputs**-0.5
            up[slot, :rank] = torch.randn(rank, outputs) * max(rank, 1) ** -0.5
        scales = torch.tensor([slot / 4 + 0.5 if r else torch.nan for slot, r in enumerate(ranks)])
        tensors = down, up, torch.cat([scales, scales[:1]]), torch.tensor([*ranks, 1]).int()
        self.weights = LowRank(*(tensor.to(kernels.device) for tensor in tensors))
        self.slots = torch.tensor(slots, dtype=torch.int32, device=kernels.device)

    def run(self):
        self.kernels.add_low_rank(self.wide[:, 2:-3], self.x, self.weights, self.slots)
        return self.wide

    def expected(self):
        total, x = exact(self.wide), exact(self.x)
        own = replace(self.weights, **{k: exact(v) for k, v in vars(self.weights).items()})
        for row, slot in enumerate(self.slots.tolist()):
            if slot >= 0 and (rank := int(own.ranks[slot])):
                inner = own.down[slot, :rank] @ x[row]
                total[row, 2:-3] += own.scales[slot] * inner @ own.up[slot, :rank]
        return total

    def check(self, tolerance):
        expected = self.expected()
        assert_near(self.run(), expected, tolerance)
