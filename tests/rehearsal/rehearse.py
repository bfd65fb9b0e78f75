"""Starts and serves models of published size on a stand-in CUDA. See docs/gpu-rehearsal.md."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from rehearsal import verdict
from rehearsal.scenarios import SCENARIOS
from rehearsal.under import HERE, ROOT, environment

SELF_TEST = "self-test"
_SECONDS = 3600  # a scenario that takes longer, even while it compiles, is stuck


def run(name: str, module: str = "rehearsal.traffic") -> list[str]:
    """Prints the scenario's figures, and returns its faults."""
    scenario = SCENARIOS[name]
    with tempfile.TemporaryDirectory(prefix="mmcore-rehearsal-") as scratch:
        (log_file := Path(scratch, "log")).touch()
        settings = {"REHEARSAL_LOG": str(log_file), "OMP_NUM_THREADS": "1"}
        try:
            ended = subprocess.run(
                [sys.executable, "-X", "faulthandler", "-m", module, name, scratch],
                env=environment(scenario.card) | settings,
                stderr=subprocess.PIPE,
                text=True,
                timeout=_SECONDS,
            )
        except subprocess.TimeoutExpired:
            return [f"It did not end within {_SECONDS} s."]
        log = [json.loads(line) for line in log_file.read_text().splitlines()]
    for line in verdict.summary(log):
        print(f"  {line}")
    if ended.returncode:
        tail = "\n".join(ended.stderr.splitlines()[-40:])
        return [f"It crashed with status {ended.returncode}:\n{tail}", *verdict.reported(log)]
    return verdict.faults(scenario, log)


def self_test() -> list[str]:
    pytest = [sys.executable, "-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider"]
    ended = subprocess.run([*pytest, HERE / "on_stand_in.py"], env=environment("h100"), cwd=ROOT)
    return ["The rehearsal's own tests failed."] if ended.returncode else []


def _processor_seconds() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only scenarios whose names contain one of these")
    parser.add_argument("--list", action="store_true", help="only name the scenarios")
    args, everything = parser.parse_args(), [SELF_TEST, *SCENARIOS]
    if unknown := [word for word in args.words if not any(word in name for name in everything)]:
        parser.error(f"No scenario's name contains {unknown[0]!r}. --list gives the names.")
    names = [name for name in everything if any(word in name for word in args.words or [""])]
    if args.list:
        print("\n".join(names))
        return
    failed = []
    for name in names:
        print(f"== {name}", flush=True)
        before = _processor_seconds()
        faults = self_test() if name == SELF_TEST else run(name)
        for fault in faults:
            print(textwrap.indent(f"FAULT: {fault}", "  "))
        seconds = _processor_seconds() - before
        print(f"  {'FAILED' if faults else 'passed'} in {seconds:.0f} s of one core", flush=True)
        failed += [name] if faults else []
    if failed:
        sys.exit(f"gpu-rehearsal failed: {', '.join(failed)}")
    print(f"gpu-rehearsal passed all {len(names)}. No GPU was used, and no value was checked.")


if __name__ == "__main__":
    main()
