"""The helpers for a plugin's own tests. The shipped plugins' tests show that they accept."""

import json
import shutil
from pathlib import Path

import pytest

from mmcore import LLM, InvalidRequest
from mmcore.plugin import ImageOptions
from mmcore.testing import BoundPlugin, check_golden, greedy, logprobs_of, read_golden


@pytest.fixture
def case(tiny_heron):
    return next(c for c in read_golden(Path(tiny_heron, "golden.json")) if c["name"] == "small")


@pytest.fixture
def engine(heron, tiny_heron):
    return LLM(tiny_heron, dtype="float32", enforce_eager=True)


def test_a_golden_case_fails_on_each_kind_of_difference(engine, case):
    prompt, ids, logprobs = (
        case[k] for k in ("prompt_token_ids", "output_token_ids", "output_logprobs")
    )
    shifted = {"output_logprobs": [*logprobs[:-1], logprobs[-1] + 0.01]}
    wrong = [
        ("prompt", {"prompt_token_ids": prompt[:-1]}),
        ("prompt", {"prompt_token_ids": [*prompt[:-1], prompt[-1] + 1]}),
        ("tokens", {"output_token_ids": [*ids[:-1], ids[-1] + 1]}),
        ("logprobs", shifted),
        ("logprobs", {"output_logprobs": [float("nan")] * len(ids)}),
    ]

    for what, change in wrong:
        with pytest.raises(AssertionError, match=f"the case 'small', the {what}"):
            check_golden(engine, [case, case | change])
    check_golden(engine, [case | shifted], tolerance=0.02)
    check_golden(engine, [case | {"prompt_token_ids": [-1, *prompt[1:]]}])


def test_checking_no_case_is_an_error(llm):
    with pytest.raises(ValueError, match="no case"):
        check_golden(llm, [])


def test_an_answer_without_logprobs_says_how_to_get_them(llm):
    with pytest.raises(ValueError, match="logprobs=0"):
        logprobs_of(llm.generate("fox", greedy(1))[0].outputs[0])


def test_runs_are_written_out_and_a_data_url_is_kept(tmp_path):
    turn = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    file = tmp_path / "golden.json"
    file.write_text(json.dumps([{"messages": [turn], "prompt_token_ids": [1, [7, 3], 2]}]))

    assert read_golden(file) == [{"messages": [turn], "prompt_token_ids": [1, 7, 7, 7, 2]}]


def test_a_missing_image_is_named(tiny_heron, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"small\.png"):
        read_golden(shutil.copy(Path(tiny_heron, "golden.json"), tmp_path))


def test_a_plan_follows_the_engines_settings_and_the_requests_options(heron, tiny_heron):
    def tokens(options=None, **settings):
        return len(BoundPlugin(tiny_heron, **settings).plan_image(96, 96, options).token_ids)

    assert tokens() == 9 * 16
    assert tokens(max_image_tokens=100) == tokens(ImageOptions(scale=0.5)) == 4 * 16
    assert tokens(ImageOptions(low_detail=True)) == 16
    with pytest.raises(InvalidRequest, match="colour"):
        tokens(ImageOptions(settings={"colour": 1}))
