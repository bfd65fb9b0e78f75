"""Finds the images, PDFs and videos in folders, or that a glob matches."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from mmcore.batch.work_list import Entry
from mmcore.inputs.formats import HEAD_BYTES, format_of
from mmcore.inputs.video_files import video_type

# A file that is named so gets a row whatever it holds, even if its format cannot be read.
MEDIA_SUFFIX = re.compile(
    r"\.(pdf|jpe?g|jpe|jfif|mpo|a?png|webp|gif|bmp|tiff?|hei[cf]|hif|avif|jxl|jp2|svg|psd)$",
    re.IGNORECASE,
)
WILDCARD = re.compile(r"[*?[]")

_ANY_FOLDERS = "**"
_EVERYTHING = (_ANY_FOLDERS, "*")
_Pattern = tuple[str, ...]


class FileSearch:
    """Names are relative to `root`. It keeps no listing, so files come in no particular order."""

    def __init__(self, inputs: Sequence[str]) -> None:
        self._starts = [_split_glob(text) for text in inputs]
        self.root = Path(os.path.commonpath([folder for folder, _ in self._starts]))
        self.skipped = 0  # files that are neither images, PDFs nor videos

    def __iter__(self) -> Iterator[Entry]:
        for folder, wanted in self._starts:
            if isinstance(wanted, Path):
                yield from self._file(wanted)
            else:
                yield from self._walk(folder, {wanted}, [folder.resolve()])

    def _walk(
        self, folder: Path, patterns: set[_Pattern], ancestors: list[Path]
    ) -> Iterator[Entry]:
        patterns = patterns | {p[1:] for p in patterns if p[0] == _ANY_FOLDERS}
        try:
            with os.scandir(folder) as listing:
                for item in listing:
                    rest = _remaining_patterns(item.name, patterns)
                    if not rest:
                        continue
                    if not os.path.isdir(item):
                        yield from self._file(Path(item)) if () in rest else ()
                    elif rest - {()} and not (
                        item.is_symlink() and _is_redundant_link(Path(item), ancestors)
                    ):
                        inner = Path(item)
                        yield from self._walk(inner, rest - {()}, [*ancestors, inner.resolve()])
        except OSError as error:
            yield self._entry(folder, f"The folder cannot be read: {error.strerror}.")

    def _file(self, path: Path) -> Iterator[Entry]:
        if MEDIA_SUFFIX.search(path.name) or may_be_media(path):
            yield self._entry(path)
        elif may_be_video(path):
            yield replace(self._entry(path), is_video=True)
        else:
            self.skipped += 1

    def _entry(self, path: Path, problem: str = "") -> Entry:
        return Entry(_as_text(path.relative_to(self.root)), path=str(path), problem=problem)


def may_be_media(path: Path) -> bool:
    """Judges by the first bytes. An unreadable file counts, so that it gets an error row."""
    if not os.path.isfile(path):  # opening a pipe would block
        return False
    try:
        with path.open("rb") as file:
            return format_of(file.read(HEAD_BYTES)) is not None
    except OSError:
        return True


def may_be_video(path: Path) -> bool:
    """Judges by the first bytes, or else by the name. An animated image does not count."""
    head = b""
    if os.path.isfile(path):
        with suppress(OSError), path.open("rb") as file:
            head = file.read(HEAD_BYTES)
    return video_type(head, path.name) is not None


def _split_glob(text: str) -> tuple[Path, _Pattern | Path]:
    """A folder, and the pattern or the one file that is wanted in it."""
    path = Path(os.path.abspath(text))
    if os.path.isdir(path):
        return path, _EVERYTHING
    if os.path.lexists(path):
        return path.parent, path
    folder = next(filter(os.path.isdir, path.parents))
    parts = path.relative_to(folder).parts
    pattern = [
        part
        for part, following in zip(parts, [*parts[1:], None], strict=True)
        if not part == following == _ANY_FOLDERS
    ]
    return folder, (*pattern, "*") if pattern[-1] == _ANY_FOLDERS else tuple(pattern)


def _remaining_patterns(name: str, patterns: set[_Pattern]) -> set[_Pattern]:
    """What is left of each pattern whose first part matches. Only a dot matches a leading dot."""
    return {
        pattern if pattern[0] == _ANY_FOLDERS else pattern[1:]
        for pattern in patterns
        if fnmatchcase(name, pattern[0]) and (name[0] != "." or pattern[0][0] == ".")
    }


def _is_redundant_link(link: Path, ancestors: list[Path]) -> bool:
    """Whether a link leads back up, or to a folder that is searched under its own name."""
    target, top = link.resolve(), ancestors[0]
    if any(folder.is_relative_to(target) for folder in ancestors):
        return True
    return target.is_relative_to(top) and "/." not in f"/{target.relative_to(top)}"


def _as_text(path: Path) -> str:
    r"""A byte that is not UTF-8 is written as \xe9, and no two names come out the same."""
    unambiguous = re.sub(rb"\\(?=x[0-9a-f]{2})", rb"\\x5c", os.fsencode(path))
    return unambiguous.decode(errors="backslashreplace")
