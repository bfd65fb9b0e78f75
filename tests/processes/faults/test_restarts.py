"""A lost engine is replaced, and open streams go on where they were."""

import signal

import pytest

from support.chats import picture, user
from support.faults import (
    STEP_TIMEOUT,
    children,
    has_ended,
    health,
    marked,
    restarts,
    streams_undisturbed,
)
from support.faulty_plugin import CRAWL_SECONDS
from support.serving import wait_until


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_streams_outlive_their_engine(faulty, undisturbed, blow):
    before = restarts(faulty)

    with streams_undisturbed(faulty, undisturbed) as streams:
        assert health(faulty) == 200
        [engine] = children(faulty, "engine_main")
        engine.send_signal(blow)
        wait_until(lambda: health(faulty) == 503)
        assert all(stream.is_alive() for stream in streams)
        latecomer = faulty.chat([user("the quick brown fox")], max_tokens=1)

    assert latecomer.json()["choices"][0]["token_ids"] == undisturbed[0].token_ids[:1]
    assert (health(faulty), restarts(faulty) - before, has_ended(engine)) == (200, 1, True)


@pytest.mark.slow
def test_an_idle_engine_that_freezes_is_replaced(faulty):
    before = restarts(faulty)

    children(faulty, "engine_main")[0].suspend()

    wait_until(lambda: health(faulty) == 503)
    wait_until(lambda: health(faulty) == 200, 120)
    assert restarts(faulty) - before == 1


@pytest.mark.slow
def test_an_engine_killed_again_while_it_starts_costs_no_request(faulty, undisturbed):
    with streams_undisturbed(faulty, undisturbed):
        [first] = children(faulty, "engine_main")
        first.kill()
        wait_until(lambda: children(faulty, "engine_main") not in ([], [first]))
        children(faulty, "engine_main")[0].kill()


@pytest.mark.parametrize("site", ["encoder", pytest.param("forward", marks=pytest.mark.slow)])
def test_a_slow_step_that_is_advancing_is_not_a_stall(faulty, site):
    messages, fields = marked(site, "crawl")
    before = restarts(faulty)

    response = faulty.chat(messages, **fields)

    assert response.elapsed.total_seconds() >= CRAWL_SECONDS > STEP_TIMEOUT
    assert (response.status_code, restarts(faulty)) == (200, before)


def test_killed_image_workers_cost_no_request(faulty):
    assert faulty.chat([user(picture(200))], max_tokens=1).status_code == 200
    workers = children(faulty, "image_main")
    for worker in workers:
        worker.kill()
    wait_until(lambda: all(map(has_ended, workers)))

    assert workers and faulty.chat([user(picture(201))], max_tokens=1).status_code == 200
