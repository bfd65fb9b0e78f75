"""What most else rests on: the back end, capture, one whole model, and steps that never wait."""

from dataclasses import replace

import pytest
import torch

import generated_pixtral
from gpu_check import models, rounding
from gpu_check.engines import DEVICE, DRY, DTYPES, HALF, TRITON, Engine, needs_gpu
from gpu_check.engines import no_warnings as no_warnings
from mmcore.testing import greedy, message, random_image
from mmcore_kernels import CaptureError, select_kernels

needs_triton = pytest.mark.skipif(not TRITON, reason="needs a GPU that Triton serves")


def test_published_widths_answer_as_transformers_does(tmp_path):
    """Two layers of Pixtral-12B. Only shapes this large reach the fastest kernels and tiles."""
    narrowed = replace(generated_pixtral.PUBLISHED, vocabulary=16384, tower_layers=4)
    sizes = generated_pixtral.TOY if DRY else narrowed
    generated_pixtral.write(tmp_path, "bf16", 2, sizes, tekken=False)
    words = generated_pixtral.words(150 if DRY else 2500)
    chats = {
        "short": [message("user", " ".join(words[:20]))],
        "long": [message("user", " ".join(words))],
        "photo": [message("user", random_image(1, (1024, 768)), "What is this?")],
        "two": [message("user", random_image(2, (300, 200)), random_image(3, (90, 400)), "Which?")],
    }
    model = models.Model(tmp_path, chats)
    rounding.move(model.reference, DEVICE)
    cases, theirs = model.cases, model.rounding_in(HALF)
    del model
    torch.cuda.empty_cache()
    large = {"max_num_batched_tokens": 4096, "max_num_seqs": 3, "max_model_len": 4096}

    engine = Engine(tmp_path, HALF, **{"max_model_len": 1024} if DRY else large)
    engine.check(cases, theirs, times=3)

    engine.assert_graphs_were_used(mixed=False)  # these prompts may all be too long for a graph


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_small_model_answers_from_its_graphs(dtype, tmp_path):
    model = models.smolvlm(tmp_path)
    engine = Engine(model.folder, dtype)

    engine.check(model.cases, model.rounding_in(dtype), times=4)

    engine.assert_graphs_were_used(encoder=True)


@needs_triton
def test_no_start_up_probe_falls_back(caplog, record_property):
    kernels = select_kernels(DEVICE, dtype=getattr(torch, HALF))
    record_property("figure", f"Back end: {kernels.description}")

    assert kernels.name == "cuda"
    assert not caplog.messages, kernels.attention_paths
    assert getattr(torch, HALF) in kernels._accumulating or torch.__version__ < "2.10"


@needs_gpu
def test_a_failed_capture_leaves_the_device_usable():
    kernels, x = select_kernels(DEVICE), torch.ones(4, device=DEVICE)

    def waiting():
        torch.cuda.current_stream().synchronize()  # which only CUDA's own capture can see
        return x + 1

    with pytest.raises(CaptureError):
        kernels.capture(waiting, 4)

    assert torch.rand(4, device=DEVICE).max() < 1
    if TRITON:
        graph = kernels.capture(lambda: x + 1, 4)
        x.fill_(2)
        assert graph.replay(4).tolist() == [3] * 4


@needs_triton
def test_a_launch_never_waits(tmp_path):
    engine = Engine(models.smolvlm(tmp_path).folder, HALF)
    launch = engine.runner.launch

    def watched(plan):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return launch(plan)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    engine.runner.launch, chats = watched, [*models.CHATS.values()] * 3
    sampled = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.2, "logprobs": 2}
    params = [greedy(6 + n, **sampled, seed=n % 2 or None) for n in range(len(chats))]
    results = engine.llm.chat(chats, params, use_tqdm=False)

    assert [result.error for result in results] == [None] * len(chats)
    engine.assert_graphs_were_used(encoder=True)
