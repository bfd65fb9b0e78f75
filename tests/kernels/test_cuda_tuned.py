"""The table of launch settings, and the file of tuned ones."""

import json
import logging

import pytest

pytest.importorskip("triton")

from mmcore_kernels.cuda import launches, tuned
from mmcore_kernels.cuda.card import Card
from mmcore_kernels.cuda.launches import BUILT_IN, Launch, candidates, launch_for

H100, OTHER = Card((9, 0), 132, name="NVIDIA H100 80GB/HBM3"), Card((9, 0), 132, name="H200")
CASE = "decode/128"
OWN, WINNER = candidates(H100, CASE)[:2]


@pytest.fixture(autouse=True)
def warnings(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("MMCORE_TUNING_DIR", str(tmp_path / "tuning"))
    monkeypatch.setattr(launches, "tuned", {})
    caplog.set_level(logging.WARNING, "mmcore")
    return caplog


@pytest.mark.parametrize(
    ("capability", "generation"),
    [
        ((8, 0), 80),
        ((8, 6), 89),
        ((8, 9), 89),
        ((9, 0), 90),
        ((10, 3), 100),
        ((12, 1), 120),
        ((13, 0), 120),
    ],
)
def test_every_card_has_a_setting_for_every_case(capability, generation):
    card = Card(capability, 100)

    assert {case: launch_for(card, case) for case in BUILT_IN[80]} == BUILT_IN[generation]


@pytest.mark.parametrize("case", ["delta_scan/128", "delta_scan/256"])
def test_the_delta_scan_is_never_pipelined_on_sm_100(case):
    assert {launch.stages for launch in candidates(Card((10, 0), 148), case)} == {1}


def test_winners_are_added_to_the_file_and_serve_only_their_card(warnings, tmp_path):
    second = candidates(H100, "experts/tall")[1]
    assert tuned.load(H100) == 0

    tuned.save(H100, {CASE: WINNER})
    path = tuned.save(H100, {"experts/tall": second})

    assert (tuned.load(H100), tuned.load(OTHER)) == (2, 0)
    assert (launch_for(H100, CASE), launch_for(H100, "experts/tall")) == (WINNER, second)
    assert launch_for(OTHER, CASE) == OWN != WINNER
    assert list((tmp_path / "tuning").iterdir()) == [path] and not warnings.records


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: text[:40],
        lambda text: "[]",
        lambda text: text.replace("Triton ", "Triton 1"),
        lambda text: text.replace('"rows": 16', '"rows": 17'),
        lambda text: text.replace('"rows"', '"lines"'),
        lambda text: text.replace(CASE, "decode/7"),
        lambda text: json.dumps(json.loads(text) | {"launches": 3}),
    ],
)
def test_a_bad_or_stale_file_is_ignored_with_one_line_and_can_be_replaced(warnings, spoil):
    path = tuned.save(H100, {CASE: WINNER})
    path.write_text(spoil(path.read_text()))

    assert (tuned.load(H100), launch_for(H100, CASE)) == (0, OWN)
    [line] = warnings.messages
    assert str(path) in line and "make gpu-check" in line

    tuned.save(H100, {CASE: WINNER})

    assert tuned.load(H100) == 1


def test_only_a_candidate_can_be_saved():
    with pytest.raises(ValueError, match="not one of the candidates"):
        tuned.save(H100, {CASE: Launch(3, 3, 3, 3)})
