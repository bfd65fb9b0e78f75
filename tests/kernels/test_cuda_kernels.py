"""The GPU back ends against the float32 reference, on a GPU or else in Triton's interpreter."""

from dataclasses import replace

import pytest
import torch

from mmcore_kernels import Visibility, select_kernels
from mmcore_kernels.capture_safety import CaptureSafety
from mmcore_kernels.cuda.fallback import TorchKernels
from mmcore_kernels.packing import plan_packing
from support import kernel_cases
from support.attention_cases import (
    REFERENCE,
    FlashStandIn,
    Paged,
    assert_close,
    check_packed,
    exact,
    ints,
    noise,
)
from support.gpu_device import TOLERANCES, device_and_dtypes, seeded, triton_kernels
from support.kernel_cases import ConvolutionCase, DeltaRuleCase, ExpertsCase, States

DEVICE, DTYPES = device_and_dtypes()
HEAD_SIZES = [64, 80, 96, 104, 128, 256, 20, 7, 160, 512]
HEADS_AND_DTYPES = [  # the interpreter is slow, so there each head size gets one dtype
    (size, dtype)
    for index, size in enumerate(HEAD_SIZES)
    for dtype in (DTYPES if DEVICE.type == "cuda" else [DTYPES[index % len(DTYPES)]])
]


@pytest.fixture
def kernels():
    return triton_kernels()


@pytest.fixture(params=["triton", "torch", *(["flash"] if DEVICE.type == "cuda" else [])])
def attending(request):
    if request.param == "flash":
        pytest.importorskip("flash_attn")
        return select_kernels(DEVICE, "flash")
    return triton_kernels() if request.param == "triton" else TorchKernels(DEVICE, "a test")


@pytest.fixture(params=DTYPES, ids=str)
def dtype(request):
    return request.param


@pytest.mark.parametrize("activation", [None, "silu", "gelu", "gelu_tanh", "quick_gelu"])
@pytest.mark.parametrize("gated", [False, True])
def test_linear(kernels, dtype, activation, gated):
    for seed, (biased, result) in enumerate(
        [(b, r) for b in (0, 1) for r in ("own", "float", "add")]
    ):
        draw = seeded(seed)
        rows, inputs, outputs = draw.randint(1, 5), draw.randint(1, 70), draw.choice([3, 90, 1100])
        x, residual = noise(rows, inputs, dtype=dtype), noise(rows, outputs)
        weight = noise(outputs * (1 + gated), inputs, dtype=dtype) / inputs**0.5
        bias = noise(len(weight), dtype=dtype) if biased else None
        matrix = REFERENCE.pack(exact(weight), exact(bias), gated=gated)
        expected = REFERENCE.linear(exact(x), matrix, activation=activation)
        expected += exact(residual) if result == "add" else 0

        actual = kernels.linear(
            x,
            kernels.pack(weight, bias, gated=gated),
            activation=activation,
            as_float=result == "float",
            add_to=residual if result == "add" else None,
        )

        assert actual.dtype == (dtype if result == "own" else torch.float32)
        assert_close(residual if result == "add" else actual, expected, dtype)


@pytest.mark.parametrize("rows", [0, 1, 65, 769])
def test_linear_on_int8_weights(kernels, dtype, rows):
    for seed, gated in enumerate([False, True]):
        draw = seeded(rows + seed)
        inputs, outputs = draw.choice([7, 128, 200]), draw.choice([3, 300 if rows < 99 else 35])
        x, residual = noise(rows, inputs + 3, dtype=dtype)[:, :inputs], noise(rows, outputs)
        weight = noise(outputs * (1 + gated), inputs, dtype=dtype) / inputs**0.5
        bias = noise(len(weight), dtype=dtype) if gated else None
        matrix = REFERENCE.pack_int8(exact(weight), exact(bias), gated=gated, decoder=True)
        expected = REFERENCE.linear(exact(x), matrix, add_to=exact(residual))

        packed = kernels.pack_int8(weight, bias, gated=gated, decoder=True)

        assert_close(kernels.linear(x, packed, add_to=residual), expected, dtype)


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("width", [5, 128, 1152, 5120])
def test_norm_alone_and_after_adding(kernels, dtype, centred, width):
    rows = seeded(width).randint(2, 11)
    residual = (noise(rows, width + 8) + 3)[:, :width]
    gain, shift = noise(width), noise(width) if centred else None
    x, weight = noise(rows, 16, dtype=dtype), noise(width, 16, dtype=dtype) / 4
    bias = noise(width, dtype=dtype)

    def norm_of(total):
        return REFERENCE.norm(
            total, exact(gain), exact(shift), 0.1, centred=centred, dtype=torch.float32
        )

    for source in residual, residual.to(dtype):
        alone = kernels.norm(source, gain, shift, 0.1, centred=centred, dtype=dtype)
        assert_close(alone, norm_of(exact(source)), dtype)

    total = exact(residual) + exact(x) @ exact(weight).T + exact(bias)
    matrix = kernels.pack(weight, bias)
    normed = kernels.add_and_norm(residual, x, matrix, gain, shift, 0.1, centred=centred)

    assert alone.dtype == normed.dtype == dtype
    assert_close(residual, total, dtype)
    assert_close(normed, norm_of(total), dtype)


@pytest.mark.parametrize("head_dim", HEAD_SIZES)
def test_rotate_changes_only_its_heads_and_pairs(kernels, dtype, head_dim):
    draw = seeded(head_dim)
    rows, heads, pairs = draw.randint(1, 20), draw.randint(1, 5), head_dim // draw.choice([2, 2, 4])
    x, angles = noise(rows, heads + 2, head_dim, dtype=dtype), noise(rows, pairs) * 3
    expected = exact(x)
    REFERENCE.rotate(expected[:, :heads], exact(angles.cos()), exact(angles.sin()))

    kernels.rotate(x[:, :heads], angles.cos(), angles.sin())

    assert_close(x, expected, dtype)


@pytest.mark.parametrize("slots", [[5, -1, 40, 41, -1, 0], [-1, -1], [63]])
@pytest.mark.parametrize(("heads", "head_dim"), [(1, 7), (3, 80), (12, 104)])
def test_write_kv_changes_only_live_slots(attending, dtype, slots, heads, head_dim):
    seeded(0)
    keys, values = noise(len(slots), 2 * heads, head_dim, dtype=dtype).chunk(2, dim=1)
    whole = attending.new_cache(3, heads, head_dim, dtype).normal_()
    expected = exact(whole)
    REFERENCE.write_kv(expected[1:], exact(keys), exact(values), ints(slots).cpu())

    attending.write_kv(whole[1:], keys, values, ints(slots))

    assert torch.equal(exact(whole), expected)


@pytest.mark.parametrize("kind", ["prefill", "decode", "cross"])
@pytest.mark.parametrize(("head_dim", "dtype"), HEADS_AND_DTYPES, ids=str)
def test_paged_attention(attending, dtype, kind, head_dim):
    for seed in range(1 if DEVICE.type == "cpu" else 3):
        draw = seeded(head_dim * 100 + len(kind) * 10 + dtype.itemsize + seed)

        Paged(draw, kind, head_dim, dtype).check(attending, hints=draw.random() < 0.5)


@pytest.mark.parametrize("shape", [(2500, 1), (600, 530)], ids=["decode", "prefill"])
def test_a_long_sequence(attending, shape):
    case = Paged(seeded(2), "prefill", 64, torch.float16, [shape], heads=(1, 1))
    case.window = 0

    case.check(attending)


@pytest.mark.parametrize("window", [0, 24])
def test_a_range_may_end_after_its_query(attending, window):
    """Positions 70 to 149 are an image that attends both ways, and a window counts back."""
    case = Paged(seeded(4), "two_way", 64, torch.float16, [(160, 120), (30, 1)])
    case.window, case.ranges = 0, [(1, 5, 30)]
    for position in range(40, 160):
        start = max(position + 1 - window, 0) if window else 0
        case.ranges.append((0, start, 150 if 70 <= position < 150 else position + 1))

    case.check(attending)


def test_a_mixed_step_padded_to_a_bucket(kernels):
    """As in a graph, the host knows only the bucket's size and the most runs."""
    case = Paged(seeded(5), "prefill", 64, torch.float16, [(90, 1), (70, 21), (40, 1)])
    case.ranges += [(0, 0, 0)] * 9
    case.queries = noise(32, *case.queries.shape[1:], dtype=torch.float16)
    queries, cache, seen, *rest = case.inputs(kernels, hints=False)

    with CaptureSafety(DEVICE):
        padded = replace(seen, longest_run=32)
        actual = kernels.attention(queries, cache, padded, *rest)

    assert_close(actual, REFERENCE.attention(*case.inputs(REFERENCE)), torch.float16)


@pytest.mark.parametrize("card", [(9, 0), (10, 0)], ids=["sm_90", "sm_100"])
def test_programs_that_share_the_values_of_a_wide_head(card):
    case = Paged(seeded(8), "prefill", 512, torch.float16, [(70, 5)], heads=(1, 2))
    case.window = 0

    case.check(triton_kernels(pretended=card), hints=False)


def test_the_longest_run_is_only_a_bound(kernels):
    case = Paged(seeded(7), "cross", 64, torch.float16, [(40, 1)])
    case.ranges, case.longest = [(0, 3, 30)], 8

    case.check(kernels)


def test_ranges_with_gaps_between_them(kernels):
    """The gaps hold NaN, and fall inside blocks of keys and at their edges."""
    case = Paged(seeded(6), "cross", 64, torch.float16, [(300, 6)], heads=(1, 1))
    ranges = (3, 10), (12, 64), (65, 66), (128, 260), (140, 150), (299, 300)
    case.ranges = [(0, *own) for own in ranges]

    case.check(kernels)


def test_a_group_of_heads_too_large_for_one_program(attending):
    Paged(seeded(3), "prefill", 16, torch.float32, [(30, 1), (20, 14)], (1, 20)).check(attending)


@pytest.mark.parametrize("kind", ["prefill", "decode"])
def test_scores_far_from_zero_neither_overflow_nor_vanish(attending, kind):
    for sign in 1, -1:
        case = Paged(seeded(2), kind, 64, torch.float16, [(150, 1 if kind == "decode" else 5)])
        case.keys[..., 0], case.queries[..., 0] = 40, sign * 40

        case.check(attending)


def test_slots_beyond_two_to_the_31_elements(kernels, tmp_path):
    pages, shape = 2**31 // (32 * 2 * 128) + 2, (32, 2, 1, 128)
    if DEVICE.type == "cpu":  # a sparse file, of which one page is touched
        size = pages * 32 * 2 * 128
        cache = torch.from_file(str(tmp_path / "cache"), True, size, dtype=torch.float16)
    else:
        cache = torch.empty(pages, *shape, dtype=torch.float16, device=DEVICE)
    cache, values = cache.view(pages, *shape), noise(2, 1, 128, dtype=torch.float16)
    keys, first = torch.zeros_like(values), (pages - 1) * 32
    expected = torch.stack([exact(values)[0, 0], exact(values).mean(0)[0]])

    kernels.write_kv(cache, keys, values, ints([first, first + 1]))

    assert torch.equal(cache[-1, :2, 1], values)
    for longest in 1, 2:
        seen = Visibility(ints([[pages - 1]]), ints([0, 0]), ints([0, 0]), ints([1, 2]), longest)
        assert_close(kernels.attention(values, cache, seen, 1.0), expected, torch.float16)


@pytest.mark.parametrize(("head_dim", "dtype"), HEADS_AND_DTYPES, ids=str)
def test_packed_attention(attending, dtype, head_dim):
    draw = seeded(head_dim + dtype.itemsize)

    check_packed(attending, draw, head_dim, dtype, masked=draw.random() < 0.5)


@pytest.mark.parametrize("window", [0, 1, 50, 5000])
def test_flash_attn_is_called_as_its_source_requires(window):
    flash = FlashStandIn()
    kernels = triton_kernels(flash)
    case = Paged(seeded(window), "prefill", 80, torch.float16, [(600, 40), (257, 1), (9, 9)])
    case.window = window

    case.check(kernels)
    check_packed(kernels, seeded(window), 104, torch.float16, masked=False)

    assert flash.calls == 2


def test_what_flash_attn_cannot_express_goes_to_triton():
    flash, half = FlashStandIn(), torch.float16
    kernels, shapes = triton_kernels(flash), [(300, 4)]

    Paged(seeded(2), "cross", 64, half, shapes).check(kernels)
    Paged(seeded(2), "prefill", 512, half, [(40, 4)]).check(kernels)
    Paged(seeded(2), "prefill", 20, half, shapes).check(kernels)
    Paged(seeded(2), "prefill", 64, torch.float32, shapes).check(kernels)
    Paged(seeded(2), "prefill", 64, half, shapes).check(kernels, hints=False)
    check_packed(kernels, seeded(2), 64, half, masked=True)

    assert flash.calls == 0


def test_decode_and_vision_attention_can_be_captured(kernels):
    inputs = Paged(seeded(2), "decode", 64, torch.float16, [(40, 1)]).inputs(kernels)
    heads = noise(20, 3, 64, dtype=torch.float16).chunk(3, dim=1)

    with CaptureSafety(DEVICE):
        kernels.attention(*inputs)
        kernels.packed_attention(*heads, plan_packing(kernels, [10, 10]), 0.1)


def test_products_report_progress(kernels):
    reports = []
    kernels.on_progress = lambda: reports.append(1)

    kernels.linear(noise(1, 4), kernels.pack(noise(4, 4)))

    assert len(reports) == 2


@pytest.fixture(params=["triton", "torch"])
def either(request):
    return triton_kernels() if request.param == "triton" else TorchKernels(DEVICE, "a test")


def test_gates_and_added_norms(kernels, dtype):
    for seed in range(8):
        kernel_cases.check_gate(kernels, seeded(seed), dtype, TOLERANCES[dtype])
        kernel_cases.check_add_normalised(kernels, seeded(seed), dtype)


def test_routes(either):
    for seed in range(6):
        kernel_cases.check_route(either, seeded(seed))
    kernel_cases.check_route_of_ties_and_nans(either)


# Rows, width, hidden width, experts and top-k. The last has tall tiles, several for an expert.
@pytest.mark.parametrize("shape", [(1, 150, 40, 11, 3), (9, 20, 140, 4, 2), (90, 70, 9, 3, 2)])
def test_experts(either, dtype, shape):
    seeded(0)

    ExpertsCase(either, dtype, *shape).check(TOLERANCES[dtype], "gelu_tanh")
    ExpertsCase(either, dtype, *shape, "int8_fine").check_int8()


def test_experts_with_more_pairs_than_are_sorted_at_once(kernels):
    seeded(0)

    ExpertsCase(kernels, torch.float16, 600, 16, 16, 3, 2).check(TOLERANCES[torch.float16])


@pytest.mark.parametrize(("channels", "taps"), [(520, 4), (7, 2), (30, 6)])
def test_convolve(either, dtype, channels, taps):
    draw, case = seeded(taps), ConvolutionCase(either, dtype, [37, 1, 4], channels, taps)

    for sizes in [1, 2, 18], [40]:
        kernel_cases.assert_near(case.run(draw, sizes), case.expected(), TOLERANCES[dtype])


@pytest.mark.parametrize("shape", [(1, 2, 128, 40), (2, 2, 5, 3)])
def test_delta_rule(either, dtype, shape):
    draw, case = seeded(1), DeltaRuleCase(either, dtype, [70, 2, 3], *shape)

    for sizes in [1, 35], [70]:
        kernel_cases.assert_near(case.run(draw, sizes), case.expected(), TOLERANCES[dtype])


@pytest.mark.parametrize(("card", "key_dim"), [((9, 0), 256), ((10, 0), 128)], ids=str)
def test_delta_rule_in_the_chunks_of_newer_cards(card, key_dim):
    draw, half = seeded(1), torch.float16
    case = DeltaRuleCase(triton_kernels(pretended=card), half, [40, 2], 1, 1, key_dim, 24)

    kernel_cases.assert_near(case.run(draw, [40]), case.expected(), TOLERANCES[half])


def test_state_beyond_two_to_the_31_elements(kernels, tmp_path):
    seeded(0)
    shape = 2**31 // 1024 + 3, 1024
    if DEVICE.type == "cpu":  # a sparse file, of which two blocks are touched
        memory = torch.from_file(str(tmp_path / "state"), True, shape[0] * shape[1]).view(shape)
    else:
        memory = torch.empty(shape, device=DEVICE)
    for case in (
        ConvolutionCase(kernels, torch.float32, [4], 8, 3),
        DeltaRuleCase(kernels, torch.float32, [4], 1, 1, 4, 4),
    ):
        states = States(DEVICE, 1, *case.state_shape)
        states.memory, states.tables = memory, states.tables + len(memory) - 3

        results = [case.step(rows, states.step({0: len(rows)})) for rows in ([0, 1], [2], [3])]

        kernel_cases.assert_near(torch.cat(results), case.expected(), 3e-5)


def test_experts_and_recurrent_layers_can_be_captured(kernels):
    experts = ExpertsCase(kernels, torch.float16, 2, 16, 16, 4, 2)
    cases = (
        ConvolutionCase(kernels, torch.float16, [1, 1], 8, 4),
        DeltaRuleCase(kernels, torch.float16, [1, 1], 1, 2, 8, 8),
    )
    states = [States(DEVICE, 2, *case.state_shape).step({0: 1, 1: 1}) for case in cases]

    with CaptureSafety(DEVICE):
        kernels.route(experts.logits, 2, renormalise=True)
        kernels.gate(experts.run(), experts.x, "sigmoid")
        for case, state in zip(cases, states, strict=True):
            case.step(slice(None), state)
