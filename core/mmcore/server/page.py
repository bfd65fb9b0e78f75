"""The playground."""

from __future__ import annotations

from fastapi import FastAPI

from mmcore.inputs.prompts import Prompt
from mmcore.server.transport import Json

PAGE_PATHS = frozenset({"/"})  # what a browser loads by itself, without a Bearer header


def add_playground(app: FastAPI) -> None:
    pass


def describe_images(prompt: Prompt) -> list[Json]:
    return []
