"""The built-in plugin against transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from mmcore import LLM
from mmcore.testing import transformers_answer
from support.chats import greedy, logprobs_of
from support.checkpoints import write_text_model

ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 256, "rope_theta": 5000.0}
VARIANTS = {
    "plain": {},
    "tied and sharded": {"tie_word_embeddings": True, "shard_size": "100KB"},
    "biases": {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"},
    "wide heads": {"head_dim": 40, "num_key_value_heads": 1},
    "linear rope": {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}},
    "llama3 rope": {
        "rope_parameters": {
            "rope_type": "llama3",
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            **ORIGINAL,
        }
    },
    "yarn rope": {"rope_parameters": {"rope_type": "yarn", **ORIGINAL}},
    "long rope": {
        "rope_parameters": {
            "rope_type": "longrope",
            "short_factor": [1.5] * 6,
            "long_factor": [1, 2, 3, 4, 5, 6],
            **ORIGINAL,
        }
    },
    "sliding window": {"architecture": "Mistral", "sliding_window": 37},
    "no window": {"architecture": "Mistral", "sliding_window": None},
}


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_greedy_tokens_and_logprobs_equal_transformers(tmp_path, monkeypatch, variant, backend):
    if backend == "reference":
        monkeypatch.setenv("MMCORE_CPU_ISA", "reference")
    folder = write_text_model(tmp_path, **VARIANTS[variant])
    prompt = torch.randint(50, 384, (1, 300), generator=torch.Generator().manual_seed(0))
    ids, logprobs = transformers_answer(
        AutoModelForCausalLM.from_pretrained(folder), {"input_ids": prompt}, 30
    )
    llm = LLM(folder, dtype=torch.float32, max_num_batched_tokens=70)

    [result] = llm.generate({"prompt_token_ids": prompt[0].tolist()}, greedy(30, logprobs=0))

    assert result.outputs[0].token_ids == ids
    assert logprobs_of(result.outputs[0]) == pytest.approx(logprobs, abs=2e-4)


def test_a_window_lets_long_answers_share_a_cache_that_could_hold_only_one_whole(tmp_path):
    folder = write_text_model(tmp_path, **VARIANTS["sliding window"])
    reference = AutoModelForCausalLM.from_pretrained(folder)
    prompts = torch.randint(50, 384, (3, 70), generator=torch.Generator().manual_seed(0))
    llm = LLM(folder, dtype="float32", num_gpu_blocks_override=12, device="cpu")

    results = llm.generate(prompts.tolist(), greedy(200, logprobs=0))
    history = [*results[-1].prompt_token_ids, *results[-1].outputs[0].token_ids]
    results += llm.generate([history], greedy(20, logprobs=0))

    assert llm.llm_engine._steps.core.scheduler.preemptions == 0
    assert results[-1].num_cached_tokens == 256
    for result in results:
        [answer], inputs = result.outputs, {"input_ids": torch.tensor([result.prompt_token_ids])}
        ids, logprobs = transformers_answer(reference, inputs, len(answer.token_ids))
        assert answer.token_ids == ids
        assert logprobs_of(answer) == pytest.approx(logprobs, abs=2e-4)


def test_prompt_logprobs_and_alternatives_equal_transformers(text_model):
    prompt = list(range(50, 200))
    logits = AutoModelForCausalLM.from_pretrained(text_model)(torch.tensor([prompt])).logits
    llm = LLM(text_model, dtype="float32", max_num_batched_tokens=100)
    llm.generate([prompt], greedy(1))  # a cached prefix must not shorten the scores

    [result] = llm.generate([prompt], greedy(1, prompt_logprobs=3, logprobs=3))

    assert result.prompt_logprobs[0] is None
    scores = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
    tokens = [*prompt[1:], *result.outputs[0].token_ids]
    for token, scored, row in zip(tokens, scores, logits[0].detach().log_softmax(-1), strict=True):
        order = row.argsort(descending=True).tolist()
        assert set(scored) == {token, *order[:3]}
        assert scored[token].rank == order.index(token) + 1
        assert [s.logprob for s in scored.values()] == pytest.approx(
            row[[*scored]].tolist(), abs=1e-4
        )


@pytest.mark.slow
def test_real_weights_chat_as_in_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    inputs = AutoTokenizer.from_pretrained(name).apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    ids, _ = transformers_answer(
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), inputs, 32
    )

    [result] = LLM(name, dtype="float32").chat(messages, greedy(32))

    assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
    assert result.outputs[0].token_ids == ids
