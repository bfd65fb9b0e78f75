"""Llama's JSON tool calls."""

from __future__ import annotations

from mmcore.plugin import Tokenizer, ToolFormat


def tool_format(tokenizer: Tokenizer) -> ToolFormat | None:
    marker = tokenizer.token_id("<|python_tag|>")
    return None if marker is None else ToolFormat(marker_id=marker, arguments_key="parameters")
