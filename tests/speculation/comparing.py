"""What must be the same, bit for bit, with and without drafts."""

import re
from copy import deepcopy


def forcing(method="self", **keys):
    """Settings that draft in every decode step, whatever that earns."""
    return {"speculative_config": {"method": method, "adaptive": False, **keys}}


PLAIN = {"speculative_config": "none"}


def scheduler_of(llm):
    return llm.llm_engine._steps.core.scheduler


def answers(llm, chats, params, **options):
    results = llm.chat(chats, params, use_tqdm=False, **options)
    assert not any(result.error for result in results)
    return [[*map(_answer, result.outputs)] for result in results]


def _answer(output):
    scores = [
        {token: (one.logprob, one.rank) for token, one in row.items()}
        for row in output.logprobs or ()
    ]
    return list(output.token_ids), output.text, output.finish_reason, output.stop_reason, scores


def answers_from_drafts(llm, chats, params, **options):
    """Also checks that some drafts were accepted, and some rejected."""
    counts = scheduler_of(llm).drafts
    before = deepcopy(counts)
    results = answers(llm, chats, params, **options)
    accepted = counts.accepted_tokens - before.accepted_tokens
    assert 0 < accepted < counts.draft_tokens - before.draft_tokens
    return results


def served_counts(server):
    """The tokens that a server has accepted, and those that it has drafted."""
    text = server.http.get("/metrics").text
    return [
        sum(map(float, re.findall(rf"spec_decode_num_{name}_tokens_total{{.*}} (.+)", text)))
        for name in ("accepted", "draft")
    ]
