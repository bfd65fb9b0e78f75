"""`truncate_prompt_tokens`"""

from __future__ import annotations

from dataclasses import replace

from mmcore.errors import InvalidRequest
from mmcore.inputs.prompts import Prompt
from mmcore.server.protocol import GenerationBody


def truncated(prompt: Prompt, body: GenerationBody, context: int) -> Prompt:
    most, length = body.truncate_prompt_tokens, len(prompt.token_ids)
    if most == -1:  # whatever leaves room for the answer
        limit = body.token_limit or 1
        most = context - (limit if limit < context else 1)
    if not most or length <= most:
        return prompt
    if prompt.plans:
        raise InvalidRequest(
            f"truncate_prompt_tokens would cut this prompt from {length} tokens to {most}, but one "
            f"with images or video is never cut. Send less, or set detail to 'low'.",
            "truncate_prompt_tokens",
        )
    if body.truncation_side == "right":  # the end, which may have opened a thought, is gone
        return replace(prompt, token_ids=prompt.token_ids[:most], text=None, thoughts=None)
    return replace(prompt, token_ids=prompt.token_ids[-most:], text=None)
