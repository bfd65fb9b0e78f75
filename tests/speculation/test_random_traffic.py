"""Random requests come, stream and leave, and each gets what it gets alone and without drafts."""

import random
from dataclasses import replace

import pytest

from mmcore import LLM, RequestOutputKind, SamplingParams, StructuredOutputsParams
from mmcore.sampling_params import RepetitionDetectionParams
from qwen3_5_checkpoints import write_checkpoint
from speculation.comparing import PLAIN, forcing, scheduler_of
from support.gpu_goldens import PLUGINS, STORED

REQUESTS, CONTEXT, LETTERS = 24, 150, range(40, 120)
OPTIONS = [
    {"n": 2},
    {"min_tokens": 1},
    {"stop": ["a", "e", "ss"], "include_stop_str_in_output": True},
    {"stop": ["t", "o"]},
    {"stop_token_ids": [*range(40, 50)]},
    {"repetition_penalty": 1.3, "presence_penalty": 0.5},
    {"allowed_token_ids": [70, 71, 72]},
    {
        "allowed_token_ids": [70, 71],
        "repetition_detection": RepetitionDetectionParams(max_pattern_size=2, min_count=3),
    },
    {"prompt_logprobs": 0},
    {"structured_outputs": StructuredOutputsParams(regex=r"(the quick (fox|dog) ){1,4}\.")},
    {"structured_outputs": StructuredOutputsParams(json_object=True)},
    {"max_tokens": None, "ignore_eos": True},  # to the context's end
]


def random_request(chance):
    prompt = chance.choices(LETTERS, k=chance.randint(1, 12)) * chance.randint(1, 6)
    settings = {"max_tokens": chance.choice([1, 2, 3, 4, 5, 17, 40, 70]), "logprobs": 1}
    settings |= {"temperature": chance.choice([0, 0, 0.7]), "seed": chance.randrange(99)}
    return {"prompt_token_ids": prompt}, SamplingParams(**settings | chance.choice(OPTIONS))


def summary(pieces):
    """Of one choice, from its deltas or its whole."""
    tokens = [token for piece in pieces for token in piece.token_ids]
    scores = [{t: one.logprob for t, one in row.items()} for p in pieces for row in p.logprobs]
    text, last = "".join(piece.text for piece in pieces), pieces[-1]
    return tokens, text, scores, last.finish_reason, last.stop_reason


def stream(engine, requests, chance):
    """Returns the deltas by request and choice, without the requests that were aborted."""
    waiting, deltas, finished = list(enumerate(requests)), {}, set()
    while waiting or engine.has_unfinished_requests():
        while waiting and (chance.random() < 0.25 or not engine.has_unfinished_requests()):
            number, (prompt, params) = waiting.pop()
            params = replace(params, output_kind=RequestOutputKind.DELTA)
            engine.add_request(str(number), prompt, params)
        for result in engine.step():
            assert not result.error
            for piece in result.outputs:
                deltas.setdefault((int(result.request_id), piece.index), []).append(piece)
            if result.finished:
                finished.add(int(result.request_id))
            elif chance.random() < 0.01:
                engine.abort_request(result.request_id)
    return {key: pieces for key, pieces in deltas.items() if key[0] in finished}


@pytest.mark.parametrize(
    ("family", "method", "step_tokens"),
    [
        ("head", "mtp", 9),
        *(
            pytest.param(family, method, step_tokens, marks=pytest.mark.slow)
            for family, method in [
                ("head", "auto"),
                ("qwen3_5_moe", "self"),
                ("gemma4_small", "self"),  # windows and shared keys
                ("phi3v", "self"),  # long-rope
                ("text", "self"),
            ]
            for step_tokens in (9, 64)
        ),
    ],
)
def test_under_random_traffic(family, method, step_tokens, text_model, tmp_path):
    folder = (PLUGINS / STORED[family]).parent if family in STORED else text_model
    if family == "head":
        folder = write_checkpoint(tmp_path, head=True, tower=False)
    chance = random.Random(f"{family} {step_tokens}")
    settings = {"dtype": "float32", "max_model_len": CONTEXT, "language_model_only": True}
    settings["max_num_batched_tokens"] = step_tokens
    if family == "phi3v":
        settings["hf_overrides"] = {"original_max_position_embeddings": 50}
    plain = LLM(folder, **settings, **PLAIN, enforce_eager=True)
    blocks = 2 * plain._frontend.worker_info.capacity.blocks_for(CONTEXT)
    drafting = LLM(folder, **settings, **forcing(method), num_gpu_blocks_override=blocks)
    requests = [random_request(chance) for _ in range(REQUESTS)]

    deltas = stream(drafting.llm_engine, requests, chance)

    expected = [plain.generate(*request, use_tqdm=False)[0].outputs for request in requests]
    for (number, choice), pieces in deltas.items():
        assert summary(pieces) == summary([expected[number][choice]]), requests[number]
    scheduler = scheduler_of(drafting)
    assert family != "phi3v" or scheduler._capacity.regime_lengths == (50,)
    assert len(deltas) > REQUESTS / 2
    assert 0 < scheduler.drafts.accepted_tokens < scheduler.drafts.draft_tokens
    assert scheduler.cache.pool.available == scheduler.cache.pool.size
