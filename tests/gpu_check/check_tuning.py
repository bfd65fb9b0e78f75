"""The tuning pass. Many processes compile and try the candidates, and then one times them."""

import json
import os
from functools import partial
from pathlib import Path

import pytest
from triton.runtime.errors import OutOfResources

from gpu_check import results
from gpu_check.tuning import fastest, is_right
from mmcore_kernels.cuda import tuning
from support.gpu_device import device_and_dtypes

DEVICE, _ = device_and_dtypes()
CASES = tuning.cases(DEVICE)[: None if DEVICE.type == "cuda" else 2]
CANDIDATES = [
    pytest.param(case, launch, id=f"{case.name}-{number}")
    for case in CASES
    for number, launch in enumerate(case.candidates[1:], 1)
]


@pytest.mark.parametrize(("case", "launch"), CANDIDATES)
def test_a_candidate_is_right(case, launch):
    trying, run = partial(tuning.trying, case), case.prepare(DEVICE)
    with trying(case.candidates[0]):
        run()  # the built-in setting has no excuse
    try:
        assert is_right(trying, launch, case.candidates[0], run), launch
    except OutOfResources:
        pytest.skip("a candidate does not fit this card")


def _passed(case):
    """One that crashed its process would crash this one too."""
    step = json.loads(Path(os.environ["MMCORE_CHECK_STEP"], "step.json").read_text())
    tests = results.read(Path(step["results"]))[step["part"]].having("passed")
    names = {record["test"].partition("::")[2] for record in tests}
    return [
        launch
        for number, launch in enumerate(case.candidates)
        if not number or f"test_a_candidate_is_right[{case.name}-{number}]" in names
    ]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_fastest_is_kept(case, record_property):
    trying, run = partial(tuning.trying, case), case.prepare(DEVICE)

    winner, seconds, usual = fastest(trying, _passed(case), run, DEVICE)

    assert case.name in tuning.save(DEVICE, {case.name: winner}).read_text()
    change = "kept" if winner == case.candidates[0] else f"{seconds * 1e6:.0f} us with {winner}"
    record_property("figure", f"{case.name:<20}{usual * 1e6:>8.0f} us built in; {change}")
