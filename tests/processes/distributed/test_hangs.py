"""No wait among ranks is silent: each ends in a recovery, or in a message that names the rank."""

import os
import signal
import subprocess
import sys

import pytest

from support.chats import greedy, picture, user
from support.processes import assert_none_left, engines_of
from support.serving import serving, wait_until

TWO_RANKS = ("--dtype", "float32", "-tp", "2", "--step-timeout", "4")
HANG_IN_ALL_REDUCE = 'before(distributed, "all_reduce", lambda *_: hang_if(rank() == 1 and {}))'
WRONG_SUMS = (
    'before(distributed, "all_reduce", lambda x: x.mul_(2) if rank() == 1 and {} else None)'
)
AS_NCCL = "rank_info.GLOO_TEST = rank_info.NCCL_TEST\n"  # gloo stands in for it
WITH_PEER_TO_PEER = '"NCCL_P2P_DISABLE" not in os.environ'
slow = pytest.mark.slow


def mmcore(*arguments, env):
    command = [sys.executable, "-m", "mmcore", *arguments]
    return subprocess.run(
        command, env={**os.environ, **env}, capture_output=True, text=True, timeout=150
    )


@pytest.mark.parametrize(
    ("code", "said"),
    [
        pytest.param(
            'before(startup, "open_device", lambda args, info, *_: hang_if(info.rank == 1))',
            ["Rank 0 is waiting in the rendezvous", "Rank 1 is stuck in start-up"],
            id="never joins",
        ),
        pytest.param(
            HANG_IN_ALL_REDUCE.format(True),
            ["No progress for 10 s", "Rank 1", "the collective test (gloo)", "GLOO_SOCKET_IFNAME"],
            id="hangs in the first collective",
            marks=slow,
        ),
        pytest.param(
            AS_NCCL + WRONG_SUMS.format(True),
            ["NCCL_P2P_DISABLE=1", "wrong sums on rank 0, 1", "NCCL_DEBUG=INFO"],
            id="wrong sums twice",
            marks=slow,
        ),
        pytest.param(
            'before(Decoder, "__init__", lambda *_: os._exit(9) if rank() == 1 else None)',
            ["Rank 1 exited with status 9"],
            id="dies while loading",
        ),
    ],
)
def test_a_start_that_cannot_succeed_ends_with_who_where_and_what_to_try(
    text_model, sabotage, code, said
):
    environment = sabotage(code)

    run = mmcore("serve", text_model, "--port", "0", *TWO_RANKS, env=environment)

    assert run.returncode == 1
    assert [words for words in said if words not in run.stderr] == [], run.stderr
    assert_none_left(environment["MARK"])


@pytest.mark.parametrize(
    ("code", "said", "decode"),
    [
        pytest.param(
            AS_NCCL + HANG_IN_ALL_REDUCE.format(WITH_PEER_TO_PEER),
            "without peer-to-peer",
            "captured",
            id="hang",
            marks=slow,
        ),
        pytest.param(
            AS_NCCL + WRONG_SUMS.format(WITH_PEER_TO_PEER),
            "without peer-to-peer",
            "captured",
            id="sums",
        ),
        pytest.param(
            "from mmcore_kernels.cpu.kernels import CpuKernels\n"
            'before(CpuKernels, "capture", lambda *_: hang_if(rank() == 1))',
            "without graphs",
            "eager",
            id="capture",
            marks=slow,
        ),
    ],
)
def test_a_start_that_hangs_is_tried_another_way(vision_model, llm, sabotage, code, said, decode):
    chat = [user(picture(), "fox")]

    with serving(vision_model, *TWO_RANKS, env=sabotage(code)) as server:
        assert said in server.log
        assert server.http.get("/version").json()["graphs"]["decode"] == decode
        assert (
            server.chat(chat).json()["choices"][0]["token_ids"]
            == llm.chat(chat, greedy())[0].outputs[0].token_ids
        )


@pytest.mark.parametrize(
    ("rank", "how", "said"),
    [
        (1, signal.SIGKILL, "Rank 1 was killed"),
        (1, signal.SIGSTOP, "Rank 1 is frozen"),
        pytest.param(0, signal.SIGKILL, "Rank 0 was killed", marks=slow),
        pytest.param(0, signal.SIGSTOP, "Rank 0 is frozen", marks=slow),
    ],
)
def test_a_stream_survives_a_dead_or_frozen_rank(
    vision_model, llm, sabotage, interrupted_stream, rank, how, said
):
    chat, environment = [user(picture(), "fox")], sabotage()

    with serving(vision_model, *TWO_RANKS, env=environment) as server:

        def interrupt():
            engines_of(server.process.pid)[rank].send_signal(how)
            wait_until(lambda: server.http.get("/health").status_code == 503, seconds=15)

        tokens = interrupted_stream(server, chat, interrupt, max_tokens=200)

        assert tokens == llm.chat(chat, greedy(200))[0].outputs[0].token_ids
        assert said in server.log
        assert (
            server.http.get("/version").json()["restarts"],
            server.http.get("/health").status_code,
        ) == (1, 200)
    assert_none_left(environment["MARK"])


@slow
def test_a_request_that_fails_on_one_rank_only_is_found_by_restarting(text_model, sabotage):
    code = 'before(Decoder, "forward", lambda self, x, _: 1 / ((rank(), len(x)) != (1, 23)))'

    with serving(text_model, *TWO_RANKS, env=sabotage(code)) as server:
        assert server.post("/v1/completions", prompt=[60] * 23).status_code == 500
        assert server.post("/v1/completions", prompt=[60] * 5).status_code == 200
        assert "Rank 1 failed (ZeroDivisionError" in server.log


@pytest.mark.parametrize(
    ("ranks", "lost"), [(1, 0), pytest.param(2, 0, marks=slow), pytest.param(2, 1, marks=slow)]
)
def test_a_rank_whose_device_is_lost_exits_and_no_request_is_blamed(
    text_model, sabotage, tmp_path, ranks, lost
):
    flag = tmp_path / "lose the device"
    code = f"""
from mmcore.worker.faults import DeviceLost
def lose(*_):
    if os.path.exists({str(flag)!r}) and ({ranks} == 1 or rank() == {lost}):
        os.remove({str(flag)!r})
        raise DeviceLost("an illegal memory access")
before(Decoder, "forward", lose)
"""
    with serving(text_model, "-tp", str(ranks), env=sabotage(code)) as server:
        flag.touch()

        assert server.post("/v1/completions", prompt=[60] * 5).status_code == 200
        assert "exited with status 1" in server.log and "illegal memory access" in server.log
        assert server.http.get("/version").json()["restarts"] == 1


def test_doctor_shows_the_machine_and_tests_the_ranks(sabotage):
    run = mmcore("doctor", env=sabotage())

    assert run.returncode == 0, run.stderr
    for words in ("free; back end: cpu (native", "text: llama, mistral", "all-reduce   passed on"):
        assert words in run.stdout
