"""A quantised weight goes through every loader to the kernels, and never becomes dense."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from threading import Barrier

import pytest
import torch
from torch.nn import functional

from mmcore import StartupError
from mmcore.checkpoint.quantised.config import PublishedFormat
from mmcore.checkpoint.quantization import QUANTIZATIONS, QuantizationConfig
from mmcore.checkpoint.shards import Ranks
from mmcore.checkpoint.sources import RandomTensors
from mmcore.layers import (
    Batch,
    CrossAttention,
    Decoder,
    GatedMLP,
    Linear,
    PackedAttention,
    SelfAttention,
    VisionLayer,
    Weights,
)
from mmcore.layers.attention import load_qkv
from mmcore.plugin import TextConfig, VisionConfig
from mmcore_kernels import Matrix, Visibility
from mmcore_kernels.quantised import QuantisedData
from mmcore_kernels.reference import Int8Matrix, ReferenceKernels

CPU, GROUP, TOKENS, WIDTH = torch.device("cpu"), 4, 5, 16
# Half of the MLP's width is no whole number of groups, and the vocabulary needs padding.
TEXT = TextConfig(
    vocab_size=11,
    width=WIDTH,
    mlp_width=20,
    layers=0,
    heads=4,
    kv_heads=2,
    head_dim=8,
    max_length=32,
)
QKV = {"q_proj": 32, "k_proj": 16, "v_proj": 16}
on_one_and_two_ranks = pytest.mark.parametrize("size", [1, 2])
fused_or_not = pytest.mark.parametrize("fused", [False, True])


@dataclass(frozen=True)
class ToyMatrix(Matrix):
    parts: list
    padding: int

    def unpacked(self):
        rows = [
            (part.codes.float() - part.zeros) * part.scales[:, part.groups]
            if isinstance(part, QuantisedData)
            else part.values
            for part in self.parts
        ]
        return replace(self, data=torch.cat([*rows, torch.zeros(self.padding, self.inputs)]))


class ToyKernels(ReferenceKernels):
    def _pack(self, weight, bias, gated, scheme):
        (rows, inputs), parts = weight.shape, [part.read() for part in weight.parts]
        return ToyMatrix(None, bias, inputs, rows // (1 + gated), gated, parts, weight.padding)

    def linear(self, x, matrix, **options):
        return super().linear(x, matrix.unpacked(), **options)

    def embed(self, ids, matrix):
        return super().embed(ids, matrix.unpacked())


class Checkpoint:
    """A source of tensors, which also knows the weights and biases that they stand for."""

    def __init__(self):
        self.tensors, self.layers, self.numbers_read = {}, {}, {}

    @property
    def shapes(self):
        return {name: tuple(tensor.shape) for name, tensor in self.tensors.items()}

    @property
    def dtypes(self):
        return {name: tensor.dtype for name, tensor in self.tensors.items()}

    def read(self, name, shape, part):
        tensor = self.tensors[name][part]
        self.numbers_read[name] = self.numbers_read.get(name, 0) + tensor.numel()
        return tensor

    def add_linear(self, name, outputs, inputs, *, bias=False, packed=True):
        codes = torch.randint(-127, 128, (outputs, inputs), dtype=torch.int8)
        scales = torch.rand(outputs, inputs // GROUP) / 200
        weight = codes * scales.repeat_interleave(GROUP, dim=1)
        stored = {"weight": codes, "weight_scale": scales} if packed else {"weight": weight}
        stored |= {"bias": torch.randn(outputs)} if bias else {}
        self.tensors |= {f"{name}.{key}": tensor for key, tensor in stored.items()}
        self.layers[name] = weight, stored.get("bias")

    def add_linears(self, outputs, fused_as=None, **options):
        if not fused_as:
            for name, count in outputs.items():
                self.add_linear(name, count, WIDTH, **options)
            return
        self.add_linear(fused_as, sum(outputs.values()), WIDTH, **options)
        weights, biases = (x.split(list(outputs.values())) for x in self.layers[fused_as])
        self.layers |= zip(outputs, zip(weights, biases, strict=True), strict=True)

    def add_norm(self, name, width):
        self.tensors[f"{name}.weight"] = torch.rand(width) + 0.5

    def linear(self, name, x):
        return functional.linear(x, *self.layers[name])

    def norm(self, name, x):
        return functional.rms_norm(x, x.shape[-1:], self.tensors[f"{name}.weight"], 1e-5)

    def weights(self, ranks=None):
        formats = QuantizationConfig(published=PublishedFormat("compressed-tensors", 8))
        return Weights(self, ToyKernels(CPU), torch.float32, ranks or Ranks(), formats)


class ThreadRanks(Ranks):
    def __init__(self, rank, barrier, sent):
        self.rank, self.size, self._barrier, self._sent = rank, barrier.parties, barrier, sent

    def all_gather(self, x):
        self._sent[self.rank] = x
        self._barrier.wait()
        gathered = torch.stack(self._sent)
        self._barrier.wait()
        return gathered

    def all_reduce(self, x):
        x.copy_(self.all_gather(x).sum(0))


def assert_every_rank_gives(expected, run, checkpoint, size):
    barrier, sent = Barrier(size, timeout=30), [None] * size

    def on_rank(rank):
        weights = checkpoint.weights(ThreadRanks(rank, barrier, sent)).sharded()
        result = run(weights)
        weights.check_all_used()
        return result

    with ThreadPoolExecutor(size) as pool:
        for result in pool.map(on_rank, range(size)):
            torch.testing.assert_close(result, expected)


@pytest.fixture
def checkpoint(monkeypatch):
    monkeypatch.setattr(QuantisedData, "dense", lambda _: pytest.fail("It was made dense."))
    torch.manual_seed(0)
    return Checkpoint()


@pytest.fixture
def x(checkpoint):
    return torch.randn(TOKENS, WIDTH)


def batch_of(weights, key_stops):
    """One sequence, whose tokens see that many keys of one page."""
    cache = weights.kernels.new_cache(1, TEXT.kv_heads // weights.ranks.size, 8, torch.float32)
    indices, zeros = torch.arange(TOKENS).int(), torch.zeros(TOKENS).int()
    seen = Visibility(zeros[:1, None], zeros, zeros, key_stops, TOKENS)
    return Batch(
        positions=indices, slots=indices, seen=seen, cross=seen, caches=[cache], regimes=zeros
    )


def rotated(heads, turns, interleaved):
    pairs = heads.unflatten(-1, (-1, 2)).mT if interleaved else heads.unflatten(-1, (2, -1))
    turned = torch.complex(*pairs.unbind(-2)) * torch.exp(1j * turns)[:, None]
    return torch.view_as_real(turned).flatten(-2)


def attended(queries, keys, values, causal=False):
    heads_first = (part.transpose(0, 1) for part in (queries, keys, values))
    out = functional.scaled_dot_product_attention(*heads_first, is_causal=causal, enable_gqa=True)
    return out.transpose(0, 1).flatten(1)


def projected(checkpoint, prefix, x):
    return [checkpoint.linear(prefix + name, x).view(len(x), -1, 8) for name in QKV]


def gated_mlp(checkpoint, prefix, x):
    gate, up = (checkpoint.linear(prefix + name, x) for name in ("gate_proj", "up_proj"))
    return checkpoint.linear(prefix + "down_proj", functional.silu(gate) * up)


def test_one_fused_projection_may_mix_formats(checkpoint, x):
    outputs = {"a": 3, "b": 6, "c": 2}
    for name, count in outputs.items():
        checkpoint.add_linear(name, count, WIDTH, bias=True, packed=name != "b")

    layer = Linear.load(checkpoint.weights(), WIDTH, outputs, bias=True)

    expected = torch.cat([checkpoint.linear(name, x) for name in outputs], dim=1)
    torch.testing.assert_close(layer(x), expected)


@on_one_and_two_ranks
@fused_or_not
@pytest.mark.parametrize("interleaved", [False, True])
def test_self_attention(checkpoint, x, size, fused, interleaved):
    config = replace(
        TEXT, attention_bias=True, fused_projections=fused, interleaved_rope=interleaved
    )
    checkpoint.add_linears(QKV, "qkv_proj" if fused else None, bias=True)
    checkpoint.add_linear("o_proj", WIDTH, 32, bias=True)
    turns = torch.randn(TOKENS, 4)

    def run(weights):
        out, batch = torch.zeros_like(x), batch_of(weights, torch.arange(TOKENS).int() + 1)
        SelfAttention(weights, config, 0)(x, batch, (turns.cos(), turns.sin()), add_to=out)
        return out

    queries, keys, values = projected(checkpoint, "", x)
    queries, keys = (rotated(part, turns, interleaved) for part in (queries, keys))
    expected = checkpoint.linear("o_proj", attended(queries, keys, values, causal=True))
    assert_every_rank_gives(expected, run, checkpoint, size)


@on_one_and_two_ranks
def test_cross_attention(checkpoint, x, size):
    checkpoint.add_linears(QKV)
    checkpoint.add_linear("o_proj", WIDTH, 32)
    checkpoint.add_norm("q_norm", 8)
    checkpoint.add_norm("k_norm", 8)
    image = torch.randn(7, WIDTH)

    def run(weights):
        layer, batch = CrossAttention(weights, TEXT, 0), batch_of(weights, torch.full([TOKENS], 7))
        layer.write(image, batch.caches, torch.arange(7).int())
        return layer(x, batch)

    queries = checkpoint.norm("q_norm", projected(checkpoint, "", x)[0])
    _, keys, values = projected(checkpoint, "", image)
    expected = attended(queries, checkpoint.norm("k_norm", keys), values)
    assert_every_rank_gives(checkpoint.linear("o_proj", expected), run, checkpoint, size)


@on_one_and_two_ranks
@fused_or_not
def test_a_gated_mlp_of_which_a_rank_reads_only_its_shard(checkpoint, x, size, fused):
    halves = {"gate_proj": 20, "up_proj": 20}
    checkpoint.add_linears(halves, "gate_up_proj" if fused else None, bias=True)
    checkpoint.add_linear("down_proj", WIDTH, 20, bias=True)

    def load(weights):
        return GatedMLP(weights, WIDTH, 20, "silu", bias=True, fused=fused)

    assert_every_rank_gives(gated_mlp(checkpoint, "", x), lambda w: load(w)(x), checkpoint, size)
    checkpoint.numbers_read.clear()
    load(checkpoint.weights(ThreadRanks(size - 1, Barrier(size), [])).sharded())
    codes = sum(n for name, n in checkpoint.numbers_read.items() if name.endswith("weight"))
    assert codes == 3 * 20 * WIDTH // size


@on_one_and_two_ranks
@pytest.mark.parametrize("head", ["untied", "tied", "tied and stored", "tied but different"])
def test_the_vocabulary(checkpoint, monkeypatch, size, head):
    monkeypatch.undo()  # the embedding does become dense
    checkpoint.add_linear("embed_tokens", 11, WIDTH)
    checkpoint.add_norm("norm", WIDTH)
    differs = head in ("untied", "tied but different")
    if differs:
        checkpoint.add_linear("head", 11, WIDTH)
    elif head == "tied and stored":
        for key in ("weight", "weight_scale"):
            checkpoint.tensors[f"head.{key}"] = checkpoint.tensors[f"embed_tokens.{key}"].clone()
    ids = torch.tensor([0, 5, 6, 10]).int()

    def run(weights):
        config = replace(TEXT, tied_embeddings=head != "untied")
        decoder = Decoder(weights, weights.at("head"), config)
        assert (decoder._head is decoder._embedding) != differs
        return decoder.logits(decoder.embed(ids))

    hidden = checkpoint.norm("norm", checkpoint.layers["embed_tokens"][0][ids])
    expected = checkpoint.linear("head" if differs else "embed_tokens", hidden)
    assert_every_rank_gives(expected, run, checkpoint, size)


def add_vision_layer(checkpoint, **options):
    attention = {f"self_attn.{name}": WIDTH for name in [*QKV, "out_proj"]}
    checkpoint.add_linears({**attention, "mlp.gate_proj": 20, "mlp.up_proj": 20}, **options)
    checkpoint.add_linear("mlp.down_proj", WIDTH, 20, **options)
    checkpoint.add_norm("layer_norm1", WIDTH)
    checkpoint.add_norm("layer_norm2", WIDTH)
    sizes = {"width": WIDTH, "mlp_width": 20, "layers": 1, "heads": 2}
    kind = {"activation": "silu", "attention_bias": False, "gated": True, "interleaved_rope": True}
    return VisionConfig(**sizes, **kind, image_size=4, patch_size=2, norm_epsilon=1e-5)


def test_a_vision_layer(checkpoint, x):
    config, turns = add_vision_layer(checkpoint), torch.randn(TOKENS, 4)
    weights, hidden = checkpoint.weights(), x.clone()

    layer = VisionLayer(weights, config)
    list(layer(hidden, PackedAttention(weights, [TOKENS]), (turns.cos(), turns.sin())))

    queries, keys, values = projected(checkpoint, "self_attn.", checkpoint.norm("layer_norm1", x))
    queries, keys = (rotated(part, turns, interleaved=True) for part in (queries, keys))
    x = x + checkpoint.linear("self_attn.out_proj", attended(queries, keys, values))
    x = x + gated_mlp(checkpoint, "mlp.", checkpoint.norm("layer_norm2", x))
    torch.testing.assert_close(hidden, x)


def test_a_linear_layer_knows_where_its_rows_and_columns_came_from(checkpoint):
    checkpoint.add_linear("attn.wqkv", 64, WIDTH)
    checkpoint.add_linears({"gate_proj": 20, "up_proj": 20})
    checkpoint.add_linear("down_proj", WIDTH, 20)
    weights = checkpoint.weights(ThreadRanks(1, Barrier(2), [])).sharded()
    attention = weights.renamed({"qkv_proj": "wqkv"}).at("attn")

    qkv = load_qkv(attention, WIDTH, (4, 2), 8, bias=False, interleaved=8)._shards
    [down] = GatedMLP(weights, WIDTH, 20, "silu")._second._shards

    assert {(shard.layer, shard.shape) for shard in qkv} == {("attn.wqkv", (64, WIDTH))}
    assert [shard.rows for shard in qkv] == [range(16, 32), range(40, 48), range(56, 64)]
    assert (qkv[1].order.tolist(), qkv[2].order) == ([0, 2, 4, 6, 1, 3, 5, 7], None)
    assert (down.layer, down.rows, down.columns) == ("down_proj", range(WIDTH), range(10, 20))


def test_a_matrix_is_not_read_until_it_is_packed(checkpoint):
    checkpoint.add_linear("a", 4, WIDTH, packed=False)
    weights = checkpoint.weights()

    matrix = weights.at("a")._matrix((4, WIDTH), range(1, 4), range(2, 9))
    matrix = matrix.permute_rows(torch.tensor([2, 0, 1])).permute_rows(torch.tensor([1, 0, 2]))
    matrix = matrix.stack([matrix, weights.at("a")._matrix((4, WIDTH), range(1), range(7))])
    matrix = matrix.pad_rows(5)

    weights.check_all_used()
    assert not checkpoint.numbers_read
    stored = checkpoint.layers["a"][0]
    expected = torch.cat([stored[[1, 3, 2], 2:9], stored[:1, :7], torch.zeros(1, 7)])
    assert torch.equal(ReferenceKernels(CPU).pack(matrix).data, expected)


def test_what_a_stored_matrix_cannot_describe_is_refused(checkpoint):
    checkpoint.add_linear("a", 2, WIDTH)
    layer = checkpoint.weights().at("a")
    whole, narrow = layer._matrix((2, WIDTH)), layer._matrix((2, WIDTH), columns=range(4))

    with pytest.raises(ValueError, match="only within each fused projection"):
        whole.stack([whole, whole]).permute_rows(torch.tensor([0, 2, 1, 3]))
    for other in (narrow, whole.pad_rows(3)):
        with pytest.raises(ValueError, match="can be stacked"):
            whole.stack([other, whole])


def test_codes_that_no_format_claims_are_refused(checkpoint):
    checkpoint.tensors["weight"] = torch.ones(2, WIDTH, dtype=torch.int8)

    with pytest.raises(StartupError, match=r"weight is torch\.int8, but it has no scales"):
        Linear.load(checkpoint.weights(), WIDTH, 2)


def test_each_component_is_packed_in_its_own_scheme(checkpoint):
    config, schemes = add_vision_layer(checkpoint, packed=False), []
    checkpoint.add_linear("embed_tokens", 11, WIDTH, packed=False)
    checkpoint.add_norm("norm", WIDTH)

    class Recording(ReferenceKernels):
        def _pack(self, weight, bias, gated, scheme):
            schemes.append(scheme)
            return super()._pack(weight, bias, gated, scheme)

    def schemes_of(build):
        schemes.clear()
        build(Weights(checkpoint, Recording(CPU), torch.float32, Ranks(), QUANTIZATIONS["int8"]))
        return schemes

    tied = replace(TEXT, tied_embeddings=True)
    assert schemes_of(lambda w: VisionLayer(w, config)) == ["int8_coarse"] * 4
    assert schemes_of(lambda w: Linear(w, torch.eye(4))) == [None]
    assert schemes_of(lambda w: Linear(w.sharded(), torch.eye(4))) == ["int8_fine"]
    assert schemes_of(lambda w: Decoder(w, w.at("head"), tied)) == ["int8_fine", None]
    assert isinstance(Recording(CPU).pack_int8(torch.eye(4), decoder=True), Int8Matrix)


def test_gates_come_first_and_only_the_rotary_channels_are_unpaired():
    weights = Weights(RandomTensors(), ReferenceKernels(CPU), torch.float32)

    queries, keys, values = load_qkv(
        weights, WIDTH, (2, 1), 6, bias=False, interleaved=4, gated=True
    )._shards

    gates = [*range(6, 12), *range(18, 24)]
    assert queries.order.tolist() == [*gates, 0, 2, 1, 3, 4, 5, 12, 14, 13, 15, 16, 17]
    assert (keys.order.tolist(), values.order) == ([0, 2, 1, 3, 4, 5], None)
