"""Quantising, adapters, drafts, sampling, video and crowds, each against transformers."""

import re

import numpy as np
import pytest
import torch

from gpu_check import models, rounding, videos
from gpu_check.check_families import each_dtype, stored_golden
from gpu_check.engines import DRY, DTYPES, HALF, Engine
from gpu_check.engines import no_warnings as no_warnings
from gpu_check.goldens import GOLDENS
from mmcore import LLM, SamplingParams
from mmcore.sampling_params import StructuredOutputsParams
from mmcore.testing import greedy, logprobs_of, message
from mmcore.worker import sampler
from support.checkpoints import SPECIALS
from support.gpu_adapted import quantised_model_and_cases
from support.gpu_goldens import PLUGINS


@pytest.fixture
def gpu_layouts(monkeypatch):
    """A CPU's own kernels quantise in other ways, so a dry run takes the torch reference."""
    monkeypatch.setenv("MMCORE_CPU_ISA", "reference")
    monkeypatch.setenv("MMCORE_FP8_MATMUL", "0")  # it rounds activations, and has its own tests


@pytest.mark.parametrize("quantization", ["int8", "int4"])
@pytest.mark.parametrize("dtype", ["float32"] if DRY else DTYPES)
def test_weights_are_quantised_as_they_load(quantization, dtype, tmp_path, gpu_layouts):
    model = models.losslessly_quantisable(tmp_path, quantization)
    engine = Engine(model.folder, dtype, quantization=quantization)

    engine.check(model.cases, model.rounding_in(dtype), times=3)

    assert engine.info.quantization == quantization
    engine.assert_graphs_were_used(encoder=True)


@each_dtype
def test_published_formats_and_adapters_share_graphs(dtype, tmp_path, gpu_layouts):
    folder, cases = quantised_model_and_cases(tmp_path)
    floats = models.Model(tmp_path / "floats", models.CHATS)
    engine = Engine(folder, dtype, enable_lora=True)

    engine.check(cases, floats.rounding_in(dtype), times=3)

    engine.assert_graphs_were_used()


def assert_drafted(engine, source):
    drafts = engine.scheduler.drafts
    assert source in engine.info.draft_sources
    assert 0 < drafts.accepted_tokens < drafts.draft_tokens
    if engine.has_graphs:
        assert engine.replayed["decode"] == engine.steps["decode"]


@pytest.mark.parametrize("family", ["qwen3_5"] if DRY else ["qwen3_5", "gemma4_small", "mllama"])
@each_dtype
def test_a_model_drafts_for_itself(family, dtype, monkeypatch):
    folder, cases = stored_golden(family, monkeypatch)
    engine = Engine(folder, dtype, speculative_config={"method": "self", "adaptive": False})

    engine.check(cases, rounding.stored(family), times=1)

    assert_drafted(engine, "self")


def test_a_multi_token_head_drafts(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(PLUGINS / "qwen3_5/tests")
    from qwen3_5_checkpoints import write_checkpoint

    model = models.Model(write_checkpoint(tmp_path, head=True), models.TEXT_CHATS, tokens=24)
    engine = Engine(model.folder, speculative_config={"method": "mtp", "adaptive": False})

    engine.check(model.cases, times=1)

    assert_drafted(engine, "mtp")


def test_the_default_settings_serve_a_crowd(tmp_path):
    """More requests than places, so the largest graphs replay. Drafts come as they pay."""
    model = models.smolvlm(tmp_path)
    usual = dict.fromkeys(["max_num_seqs", "max_num_batched_tokens", "speculative_config"])
    engine = Engine(model.folder, **{} if DRY else usual)

    engine.check(model.cases, times=3 if DRY else 100)

    assert engine.replayed["decode"] or not engine.has_graphs


def test_preempted_requests_answer_the_same(tmp_path):
    """Blocks change hands while steps are in flight."""
    chats = {str(n): [message("user", f"fox {n}")] for n in range(1, 3 if DRY else 7)}
    model = models.Model(models.smolvlm(tmp_path).folder, chats, tokens=70)
    small = {"kv_cache_memory_bytes": None, "max_model_len": 128, "language_model_only": True}
    pages = -(-128 // Engine(model.folder, **small).info.capacity.block_size)
    engine = Engine(model.folder, **small, num_gpu_blocks_override=pages + 1)

    engine.check(model.cases)

    assert engine.scheduler.preemptions


def test_seeded_sampling_gives_a_cpus_tokens(tmp_path, monkeypatch):
    monkeypatch.setenv("MMCORE_CPU_ISA", "reference")
    params = [
        greedy(9, logprobs=2, temperature=0.9, top_p=0.8, seed=1, repetition_penalty=1.3),
        greedy(5, logprobs=0, prompt_logprobs=1, logit_bias={7: 2}),
        greedy(12, logprobs=2, temperature=1, top_k=9, min_p=0.1, seed=2, frequency_penalty=1),
        greedy(9, logprobs=1, allowed_token_ids=[2, 70, 80], min_tokens=4, presence_penalty=2),
        greedy(20, logprobs=0, temperature=1.2, top_k=1, repetition_penalty=1.5),  # no seed
    ] * 4
    folder, chats = str(models.smolvlm(tmp_path).folder), [*models.CHATS.values()] * 5

    results = Engine(folder).llm.chat(chats, params, use_tqdm=False)

    on_a_cpu = LLM(folder, device="cpu", dtype="float32", max_num_seqs=4)
    for ours, expected in zip(results, on_a_cpu.chat(chats, params, use_tqdm=False), strict=True):
        assert ours.outputs[0].token_ids == expected.outputs[0].token_ids
        wanted = pytest.approx(logprobs_of(expected.outputs[0]), abs=0.002)
        assert logprobs_of(ours.outputs[0]) == wanted


def test_unseeded_tokens_come_as_often_as_transformers_expects(tmp_path):
    model, count = models.smolvlm(tmp_path), 64 if DRY else 2048
    chat, params = models.CHATS["text"], greedy(1, temperature=0.5, top_k=4)
    likeliest = model.reference.logprobs(model.reference.inputs(chat))[-1].topk(4)
    shares = (likeliest.values / 0.5).softmax(0)

    engine = Engine(model.folder, max_num_seqs=64)
    results = engine.llm.chat([chat] * count, params, use_tqdm=False)

    drawn = torch.tensor([result.outputs[0].token_ids for result in results])
    found = (drawn == likeliest.indices).sum(0)
    assert found.sum() == count
    # Five standard deviations, which chance passes once in a million times.
    assert ((found - count * shares).abs() < 5 * (count * shares * (1 - shares)).sqrt() + 1).all()


class _AlternatingMasks:
    """Stands in for llguidance. Odd and even tokens take turns, so a mask needs the last token."""

    def __init__(self, width):
        self._width = width

    def begin_step(self):
        pass

    def allowed(self, request_id, constraint, output, may_end):
        return np.packbits(_may_follow(output, self._width).numpy(), bitorder="little")


def _may_follow(output, width):
    ids = torch.arange(width)
    return (ids >= len(SPECIALS)) & (ids % 2 != (output[-1] % 2 if output else 0))


def test_a_mask_follows_the_token_in_flight(tmp_path, monkeypatch):
    model, expected = models.smolvlm(tmp_path), []
    for inputs in map(model.reference.inputs, models.CHATS.values()):
        expected.append(answer := [])
        while len(answer) < 10:
            row = model.reference.logprobs(inputs, answer)[-1]
            answer.append(int(row.where(_may_follow(answer, len(row)), -torch.inf).argmax()))
    engine = Engine(model.folder)
    monkeypatch.setattr(sampler, "constraint_of", lambda params: "alternating")
    monkeypatch.setattr(engine.runner._sampler, "_masks_of", _AlternatingMasks)

    results = engine.llm.chat([*models.CHATS.values()] * 3, greedy(10), use_tqdm=False)

    assert [list(result.outputs[0].token_ids) for result in results] == expected * 3


def test_a_grammar_holds(tmp_path):
    pytest.importorskip("llguidance", reason="a real grammar needs llguidance")
    pattern = "([a-f][0-9]){6}"
    params = SamplingParams(
        max_tokens=20, structured_outputs=StructuredOutputsParams(regex=pattern)
    )
    engine = Engine(models.smolvlm(tmp_path).folder, HALF)

    results = engine.llm.chat([*models.CHATS.values()] * 3, params, use_tqdm=False)

    assert all(re.fullmatch(pattern, result.outputs[0].text) for result in results)


@pytest.mark.parametrize("family", videos.FAMILIES)
@each_dtype
def test_a_video_in_memory_is_answered_as_transformers_does(family, dtype):
    engine = Engine(GOLDENS[family].parent, dtype)

    engine.check(*videos.stored(family), times=2 if DRY else 6)

    engine.assert_graphs_were_used()
