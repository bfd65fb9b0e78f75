"""How long an engine on a CPU keeps tokens back."""

import pytest

from mmcore.processes.gathering import may_gather


def steps_in_a_report(streams, step_seconds):
    return next(n for n in range(1, 1000) if not may_gather(streams, n, n * step_seconds))


@pytest.mark.parametrize(("step_seconds", "steps"), [(0.001, 3), (0.025, 2), (0.05, 1)])
def test_a_lone_stream_waits_for_three_steps_at_most_and_a_slow_one_never(step_seconds, steps):
    assert steps_in_a_report(1, step_seconds) == steps


@pytest.mark.parametrize(("streams", "steps"), [(2, 3), (11, 6), (16, 9), (64, 9)])
def test_more_streams_wait_longer_up_to_60_ms(streams, steps):
    assert steps_in_a_report(streams, 0.007) == steps


def test_a_step_without_tokens_is_reported_at_once():
    assert not may_gather(0, 1, 0.0)
