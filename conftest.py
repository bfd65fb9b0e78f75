"""Fixtures for the core's tests and the plugins'.

`make gpu-check` runs without the development tools, so none of them may be needed up here.
"""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from mmcore import LLM
from support import checkpoints

# A plugin's tests import their helpers by name, as pytest allows when it runs that folder alone.
sys.path += map(str, sorted(Path(__file__).parent.glob("plugins/*/tests")))

# No test, nor any process that it starts, may use the user's cache of quantised weights.
os.environ["MMCORE_CACHE_DIR"] = "off"

# Seconds for a test and the fixtures that it sets up. A slow one may download weights.
TIMEOUT, SLOW_TIMEOUT = 600, 3600

if find_spec("hypothesis"):
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    """Here and not in pyproject.toml, whose setting would be unknown without pytest-timeout."""
    if config.pluginmanager.hasplugin("timeout"):
        for item in items:
            seconds = SLOW_TIMEOUT if item.get_closest_marker("slow") else TIMEOUT
            given = config.getoption("timeout")  # --timeout=0 turns them off, as for a debugger
            item.add_marker(pytest.mark.timeout(seconds if given is None else given))


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    return checkpoints.write_text_model(tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    return checkpoints.write_vision_model(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="session")
def llm(vision_model):
    return LLM(vision_model, dtype="float32")


@pytest.fixture(scope="session")
def server(vision_model):
    from support.serving import serving

    with serving(vision_model, "--dtype", "float32", "--served-model-name", "tiny") as running:
        yield running
