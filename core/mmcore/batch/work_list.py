"""What there is to do and what is done, in a temporary database so that memory stays flat."""

from __future__ import annotations

import json
import os
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass

_TABLES = """
CREATE TABLE entries (
    name TEXT, details TEXT, path BLOB, problem TEXT, is_video INT, UNIQUE (name, details)
);
CREATE TABLE done (name TEXT, details TEXT, page INT, pages INT, UNIQUE (name, details, page));
"""
_UNFINISHED = """
NOT EXISTS (
    SELECT 1 FROM done WHERE (name, details) = (entries.name, entries.details)
    GROUP BY name HAVING count(*) >= max(pages) OR min(page) = 0
)
"""
_CHANGED = """
SELECT name FROM done WHERE EXISTS (SELECT 1 FROM entries WHERE name = done.name)
AND NOT EXISTS (SELECT 1 FROM entries WHERE (name, details) = (done.name, done.details))
"""


@dataclass(frozen=True)
class Entry:
    """A file or a request. `name`, `variant` and `kept` together identify its rows."""

    name: str
    variant: str = ""  # a manifest row's own prompt, or the hash of a request
    path: str = ""
    problem: str = ""  # why it cannot be answered, if that is known already
    kept: tuple[str, ...] = ()  # a manifest row's cells that go into the output
    is_video: bool = False

    @property
    def key(self) -> tuple[str, str]:
        return self.name, json.dumps([self.variant, *self.kept])


class WorkList:
    """It lasts for one run. The output alone records what is done."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")  # an unlinked file, behind a cache of 2 MB
        self._database.executescript(_TABLES)

    def __len__(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM entries").fetchone()[0])

    def add(self, entry: Entry) -> None:
        values = *entry.key, os.fsencode(entry.path), entry.problem, entry.is_video
        self._database.execute("INSERT OR IGNORE INTO entries VALUES (?, ?, ?, ?, ?)", values)

    def has_name(self, name: str) -> bool:
        query = "SELECT 1 FROM entries WHERE name = ?"
        return bool(self._database.execute(query, (name,)).fetchone())

    def mark_done(self, entry: Entry, page: int | None = None, pages: int | None = None) -> None:
        values = *entry.key, page or 0, pages or 1
        self._database.execute("INSERT OR IGNORE INTO done VALUES (?, ?, ?, ?)", values)

    def is_done(self, entry: Entry, page: int | None = None) -> bool:
        query = "SELECT 1 FROM done WHERE (name, details, page) = (?, ?, ?)"
        values = *entry.key, page or 0
        return bool(self._database.execute(query, values).fetchone())

    def first_changed(self) -> str | None:
        """The name of an entry whose finished row was made with another prompt or request."""
        found = self._database.execute(_CHANGED).fetchone()
        return str(found[0]) if found else None

    def count_unfinished(self) -> int:
        query = f"SELECT count(*) FROM entries WHERE {_UNFINISHED}"
        return int(self._database.execute(query).fetchone()[0])

    def unfinished(self, *, by_name: bool) -> Iterator[Entry]:
        order = "name" if by_name else "rowid"
        query = f"SELECT * FROM entries WHERE {_UNFINISHED} ORDER BY {order}"
        for name, details, path, problem, is_video in self._database.execute(query):
            variant, *kept = json.loads(details)
            yield Entry(name, variant, os.fsdecode(path), problem, tuple(kept), bool(is_video))

    def close(self) -> None:
        self._database.close()
