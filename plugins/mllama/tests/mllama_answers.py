"""The tiny checkpoint's goldens, made with Meta's masking rule, and ways to compare answers."""

from pathlib import Path

import pytest

from mmcore.testing import (
    check_golden,
    greedy,
    logprobs_of,
    read_golden,
)

TINY = Path(__file__).parent / "data" / "tiny"
GOLDENS = {case["name"]: case for case in read_golden(TINY / "golden_meta_rule.json")}
IMAGE_ID = 768  # one past the last logit


def answers(llm, chats, tokens=12):
    return llm.chat(chats, greedy(tokens, logprobs=0))


def assert_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        [ours], [theirs] = result.outputs, wanted.outputs
        assert ours.token_ids == theirs.token_ids
        assert logprobs_of(ours) == pytest.approx(logprobs_of(theirs), abs=1e-4)


def assert_golden(llm, *names):
    return check_golden(llm, [GOLDENS[name] for name in names])
