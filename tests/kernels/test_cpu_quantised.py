"""Products on a checkpoint's own codes, against float64 products of the weights that they mean."""

import random

import pytest
import torch

from mmcore_kernels import Routing, StoredMatrix
from mmcore_kernels.quantised import QuantisedData
from mmcore_kernels.stored import MatrixPart, Shard

DTYPES = torch.float32, torch.bfloat16, torch.float16
ENCODINGS = "uint4", "uint8", "e4m3", "table"
# As a share of the result. A 16-bit input is held to 16 bits of the largest value in its group.
ERRORS = {torch.float32: 1e-6, torch.bfloat16: 4e-5, torch.float16: 4e-5}
TABLE = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
each_encoding = pytest.mark.parametrize("encoding", ENCODINGS)


def e4m3(code):
    exponent, fraction = code >> 3 & 15, code & 7
    size = fraction / 8 * 2**-6 if exponent == 0 else (1 + fraction / 8) * 2 ** (exponent - 7)
    return -size if code & 128 else size


VALUES = {
    "uint4": range(16),
    "uint8": range(256),
    "e4m3": [e4m3(code) for code in range(256)],
    "table": TABLE,
}


def random_groups(draw, inputs):
    size = draw.choice([16, 32, 64, 128, inputs] if inputs > 100 else [64, inputs])
    groups = (torch.arange(inputs) + draw.choice([0, 0, 40])) // size  # a shard may cut a group
    return groups[torch.randperm(inputs)] if draw.random() < 0.3 else groups


def quantised(draw, encoding, outputs, groups):
    """Random codes, and their weights in float64."""
    values = torch.tensor(VALUES[encoding], dtype=torch.float64)
    codes = torch.randint(len(values), (outputs, len(groups)), dtype=torch.uint8)
    if encoding == "e4m3":
        codes[codes & 127 == 127] = 0  # NaN
    shape = outputs, int(groups.max()) + 1
    scales = (torch.rand(shape) + 0.5).to(draw.choice([*DTYPES, torch.float8_e4m3fn]))
    zeros, factors = torch.zeros(shape), torch.ones(outputs)
    options = {"table": TABLE} if encoding == "table" else {}
    if encoding.startswith("uint") and draw.random() < 0.5:
        zeros = options["zeros"] = torch.randint(len(values), shape, dtype=torch.uint8)
    elif encoding.startswith("uint"):
        options["zeros"] = len(values) // 2
        zeros += options["zeros"]
    if draw.random() < 0.3:
        factors = options["factors"] = torch.randn(outputs)
    weight = (values[codes.long()] - zeros[:, groups]) * scales.double()[:, groups]
    return QuantisedData(encoding, codes, scales, groups, **options), weight * factors[:, None]


def stored(dtype, *parts):
    def one(data):
        if isinstance(data, torch.Tensor):
            return StoredMatrix.of_tensor(data, dtype)
        rows, columns = data.codes.shape
        shard = Shard(None, (rows, columns), range(rows), range(columns))
        return StoredMatrix((MatrixPart(shard, lambda *_: data),), dtype)

    return StoredMatrix.stack([*map(one, parts)])


def cases(count, encoding):
    for seed in range(count):
        torch.manual_seed(seed)
        draw = random.Random(seed)
        rows = draw.choice([1, 2, 3, draw.randint(4, 40), draw.randint(100, 150)])
        inputs = draw.choice([128, draw.randint(60, 200), 1280, draw.randint(1000, 2300)])
        x = torch.randn(rows, inputs + 3).to(DTYPES[seed % 3])[:, :inputs]
        outputs = 2 * draw.randint(5, 90)
        yield draw, x, *quantised(draw, encoding, outputs, random_groups(draw, inputs))


def relative_error(actual, expected):
    return float((actual.double() - expected).norm() / expected.norm())


@each_encoding
def test_a_product_is_as_exact_as_its_input(native, encoding):
    packed = 0
    for _, x, data, weight in cases(45, encoding):
        matrix = native.pack(stored(x.dtype, data), scheme="int4")
        if matrix.data.dtype != torch.uint8:  # its groups are too small to be worth keeping
            weight = weight.float().to(x.dtype).double()
        packed += matrix.data.dtype == torch.uint8

        actual = native.linear(x, matrix, as_float=True)

        assert relative_error(actual, x.double() @ weight.T) < ERRORS[x.dtype]
    assert packed >= 35


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [1, 9])
def test_every_fp8_code_is_read_exactly(native, dtype, rows):
    codes = torch.tensor([code for code in range(256) if code & 127 != 127], dtype=torch.uint8)
    groups = torch.zeros(64, dtype=torch.int64)
    data = QuantisedData("e4m3", codes[:, None].repeat(1, 64), torch.ones(254, 1), groups)

    actual = native.linear(
        torch.eye(rows, 64, dtype=dtype), native.pack(stored(dtype, data)), as_float=True
    )

    assert actual.tolist() == [[e4m3(code) for code in codes.tolist()]] * rows


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_huge_input_leaves_its_neighbours_their_precision(native, dtype):
    torch.manual_seed(0)
    data, weight = quantised(random.Random(0), "uint4", 64, torch.arange(256) // 128)
    x = torch.randn(5, 256).to(dtype)
    alone = torch.zeros_like(x)
    x[:, 7] = alone[:, 7] = 200

    actual = native.linear(x, native.pack(stored(dtype, data)), as_float=True)

    rest = actual - alone.double() @ weight.T
    assert relative_error(rest, (x - alone).double() @ weight.T) < 2**-9  # bfloat16's rounding


@pytest.mark.parametrize(
    ("encoding", "group", "scale_dtype", "bits"),
    [
        ("uint4", 128, torch.float16, 4.25),
        ("uint8", 1024, torch.bfloat16, 8.25),
        ("e4m3", 128, torch.float32, 8.25),
        ("table", 16, torch.float8_e4m3fn, 4.5),
        ("table", 64, torch.float32, 4.5),
    ],
)
def test_weights_stay_packed(native, encoding, group, scale_dtype, bits):
    codes, shape = torch.zeros(64, 1024, dtype=torch.uint8), (64, 1024 // group)
    zeros = torch.randint(16, shape, dtype=torch.uint8) if encoding.startswith("uint") else 0
    groups = (torch.arange(1024) // group)[torch.randperm(1024)]
    data = QuantisedData(encoding, codes, torch.ones(shape).to(scale_dtype), groups, zeros, TABLE)

    assert native.pack(stored(torch.bfloat16, data)).data.nbytes * 8 <= bits * codes.numel()


@each_encoding
def test_fused_parts_keep_their_own_formats(native, encoding):
    for draw, x, gate, gate_weight in cases(12, encoding):
        x, outputs = x.float(), len(gate_weight)
        groups = draw.choice([gate.groups, gate.groups, random_groups(draw, x.shape[1])])
        up, up_weight = quantised(draw, draw.choice([encoding, *ENCODINGS]), outputs, groups)
        up = up_weight.float() if draw.random() < 0.2 else up
        x, bias = x / (x.double() @ gate_weight.T).std().item(), torch.randn(2 * outputs)
        matrix = native.pack(stored(x.dtype, gate, up), bias, gated=True)

        added = native.linear(x, matrix, activation="silu", add_to=torch.ones(len(x), outputs))

        first, second = (x.double() @ torch.cat([gate_weight, up_weight]).T + bias).chunk(2, 1)
        assert relative_error(added, 1 + first * first.sigmoid() * second) < 3e-6


@each_encoding
def test_padding_rows_give_zeros(native, encoding):
    for _, x, data, weight in cases(4, encoding):
        matrix = native.pack(stored(torch.float32, data).pad_rows(len(weight) + 3))

        actual = native.linear(x.float(), matrix)

        assert relative_error(actual[:, :-3], x.double() @ weight.T) < ERRORS[torch.float32]
        assert not actual[:, -3:].any()


@each_encoding
def test_a_row_has_the_same_bits_whatever_shares_its_batch(native, encoding):
    for _, x, data, _ in cases(12, encoding):
        if "amx" in native.description and x.dtype == torch.bfloat16 and "int" not in encoding:
            continue  # tiles round otherwise
        matrix = native.pack(stored(x.dtype, data))
        others = torch.tensor([[torch.nan], [torch.inf], [0]], dtype=x.dtype).expand(3, x.shape[1])

        batch = native.linear(torch.cat([others, x]), matrix, as_float=True)

        assert torch.equal(batch[-1:], native.linear(x[-1:], matrix, as_float=True))
        assert not batch[:2].isfinite().any()
        assert not batch[2].any()


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("rows", [1, 70])
def test_experts_may_differ_in_format(native, rows, split):
    torch.manual_seed(rows)
    draw, width, hidden, layers = random.Random(rows), 256, 160, []
    for encoding in ENCODINGS:
        groups = random_groups(draw, width)
        gate, up = (quantised(draw, own, hidden, groups) for own in (encoding, encoding))
        layers.append((gate, up, quantised(draw, encoding, width, random_groups(draw, hidden))))
    dense = [(weight.float(), weight) for _, weight in layers[0]]
    layers.append((layers[0][0], *dense[1:]) if split else dense)
    gate_up = [stored(torch.float32, gate[0], up[0]) for gate, up, _ in layers]
    down = [stored(torch.float32, down[0]) for *_, down in layers]
    x, shares = torch.randn(rows, width), torch.rand(rows, 5)
    # Each expert counts alike, however large its weights are.
    results = [
        (torch.nn.functional.silu(x.double() @ g[1].T) * (x.double() @ u[1].T)) @ d[1].T
        for g, u, d in layers
    ]
    shares /= torch.stack([result.std() for result in results]).float()
    ids = torch.rand(rows, 5).argsort(1)

    actual = native.experts(
        x,
        Routing(ids.int(), shares.gather(1, ids)),
        native.pack_experts(gate_up, gated=True),
        native.pack_experts(down),
        "silu",
    )

    assert relative_error(actual, sum(y * shares[:, [e]] for e, y in enumerate(results))) < 3e-6
