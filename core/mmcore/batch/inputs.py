"""Tells which kind of batch an input is."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from mmcore.batch.folders import MEDIA_SUFFIX, WILDCARD, FileSearch, may_be_media, may_be_video
from mmcore.batch.manifest import Manifest
from mmcore.batch.text_files import open_text
from mmcore.errors import StartupError

_HEAD_CHARACTERS = 1024


def open_input(inputs: Sequence[str], *, videos: bool = True) -> FileSearch | Manifest | Path:
    """A path is that of a file of requests. Several inputs are what a shell makes of a glob.

    `videos` says whether a manifest's column is looked for under a video's headings too.
    """
    inputs = [text if os.path.lexists(text) else os.path.expanduser(text) for text in inputs]
    for text in inputs:
        if not (os.path.lexists(text) or WILDCARD.search(text)):
            raise StartupError(
                f"{text} does not exist. Give a folder, a glob, a CSV manifest or a JSONL file."
            )
    path = Path(inputs[0])
    if len(inputs) > 1 or os.path.isdir(path) or not os.path.exists(path):
        return FileSearch(inputs)
    if not path.is_file():
        raise StartupError(
            f"{path} is a pipe or a device. Save it as a file, so that it can resume."
        )
    if not os.access(path, os.R_OK):
        raise StartupError(f"{path} cannot be read. Check its permissions.")
    if MEDIA_SUFFIX.search(path.name) or may_be_media(path) or may_be_video(path):
        return FileSearch(inputs)
    with open_text(path, errors="replace") as file:
        head = file.read(_HEAD_CHARACTERS)
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or head.lstrip().startswith("{"):
        return path
    if "\0" in head:
        raise StartupError(
            f"{path} is not an image, a PDF, a video or a text file. Save a spreadsheet as CSV, "
            f"and unpack an archive."
        )
    return Manifest(path, videos=videos)
