"""The output file: one run at a time appends to it, and a later run goes on from its rows."""

from __future__ import annotations

import fcntl
import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mmcore.batch.tables import Row, Table
from mmcore.errors import StartupError

_FORMAT = 1  # of the settings file, and of the rows
_UNREADABLE = (OSError, ValueError, KeyError, TypeError)
_RESTART_ADVICE = "Choose another --output, or delete this one to start again."
# Release 1.0 did not store these settings, and behaved as if they had these values.
_UNSTORED = {
    "skip_special_tokens": True,
    "keep_columns": [],
    "videos": False,
    "animations_as_videos": False,
    "frame_columns": False,
}


def earlier_setting(path: Path, name: str) -> Any:
    """What an output was begun with. None if it is new, or if `Output` is going to refuse it."""
    with suppress(*_UNREADABLE):
        if path.stat().st_size:
            return {**_UNSTORED, **_read_settings(path)[1]}[name]
    return None


class Output:
    """`settings` are those that the rows depend on. They are kept in a file beside it."""

    def __init__(self, path: Path, table: Table, settings: Mapping[str, Any]) -> None:
        self.path, self._table, self._settings = path, table, settings
        self._settings_path = _settings_path(path)
        if path.exists() and not path.is_file():
            raise StartupError(f"--output {path} is not a plain file. Name one such as out.jsonl.")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("ab", buffering=0)
        except OSError as error:
            raise StartupError(f"--output {path} cannot be written: {error.strerror}.") from None
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise StartupError(
                f"Another run is writing {path}. Wait for it, or choose another --output."
            ) from None
        except OSError:  # some network file systems have no locks
            pass
        self._size = os.fstat(self._file.fileno()).st_size
        self._failure: OSError | None = None
        self.rows = self.errors = 0

    def resume(self, on_row: Callable[[Row], None]) -> None:
        """Gives each whole row to `on_row`, and drops a last one that was cut short."""
        if self._size:
            self._check_settings()
            self._size = self._read_rows(on_row)
            self._file.truncate(self._size)
        if not self._size:
            self._write_settings()

    def append(self, row: Row) -> None:
        data = (b"" if self._size else self._table.header) + self._table.encode(row)
        try:
            if self._failure:  # no row may follow a torn one
                raise self._failure
            rest = memoryview(data)
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            with suppress(OSError):
                self._file.truncate(self._size)
            self._failure = error
            raise _unwritable(self.path, error) from None
        self._size += len(data)
        self._count(row)

    def close(self) -> None:
        self._file.close()

    def _count(self, row: Row) -> None:
        self.errors += bool(row["error"])
        self.rows += 1

    def _read_rows(self, on_row: Callable[[Row], None]) -> int:
        """Returns the offset at which the last whole row ends."""
        header, end = self._table.header, 0
        with self.path.open("rb") as file:
            if not header.startswith(file.read(len(header))):
                raise StartupError(
                    f"{self.path} does not have this run's header, as happens when a spreadsheet "
                    f"saves it. {_RESTART_ADVICE}"
                )
            try:
                for row, row_end in self._table.read(file):
                    on_row(row)
                    self._count(row)
                    end = row_end
            except (ValueError, KeyError, TypeError) as error:
                raise StartupError(
                    f"Row {self.rows + 1} of {self.path} is not as mmcore wrote it ({error}). "
                    f"Delete that row, and it is done again."
                ) from None
        return end

    def _check_settings(self) -> None:
        try:
            version, earlier = _read_settings(self.path)
        except _UNREADABLE:
            raise StartupError(
                f"{self.path} exists, but {self._settings_path.name}, which says how it was made, "
                f"is missing or damaged. Put that file back beside it to resume. {_RESTART_ADVICE}"
            ) from None
        if version != _FORMAT:
            raise StartupError(
                f"{self.path} was begun by another version of mmcore, in format {version}. Finish "
                f"it with that version. {_RESTART_ADVICE}"
            )
        if earlier.get("folder") and not os.path.exists(earlier["folder"]):  # it has been moved
            earlier["folder"] = self._settings.get("folder")
        for name in _UNSTORED.keys() & self._settings.keys():
            earlier.setdefault(name, _UNSTORED[name])
        for name in {**earlier, **self._settings}:
            if earlier.get(name) != self._settings.get(name):
                was = json.dumps(earlier.get(name), ensure_ascii=False)
                raise StartupError(
                    f"{self.path} was begun with another {name} ({was:.200}), so it cannot be "
                    f"resumed with this one. {_RESTART_ADVICE}"
                )

    def _write_settings(self) -> None:
        """Runs before the first row. Settings are read only if rows exist, so a kill is safe."""
        try:
            with self._settings_path.open("w") as file:
                json.dump({"format": _FORMAT, "settings": self._settings}, file, indent=1)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise _unwritable(self._settings_path, error) from None


def _settings_path(output: Path) -> Path:
    return Path(f"{output}.resume")


def _read_settings(output: Path) -> tuple[Any, dict[str, Any]]:
    """Returns the format's version too."""
    stored = json.loads(_settings_path(output).read_bytes())
    return stored["format"], dict(stored.get("settings", {}))


def _unwritable(path: Path, error: OSError) -> StartupError:
    return StartupError(
        f"{path} cannot be written: {error.strerror}. Put that right, and the same command resumes."
    )
