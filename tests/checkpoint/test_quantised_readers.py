"""Each published format gives the weights that were packed into it, in whole or by the shard."""

import math
import random

import pytest
import torch
from safetensors.torch import save_file

from mmcore import StartupError
from mmcore.checkpoint.files import Checkpoint
from mmcore.checkpoint.quantised.weight import Region
from mmcore.checkpoint.quantization import choose_quantization
from mmcore.checkpoint.sources import open_tensors
from mmcore.layers import Weights
from mmcore.layers.vocabulary import has_own_head
from mmcore.worker.finite_weights import CheckedTensors
from mmcore_kernels.quantised import QuantisedData
from mmcore_kernels.reference import ReferenceKernels
from support.quantisers import FORMATS, quantised, state_format, words

each_format = pytest.mark.parametrize("kind", FORMATS)
CPU, NAME = torch.device("cpu"), "layer.weight"


class Counted(CheckedTensors):
    bytes_read = 0

    def read(self, name, shape, part):
        tensor = super().read(name, shape, part)
        self.bytes_read += tensor.nbytes
        return tensor


@pytest.fixture
def opened(tmp_path):
    def open_(tensors, kind, dtype=torch.float32, **stated):
        save_file(tensors, tmp_path / "model.safetensors")
        (tmp_path / "config.json").write_text("{}")
        state_format(tmp_path, FORMATS[kind].config | stated)
        checkpoint = Checkpoint.locate(str(tmp_path))
        source, kernels = Counted(open_tensors(checkpoint), dtype), ReferenceKernels(CPU)
        return Weights(source, kernels, dtype, _quantization=choose_quantization(checkpoint, None))

    return open_


def packed(kind, *shape, name=NAME):
    return quantised(name, torch.randn(shape, generator=torch.Generator().manual_seed(0)), kind)


def spans(size, count=6):
    choose = random.Random(size)
    return [range(size), *(range(*sorted(choose.sample(range(size + 1), 2))) for _ in range(count))]


def cut(weight, rows, columns):
    return weight[rows.start : rows.stop, columns.start : columns.stop]


def assert_same(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=1e-6, atol=1e-7)


@each_format
@pytest.mark.parametrize("shape", [(64, 128), (136, 150), (200, 96), (1, 70), (33, 67)], ids=str)
def test_any_shard_holds_its_weights(opened, kind, shape):
    """Shards and shapes cut words, groups and blocks."""
    steps = zip(shape, FORMATS[kind].multiples, strict=True)
    shape = tuple(-(-size // step) * step for size, step in steps)
    tensors, expected = packed(kind, *shape)
    weights = opened(tensors, kind)

    for rows, columns in zip(spans(shape[0]), spans(shape[1]), strict=True):
        [part] = weights.at("layer")._matrix(shape, rows, columns).parts
        data = part.read()
        assert isinstance(data, QuantisedData)
        assert_same(data.dense(), cut(expected, rows, columns))
    weights.check_all_used()
    assert not weights._source.faults


@each_format
def test_a_plugin_sees_the_original_tensor(opened, kind):
    tensors, expected = packed(kind, 1032, 40)
    weights = opened(tensors | {"norm.weight": torch.ones(3)}, kind)

    assert weights.shapes() == {NAME: (1032, 40), "norm.weight": (3,)}
    assert weights.at("layer").has("weight") and weights.is_quantised(NAME)
    assert not weights.is_quantised("norm.weight")
    assert_same(weights.read(NAME, (1032, 40)), expected)
    assert_same(weights.read_any(NAME, (1032, 40)), expected)
    assert_same(weights.at("layer").read("weight", (1032, 40), range(3, 9)), expected[3:9])


@each_format
@pytest.mark.parametrize("skipped", ["layer", NAME])
def test_a_quantised_layer_must_be_read_or_skipped(opened, kind, skipped):
    weights = opened(packed(kind, 8, 32)[0], kind)
    with pytest.raises(StartupError, match="does not account for: layer"):
        weights.check_all_used()

    weights.skip(skipped)

    weights.check_all_used()


@each_format
def test_a_stored_head_is_told_from_a_copy_of_the_embedding(opened, kind):
    tensors = {}
    for layer, sign in {"embedding": 1, "copy": 1, "other": -1}.items():
        tensors |= quantised(
            f"{layer}.weight", sign * torch.linspace(-1, 1, 512).view(8, 64), kind
        )[0]
    embedding, copy, other = map(opened(tensors, kind).at, ("embedding", "copy", "other"))

    assert has_own_head(embedding, other, 8, 64) and not has_own_head(embedding, copy, 8, 64)


@each_format
def test_a_rank_reads_about_its_share_of_the_bytes(opened, kind):
    tensors, _ = packed(kind, 256, 512)
    weights, whole = opened(tensors, kind), sum(tensor.nbytes for tensor in tensors.values())
    # bitsandbytes' codes are one flat run, whose other columns are mapped but never touched.
    flat = any("absmax" in name for name in tensors)

    for shard in [{"rows": range(64, 128)}, *([] if flat else [{"columns": range(128, 256)}])]:
        weights._source.bytes_read = 0
        weights.at("layer")._matrix((256, 512), **shard).parts[0].read()
        assert 0.2 < weights._source.bytes_read / whole < 0.36


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "kind", ["fp8_by_block", "fp8_by_tensor", "fp8_by_channel", "w4a16_asym", "nvfp4", "nf4"]
)
def test_stacked_experts_either_way_round(opened, kind, transposed):
    name = "experts.gate_up_proj"
    tensors, expected = packed(kind, 3, 80, 48, name=name)
    weights = opened(tensors, kind)
    read = weights._reader(name, (3, 80, 48))

    assert weights.shapes() == {name: (3, 80, 48)} and weights.at("experts").has("gate_up_proj")
    assert_same(weights.read(name, (3, 80, 48), range(1, 3)), expected[1:])
    for expert, matrix in enumerate(expected.mT if transposed else expected):
        for rows, columns in zip(*map(spans, matrix.shape), strict=True):
            data = read(Region(rows, columns, expert, transposed))
            assert_same(data.dense(), cut(matrix, rows, columns))
            assert isinstance(data, QuantisedData) or not kind.startswith("fp8")
    weights.check_all_used()


def test_a_transposed_expert_may_have_a_scale_for_each_output(opened):
    name = "experts.down_proj"
    tensors, expected = packed("fp8_by_channel", 2, 40, 24, name=name)
    weights = opened({key: x.mT.contiguous() for key, x in tensors.items()}, "fbgemm_fp8")

    data = weights._reader(name, (2, 24, 40))(Region(range(5, 30), range(24), 1, True))

    assert_same(data.dense(), expected[1, 5:30])


@each_format
def test_another_shape_than_the_config_implies_is_refused(opened, kind):
    weights = opened(packed(kind, 16, 64)[0], kind)

    with pytest.raises(StartupError, match=r"layer.weight has shape \[16, 64\].*implies \[16, 96"):
        weights.at("layer")._matrix((16, 96))


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("awq", "scales"),
        ("gptq", "qzeros"),
        ("gptq", "g_idx"),
        ("w4a16", "weight_scale"),
        ("w4a16_asym", "weight_zero_point"),
        ("fp8_by_block", "weight_scale_inv"),
        ("nf4", "weight.absmax"),
        ("nf4", "weight.quant_state.bitsandbytes__nf4"),
        ("bitsandbytes_int8", "SCB"),
    ],
)
def test_a_tensor_that_was_cut_short_is_named(opened, kind, name):
    tensors, _ = packed(kind, 128, 128)
    tensors[f"layer.{name}"] = tensors[f"layer.{name}"][..., : -9 if "idx" in name else -1].clone()

    with pytest.raises(StartupError, match=r"The tensor layer\.\S+ .*(does not fit|damaged)"):
        opened(tensors, kind).read(NAME, (128, 128))


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("awq", "scales"),
        ("awq", "qzeros"),
        ("w4a16", "weight_scale"),
        ("w4a16_asym", "weight_zero_point"),
        ("nvfp4", "weight_global_scale"),
        ("nf4", "weight.nested_absmax"),
        ("fp8_by_block", "weight_scale_inv"),
    ],
)
def test_a_missing_tensor_is_refused(opened, kind, name):
    tensors, _ = packed(kind, 16, 64)
    del tensors[f"layer.{name}"]

    with pytest.raises(StartupError, match=f"lacks the tensor layer.{name}|has no scales"):
        opened(tensors, kind).read(NAME, (16, 64))


@pytest.mark.parametrize("stored", [0, 7, 8])
def test_symmetric_gptq_has_the_middle_zero_whatever_it_stores(opened, stored):
    """Qwen3.5's GPTQ checkpoints state the first format, and store the second's zeros."""
    codes = torch.randint(16, (16, 64), generator=torch.Generator().manual_seed(0))
    tensors = {
        "layer.qweight": words(codes, 4).T.contiguous(),
        "layer.qzeros": words(torch.full((2, 16), stored), 4),
        "layer.scales": torch.ones(2, 16),
    }

    assert_same(opened(tensors, "gptq", sym=True).read(NAME, (16, 64)), codes - 8.0)
    assert_same(opened(tensors, "gptq", sym=False).read(NAME, (16, 64)), codes - 1.0 - stored)


def test_a_group_that_has_no_scales_is_refused(opened):
    tensors, _ = packed("gptq_desc_act", 16, 64)
    tensors["layer.g_idx"][5] = 2

    with pytest.raises(StartupError, match=r"layer\.g_idx, int32 \[64\], does not fit"):
        opened(tensors, "gptq").read(NAME, (16, 64))


@pytest.mark.parametrize("value", [-1, 0])
@pytest.mark.parametrize(("kind", "name"), [("w4a16", "weight_g_idx"), ("gptq", "g_idx")])
def test_an_index_that_was_never_set_is_ignored(opened, kind, name, value):
    tensors, expected = packed(kind, 16, 64)
    tensors[f"layer.{name}"] = torch.full((64,), value, dtype=torch.int32)

    assert_same(opened(tensors, kind).read(NAME, (16, 64)), expected)


def test_other_kinds_of_fp8_are_refused(opened):
    tensors, _ = packed("fp8_by_channel", 16, 64)
    tensors[NAME] = tensors[NAME].view(torch.float8_e5m2)

    with pytest.raises(StartupError, match=r"float8_e5m2, which is not supported.*e4m3fn"):
        opened(tensors, "fp8_by_channel").read(NAME, (16, 64))


@pytest.mark.parametrize("name", ["layer.pre_quant_scale", "mlp.act.scales"])
def test_scales_that_change_a_layers_inputs_are_refused(opened, name):
    with pytest.raises(StartupError, match=f"{name}, which is not supported.*FP8, AWQ"):
        opened(packed("awq", 16, 64)[0] | {name: torch.ones(64)}, "awq")


def test_scales_of_the_cache_and_a_bias_that_gptq_adds_are_spare(opened):
    spare = ("attn.k_scale", "attn.v_scale", "attn.k_fake_quantizer.qscale_act", "layer.bias")
    weights = opened(packed("gptq", 16, 64)[0] | {n: torch.zeros(16) for n in spare}, "gptq")

    weights.read(NAME, (16, 64))

    weights.check_all_used()


def test_floats_are_not_scaled_by_a_scale_that_was_left_beside_them(opened):
    tensors, expected = packed("fp8_by_channel", 16, 64)
    weights = opened(tensors | {NAME: expected}, "fp8_by_channel")

    assert torch.equal(weights.read(NAME, (16, 64)), expected)
    weights.check_all_used()


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        ("awq", "scales", math.nan),
        ("fp8_by_tensor", "weight_scale_inv", math.inf),
        ("fp8_mistral", "qscale_weight", math.inf),
        ("nf4", "weight.nested_absmax", math.nan),
        ("fp8_by_block", "weight", 0x7F),
        ("fp8_by_block", "weight", 0xFF),
        ("nvfp4", "weight_scale", 0x7F),
        ("fp8_ue8m0", "weight_scale_inv", 0xFF),
        ("mxfp4", "weight_scale", 0xFF),
    ],
)
def test_a_scale_or_a_code_that_is_not_finite_is_damage(opened, kind, name, value):
    tensors, _ = packed(kind, 16, 64)
    spoilt = tensors[f"layer.{name}"].view(-1)
    spoilt.view(torch.uint8 if isinstance(value, int) else spoilt.dtype)[-1] = value
    weights = opened(tensors, kind)

    weights.read(NAME, (16, 64))

    assert list(weights._source.faults) == [f"layer.{name}"]


def test_a_scale_need_not_fit_in_float16(opened):
    tensors, expected = quantised(NAME, torch.randn(16, 64) / 400, "nvfp4")
    assert tensors["layer.weight_global_scale"] > 65504
    weights = opened(tensors, "nvfp4", torch.float16)

    torch.testing.assert_close(weights.read(NAME, (16, 64)), expected.half())
    assert not weights._source.faults
