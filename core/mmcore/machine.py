"""The cores, memory and descriptors that this process may use.

No other module asks the system, whose plain answers ignore cgroups, rlimits and CPU affinity.
"""

from __future__ import annotations

import math
import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_PROC = Path("/proc")
_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")
# Each of these counts what is mapped, touched or not. The field of /proc/self/status says how much.
_MAPPING_LIMITS = {
    "ulimit -v": (resource.RLIMIT_AS, "VmSize:"),
    "ulimit -d": (resource.RLIMIT_DATA, "VmData:"),
}
_STRICT_OVERCOMMIT = "2"

MAPPED_WEIGHTS = ".mmcore-matrix"  # the suffix of files that a model reads in every step


def usable_cores() -> int:
    """Those of its affinity mask, or its cgroups' quota rounded up if that is fewer."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()]
    for folder in _cgroup_folders("cpu"):
        version_1 = _read(folder / "cpu.cfs_quota_us") + _read(folder / "cpu.cfs_period_us")
        words = (_read(folder / "cpu.max") or version_1).split()
        if len(words) == 2 and words[0].isdigit():
            counts.append(math.ceil(int(words[0]) / int(words[1])))
    return min(count or 1 for count in counts)


def available_memory(sharers: int = 1) -> int:
    """What it may still take, if `sharers` processes divide the machine's memory evenly."""
    meminfo = _read(_PROC / "meminfo")
    kilobytes = _field(meminfo, "MemAvailable:")
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    shared = [physical // 2 if kilobytes is None else kilobytes * 1024, *_room_in_cgroups()]
    # The system counts mapped files as available, but dropping these would stall every step.
    shared = [min(shared) - _mapped_weights() * sharers]
    if _read(_PROC / "sys/vm/overcommit_memory").strip() == _STRICT_OVERCOMMIT:
        shared.append(_bytes(meminfo, "CommitLimit:") - _bytes(meminfo, "Committed_AS:"))
    return max(0, min([min(shared) // sharers, *room_under_ulimits().values()]))


def room_under_ulimits() -> dict[str, int]:
    """The bytes that it may still map under each memory rlimit that is set, by the shell's name."""
    status = _read(_PROC / "self/status")
    return {
        name: most - _bytes(status, used)
        for name, (limit, used) in _MAPPING_LIMITS.items()
        if (most := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY
    }


def resident_memory() -> int:
    """Without mapped files, which the system can drop. 0 where there is no /proc."""
    return _bytes(_read(_PROC / "self/status"), "RssAnon:")


def files_in_huge_pages() -> int:
    """The bytes of files that it has mapped in huge pages. 0 if the system won't say."""
    return _bytes(_read(_PROC / "self/smaps_rollup"), "FilePmdMapped:")


def max_open_files() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def allow_open_files(wanted: int) -> None:
    """Raise the limit towards `wanted`, as far as the system lets it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, wanted)), hard))


def confine(memory: int) -> None:
    """From now on this process gets at most so many bytes, and leaves no core dump."""
    for limit, most in ((resource.RLIMIT_DATA, memory), (resource.RLIMIT_CORE, 0)):
        with suppress(ValueError):  # it is already lower
            resource.setrlimit(limit, (most, most))


def _mapped_weights() -> int:
    lines = _read(_PROC / "self/maps").splitlines()
    spans = (line.split()[0].split("-") for line in lines if MAPPED_WEIGHTS in line)
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


def _room_in_cgroups() -> Iterator[int]:
    for folder in _cgroup_folders("memory"):
        limits = (_read(folder / name).strip() for name in _MEMORY_LIMITS)
        used = _read(folder / "memory.current") or _read(folder / "memory.usage_in_bytes")
        if used and (limit := min(map(int, filter(str.isdigit, limits)), default=None)):
            stat = _read(folder / "memory.stat")
            file_cache = sum(  # in version 1, only the totals include the cgroups below
                _field(stat, f"total_{name}") or _field(stat, name) or 0
                for name in ("active_file", "inactive_file")
            )
            yield limit - int(used) + file_cache


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it that it can see, in version 1 or 2."""
    paths: dict[str, Path] = {}  # by controller; version 2 names none
    for line in _read(_PROC / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), Path(path))
    for line in _read(_PROC / "self/mountinfo").splitlines():
        mount, _, system = line.partition(" - ")
        (root, folder), (kind, *_, options) = mount.split()[3:5], system.split()
        if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
            own = paths.get("" if kind == "cgroup2" else controller, Path(root))
            # A container may mount only its own part of the tree.
            below = own.relative_to(root) if own.is_relative_to(root) else Path()
            yield from (folder / level for level in (below, *below.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _field(text: str, name: str) -> int | None:
    lines = (line.split() for line in text.splitlines())
    return next((int(words[1]) for words in lines if words[:1] == [name]), None)


def _bytes(text: str, name: str) -> int:
    return (_field(text, name) or 0) * 1024


def seconds_waited_for_cores() -> float:
    """By all of this process's threads, while they were ready to run. 0 if the system won't say."""
    nanoseconds = 0
    with suppress(OSError):
        for thread in os.listdir("/proc/self/task"):
            with suppress(OSError), open(f"/proc/self/task/{thread}/schedstat", "rb", 0) as file:
                nanoseconds += int(file.read().split()[1])
    return nanoseconds / 1e9
