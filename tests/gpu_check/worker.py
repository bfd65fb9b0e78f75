"""A pytest plugin. Processes that load it share a step's tests, and each records what it ran.

A process takes a test by making a file in the step's folder, which only one can do.
"""

from __future__ import annotations

import faulthandler
import gc
import hashlib
import json
import os
import sys
import time
from pathlib import Path

import pytest

from gpu_check import triton_kernels
from gpu_check.results import append


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Worker(Path(os.environ["MMCORE_CHECK_STEP"])))


class _Worker:
    def __init__(self, folder: Path) -> None:
        self._folder, self._step = folder, json.loads((folder / "step.json").read_text())
        self._reports: list[pytest.TestReport] = []

    def _claim(self, name: str) -> bool:
        try:
            (self._folder / hashlib.sha256(name.encode()).hexdigest()).touch(exist_ok=False)
        except FileExistsError:
            return False
        return name not in self._step["done"]

    def _record(self, name: str, status: str, detail: str, **more: object) -> None:
        file, part = Path(self._step["results"]), self._step["part"]
        append(file, part=part, test=name, status=status, detail=detail, **more)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed and self._claim(report.nodeid):
            self._record(report.nodeid, report.outcome, _detail(report))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        launched = triton_kernels.watch_launches()
        faulthandler.enable(sys.__stderr__)
        for item in self._chosen(session.items):
            if self._claim(item.nodeid):
                launched.clear()
                self._run(item, launched)
        (self._folder / f"{os.getpid()}.done").touch()
        return True

    def _chosen(self, items: list[pytest.Item]) -> list[pytest.Item]:
        """In the order of the targets, which are files or tests."""
        chosen = []
        for target in self._step["targets"]:
            own = [i for i in items if f"{i.nodeid}[".startswith((f"{target}::", f"{target}["))]
            # A file that could not be collected has been recorded, and so is claimed already.
            if not own and self._claim(target):
                self._record(target, "failed", "There is no such test.")
            chosen += own[:1] if self._step["sampled"] else own
        return chosen

    def _run(self, item: pytest.Item, launched: set[str]) -> None:
        running = self._folder / f"{os.getpid()}.running"
        running.write_text(item.nodeid)
        print(f"-- {item.nodeid}", file=sys.__stderr__, flush=True)
        faulthandler.dump_traceback_later(self._step["seconds"], exit=True, file=sys.__stderr__)
        began, self._reports = time.monotonic(), []
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        worst = min(self._reports, key=lambda report: (not report.failed, not report.skipped))
        status, detail = worst.outcome, _detail(worst)
        if lost := _settle_device():
            status, detail = "failed", f"{detail}\n\nThe device was left in error: {lost}".strip()
        for _, figure in item.user_properties:
            append(Path(self._step["results"]), part=self._step["part"], line=figure)
        seconds = round(time.monotonic() - began, 1)
        self._record(item.nodeid, status, detail, seconds=seconds, kernels=sorted(launched))
        faulthandler.cancel_dump_traceback_later()
        if lost:  # every later CUDA call in this process would fail too
            os._exit(1)


def _detail(report: pytest.TestReport | pytest.CollectReport) -> str:
    if report.skipped and isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped: ")
    log = f"\n\n{report.caplog}" if report.failed and report.caplog else ""
    return report.longreprtext + log


def _settle_device() -> str | None:
    """Gives the test's memory back to the other processes. Returns a sticky CUDA error."""
    torch = sys.modules.get("torch")
    if not (torch and torch.cuda.is_initialized()):
        return None
    try:
        torch.cuda.synchronize()
        sys.last_value = sys.last_traceback = sys.last_exc = None  # they hold a failure's tensors
        if torch.cuda.memory_allocated() > 64 << 20:  # an engine is freed only by the collector
            gc.collect()
        torch.cuda.empty_cache()
    except RuntimeError as error:
        return str(error)
    return None
