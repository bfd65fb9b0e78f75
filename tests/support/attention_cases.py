"""Inputs for the GPU back ends' attention, and a stand-in for flash attention."""

from dataclasses import replace
from itertools import accumulate, groupby, pairwise

import torch

from mmcore_kernels import Visibility
from mmcore_kernels.packing import plan_packing
from mmcore_kernels.reference import ReferenceKernels
from support.gpu_device import TOLERANCES, device_and_dtypes

REFERENCE = ReferenceKernels(torch.device("cpu"))


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape).to(device_and_dtypes()[0], dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=device_and_dtypes()[0])


def exact(x):
    return None if x is None else x.to("cpu", torch.float32, copy=True)


def assert_close(actual, expected, dtype):
    tolerance = TOLERANCES[dtype]
    torch.testing.assert_close(exact(actual), expected, atol=tolerance, rtol=tolerance)


class FlashStandIn:
    """`flash_attn_varlen_func` of flash-attn 2.8 in torch, with the checks of its C++ entry."""

    calls = 0

    def __call__(
        self,
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        dropout_p=0.0,
        softmax_scale=None,
        causal=False,
        window_size=(-1, -1),
        block_table=None,
    ):
        self.calls += 1
        assert q.dtype == k.dtype == v.dtype != torch.float32
        assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
        assert q.shape[-1] % 8 == 0 and q.shape[-1] <= 256 and q.shape[1] % k.shape[-2] == 0
        assert cu_seqlens_q.shape == cu_seqlens_k.shape and len(cu_seqlens_q) > 1
        assert all(
            x.dtype == torch.int32 and x.is_contiguous() for x in (cu_seqlens_q, cu_seqlens_k)
        )
        if block_table is not None:
            assert k.shape[1] % 256 == 0 and len(block_table) == len(cu_seqlens_q) - 1
            assert block_table.dtype == torch.int32 and block_table.stride(-1) == 1
        left, right = window_size[0], 0 if causal else window_size[1]
        out = torch.full_like(q, torch.nan)
        bounds = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
        for index, ((first, end), (low, high)) in enumerate(bounds):
            assert end - first <= max_seqlen_q and high - low <= max_seqlen_k
            if block_table is None:
                stored = k[low:high], v[low:high]
            else:
                stored = (x[block_table[index]].flatten(0, 1)[: high - low] for x in (k, v))
            keys, values = (
                x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in stored
            )
            own = torch.arange(high - low - (end - first), high - low, device=q.device)
            ahead = torch.arange(high - low, device=q.device) - own[:, None]
            hidden = (ahead > right) & (right >= 0) | (ahead < -left) & (left >= 0)
            scores = torch.einsum("qhd,khd->hqk", q[first:end].float(), keys) * softmax_scale
            weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
            out[first:end] = torch.einsum("hqk,khd->qhd", weights, values)
        return out


class Paged:
    """Sequences scattered over a cache, in which every slot that no query sees holds NaN."""

    def __init__(self, draw, kind, head_dim, dtype, shapes=None, heads=None):
        self.kv_heads, group = heads or draw.choice([(2, 1), (2, 3), (1, 4)])
        shapes = shapes or [  # the keys and the queries of each sequence
            (length, 1 if kind == "decode" else min(length, queries))
            for length, queries in [
                (draw.randint(130, 400), 1),
                (draw.randint(70, 300), draw.randint(2, 70)),
                (draw.randint(1, 40), draw.choice([1, 40])),
            ]
        ]
        self.lengths, self.kind, self.ranges = [length for length, _ in shapes], kind, []
        for sequence in draw.sample(range(len(shapes)), len(shapes)):
            length, queries = shapes[sequence]
            a, b, c = sorted(draw.randint(0, length) for _ in range(3))
            images = [(0, 0), (0, a), (b, length), (b, c), (c, b)]
            self.ranges += [
                (sequence, *(draw.choice(images) if kind == "cross" else (0, position + 1)))
                for position in range(length - queries, length)
            ]
        if kind == "decode":
            self.ranges += [(0, 0, 0)]  # as a graph's padding
        self.longest = max(queries for _, queries in shapes)
        self.window = 0 if kind == "cross" else draw.choice([0, 0, 1, draw.randint(2, 200)])
        self.keys, self.values = noise(2, sum(self.lengths), self.kv_heads, head_dim, dtype=dtype)
        heads = self.kv_heads * group
        self.queries = noise(len(self.ranges), heads + 2, head_dim, dtype=dtype)[:, :heads]

    def inputs(self, kernels, hints=True):
        size, count = kernels.page_size, len(self.lengths) + 1
        table = torch.randperm(count * -(-max(self.lengths) // size)).view(count, -1).int()
        slots = torch.full((sum(self.lengths),), -1, dtype=torch.int32)
        origins = [0, *accumulate(self.lengths)]
        for sequence, start, stop in self.ranges:
            at = torch.arange(start, max(start, stop))
            slots[origins[sequence] + at] = table[sequence, at // size] * size + at.int() % size
        queries, keys, values = (
            exact(x) if kernels is REFERENCE else x for x in (self.queries, self.keys, self.values)
        )
        cache = kernels.new_cache(table.numel(), *keys.shape[1:], keys.dtype).fill_(torch.nan)
        REFERENCE.write_kv(cache, keys, values, slots.to(kernels.device))
        ranges = ints(self.ranges).T.contiguous().to(kernels.device)
        seen = Visibility(table.to(kernels.device), *ranges, self.longest)
        if hints and self.kind != "decode":
            seen = replace(seen, runs=len(self.lengths), causal=self.kind == "prefill")
        if seen.causal:
            runs = [list(run) for _, run in groupby(self.ranges, key=lambda row: row[0])]
            seen = replace(seen, host_runs=[(len(run), run[-1][2]) for run in runs])
        return queries, cache, seen, queries.shape[-1] ** -0.5, self.window

    def check(self, kernels, hints=True):
        expected = REFERENCE.attention(*self.inputs(REFERENCE))
        assert_close(kernels.attention(*self.inputs(kernels, hints)), expected, self.keys.dtype)


def check_packed(kernels, draw, head_dim, dtype, masked, lengths=None):
    lengths = lengths or draw.choice([[draw.randint(70, 150), 0, 1, draw.randint(2, 40)], [67, 67]])
    heads = noise(sum(lengths), 6, head_dim, dtype=dtype)
    counts = torch.tensor(
        [n if not masked or i < n // 2 else n // 3 for n in lengths for i in range(n)]
    )
    expected = []
    for rows, seen in zip(exact(heads).split(lengths), counts.split(lengths), strict=True):
        queries, keys, values = rows.transpose(0, 1).chunk(3)
        hidden = torch.arange(len(rows)) >= seen[:, None]
        weights = (queries @ keys.mT * 0.1).masked_fill(hidden, -torch.inf).softmax(-1)
        expected.append((weights.nan_to_num() @ values).transpose(0, 1).flatten(1))

    packing = plan_packing(kernels, lengths, counts if masked else None)
    actual = kernels.packed_attention(*heads.chunk(3, dim=1), packing, 0.1)

    assert_close(actual, torch.cat(expected), dtype)
