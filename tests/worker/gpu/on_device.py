"""What `make gpu-check` asks of the device. A dry run asks a little of it of the CPU."""

import os
from importlib.util import find_spec

import pytest
import torch

from mmcore import LLM
from mmcore_kernels import CaptureError, Visibility, select_kernels
from mmcore_kernels.reference import ReferenceKernels
from support.adapters import check_cases
from support.chats import greedy, logprobs_of, picture, user
from support.gpu_adapted import quantised_model_and_cases
from support.gpu_goldens import (
    FAMILIES,
    assert_answers,
    capture_few_shapes,
    checkpoint_and_cases,
    expected_graphs,
)

DRY = os.environ.get("MMCORE_DRY_RUN") == "1"
CPU = torch.device("cpu")
DEVICE = CPU if DRY else torch.device("cuda", 0)
# A few units in the last place of results near 1; the reference computes in float32.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
SETTINGS = {"device": DEVICE.type, "max_num_seqs": 8, "kv_cache_memory_bytes": 64 << 20}
needs_gpu = pytest.mark.skipif(DRY, reason="needs a GPU")


@pytest.fixture(scope="module")
def kernels():
    return select_kernels(DEVICE)


@pytest.fixture(params=TOLERANCE, ids=str)
def dtype(request):
    if request.param == torch.bfloat16 and not DRY and torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("this card has no bfloat16")
    return request.param


def assert_equals_reference(kernels, dtype, compute):
    def results(backend, own_dtype):
        generator = torch.Generator().manual_seed(0)

        def noise(*shape, scale=1.0):
            values = (scale * torch.randn(shape, generator=generator)).to(dtype)
            return values.to(backend.device, own_dtype)

        return [x.float().cpu() for x in compute(backend, noise)]

    ours, expected = results(kernels, dtype), results(ReferenceKernels(CPU), torch.float32)
    torch.testing.assert_close(ours, expected, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


def test_row_kernels_equal_the_reference(kernels, dtype):
    def compute(k, noise):
        x, weight, bias = noise(37, 200), noise(200).float(), noise(200).float()
        for centred in (False, True):
            own_bias = bias if centred else None
            yield k.norm(x.float(), weight, own_bias, 1e-5, centred=centred, dtype=x.dtype)
        for activation in (None, "silu", "gelu", "gelu_tanh", "quick_gelu"):
            gated = activation == "silu"
            matrix = k.pack(noise(144, 200, scale=0.05).cpu(), noise(144).cpu(), gated=gated)
            yield k.linear(x, matrix, activation=activation)
        yield k.linear(x, matrix, add_to=noise(37, 144).float())
        yield k.embed(torch.tensor([143, 0, 5], dtype=torch.int32, device=k.device), matrix)
        heads, angles = noise(37, 6, 96), noise(37, 48).float()
        k.rotate(heads[:, :4], angles.cos(), angles.sin())
        yield heads

    assert_equals_reference(kernels, dtype, compute)


@pytest.mark.parametrize(
    ("head_dim", "kv_heads", "window"),
    [(64, 2, 0), (80, 8, 0), (96, 8, 50), (104, 8, 0), (128, 2, 0)],
)
def test_attention_equals_the_reference(kernels, dtype, head_dim, kv_heads, window):
    lengths = [700, 1, 133]
    kinds = {
        "prefill": [(s, p + 1) for s, n in enumerate(lengths) for p in range(n // 2, n)],
        "two-way": [(s, n) for s, n in enumerate(lengths) for _ in range(min(n, 70))],
        "decode": list(enumerate(lengths)),
        "cross": [(0, 700), (1, 0), (2, 100)],
    }

    def compute(k, noise):
        def ints(values):
            return torch.tensor(values, dtype=torch.int32, device=k.device)

        size, each = k.page_size, -(-max(lengths) // k.page_size)
        table = [[3 * page + s for page in reversed(range(each))] for s in range(3)]
        slots = [table[s][p // size] * size + p % size for s in range(3) for p in range(lengths[s])]
        keys, values = noise(2, len(slots), kv_heads, head_dim)
        cache = k.new_cache(3 * each, kv_heads, head_dim, keys.dtype)
        k.write_kv(cache, keys, values, ints(slots))
        for rows in kinds.values():
            sequences, stops = zip(*rows, strict=True)
            longest = max(map(sequences.count, range(3)))
            seen = Visibility(ints(table), ints(sequences), ints(stops) * 0, ints(stops), longest)
            yield k.attention(noise(len(rows), 8, head_dim), cache, seen, head_dim**-0.5, window)

    assert_equals_reference(kernels, dtype, compute)


@pytest.mark.parametrize("family", FAMILIES)
def test_goldens_pass_with_graphs_on(kernels, family, tmp_path, monkeypatch, caplog):
    if family == "pixtral_native" and not find_spec("mistral_common"):
        pytest.skip("Pixtral's own format needs mistral-common")
    folder, cases = checkpoint_and_cases(family, tmp_path, few=DRY)
    if DRY:
        capture_few_shapes(monkeypatch)
    llm = LLM(folder, dtype="float32", **SETTINGS)

    assert_answers(llm, cases)
    if not kernels.can_capture:
        pytest.skip(f"the goldens pass, but the {kernels.name} back end has no graphs")
    assert llm._frontend.worker_info.graphs == expected_graphs(family), caplog.text


def test_a_quantised_model_and_its_adapters_share_graphs(kernels, tmp_path, caplog):
    folder, cases = quantised_model_and_cases(tmp_path)
    llm = LLM(folder, dtype="float32", enable_lora=True, **SETTINGS)

    check_cases(llm, cases, tolerance=0.002)
    if not kernels.can_capture:
        pytest.skip(f"the answers are right, but the {kernels.name} back end has no graphs")
    assert llm._frontend.worker_info.graphs == expected_graphs("smolvlm"), caplog.text


def test_int4_answers_in_the_default_dtype_as_in_float32(kernels, vision_model, caplog):
    """The first token, since a near tie may part the two after it."""
    chats, params = [[user(picture(n), "fox")] for n in range(3)], greedy(3, logprobs=0)
    logprobs = []
    for dtype in "auto", "float32":
        llm = LLM(vision_model, quantization="int4", dtype=dtype, **SETTINGS)
        logprobs.append([logprobs_of(result.outputs[0])[0] for result in llm.chat(chats, params)])
        captured = llm._frontend.worker_info.graphs["decode"] == "captured"
        assert captured == kernels.can_capture, caplog.text

    assert logprobs[0] == pytest.approx(logprobs[1], abs=0.15)


@needs_gpu
def test_a_failed_capture_leaves_the_device_usable(kernels):
    x = torch.ones(4, device=DEVICE)

    def waiting():
        torch.cuda.current_stream().synchronize()  # which only CUDA's own capture can see
        return x + 1

    with pytest.raises(CaptureError):
        kernels.capture(waiting, 4)

    assert torch.rand(4, device=DEVICE).max() < 1
    if kernels.can_capture:
        graph = kernels.capture(lambda: x + 1, 4)
        x.fill_(2)
        assert graph.replay(4).tolist() == [3] * 4


@needs_gpu
def test_in_the_default_dtype_a_launch_never_waits(kernels, vision_model, monkeypatch, caplog):
    if not kernels.can_capture:
        pytest.skip(f"the {kernels.name} back end reads on the host")
    llm = LLM(vision_model, **SETTINGS)
    runner = llm.llm_engine._steps.core._runner
    launch = runner.launch

    def watched(plan):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return launch(plan)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(runner, "launch", watched)
    params = greedy(temperature=0.8, top_p=0.9, repetition_penalty=1.2, logprobs=2)
    results = llm.chat([[user(picture(n), "fox")] for n in range(3)], params)

    assert llm._frontend.worker_info.graphs == expected_graphs("smolvlm")
    assert [result.error for result in results] == [None] * 3
    assert "failed" not in caplog.text
