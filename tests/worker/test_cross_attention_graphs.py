"""Decode graphs with and without cross-attention, on Mllama."""

import pytest

from mllama_answers import GOLDENS, TINY, answers, assert_golden, assert_same
from mmcore import LLM
from mmcore.worker.graphs import DecodeGraphs
from support.chats import logprobs_of


@pytest.fixture(scope="module")
def engine():
    return LLM(str(TINY), dtype="float32")


@pytest.fixture(scope="module")
def plain_engine():
    return LLM(str(TINY), dtype="float32", enforce_eager=True, enable_prefix_caching=False)


@pytest.mark.parametrize(
    ("names", "graphs"),
    [
        (["text_only", "text_system_multi_turn"], {False}),
        (["text_only", "wide_900x260", "text_system_multi_turn"], {True}),
        (["wide_900x260", "tall_230x810", "two_images"], {True}),
    ],
    ids=["no images", "some images", "only images"],
)
def test_a_replayed_graph_equals_eager(engine, plain_engine, monkeypatch, names, graphs):
    eager = assert_golden(plain_engine, *names)
    assert_golden(engine, *names)  # with their images encoded, all requests decode together
    replay, full_batches = DecodeGraphs.replay, set()

    def watched(self, size, rows):
        _, cross = self._buffers.groups_in_use
        full_batches.update([cross] if rows == len(names) else [])
        return replay(self, size, rows)

    monkeypatch.setattr(DecodeGraphs, "replay", watched)

    assert_same(assert_golden(engine, *names), eager)
    assert full_batches == graphs


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bit_types_stay_near_the_goldens(dtype):
    llm, case = LLM(str(TINY), dtype=dtype), GOLDENS["tall_230x810"]

    [output] = answers(llm, case["messages"], 4)[0].outputs

    assert llm._frontend.worker_info.graphs["decode"] == "captured"
    assert output.token_ids == case["output_token_ids"][:4]
    assert logprobs_of(output) == pytest.approx(case["output_logprobs"][:4], abs=0.15)
