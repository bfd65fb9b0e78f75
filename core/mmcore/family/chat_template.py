"""Reads `--chat-template`."""

from __future__ import annotations

from pathlib import Path

from mmcore.errors import StartupError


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
