"""Reads `--chat-template`, and the template of an adapter."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from mmcore.errors import StartupError
from mmcore.family.source import Source
from mmcore.tokenizing.template import stored_template


def read_chat_template(template: str | None) -> str | None:
    """`template` is a path, or the template itself."""
    if template is None or "{{" in template or "{%" in template:
        return template
    try:
        return Path(template).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(
            f"The chat template {template!r} is neither Jinja nor a readable file: {error}"
        ) from error


def adapters_template(source: Source, with_images: bool) -> str | None:
    """For an adapter that was given as the model, if the tokenizer's files have another template.

    A trainer that saves only a tokenizer copies the base's template for text, and leaves out that
    of its processor.
    """
    if source.adapter is None:
        return None
    read = partial(stored_template, with_images=with_images)
    wanted = read(source.adapter.files)
    if wanted in (None, stored_template(source.checkpoint, with_images=False)):
        wanted = read(source.checkpoint)
    return None if wanted == read(source.tokenizer) else wanted
