"""Fixtures for the tiny checkpoint."""

import pytest

from mmcore import LLM
from mmcore.testing import (
    BoundPlugin,
)
from phi3v_checkpoints import (
    TINY,
)


@pytest.fixture(scope="module")
def phi():
    return LLM(str(TINY), dtype="float32")


@pytest.fixture(scope="module")
def family():
    return BoundPlugin(TINY)
