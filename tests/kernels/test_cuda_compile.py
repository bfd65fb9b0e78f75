"""Compiles the back end's real launches for each kind of card, with no GPU."""

import re
import subprocess
from collections import defaultdict
from itertools import product
from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton")
if triton.knobs.runtime.interpret:
    pytest.skip("the interpreter compiles nothing", allow_module_level=True)

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.runtime import jit  # noqa: E402

from mmcore_kernels import StoredMatrix, Visibility  # noqa: E402
from mmcore_kernels.cuda import fp8  # noqa: E402
from mmcore_kernels.cuda.card import Card  # noqa: E402
from mmcore_kernels.cuda.kernels import CudaKernels  # noqa: E402
from mmcore_kernels.cuda.turing import TuringKernels  # noqa: E402
from mmcore_kernels.packing import plan_packing  # noqa: E402
from support.kernel_cases import ConvolutionCase, DeltaRuleCase, States  # noqa: E402
from support.packed_cases import LowRankCase, draw_matrix  # noqa: E402

SHARED_KB = {80: 163, 89: 99, 90: 227, 100: 227, 120: 99}  # the most for one block
ALL_SHARED_KB = SHARED_KB | {75: 64, 86: 99}  # sm_86 is as sm_89, but has no 8-bit floats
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

    def start(architecture):
        driver = SimpleNamespace(
            get_current_device=lambda: f"sm_{architecture}",
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        )
        compiled, run = defaultdict(dict), jit.JITFunction.run

        def compile_only(self, *arguments, grid, warmup, **options):
            kernel = run(self, *arguments, grid=grid, warmup=True, **options)
            assert kernel.asm["cubin"]
            assert kernel.metadata.shared <= ALL_SHARED_KB[architecture] * 1024, options
            compiled[self.__name__][kernel.hash] = kernel

        monkeypatch.setattr(jit, "driver", SimpleNamespace(active=driver))
        monkeypatch.setattr(jit.JITFunction, "run", compile_only)
        card = Card(divmod(architecture, 10), sm_count=108, tma=architecture >= 90)
        if architecture < 80:
            return TuringKernels(torch.device("cpu"), "a test", card), compiled
        return CudaKernels(torch.device("cpu"), card=card), compiled

    return start


def assert_nothing_spills(compiled, folder):
    spilled = []
    for name, kinds in compiled.items():
        for index, kernel in enumerate(kinds.values()):
            (folder / "kernel").write_bytes(kernel.asm["cubin"])
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", folder / "kernel"]
            usage = subprocess.check_output(command, text=True)
            if size := int(re.search(r"STACK:(\d+)", usage)[1]):
                spilled.append((name, index, size))
    assert not spilled


def attend(kernels, dtype, head_dim, lengths, heads=None):
    """A decoder layer's rotary, KV write and attention, then a tower's attention."""
    (heads, kv_heads), rows = heads or HEADS[head_dim], sum(lengths)
    packing, angles = plan_packing(kernels, lengths), torch.empty(rows, head_dim // 2)
    fused = torch.empty(rows, heads + 2 * kv_heads, head_dim, dtype=dtype)
    queries, keys, values = fused.split([heads, kv_heads, kv_heads], dim=1)
    cache = kernels.new_cache(packing.pages, kv_heads, head_dim, dtype)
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
    with_tma = architecture >= 90 and dtype != "float32" and (architecture, head_dim) != (120, 512)
    assert tiled == [with_tma, False, with_tma and (architecture, head_dim) != (100, 512)]
    if dtype != "float32":  # for which a thread holds whole heads
        assert_nothing_spills(compiled, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", SHARED_KB)
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(28, 4, 128), (16, 2, 256)])
def test_larger_groups_do_not_spill(compiling, architecture, heads, kv_heads, head_dim, tmp_path):
    kernels, compiled = compiling(architecture)

    attend(kernels, torch.bfloat16, head_dim, [1, 40], (heads, kv_heads))

    assert_nothing_spills(compiled, tmp_path)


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

    assert_nothing_spills(compiled, tmp_path)
    assert len(compiled.pop("_multiply_pairs")) == (2 if dtype == torch.float32 else 4)
    once = ["_route", "_sort_pairs", "_sum_pairs", "_gate", "_add_normalised"]
    assert {name: len(kinds) for name, kinds in compiled.items()} == dict.fromkeys(once, 1)


def quantised_cases(names, quick):
    """Each card takes every format in one dtype or another."""
    cases = [
        (architecture, DTYPES[(turn + index) % 3], name)
        for turn, architecture in enumerate([80, 86, 90, 89, 100, 120])
        for index, name in enumerate(names)
    ]
    return [*quick, *(pytest.param(*c, marks=pytest.mark.slow) for c in cases if c not in quick)]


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

    assert_nothing_spills(compiled, tmp_path)
    products = compiled.pop("_multiply_quantised").values()
    assert len(products) == (1 if dtype == torch.float32 else 3)
    assert all(("mma." in one.asm["ptx"]) == (dtype != torch.float32) for one in products)
    once = ["_finish", "_restore_quantised", "_activate"]
    once += ["_gather"] * (matrix.columns is not None)
    assert {name: len(kinds) for name, kinds in compiled.items()} == dict.fromkeys(once, 1)


@pytest.mark.parametrize(
    ("architecture", "dtype", "name"),
    quantised_cases(["int4", "desc_act", "fp8_blocks", "int8"], [(86, "bfloat16", "int8")]),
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

    assert_nothing_spills(compiled, tmp_path)
    assert len(compiled["_multiply_quantised_pairs"]) == (2 if dtype == torch.float32 else 4)


@pytest.mark.parametrize(
    "name",
    [
        "int8",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ["int4", "symmetric", "desc_act", "w8a8", "fp8_blocks", "nvfp4", "nf4"]
        ),
    ],
)
def test_turing_restores_a_matrix_only_for_many_rows(compiling, name, tmp_path):
    kernels, compiled = compiling(75)
    matrix = kernels.pack(packed_as(name, torch.float16, 128, 2048), scheme=SCHEMES.get(name))

    def kernels_after(*sizes):
        for rows in sizes:
            kernels.linear(torch.zeros(rows, 2048, dtype=torch.float16), matrix)
        return {name: len(kinds) for name, kinds in compiled.items() if name != "_gather"}

    assert kernels_after(1, 2, 8) == {"_multiply_vectors": 1}
    assert kernels_after(9, 16) == {"_multiply_vectors": 1, "_restore_quantised": 1}
    assert_nothing_spills(compiled, tmp_path)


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

    assert_nothing_spills(compiled, tmp_path)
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

    assert_nothing_spills(compiled, tmp_path)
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
        assert_nothing_spills(compiled, tmp_path)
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
