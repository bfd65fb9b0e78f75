"""Explains the names that users give for a model, where they are not a folder or a repository."""

from __future__ import annotations

import re
from pathlib import Path

from mmcore.errors import StartupError

WORKING_FORMATS = (
    "Name a checkpoint of the model in FP8, AWQ, GPTQ, compressed-tensors or bitsandbytes, or the "
    "original checkpoint, which --quantization int8 or int4 makes smaller."
)
NO_GGUF = f"GGUF is not supported. {WORKING_FORMATS}"


def check_name(name: str) -> None:
    """Raises unless `name`, which is not a folder, may be a repository."""
    if name.lower().endswith(".gguf"):
        raise StartupError(f"{name} is a GGUF file, and {NO_GGUF}")
    if Path(name).expanduser().is_file():
        raise StartupError(f"{name} is a file. Give the folder that holds config.json.")
    if name.startswith(("/", ".", "~")):
        raise StartupError(f"There is no folder {name}. Check the path.")
    if re.fullmatch(r"[\w./-]+:[\w.-]+", name):  # as llama.cpp and Ollama name their files
        raise StartupError(f"{name} has a tag, which picks a GGUF file, and {NO_GGUF}")
    if page := re.match(r"(?:https?://)?(?:huggingface|hf)\.co/([\w.-]+/[\w.-]+)", name):
        raise StartupError(f"{name} is a web address. Name the repository: {page[1]}")
    if pinned := re.fullmatch(r"([\w.-]+/[\w.-]+)@([\w./-]+)", name):
        raise StartupError(f"{name} holds a revision. Write {pinned[1]} --revision {pinned[2]}")
