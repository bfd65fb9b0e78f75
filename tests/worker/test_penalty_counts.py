"""The counts that a GPU keeps for penalties, here in a CPU's memory."""

import random
from collections import Counter

import pytest
import torch

from mmcore import SamplingParams
from mmcore.step import SamplingInput
from mmcore.worker import penalty_counts
from mmcore.worker.penalty_counts import PenaltyCounts

CPU, WIDTH = torch.device("cpu"), 11
REPETITION, PRESENCE = SamplingParams(repetition_penalty=2), SamplingParams(presence_penalty=1)


def expected_row(one):
    prompt = one.tokens[: one.prompt_length] if one.params is REPETITION else []
    uses = Counter(one.tokens[one.prompt_length :])
    return [2 * uses[token] + (token in prompt) for token in range(WIDTH)]


@pytest.mark.parametrize("seed", range(5))
def test_counts_follow_requests_that_pause_repeat_draft_and_resume(seed):
    """Six requests share four slots. Some of their tokens are past the last logit."""
    pick, counts = random.Random(seed), PenaltyCounts(4, WIDTH, CPU)

    def some(most):
        return pick.choices(range(WIDTH + 2), k=pick.randint(0, most))

    requests = [
        SamplingInput(number, pick.choice([REPETITION, PRESENCE]), 0, 0, [1, 5, *some(3)], 2)
        for number in range(6)
    ]
    for _ in range(150):
        step = pick.sample(requests[: pick.choice([4, 4, 6])], pick.randint(1, 4))
        inputs = [one.after(some(3) if pick.random() < 0.4 else []) for one in step]

        rows = counts.update(inputs)

        assert counts.table[rows].tolist() == [*map(expected_row, inputs)]
        for one in step:
            one.tokens += some(2)  # none, if the step was rolled back
            if pick.random() < 0.05:  # it is sent again, with another answer so far
                one.tokens = [*one.tokens[:2], *some(30)]


def test_a_step_uploads_only_its_new_tokens(monkeypatch):
    counts, sizes, upload = PenaltyCounts(1, WIDTH, CPU), [], penalty_counts.upload
    monkeypatch.setattr(
        penalty_counts, "upload", lambda x, to: sizes.append(x.size) or upload(x, to)
    )
    one = SamplingInput(0, REPETITION, 0, 0, [3] * 5000, 5000)

    for _ in range(100):
        counts.update([one])
        one.tokens.append(4)

    assert max(sizes) == 2 and counts.table[0, 3:5].tolist() == [1, 2 * 99]


def test_an_update_that_fails_leaves_no_wrong_count(monkeypatch):
    counts, one = PenaltyCounts(1, WIDTH, CPU), SamplingInput(0, REPETITION, 0, 0, [3, 4], 1)
    counts.update([one])
    one.tokens.append(5)

    def out_of_memory(*_):
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(penalty_counts, "upload", out_of_memory)
        counts.update([one])

    assert counts.table[counts.update([one])].tolist() == [expected_row(one)]
