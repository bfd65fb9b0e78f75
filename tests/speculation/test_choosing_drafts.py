"""Which drafts are made, at prices and times that the tests set."""

import random
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mmcore import SamplingParams
from mmcore.speculative_config import Speculation
from mmcore.step import Chunk, Phase, SamplingInput
from mmcore.worker.drafting.earnings import Costs
from mmcore.worker.drafting.lookup import Lookup
from mmcore.worker.drafting.proposer import Prices, Proposer
from mmcore.worker.sampler import Sampler
from mmcore_kernels.reference import ReferenceKernels

VOCABULARY, STOP = 100, 99
ALONE = Prices(token=0.6, row=0.03, draft_step=0.3)


def chunk(tokens, run_id=0):
    sampling = SamplingInput(run_id, SamplingParams(temperature=0), 0, 0, tokens, len(tokens))
    sampling.stop_token_ids = {STOP}
    own = Chunk(run_id, Phase.DECODE, len(tokens) - 1, tokens[-1:], (), sampling=sampling)
    return replace(own, draft_room=15)


class Counter:
    """A drafter that says the last token plus one, by a margin."""

    def __init__(self, margin):
        self.margin, self.steps = margin, 0

    def can_draft(self, chunks, drafts):
        return [True] * len(chunks)

    def logits(self, chunks, drafts):
        self.steps += 1
        lasts = [[*c.token_ids, *own][-1] for c, own in zip(chunks, drafts, strict=True)]
        return torch.eye(VOCABULARY)[torch.tensor(lasts) + 1] * self.margin


class Drafting:
    def __init__(self, drafter, **settings):
        sampler, self.drafter = Sampler(ReferenceKernels(torch.device("cpu"))), drafter
        self.proposer = Proposer(Speculation(**settings), sampler, drafter, VOCABULARY)

    def chains(self, chunks, prices=ALONE, rows=64, hurry=False):
        def run(chains):
            return self.drafter.logits([c.chunk for c in chains], [c.drafts for c in chains])

        chains = self.proposer.start(chunks)
        self.proposer.extend(chains, rows, prices, Costs(1, 20), run, lambda: hurry)
        return chains

    def drafts(self, tokens, **options):
        return self.chains([chunk(tokens)], **options)[0].drafts


@settings(max_examples=300)
@given(
    tokens=st.lists(st.sampled_from([0, 1, 0xD800, 70_000]), min_size=1, max_size=30),
    drafted=st.integers(0, 3),
    lengths=st.sampled_from([(1, 8), (2, 3), (4, 4)]),
)
def test_a_look_up_follows_the_latest_of_the_longest_matches(tokens, drafted, lengths):
    known = max(1, len(tokens) - drafted)
    matches = [
        (length, end)
        for length in range(lengths[0], lengths[1] + 1)
        for end in range(length, len(tokens))
        if tokens[end - length : end] == tokens[-length:]
    ]
    lookup = Lookup(*lengths, vocabulary=60_000)
    lookup.guess(chunk(tokens[: -(-known // 2)]), [])

    found = lookup.guess(chunk(tokens[:known]), tokens[known:])

    length, end = max(matches, default=(0, 0))
    assert found == ((tokens[end], length) if matches and tokens[end] < 60_000 else None)


def test_a_drafter_that_is_unsure_stops_sooner():
    sure, unsure = (Drafting(Counter(margin)).drafts([1]) for margin in (5, 0.1))

    assert unsure == [2]
    assert len(sure) > 5 and sure == [*range(2, 2 + len(sure))]


def test_drafts_end_before_a_stop_token():
    assert Drafting(Counter(5)).drafts([STOP - 3]) == [STOP - 2, STOP - 1]


def test_a_long_match_saves_the_drafters_steps():
    drafting, cycle = Drafting(Counter(5)), [7, 3, 9, 5] * 4

    assert drafting.drafts(cycle)[:3] == [7, 3, 9]


def test_a_batch_whose_rows_cost_as_much_as_its_tokens_gets_none():
    full = Prices(token=1 / 16, row=0.9 / 16, draft_step=0.4)

    chains = Drafting(Counter(5)).chains([chunk([1], n) for n in range(16)], full)

    assert not any(chain.drafts for chain in chains)


def test_requests_share_the_rows_evenly():
    chains = Drafting(Counter(5)).chains([chunk([1], n) for n in range(3)], rows=7)

    assert [len(chain.drafts) for chain in chains] == [3, 2, 2]


def test_the_drafter_gives_way_to_a_newcomer():
    assert Drafting(Counter(5)).drafts([1], hurry=True) == []


def test_a_drafter_that_is_always_wrong_is_left_out_and_only_tried_now_and_then():
    drafting, tried = Drafting(Counter(5)), []

    for _ in range(2000):
        [chain] = drafting.chains([chunk([1])])
        chain.score([50], drafting.proposer.chances)
        tried.append(drafting.drafter.steps)

    assert tried[0] > 0
    assert 0 < tried[-1] - tried[100] < 0.05 * len(tried)


def test_fixed_drafting_ignores_the_prices():
    dear = Prices(token=0, row=1, draft_step=1)

    assert len(Drafting(Counter(0.1), adaptive=False).drafts([1], prices=dear)) == 15


@pytest.mark.parametrize("row", [0.02, 0.1, 0.5])
def test_a_rows_cost_is_found_while_the_speed_drifts_twofold(row):
    costs, noise = Costs(1, free_rows=20), random.Random(0)

    for step in range(600):
        rows, speed = noise.randrange(8), 1 + abs(step % 200 - 100) / 100
        held_up = 50 if step % 97 == 0 else noise.uniform(0.95, 1.05)
        costs.note_step(1 + rows, 0.01 * speed * (1 + row * rows) * held_up)

    assert costs.row == pytest.approx(row, rel=0.25, abs=0.01)


@pytest.mark.parametrize(("accepted", "share"), [(0, 1 / 16), (4, 1)])
def test_a_batch_whose_rounds_lose_time_seldom_looks_for_drafts(accepted, share):
    costs, looks = Costs(9, free_rows=20), []

    for _ in range(200):
        looks.append(not costs.rests)
        rows = 16 + 4 * looks[-1]
        costs.note_step(rows, 0.001 * (20 + rows))
        if looks[-1]:
            costs.note_round(16, 16 + accepted, rows, 0.001)

    assert sum(looks[40:]) == 160 * share
