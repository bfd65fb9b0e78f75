"""Drafts change no token and no logprob, on every family's generated weights."""

from itertools import count

import pytest

from generic_checkpoints import save_checkpoint
from generic_recipes import ALSO_SERVED, SERVED
from mmcore import LLM, SamplingParams
from mmcore.testing import read_golden
from speculation.comparing import (
    PLAIN,
    answers,
    answers_from_drafts,
    forcing,
    scheduler_of,
    served_counts,
)
from support.chats import greedy, picture, user
from support.gpu_goldens import FAMILIES, PLUGINS, STORED
from support.serving import serving

pytestmark = pytest.mark.usefixtures("same_bits_in_any_batch")

QUICK = ("smolvlm", "mllama", "qwen3_5_moe", "gemma4_small")
TOKENS = 48  # past a block's end, and the tiny windows
GREEDY = greedy(TOKENS, logprobs=3)
SEEDED = SamplingParams(
    temperature=0.8, top_p=0.9, seed=7, max_tokens=TOKENS, ignore_eos=True, logprobs=1
)
PENALISED = greedy(TOKENS, logprobs=0, repetition_penalty=1.2, frequency_penalty=0.3)


def each(names):
    return [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in names]


def folder_and_chats(family, vision_model):
    """One chat of text alone, and one with an image."""
    if family not in STORED:
        return vision_model, [[user("the quick brown fox")], [user(picture(1), "What is this?")]]
    cases = read_golden(PLUGINS / STORED[family])
    cases.sort(key=lambda case: len(case["prompt_token_ids"]))
    by_kind = {"image" in str(case["messages"]): case["messages"] for case in reversed(cases)}
    return str((PLUGINS / STORED[family]).parent), [*by_kind.values()]


def engine(folder, **settings):
    return LLM(folder, **{"dtype": "float32", "max_num_seqs": 16, **settings})


def assert_same_with_drafts(folder, chats, **settings):
    plain, drafting = (engine(folder, **settings, **own) for own in (PLAIN, forcing()))
    batch, params = chats * 3, [own for own in (GREEDY, SEEDED, PENALISED) for _ in chats]

    expected = answers(plain, batch, params)

    assert answers_from_drafts(drafting, batch, params) == expected
    assert answers(drafting, chats[-1], GREEDY) == [expected[len(chats) - 1]]
    assert "self" in drafting._frontend.worker_info.draft_sources


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", each(FAMILIES))
def test_a_family_answers_the_same_with_drafts(family, dtype, vision_model):
    assert_same_with_drafts(*folder_and_chats(family, vision_model), dtype=dtype)


def test_a_text_model_answers_the_same_with_drafts(text_model):
    assert_same_with_drafts(text_model, [[user("the quick brown fox")], [user("a dog")]])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["glm_ocr", "gemma3", "llava"])
def test_transformers_modules_answer_the_same_with_drafts(kind, tmp_path):
    folder = save_checkpoint(tmp_path, kind, (SERVED | ALSO_SERVED)[kind])
    chats = [[user("the quick brown fox")], [user(picture(1, (60, 60)), "What?")]]

    assert_same_with_drafts(folder, chats, model_impl="transformers", max_model_len=256)


@pytest.mark.slow
@pytest.mark.parametrize("prefix_caching", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_answers_the_same_across_preemption(family, prefix_caching, vision_model):
    folder, chats = folder_and_chats(family, vision_model)
    settings = {"enable_prefix_caching": prefix_caching, "enforce_eager": True}
    plain, drafting = (engine(folder, **settings, **own) for own in (PLAIN, forcing()))
    scheduler, steps = scheduler_of(drafting), count(1)
    plan = scheduler.plan

    def preempt_now_and_then(*arguments, **options):
        if scheduler.would_draft and scheduler.callers.with_running and next(steps) % 5 == 0:
            scheduler._slots._displace(next(iter(scheduler.callers.with_running)))
        return plan(*arguments, **options)

    scheduler.plan = preempt_now_and_then
    batch, params = chats * 2, [own for own in (GREEDY, SEEDED) for _ in chats]

    assert answers_from_drafts(drafting, batch, params) == answers(plain, batch, params)
    assert scheduler.preemptions >= 2


@pytest.mark.parametrize("family", each(["smolvlm", "qwen3_5_moe", "gemma3"]))
def test_the_prefix_cache_keeps_nothing_of_a_rejected_draft(family, vision_model):
    folder, _ = folder_and_chats(family, vision_model)
    plain, drafting = (engine(folder, **own) for own in (PLAIN, forcing()))
    letters = greedy(100, allowed_token_ids=[*range(40, 200)])  # no image marker
    [first] = drafting.generate([[70, 80, 90]], letters, use_tqdm=False)
    longer = [[70, 80, 90, *first.outputs[0].token_ids, 60]]

    [ours], [expected] = (llm.generate(longer, GREEDY, use_tqdm=False) for llm in (drafting, plain))

    counts = scheduler_of(drafting).drafts
    assert ours.num_cached_tokens == 96 and counts.accepted_tokens < counts.draft_tokens
    assert ours.outputs == expected.outputs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "ranks"),
    [("smolvlm", 2), ("mllama", 2), ("qwen3_5_moe", 2), ("gemma4_small", 2), ("qwen3_vl", 4)],
)
def test_several_ranks_answer_the_same_with_drafts(family, ranks, vision_model):
    (folder, chats), replies = folder_and_chats(family, vision_model), []
    body = {"max_tokens": TOKENS, "logprobs": True, "temperature": 0.8, "seed": 1, "n": 2}
    for config in ("none", '{"method": "self", "adaptive": false}'):
        with serving(folder, "-tp", str(ranks), "--max-num-seqs", "16", "-sc", config) as server:
            replies.append([server.chat(chat, **body).json()["choices"] for chat in chats])
            accepted, drafted = served_counts(server)

    assert replies[0] == replies[1] and 0 < accepted < drafted
