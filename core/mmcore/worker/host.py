"""The memory and cores that this process may use, within any cgroup limits."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_PROC = Path("/proc")


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _field(text: str, name: str) -> int | None:
    lines = (line.split() for line in text.splitlines())
    return next((int(words[1]) for words in lines if words[:1] == [name]), None)


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, in version 1 or 2."""
    for line in _read(_PROC / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (_CGROUPS / controllers / folder for folder in (own, *own.parents))


def available_memory() -> int:
    kilobytes = _field(_read(_PROC / "meminfo"), "MemAvailable:")
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    available = physical // 2 if kilobytes is None else kilobytes * 1024
    for folder in _cgroup_folders("memory"):
        limit = (_read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")).strip()
        used = _read(folder / "memory.current") or _read(folder / "memory.usage_in_bytes")
        if limit.isdigit() and used:
            stat = _read(folder / "memory.stat")
            file_cache = sum(_field(stat, name) or 0 for name in ("active_file", "inactive_file"))
            available = min(available, int(limit) - int(used) + file_cache)
    return max(available, 0)


def resident_memory() -> int:
    """Without mapped files, which the system can drop. 0 where there is no /proc."""
    return (_field(_read(_PROC / "self/status"), "RssAnon:") or 0) * 1024


def core_quota() -> int | None:
    quotas = []
    for folder in _cgroup_folders("cpu"):
        version_1 = _read(folder / "cpu.cfs_quota_us") + _read(folder / "cpu.cfs_period_us")
        words = (_read(folder / "cpu.max") or version_1).split()
        if len(words) == 2 and words[0].isdigit():
            quotas.append(math.ceil(int(words[0]) / int(words[1])))
    return min(quotas, default=None)
