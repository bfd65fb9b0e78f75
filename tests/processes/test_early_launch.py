"""An engine is launched before its model is found, and is stopped if the model never is."""

import subprocess
import sys

import psutil
import pytest

from mmcore import EngineArgs, StartupError
from mmcore.api import client
from mmcore.api.client import EngineClient
from support.serving import wait_until


def engines():
    children = psutil.Process().children()
    return {c.pid for c in children if "mmcore.processes.engine_main" in c.cmdline()}


@pytest.fixture
def launched_by_then(monkeypatch):
    """The engines that had been launched when the search for the model began."""
    found, earlier, open_family = set(), engines(), client.open_family

    def watching(args):
        wait_until(lambda: len(engines() - earlier) == args.data_parallel_size)
        found.update(engines() - earlier)
        return open_family(args)

    monkeypatch.setattr(client, "open_family", watching)
    return found


def test_the_engine_that_serves_is_the_one_that_was_launched_first(text_model, launched_by_then):
    earlier = engines()

    started = EngineClient(EngineArgs(str(text_model), enforce_eager=True))
    try:
        assert engines() - earlier == launched_by_then
    finally:
        started.shutdown()


def test_a_model_that_is_refused_leaves_no_engine(tmp_path, launched_by_then):
    with pytest.raises(StartupError, match=r"no config\.json"):
        EngineClient(EngineArgs(str(tmp_path), data_parallel_size=2))

    assert len(launched_by_then) == 2
    assert not any(map(psutil.pid_exists, launched_by_then))


def test_the_launch_waits_for_no_large_import():
    script = (
        "import sys, mmcore.cli, mmcore.inputs.heap, mmcore.processes.launching;"
        "print({'numpy', 'PIL', 'tokenizers', 'fastapi'} & set(sys.modules))"
    )

    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
