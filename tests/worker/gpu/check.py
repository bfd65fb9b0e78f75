"""Checks a GPU from a bare checkout: kernels, goldens with graphs on, then speed."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
NEEDED = ["torch", "transformers", "pluggy", "PIL", "safetensors", "pytest"]


def why_not(dry_run):
    if missing := [name for name in NEEDED if not find_spec(name)]:
        return f"{sys.executable} lacks {', '.join(missing)}."
    if dry_run:
        return None
    # In a process of its own, so that this one holds no memory on the GPU.
    probe = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    if subprocess.run([sys.executable, "-c", probe]).returncode:
        return "torch sees no GPU, so nothing was checked."
    return None if find_spec("triton") else f"{sys.executable} lacks triton."


def declare_plugins(folder, plugins):
    """Writes the entry points that an install would."""
    entries = [
        re.search(r"\[project\.entry-points\.mmcore\]\n((?:.+\n?)+)", text)[1].replace('"', "")
        for text in ((project / "pyproject.toml").read_text() for project in (ROOT, *plugins))
    ]
    metadata = folder / "mmcore_checkout-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: mmcore-checkout\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("\n".join(["[mmcore]", *entries]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dry-run", action="store_true", help="rehearse on the CPU, in small")
    dry_run, began = parser.parse_args().dry_run, time.monotonic()
    if reason := why_not(dry_run):
        sys.exit(f"gpu-check: {reason}")
    plugins = sorted(file.parent for file in ROOT.glob("plugins/*/pyproject.toml"))
    tests = ["tests/worker/gpu/on_device.py"]
    tests += [f"tests/kernels/test_cuda_{name}.py" for name in ("quantised", "fp8", "low_rank")]
    stages = {
        "kernels and goldens": "-m pytest -q -rfEs -p no:cacheprovider " + " ".join(tests),
        "speed": "benchmarks/gpu_speed.py" + " --dry-run" * dry_run,
    }
    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        declare_plugins(Path(scratch), plugins)
        path = [scratch, ROOT / "core", ROOT / "kernels", *plugins, os.environ.get("PYTHONPATH")]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, path))),
            "HF_HUB_OFFLINE": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "TRITON_INTERPRET": "0",
            "MMCORE_CPU_ENCODER_GRAPHS": "1",
            "MMCORE_CACHE_DIR": "off",
            "MMCORE_DRY_RUN": str(int(dry_run)),
        }
        for name, command in stages.items():
            print(f"== {name}", flush=True)
            run = subprocess.run([sys.executable, *command.split()], cwd=ROOT, env=environment)
            failed += [name] if run.returncode else []
    if failed:
        sys.exit(f"gpu-check failed: {'; '.join(failed)}.")
    what = "The dry run, which used no GPU," if dry_run else "gpu-check"
    print(f"{what} passed in {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main()
