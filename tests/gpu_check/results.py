"""A check's results: a file that grows by a line for each, and the report made from it."""

from __future__ import annotations

import json
import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Record = dict[str, Any]

_DETAIL_CHARACTERS = 6000
_SHOWN_FAILURES = 20  # of a part, in full


def append(file: Path, **record: Any) -> None:
    """In one write, so that several processes can share the file."""
    if len(detail := record.get("detail", "")) > _DETAIL_CHARACTERS:
        half = _DETAIL_CHARACTERS // 2
        record["detail"] = f"{detail[:half]}\n[...]\n{detail[-half:]}"
    descriptor = os.open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
    try:
        os.write(descriptor, json.dumps(record).encode() + b"\n")
    finally:
        os.close(descriptor)


@dataclass
class PartResults:
    tests: dict[str, Record] = field(default_factory=dict)  # the latest result of each
    figures: list[str] = field(default_factory=list)  # what its benchmarks printed
    machines: list[str] = field(default_factory=list)
    seconds: float = 0
    finished: bool = False

    def add(self, record: Record) -> None:
        if "test" in record:
            self.tests[record["test"]] = record
        if "line" in record:
            self.figures.append(record["line"])
        if "forget" in record:
            self.tests.pop(record["forget"], None)
        if "machine" in record:
            self.machines = [*dict.fromkeys([*self.machines, record["machine"]])]
            self.finished = False
        if "finished" in record:
            self.finished = record["finished"]
            self.seconds += record["seconds"]

    def having(self, *statuses: str) -> list[Record]:
        return [record for record in self.tests.values() if record["status"] in statuses]

    @property
    def verdict(self) -> str:
        if self.having("failed"):
            return "failed"
        if not self.finished:
            return "unfinished" if self.machines else "not run"
        return "passed" if self.having("passed") else "skipped"

    @property
    def summary(self) -> str:
        counts = Counter(record["status"] for record in self.tests.values())
        told = ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
        cut = ", more to run" if self.verdict == "failed" and not self.finished else ""
        return f"{self.verdict} ({told}{cut}; {self.seconds:.0f} s)" if told else self.verdict


def read(file: Path) -> defaultdict[str, PartResults]:
    parts: defaultdict[str, PartResults] = defaultdict(PartResults)
    for line in file.read_text().splitlines() if file.exists() else ():
        with suppress(ValueError):  # the line is still being written
            record = json.loads(line)
            if record.get("reset"):
                parts.pop(record["part"], None)
            parts[record["part"]].add(record)
    return parts


class Results:
    """The folder of results. It is also copied to `mirror`, as it changes."""

    def __init__(self, folder: Path, parts: Sequence[str], mirror: Path | None = None) -> None:
        self.folder, self._parts, self._mirror = folder, parts, mirror
        self.file, self.log = folder / "results.jsonl", folder / "log.txt"
        self.report, self.tuning = folder / "report.md", folder / "tuning"
        self._published: int | None = None
        for made in filter(None, (self.tuning, mirror)):
            made.mkdir(parents=True, exist_ok=True)
        self.file.touch()
        self.log.touch()

    def add(self, part: str, **record: Any) -> None:
        append(self.file, part=part, **record)

    def __getitem__(self, part: str) -> PartResults:
        return read(self.file)[part]

    def publish(self) -> None:
        if self._published == (size := self.file.stat().st_size):
            return
        self._published, parts = size, read(self.file)
        lines = ["# gpu-check", "", *(f"- {name}: {parts[name].summary}" for name in self._parts)]
        for name in self._parts:
            lines += _section(name, parts[name]) if parts[name].machines else []
        self.report.write_text("\n".join(lines) + "\n")
        if self._mirror:
            for file in self.report, self.file, self.log, *self.tuning.glob("*.json"):
                shutil.copy(file, self._mirror)


def _section(name: str, part: PartResults) -> list[str]:
    lines = ["", f"## {name}", "", *part.machines]
    if part.figures:
        lines += ["", "```text", *part.figures, "```"]
    for reason, count in Counter(record["detail"] for record in part.having("skipped")).items():
        lines += ["", f"Skipped {count}: {reason}"]
    for index, record in enumerate(part.having("failed")):
        lines += ["", f"Failed: `{record['test']}`"]
        lines += ["", "```text", record["detail"], "```"] if index < _SHOWN_FAILURES else []
    return lines
