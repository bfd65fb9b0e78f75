"""What the scheduler leaves for drafts, and what it keeps of them."""

import pytest

from support.rig import Rig
from support.simulation import expected_tokens, groups, request


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("recurrent", [False, True])
def test_drafts_save_steps(overlap, recurrent):
    shape = {"groups": groups(16, recurrent=recurrent), "block_size": 16, "overlap": overlap}
    rig, asked = Rig(**shape, most_drafts=5), request(0, 2, max_tokens=50)

    rig.run(asked)

    counts = rig.scheduler.drafts
    assert rig.tokens(0) == expected_tokens(asked, windows=(None,) * (1 + recurrent))
    assert 0 < counts.accepted_tokens < counts.draft_tokens
    assert len(rig.worker.plans) == 50 - counts.accepted_tokens
    assert sum(counts.accepted_by_position) == counts.accepted_tokens


def test_nothing_is_drafted_beside_a_prefill_or_an_image():
    rig = Rig(most_drafts=5, step_tokens=8, stages=3)
    rig.core.add(request(0, 2, max_tokens=60))
    for _ in range(3):
        rig.step()

    rig.run(request(1, *range(10, 30), ["a"], max_tokens=1))

    plans = rig.worker.plans
    busy = [p for p in plans if p.job or any(len(c.token_ids) > 1 for c in p.chunks)]
    assert len(busy) > 3 and not any(plan.draft_rows for plan in busy)
    assert plans[1].draft_rows and any(plan.draft_rows for plan in plans[plans.index(busy[-1]) :])


def test_drafts_leave_each_request_a_block_to_grow_into():
    rig = Rig(most_drafts=15, blocks=4)
    rig.core.add(request(0, 2, max_tokens=15))
    rig.step()

    rig.step()

    assert rig.worker.plans[-1].draft_rows == 3 * 4 - 2
    assert rig.scheduler.cache.pool.available == 1


def test_a_costly_grammar_gets_no_drafts():
    rig = Rig(most_drafts=5)
    rig.worker.mask_seconds[0] = 0.02

    rig.run(request(0, 2, max_tokens=20))

    assert rig.scheduler.drafts.drafts == 0


def test_an_answer_with_drafts_leaves_a_snapshot_at_its_last_block_end():
    rig = Rig(groups=groups(8, recurrent=True), block_size=8, most_drafts=5)
    rig.run(request(0, 2, max_tokens=30))
    follow_up = request(1, 2, *rig.tokens(0), 3)

    rig.run(follow_up)

    assert rig.updates[1][0].cached_tokens == 24
    assert rig.tokens(1) == expected_tokens(follow_up, windows=(None, None))
