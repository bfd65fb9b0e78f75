from __future__ import annotations

from mmcore.plugin import Tokenizer, ToolFormat


def tool_format(tokenizer: Tokenizer) -> ToolFormat | None:
    return None
