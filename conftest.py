"""Fixtures for the core's tests and the plugins'."""

import pytest
from hypothesis import HealthCheck, settings

from mmcore import LLM
from support import checkpoints
from support.serving import serving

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
    with serving(vision_model, "--dtype", "float32", "--served-model-name", "tiny") as running:
        yield running
