"""--quantization int8 on generated weights. tests/kernels checks its accuracy on real ones."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from mmcore import LLM, StartupError
from support.chats import greedy, logprobs_of, picture, user
from support.checkpoints import write_text_model
from support.reference import chosen

CHATS = [[user(picture(1), "What is it?")], [user("Hello")], [user(picture(2), picture(3))]]


def answers(llm, chats):
    return [logprobs_of(result.outputs[0]) for result in llm.chat(chats, greedy(logprobs=0))]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("backend", ["", "reference"])
def test_logprobs_move_a_little(tmp_path, monkeypatch, backend, tied):
    monkeypatch.setenv("MMCORE_CPU_ISA", backend)
    folder, ids = write_text_model(tmp_path, tie_word_embeddings=tied), list(range(5, 70))
    with torch.inference_mode():
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        logits = model(torch.tensor([ids])).logits[0, :-1]
    llm = LLM(folder, dtype="float32", quantization="int8")

    [result] = llm.generate({"prompt_token_ids": ids}, greedy(1, prompt_logprobs=0))

    ours = [s[t].logprob for t, s in zip(ids[1:], result.prompt_logprobs[1:], strict=True)]
    error = np.abs(np.subtract(ours, chosen(ids[1:], logits.log_softmax(-1)))).mean()
    assert 1e-4 < error / float(logits.std()) < 0.05


def test_an_answer_does_not_depend_on_the_batch_the_chunks_or_the_graph(vision_model):
    settings = {"dtype": "float32", "quantization": "int8"}
    alone = LLM(vision_model, **settings, enforce_eager=True, max_num_batched_tokens=7)
    batched = LLM(vision_model, **settings)

    assert batched._frontend.worker_info.graphs["decode"] == "captured"
    assert answers(batched, CHATS) == [answers(alone, [chat])[0] for chat in CHATS]


def test_another_method_is_refused_by_name(text_model):
    with pytest.raises(StartupError, match=r"quantization is 'awq'.*Choose from int8"):
        LLM(text_model, quantization="awq")
