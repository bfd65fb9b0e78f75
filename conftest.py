"""Fixtures for the core's tests and the plugins'.

`make gpu-check` runs without the development tools, so none of them may be needed up here.
"""

from importlib.util import find_spec

import pytest

from mmcore import LLM
from support import checkpoints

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
