"""In a prefill, the last layer stores every row's keys, and does the rest only for sampled rows."""

import pytest

from mmcore import LLM
from mmcore_kernels.cpu.kernels import CpuKernels
from support.chats import greedy, logprobs_of
from support.gpu_goldens import PLUGINS, VARIED


@pytest.mark.parametrize("family", ["qwen2_vl", "gemma3"])  # Gemma has windows and post-norms
def test_fewer_rows_attend_and_the_answers_keep_their_bits(family, monkeypatch):
    golden, rows, attention = PLUGINS / VARIED[family], [], CpuKernels.attention
    settings = {"enable_prefix_caching": False, "speculative_config": "none", "enforce_eager": True}
    llm = LLM(str(golden.parent), dtype="float32", max_num_batched_tokens=20, **settings)
    prompts = [{"prompt_token_ids": list(range(10, 10 + length))} for length in (50, 7, 1)]

    def counting(self, queries, *arguments):
        rows.append(len(queries))
        return attention(self, queries, *arguments)

    def run(**fields):
        rows.clear()
        results = llm.generate(prompts, greedy(1, logprobs=0, **fields), use_tqdm=False)
        return [logprobs_of(result.outputs[0]) for result in results], sum(rows)

    monkeypatch.setattr(CpuKernels, "attention", counting)
    (narrowed, fewer), (whole, every) = run(), run(prompt_logprobs=0)

    assert narrowed == whole
    assert every - fewer == 49 + 6
