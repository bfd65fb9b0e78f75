"""A GPU's way of sampling inside a CPU's engine, where the logits are the same in any batch."""

from functools import partial
from itertools import count

import pytest

from mmcore import LLM, SamplingParams, StructuredOutputsParams
from mmcore.worker import startup
from mmcore.worker.sampler import Sampler

SETTINGS = {"dtype": "float32", "max_num_seqs": 4, "max_model_len": 128}
PROMPTS = ["the quick brown fox " * 4, "a dog", "the", "fox fox fox"]


def answers(llm, seed=1):
    long = partial(SamplingParams, seed=seed, max_tokens=40, ignore_eos=True)
    letters = StructuredOutputsParams(regex="[a-z ]{30,60}")
    params = [
        long(n=3, top_p=0.9, repetition_penalty=1.5),
        long(temperature=0, frequency_penalty=1, allowed_token_ids=[*range(60, 70)]),
        long(top_k=9, presence_penalty=2, structured_outputs=letters),
        long(min_p=0.05, logit_bias={70: 3}, min_tokens=20),
    ]
    return [[one.token_ids for one in result.outputs] for result in llm.generate(PROMPTS, params)]


@pytest.fixture(scope="module")
def expected(text_model):
    return answers(LLM(text_model, speculative_config="none", **SETTINGS))


@pytest.fixture
def batched(text_model, monkeypatch):
    monkeypatch.setattr(startup, "Sampler", partial(Sampler, rows_at_once=64))
    return partial(LLM, text_model, **SETTINGS)


def test_overlap_preemption_and_failed_steps_change_no_token(batched, expected, monkeypatch):
    llm = batched(speculative_config="none", num_gpu_blocks_override=5)
    core, steps = llm.llm_engine._steps.core, count(1)
    core._overlap, launch = True, core._runner.launch

    def fail_after_sampling(plan):
        step = launch(plan)
        if next(steps) % 17 == 0 and len(plan.chunks) > 1:
            raise RuntimeError("a passing fault")
        return step

    monkeypatch.setattr(core._runner, "launch", fail_after_sampling)

    assert answers(llm) == expected
    assert core.scheduler.preemptions


def test_rejected_drafts_change_no_token(batched, expected):
    llm = batched(speculative_config={"method": ["ngram", "self"], "adaptive": False})

    assert answers(llm) == expected
    drafts = llm.llm_engine._steps.core.scheduler.drafts
    assert 0 < drafts.accepted_tokens < drafts.draft_tokens


def test_an_engines_seed_gives_the_tokens_that_it_gives_on_a_cpu(text_model, batched, monkeypatch):
    ours = answers(batched(seed=5), seed=None)
    monkeypatch.undo()

    assert ours == answers(LLM(text_model, seed=5, **SETTINGS), seed=None)


def test_only_a_users_seed_takes_numpys_numbers(batched, monkeypatch):
    from mmcore_kernels.cuda import fallback_sampling

    llm, seeds, noise = batched(), set(), fallback_sampling.seeded_noise
    monkeypatch.setattr(
        fallback_sampling, "seeded_noise", lambda seed, *rest: seeds.add(seed) or noise(seed, *rest)
    )

    llm.generate(["the", "the"], [SamplingParams(), SamplingParams(seed=7)])

    assert seeds == {7}
