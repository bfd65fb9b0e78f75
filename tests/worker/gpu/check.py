"""Checks a GPU from a bare checkout, a part at a time. docs/gpu-check.md describes it."""

from __future__ import annotations

import argparse
import math
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from gpu_check.machine import ROOT, CannotCheck, environment, examine
from gpu_check.parts import every_part
from gpu_check.results import Results
from gpu_check.running import Runner, run_parts

_SECONDS_TO_STOP = 10


def _options(names: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"by default all: {', '.join(names)}")
    add("--list", action="store_true", help="describe the parts, with their results so far")
    add("--dry-run", action="store_true", help="rehearse on the CPU, in small")
    add("--resume", action="store_true", help="run only what has not passed yet")
    add("--minutes", type=float, default=math.inf, help="stop within this time")
    add("--workers", type=int, help="processes for tests; by default as many as fit")
    add("--out", type=Path, metavar="FOLDER", help="for the results; default: build/gpu-check")
    add("--copy-to", type=Path, metavar="FOLDER", help="keep a copy of the results there too")
    add("--model", type=Path, metavar="FOLDER", help="where the benchmarks' checkpoint is kept")
    add("--url", action="append", default=[], help="a server to time in place of transformers")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.parts if name not in names]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {', '.join(names)}")
    if not options.minutes > 0 or (options.workers is not None and options.workers < 1):
        parser.error("--minutes and --workers must be above 0")
    if options.url and not options.model:
        parser.error("--url needs --model, the folder that that server serves")
    usual = ROOT / "build" / ("gpu-check-dry-run" if options.dry_run else "gpu-check")
    options.out = (options.out or usual).resolve()
    return options


def main() -> None:
    began, names = time.monotonic(), [part.name for part in every_part(Path(), Path())]
    options = _options(names)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as temporary:
        scratch, mirror = Path(temporary), options.copy_to and options.copy_to.resolve()
        results = Results(options.out, names, None if mirror == options.out else mirror)
        model = (options.model or scratch / "model").resolve()
        if options.list:
            for part in every_part(results.file, model):
                print(f"{part.name:<10} {part.minutes:3.1f} min  {part.what}")
                print(f"{'':<20}{results[part.name].summary}")
            return
        variables = environment(scratch, results.tuning, options.dry_run)
        try:
            machine = examine(variables, options.workers)
        except CannotCheck as error:
            sys.exit(f"gpu-check: {error}")
        print(f"{machine.description}; {machine.workers} at a time", flush=True)
        parts = every_part(results.file, model, options.url, options.dry_run, machine.triton)
        parts = [parts[names.index(name)] for name in dict.fromkeys(options.parts or names)]
        deadline = began + 60 * options.minutes - _SECONDS_TO_STOP
        try:
            run_parts(Runner(machine, variables, scratch, results), parts, options.resume, deadline)
        except KeyboardInterrupt:
            print("Interrupted.")
    results.publish()
    print("", *(f"{part.name:<10} {results[part.name].summary}" for part in parts), sep="\n")
    print(f"The report is {results.report}.", flush=True)
    if left := [p.name for p in parts if results[p.name].verdict not in ("passed", "skipped")]:
        sys.exit(f"gpu-check has not passed: {', '.join(left)}. --resume goes on from here.")
    what = "The dry run, which used no GPU," if options.dry_run else "gpu-check"
    scope = f" {', '.join(part.name for part in parts)}" if options.parts else ""
    print(f"{what} passed{scope} in {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main()
