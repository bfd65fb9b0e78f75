"""Fixtures for the tiny checkpoint."""

import shutil

import pytest
import torch
import transformers

from llava_next_checkpoints import TINY
from mmcore import LLM
from mmcore.testing import (
    BoundPlugin,
)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(TINY, tmp_path / "tiny")


@pytest.fixture(scope="module")
def tiny():
    return LLM(str(TINY), dtype="float32")


@pytest.fixture(scope="module")
def family():
    return BoundPlugin(TINY)


@pytest.fixture(scope="module")
def reference():
    return transformers.AutoModelForImageTextToText.from_pretrained(TINY, dtype=torch.float32)


@pytest.fixture(scope="module")
def processor():
    return transformers.AutoProcessor.from_pretrained(TINY, backend="pil")
