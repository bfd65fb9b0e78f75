"""Collects the tokens that end an answer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mmcore.tokenizing.base import Tokenizer


def collect_stop_token_ids(
    generation_config: Mapping[str, Any],
    config: Mapping[str, Any],
    tokenizer: Tokenizer,
    claimed: Sequence[str],
) -> frozenset[int]:
    """The first `eos_token_id` in the configs, the tokenizer's EOS, and the plugin's `claimed`."""
    configs = (generation_config, config, config.get("text_config") or {})
    stated: Any = next(
        (c["eos_token_id"] for c in configs if c.get("eos_token_id") is not None), []
    )
    named = [tokenizer.eos_token_id, *map(tokenizer.token_id, claimed)]
    ids = [*(stated if isinstance(stated, list) else [stated]), *named]
    return frozenset(token for token in ids if token is not None)
