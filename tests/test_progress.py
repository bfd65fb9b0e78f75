import logging
import re
import threading

import pytest

from mmcore import LLM, EngineArgs, progress
from mmcore.api.client import EngineClient
from mmcore.worker import step_size
from support.serving import wait_until


@pytest.fixture
def said(caplog, monkeypatch):
    """The stages that have been reported so far."""
    monkeypatch.setattr(progress, "_EVERY_SECONDS", 0.02)
    with caplog.at_level(logging.INFO, "mmcore"):
        yield lambda: re.findall(r"Still in (.*), after \d+ s\.", caplog.text)


def test_a_slow_stage_of_llm_is_named_again_and_again(said, text_model, monkeypatch):
    profile = step_size.profile

    def slow_profile(*arguments, **named):
        wait_until(lambda: said().count("memory profiling") >= 2)
        return profile(*arguments, **named)

    monkeypatch.setattr(step_size, "profile", slow_profile)

    LLM(text_model, enforce_eager=True)

    assert said().count("memory profiling") >= 2


@pytest.mark.slow
def test_the_frontend_reports_for_an_engine_that_is_still_importing(said, text_model):
    EngineClient(EngineArgs(model=text_model, enforce_eager=True)).shutdown()

    assert "start-up" in said()


def test_reports_end_with_a_stage_that_fails(said):
    before = set(threading.enumerate())

    with pytest.raises(ZeroDivisionError), progress.showing_progress(lambda: "a test"):
        wait_until(said)
        raise ZeroDivisionError

    wait_until(lambda: set(threading.enumerate()) <= before)
