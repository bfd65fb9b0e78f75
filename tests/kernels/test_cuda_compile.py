"""Compiles the back end's real launches for each kind of card, with no GPU."""

from itertools import product

import pytest
import torch

triton = pytest.importorskip("triton")
if triton.knobs.runtime.interpret:
    pytest.skip("the interpreter compiles nothing", allow_module_level=True)

from triton.runtime import jit  # noqa: E402

from mmcore_kernels import StoredMatrix, Visibility  # noqa: E402
from mmcore_kernels.cuda import fp8  # noqa: E402
from mmcore_kernels.cuda.card import Card  # noqa: E402
from mmcore_kernels.cuda.kernels import CudaKernels  # noqa: E402
from mmcore_kernels.cuda.turing import TuringKernels  # noqa: E402
from mmcore_kernels.packing import plan_packing  # noqa: E402
from support.compiled_kernels import (  # noqa: E402
    SHARED_KB,
    assert_sound_code,
    only_compile,
    overwritten_operands,
)
from support.kernel_cases import ConvolutionCase, DeltaRuleCase, States  # noqa: E402
from support.packed_cases import LowRankCase, draw_matrix  # noqa: E402

DTYPES = ["float16", "bfloat16", "float32"]
SCHEMES = {"int4": "int4", "int8": "int8_fine"}
# Each published size of head, with a published model's heads of queries and of keys.
HEADS = {64: (9, 3), 72: (16, 16), 80: (16, 16), 96: (32, 32), 104: (16, 16), 128: (32, 8)}
HEADS |= {256: (8, 4), 512: (32, 4)}
# Every head size, every card and every dtype. The other combinations are marked slow.
QUICK = [
    (80, "bfloat16", 128),
    (80, "float32", 64),
    (89, "bfloat16", 256),
    (89, "float16", 96),
    (90, "bfloat16", 128),
    (90, "bfloat16", 72),
    (90, "bfloat16", 512),
    (90, "float16", 104),
    (100, "bfloat16", 64),
    (120, "bfloat16", 80),
]


@pytest.fixture
def compiling(monkeypatch):
    """Gives a back end whose launches only compile, and each kernel's variants by their hash."""

    def start(architecture, turing=False):
        compiled = only_compile(monkeypatch, architecture)
        card = Card(divmod(architecture, 10), sm_count=108, tma=architecture in (90, 100))
        if turing:
            return TuringKernels(torch.device("cpu"), "a test", card), compiled
        return CudaKernels(torch.device("cpu"), card=card), compiled

    return start


@pytest.mark.parametrize(("left_running", "faults"), [(0, []), (1, ["LDS.64 R58, [R93]"])])
def test_a_write_under_a_running_product_is_found_across_a_loop(left_running, faults):
    code = f"""
    .L_x_0:
        /*0000*/       LDS.64 R58, [R93] ;
        /*0010*/       HGMMA.64x64x16.F32.BF16 R24, R68, gdesc[UR8], R24, gsb0 ;
        /*0020*/       HGMMA.64x64x16.F32.BF16 R24, R56, gdesc[UR8], R24, gsb0 ;
        /*0030*/       WARPGROUP.DEPBAR.LE gsb0, {left_running:#x} ;
        /*0040*/       MOV R68, RZ ;
        /*0050*/   @P5 BRA `(.L_x_0) ;
        /*0060*/       EXIT ;
    """

    assert overwritten_operands(code) == faults


def attend(kernels, dtype, head_dim, lengths, heads=None):
    """A decoder layer's rotary, KV write and attention, then a tower's attention."""
    (heads, kv_heads), rows = heads or HEADS[head_dim], sum(lengths)
    packing, angles = plan_packing(kernels, lengths), torch.empty(rows, head_dim // 2)
    fused = torch.empty(rows, heads + 2 * kv_heads, head_dim, dtype=dtype)
    queries, keys, values = fused.split([heads, kv_heads, kv_heads], dim=1)
    cache = kernels.new_cache(packing.pages + 8, kv_heads, head_dim, dtype)
    kernels.rotate(fused[:, : heads + kv_heads], angles, angles)
    kernels.write_kv(cache, keys, values, packing.slots)
    kernels.attention(queries, cache, packing.seen, 0.1, window=rows // 2)
    tower = torch.empty(rows, 48, head_dim, dtype=dtype).chunk(3, dim=1)
    kernels.packed_attention(*tower, packing, 0.1)


def feed_forward(kernels, dtype, rows, width, activations):
    x, residual, gain = (
        torch.zeros(rows, 8, dtype=dtype),
        torch.zeros(rows, width),
        torch.ones(width),
    )
    weight = torch.zeros(width, 8, dtype=dtype)
    kernels.norm(residual, gain, None, 1e-5, centred=False, dtype=dtype)
    kernels.add_and_norm(residual, x, kernels.pack(weight, gain), gain, gain, 1e-5, centred=True)
    for activation in activations:
        kernels.linear(x, kernels.pack(weight, gated=activation == "silu"), activation=activation)


@pytest.mark.parametrize(
    ("architecture", "dtype", "head_dim"),
    [
        pytest.param(*case, marks=[] if case in QUICK else pytest.mark.slow)
        for case in product(SHARED_KB, DTYPES, HEADS)
    ],
)
def test_attention_compiles_without_spills(compiling, architecture, dtype, head_dim, tmp_path):
    kernels, compiled = compiling(architecture)

    attend(kernels, getattr(torch, dtype), head_dim, [1, 40])

    assert set(compiled) == {"_rotate", "_write_kv", "attend", "merge_splits"}
    assert len(compiled["attend"]) == 3  # prefill, decode and packed
    for kernel in compiled["attend"].values():
        # Tensor cores would round float32 to TF32.
        assert ("mma." in kernel.asm["ptx"]) == (dtype != "float32")
    tiled = ["cp.async.bulk.tensor" in one.asm["ptx"] for one in compiled["attend"].values()]
    with_tma = architecture in (90, 100) and dtype != "float32"
    in_prefill = with_tma and (architecture, head_dim) != (90, 512)
    assert tiled == [in_prefill, False, with_tma and head_dim != 512]
    if dtype != "float32":  # for which a thread holds whole heads
        assert_sound_code(compiled, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", SHARED_KB)
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(28, 4, 128), (16, 2, 256)])
def test_larger_groups_do_not_spill(compiling, architecture, heads, kv_heads, head_dim, tmp_path):
    kernels, compiled = compiling(architecture)

    attend(kernels, torch.bfloat16, head_dim, [1, 40], (heads, kv_heads))

    assert_sound_code(compiled, tmp_path)


@pytest.mark.parametrize(
    ("architecture", "rows", "stride", "with_tma"),
    [
        (90, 64, 384, True),
        (100, 64, 384, False),  # 48 KB
        (100, 200, 384, True),  # 150 KB
        (100, 9, 3072, True),  # no block is loaded, and a real tower keeps its one kernel
    ],
)
def test_blackwell_loads_no_small_tensor_by_tma(architecture, rows, stride, with_tma, monkeypatch):
    """NVIDIA's release notes give 128 KB as the size under which some drivers' descriptors fail."""
    launched = []
    monkeypatch.setattr(jit.JITFunction, "run", lambda *_, **named: launched.append(named))
    kernels = CudaKernels(torch.device("cpu"), card=Card(divmod(architecture, 10), 108, tma=True))
    heads = torch.empty(rows, stride // 64, 64, dtype=torch.bfloat16).chunk(3, dim=1)

    kernels.packed_attention(*heads, plan_packing(kernels, [rows]), 0.1)

    assert (launched[-1]["key_blocks"] is not None) == with_tma


@pytest.mark.parametrize(("architecture", "dtype"), list(product([80, 90], DTYPES)))
def test_norms_and_activations_compile(compiling, architecture, dtype):
    kernels, compiled = compiling(architecture)

    feed_forward(
        kernels, getattr(torch, dtype), 3, 5120, ["silu", "gelu", "gelu_tanh", "quick_gelu"]
    )

    assert {name: len(kinds) for name, kinds in compiled.items()} == {"_norm": 2, "_activate": 4}


def cards_and_dtypes():
    """The card with the least shared memory is quick, and the others are slow."""
    return [
        pytest.param(*case, marks=[] if case == (89, "bfloat16") else pytest.mark.slow)
        for case in product(SHARED_KB, DTYPES)
    ]


@pytest.mark.parametrize(("architecture", "dtype"), cards_and_dtypes())
def test_experts_compile_for_at_most_two_sizes_of_batch(compiling, architecture, dtype, tmp_path):
    kernels, compiled = compiling(architecture)
    dtype, count = getattr(torch, dtype), 12
    layers = [
        kernels.pack_experts(
            [StoredMatrix.of_tensor(torch.ones(shape), dtype)] * count, gated=gated
        )
        for shape, gated in [((2 * 704, 512), True), ((512, 704), False)]
    ]

    for rows in 1, 2, 16, 33, 512:
        x, logits = torch.empty(rows, 512, dtype=dtype), torch.empty(rows, 16)
        routing = kernels.route(logits[:, :count], 10, renormalise=True, scales=torch.ones(count))
        total = kernels.experts(x, routing, *layers, "silu", torch.empty(rows, 512))
        kernels.gate(x, logits[:, count : count + 1], "sigmoid")
        kernels.add_normalised(total, x, torch.ones(512), 1e-6, 0.5)

    assert_sound_code(compiled, tmp_path)
    assert len(compiled.pop("_multiply_pairs")) == (2 if dtype == torch.float32 else 4)
    once = ["_route", "_sort_pairs", "_sum_pairs", "_gate", "_add_normalised"]
    assert {name: len(kinds) for name, kinds in compiled.items()} == dict.fromkeys(once, 1)


def quantised_cases(names, quick):
    """Each card takes every format in one dtype or another, and our own formats in bfloat16."""
    cases = [
        (architecture, DTYPES[(turn + index) % 3], name)
        for turn, architecture in enumerate([80, 86, 90, 89, 100, 120])
        for index, name in enumerate(names)
    ]
    cases += product(SHARED_KB, ["bfloat16"], [name for name in names if name in SCHEMES])
    slow = [case for case in dict.fromkeys(cases) if case not in quick]
    return [*quick, *(pytest.param(*case, marks=pytest.mark.slow) for case in slow)]


def packed_as(name, dtype, rows, inputs):
    if name in SCHEMES:
        return StoredMatrix.of_tensor(torch.randn(rows, inputs), dtype)
    return draw_matrix(dtype, [name], rows, inputs)[0]


@pytest.mark.parametrize(
    ("architecture", "dtype", "name"),
    quantised_cases(
        ["int4", "symmetric", "desc_act", "w8a8", "fp8_blocks", "nvfp4", "nf4", "int8"],
        [(86, "bfloat16", "int4"), (90, "float16", "fp8_blocks"), (90, "bfloat16", "int8")],
    ),
)
def test_quantised_products_compile_for_four_sizes_of_batch(
    compiling, architecture, dtype, name, tmp_path, monkeypatch
):
    monkeypatch.setenv("MMCORE_FP8_MATMUL", "0")
    kernels, compiled = compiling(architecture)
    dtype = getattr(torch, dtype)
    matrix = kernels.pack(packed_as(name, dtype, 128, 2048), gated=True, scheme=SCHEMES.get(name))

    for rows in 1, 2, 16, 33, 192, 193, 256, 769, 800:
        kernels.linear(torch.zeros(rows, 2048, dtype=dtype), matrix, activation="silu")

    assert_sound_code(compiled, tmp_path)
    products = compiled.pop("_multiply_quantised").values()
    assert len(products) == (1 if dtype == torch.float32 else 3)
    assert all(("mma." in one.asm["ptx"]) == (dtype != torch.float32) for one in products)
    once = ["_finish", "_restore_quantised", "_activate"]
    once += ["_gather"] * (matrix.columns is not None)
    assert {name: len(kinds) for name, kinds in compiled.items()} == dict.fromkeys(once, 1)


@pytest.mark.parametrize(
    ("architecture", "dtype", "name"),
    quantised_cases(["int4", "desc_act", "fp8_blocks", "int8"], [(90, "bfloat16", "int8")]),
)
def test_quantised_experts_compile(compiling, architecture, dtype, name, tmp_path, monkeypatch):
    monkeypatch.setenv("MMCORE_FP8_MATMUL", "0")
    kernels, compiled = compiling(architecture)
    dtype = getattr(torch, dtype)
    layers = [
        kernels.pack_experts(
            [packed_as(name, dtype, *shape)] * 4, gated=gated, scheme=SCHEMES.get(name)
        )
        for shape, gated in [((2 * 704, 512), True), ((512, 704), False)]
    ]

    for rows in 1, 2, 16, 33, 512:
        routing = kernels.route(torch.empty(rows, 4), 2, renormalise=True)
        kernels.experts(torch.empty(rows, 512, dtype=dtype), routing, *layers, "silu")

    assert_sound_code(compiled, tmp_path)
    assert len(compiled["_multiply_quantised_pairs"]) == (2 if dtype == torch.float32 else 4)


@pytest.mark.parametrize(
    ("architecture", "name"),
    [
        pytest.param(*case, marks=[] if case == (75, "int8") else pytest.mark.slow)
        for case in [
            *product([75], ["symmetric", "desc_act", "w8a8", "fp8_blocks", "nvfp4", "nf4"]),
            *product([75, 80, 89, 90, 100], SCHEMES),
        ]
    ],
)
def test_turing_restores_a_matrix_only_for_many_rows(compiling, architecture, name, tmp_path):
    kernels, compiled = compiling(architecture, turing=True)
    matrix = kernels.pack(packed_as(name, torch.float16, 128, 2048), scheme=SCHEMES.get(name))

    def kernels_after(*sizes):
        for rows in sizes:
            kernels.linear(torch.zeros(rows, 2048, dtype=torch.float16), matrix)
        return {name: len(kinds) for name, kinds in compiled.items() if name != "_gather"}

    assert kernels_after(1, 2, 8) == {"_multiply_vectors": 1}
    assert kernels_after(9, 16) == {"_multiply_vectors": 1, "_restore_quantised": 1}
    assert_sound_code(compiled, tmp_path)


@pytest.mark.parametrize(
    ("architecture", "dtype", "rank"), quantised_cases([8, 256], [(86, "bfloat16", 64)])
)
def test_adapters_compile_for_two_sizes_of_batch(compiling, architecture, dtype, rank, tmp_path):
    kernels, compiled = compiling(architecture)
    dtype = getattr(torch, dtype)
    weights = LowRankCase(kernels, dtype, [0], [rank] * 3, 2048, 1024).weights

    for rows in 1, 2, 16, 256, 257, 4096:
        x, slots = torch.empty(rows, 2048, dtype=dtype), torch.zeros(rows, dtype=torch.int32)
        kernels.add_low_rank(torch.empty(rows, 1024), x, weights, slots)

    assert_sound_code(compiled, tmp_path)
    sizes = 1 if dtype == torch.float32 else 2
    assert {name: len(kinds) for name, kinds in compiled.items()} == {
        "_shrink": sizes,
        "_expand": sizes,
    }


@pytest.mark.parametrize("architecture", [89, 90])
def test_activations_are_quantised_to_fp8_by_one_kernel(compiling, architecture, tmp_path):
    _, compiled = compiling(architecture)
    card = Card(divmod(architecture, 10), 108)

    for rows, (width, groups) in product([65, 128], [(5120, 1), (5120, 40), (28672, 1)]):
        fp8.quantise(card, torch.empty(rows, width, dtype=torch.bfloat16), width, groups)

    assert_sound_code(compiled, tmp_path)
    assert {name: len(kinds) for name, kinds in compiled.items()} == {"_quantise_fp8": 3}


@pytest.mark.parametrize("key_dim", [128, pytest.param(256, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("architecture", "dtype"), cards_and_dtypes())
def test_recurrent_layers_compile_once(compiling, architecture, dtype, key_dim, tmp_path):
    kernels, compiled = compiling(architecture)

    for lengths in [1], [1] * 16, [40, 1], [2]:
        for case in (
            ConvolutionCase(kernels, getattr(torch, dtype), lengths, 8192, 4),
            DeltaRuleCase(kernels, getattr(torch, dtype), lengths, 2, 4, key_dim, 128),
        ):
            states = States(kernels.device, len(lengths), *case.state_shape)
            case.step(slice(None), states.step(dict(enumerate(lengths))))

    if dtype != "float32":
        assert_sound_code(compiled, tmp_path)
    once = ["convolve", "delta_step", "solve_chunks", "scan_chunks"]
    assert {name: len(kinds) for name, kinds in compiled.items()} == dict.fromkeys(once, 1)


def test_one_mixed_batch_compiles_all_that_any_other_needs(compiling):
    kernels, compiled = compiling(80)

    def variants_after(lengths):
        attend(kernels, torch.bfloat16, 128, lengths)
        feed_forward(kernels, torch.bfloat16, sum(lengths), 5120, ["silu"])
        return {name: set(kinds) for name, kinds in compiled.items()}

    first = variants_after([1, 40])

    for lengths in [1], [1] * 16, [1] * 255, [2], [512], [3, 1, 700]:
        assert variants_after(lengths) == first


def test_empty_batches_launch_nothing(compiling):
    kernels, compiled = compiling(80)
    zeros = torch.zeros(2, dtype=torch.int32)
    no_keys = Visibility(torch.zeros(1, 0, dtype=torch.int32), zeros, zeros, zeros, 2)

    attend(kernels, torch.float16, 64, [0, 0])
    feed_forward(kernels, torch.float16, 0, 64, ["silu", "gelu"])
    cache = kernels.new_cache(1, 1, 64, torch.float32)
    attended = kernels.attention(torch.ones(2, 1, 64), cache, no_keys, 0.1)

    assert not compiled
    assert torch.equal(attended, torch.zeros(2, 64))
