import pytest

from mmcore import EngineArgs, StartupError
from mmcore.worker import host
from mmcore.worker.memory import plan_memory
from mmcore.worker.profile import Profile

STEP = Profile(activation_bytes=1000, block_bytes=100)


def test_the_context_shrinks_to_what_fits_and_says_so(caplog):
    plan = plan_memory(EngineArgs(), STEP, usable=2000, context=4096, block_size=32, on_cpu=True)

    assert (plan.blocks, plan.context) == (10, 320)
    assert "cut from 4096 to 320" in caplog.text


def test_a_length_that_was_asked_for_and_cannot_fit_names_the_largest_that_can():
    with pytest.raises(StartupError, match="--max-model-len 320"):
        plan_memory(EngineArgs(max_model_len=4096), STEP, 2000, 4096, 32, True)


def test_the_piece_cache_always_holds_the_largest_image():
    step = Profile(1000, 100, piece_budget=1, image_rows=50, row_bytes=10)

    plan = plan_memory(EngineArgs(), step, 2000, 32, 32, True)

    assert (plan.piece_rows, plan.blocks) == (50, 5)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/job",
            {
                "pod/memory.max": "5000",
                "pod/memory.current": "3000",
                "pod/memory.stat": "inactive_file 500",
                "pod/job/memory.max": "max",
                "pod/cpu.max": "250000 100000",
            },
        ),
        (
            "4:memory:/job\n3:cpu,cpuacct:/job",
            {
                "memory/memory.limit_in_bytes": "5000",
                "memory/memory.usage_in_bytes": "2500",
                "cpu,cpuacct/cpu.cfs_quota_us": "300000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
        ),
    ],
    ids=["version 2", "version 1"],
)
def test_cgroup_limits_are_respected(tmp_path, monkeypatch, membership, files):
    for name, text in {
        "self/cgroup": membership,
        "meminfo": "MemAvailable: 99 kB",
        **files,
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(host, "_PROC", tmp_path)
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)

    assert (host.available_memory(), host.core_quota()) == (2500, 3)
