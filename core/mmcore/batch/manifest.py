"""Reads a CSV list of files, as people and spreadsheets save it."""

from __future__ import annotations

import csv
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PureWindowsPath

from mmcore.batch.folders import MEDIA_SUFFIX, may_be_media, may_be_video
from mmcore.batch.text_files import is_unicode, open_text
from mmcore.batch.work_list import Entry
from mmcore.errors import StartupError
from mmcore.inputs.video_files import VIDEO_SUFFIX, is_animation
from mmcore.log import logger

_SEPARATORS = ",;\t|"
_SAMPLE_ROWS = 100
_FILE_HEADING = re.compile(r"(file|image|img|photo|picture|document|pdf)s?(file)?(name|path)?|path")
_VIDEO_HEADING = re.compile(r"(video|clip|movie)s?(file)?(name|path|url)?")
_PROMPT_HEADING = re.compile(r"prompts?|questions?")
_Row = tuple[int, list[str]]  # its first line's number, and its cells


@dataclass(frozen=True)
class _Layout:
    separator: str
    file_column: int
    first_line: int
    header: list[str]  # empty if there is none


class Manifest:
    def __init__(self, path: Path, *, videos: bool = True) -> None:
        """Without `videos`, a heading such as video means nothing, as in release 1.0."""
        self._path, self.root = path, Path(os.path.abspath(path)).parent
        self._knows_videos = videos
        self._encoding = None if is_unicode(path) else "cp1252"
        if self._encoding:
            logger.warning(
                "%s is not UTF-8, so it is read as Windows-1252. If its letters come out wrong, "
                "save it as CSV UTF-8.",
                path,
            )
        self._layout = self._find_layout()
        self._prompt_column = self._column_headed(_PROMPT_HEADING)
        self._video_column = self._other_column = None
        if videos:
            first, header = self._layout.file_column, self._layout.header
            is_first = _VIDEO_HEADING.fullmatch(_normalize_heading(_cell(header, first)))
            # Images and videos may each have a column, of which a row fills one.
            self._other_column = self._column_headed(_FILE_HEADING if is_first else _VIDEO_HEADING)
            self._video_column = first if is_first else self._other_column
        self.has_prompts = self._prompt_column is not None
        self._kept: list[int] = []

    @property
    def kept_headings(self) -> list[str]:
        return [self._layout.header[column] for column in self._kept]

    def keep_columns(self, names: Sequence[str] | None) -> None:
        """Chooses the columns that go into the output. No names means all, and None means none."""
        header, used = self._layout.header, (self._layout.file_column, self._prompt_column)
        others = [column for column, heading in enumerate(header) if heading and column not in used]
        if names is None:
            if others:
                left_out = ", ".join(repr(header[column]) for column in others)
                logger.info("Add --keep-columns to carry %s into the output.", left_out)
            return
        if not header:
            raise StartupError(f"{self._path} has no header. Add one, to name the columns to keep.")
        names = [n for word in names for n in ([word] if word in header else word.split(","))]
        named = {column for name in filter(None, names) for column in self._columns_named(name)}
        self._kept = sorted(named) or others

    def entries(self, prompt: str | None) -> Iterator[Entry]:
        """`prompt` is for rows that have none of their own."""
        layout, separator, found = self._layout, self._layout.separator, False
        has_warned = False
        for line, cells in self._rows(separator, layout.first_line):
            if cells == layout.header:  # as where two lists were joined
                continue
            if (self.has_prompts or self._kept) and any(cells[len(layout.header) :]):
                raise self._line_error(
                    line, f"has more cells than the header. Put text with {separator!r} in quotes"
                )
            column, other = layout.file_column, _cell(cells, self._other_column)
            if other and self._other_column is not None and not _cell(cells, column):
                column = self._other_column
            elif other and not has_warned and self._locate(other):
                has_warned = True
                logger.warning(
                    "Line %d of %s names two files, and only the one under %r is asked about. To "
                    "ask about both, give each a line.",
                    line,
                    self._path,
                    _cell(layout.header, column),
                )
            name = _cell(cells, column)
            if not name:
                logger.warning("Line %d of %s names no file, and is skipped.", line, self._path)
                continue
            own = _cell(cells, self._prompt_column) or prompt
            if own is None:
                raise self._line_error(line, "has no prompt. Fill it in, or give --prompt")
            path = self._locate(name)
            found = found or path is not None
            problem = "" if path else self._why_missing(name)
            # A CSV output cannot hold a NUL, and resuming compares the two.
            kept = tuple(_cell(cells, index).replace("\0", "\ufffd") for index in self._kept)
            is_video = bool(path and _is_video(Path(path), column == self._video_column))
            yield Entry(name, own if self.has_prompts else "", path or "", problem, kept, is_video)
        if not found:
            raise StartupError(
                f"{self._path} names no file that exists. Write paths that are absolute, or "
                f"relative to {self.root}."
            )

    def _column_headed(self, heading: re.Pattern[str]) -> int | None:
        headings = enumerate(map(_normalize_heading, self._layout.header))
        return next((column for column, text in headings if heading.fullmatch(text)), None)

    def _columns_named(self, name: str) -> list[int]:
        """As it is spelled, or else in any letter case."""
        header = self._layout.header
        for fold in (str, str.casefold):
            if found := [i for i, text in enumerate(header) if fold(text) == fold(name.strip())]:
                return found
        raise StartupError(
            f"{self._path} has no column {name!r}. Give --keep-columns some of: "
            f"{', '.join(map(repr, filter(None, header)))}."
        )

    def _find_layout(self) -> _Layout:
        """Prefers a column with a known heading, and then the one that names the most files."""
        rated = [pair for separator in _SEPARATORS for pair in self._layouts(separator)]
        if not rated:
            raise StartupError(
                f"{self._path} has no column of files. Give it a header with a column named file, "
                f"and save it as CSV."
            )
        return max(rated, key=lambda pair: pair[0])[1]

    def _layouts(self, separator: str) -> Iterator[tuple[tuple[int, ...], _Layout]]:
        rows: list[_Row] = []
        with suppress(StartupError):  # another separator may fit; if not, reading will say so
            rows += islice(self._rows(separator, strict=False), _SAMPLE_ROWS)
        for column in range(max((len(cells) for _, cells in rows), default=0)):
            names = [_cell(cells, column) for _, cells in rows]
            exists = [bool(name and self._locate(name)) for name in names]
            are_files = [e or self._has_suffix(n) for e, n in zip(exists, names, strict=True)]
            first = are_files.index(True) if any(are_files) else len(rows)
            ranks = [*map(self._heading_rank, names[:first])]
            rank = max(ranks, default=0)
            known = [i for i in range(first) if rank and ranks[i] == rank]
            if not (known or any(exists)):
                continue
            header_at = known[-1] if known else first - 1
            header = rows[header_at][1] if header_at >= 0 else []
            first_line = rows[header_at][0] if header else 1
            rating = any(exists), rank, sum(exists), len(header)
            yield rating, _Layout(separator, column, first_line, header)

    def _has_suffix(self, name: str) -> bool:
        return bool(MEDIA_SUFFIX.search(name) or (self._knows_videos and VIDEO_SUFFIX.search(name)))

    def _heading_rank(self, cell: str) -> int:
        """Beside a column of images, one of videos may only say where they came from."""
        heading = _normalize_heading(cell)
        if _FILE_HEADING.fullmatch(heading):
            return 2
        return int(self._knows_videos and bool(_VIDEO_HEADING.fullmatch(heading)))

    def _rows(self, separator: str, first_line: int = 1, *, strict: bool = True) -> Iterator[_Row]:
        """Empty rows are left out."""
        with open_text(self._path, "replace", self._encoding) as file:
            lines = islice(file, first_line - 1, None)
            reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
            line = first_line
            try:
                for row in reader:
                    cells = [cell.strip().strip("\ufeff\x1a") for cell in row]
                    if any(cells):
                        yield line, cells
                    line = first_line + reader.line_num
            except csv.Error as error:
                raise self._line_error(
                    line, f"is not valid CSV ({error}). Check its quotes"
                ) from None

    def _locate(self, name: str) -> str | None:
        spellings = [name, os.path.expanduser(name.replace("\\", "/"))]
        if (windows := PureWindowsPath(name)).drive:  # the files came along with the manifest
            spellings += ["/".join(windows.parts[i:]) for i in range(1, len(windows.parts))]
        spellings += [unicodedata.normalize(f, s) for s in spellings for f in ("NFC", "NFD")]
        paths = (os.path.join(base, s) for base in (self.root, "") for s in spellings)
        return next(filter(os.path.isfile, paths), None)

    def _why_missing(self, name: str) -> str:
        if re.match(r"https?://", name, re.IGNORECASE):
            return "This is a URL. Download the file, and give its path."
        if self._encoding and not name.isascii():
            return "The file does not exist. If its name looks wrong, save the manifest as UTF-8."
        return "The file does not exist. Paths are relative to the manifest's folder."

    def _line_error(self, line: int, what: str) -> StartupError:
        return StartupError(f"Line {line} of {self._path} {what}.")


def _is_video(path: Path, is_listed_as_one: bool) -> bool:
    if is_listed_as_one:
        return not may_be_media(path) or is_animation(path)
    return not MEDIA_SUFFIX.search(path.name) and may_be_video(path)


def _cell(cells: list[str], column: int | None) -> str:
    return cells[column] if column is not None and column < len(cells) else ""


def _normalize_heading(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())
