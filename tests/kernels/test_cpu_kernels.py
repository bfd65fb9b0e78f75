"""Each native kernel against the torch reference, which runs in float32 on the same inputs."""

import random
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from mmcore_kernels import Visibility
from mmcore_kernels.packing import plan_packing
from mmcore_kernels.reference import ReferenceKernels

REFERENCE = ReferenceKernels(torch.device("cpu"))
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 2**-7, torch.float16: 2**-10}
pytestmark = pytest.mark.parametrize("dtype", list(TOLERANCE), ids=str)


def draws(count):
    for seed in range(count):
        torch.manual_seed(seed)
        yield random.Random(seed)


def noise(*shape, dtype):
    """Rows further apart than they are long, as slices of a fused projection are."""
    return torch.randn(shape[0], shape[1] + 3, *shape[2:]).to(dtype)[:, : shape[1]]


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def assert_close(actual, expected, dtype):
    assert actual.dtype == dtype
    tolerance = TOLERANCE[dtype]
    torch.testing.assert_close(actual.float(), expected, rtol=tolerance, atol=tolerance)


def test_linear(native, dtype):
    for draw in draws(60):
        rows = draw.choice([1, 2, 3, draw.randint(4, 40), 48, draw.randint(100, 300)])
        inputs = draw.choice([1, 64, draw.randint(2, 200), 1056, draw.randint(1000, 2300)])
        outputs, gated = draw.choice([1, 32, draw.randint(2, 300)]), draw.random() < 0.3
        weight = (torch.randn(outputs * (1 + gated), inputs) * inputs**-0.5).to(dtype)
        bias = torch.randn(len(weight)) if draw.random() < 0.5 else None
        x = noise(rows, inputs, dtype=dtype)
        activation = draw.choice([None, "silu", "gelu", "gelu_tanh", "quick_gelu"])
        plain = REFERENCE.pack(weight.float(), bias, gated=gated)
        expected = REFERENCE.linear(x.float(), plain, activation=activation)
        matrix, residual = native.pack(weight, bias, gated=gated), torch.randn(rows, outputs)

        assert_close(native.linear(x, matrix, activation=activation), expected, dtype)
        as_float = native.linear(x, matrix, activation=activation, as_float=True)
        assert_close(as_float, expected, torch.float32)
        added = native.linear(x, matrix, activation=activation, add_to=residual.clone())
        assert_close(added, expected + residual, torch.float32)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "quick_gelu"])
def test_activations_hold_at_extremes(native, dtype, activation):
    x = torch.tensor([[-6e4, -200, -20, -1e-6, 0, 20, 200, 6e4, torch.nan]]).T.to(dtype)
    expected = REFERENCE.linear(x.float(), REFERENCE.pack(torch.ones(1, 1)), activation=activation)

    actual = native.linear(x, native.pack(torch.ones(1, 1, dtype=dtype)), activation=activation)

    torch.testing.assert_close(actual, expected.to(dtype), equal_nan=True)


def test_embed(native, dtype):
    for draw in draws(10):
        table = torch.randn(draw.randint(1, 100), draw.randint(1, 130)).to(dtype)
        ids = ints([draw.randrange(len(table)) for _ in range(draw.randint(0, 300))])

        assert torch.equal(native.embed(ids, native.pack(table)), table[ids.long()].float())


def test_norm(native, dtype):
    for draw in draws(30):
        rows, width, centred = draw.randint(1, 70), draw.randint(2, 900), draw.random() < 0.5
        x = noise(rows, width, dtype=draw.choice([dtype, torch.float32])) * 3 + 2
        arguments = (x, torch.randn(width), torch.randn(width) if centred else None, 1e-5)
        expected = REFERENCE.norm(*arguments, centred=centred, dtype=torch.float32)

        assert_close(native.norm(*arguments, centred=centred, dtype=dtype), expected, dtype)


def test_rotate(native, dtype):
    for draw in draws(20):
        rows, head_dim = draw.randint(1, 50), 2 * draw.randint(1, 64)
        x = noise(rows, draw.randint(1, 9), head_dim, dtype=dtype)
        angles = torch.rand(rows, draw.choice([head_dim // 2, draw.randint(1, head_dim // 2)])) * 7
        expected = x.float().clone()
        REFERENCE.rotate(expected, angles.cos(), angles.sin())

        native.rotate(x, angles.cos(), angles.sin())

        assert_close(x, expected, dtype)


class AttentionCase:
    """Sequences scattered over a cache whose unused slots hold NaN."""

    def __init__(self, draw, dtype):
        kv_heads, group = draw.randint(1, 3), draw.choice([1, 3, 4, 40])
        head_dim = draw.choice([8, 20, 64, 80, 104, 128, 256, 512])
        lengths = [
            draw.choice([1, draw.randint(2, 70), draw.randint(200, 700)])
            for _ in range(draw.randint(1, 3))
        ]
        self.pages = 22 * len(lengths)
        table = torch.randperm(self.pages).view(len(lengths), -1)
        decoding, causal = draw.random() < 0.4, draw.random() < 0.7
        slots, sequences, starts, stops = [], [], [], []
        for sequence, length in enumerate(lengths):
            slots += [int(table[sequence, p // 32]) * 32 + p % 32 for p in range(length)]
            for position in range(
                length - (1 if decoding else draw.randint(1, min(length, 45))), length
            ):
                sequences.append(sequence)
                starts.append(0 if causal else draw.randint(0, length))
                stops.append(position + 1 if causal else draw.randint(0, length))
        longest = max(map(sequences.count, set(sequences)))
        self.seen = Visibility(table.int(), ints(sequences), ints(starts), ints(stops), longest)
        self.slots, self.window = ints(slots), draw.choice([0, 0, draw.randint(1, 300)])
        self.keys, self.values = (noise(len(slots), kv_heads, head_dim, dtype=dtype) for _ in "kv")
        self.queries = noise(len(sequences), kv_heads * group, head_dim, dtype=dtype)
        self.lengths, self.scale = lengths, head_dim**-0.5

    def cache(self, kernels, dtype):
        cache = kernels.new_cache(self.pages, *self.keys.shape[1:], dtype).fill_(torch.nan)
        kernels.write_kv(cache, self.keys.to(dtype), self.values.to(dtype), self.slots)
        return cache

    def run(self, kernels, dtype):
        cache = self.cache(kernels, dtype)
        return kernels.attention(self.queries.to(dtype), cache, self.seen, self.scale, self.window)


def test_attention(native, dtype):
    for draw in draws(40):
        case = AttentionCase(draw, dtype)

        assert_close(case.run(native, dtype), case.run(REFERENCE, torch.float32), dtype)


def test_the_reference_attends_as_the_formula_says(dtype):
    for draw in draws(10):
        case = AttentionCase(draw, dtype)
        group, expected = case.queries.shape[1] // case.keys.shape[1], []
        for row, query in enumerate(case.queries.float()):
            first = sum(case.lengths[: case.seen.sequences[row]])
            start, stop = int(case.seen.key_starts[row]), int(case.seen.key_stops[row])
            seen = slice(first + max(start, stop - (case.window or stop)), first + stop)
            keys, values = (
                x[seen].float().repeat_interleave(group, 1) for x in (case.keys, case.values)
            )
            weights = (torch.einsum("hd,khd->hk", query, keys) * case.scale).softmax(-1)
            expected.append(torch.einsum("hk,khd->hd", weights, values).flatten())

        assert_close(case.run(REFERENCE, torch.float32), torch.stack(expected), torch.float32)


def test_a_row_has_the_same_bits_alone_and_in_a_batch(native, dtype):
    if dtype == torch.bfloat16 and "amx" in native.description:
        pytest.skip("tiles and vectors round differently, and the batch size chooses between them")
    for draw in draws(15):
        case = AttentionCase(draw, dtype)
        cache, seen, row = case.cache(native, dtype), case.seen, slice(-1, None)
        alone = Visibility(
            seen.page_table, seen.sequences[row], seen.key_starts[row], seen.key_stops[row], 1
        )
        batch = native.attention(case.queries, cache, seen, case.scale, case.window)
        matrix = native.pack(torch.randn(50, batch.shape[1]).to(dtype))

        single = native.attention(case.queries[row], cache, alone, case.scale, case.window)

        assert torch.equal(single, batch[row])
        assert torch.equal(native.linear(single, matrix), native.linear(batch, matrix)[row])


def test_rows_of_one_sequence_in_a_decode_step_have_the_bits_of_lone_rows(native, dtype):
    for draw in draws(15):
        case = AttentionCase(draw, dtype)
        cache, seen = case.cache(native, dtype), replace(case.seen, longest_run=1)

        together = native.attention(case.queries, cache, seen, case.scale, case.window)

        for row in {0, len(together) // 2, len(together) - 1}:
            ranges = (x[row : row + 1] for x in (seen.sequences, seen.key_starts, seen.key_stops))
            alone, query = Visibility(seen.page_table, *ranges, 1), case.queries[row : row + 1]
            single = native.attention(query, cache, alone, case.scale, case.window)
            assert torch.equal(single[0], together[row])


@pytest.mark.parametrize("threads", [1, 7])
def test_the_thread_count_changes_nothing(native, dtype, threads):
    cases = [AttentionCase(draw, dtype) for draw in draws(6)]
    expected, usual = [case.run(native, dtype) for case in cases], torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        actual = [case.run(native, dtype) for case in cases]
    finally:
        torch.set_num_threads(usual)

    assert all(map(torch.equal, actual, expected))


def test_a_wrong_shape_is_refused_before_it_reaches_native_code(native, dtype):
    matrix = native.pack(torch.ones(4, 8, dtype=dtype))

    with pytest.raises(ValueError, match=r"must be \(2, 8\)"):
        native.linear(torch.ones(2, 9, dtype=dtype), matrix)
    with pytest.raises(ValueError, match="outside the embedding"):
        native.embed(ints([4]), matrix)


@pytest.mark.parametrize("spread", [1, 30])
def test_packed_attention(native, dtype, spread):
    """A wide spread of scores makes later keys outweigh the first ones by more than 2^128."""
    for draw in draws(20):
        lengths = [
            draw.choice([1, 32, draw.randint(2, 70), draw.randint(120, 600)])
            for _ in range(draw.randint(1, 3))
        ]
        heads, head_dim = draw.randint(1, 3), draw.choice([8, 20, 64, 72, 104, 128])
        parts, scale = noise(sum(lengths), 3 * heads, head_dim, dtype=dtype), head_dim**-0.5
        parts[:, :heads] = (parts[:, :heads] * spread).round()  # so that scores are nearly exact
        expected = [
            functional.scaled_dot_product_attention(*own.double().transpose(0, 1).chunk(3))
            for own in parts.split(lengths)
        ]

        actual = native.packed_attention(*parts.chunk(3, 1), plan_packing(native, lengths), scale)

        expected = torch.cat(expected, 1).transpose(0, 1).flatten(1).float()
        tolerance = max(TOLERANCE[dtype], spread * TOLERANCE[torch.float32])
        torch.testing.assert_close(actual.float(), expected, rtol=tolerance, atol=tolerance)
