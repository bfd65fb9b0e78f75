"""A plugin that fails at start-up ends it with an error that names the plugin and the hook."""

import os
import subprocess
import sys
from itertools import product

import pytest

from mmcore import LLM, StartupError

HOOKS = ["claim", "load_tokenizer", "build_model", "dummy_images", "graphs"]


@pytest.mark.parametrize(
    ("hook", "kind"), [*product(HOOKS, ["raise", "shape", "memory", "sys_exit"])]
)
def test_in_the_library(faulty_model, plugin_folder, monkeypatch, hook, kind):
    monkeypatch.syspath_prepend(plugin_folder)
    monkeypatch.setenv("FAULT_AT_START", f"{hook} {kind}")

    with pytest.raises(StartupError, match=r"plugin faulty|faulty plugin") as caught:
        LLM(faulty_model)

    assert hook == "claim" or f"mmcore_{hook}" in str(caught.value)
    assert kind != "raise" or "an injected fault" in str(caught.value)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("claim raise", "an injected fault"),
        ("load_tokenizer raise", "an injected fault"),
        ("build_model raise", "an injected fault"),
        pytest.param("dummy_images exit", "exited with status 3", marks=pytest.mark.slow),
        pytest.param("build_model hang", "is stuck in loading", marks=pytest.mark.slow),
        pytest.param("claim hang", "mmcore_claim did not return", marks=pytest.mark.slow),
    ],
)
def test_in_the_server(faulty_model, plugin_env, fault, cause):
    command = [sys.executable, "-m", "mmcore", "serve", faulty_model, "--port", "0"]
    env = {**os.environ, **plugin_env, "FAULT_AT_START": fault}

    run = subprocess.run(
        [*command, "--step-timeout", "1"], env=env, capture_output=True, text=True, timeout=200
    )

    last_line = run.stderr.splitlines()[-1]
    assert run.returncode != 0 and "Serving" not in run.stderr
    assert cause in last_line and not last_line.startswith("ValueError"), run.stderr
