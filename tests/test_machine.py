import os
import re
import resource
from pathlib import Path

import pytest

import mmcore
from mmcore import machine

V2 = "30 23 0:26 {root} {here}/unified rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "31 23 0:27 {root} {here}/memory rw - cgroup cgroup rw,memory\n"
    "32 23 0:28 {root} {here}/cpu,cpuacct rw - cgroup cgroup rw,cpuacct,cpu\n"
    "33 23 0:29 {root} {here}/cpuset rw - cgroup cgroup rw,cpuset\n"
)
OTHER = "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n23 22 0:5 / /mnt/a\\040b rw - tmpfs  rw\n"


@pytest.fixture
def pretend(tmp_path, monkeypatch):
    """A machine of 8 cores and 99 KiB, with these files."""

    def write(files, mounts="", root="/", rlimits=None):
        mountinfo = OTHER + mounts.format(root=root, here=tmp_path)
        usual = {"meminfo": "MemAvailable: 99 kB", "self/mountinfo": mountinfo.strip()}
        for name, text in (usual | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        monkeypatch.setattr(machine, "_PROC", tmp_path)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: {*range(8)}, raising=False)
        unlimited = resource.RLIM_INFINITY
        monkeypatch.setattr(resource, "getrlimit", lambda n: [(rlimits or {}).get(n, unlimited)])

    return write


def version_2(folder):
    return {
        f"unified/{folder}/memory.max": "5000",
        f"unified/{folder}/memory.current": "3000",
        f"unified/{folder}/memory.stat": "inactive_file 500",
        f"unified/{folder}/cpu.max": "250000 100000",
    }


def version_1(folder):
    return {
        f"memory/{folder}/memory.limit_in_bytes": "5000",
        f"memory/{folder}/memory.usage_in_bytes": "3000",
        f"memory/{folder}/memory.stat": "active_file 1\ntotal_active_file 500",
        f"cpu,cpuacct/{folder}/cpu.cfs_quota_us": "300000",
        f"cpu,cpuacct/{folder}/cpu.cfs_period_us": "100000",
    }


LOOSER = {"unified/pod/job/memory.max": "max", "unified/pod/job/cpu.max": "600000 100000"}
HIGH = {"unified/memory.max": "max", "unified/memory.high": "5000"}
CGROUPS = {
    "version 2, limited above": ("0::/pod/job", V2, "/", version_2("pod") | LOOSER),
    "version 2, in a namespace": ("0::/", V2, "/", version_2(".")),
    "version 2, throttled and not killed": ("0::/", V2, "/", version_2(".") | HIGH),
    "version 1": ("4:memory:/job\n3:cpuacct,cpu:/job", V1, "/", version_1("job")),
    "version 1, in a container": ("4:memory:/c\n3:cpuacct,cpu:/c", V1, "/c", version_1(".")),
    "version 1, nested in one": ("4:memory:/c/d\n3:cpuacct,cpu:/c/d", V1, "/c", version_1("d")),
    "version 1, path unrelated": ("4:memory:/x\n3:cpuacct,cpu:/x", V1, "/c", version_1(".")),
    "both versions": ("4:memory:/a\n3:cpu,cpuacct:/a\n0::/b", V1 + V2, "/", version_1("a")),
}


@pytest.mark.parametrize(("own", "mounts", "root", "files"), CGROUPS.values(), ids=CGROUPS)
def test_the_tightest_cgroup_limits_hold(pretend, own, mounts, root, files):
    pretend({"self/cgroup": own, **files}, mounts, root)

    assert (machine.available_memory(), machine.usable_cores()) == (2500, 3)


def test_a_cgroup_without_limits_leaves_the_whole_machine(pretend):
    files = {"cpu,cpuacct/cpu.cfs_quota_us": "-1", "cpu,cpuacct/cpu.cfs_period_us": "100000"}
    files |= {
        "memory/memory.limit_in_bytes": str(2**63 - 4096),
        "memory/memory.usage_in_bytes": "1",
    }
    pretend({"self/cgroup": "4:memory:/\n3:cpu,cpuacct:/", **files}, V1)

    assert (machine.available_memory(), machine.usable_cores()) == (99 * 1024, 8)


@pytest.mark.parametrize(("limit", "room"), [(resource.RLIMIT_AS, 10), (resource.RLIMIT_DATA, 30)])
def test_an_rlimit_is_each_process_s_own_and_the_machine_is_shared(pretend, limit, room):
    pretend({"self/status": "VmSize: 30 kB\nVmData: 10 kB"}, rlimits={limit: 40 * 1024})

    assert [machine.available_memory(n) / 1024 for n in (1, 3, 11)] == [room, room, 9]


@pytest.mark.parametrize(("mode", "room"), [("0", 99), ("2", 20)])
def test_the_commit_limit_holds_only_under_strict_overcommit(pretend, mode, room):
    meminfo = "MemAvailable: 99 kB\nCommitLimit: 50 kB\nCommitted_AS: 30 kB"
    pretend({"meminfo": meminfo, "sys/vm/overcommit_memory": mode})

    assert machine.available_memory() == room * 1024


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="affinity is Linux's")
def test_only_the_cores_of_the_affinity_mask_count():
    usual = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(usual)])
    try:
        assert machine.usable_cores() == 1
    finally:
        os.sched_setaffinity(0, usual)


def test_no_other_module_asks_the_system():
    asking = re.compile(r"cpu_count|sched_getaffinity|[gs]etrlimit|sysconf\(|/sys/fs/cgroup")
    files = Path(mmcore.__file__).parent.rglob("*.py")

    assert [file.name for file in files if asking.search(file.read_text())] == ["machine.py"]


def test_mapped_weights_are_not_available_though_the_system_could_drop_them(pretend):
    maps = [
        f"7f0000000000-7f0000002000 rw-p 00000000 fe:00 12 /cache/a{machine.MAPPED_WEIGHTS}",
        f"7f0000004000-7f0000005000 rw-p 00000000 fe:00 13 /b{machine.MAPPED_WEIGHTS} (deleted)",
        "7f0000008000-7f0000009000 r-xp 00000000 fe:00 14 /lib/libc.so.6",
    ]
    pretend({"self/maps": "\n".join(maps)})

    assert machine.available_memory() == (99 - 12) * 1024
    assert machine.available_memory(sharers=3) == (33 - 12) * 1024
