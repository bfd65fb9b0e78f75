"""Runs a part's steps in other processes, so that a crash or a hang costs one test."""

from __future__ import annotations

import ctypes
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from gpu_check.machine import ROOT, Machine
from gpu_check.results import Results

PART_SECONDS = 450
TEST_SECONDS = 240  # with a cold cache, a model's start compiles for a minute or two

_LEAST_SECONDS = 45  # in less, a part's processes would hardly have started
_POLL_SECONDS, _PUBLISH_SECONDS = 0.1, 2
_PR_SET_PDEATHSIG = 1
_PYTEST = "-m pytest -p gpu_check.worker -p no:cacheprovider -p no:faulthandler --noconftest"
# What a crashing library prints must reach the log, so descriptors are not captured.
_PYTEST += " --capture=sys --tb=short -qq --no-summary --continue-on-collection-errors"


@dataclass(frozen=True)
class Tests:
    targets: Sequence[str]  # files or tests, of which the first start first
    alone: bool = False  # in one process
    sampled: bool = False  # only the first test of each target


@dataclass(frozen=True)
class Script:
    """It has the device to itself. What it prints goes into the report."""

    name: str
    arguments: Sequence[str]  # Python's


@dataclass(frozen=True)
class Part:
    name: str
    what: str
    minutes: float  # an estimate, for an H100 with 16 cores and a cold cache
    steps: Sequence[Tests | Script]

    @property
    def can_pause(self) -> bool:
        """Whether what it has done counts if it is cut short."""
        return any(isinstance(step, Tests) for step in self.steps)


class _Process:
    def __init__(self, arguments: Sequence[str], variables: dict[str, str], log: Path) -> None:
        self._log, self._read = log, 0
        with tempfile.NamedTemporaryFile(dir=log.parent, delete=False) as out, log.open("w") as err:
            self._out = Path(out.name)
            self._popen = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=ROOT,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
                preexec_fn=_die_with_parent,
            )
        self.pid = self._popen.pid

    @property
    def status(self) -> int | None:
        return self._popen.poll()

    @property
    def log(self) -> str:
        return self._log.read_text(errors="replace")

    @property
    def ending(self) -> str:
        status = self.status or 0
        return f"The process ended with {signal.Signals(-status).name if status < 0 else status}."

    def new_lines(self) -> list[str]:
        new = self._out.read_bytes()[self._read :]
        whole = new[: new.rfind(b"\n") + 1]
        self._read += len(whole)
        return whole.decode(errors="replace").splitlines()

    def kill(self) -> None:
        """With whatever it has started."""
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # it may be stuck in the driver
            self._popen.wait(5)


def _die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


@dataclass
class Runner:
    machine: Machine
    variables: dict[str, str]
    scratch: Path
    results: Results
    test_seconds: float = TEST_SECONDS

    def run(self, part: Part, seconds: float = PART_SECONDS) -> None:
        """What has passed or been skipped is not run again."""
        began, finished = time.monotonic(), False
        self._part, self._deadline, self._published = part.name, began + seconds, began
        for failure in self.results[part.name].having("failed"):
            self.results.add(part.name, forget=failure["test"])
        self.results.add(part.name, machine=self.machine.description)
        self._shown: set[str] = set()
        self._figures_shown = len(self.results[part.name].figures)
        try:
            finished = all(self._step(step) for step in part.steps)
            # Tests go on when they are resumed, but a benchmark would hang again.
            if not (finished or part.can_pause) and seconds >= PART_SECONDS:
                self._fail("the deadline", f"It had not ended after {seconds:.0f} s.")
        finally:
            self.results.add(part.name, finished=finished, seconds=time.monotonic() - began)
            self._publish()

    def _step(self, step: Tests | Script) -> bool:
        """Whether it came to its end before the deadline."""
        done = [one["test"] for one in self.results[self._part].having("passed", "skipped")]
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        with ExitStack() as self._processes:
            if isinstance(step, Tests):
                return self._tests(step, folder, done)
            return step.name in done or self._script(step, folder)

    def _start(self, arguments: Sequence[str], folder: Path, **variables: str) -> _Process:
        log = folder / f"{time.monotonic_ns()}.log"
        process = _Process(arguments, self.variables | variables, log)
        self._processes.callback(self._stop, process)
        return process

    def _stop(self, process: _Process) -> None:
        if process.status is None:
            process.kill()
        with self.results.log.open("a") as log:
            log.write(f"==== {self._part}, process {process.pid}\n{process.log[-100_000:]}\n")

    def _in_time(self) -> bool:
        time.sleep(_POLL_SECONDS)
        if time.monotonic() > self._published + _PUBLISH_SECONDS:
            self._publish()
        return time.monotonic() < self._deadline

    def _publish(self) -> None:
        self._published = time.monotonic()
        self.results.publish()
        own = self.results[self._part]
        for line in own.figures[self._figures_shown :]:
            print(line, flush=True)
        self._figures_shown = len(own.figures)
        for failure in own.having("failed"):
            if failure["test"] not in self._shown:
                self._shown.add(failure["test"])
                print(f"FAILED {failure['test']}: {_gist(failure['detail'])}", flush=True)

    def _fail(self, test: str, detail: str) -> None:
        self.results.add(self._part, test=test, status="failed", detail=detail)

    def _script(self, step: Script, folder: Path) -> bool:
        process, in_time = self._start(step.arguments, folder), True
        while in_time:
            in_time, status = self._in_time(), process.status
            for line in process.new_lines():
                self.results.add(self._part, line=line)
            if status is not None:
                process.kill()
                if status:
                    self._fail(step.name, f"{process.ending}\n{process.log[-5000:]}")
                else:
                    self.results.add(self._part, test=step.name, status="passed", detail="")
                return True
        return False

    def _tests(self, step: Tests, folder: Path, done: list[str]) -> bool:
        shared = {"part": self._part, "results": str(self.results.file), "done": done}
        shared |= {"targets": step.targets, "sampled": step.sampled, "seconds": self.test_seconds}
        (folder / "step.json").write_text(json.dumps(shared))
        files = [*dict.fromkeys(target.partition("::")[0] for target in step.targets)]
        count = 1 if step.alone else self.machine.workers

        def start() -> _Process:
            temporary = f"--basetemp={tempfile.mkdtemp(dir=folder)}"
            arguments = [*_PYTEST.split(), temporary, *files]
            return self._start(
                arguments, folder, MMCORE_CHECK_STEP=str(folder), OMP_NUM_THREADS="1"
            )

        workers = [start() for _ in range(count)]
        while workers and self._in_time():
            for worker in list(workers):
                # One that has run its last test is not waited for, since an exit can hang too.
                drained = (folder / f"{worker.pid}.done").exists()
                if drained or worker.status is not None:
                    workers.remove(worker)
                    worker.kill()
                    if not drained and self._note_crash(worker, folder):
                        workers.append(start())
        return not workers

    def _note_crash(self, worker: _Process, folder: Path) -> bool:
        """Returns whether it had got as far as a test, so that another would get further."""
        running = folder / f"{worker.pid}.running"
        if not running.exists():
            output = "\n".join([worker.ending, *worker.new_lines(), worker.log])
            self._fail("starting pytest", output)
            return False
        name = running.read_text()
        if name not in self.results[self._part].tests:
            self._fail(name, worker.ending + worker.log.rpartition(f"-- {name}")[2])
        return True


def run_parts(
    runner: Runner, parts: Sequence[Part], resume: bool, deadline: float = math.inf
) -> None:
    results = runner.results
    if resume:  # what failed comes last, so that it cannot keep the rest from ever running
        parts = [part for part in parts if results[part.name].verdict not in ("passed", "skipped")]
        parts = sorted(parts, key=lambda part: results[part.name].verdict == "failed")
    for part in [] if resume else parts:
        results.add(part.name, reset=True)
    for part in parts:
        left = deadline - time.monotonic()
        needed = _LEAST_SECONDS if part.can_pause else 60 * part.minutes
        if part is parts[0] or left >= needed:
            print(f"== {part.name}: {part.what}", flush=True)
            runner.run(part, min(PART_SECONDS, left))
            print(f"{part.name}: {results[part.name].summary}", flush=True)


def _gist(detail: str) -> str:
    """pytest's first line about the error, or else the output's last."""
    lines = detail.strip().splitlines() or [""]
    found = (line.removeprefix("E ") for line in lines if line.startswith(("E ", "Timeout (")))
    return next(found, lines[-1]).strip()[:200]
