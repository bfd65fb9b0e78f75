"""The race counts tokens fairly, calls ties, and outlives a server that dies."""

import asyncio
import json
import shlex
import sys
from importlib import import_module
from pathlib import Path
from xml.etree import ElementTree

import httpx
import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
PHRASE = "the keeper rowed out to the wooden boat."  # 40 characters
WORDS = [f" word{index:05}" for index in range(12)]  # 10 characters each


def module(name):
    @pytest.fixture(name=name)
    def imported(monkeypatch):
        monkeypatch.syspath_prepend(BENCHMARKS)
        return import_module(name)

    return imported


_replies, _race, _report, _compare = map(module, ("replies", "race", "report", "compare"))


def chunk(text, tokens=None):
    usage = {"prompt_tokens": 5, "completion_tokens": tokens} if tokens else None
    return {"choices": [{"delta": {"content": text}}], "usage": usage}


def streamed(replies, words, per_chunk, running_count=True, loop_from=None):
    """A word is a token and takes 0.1 s, or no time at all from `loop_from` on."""
    reply = replies.Reply()
    for start in range(0, len(words), per_chunk):
        end = min(start + per_chunk, len(words))
        piece = chunk("".join(words[start:end]), end if running_count else None)
        reply.add(piece, min(end, loop_from or end) / 10)
    return reply


@pytest.mark.parametrize(
    ("text", "start"),
    [
        (f"1{PHRASE}2{PHRASE}3", 42),
        (f"1{PHRASE[:39]}2{PHRASE[:39]}3", None),
        ("ab" * 21, 2),
        ("ab" * 20 + "a", None),
        ("", None),
    ],
)
def test_a_repeat_is_forty_characters_that_have_appeared_before(replies, text, start):
    assert replies.first_repeat(text) == start


@pytest.mark.parametrize(
    ("per_chunk", "running_count", "counted"),
    [(1, False, 12), (1, True, 12), (3, True, 12), (5, True, 10)],
)
def test_a_fast_loop_does_not_raise_the_rate(replies, per_chunk, running_count, counted):
    reply = streamed(replies, WORDS * 4, per_chunk, running_count, loop_from=12)

    assert reply.last_counted.tokens == counted
    assert reply.decode_rate == pytest.approx(10)
    assert replies.output_rate([[reply]]) == pytest.approx(10)


def test_streams_that_ran_together_are_timed_to_the_last_counted_token(replies):
    whole, looping = streamed(replies, WORDS, 1), streamed(replies, WORDS[:6] * 5, 1)

    assert replies.output_rate([[whole, looping]]) == pytest.approx((12 + 6) / 1.2)


def test_a_tables_markup_is_no_loop_but_a_repeated_row_is(replies):
    def table(numbers):
        return "".join(f"<fcel>{number}{'<ecel>' * 8}<nl>" for number in numbers)

    assert replies.first_repeat(table(range(20))) is not None
    assert not replies.markup_loops(table(range(20)))
    assert replies.markup_loops(table([7] * 20))
    assert replies.markup_loops("<otsl>" + "<ecel>" * 50)


def sent_by(race, workload, words, seed="a", number=0):
    """The bodies of a workload's timed requests, and its result or its error."""
    bodies = []

    def answer(request):
        bodies.append(json.loads(request.content))
        events = [*map(chunk, words), {"choices": [{"delta": {}, "finish_reason": "stop"}]}]
        return httpx.Response(200, text="".join(f"data: {json.dumps(e)}\n\n" for e in events))

    client = httpx.AsyncClient(transport=httpx.MockTransport(answer), base_url="http://mock")
    runner = race.Race(client, "model", seed)
    runner.start_round(number)
    try:
        result = asyncio.run(runner.measure(workload))
    except race.ServerError as error:
        result = error
    return bodies[1:], result


def test_answers_are_about_one_photo_and_end_by_themselves_or_at_a_repeat(race):
    bodies, result = sent_by(race, "answers", WORDS * 3)

    assert len({json.dumps(body["messages"][0]["content"][0]) for body in bodies}) == 1
    assert not any("ignore_eos" in body for body in bodies)
    assert result["output_tokens"] == 4 * 12


def test_a_page_whose_table_is_skipped_is_not_timed(race):
    bodies, result = sent_by(race, "document", ["<doctag>", "<otsl>", "</otsl>", "</doctag>"])

    assert "lacks the table" in str(result)
    assert bodies[0]["skip_special_tokens"] is False
    assert "ignore_eos" not in bodies[0]


def test_a_second_question_brings_the_same_video_and_each_round_a_new_one(race, monkeypatch):
    pytest.importorskip("av")
    monkeypatch.setattr(race, "VIDEO_SECONDS", 1)
    monkeypatch.setattr("clips.SIZE", (64, 36))

    bodies = [body for n in (0, 1) for body in sent_by(race, "video_again", WORDS, number=n)[0]]

    videos, questions = zip(*(body["messages"][0]["content"] for body in bodies), strict=True)
    assert videos[0] == videos[1] != videos[2] == videos[3]
    assert questions[0] != questions[1]


def test_every_server_gets_the_same_requests_and_every_round_new_ones(race):
    first, again, later = (sent_by(race, "text_1", WORDS, number=n)[0] for n in (0, 0, 1))

    assert first == again != later


def report_of(report, row, **figures):
    key = report.ROWS[row].field
    servers = {
        name: [{"round": n, **({key: v} if v else {"error": "died"})} for n, v in enumerate(own)]
        for name, own in figures.items()
    }
    return report.Report(peers=[name for name in figures if name != "mmcore"], rows={row: servers})


def test_a_lead_is_the_median_of_ratios_to_each_rounds_best_peer(report):
    made = report_of(
        report,
        "answers",
        mmcore=[100, 60, 90, 200, 80],
        a=[50, 20, 60, 50, 50],
        b=[10, 40, 10, 10, 10],
    )

    assert "| answers | 1.60x (1.50 to 4.00) | 2x, missed |" in made.tables()


@pytest.mark.parametrize(
    ("theirs", "cells"),
    [
        ([12, 12, 12, 13, 11], "1.20x (1.10 to 1.30) | 1.1x, met"),
        ([12, 12, 12, 13, 9], "1.20x (0.90 to 1.30), a tie"),
        ([12, 12, 12, 13, 10], "1.20x (1.00 to 1.30), a tie"),
        ([8, 8, 8, 9, 7], "0.80x (0.70 to 0.90) | 1.1x, missed"),
    ],
)
def test_a_range_that_includes_one_is_a_tie(report, theirs, cells):
    made = report_of(report, "photo", mmcore=[10] * 5, peer=theirs)

    assert f"| photo | {cells} |" in made.tables()
    assert ("a tie" in "".join(ElementTree.fromstring(made.chart()).itertext())) == ("tie" in cells)


def test_a_round_that_the_strongest_peer_failed_is_not_won_against_a_weaker(report):
    made = report_of(report, "photo", mmcore=[1, 1, 1], strong=[2, None, 3], weak=[9, 9, 9])

    assert "2.50x (2.00 to 3.00, 2 rounds)" in made.tables()
    assert "Failed: photo, strong, round 2: died" in made.tables()


def test_a_later_race_replaces_only_its_own_rows(report, tmp_path):
    first = report_of(report, "photo", mmcore=[1], peer=[2])
    first.rows |= report_of(report, "stall", mmcore=[1], peer=[9]).rows
    first.save(tmp_path / "first.json")
    report_of(report, "photo", mmcore=[1], other=[3]).save(tmp_path / "later.json")

    tables = report.Report.load([tmp_path / "first.json", tmp_path / "later.json"]).tables()

    assert "| photo | 3.00x (once) |" in tables
    assert "| stall | 9.00x (once) |" in tables


def test_the_race_goes_on_when_servers_fail(compare, monkeypatch, tmp_path):
    mock = shlex.join([sys.executable, str(Path(__file__).with_name("mock_server.py"))])
    flags = ["--only", "text_1", "--rounds", "3", "--json", str(tmp_path / "race.json")]
    monkeypatch.setattr(sys, "argv", ["compare.py", *flags])
    commands = {"sound": f"{mock} {{port}}", "frail": f"{mock} {{port}} 2", "absent": "exit 1"}
    entrants = [compare.Entrant(name, ["text_1"], command) for name, command in commands.items()]

    asyncio.run(compare.Comparison(compare.parse_options()).race(entrants, "model"))

    rows = json.loads((tmp_path / "race.json").read_text())["rows"]
    assert [run["output_tokens"] for run in rows["text_1"]["sound"]] == [256] * 3
    assert ["error" in run for run in rows["text_1"]["frail"]] == [True, True]  # restarted once
    assert "did not start" in rows["start"]["absent"][0]["error"]
