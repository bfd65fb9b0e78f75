"""Opens a batch's text inputs: UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TextIO


def open_text(path: Path, errors: str = "strict", encoding: str | None = None) -> TextIO:
    # A statistical detector would not do: it takes some short UTF-8 files for Windows-1252.
    with path.open("rb") as file:
        encoding = encoding or json.detect_encoding(file.read(4))  # works on any text
    return path.open(encoding=encoding, errors=errors, newline="")


def is_unicode(path: Path) -> bool:
    """Whether the whole file decodes. It is read a line at a time."""
    try:
        with open_text(path) as file:
            for _ in file:
                pass
    except UnicodeError:
        return False
    return True
