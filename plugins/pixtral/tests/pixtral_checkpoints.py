"""The tiny checkpoints, in Mistral's format and in transformers', and ways to vary them."""

import json
import shutil
from functools import cache
from pathlib import Path

import pytest

from mmcore import LLM
from mmcore.plugin import ChatOptions
from mmcore.testing import (
    BoundPlugin,
    read_golden,
)

DATA = Path(__file__).parent / "data"
WEIGHTS = {"native": "consolidated.safetensors", "hf": "model.safetensors"}
IMG, BREAK, END = 10, 12, 13
IMAGE = {"type": "image"}
both_formats = pytest.mark.parametrize("form", WEIGHTS)


@cache
def family(form):
    return BoundPlugin(DATA / form)


def copied(folder, *forms):
    for form in forms:
        shutil.copytree(DATA / form, folder, dirs_exist_ok=True)
    return str(folder)


def edit(file, *path, **changes):
    """A value of ... removes the key."""
    whole = section = json.loads(file.read_text())
    for key in path:
        section = section[key]
    section.update(changes)
    for key in [key for key, value in changes.items() if value is ...]:
        del section[key]
    file.write_text(json.dumps(whole))


def golden(form, name):
    return next(c for c in read_golden(DATA / form / "golden.json") if c["name"] == name)


def quick(folder, **options):
    """Starts quickly, because it profiles a small image."""
    small = {"size": {"longest_edge": 64}}
    return LLM(folder, **{"dtype": "float32", "mm_processor_kwargs": small, **options})


def ids_of(messages, bound=None):
    return (bound or family("native")).tokenizer.encode_chat(messages, ChatOptions()).token_ids
