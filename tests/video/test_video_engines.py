"""Video with an adapter, on two ranks, and across a restart of the engine."""

import json
import shutil

import pytest
from torch import nn
from transformers import AutoModelForImageTextToText

from mmcore import LLM
from support.adapters import merged, write_adapter
from support.chats import greedy, logprobs_of, user
from support.processes import engines_of
from support.videos import CONTEXT, QWEN, animation, frames, video_part

pytestmark = pytest.mark.slow


def test_an_adapter_on_two_ranks_answers_as_the_merged_weights_do(tmp_path):
    model, folder = AutoModelForImageTextToText.from_pretrained(QWEN).float(), tmp_path / "merged"
    adapter = write_adapter(model, tmp_path / "adapter", 1, kinds=(nn.Linear, nn.Conv3d))
    shutil.copytree(QWEN, folder)
    with merged(model, adapter):
        model.save_pretrained(folder)
    chat = [user(video_part(animation(frames(6))), "What happens?")]
    settings = {"dtype": "float32", "max_model_len": CONTEXT, "enforce_eager": True}

    def scores(llm, request=None):
        [result] = llm.chat(chat, greedy(4, logprobs=0), False, request)
        return logprobs_of(result.outputs[0])

    expected = pytest.approx(scores(LLM(str(folder), **settings)), abs=5e-4)
    llm = LLM(str(QWEN), enable_lora=True, tensor_parallel_size=2, **settings)

    assert scores(llm) != expected
    assert scores(llm, adapter.request) == expected


def test_a_stream_about_a_video_goes_on_after_the_engine_dies(video_server):
    body = {"messages": [user(video_part(animation(frames(8))), "What happens?")]}
    body |= {"max_tokens": 700, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    [expected] = video_server.post("/v1/chat/completions", **body).json()["choices"]
    [engine] = engines_of(video_server.process.pid)

    with video_server.http.stream(
        "POST", "/v1/chat/completions", json=body | {"stream": True}
    ) as s:
        chunks = (json.loads(line[6:]) for line in s.iter_lines() if line.startswith("data: {"))
        first = next(chunks)
        engine.kill()
        choices = [choice for chunk in (first, *chunks) for choice in chunk["choices"]]

    tokens = [token for choice in choices for token in choice.get("token_ids") or ()]
    assert tokens == expected["token_ids"]
    assert engines_of(video_server.process.pid) != [engine]
