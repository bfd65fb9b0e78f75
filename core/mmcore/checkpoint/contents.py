"""Explains a folder or repository that holds something other than a whole checkpoint."""

from __future__ import annotations

from fnmatch import filter as matching

from mmcore.checkpoint import hub
from mmcore.checkpoint.adapter_files import CONFIG
from mmcore.checkpoint.files import Checkpoint
from mmcore.checkpoint.names import NO_GGUF
from mmcore.errors import StartupError
from mmcore.log import logger

# Without one of these a model may still run, but answer otherwise than its makers meant.
_SHAPING = (
    "generation_config.json",
    "chat_template.json",
    "chat_template.jinja",
    "tokenizer_config.json",
    "tokenizer.json",
)


def is_an_adapter(checkpoint: Checkpoint) -> bool:
    """Whether it holds an adapter, and no model of its own."""
    if not checkpoint.has(CONFIG):
        return False
    described = checkpoint.has("config.json") or checkpoint.has("params.json")
    return not described or _is_weightless(_files(checkpoint)[1])


def _files(checkpoint: Checkpoint) -> tuple[list[str], list[str]]:
    """Those that its repository lists, and all."""
    name, folder, cache = checkpoint.name, checkpoint.folder, checkpoint.download_dir
    listed = hub.listed_files(name, folder.name, cache) if checkpoint.on_hub else []
    return listed, [*listed, *(path.name for path in folder.glob("*"))]


def _is_weightless(files: list[str]) -> bool:
    """A trainer keeps its checkpoints in folders, which a repository lists too."""
    weights = matching(files, "*.safetensors") + matching(files, "pytorch_model*.bin")
    return all(file.rpartition("/")[2].startswith("adapter_") for file in weights)


def check_contents(checkpoint: Checkpoint) -> None:
    name, (listed, files) = checkpoint.name, _files(checkpoint)
    if is_an_adapter(checkpoint):
        raise StartupError(f"{name} is itself a LoRA adapter, and adapters cannot be stacked.")
    if _is_weightless(files) and not (checkpoint.load_format == "dummy" and checkpoint.config):
        _explain_other_kinds(checkpoint, files)
    elif checkpoint.has(CONFIG):
        logger.warning(
            "%s also holds a LoRA adapter, which is not applied unless --lora-modules names it.",
            name,
        )
    uncached = [file for file in listed if not checkpoint.has(file)]
    if "config.json" in uncached and not checkpoint.has("params.json"):
        raise hub.not_cached(name, "config.json")
    for file in _SHAPING:
        if file in uncached:
            logger.warning("%s Going on without it.", hub.not_cached(name, file))


def _explain_other_kinds(checkpoint: Checkpoint, files: list[str]) -> None:
    name, folder = checkpoint.name, checkpoint.folder
    if matching(files, "*.gguf"):
        raise StartupError(f"{name} holds only GGUF weights, and {NO_GGUF}")
    inner = sorted([*folder.glob("*/config.json"), *folder.glob("snapshots/*/config.json")])
    if inner and not checkpoint.config and not checkpoint.on_hub:
        raise StartupError(
            f"{name} has no config.json, but a folder in it does. Name that: {inner[-1].parent}"
        )
